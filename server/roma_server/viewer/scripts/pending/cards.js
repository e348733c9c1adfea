// One thing that a run waits for: an approval from a person, or a request that the host usually answers.
import { toolCall } from "../common/arguments.js";
import { actionButton } from "../common/buttons.js";
import { alertLine, field, fill, h, icon } from "../common/dom.js";
import { draftOf } from "../common/drafts.js";
import { atFields, FieldError } from "../common/errors.js";
import { counted, money } from "../common/format.js";
import { nodeLink } from "../common/prose.js";
import { jobApproval } from "../jobs/approvals.js";
import { planEditor } from "./plan.js";

export const APPROVAL_TITLES = {
  plan: "Approve this plan?",
  result: "Accept this result?",
  tool: "Allow this tool call?",
  retry: "Make this tool call again?",
  question: "A question for you",
};

export const pendingDraft = (runId, item) => draftOf("pending", runId, item.id);

/** An editor has `element`, and if it can be edited `isEdited`, `edits` and `controls`. */
const readOnly = (element) => ({ element, isEdited: () => false, edits: () => null, controls: () => ({}) });

function textEditor(approval, draft, onEdit) {
  const asks = approval.kind === "question";
  const text = h("textarea", { rows: 3, value: approval.result ?? "" });
  const original = text.value;
  draft.keep("result", text).addEventListener("input", onEdit);
  const isEdited = () => text.value !== original;
  function edits() {
    if (!asks && !isEdited()) return null;
    if (!text.value.trim()) throw new FieldError(text, asks ? "Write your answer first." : "This must not be empty.");
    return { result: text.value };
  }
  const schema = approval.output_schema && `JSON that fits ${JSON.stringify(approval.output_schema)}`;
  const element = field(asks ? "Your answer" : "Result", text, schema);
  return { element, isEdited, edits, controls: () => ({ result: text }) };
}

function editorFor(approval, draft, onEdit) {
  if (approval.tool) return readOnly(toolCall(approval.tool, approval.arguments));
  if (approval.kind === "plan") return planEditor(approval, draft, onEdit);
  return textEditor(approval, draft, onEdit);
}

/** A revision takes only feedback, so the person's edits go into that. */
function feedbackWithEdits(feedback, edits) {
  if (!edits) return feedback;
  const what = edits.subtasks ? "plan" : "result";
  return `${feedback}\n\nI edited the ${what}. Start from my version, and keep my changes:\n${edits.subtasks ?? edits.result}`.trim();
}

export function approvalCard(approval, runId, { select, decide }) {
  const job = jobApproval(approval, runId, select);
  const { kind, node_id, goal } = approval;
  const { note, estimate } = job ? {} : approval;
  const title = job?.title ?? APPROVAL_TITLES[kind];
  const draft = pendingDraft(runId, approval);
  const canRevise = job?.canRevise ?? (kind === "plan" || kind === "result");
  const alert = alertLine();
  const placeholder = canRevise ? "Feedback (needed to revise)" : "Feedback (optional)";
  const feedback = draft.keep("feedback", h("input", { placeholder, "aria-label": "Feedback" }));
  const editor = job ? readOnly(job.element) : editorFor(approval, draft, () => fill(approve, approveLabel()));

  function approveLabel() {
    if (kind === "question") return "Send answer";
    return editor.isEdited() ? "Approve with edits" : "Approve";
  }

  async function send(given) {
    try {
      await atFields({ feedback, ...editor.controls() }, decide([approval], { feedback: feedback.value, ...given }));
    } catch (error) {
      throw editor.explain?.(error) ?? error;
    }
  }

  function revise() {
    const text = feedbackWithEdits(feedback.value, editor.edits());
    if (!text.trim()) throw new FieldError(feedback, "Say what should change.");
    return send({ decision: "revise", feedback: text });
  }

  const approve = actionButton(".primary", approveLabel(), alert, () =>
    send({ decision: "approve", ...editor.edits() }),
  );
  const rejectLabel = node_id === "0" && canRevise ? "Reject and end run" : "Reject";
  const cost = estimate?.cost_usd == null ? "" : `, ${money(estimate.cost_usd)}`;
  return h(
    "section.card",
    { "aria-label": `${title} Node ${node_id}`, tabindex: -1 },
    h(
      "header",
      {},
      icon("waiting"),
      h("h2", {}, title),
      nodeLink(node_id, select),
      estimate && h("small", { title: estimate.note }, `Roughly ${counted(estimate.model_calls, "model call")}${cost}`),
    ),
    (node_id !== "0" || kind === "question") && h("p.task", { tabindex: 0 }, goal),
    note && h(kind === "retry" ? "p.notice" : "p.note", {}, note),
    editor.element,
    h(
      "footer",
      {},
      alert,
      feedback,
      actionButton(".quiet-danger", rejectLabel, alert, () => send({ decision: "reject" })),
      canRevise && actionButton("", "Revise", alert, revise),
      approve,
    ),
  );
}

export function requestCard(request, runId, { respond }) {
  const { node_id, role, prompt } = request;
  const alert = alertLine();
  const text = pendingDraft(runId, request).keep("reply", h("textarea", { rows: 3 }));
  function send() {
    if (!text.value.trim()) throw new FieldError(text, "Write a reply first.");
    return atFields({ answers: text }, respond(request, text.value));
  }
  return h(
    "details.card.request",
    { open: text.value !== "", tabindex: -1 },
    h(
      "summary",
      {},
      icon("chevron"),
      `Node ${node_id} waits for the host, as its ${role}`,
      h("small", {}, "Open to answer it yourself"),
    ),
    h("pre", { tabindex: 0 }, prompt),
    field("Reply", text),
    h("footer", {}, alert, actionButton(".primary", "Send reply", alert, send)),
  );
}
