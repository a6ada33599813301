// Fills in a file name's `%date:…%` and `%Node.widget%`, which the frontend does only for its own save nodes.
import { app } from "../../scripts/app.js";
import { isOurs } from "./hooks.js";

app.registerExtension({
  name: "H3Pack.Prefix",
  nodeCreated(node) {
    const widget = isOurs(node) && node.widgets?.find(({ name }) => name === "filename_prefix");
    if (widget) widget.serializeValue = () => comfyAPI.utils.applyTextReplacements(app, widget.value);
  },
});
