// A box under a node's inputs for players, pictures and links. It is in no workflow, API prompt or undo step.
import { after } from "./hooks.js";

const NAME = "h3pack_panel";
const MARGIN = 6;
const STYLE = `
  .h3pack-panel { max-height: 0; overflow-y: auto; outline: none; font: 12px/16px sans-serif; color: var(--input-text) }
  .h3pack-panel > * { display: grid; gap: 6px; padding: 0 6px; grid-template-columns: minmax(0, 1fr) }
  .h3pack-panel .h3pack-button { display: block; padding: 4px 8px; border: 1px solid var(--border-color);
    border-radius: 6px; background: var(--comfy-input-bg); color: inherit; font: inherit; text-align: center;
    text-decoration: none; overflow-wrap: anywhere; cursor: pointer }
  .h3pack-panel .h3pack-button:hover { border-color: var(--input-text) }
  .h3pack-prompt { display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 2; overflow: hidden;
    overflow-wrap: anywhere }`;

/** Makes an element. Children that are strings stay text, and those that are false or empty are left out. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const addStyle = (css) => document.head.append(element("style", {}, css));
addStyle(STYLE);

/** Two lines of a prompt, from where it differs from the others. The pointer shows all of it. */
export const promptLines = (prompt) =>
  prompt && element("div", { className: "h3pack-prompt", title: prompt }, prompt.split("[Shot 1]").at(-1).trim());

const shrinkers = new WeakMap();

/**
 * Keeps out of the workflow what the classic canvas adds to a node's height for its widgets to fit.
 * Gives the function that takes that growth back.
 */
export function keepOwnHeight(node) {
  if (shrinkers.has(node)) return shrinkers.get(node);
  let own, fitted;
  const ownHeight = () => (node.size[1] === fitted ? own : node.size[1]); // any other, the user chose
  const arrange = node.arrange;
  node.arrange = function (...args) {
    const before = node.size[1];
    own = ownHeight();
    arrange.apply(this, args);
    fitted = node.size[1];
    if (fitted !== before) requestAnimationFrame(() => node.setDirtyCanvas(true, true)); // its frame is drawn already
  };
  after(node, "onSerialize", (saved) => (saved.size[1] = Math.min(saved.size[1], ownHeight())));
  const shrinkTo = (height) => height < node.size[1] && node.setSize([node.size[0], height]);
  after(node, "removeWidget", () => {
    const height = ownHeight();
    queueMicrotask(() => shrinkTo(height)); // after the notes' box, which knows only of its own growth
  });
  shrinkers.set(node, () => shrinkTo(ownHeight()));
  return shrinkers.get(node);
}

function addPanel(node, tallest) {
  const content = element("div", {});
  const box = element("div", { className: "h3pack-panel", tabIndex: -1 }, content);
  box.dataset.captureWheel = "true"; // Nodes 2.0 lets the wheel scroll only a focused element that asks for it

  let height = 0;
  const shrink = keepOwnHeight(node);
  const observer = new ResizeObserver(() => {
    // Off screen, not yet given its width, or filling the screen, it is not as high as in the node.
    if (content.offsetWidth < node.size[0] / 2 || document.fullscreenElement === content) return;
    const needed = Math.min(content.offsetHeight, tallest);
    if (needed < height) shrink();
    height = needed;
    box.style.maxHeight = `${height}px`;
    node.setDirtyCanvas(true, true);
  });
  observer.observe(content);

  const room = () => height + 2 * MARGIN;
  const options = { margin: MARGIN, getMinHeight: room, getMaxHeight: room, hideOnZoom: false, serialize: false };
  const widget = node.addDOMWidget(NAME, NAME, box, options);
  widget.serialize = false;
  after(widget, "onRemove", () => observer.disconnect());
  return widget;
}

/** Shows these elements, which scroll beyond `tallest` pixels. With none, it removes the panel. */
export function showPanel(node, children, tallest) {
  const widget = node.widgets?.find(({ name }) => name === NAME);
  if (children.length) (widget ?? addPanel(node, tallest)).element.firstChild.replaceChildren(...children);
  else if (widget) node.removeWidget(widget);
  node.setDirtyCanvas(true, true);
}
