// Gives H3 Edit a button that opens a frame of its video in ComfyUI's mask editor.
// The frame goes into a stock Load Image on the `mask` input, which the editor knows, and which keeps the mask.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { locale } from "./words.js";

const PAINTED = "h3pack_frame"; // a property of Load Image: the video and the time that its picture is from
const [IMAGE, MASK] = [0, 1]; // its outputs
const GAP = 60;
const WORDS = {
  en: {
    paint: "Paint the mask",
    title: "Painted frame",
    noVideo: "Connect Load Video straight to the video input, and pick a file. Then paint.",
    noFrame: (file, time) => `${file} gives no frame at ${time} s. Check the video and start_time.`,
    notSaved: "ComfyUI did not take the frame into its input folder.",
  },
  zh: {
    paint: "涂抹遮罩",
    title: "涂抹的帧",
    noVideo: "请先把“加载视频”直接接到“视频”输入并选好文件，再涂抹。",
    noFrame: (file, time) => `无法读取 ${file} 在 ${time} 秒处的画面。请检查视频和“开始时间”。`,
    notSaved: "ComfyUI 未能把这一帧存入 input 文件夹。",
  },
};

const words = () => WORDS[locale()] ?? WORDS.en;
const widgetOf = (node, name) => node.widgets.find((widget) => widget.name === name);

/** The node that feeds an input, if it is of this class. */
function feeder(node, input, kind) {
  const source = node.getInputNode(node.findInputSlot(input));
  return source?.comfyClass === kind ? source : undefined;
}

/** Saves the frame in the input folder, where an upload replaces no file, and gives its name. */
async function saveFrame(video, time) {
  const frame = await api.fetchApi(`/h3pack/frame?${new URLSearchParams({ video, time })}`);
  if (!frame.ok) throw new Error(words().noFrame(video, time));
  const stem = video.split(/[\\/]/).at(-1).replace(/\.[^.]*$/, "");
  const body = new FormData();
  body.append("image", await frame.blob(), `${stem}_frame.png`);
  const saved = await api.fetchApi("/upload/image", { method: "POST", body });
  if (!saved.ok) throw new Error(words().notSaved);
  return (await saved.json()).name;
}

function addLoader(edit) {
  const loader = LiteGraph.createNode("LoadImage", words().title);
  loader.pos = [edit.pos[0] - loader.size[0] - GAP, edit.pos[1] + edit.size[1] + GAP];
  edit.graph.add(loader);
  loader.connect(MASK, edit, edit.findInputSlot("mask"));
  return loader;
}

async function paint(edit) {
  const source = feeder(edit, "video", "LoadVideo");
  const video = source && widgetOf(source, "file").value;
  if (!video) throw new Error(words().noVideo);
  const time = widgetOf(edit, "start_time").value;
  let loader = feeder(edit, "mask", "LoadImage");
  const hasPicture = Boolean(loader) && (await hasFile(loader));
  if (!hasPicture || loader.properties[PAINTED] !== `${video} at ${time}`) {
    const name = await saveFrame(video, time);
    // An earlier mask stays in its own node, as does a picture that has another use.
    if (!loader || hasPicture || loader.isOutputConnected(IMAGE)) loader = addLoader(edit);
    const image = widgetOf(loader, "image");
    if (!image.options.values.includes(name)) image.options.values.push(name);
    image.setValue(name, { node: loader, canvas: app.canvas });
    image.callback(name); // which shows it, also if only its file is new
    loader.properties[PAINTED] = `${video} at ${time}`;
  }
  app.canvas.selectNode(loader);
  await app.extensionManager.command.execute("Comfy.MaskEditor.OpenMaskEditor");
}

/** Whether Load Image's file exists. A workflow may have come without its files. */
async function hasFile(loader) {
  const path = widgetOf(loader, "image").value.replace(/ \[input\]$/, "").split("/");
  const file = new URLSearchParams({ filename: path.pop(), subfolder: path.join("/"), type: "input" });
  return (await api.fetchApi(`/view?${file}`, { method: "HEAD", cache: "no-store" })).ok;
}

function warn({ message }) {
  app.extensionManager.toast.add({ severity: "warn", summary: words().paint, detail: message, life: 10_000 });
}

app.registerExtension({
  name: "H3Pack.Paint",
  nodeCreated(node) {
    if (node.comfyClass !== "H3PackEdit") return;
    const button = node.addWidget("button", "h3pack_paint", null, () => paint(node).catch(warn), { serialize: false });
    Object.assign(button, { label: words().paint, serialize: false });
  },
});
