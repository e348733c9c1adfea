// What stands under a run's title: why it stopped, where it came from, and the guidance that it was given.
import { h, icon } from "../common/dom.js";
import { inPageWords } from "../common/errors.js";
import { counted, dollars, money } from "../common/format.js";
import { nodeLink } from "../common/prose.js";

export function stopNotice({ error, usage }, about) {
  if (!error) return null;
  if (error.code !== "max_cost_usd") return h("p.notice", {}, inPageWords(error.message));
  const limit = about ? `its cost limit of ${dollars(about.cost_limit)}` : "its cost limit";
  return h(
    "p.notice",
    {},
    `The run stopped at ${limit}, having spent ${money(usage.cost_usd)}. `,
    "A call starts only if there is room for it, and part of the limit is held back for the answer.",
  );
}

export function guidanceList(guidance, select) {
  if (!guidance?.length) return null;
  function entry({ node_id, feedback, finished }) {
    const isWhole = node_id === "0";
    const missed = finished > 0 && h("small", {}, `${counted(finished, "task")} had finished without it`);
    return h("li", {}, !isWhole && nodeLink(node_id, select), h("span", {}, feedback), missed);
  }
  const title = h("summary", {}, icon("chevron"), `Guidance given (${guidance.length})`);
  return h("details.fold", { open: true }, title, h("ol.guidance", { tabindex: 0 }, guidance.map(entry)));
}

/** What the rerun was asked to change, as pairs of a name and a value. */
function askedChanges(source, select) {
  const { node_id, override, changed_files: files } = source;
  const changes = [
    ["Redone from", node_id ? nodeLink(node_id, select) : "What was missing, if anything"],
    ["New goal", override.goal],
    ["Corrected result", override.result],
    ["Guidance", override.feedback],
    ["Context", source.has_new_context && "Replaced"],
    ["Files", source.refresh && (files ? `Changed, added or removed: ${files}` : "Read again, and none had changed")],
    ["Late guidance", source.unsteered && "What had missed it was redone"],
    ["Cost limit", source.max_cost_usd != null && dollars(source.max_cost_usd)],
  ];
  return changes.filter(([, value]) => value);
}

function answerChanges(lines) {
  if (!lines.length) return "The same as before";
  const looks = { "+": "ins", "-": "del" };
  const drawn = lines.map((line) => h(looks[line[0]] ?? "span", {}, line));
  return h("pre.changes", { tabindex: 0 }, drawn);
}

function rerunDetails({ source, reused, answer_changes }, run, select) {
  const changes = askedChanges(source, select);
  if (answer_changes) changes.push(["Answer", answerChanges(answer_changes)]);
  const entries = changes.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]);
  const share = `${reused.length.toLocaleString("en")} of ${counted(run.progress.total, "node")}`;
  const title = h("summary", {}, icon("chevron"), `What changed (${share} reused at no cost)`);
  return h("details.fold", {}, title, h("dl.arguments", { tabindex: 0 }, entries));
}

export function sourceNotice(about, run, { select, showRun }) {
  const source = about?.source;
  if (!source) return null;
  function open(event) {
    event.preventDefault();
    showRun(source.run_id);
  }
  const href = `#${new URLSearchParams({ run: source.run_id })}`;
  const link = about.source_goal ? h("a", { href, onclick: open }, about.source_goal) : "a run that has been deleted";
  if (source.kind === "rerun") return [h("p.source", {}, "Rerun of ", link), rerunDetails(about, run, select)];
  const given = `It reused ${counted(about.earlier_results, "result")} of that run, and its files.`;
  return [h("p.source", {}, "Follow-up to ", link), h("p.note", {}, given)];
}
