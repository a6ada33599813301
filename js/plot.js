// Shows a training node's plot when its result comes from the cache, and so with no live preview.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const previewed = new Set(); // the nodes that sent one in the running job

app.registerExtension({
  name: "H3Pack.Plot",
  setup() {
    api.addEventListener("execution_start", () => previewed.clear());
    api.addEventListener("b_preview_with_metadata", ({ detail }) => previewed.add(detail.displayNodeId));
    api.addEventListener("executed", async ({ detail: { node, prompt_id, output } }) => {
      if (!output?.notes || !output.plot || previewed.has(node)) return;
      const answer = await api.fetchApi(`/view?${new URLSearchParams(output.plot[0])}`, { cache: "no-store" });
      if (!answer.ok) return; // the user has deleted it
      const preview = { blob: await answer.blob(), nodeId: node, displayNodeId: node, jobId: prompt_id };
      const before = app.nodePreviewImages[node];
      api.dispatchCustomEvent("b_preview_with_metadata", preview);
      // Later frontends take no preview once its job has ended. The plot then becomes the node's picture.
      const shown = app.nodeOutputs[node];
      if (app.nodePreviewImages[node] === before && shown?.plot?.[0].subfolder === output.plot[0].subfolder)
        app.nodeOutputs = { ...app.nodeOutputs, [node]: { ...shown, images: output.plot } };
    });
  },
});
