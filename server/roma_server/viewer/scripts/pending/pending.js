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
  /** The calls that have been sent and not answered, each as the ids that it is for. */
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
      steadily(() => notice.remove());
      hideIfEmpty();
      focusNext();
    }
    const notice = lateNotice(item, supplied, draft, lost, dismiss);
    draft.discard();
    steadily(() => {
      notices.append(notice);
      hideIfEmpty();
      notice.scrollIntoView({ block: "nearest" });
    });
  }

  /** If the call fails once a card has gone, that card cannot show the error, so a notice says what stands. */
  async function sendFor(sent, verb, given) {
    const ids = sent.map((item) => item.id);
    underWay.add(ids);
    try {
      return await act(verb, { run_id: runId, ...given });
    } catch (error) {
      const gone = sent.filter((item) => !waits(item));
      await tellOfOthers(gone, given.decision);
      throw error;
    } finally {
      underWay.delete(ids);
    }
  }

  /** Tell of each approval that holds another decision than this one. */
  async function tellOfOthers(approvals, decision) {
    for (const approval of approvals.filter((item) => item.kind)) {
      const supplied = await suppliedFor(runId, approval);
      if (supplied?.decision !== decision) tellTooLate(approval, supplied, LOST_DECISIONS[decision]);
    }
  }

  async function decide(approvals, given) {
    const ids = approvals.map((approval) => approval.id);
    const result = await sendFor(approvals, "approve", { approval_ids: ids, ...given });
    if (result.approvals.some(({ id }) => ids.includes(id))) {
      throw new Error("This was not confirmed in the host's dialog, so it still waits.");
    }
    for (const { id, decision } of result.not_applied ?? []) {
      const approval = approvals.find((approval) => approval.id === id);
      const supplied = (await suppliedFor(runId, approval)) ?? { decision };
      const lost = decision === given.decision ? "your version" : LOST_DECISIONS[given.decision];
      tellTooLate(approval, supplied, lost);
    }
    if (result.not_applied?.length < approvals.length) await tellOfOthers(approvals, given.decision); // It names a few.
    for (const approval of approvals) pendingDraft(runId, approval).discard();
    await refresh();
  }

  async function respond(request, text) {
    const draft = pendingDraft(runId, request);
    await sendFor([request], "respond", { answers: [{ id: request.id, text }] });
    const supplied = await suppliedFor(runId, request);
    if (supplied && supplied.text !== text) tellTooLate(request, supplied, "your reply");
    draft.discard();
    await refresh();
  }

  /** To a card and not its button, so that a key that is held down decides nothing more. */
  function focusNext() {
    if (cards.firstChild) cards.firstChild.focus({ preventScroll: true });
    else focusTree();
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
    const isBeingSent = [...underWay].some((ids) => ids.includes(item.id));
    if (isBeingSent || !hasDraft(item)) return;
    const supplied = await suppliedFor(runId, item);
    if (hasDraft(item)) tellTooLate(item, supplied, "what you wrote");
  }

  function update(run) {
    const before = items;
    const hadFocus = element.contains(document.activeElement);
    items = [...run.approvals, ...run.requests];
    drawCount(run);
    keyed(cards, items, (item) => item.id, makeCard);
    hideIfEmpty();
    if (hadFocus && !element.contains(document.activeElement)) focusNext();
    before.filter((item) => !waits(item)).forEach(noticeIfDraftIsLost);
  }

  return { element, update };
}
