// Opens the pack's templates in the user's language, and near enough to read.
import { app } from "../../scripts/app.js";
import { locale } from "./words.js";

const LEGIBLE = 0.6; // below 8/14 the classic canvas draws no text
const CORNER = [80, 130]; // clear of the frontend's bars

let isOpening = false;

/** Swaps the notes and titles that are still as they came. Each of `texts` is one text by language. */
function translate(workflow, texts) {
  const translated = (text) => {
    const found = texts.find((versions) => Object.values(versions).includes(text));
    return found ? (found[locale()] ?? found.en) : text;
  };
  for (const item of [...workflow.nodes, ...(workflow.groups ?? [])]) {
    if (item.title) item.title = translated(item.title);
    if (item.type !== "MarkdownNote") continue;
    item.widgets_values = item.widgets_values.map(translated);
    if (item.widgets_values_named) item.widgets_values_named.text = item.widgets_values[0];
  }
}

/** The frontend fits a template to the window, however small that makes it. This starts at its note instead. */
function comeCloser() {
  const { ds } = app.canvas;
  if (ds.scale >= LEGIBLE) return;
  const items = [...app.rootGraph.nodes, ...app.rootGraph.groups];
  ds.scale = LEGIBLE;
  ds.offset = CORNER.map((clear, axis) => clear / LEGIBLE - Math.min(...items.map(({ pos }) => pos[axis])));
  app.canvas.setDirty(true, true);
}

app.registerExtension({
  name: "H3Pack.Templates",
  beforeConfigureGraph(workflow) {
    const texts = workflow.extra?.h3pack_texts;
    isOpening = Boolean(texts && !workflow.extra.ds); // once saved, it has the user's own view
    if (texts) translate(workflow, texts);
  },
  afterConfigureGraph() {
    if (isOpening) requestAnimationFrame(comeCloser);
    isOpening = false;
  },
});
