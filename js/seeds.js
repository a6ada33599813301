// Puts H3 Sampler's seed back after a cancel, so that Run goes on although the seed's control has changed it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { idOf, instances, promotions } from "./graph.js";
import { locale } from "./words.js";

const WORDS = {
  en: {
    summary: "Run goes on from here",
    detail: "H3 Sampler has the cancelled render's seed again. For a new clip, change the seed.",
  },
  zh: {
    summary: "再次运行即可继续",
    detail: "H3 采样器已恢复被取消渲染的种子。要生成新片段，请更改种子。",
  },
};

// The last job that this page queued: {id, workflow, prompt, moved}. An earlier one's seed was passed on purpose.
let last;

const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;

/** Each sampler whose seed is typed in: its id, the widget that holds the seed, and that widget's control. */
function* seeds() {
  for (const instance of instances()) {
    const input = instance.node.comfyClass === "H3PackSampler" && instance.node.inputs.find(({ name }) => name === "seed");
    const steps = input ? promotions(instance, input) : [];
    const { link, widget } = steps.at(-1) ?? {};
    if (widget && !link) yield { id: idOf(instance), widget, control: steps[0].widget?.linkedWidgets?.[0] };
  }
}

function watchQueueing() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...args) {
    const answer = queuePrompt.apply(this, args);
    const job = { workflow: activeWorkflow(), prompt: args[1]?.output ?? {}, moved: new Map() };
    answer.then(
      ({ prompt_id }) => (last = { ...job, id: prompt_id }),
      () => {}, // the frontend reports it
    );
    return answer;
  };
  api.addEventListener("promptQueued", () => {
    for (const { id, widget } of seeds()) last?.moved.set(id, widget.value);
  });
}

/** With the setting that moves seeds before each run, the control would undo our work. */
function skipOnce(control, widget) {
  const { beforeQueued } = control;
  const seed = widget.value;
  control.beforeQueued = function (...args) {
    control.beforeQueued = beforeQueued;
    if (widget.value !== seed) beforeQueued?.apply(this, args);
  };
}

function putBack({ detail }) {
  if (detail.prompt_id !== last?.id || last.workflow !== activeWorkflow()) return;
  let isPutBack = false;
  for (const { id, widget, control } of seeds()) {
    const queued = last.prompt[id]?.inputs;
    const isUntouched = widget.value === last.moved.get(id);
    if (!queued || queued.resume === false || !isUntouched || !control || control.value === "fixed") continue;
    widget.value = queued.seed;
    widget.callback?.(queued.seed);
    skipOnce(control, widget);
    isPutBack = true;
  }
  if (!isPutBack) return;
  app.canvas.setDirty(true, true);
  app.extensionManager.toast.add({ severity: "info", life: 8000, ...(WORDS[locale()] ?? WORDS.en) });
}

app.registerExtension({
  name: "H3Pack.Seeds",
  setup() {
    watchQueueing();
    api.addEventListener("execution_interrupted", putBack);
  },
});
