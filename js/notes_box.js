// The box under a node's inputs. Notes quote file names and prompts, so they are only ever text.
import { after } from "./hooks.js";

const NAME = "h3pack_notes";
const MARGIN = 6;
const MAX_HEIGHT = 160; // longer notes scroll
const REPORT_HEIGHT = 380; // for H3 Doctor, whose notes are its result
const STYLES = {
  status: "font-weight: bold; font-variant-numeric: tabular-nums",
  // With a background of its own, since the theme and the user choose the node's.
  refusal: "color: #fff; background: #991b1b; padding: 4px 6px; border-radius: 4px",
  problem: "border-left: 3px solid #dc2626; padding-left: 6px",
  warning: "border-left: 3px solid #d97706; padding-left: 6px",
  note: "",
};

const unsaved = new WeakSet(); // the nodes that `leaveUnsaved` has seen

const boxOf = (node) => node.widgets?.find(({ name }) => name === NAME);

function addBox(node) {
  const box = document.createElement("div");
  box.className = "h3pack-notes";
  box.style.cssText = `max-height: 0; overflow-y: auto; scrollbar-gutter: stable; outline: none; user-select: text;
    font: 12px/16px sans-serif; color: var(--input-text); white-space: pre-wrap; overflow-wrap: anywhere`;
  // Nodes 2.0 lets the wheel scroll only a focused element that asks for it.
  box.tabIndex = -1;
  box.dataset.captureWheel = "true";
  const lines = box.appendChild(document.createElement("div"));
  lines.style.cssText = "display: grid; gap: 4px; padding: 0 10px";

  let height = 0;
  let tallest = 2 * MARGIN;
  const room = () => height + 2 * MARGIN;
  const observer = new ResizeObserver(() => {
    // Off screen, or not yet given its width, the box would wrap every word. A node never shrinks by itself.
    if (lines.offsetWidth < node.size[0] / 2) return;
    height = Math.min(lines.offsetHeight, node.comfyClass === "H3PackDoctor" ? REPORT_HEIGHT : MAX_HEIGHT);
    box.style.maxHeight = `${height}px`;
    tallest = Math.max(tallest, room());
    node.setDirtyCanvas(true, true);
  });
  observer.observe(lines);

  const before = node.size[1];
  const widget = node.addDOMWidget(NAME, NAME, box, {
    margin: MARGIN,
    getMinHeight: room,
    getMaxHeight: room,
    hideOnZoom: false, // a whole workflow fitted to a laptop's screen already counts as zoomed out
    serialize: false,
  });
  widget.serialize = false; // this keeps it out of the workflow, and the option out of the API prompt
  after(widget, "onRemove", () => observer.disconnect());
  widget.heightWithout = () => {
    const grown = node.size[1] - before; // by more than the box only if the user resized it
    return grown > 0 && grown <= tallest + MARGIN ? before : node.size[1];
  };
  leaveUnsaved(node);
  return widget;
}

/** Keeps the box's room out of the workflow, since its notes are not saved either. */
function leaveUnsaved(node) {
  if (unsaved.has(node)) return;
  unsaved.add(node);
  after(node, "onSerialize", (saved) => {
    const widget = boxOf(node);
    if (widget) saved.size = [saved.size[0], Math.min(saved.size[1], widget.heightWithout())];
  });
}

function removeBox(node, widget) {
  const height = widget.heightWithout();
  node.removeWidget(widget);
  if (height !== node.size[1]) node.setSize([node.size[0], height]);
}

/** Rewrites only the rows that have changed, so that a ticking status leaves the user's selection alone. */
function fill(list, lines) {
  for (const [i, { text, kind }] of lines.entries()) {
    const row = list.children[i] ?? list.appendChild(document.createElement("div"));
    if (row.textContent === text && row.dataset.kind === kind) continue;
    Object.assign(row, { textContent: text, style: STYLES[kind] });
    row.dataset.kind = kind;
  }
  while (list.children.length > lines.length) list.lastChild.remove();
}

/** Shows these `{text, kind}`, or removes the box if there are none. */
export function showNotes(node, lines) {
  const widget = boxOf(node);
  if (lines.length) fill((widget ?? addBox(node)).element.firstChild, lines);
  else if (widget) removeBox(node, widget);
  node.setDirtyCanvas(true, true);
}
