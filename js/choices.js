// Keeps the lists of files on our nodes current after an upload or a save, without reloading every node's.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { instances, promotions } from "./graph.js";

/** The input that picks a file, by node. */
export const FILE_INPUTS = {
  H3PackFinetune: "dataset",
  H3PackLoadLatent: "file",
  H3PackPromptList: "file",
  H3PackTrain: "dataset",
};

const latest = new Map(); // by node type, where it is newer than the frontend's definition
const listeners = [];

/** Runs `listener` whenever the files on the server may have changed. */
export const onChoices = (listener) => listeners.push(listener);

/** The widgets of an instance's file input, from its own out to the one that decides the value. */
export function fileWidgets(instance) {
  const input = instance.node.inputs.find(({ name }) => name === FILE_INPUTS[instance.node.type]);
  return promotions(instance, input).flatMap(({ widget }) => widget ?? []);
}

/** Asks the server for the files that this type of node can open, and offers them on each. */
export async function refreshChoices(type) {
  const definitions = await (await api.fetchApi(`/object_info/${type}`, { cache: "no-store" })).json();
  const { options } = definitions[type].input.required[FILE_INPUTS[type]][1];
  latest.set(type, options);
  for (const instance of instances())
    if (instance.node.type === type) for (const widget of fileWidgets(instance)) widget.options.values = options;
  listeners.forEach((listener) => listener());
  return options;
}

app.registerExtension({
  name: "H3Pack.Choices",
  setup() {
    api.addEventListener("executed", ({ detail }) => {
      const saved = (detail.output?.notes && detail.output.results) || [];
      if (saved.some((result) => JSON.parse(result).download?.name.includes(".h3latent")))
        refreshChoices("H3PackLoadLatent");
    });
  },
  refreshComboInNodes() {
    latest.clear();
    listeners.forEach((listener) => listener());
  },
  nodeCreated({ comfyClass: type, widgets }) {
    if (latest.has(type)) widgets.find(({ name }) => name === FILE_INPUTS[type]).options.values = latest.get(type);
  },
});
