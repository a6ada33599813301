// The box under a node's inputs. Notes quote file names and prompts, so they are only ever text.
import { after } from "./hooks.js";

const NAME = "h3pack_notes";
const MARGIN = 6;
const MAX_HEIGHT = 160; // longer notes scroll
const REFUSAL = "color: var(--error-text, #f66)";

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
  let tallest = 0;
  const room = () => height + 2 * MARGIN;
  const observer = new ResizeObserver(() => {
    // Off screen, or not yet given its width, the box would wrap every word. A node never shrinks by itself.
    if (lines.offsetWidth < node.size[0] / 2) return;
    height = Math.min(lines.offsetHeight, MAX_HEIGHT);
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
  widget.dismiss = () => {
    node.removeWidget(widget);
    const grown = node.size[1] - before; // by more than the box only if the user resized it
    if (grown > 0 && grown <= tallest + MARGIN) node.setSize([node.size[0], before]);
  };
  return widget;
}

/** Shows these `{lines, isRefusal}`, or removes the box if they have no lines. */
export function showNotes(node, reports) {
  const widget = node.widgets?.find(({ name }) => name === NAME);
  const lines = reports.flatMap(({ lines, isRefusal }) =>
    lines.map((line) =>
      Object.assign(document.createElement("div"), { textContent: line, style: isRefusal ? REFUSAL : "" }),
    ),
  );
  if (!lines.length) widget?.dismiss();
  else {
    const list = (widget ?? addBox(node)).element.firstChild;
    const isSame = list.innerHTML === lines.map(({ outerHTML }) => outerHTML).join("");
    if (!isSame) list.replaceChildren(...lines); // which drops the user's selection
  }
  node.setDirtyCanvas(true, true);
}
