// H3 Doctor's buttons, which copy its report and its download commands.
import { app } from "../../scripts/app.js";
import { after } from "./hooks.js";
import { locale } from "./words.js";

const WORDS = {
  en: {
    report: "Copy the report",
    commands: "Copy the download commands",
    copied: "Copied.",
    notRun: "Run H3 Doctor first.",
    nothing: "No file that H3 needs is left to download.",
  },
  zh: {
    report: "复制报告",
    commands: "复制下载命令",
    copied: "已复制。",
    notRun: "请先运行 H3 诊断。",
    nothing: "H3 所需的文件都不必再下载。",
  },
};
const words = () => WORDS[locale()] ?? WORDS.en;

/** `navigator.clipboard` would not do: a page from another machine has it only over HTTPS. */
function copy(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
    event.stopImmediatePropagation(); // or the canvas would copy the selected nodes
  };
  addEventListener("copy", fill, { capture: true });
  document.execCommand("copy");
  removeEventListener("copy", fill, { capture: true });
}

function tell(summary, severity = "info") {
  app.extensionManager.toast.add({ severity, summary, life: 3000 });
}

app.registerExtension({
  name: "H3Pack.Doctor",
  nodeCreated(node) {
    if (node.comfyClass !== "H3PackDoctor") return;
    let result;
    after(node, "onExecuted", (output) => (result = output));
    for (const key of ["report", "commands"]) {
      const press = () => {
        const lines = (result ?? app.nodeOutputs[node.id])?.[key]; // an undo builds the node anew
        if (!lines?.length) return tell(lines ? words().nothing : words().notRun);
        copy(lines.map((line) => `${line}\n`).join(""));
        tell(words().copied, "success");
      };
      const button = node.addWidget("button", `h3pack_copy_${key}`, null, press, { serialize: false });
      Object.assign(button, { label: words()[key], serialize: false });
    }
  },
});
