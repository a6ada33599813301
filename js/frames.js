// Keeps an edited count or side on its grid, also where it is promoted out of a subgraph, and says in
// the label of `num_frames` what its value means.
import { app } from "../../scripts/app.js";
import { instances, promotions, valueOf } from "./graph.js";
import { after, coalesced, isOurs, onEdit } from "./hooks.js";
import { makeRoomFor } from "./legible.js";
import { LANGUAGES, words } from "./words.js";

const PHRASES = LANGUAGES.flatMap(({ still, soundDecides }) => [still, soundDecides]).join("|");
// The dialog for renaming starts from the whole label, so a new name may hold an old meaning.
const MEANING = new RegExp(`\\s*(⚠.*|\\((\\d+\\.\\d\\d [^)]*|${PHRASES})\\))`, "g");

let grid; // {min, max, step, fps, trained}, from H3 Shot's definition
let isLoading = false;
const lastValues = new WeakMap();
const labellers = new WeakMap();

const onGrid = (value, { min, step }, round) => min + step * round((value - min) / step);
const within = (value, low, high) => Math.min(Math.max(value, low), high);

/** A ⚠ marks just what the server refuses, with the nearest lengths that it takes. */
export function describe(frames, allowsUntrained, soundDecides) {
  const say = words();
  const [shortest, longest] = allowsUntrained ? [grid.min, grid.max] : grid.trained;
  const nearest = [Math.floor, Math.ceil].map((round) => within(onGrid(frames, grid, round), shortest, longest));
  if (frames !== grid.min && !nearest.includes(frames)) return `⚠ ${say.use(...new Set(nearest))}`;
  if (soundDecides) return `(${say.soundDecides})`;
  if (frames === grid.min) return `(${say.still})`;
  const length = `${(frames / grid.fps).toFixed(2)} ${say.seconds}`;
  return `(${frames === within(frames, ...grid.trained) ? length : say.untrained(length)})`;
}

/** The first value seen came from a file, and is flagged and kept. Any later one is an edit. */
function snap(widget, { min, step2: step }) {
  if (!lastValues.has(widget)) after(widget, "callback", refreshSoon);
  else if (widget.value !== lastValues.get(widget)) widget.value = onGrid(widget.value, { min, step }, Math.round);
  lastValues.set(widget, widget.value);
}

/** Gives the function that shows a label. The input keeps the user's own name, which is what is saved. */
function takeOverLabel(widget, input) {
  const store = widget.__lookupSetter__("label").bind(widget);
  let shown;
  Object.defineProperty(widget, "label", { configurable: true, get: () => shown, set: refreshSoon });
  return (meaning) => {
    const own = input.label?.replace(MEANING, "") || undefined;
    shown = [own ?? input.localized_name ?? input.name, meaning].filter(Boolean).join(" ");
    store(shown); // for Nodes 2.0. On a promoted widget, this renames the input too
    input.label = own;
  };
}

function relabel(instance, steps) {
  // A node without the switch, or with a wire to it, refuses no length that can be told here.
  const allowsUntrained = valueOf(instance, "allow_untrained_length") ?? true;
  const soundDecides = valueOf(instance, "length_from_soundtrack");
  for (const { node, widget, input, link } of steps) {
    if (!labellers.has(widget)) labellers.set(widget, takeOverLabel(widget, input));
    const before = widget.label;
    labellers.get(widget)(link ? "" : describe(widget.value, allowsUntrained, soundDecides));
    // The frontend sizes a subgraph's node for the bare name. A loaded size stays, or no undo could get past it.
    if (node.isSubgraphNode() && widget.label !== before && !isLoading) makeRoomFor(node, widget);
  }
}

const refreshSoon = coalesced(() => {
  for (const instance of instances()) {
    for (const input of instance.node.inputs.filter(({ type }) => type === "INT")) {
      const steps = promotions(instance, input).filter(({ widget }) => widget);
      const options = steps[0]?.widget.options;
      if (options?.step2 > 1) for (const { widget } of steps) snap(widget, options);
      if (input.name === "num_frames") relabel(instance, steps);
    }
  }
  app.canvas.setDirty(true);
});

app.registerExtension({
  name: "H3Pack.Frames",
  addCustomNodeDefs(definitions) {
    grid = definitions.H3PackShot?.input.required.num_frames[1];
  },
  setup: () => onEdit(refreshSoon),
  beforeConfigureGraph() {
    isLoading = true;
  },
  afterConfigureGraph() {
    refreshSoon();
    queueMicrotask(() => (isLoading = false));
  },
  nodeCreated(node) {
    if (!isOurs(node) && !node.isSubgraphNode()) return;
    // An API-form file sets its values through the callback, where the frontend would round them.
    if (isOurs(node)) for (const widget of node.widgets ?? []) if (widget.options.step2 > 1) widget.callback = null;
    after(node, "onAdded", refreshSoon);
    after(node, "onConnectionsChange", refreshSoon);
  },
});
