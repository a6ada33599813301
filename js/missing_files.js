// Lets the frontend list each missing model file once, with its folder and its link.
//
// Our loaders refuse a missing file in their own words, and ComfyUI repeats such a refusal for every input that
// was checked. The frontend would count each as an issue, beside the missing models that it found by itself.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { idOf, instances, valueOf } from "./graph.js";
import "./notes.js"; // first, so that it reads the refusal as the server worded it

const LOADERS = ["H3PackLoader", "H3PackLora", "H3PackTrain", "H3PackFinetune"];
const OURS = "custom_validation_failed";

function isMissing(instance, name) {
  const choices = instance.node.widgets.find((widget) => widget.name === name)?.options.values;
  const value = valueOf(instance, name);
  return Array.isArray(choices) && value !== undefined && !choices.includes(value);
}

/** Keeps a refusal only for the inputs that it is about, as the kind that the frontend merges with its own. */
function once(instance, errors) {
  const refusals = errors.filter(({ type }) => type === OURS);
  const missing = refusals
    .filter(({ extra_info }) => isMissing(instance, extra_info.input_name))
    .map((error) => {
      const received_value = valueOf(instance, error.extra_info.input_name);
      return { ...error, type: "value_not_in_list", extra_info: { ...error.extra_info, received_value } };
    });
  return [...errors.filter(({ type }) => type !== OURS), ...(missing.length ? missing : refusals.slice(0, 1))];
}

function tidy(answer) {
  if (!answer?.node_errors) return;
  const tidied = { ...answer.node_errors };
  for (const instance of instances()) {
    const refused = tidied[idOf(instance)];
    if (refused && LOADERS.includes(refused.class_type))
      tidied[idOf(instance)] = { ...refused, errors: once(instance, refused.errors) };
  }
  answer.node_errors = tidied;
}

app.registerExtension({
  name: "H3Pack.MissingFiles",
  setup() {
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = function (...args) {
      const answer = queuePrompt.apply(this, args);
      answer.then(tidy, (error) => tidy(error.response));
      return answer;
    };
  },
});
