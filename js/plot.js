// Draws a training run's plot on its node, from the numbers in the server's messages.
// A plot belongs to its run's name, and not to a job. The frontend's own previews would not do: it takes one only
// while its job runs, which a cached job barely does, and the classic canvas loads one only at its next redraw.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { chart } from "./chart.js";
import { idOf, instances, valueOf } from "./graph.js";
import { coalesced, onEdit } from "./hooks.js";
import { locale } from "./words.js";

const NAME = "h3pack_plot";
const CHART_HEIGHT = 170;
const FRAMES_HEIGHTS = { H3PackTrain: 0, H3PackFinetune: 70 }; // by the nodes that have a plot
const MARGIN = 6;
const WORDS = {
  en: { empty: "The plot appears here.", frames: "Frames of the latest samples" },
  zh: { empty: "曲线图将显示在这里。", frames: "最新样片的画面" },
};

const byRun = new Map();
const byNode = new Map(); // for a node whose `run_name` another gives
const drawn = new WeakMap(); // box → plot
const words = () => WORDS[locale()] ?? WORDS.en;

/** The box is there from the start, so that a result neither resizes the node nor makes a step to undo. */
function addBox(node) {
  const framesHeight = FRAMES_HEIGHTS[node.comfyClass];
  const height = CHART_HEIGHT + framesHeight;
  const box = document.createElement("div");
  box.className = "h3pack-plot";
  box.style.cssText = `position: relative; min-height: ${height}px; border-radius: 6px; pointer-events: none;
    background: var(--comfy-input-bg); color: var(--input-text); font: 12px sans-serif`;
  // Out of the flow, so that the node's size decides the picture's, and not the reverse.
  box.appendChild(document.createElement("div")).style.cssText = `position: absolute; inset: 0; display: grid;
    grid-template: minmax(0, ${CHART_HEIGHT}fr) minmax(0, ${framesHeight}fr) / minmax(0, 1fr); place-items: center`;
  const options = { margin: MARGIN, getMinHeight: () => height + 2 * MARGIN, hideOnZoom: false, serialize: false };
  node.addDOMWidget(NAME, NAME, box, options).serialize = false;
  draw(box, undefined);
}

function sampleFrames(file) {
  const image = Object.assign(new Image(), { alt: words().frames, onerror: () => image.remove() });
  image.src = api.apiURL(`/view?${new URLSearchParams(file)}`);
  image.style.cssText = "width: 100%; height: 100%; object-fit: contain";
  return image;
}

function draw(box, plot) {
  const content = box.firstChild;
  const before = drawn.get(box);
  drawn.set(box, plot);
  if (!plot) return content.replaceChildren(words().empty);
  if (plot.frames && plot.frames.time === before?.frames?.time) content.firstChild.replaceWith(chart(plot));
  else content.replaceChildren(chart(plot), ...(plot.frames ? [sampleFrames(plot.frames)] : []));
}

const refreshSoon = coalesced(() => {
  for (const instance of instances()) {
    const box = instance.node.widgets?.find(({ name }) => name === NAME)?.element;
    if (!box) continue;
    const runName = valueOf(instance, "run_name");
    const plot = runName === undefined ? byNode.get(idOf(instance)) : byRun.get(runName);
    if (plot !== drawn.get(box)) draw(box, plot);
  }
});

function remember(node, plot) {
  byRun.set(plot.run_name, plot);
  byNode.set(node, plot);
  refreshSoon();
}

app.registerExtension({
  name: "H3Pack.Plot",
  setup() {
    api.addEventListener("h3pack.plot", ({ detail }) => remember(detail.node, detail.plot));
    api.addEventListener("executed", ({ detail: { node, output } }) => {
      if (output?.notes && output.training) for (const plot of output.training) remember(node, plot);
    });
    onEdit(refreshSoon);
  },
  afterConfigureGraph: refreshSoon,
  nodeCreated(node) {
    if (node.comfyClass in FRAMES_HEIGHTS) addBox(node);
  },
});
