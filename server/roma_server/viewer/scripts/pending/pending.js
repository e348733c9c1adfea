// What a run waits for: approvals from a person, and requests that the host usually answers.
import { alertLine, field, fill, h, icon } from "../common/dom.js";
import { actionButton } from "../common/buttons.js";
import { counted, money, shownJson } from "../common/format.js";
import { planEditor } from "./plan.js";
import { nodeLink } from "../common/prose.js";
import { act } from "../server/server.js";

const APPROVAL_TITLES = {
  plan: "Approve this plan?",
  result: "Accept this result?",
  tool: "Allow this tool call?",
  retry: "Make this tool call again?",
  question: "A question for you",
};

function editorFor(approval, onEdit) {
  if (approval.kind === "plan") return planEditor(approval, onEdit);
  if (approval.kind === "tool" || approval.kind === "retry") {
    const call = h("pre", { tabindex: 0 }, h("b", {}, approval.tool), " ", shownJson(approval.arguments ?? {}));
    return { element: call, edits: () => null };
  }
  const text = h("textarea", { rows: 3, value: approval.result ?? "", oninput: onEdit });
  const original = text.value;
  const asks = approval.kind === "question";
  const schema = approval.output_schema && `JSON that fits ${JSON.stringify(approval.output_schema)}`;
  return {
    element: field(asks ? "Your answer" : "Result", text, schema),
    edits: () => (asks || text.value !== original ? { result: text.value } : null),
  };
}

export function approvalCard(approval, runId, { select, refresh }) {
  const { id, kind, node_id, goal, note, estimate } = approval;
  const alert = alertLine();
  const feedback = h("input", { placeholder: "Feedback (needed to revise)", "aria-label": "Feedback" });
  const label = () => (kind === "question" ? "Send answer" : editor.edits() ? "Approve with edits" : "Approve");
  const editor = editorFor(approval, () => fill(approve, label()));
  const decide = (decision) => async () => {
    const edits = decision === "approve" && editor.edits();
    const result = await act("approve", {
      run_id: runId,
      approval_ids: [id],
      decision,
      feedback: feedback.value,
      ...edits,
    });
    if (result.not_applied) throw new Error(`Your decision was not applied. ${result.not_applied[0].message}`);
    if (result.approvals.some((other) => other.id === id))
      throw new Error("This was not confirmed in the host's dialog, so it still waits.");
    await refresh();
  };
  const approve = actionButton(".primary", label(), alert, decide("approve"));
  const endsRun = node_id === "0" && (kind === "plan" || kind === "result");
  const cost = estimate?.cost_usd == null ? "" : `, ${money(estimate.cost_usd)}`;
  return h(
    "section.card",
    { "aria-label": `${APPROVAL_TITLES[kind]} Node ${node_id}` },
    h(
      "header",
      {},
      icon("waiting"),
      h("h2", {}, APPROVAL_TITLES[kind]),
      nodeLink(node_id, select),
      estimate && h("small", { title: estimate.note }, `Roughly ${counted(estimate.model_calls, "model call")}${cost}`),
    ),
    (node_id !== "0" || kind === "question") && h("p.task", { tabindex: 0 }, goal),
    note && h("p.note", {}, note),
    editor.element,
    h(
      "footer",
      {},
      alert,
      feedback,
      actionButton(".quiet-danger", endsRun ? "Reject and end run" : "Reject", alert, decide("reject")),
      (kind === "plan" || kind === "result") && actionButton("", "Revise", alert, decide("revise")),
      approve,
    ),
  );
}

export function requestCard({ id, node_id, role, prompt }, runId, { refresh }) {
  const [alert, text] = [alertLine(), h("textarea", { rows: 3 })];
  async function respond() {
    await act("respond", { run_id: runId, answers: [{ id, text: text.value }] });
    await refresh();
  }
  return h(
    "details.card.request",
    {},
    h(
      "summary",
      {},
      icon("chevron"),
      `Node ${node_id} waits for the host, as its ${role}`,
      h("small", {}, "Open to answer it yourself"),
    ),
    h("pre", { tabindex: 0 }, prompt),
    field("Reply", text),
    h("footer", {}, alert, actionButton(".primary", "Send reply", alert, respond)),
  );
}
