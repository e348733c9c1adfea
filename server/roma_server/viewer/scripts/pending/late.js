// Telling a person that something was settled before their own word arrived, and what stands.
import { toolCall } from "../common/arguments.js";
import { h, icon, iconButton } from "../common/dom.js";
import { parseJson } from "../common/format.js";
import { server } from "../server/server.js";

const PAST_DECISIONS = { approve: "approved", revise: "sent back for revision", reject: "rejected" };
const PENDING_NOUNS = { plan: "plan", result: "result", tool: "tool call", retry: "tool call", question: "question" };

/** What was supplied for an approval or a request. Null if nothing was, and undefined if that cannot be read. */
export async function suppliedFor(runId, { id, node_id }) {
  const path = id.slice(node_id.length + 1);
  const step = await server.view("step", { run_id: runId, node_id, path }).catch(() => null);
  return step?.output;
}

function planInBrief(subtasks) {
  function entry({ goal, executors, arguments: values }) {
    if (typeof values === "string") return h("li", {}, goal, h("pre", {}, values)); // As it was being edited.
    return h("li", {}, goal, values && toolCall(executors[0], values));
  }
  return h("ol.brief", {}, subtasks.map(entry));
}

function whatStands(item, supplied) {
  if (item.tool) return toolCall(item.tool, item.arguments);
  if (!item.kind) return supplied?.text && h("pre", { tabindex: 0 }, supplied.text);
  if (supplied?.decision !== "approve") return null;
  if (item.kind === "plan") return planInBrief(supplied.subtasks ?? item.subtasks ?? []);
  return h("pre", { tabindex: 0 }, supplied.result ?? item.result);
}

function whatHappened(item, supplied) {
  if (!item.kind) return supplied?.text ? "This request was already answered" : "This request no longer waits";
  const subject = `This ${PENDING_NOUNS[item.kind]}`;
  if (!supplied?.decision) return `${subject} no longer waits`;
  if (item.kind === "question" && supplied.decision === "approve") return `${subject} was already answered`;
  return `${subject} was already ${PAST_DECISIONS[supplied.decision]}`;
}

function unusedText(draft) {
  const texts = ["result", "reply", "feedback"].map(draft.read).filter(Boolean);
  const plan = draft.read("subtasks");
  if (!plan && !texts.length) return null;
  return h(
    "details",
    {},
    h("summary", {}, icon("chevron"), "What you wrote"),
    plan && planInBrief(parseJson(plan)),
    texts.map((text) => h("pre", { tabindex: 0 }, text)),
  );
}

/** `lost` names what came too late, such as "your rejection". */
export function lateNotice(item, supplied, draft, lost, dismiss) {
  const stands = whatStands(item, supplied);
  return h(
    "section.card.late",
    { "aria-label": `Settled before: node ${item.node_id}` },
    h(
      "header",
      {},
      icon("partial"),
      h("p", { role: "alert" }, h("b", {}, whatHappened(item, supplied)), `, so ${lost} was not used.`),
      iconButton("close", "Dismiss", dismiss),
    ),
    stands && h("p.note", {}, `At node ${item.node_id}, this stands:`),
    stands,
    supplied?.feedback && h("p.note", {}, `With the feedback: ${supplied.feedback}`),
    unusedText(draft),
  );
}
