// Nodes 2.0 would keep H3 Train's last live plot below the finished one.
import { app } from "../../scripts/app.js";
import { after } from "./hooks.js";

const stale = document.head.appendChild(document.createElement("style")).sheet;

function hideLivePlot(node) {
  // By its address, so that the next run's live plot shows again.
  const [address] = app.nodePreviewImages?.[node.id] ?? [];
  if (!address) return;
  const plot = `.lg-node img[src="${CSS.escape(address)}"]`;
  stale.insertRule(`${plot}, ${plot} + div { display: none }`);
}

app.registerExtension({
  name: "H3Pack.Plot",
  nodeCreated(node) {
    if (node.comfyClass === "H3PackTrain") after(node, "onExecuted", () => hideLivePlot(node));
  },
});
