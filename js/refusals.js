// Puts our refusals into the user's language where the frontend shows them itself: its panel, or its dialog.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { translate } from "./translating.js";
import { language } from "./words.js";

const ENGLISH = "h3pack_english"; // where an error keeps its text as it came
const JOB_EVENT = /^(execut|progress|status)/;
const PATIENCE_MS = 10_000;

const isOurType = (type) => Boolean(type?.startsWith("H3Pack"));
// Our model and our VAEs also refuse inside ComfyUI's own nodes.
const isOurFailure = (error) => isOurType(error?.node_type) || /\.h3\.\w+\./.test(error?.exception_type ?? "");
const isOurCheck = ({ type }) => type === "custom_validation_failed";

/** What a node said when it failed, in English. */
export const failureOf = (error) => error[ENGLISH] ?? error.exception_message.trim();

/** Why the server would not queue a node, in English. ComfyUI puts an input's name before our own words. */
export const mistakeOf = (error) =>
  error[ENGLISH] ?? (isOurCheck(error) ? error.details.replace(/^\S+ - /, "") : `${error.message}: ${error.details}`);

async function reword(error, field, english) {
  error[ENGLISH] = english;
  [error[field]] = await translate([english]);
}

const rewordFailure = (error) => reword(error, "exception_message", failureOf(error));

/** Rewords the mistakes in the server's answer to a prompt. The frontend words ComfyUI's own. */
export function rewordMistakes(nodeErrors) {
  const ours = Object.values(nodeErrors ?? {}).filter(({ class_type }) => isOurType(class_type));
  const errors = ours.flatMap(({ errors }) => errors.filter(isOurCheck));
  return Promise.all(errors.map((error) => reword(error, "details", mistakeOf(error))));
}

/** The panel follows any change to these two. */
function rewordPanel() {
  const { lastExecutionError, lastNodeErrors } = app.extensionManager;
  if (isOurFailure(lastExecutionError)) rewordFailure(lastExecutionError);
  rewordMistakes(lastNodeErrors);
}

/** The dialog and the panel's report copy the text at once. So a failure waits for it, and what follows in turn. */
function holdFailures() {
  const dispatch = api.dispatchCustomEvent.bind(api);
  let held;
  api.dispatchCustomEvent = (...event) => {
    const [kind, detail] = event;
    if (held && JOB_EVENT.test(kind)) return Boolean(held.push(event));
    const isOurs = kind === "execution_error" && isOurFailure(detail);
    if (!isOurs || (language() === "en" && !failureOf(detail).includes("--"))) return dispatch(...event);
    held = [];
    Promise.race([rewordFailure(detail), new Promise((giveUp) => setTimeout(giveUp, PATIENCE_MS))]).then(() => {
      const later = held;
      held = undefined;
      dispatch(...event);
      for (const each of later) api.dispatchCustomEvent(...each);
    });
    return true;
  };
}

app.registerExtension({
  name: "H3Pack.Refusals",
  setup() {
    holdFailures();
    api.addEventListener("execution_error", () => setTimeout(rewordPanel));
  },
  afterConfigureGraph: () => void setTimeout(rewordPanel), // as after a change of language or of tab
});
