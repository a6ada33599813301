// Shows a node's `ui.notes` under its inputs. Notes quote file names and prompts, so they are only ever text.
import { app } from "../../scripts/app.js";
import { after, isOurs } from "./hooks.js";

const NAME = "h3pack_notes";
const MARGIN = 6;
const MAX_HEIGHT = 160; // longer notes scroll

function addNotes(node) {
  const box = document.createElement("div");
  box.className = "h3pack-notes";
  box.style.cssText = `max-height: ${MAX_HEIGHT}px; overflow-y: auto; outline: none; user-select: text;
    font: 12px/16px sans-serif; color: var(--input-text); white-space: pre-wrap; overflow-wrap: anywhere`;
  // Nodes 2.0 lets the wheel scroll only a focused element that asks for it.
  box.tabIndex = -1;
  box.dataset.captureWheel = "true";
  const lines = box.appendChild(document.createElement("div"));
  lines.style.cssText = "display: grid; gap: 4px; padding: 0 10px";

  let height = 0;
  const observer = new ResizeObserver(() => {
    height = Math.min(lines.offsetHeight || height, MAX_HEIGHT); // 0 while off screen
    node.setDirtyCanvas(true, true);
  });
  observer.observe(lines);

  const room = () => height + 2 * MARGIN;
  const widget = node.addDOMWidget(NAME, NAME, box, {
    margin: MARGIN,
    getMinHeight: room,
    getMaxHeight: room,
    hideOnZoom: false, // a whole workflow fitted to a laptop's screen already counts as zoomed out
    serialize: false,
  });
  widget.serialize = false; // this keeps it out of the workflow, and the option out of the API prompt
  after(widget, "onRemove", () => observer.disconnect());
  return widget;
}

function show(node, notes) {
  const widget = node.widgets?.find(({ name }) => name === NAME);
  if (notes?.length) {
    const lines = notes.map((note) => Object.assign(document.createElement("div"), { textContent: note }));
    (widget ?? addNotes(node)).element.firstChild.replaceChildren(...lines);
  } else if (widget) {
    node.removeWidget(widget);
  }
  node.setDirtyCanvas(true, true);
}

app.registerExtension({
  name: "H3Pack.Notes",
  nodeCreated(node) {
    if (isOurs(node)) after(node, "onExecuted", (output) => show(node, output?.notes));
  },
  // An undo or a change of tab builds the nodes anew, and then restores their outputs.
  onNodeOutputsUpdated(outputs) {
    const root = app.rootGraph;
    for (const graph of [root, ...root.subgraphs.values()]) {
      const prefix = graph === root ? "" : `${graph.id}:`;
      for (const node of graph.nodes.filter(isOurs)) show(node, outputs[prefix + node.id]?.notes);
    }
  },
});
