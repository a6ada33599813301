// Makes a new node wide enough to read, and names its text boxes, which the classic canvas does only while empty.
import { app } from "../../scripts/app.js";
import { isOurs } from "./hooks.js";

const NARROWEST = 280;
const WIDEST = 560;
const AROUND_TEXT = 110; // margins, arrows and buttons
const BOX_HEIGHT = 40; // beyond the frontend's own single line

function widest(texts) {
  const context = document.createElement("canvas").getContext("2d");
  context.font = `${LiteGraph.NODE_TEXT_SIZE}px sans-serif`;
  return Math.max(0, ...texts.map((text) => context.measureText(text).width));
}

/** Widens a node that would cut this widget's label off. */
export function makeRoomFor(node, { label, value }) {
  const needed = Math.ceil(Math.min(widest([label]) + widest([`${value}`]) + AROUND_TEXT, WIDEST));
  if (node.size[0] < needed) node.setSize([needed, node.size[1]]);
}

function fit(node, boxes) {
  const fields = (node.widgets ?? []).filter((widget) => !boxes.includes(widget));
  const labels = widest(fields.map(({ label, name }) => label ?? name));
  const values = widest(fields.map(({ value }) => `${value}`));
  const needed = Math.max(labels + values, widest([node.title])) + AROUND_TEXT;
  const width = Math.max(node.size[0], NARROWEST, Math.min(needed, WIDEST));
  node.setSize([Math.ceil(width), node.size[1] + BOX_HEIGHT * boxes.length]);
}

/** A text area holds nothing but its text, so the name is its background. */
function caption({ element, label, name }) {
  const text = Object.assign(document.createElement("text"), { textContent: label ?? name }).innerHTML;
  const picture = `<svg xmlns="http://www.w3.org/2000/svg" width="300" height="16">
    <text x="3" y="12" font-size="11" font-family="sans-serif" fill="#999">${text}</text></svg>`;
  element.placeholder = "";
  element.ariaLabel = label ?? name;
  Object.assign(element.style, {
    paddingTop: "16px",
    backgroundImage: `url("data:image/svg+xml,${encodeURIComponent(picture)}")`,
    backgroundRepeat: "no-repeat",
    backgroundAttachment: "local",
  });
}

app.registerExtension({
  name: "H3Pack.Legible",
  nodeCreated(node) {
    if (!isOurs(node)) return;
    const boxes = (node.widgets ?? []).filter(({ type }) => type === "customtext");
    boxes.forEach(caption);
    fit(node, boxes); // a loaded node gets its saved size afterwards
  },
});
