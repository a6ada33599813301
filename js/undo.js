// A node grows when its result arrives. The frontend takes that for an edit, and the next Ctrl+Z undoes only it.
import { app } from "../../scripts/app.js";
import { instances } from "./graph.js";

/** Records the heights as they are before the user acts. The user's own resizing is already an undo step by then. */
function acceptGrowth() {
  const state = app.extensionManager.workflow.activeWorkflow?.changeTracker?.activeState;
  if (!state || instances().next().done) return; // a workflow without our nodes is left alone
  for (const saved of [state, ...(state.definitions?.subgraphs ?? [])]) {
    const graph = saved === state ? app.rootGraph : app.rootGraph.subgraphs.get(saved.id);
    for (const { id, size } of saved.nodes) {
      const node = graph?.getNodeById(id);
      if (node && size && node.size[1] !== size[1]) size[1] = node.serialize().size[1];
    }
  }
}

app.registerExtension({
  name: "H3Pack.Undo",
  setup() {
    for (const kind of ["pointerdown", "keydown"]) addEventListener(kind, acceptGrowth, { capture: true });
  },
});
