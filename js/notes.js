// Shows on each node what its run says or its last run said, a refusal included, for as long as that is true.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { idOf, instances, isActive, signature } from "./graph.js";
import { coalesced, onEdit } from "./hooks.js";
import { showNotes } from "./notes_box.js";
import { failureOf, mistakeOf, rewordMistakes } from "./refusals.js";
import { translate, translation } from "./translating.js";
import { language, words } from "./words.js";

const KINDS = ["status", "refusal", "problem", "warning", "note"];
const TIMING = /[\d.]+ s a step/; // all that differs between two shots' "In use"

// By workflow, so that they outlive an undo or a change of tab:
// id → {notes, refusals, status, isRunning, isEarlier, signature}.
const reports = new WeakMap();
// By prompt id, for those queued from this page: {reports, signatures}.
const jobs = new Map();
const statuses = new WeakMap(); // by node: the status that it shows, and any later ones
let queueing = Promise.resolve();
let running; // {job, id} of the node whose notes are still coming

function activeReports() {
  const workflow = app.extensionManager.workflow.activeWorkflow ?? app;
  if (!reports.has(workflow)) reports.set(workflow, new Map());
  return reports.get(workflow);
}

const signatures = () => new Map([...instances()].map((instance) => [idOf(instance), signature(instance)]));

const kindOf = (note) => note.match(/(?:^|: )(Problem|Warning): /)?.[1].toLowerCase() ?? "note";

/** A report's `{text, kind}`, each once and the most urgent first, since a long list scrolls. */
function linesOf({ notes, refusals, status, isEarlier }) {
  const distinct = [...new Map(notes.map((note) => [note.replace(TIMING, ""), note])).values()];
  const lines = [
    ...(status ? [{ text: status, kind: "status" }] : []),
    ...[...new Set(refusals)].map((text) => ({ text, kind: "refusal" })),
    ...distinct.map((text) => ({ text, kind: kindOf(text) })),
  ].sort((one, other) => KINDS.indexOf(one.kind) - KINDS.indexOf(other.kind));
  return isEarlier && lines.length ? [{ text: words().lastRun, kind: "note" }, ...lines] : lines;
}

const isUntranslated = (text) => translation(text) === undefined;

/** Whether a line must wait for its translation. English is right as it comes, unless it names a flag. */
const isPending = ({ text }) => isUntranslated(text) && (language() !== "en" || text.includes("--"));

/** Steps can be quicker than the server's answers, so a node shows its latest status that has been translated. */
function withReadableStatus(node, lines) {
  const [first, ...rest] = lines;
  if (first?.kind !== "status") {
    statuses.delete(node);
    return lines;
  }
  const recent = (statuses.get(node) ?? []).filter(({ text }) => text !== first.text).concat(first);
  const readable = recent.findLastIndex((line) => !isPending(line));
  statuses.set(node, recent.slice(Math.max(readable, 0)));
  return readable < 0 ? rest : [recent[readable], ...rest];
}

const refreshSoon = coalesced(() => {
  const shown = new Map();
  const add = (node, lines) => shown.set(node, [...(shown.get(node) ?? []), ...lines]);
  for (const instance of instances()) {
    const report = activeReports().get(idOf(instance));
    const isTrue = report && (report.isRunning || (isActive(instance) && report.signature === signature(instance)));
    add(instance.node, isTrue ? linesOf(report) : []);
    // A subgraph's node shows the progress and the refusals inside it, since it is all that its user sees.
    for (const host of instance.hosts) add(host, isTrue ? linesOf({ ...report, notes: [] }) : []);
  }
  const texts = [...shown.values()].flat().map(({ text }) => text);
  if (texts.some(isUntranslated)) translate(texts).then(refreshSoon);
  for (const [node, all] of shown) {
    const lines = withReadableStatus(node, all);
    if (lines.some(isPending)) continue;
    const worded = lines.map(({ text, kind }) => ({ text: translation(text) ?? text, kind }));
    showNotes(node, worded);
  }
});

/** A seed may change, or the user go on editing, while a job runs. Its report is then headed as an earlier one. */
function report(job, id, { notes = [], refusals = [], status = null, isRunning = false }) {
  const instance = job.reports === activeReports() && [...instances()].find((other) => idOf(other) === id);
  const queued = job.signatures.get(id);
  if (!instance && !queued) return; // another pack's node
  const now = instance ? signature(instance) : queued;
  const isEarlier = now !== queued && !isRunning;
  job.reports.set(id, { notes, refusals, status, isRunning, isEarlier, signature: now });
  refreshSoon();
}

/** Takes the running node's status away. What it has said stays, and is returned if it has this `id`. */
function stopRunning(id) {
  const last = running;
  running = undefined;
  const notes = last?.job.reports.get(last.id)?.notes;
  if (notes) report(last.job, last.id, { notes });
  return last?.id === id ? notes : undefined;
}

function reportMistakes(job, nodeErrors) {
  for (const [id, { errors }] of Object.entries(nodeErrors ?? {})) report(job, id, { refusals: errors.map(mistakeOf) });
}

/** The frontend announces neither what it queued nor why the server would not take it. */
function watchQueueing() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...args) {
    const job = { reports: activeReports(), signatures: signatures() };
    const answer = queuePrompt.apply(this, args);
    const accepted = ({ prompt_id, node_errors }) => {
      jobs.set(prompt_id, job);
      for (const [id, { refusals }] of job.reports) if (refusals.length) job.reports.delete(id);
      reportMistakes(job, node_errors);
      refreshSoon();
      return rewordMistakes(node_errors);
    };
    const refused = (error) => {
      reportMistakes(job, error.response?.node_errors);
      return rewordMistakes(error.response?.node_errors); // the frontend shows them too, as soon as it has them
    };
    const handled = answer.then(accepted, refused);
    // The frontend then changes the seeds, which would hide a report that had been made before.
    queueing = handled.then(() => new Promise((resume) => setTimeout(resume)));
    return handled.then(() => answer);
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
      for (const [id, { refusals }] of job.reports) if (!refusals.length && !nodes.includes(id)) job.reports.delete(id);
      refreshSoon();
    });
    onJob("h3pack.notes", (job, { node, notes, status }) => {
      if (running?.id !== node) stopRunning();
      running = { job, id: node };
      report(job, node, { notes, status, isRunning: true });
    });
    onJob("executed", (job, { node, output }) => {
      if (running?.id === node) stopRunning();
      report(job, node, { notes: output?.notes ?? [] });
    });
    onJob("execution_error", (job, error) =>
      report(job, error.node_id, { notes: stopRunning(error.node_id), refusals: [failureOf(error)] }),
    );
    for (const ending of ["execution_success", "execution_error", "execution_interrupted"])
      onJob(ending, (_, { prompt_id }) => {
        stopRunning();
        jobs.delete(prompt_id);
      });
    api.addEventListener("reconnecting", () => stopRunning()); // the server may have died
  },
  afterConfigureGraph: refreshSoon,
});
