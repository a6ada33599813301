// Plays the clip that H3 Sampler is making, on its node, until the job ends.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { idOf, instances } from "./graph.js";
import { after } from "./hooks.js";

const NAME = "h3pack_preview";
const HEIGHT = 150; // the templates leave room for this
const MARGIN = 6;

const unsaved = new WeakSet(); // the nodes whose saved size leaves the preview out
const playing = new Set(); // the nodes that have one
let owner; // the workflow that was last run from this page

const widgetOf = (node, wanted) => node.widgets?.find(({ name }) => name === wanted);
const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;

function addPreview(node) {
  const box = document.createElement("div");
  box.className = "h3pack-preview";
  box.style.cssText = `height: ${HEIGHT}px; max-height: ${HEIGHT}px; pointer-events: none`;
  const image = box.appendChild(document.createElement("img"));
  image.style.cssText = `width: 100%; height: ${HEIGHT}px; object-fit: contain`;
  image.alt = "";

  const before = node.size[1];
  const bare = widgetOf(node, "h3pack_notes")?.heightWithout() ?? before;
  const room = () => HEIGHT + 2 * MARGIN;
  const options = { margin: MARGIN, getMinHeight: room, getMaxHeight: room, hideOnZoom: false, serialize: false };
  const widget = Object.assign(node.addDOMWidget(NAME, NAME, box, options), { serialize: false, before, bare });
  if (!unsaved.has(node)) {
    unsaved.add(node);
    after(node, "onSerialize", (saved) => {
      const shown = widgetOf(node, NAME);
      if (shown) saved.size = [saved.size[0], shown.bare];
    });
  }
  playing.add(node);
  node.setDirtyCanvas(true, true);
  return widget;
}

function removePreviews() {
  for (const node of playing) {
    const widget = widgetOf(node, NAME);
    if (!widget || !node.graph) continue; // an undo or another tab has replaced the node
    node.removeWidget(widget);
    node.setSize([node.size[0], widget.before]);
    node.setDirtyCanvas(true, true);
  }
  playing.clear();
}

function show({ detail }) {
  const isOff = app.extensionManager.setting.get("Comfy.Execution.PreviewMethod") === "none";
  if (isOff || (owner && owner !== activeWorkflow())) return;
  const instance = [...instances()].find((other) => idOf(other) === detail.node);
  // A subgraph's node is all that its user sees.
  for (const node of instance ? [instance.node, ...instance.hosts] : [])
    (widgetOf(node, NAME) ?? addPreview(node)).element.firstChild.src = `data:image/webp;base64,${detail.webp}`;
}

app.registerExtension({
  name: "H3Pack.Preview",
  setup() {
    after(api, "queuePrompt", () => (owner = activeWorkflow()));
    api.addEventListener("h3pack.preview", show);
    for (const ending of ["execution_success", "execution_error", "execution_interrupted", "reconnecting"])
      api.addEventListener(ending, removePreviews);
  },
});
