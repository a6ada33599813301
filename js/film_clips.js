// Lists the clips of the film that H3 Load Latent names, with a picture of each, before anything runs.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { onChoices } from "./choices.js";
import { instances, valueOf } from "./graph.js";
import { after, coalesced, onEdit } from "./hooks.js";
import { addStyle, element, promptLines, showPanel } from "./panel.js";
import { locale } from "./words.js";

const KIND = "H3PackLoadLatent";
const TALLEST = 240;
const WORDS = {
  en: {
    film: (width, height, seconds) => `${width}×${height}, ${seconds} s`,
    clip: (number) => `Clip ${number}`,
    times: (start, stop) => `${start}–${stop} s`,
    seed: (seed) => `seed ${seed}`,
    cut: "cut",
    missing: "This file is not on the server. Pick another, or upload it.",
    damaged: "This file cannot be opened. Run the workflow to see why.",
  },
  zh: {
    film: (width, height, seconds) => `${width}×${height}，${seconds} 秒`,
    clip: (number) => `片段 ${number}`,
    times: (start, stop) => `${start}–${stop} 秒`,
    seed: (seed) => `种子 ${seed}`,
    cut: "硬切",
    missing: "服务器上没有这个文件。请另选一个，或上传它。",
    damaged: "无法打开这个文件。运行工作流可查看原因。",
  },
};
const words = () => WORDS[locale()] ?? WORDS.en;

addStyle(`
  .h3pack-clip { display: grid; grid-template-columns: 84px minmax(0, 1fr); gap: 8px }
  .h3pack-clip img { width: 84px; height: 48px; object-fit: contain; background: #000 }`);

let asked = new WeakMap(); // by node: {file}, of its latest request

function row({ number, start, seconds, join, seed, prompt, picture }) {
  const say = words();
  const facts = [say.times(start.toFixed(2), (start + seconds).toFixed(2))];
  if (join === "cut") facts.push(say.cut);
  if (seed !== null) facts.push(say.seed(seed));
  const text = element("div", {}, element("b", {}, say.clip(number)), ` ${facts.join(" · ")}`, promptLines(prompt));
  return element("div", { className: "h3pack-clip" }, element("img", { src: picture, draggable: false }), text);
}

async function contentOf(file) {
  const answer = await api.fetchApi(`/h3pack/film?${new URLSearchParams({ file })}`, { cache: "no-store" });
  const { status, width, height, clips } = answer.ok ? await answer.json() : { status: "damaged" };
  if (status !== "found") return [element("div", {}, words()[status])];
  const { start, seconds } = clips.at(-1);
  return [element("div", {}, words().film(width, height, (start + seconds).toFixed(2))), ...clips.map(row)];
}

async function show(node, file) {
  const request = { file };
  asked.set(node, request);
  const content = file ? await contentOf(file).catch(() => []) : []; // the frontend reports a lost server
  if (asked.get(node) === request && node.graph) showPanel(node, content, TALLEST);
}

const refreshSoon = coalesced(() => {
  const loaders = [...instances()].filter(({ node }) => node.type === KIND);
  for (const [node, file] of new Map(loaders.map((instance) => [instance.node, valueOf(instance, "file")])))
    if (!asked.has(node) || asked.get(node).file !== file) show(node, file);
});

app.registerExtension({
  name: "H3Pack.FilmClips",
  setup() {
    onEdit(refreshSoon);
    onChoices(() => {
      asked = new WeakMap();
      refreshSoon();
    });
  },
  afterConfigureGraph: refreshSoon,
  nodeCreated(node) {
    if (node.comfyClass !== KIND) return;
    after(node, "onAdded", refreshSoon);
    after(node.widgets[0], "callback", refreshSoon);
  },
});
