// The run's answer, with what it lacks, its sources and its files.
import { alertLine, h, icon, section } from "../common/dom.js";
import { actionButton } from "../common/buttons.js";
import { openDialog } from "../common/dialog.js";
import { inPageWords } from "../common/errors.js";
import { counted, isFinal, shownJson } from "../common/format.js";
import { gapList, prose, sourceList } from "../common/prose.js";
import { server } from "../server/server.js";

async function openFile(runId, artifact) {
  const { text, bytes } = await server.view("file", { run_id: runId, path: artifact.name });
  const body = [
    h("p.id", {}, `${artifact.mime_type} · ${counted(bytes, "byte")}`),
    text == null ? h("p", {}, "This is not a text file.") : h("pre", { tabindex: 0 }, text),
  ];
  const confirm = server.canDownload() && "Download";
  openDialog({ title: artifact.name, body, wide: true, confirm, action: () => server.download(runId, artifact) });
}

function verdict({ verified, verified_by }) {
  const words = verified ? `Checked by ${verified_by}` : `Rejected by the verifier, ${verified_by}`;
  return verified != null && h("p.verdict", {}, icon(verified ? "completed" : "partial"), words);
}

export function answerPage(run, select) {
  const alert = alertLine();
  const file = (artifact) =>
    actionButton(".file", [icon("file"), artifact.name], alert, () => openFile(run.run_id, artifact));
  const absent = isFinal(run.status) ? "This run gave no answer." : "The answer appears here when the run ends.";
  const answer = run.data == null ? prose(run.rendered, run.answer, run.sources) : prose(null, shownJson(run.data));
  return h(
    "article",
    {},
    h("h2.unseen", {}, "Answer"),
    verdict(run),
    run.answer ? answer : h("p.nothing", {}, absent),
    gapList(run.gaps, select),
    sourceList(run.sources),
    run.artifacts.length > 0 && section("Files", h(".chips", {}, run.artifacts.map(file)), alert),
    run.warnings.map((warning) => h("p.note", {}, inPageWords(warning))),
  );
}
