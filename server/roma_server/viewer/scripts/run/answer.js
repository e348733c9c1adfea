// The run's answer, with what it lacks, its sources and its files.
import { h, icon } from "../common/dom.js";
import { inPageWords } from "../common/errors.js";
import { isFinal, shownJson } from "../common/format.js";
import { gapList, prose, sourceList } from "../common/prose.js";
import { madeFiles } from "../jobs/files.js";

function verdict({ verified, verified_by }) {
  const words = verified ? `Checked by ${verified_by}` : `Rejected by the verifier, ${verified_by}`;
  return verified != null && h("p.verdict", {}, icon(verified ? "completed" : "partial"), words);
}

export function answerPage(run, select) {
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
    madeFiles(run),
    run.warnings.map((warning) => h("p.note", {}, inPageWords(warning))),
  );
}
