// Shows what a node saved, with a link to download it, and a list's clips side by side with prompt and seed.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { instances } from "./graph.js";
import { coalesced } from "./hooks.js";
import { addStyle, element, promptLines, showPanel } from "./panel.js";
import { locale } from "./words.js";

const KINDS = ["H3PackDecode", "H3PackExport", "H3PackSaveLatent"];
const TALLEST = 680; // three rows
const PAGE = 24; // a browser keeps only so many players
const WORDS = {
  en: {
    download: (name, size) => `Download ${name} (${size})`,
    downloadAll: (name, files, size) => `Download ${name} (${files} files, ${size})`,
    seed: (seed) => `Seed ${seed}`,
    warns: "see the warnings",
    playAll: "Play all",
    pauseAll: "Pause all",
    fullScreen: "Full screen",
    more: (count) => `Show more (${count} left)`,
  },
  zh: {
    download: (name, size) => `下载 ${name}（${size}）`,
    downloadAll: (name, files, size) => `下载 ${name}（${files} 个文件，${size}）`,
    seed: (seed) => `种子 ${seed}`,
    warns: "见警告",
    playAll: "全部播放",
    pauseAll: "全部暂停",
    fullScreen: "全屏",
    more: (count) => `显示更多（还有 ${count} 个）`,
  },
};
const words = () => WORDS[locale()] ?? WORDS.en;

addStyle(`
  .h3pack-results { display: grid; gap: 6px }
  .h3pack-results figure { display: flex; flex-direction: column; gap: 4px; margin: 0; min-width: 0 }
  .h3pack-results :is(video, img) { width: 100%; max-height: 160px; object-fit: contain; background: #000 }
  .h3pack-results audio { width: 100%; height: 40px }
  .h3pack-tools { display: flex; gap: 6px }
  .h3pack-tools > * { flex: 1 }
  .h3pack-panel > :fullscreen { align-content: start; padding: 16px; overflow-y: auto; font-size: 14px;
    background: var(--comfy-menu-bg) }
  .h3pack-panel > :fullscreen :is(video, img) { max-height: calc((100vh - 70px) / var(--rows) - 66px) }`);

const shownOn = new WeakMap();

function sizeOf(bytes) {
  const [unit, divisor] = bytes < 1e6 ? ["kB", 1e3] : bytes < 1e9 ? ["MB", 1e6] : ["GB", 1e9];
  return `${(bytes / divisor).toFixed(1)} ${unit}`;
}

function link({ url, name, files, bytes }) {
  const text = files > 1 ? words().downloadAll(name, files, sizeOf(bytes)) : words().download(name, sizeOf(bytes));
  return element("a", { className: "h3pack-button", href: api.apiURL(url), download: name }, text);
}

function player({ element: tag, url }) {
  const src = api.apiURL(url);
  if (tag === "img") return element("img", { src, draggable: false });
  if (tag === "audio") return element("audio", { src, controls: true, preload: "metadata" });
  return element("video", { src, controls: true, loop: true, playsInline: true, preload: "metadata" });
}

/** One of several results. A player's controls would hide much of so small a picture, so they come on demand. */
function tile({ prompt, seed, shown, download, warns }, number) {
  const say = words();
  const heading = element("b", {}, `${number}. `, seed !== null && say.seed(seed), warns && ` ⚠ ${say.warns}`);
  const caption = element("figcaption", {}, heading, promptLines(prompt));
  const media = shown && player(shown);
  if (shown?.element === "video") {
    Object.assign(media, { controls: false, tabIndex: 0 });
    media.onpointerenter = media.onfocus = () => (media.controls = true);
    media.onpointerleave = ({ pointerType }) => (media.controls = pointerType === "touch");
  }
  return element("figure", {}, media, caption, download && link(download));
}

/** A row for each prompt, where each has the same few seeds. */
function columnsFor(results) {
  const seeds = results.length / new Set(results.map(({ prompt }) => prompt)).size;
  return [2, 3, 4].includes(seeds) ? seeds : Math.min(results.length, 3);
}

const button = (text, onclick) => element("button", { className: "h3pack-button", onclick }, text);

/** Starts all clips together. Only the one under the pointer is heard. */
function playButton(grid) {
  let isPlaying = false;
  const videos = () => grid.querySelectorAll("video");
  const listen = ({ target }) => isPlaying && videos().forEach((video) => (video.muted = video !== target));
  grid.addEventListener("pointerover", listen);
  grid.addEventListener("pointerleave", listen);
  return button(words().playAll, ({ target }) => {
    isPlaying = !isPlaying;
    target.textContent = isPlaying ? words().pauseAll : words().playAll;
    for (const video of videos()) {
      video.muted = isPlaying;
      if (!isPlaying) video.pause();
      else Object.assign(video, { currentTime: 0 }).play().catch(() => {}); // a pause can overtake it
    }
  });
}

function gallery(results) {
  const grid = element("div", { className: "h3pack-results" });
  if (results.length === 1) {
    const [{ shown, download }] = results;
    grid.append(element("figure", {}, shown && player(shown), download && link(download)));
    return [grid];
  }
  const columns = columnsFor(results);
  grid.style.gridTemplateColumns = `repeat(${columns}, minmax(0, 1fr))`;
  grid.style.setProperty("--rows", Math.min(Math.ceil(results.length / columns), 3));

  const more = button("", addPage);
  function addPage() {
    const start = grid.children.length;
    grid.append(...results.slice(start, start + PAGE).map((result, index) => tile(result, start + index + 1)));
    more.textContent = words().more(results.length - grid.children.length);
    if (grid.children.length === results.length) more.style.display = "none";
  }
  addPage();
  if (!results.some(({ shown }) => shown)) return [grid, more];

  const enlarge = () => (document.fullscreenElement ? document.exitFullscreen() : grid.parentNode.requestFullscreen());
  const tools = [grid.querySelector("video") && playButton(grid), button(words().fullScreen, enlarge)];
  return [element("div", { className: "h3pack-tools" }, ...tools), grid, more];
}

// The frontend keeps each workflow's outputs through an undo or a change of tab, and loads a past job's.
const refreshSoon = coalesced(() => {
  for (const { node, hosts } of instances()) {
    if (!KINDS.includes(node.type)) continue;
    const results = app.nodeOutputs[hosts.length ? `${node.graph.id}:${node.id}` : node.id]?.results ?? [];
    const key = results.join();
    if (key === (shownOn.get(node) ?? "")) continue;
    shownOn.set(node, key);
    showPanel(node, results.length ? gallery(results.map((text) => JSON.parse(text))) : [], TALLEST);
  }
});

app.registerExtension({
  name: "H3Pack.Results",
  setup: () => api.addEventListener("executed", () => setTimeout(refreshSoon)), // after the frontend has stored it
  afterConfigureGraph: refreshSoon,
  onNodeOutputsUpdated: refreshSoon,
  nodeCreated(node) {
    if (node.comfyClass !== "H3PackExport") return;
    // The frontend's own preview stays when the next export has none, or has one of another kind.
    node.hideOutputImages = true;
    node.onDrawBackground = () => {};
  },
});
