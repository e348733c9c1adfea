// All that a run waits for, and the sending of a person's decisions and replies.
import { steadily } from "../common/buttons.js";
import { h, keyed } from "../common/dom.js";
import { counted } from "../common/format.js";
import { act } from "../server/server.js";
import { approvalCard, pendingDraft, requestCard } from "./cards.js";
import { lateNotice, suppliedFor } from "./late.js";
import { canDecideTogether, openSeveral } from "./several.js";

const LOST_DECISIONS = { approve: "your approval", revise: "your revision", reject: "your rejection" };

export function pendingList(runId, { select, refresh, focusTree }) {
  let items = [];
  /** For each call that has been sent and not answered, the items that it is for. */
  const underWay = new Set();
  const toldOf = new Set();

  const count = h("b");
  const several = h("button", { onclick: () => openSeveral(decidableTogether(), decide) }, "Decide several…");
  const bar = h(".count", {}, count, several);
  const notices = h(".cards");
  const cards = h(".cards");
  const element = h(".pending", { hidden: true }, notices, bar, cards);

  const hasDraft = (item) => !pendingDraft(runId, item).isEmpty();
  const waits = (item) => items.some(({ id }) => id === item.id);
  const decidableTogether = () => items.filter((item) => canDecideTogether(item) && !hasDraft(item));

  function hideIfEmpty() {
    element.hidden = !items.length && !notices.children.length;
  }

  function tellTooLate(item, supplied, lost) {
    if (toldOf.has(item.id)) return;
    toldOf.add(item.id);
    const draft = pendingDraft(runId, item);
    function dismiss() {
      steadily(() => {
        notice.remove();
        hideIfEmpty();
        focusCard(0);
      });
    }
    const notice = lateNotice(item, supplied, draft, lost, dismiss);
    draft.discard();
    steadily(() => {
      notices.append(notice);
      hideIfEmpty();
      notice.scrollIntoView({ block: "nearest" });
    });
  }

  /** Send something for these items, and drop their drafts once that has worked. */
  async function sendFor(sent, send) {
    underWay.add(sent);
    try {
      await send();
      for (const item of sent) pendingDraft(runId, item).discard();
    } finally {
      underWay.delete(sent);
    }
    await refresh();
  }

  /** Tell of each approval that holds another decision than this one. */
  async function tellOfOthers(approvals, decision) {
    for (const approval of approvals) {
      const supplied = await suppliedFor(runId, approval);
      const isOther = supplied !== undefined && supplied?.decision !== decision;
      if (isOther) tellTooLate(approval, supplied, LOST_DECISIONS[decision]);
    }
  }

  async function sendDecision(approvals, given) {
    const ids = approvals.map((approval) => approval.id);
    let result;
    try {
      result = await act("approve", { run_id: runId, approval_ids: ids, ...given });
    } catch (error) {
      const gone = approvals.filter((approval) => !waits(approval)); // Their cards cannot show the error.
      await tellOfOthers(gone, given.decision);
      throw error;
    }
    if (result.approvals.some(({ id }) => ids.includes(id))) {
      throw new Error("This was not confirmed in the host's dialog, so it still waits.");
    }
    const notApplied = result.not_applied ?? [];
    for (const { id, decision } of notApplied) {
      const approval = approvals.find((approval) => approval.id === id);
      const supplied = (await suppliedFor(runId, approval)) ?? { decision };
      const lost = decision === given.decision ? "your version" : LOST_DECISIONS[given.decision];
      tellTooLate(approval, supplied, lost);
    }
    // The server names only the first few.
    if (notApplied.length > 0 && approvals.length > 1) await tellOfOthers(approvals, given.decision);
  }

  async function sendReply(request, text) {
    await act("respond", { run_id: runId, answers: [{ id: request.id, text }] });
    const supplied = await suppliedFor(runId, request);
    if (supplied !== undefined && supplied?.text !== text) tellTooLate(request, supplied, "your reply");
  }

  const decide = (approvals, given) => sendFor(approvals, () => sendDecision(approvals, given));
  const respond = (request, text) => sendFor([request], () => sendReply(request, text));

  /** To a card and not its button, so that a key that is held down decides nothing more. */
  function focusCard(index) {
    const card = cards.children[index] ?? cards.lastChild;
    if (!card) {
      focusTree();
      return;
    }
    card.focus({ preventScroll: true });
    card.firstChild.scrollIntoView({ block: "nearest" }); // Or only its buttons might be in sight.
  }

  function makeCard(item) {
    if (item.kind) return approvalCard(item, runId, { select, decide });
    return requestCard(item, runId, { respond });
  }

  function drawCount({ approvals, approval_count: total = approvals.length }) {
    const more = total > approvals.length ? ` The first ${approvals.length} are shown.` : "";
    bar.hidden = total < 2;
    count.textContent = `${counted(total, "approval")} wait for you.${more}`;
    several.hidden = approvals.filter(canDecideTogether).length < 2;
  }

  async function noticeIfDraftIsLost(item) {
    const isBeingSent = [...underWay].some((sent) => sent.some(({ id }) => id === item.id));
    if (isBeingSent || !hasDraft(item)) return;
    const supplied = await suppliedFor(runId, item);
    if (hasDraft(item)) tellTooLate(item, supplied, "what you wrote");
  }

  function update(run) {
    const before = items;
    const focused = [...cards.children].findIndex((card) => card.contains(document.activeElement));
    items = [...run.approvals, ...run.requests];
    drawCount(run);
    keyed(cards, items, (item) => item.id, makeCard);
    hideIfEmpty();
    if (focused >= 0 && !cards.contains(document.activeElement)) focusCard(focused);
    before.filter((item) => !waits(item)).forEach(noticeIfDraftIsLost);
  }

  return { element, update };
}
