// Shows on each node what its last run said, a refusal included, for as long as that is true.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { idOf, instances, isActive, signature } from "./graph.js";
import { coalesced, onEdit } from "./hooks.js";
import { showNotes } from "./notes_box.js";
import { words } from "./words.js";

// By workflow, so that they outlive an undo or a change of tab: id → {lines, isRefusal, signature}.
const reports = new WeakMap();
// By prompt id, for those queued from this page: {reports, signatures}.
const jobs = new Map();
let queueing = Promise.resolve();

function activeReports() {
  const workflow = app.extensionManager.workflow.activeWorkflow ?? app;
  if (!reports.has(workflow)) reports.set(workflow, new Map());
  return reports.get(workflow);
}

const signatures = () => new Map([...instances()].map((instance) => [idOf(instance), signature(instance)]));

const refreshSoon = coalesced(() => {
  const shown = new Map();
  for (const instance of instances()) {
    const report = activeReports().get(idOf(instance));
    const isTrue = report && isActive(instance) && report.signature === signature(instance);
    // A subgraph's node shows the refusals inside it, since that is all that its user sees.
    for (const node of [instance.node, ...instance.hosts]) {
      const isShown = isTrue && (node === instance.node || report.isRefusal);
      shown.set(node, [...(shown.get(node) ?? []), ...(isShown ? [report] : [])]);
    }
  }
  for (const [node, found] of shown) showNotes(node, found);
});

/** A seed may change, or the user go on editing, while a job runs. Its report is then headed as an earlier one. */
function report(job, id, lines, isRefusal = false) {
  const instance = job.reports === activeReports() && [...instances()].find((other) => idOf(other) === id);
  const queued = job.signatures.get(id);
  if (!instance && !queued) return; // another pack's node
  const now = instance ? signature(instance) : queued;
  const heading = now !== queued && lines.length ? [words().lastRun] : [];
  job.reports.set(id, { lines: [...heading, ...lines], isRefusal, signature: now });
  refreshSoon();
}

function reportMistakes(job, nodeErrors) {
  for (const [id, { errors }] of Object.entries(nodeErrors ?? {})) {
    const lines = errors.map(({ type, message, details }) =>
      type === "custom_validation_failed" ? details.replace(/^\S+ - /, "") : `${message}: ${details}`,
    );
    report(job, id, [...new Set(lines)], true);
  }
}

/** The frontend announces neither what it queued nor why the server would not take it. */
function watchQueueing() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...args) {
    const job = { reports: activeReports(), signatures: signatures() };
    const answer = queuePrompt.apply(this, args);
    const accepted = ({ prompt_id, node_errors }) => {
      jobs.set(prompt_id, job);
      for (const [id, { isRefusal }] of job.reports) if (isRefusal) job.reports.delete(id);
      reportMistakes(job, node_errors);
      refreshSoon();
    };
    queueing = answer.then(accepted, (error) => reportMistakes(job, error.response?.node_errors));
    return answer;
  };
}

function onJob(kind, listener) {
  api.addEventListener(kind, async ({ detail }) => {
    await queueing; // a quick job's messages overtake the answer that gives its id
    listener(jobs.get(detail.prompt_id) ?? { reports: activeReports(), signatures: new Map() }, detail);
  });
}

app.registerExtension({
  name: "H3Pack.Notes",
  setup() {
    watchQueueing();
    onEdit(refreshSoon);
    onJob("execution_cached", (job, { nodes }) => {
      // What is not cached has changed in some way, if only in a file.
      for (const [id, { isRefusal }] of job.reports) if (!isRefusal && !nodes.includes(id)) job.reports.delete(id);
      refreshSoon();
    });
    onJob("executed", (job, { node, output }) => report(job, node, output?.notes ?? []));
    onJob("execution_error", (job, { node_id, exception_message }) =>
      report(job, node_id, [exception_message.trim()], true),
    );
    for (const ending of ["execution_success", "execution_error", "execution_interrupted"])
      onJob(ending, (_, { prompt_id }) => jobs.delete(prompt_id));
  },
  afterConfigureGraph: refreshSoon,
});
