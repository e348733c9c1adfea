// One decision for several approvals. It covers those that the dialog shows, and none that arrives meanwhile.
import { toolCall } from "../common/arguments.js";
import { actionButton, settle } from "../common/buttons.js";
import { openDialog } from "../common/dialog.js";
import { alertLine, fill, h } from "../common/dom.js";
import { APPROVAL_TITLES } from "./cards.js";

/** A plan or a question needs a look of its own. */
export const canDecideTogether = ({ kind }) => ["tool", "retry", "result"].includes(kind);

function choiceOf(approval, box) {
  const { kind, node_id, goal, note, tool } = approval;
  return h(
    "li",
    {},
    h("label", {}, box, h("b", {}, APPROVAL_TITLES[kind]), h("span.id", {}, `Node ${node_id}`)),
    h("p.task", { tabindex: 0 }, goal),
    note && h("p.note", {}, note),
    tool ? toolCall(tool, approval.arguments) : h("pre", {}, approval.result),
  );
}

export function openSeveral(approvals, decide) {
  const alert = alertLine();
  // A call that would be made twice is never ticked for the person.
  const boxes = approvals.map(({ kind }) => h("input", { type: "checkbox", checked: kind !== "retry" }));
  const ticked = () => approvals.filter((_, index) => boxes[index].checked);

  async function send(decision) {
    if (!ticked().length) throw new Error("Tick at least one.");
    await decide(ticked(), { decision });
    list.closest("dialog")?.close();
    settle();
  }
  const reject = actionButton(".quiet-danger", "", alert, () => send("reject"));
  const approve = actionButton(".primary", "", alert, () => send("approve"));
  function count() {
    fill(reject, `Reject ${ticked().length} ticked`);
    fill(approve, `Approve ${ticked().length} ticked`);
  }
  function tickAll(checked) {
    for (const box of boxes) box.checked = checked;
    count();
  }

  const choices = approvals.map((approval, index) => choiceOf(approval, boxes[index]));
  const list = h("ul.choices", { onchange: count }, choices);
  const tickers = [
    h("button", { onclick: () => tickAll(true) }, "Tick all"),
    h("button", { onclick: () => tickAll(false) }, "Tick none"),
  ];
  count();
  // The buttons follow the list, so that they are reached only by way of all that they decide.
  const body = [h(".chips", {}, tickers), list, alert, h(".chips.end", {}, reject, approve)];
  openDialog({ title: "Decide several at once", body });
  settle([reject, approve]);
}
