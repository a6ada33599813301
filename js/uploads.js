// Buttons that send a list, a latents file or a dataset's folder to the server's input folder, and pick it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { fileWidgets, refreshChoices } from "./choices.js";
import { idOf, instances } from "./graph.js";
import { element, keepOwnHeight } from "./panel.js";
import { locale } from "./words.js";

const TABLES = [".csv", ".tsv", ".jsonl", ".ndjson", ".json"];
const LISTS = [...TABLES, ".txt"];
const WEIGHTS = [".safetensors", ".npz", ".pt", ".pth", ".h3train", ".h3latent"]; // no dataset reads these
const MEGABYTE = 2 ** 20; // as ComfyUI counts its limit

const hasSuffix = (name, suffixes) => suffixes.some((suffix) => name.toLowerCase().endsWith(suffix));

/** The uppermost table in a folder, or else text file: the others are likely to be captions or notes. */
function listIn(folder, choices) {
  const lists = choices.filter((choice) => choice.startsWith(`${folder}/`));
  lists.sort((one, other) => one.split("/").length - other.split("/").length);
  return lists.find((list) => hasSuffix(list, TABLES)) ?? lists[0];
}

// `suffixes` are those of a single file. `choice` is what the node calls an upload that got this name.
const LIST = { name: "uploadList", suffixes: LISTS, choice: (name) => name };
const BUTTONS = {
  H3PackPromptList: [LIST],
  H3PackTrain: [LIST, { name: "uploadListFolder", choice: listIn }],
  H3PackFinetune: [{ name: "uploadFolder", choice: (name) => name }],
  H3PackLoadLatent: [
    { name: "uploadLatents", suffixes: [".h3latent", ".safetensors"], choice: (name) => `input/${name}` },
  ],
};

const WORDS = {
  en: {
    uploadList: "Upload a list",
    uploadListFolder: "Upload a list's folder",
    uploadFolder: "Upload a folder of clips",
    uploadLatents: "Upload latents",
    uploading: (number, count) => `Uploading ${number} of ${count}…`,
    uploaded: (name) => `Uploaded as ${name}.`,
    renamed: (own, name) => `The server already has ${own}, which stays as it is. Yours is uploaded as ${name}.`,
    leftOut: (count) => `Caches and weights are not uploaded (${count}).`,
    failed: "Nothing was uploaded",
    empty: "The folder holds no clips, captions or lists.",
    wrongKind: (name, suffixes) => `${name} is not a file of these kinds: ${suffixes.join(", ")}.`,
    tooLarge: (name, size, limit) =>
      `${name} has ${size} MB, and this server takes files of up to ${limit} MB. Start ComfyUI with a larger ` +
      "max-upload-size, or copy it into the server's input folder.",
    refusedSize: (name, size) =>
      `${name} has ${size} MB, which is over the limit of the server or of a proxy before it. Raise that limit, ` +
      "or copy it into the server's input folder.",
    notStored: (name, cause) => `The server did not store ${name} (${cause}). Check its name and the server's disk.`,
    lost: (name) => `The connection broke, or ${name} could not be read. Try again.`,
    unusable: (name) => `${name} is uploaded, but holds nothing that this node can open.`,
    otherName: "it cannot keep that name",
  },
  zh: {
    uploadList: "上传列表",
    uploadListFolder: "上传列表所在的文件夹",
    uploadFolder: "上传片段文件夹",
    uploadLatents: "上传 Latent 文件",
    uploading: (number, count) => `正在上传第 ${number} 个，共 ${count} 个…`,
    uploaded: (name) => `已上传为 ${name}。`,
    renamed: (own, name) => `服务器上已有 ${own}，它保持不变。你的已上传为 ${name}。`,
    leftOut: (count) => `缓存和权重文件未上传（${count} 个）。`,
    failed: "没有上传任何内容",
    empty: "这个文件夹中没有片段、描述或列表。",
    wrongKind: (name, suffixes) => `${name} 不是这些类型的文件：${suffixes.join("、")}。`,
    tooLarge: (name, size, limit) =>
      `${name} 有 ${size} MB，而这台服务器最多接收 ${limit} MB 的文件。请用更大的 max-upload-size 启动 ComfyUI，` +
      "或把它复制到服务器的 input 文件夹。",
    refusedSize: (name, size) =>
      `${name} 有 ${size} MB，超过了服务器或其代理的上限。请提高上限，或把它复制到服务器的 input 文件夹。`,
    notStored: (name, cause) => `服务器未能保存 ${name}（${cause}）。请检查它的名称和服务器的磁盘。`,
    lost: (name) => `连接中断，或无法读取 ${name}。请重试。`,
    unusable: (name) => `${name} 已上传，但其中没有此节点能打开的内容。`,
    otherName: "无法保留这个名称",
  },
};
const words = () => WORDS[locale()] ?? WORDS.en;

const pathOf = (file) => file.webkitRelativePath || file.name;
const megabytes = (bytes) => Math.ceil((10 * bytes) / MEGABYTE) / 10;
const tell = (message) => app.extensionManager.toast.add({ summary: "H3 Pack", ...message });

/** Not `api.fetchApi`, which gives up on a slow upload. */
async function post(route, name, body) {
  const answer = await fetch(api.apiURL(route), { method: "POST", body }).catch(() => {
    throw new Error(words().lost(name));
  });
  if (answer.status === 413) throw new Error(words().refusedSize(name, megabytes(body.get("image").size)));
  if (!answer.ok) throw new Error(words().notStored(name, `HTTP ${answer.status}`));
  return (await answer.json()).name;
}

/** Gives the name that the file got. ComfyUI's route takes any kind of file, and replaces none. */
function send(file, type, subfolder = "") {
  const form = new FormData();
  form.append("image", file, file.name);
  form.append("type", type);
  form.append("subfolder", subfolder);
  return post("/upload/image", pathOf(file), form);
}

async function sendFolder(files, name, progress) {
  const random = crypto.getRandomValues(new Uint8Array(16)); // `randomUUID` needs HTTPS
  const draft = `h3pack_upload_${[...random].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
  for (const [index, file] of files.entries()) {
    progress(index + 1);
    const stored = await send(file, "temp", [draft, ...pathOf(file).split("/").slice(1, -1)].join("/"));
    // Under another name, a clip and its caption would no longer be a pair.
    if (stored !== file.name) throw new Error(words().notStored(pathOf(file), words().otherName));
  }
  return post(`/h3pack/folder?${new URLSearchParams({ draft, name })}`, name);
}

async function check(files, suffixes) {
  if (!files.length) throw new Error(words().empty);
  if (suffixes && !hasSuffix(files[0].name, suffixes)) throw new Error(words().wrongKind(files[0].name, suffixes));
  const { max_upload_size: limit } = await (await api.fetchApi("/features")).json();
  const large = files.find(({ size }) => size > limit);
  if (large) throw new Error(words().tooLarge(pathOf(large), megabytes(large.size), megabytes(limit)));
}

/** Gives the function that picks a file on this node. An undo may have built the node anew by then. */
function chooser(node) {
  const workflow = app.extensionManager.workflow.activeWorkflow;
  const id = idOf([...instances()].find((instance) => instance.node === node));
  return (choice) => {
    const instance = [...instances()].find((other) => idOf(other) === id && other.node.type === node.type);
    if (!instance || workflow !== app.extensionManager.workflow.activeWorkflow) return;
    const widget = fileWidgets(instance).at(-1);
    const earlier = widget.value;
    widget.value = choice;
    widget.callback?.(choice);
    instance.node.onWidgetChanged?.(widget.name, choice, earlier, widget); // which clears the frontend's error
    workflow.changeTracker.captureCanvasState();
  };
}

async function upload(node, button, picked, showLabel) {
  const choose = chooser(node);
  const isFolder = !button.suffixes;
  const files = picked.filter(({ name }) => !isFolder || !hasSuffix(name, WEIGHTS));
  const progress = (number) => showLabel(words().uploading(number, files.length));
  let own, name;
  try {
    await check(files, button.suffixes);
    own = pathOf(files[0]).split("/")[0];
    progress(1);
    name = isFolder ? await sendFolder(files, own, progress) : await send(files[0], "input");
  } catch (error) {
    return tell({ severity: "error", summary: words().failed, detail: error.message });
  }
  const choices = await refreshChoices(node.type);
  const choice = button.choice(name, choices);
  if (!choices.includes(choice)) return tell({ severity: "error", detail: words().unusable(name) });
  choose(choice);
  const lines = [name === own ? words().uploaded(name) : words().renamed(own, name)];
  if (files.length < picked.length) lines.push(words().leftOut(picked.length - files.length));
  tell({ severity: "success", detail: lines.join(" "), life: 8000 });
}

function addButton(node, button) {
  const picker = element("input", { type: "file", accept: button.suffixes ?? "", webkitdirectory: !button.suffixes });
  let isBusy = false;
  const open = () => isBusy || picker.click();
  const widget = node.addWidget("button", `h3pack_${button.name}`, "", open, { serialize: false });
  widget.serialize = false; // this keeps it out of the workflow, and the option out of the API prompt
  const showLabel = (text) => {
    widget.label = text;
    node.setDirtyCanvas(true);
  };
  showLabel(words()[button.name]);
  picker.onchange = async () => {
    const picked = [...picker.files];
    picker.value = ""; // so that the same file can be picked again
    isBusy = true;
    await upload(node, button, picked, showLabel).finally(() => {
      isBusy = false;
      showLabel(words()[button.name]);
    });
  };
}

app.registerExtension({
  name: "H3Pack.Uploads",
  nodeCreated(node) {
    if (!BUTTONS[node.comfyClass]) return;
    keepOwnHeight(node); // a workflow from before the button has no room for it
    for (const button of BUTTONS[node.comfyClass]) addButton(node, button); // last, so that no saved value moves
  },
});
