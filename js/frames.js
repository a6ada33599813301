// Keeps an edited `num_frames` on H3's frame grid, and says in its label what the value means.
import { app } from "../../scripts/app.js";
import { after, isOurs } from "./hooks.js";

let grid; // {min, max, step, fps, trained}, from H3 Shot's definition

const onGrid = (frames, round) => grid.min + grid.step * round((frames - grid.min) / grid.step);

function describe(frames, allowUntrained) {
  if (!(frames >= grid.min && frames <= grid.max)) return `⚠ use ${grid.min} to ${grid.max}`;
  const [below, above] = [onGrid(frames, Math.floor), onGrid(frames, Math.ceil)];
  if (below !== above) return `⚠ use ${below} or ${above}`;
  if (frames === grid.min) return "(still)";
  const seconds = `${(frames / grid.fps).toFixed(2)} s`;
  const [shortest, longest] = grid.trained;
  if (frames >= shortest && frames <= longest) return `(${seconds})`;
  return allowUntrained ? `(${seconds}, untrained)` : `⚠ ${seconds}, untrained`;
}

function watch(node, widget) {
  const name = widget.label ?? widget.name;
  const allowance = node.widgets.find((other) => other.name === "allow_untrained_length");

  function relabel() {
    const input = node.inputs.find((slot) => slot.name === widget.name);
    const title = input?.label ?? name; // the user may have renamed it
    widget.label = input?.link == null ? `${title} ${describe(widget.value, allowance?.value)}` : title;
    node.setDirtyCanvas(true);
  }

  // A file's values arrive in the turn that creates the node, and those of an API-form file come
  // through the callback, where the frontend would round them. They must be flagged, not changed.
  let loading = true;
  queueMicrotask(() => {
    loading = false;
    relabel();
  });
  const edited = widget.callback;
  widget.callback = (...args) => {
    if (loading) return;
    edited?.apply(widget, args);
    widget.value = onGrid(widget.value, Math.round);
    relabel();
  };
  after(node, "onConnectionsChange", relabel);
  if (allowance) after(allowance, "callback", relabel);
}

app.registerExtension({
  name: "H3Pack.Frames",
  addCustomNodeDefs(definitions) {
    grid = definitions.H3PackShot?.input.required.num_frames[1];
  },
  nodeCreated(node) {
    const widget = isOurs(node) && node.widgets?.find(({ name }) => name === "num_frames");
    if (widget) watch(node, widget);
  },
});
