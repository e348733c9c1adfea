// The page of one run. It only reads, until a person presses a button.
import { alertLine, coalesced, fill, h, icon, iconButton, keyed, redraw, sleep } from "../common/dom.js";
import { actionButton } from "../common/buttons.js";
import { answerPage } from "./answer.js";
import { openDialog } from "../common/dialog.js";
import { counted, duration, figures, isFinal, money, pill, tokens } from "../common/format.js";
import { nodePanel } from "./node.js";
import { approvalCard, requestCard } from "../pending/pending.js";
import { act, server } from "../server/server.js";
import { treeView } from "./tree.js";

const REFRESH_MILLISECONDS = 200;

export function runPage(runId, { showRun, showNode, onChange }) {
  const leaving = new AbortController();
  let [run, panel, tabChosen] = [null, null, false];
  const tree = treeView(select, leaving.signal);
  const [status, title, buttons, totals] = [h("span", { role: "status" }), h("h1"), h(".buttons"), h(".totals")];
  const [trouble, alert, notice, pending] = [alertLine(), alertLine(), h("div"), h(".pending")];
  const panes = { Tree: tree.element, Answer: h(".answer", { tabindex: 0 }) };
  const tabs = Object.keys(panes).map((name) => h("button", { role: "tab", onclick: () => chooseTab(name) }, name));
  const header = h(
    "header",
    {},
    h(".line", {}, status, h("span.id", {}, runId), buttons),
    title,
    totals,
    trouble,
    alert,
    notice,
  );
  const tabList = h(".tabs", { role: "tablist", onkeydown: switchTabs }, tabs);
  const element = h(
    ".run",
    { onkeydown: closeOnEscape },
    h(".overview", {}, header, pending, tabList, Object.values(panes)),
  );

  function showTab(name) {
    for (const tab of tabs) {
      const shown = tab.textContent === name;
      Object.assign(tab, { ariaSelected: shown, tabIndex: shown ? 0 : -1 });
      Object.assign(panes[tab.textContent], { role: "tabpanel", ariaLabel: tab.textContent, hidden: !shown });
    }
  }

  function chooseTab(name) {
    tabChosen = true;
    showTab(name);
  }

  function switchTabs({ key, target }) {
    if (key !== "ArrowLeft" && key !== "ArrowRight") return;
    const other = tabs.find((tab) => tab !== target);
    other.focus();
    other.click();
  }

  function closeOnEscape({ key, target }) {
    if (key === "Escape" && panel && !target.matches("input, textarea")) select(null);
  }

  function select(id) {
    if (id === (panel?.id ?? null)) return;
    panel?.element.remove();
    panel = id && nodePanel(runId, id, tree, { select, showRun });
    if (panel) {
      element.append(panel.element);
      chooseTab("Tree");
      if (run) panel.update(run);
    }
    tree.mark(id);
    tree.focus();
    showNode(id);
  }

  function confirmCancel() {
    const body = h("p", {}, "Work stops at once. What is finished is kept, and a rerun can go on from there.");
    const action = () => act("cancel", { run_id: runId }).then(refresh);
    openDialog({ title: "Cancel this run?", body, confirm: "Cancel run", danger: true, action });
  }

  function drawButtons() {
    const resume = () => act("solve", { run_id: runId }).then(refresh);
    const redo = async () => showRun((await act("rerun", { run_id: runId })).run_id);
    return [
      run.status === "interrupted" && actionButton(".primary", "Resume", alert, resume),
      isFinal(run.status) &&
        run.status !== "completed" &&
        actionButton("", [icon("rerun"), "Redo what is missing"], alert, redo),
      !isFinal(run.status) && h("button", { onclick: confirmCancel }, "Cancel"),
      server.canExpand?.() && iconButton("expand", "Full screen", server.expand),
    ];
  }

  function draw() {
    const { usage, progress } = run;
    redraw(status, run.status, () => pill(run.status));
    redraw(title, run.goal, () => (title.title = run.goal));
    redraw(buttons, run.status, drawButtons);
    redraw(totals, [usage, progress], () =>
      figures({
        Nodes: `${progress.done.toLocaleString("en")} of ${progress.total.toLocaleString("en")}`,
        Time: duration(usage.seconds),
        "Model calls": usage.model_calls.toLocaleString("en"),
        Tokens: tokens(usage),
        Cost: money(usage.cost_usd),
      }),
    );
    redraw(notice, [run.error, run.omitted], () => [
      run.error && h("p.notice", {}, run.error.message),
      run.omitted > 0 && h("p.note", {}, `${counted(run.omitted, "more item")} will appear as these are answered.`),
    ]);
    const hadFocus = pending.contains(document.activeElement);
    const card = (item) => (item.kind ? approvalCard : requestCard)(item, runId, { select, refresh });
    keyed(pending, [...run.approvals, ...run.requests], (item) => item.id, card);
    if (hadFocus && !pending.contains(document.activeElement)) tree.focus();
    redraw(panes.Answer, [run.status, run.artifacts, run.answer?.length], () => answerPage(run, select));
    if (run.answer && !tabChosen) {
      const inTree = tree.element.contains(document.activeElement);
      chooseTab("Answer");
      if (inTree) tabs[1].focus();
    }
    tree.setRun(run);
    panel?.update(run);
  }

  const onTrouble = (error) => fill(trouble, error.message);
  const refresh = coalesced(async () => {
    const started = performance.now();
    try {
      run = await server.view("run", { run_id: runId });
    } catch (error) {
      return onTrouble(error);
    }
    if (leaving.signal.aborted) return;
    fill(trouble);
    draw();
    onChange(run);
    await sleep(Math.max(REFRESH_MILLISECONDS, 2 * (performance.now() - started)));
  });

  showTab("Tree");
  // The answer comes to the front by itself, but not over a tree that the person is using.
  for (const use of ["keydown", "pointerdown", "wheel"])
    tree.element.addEventListener(use, () => (tabChosen = true), { passive: true });
  server.follow(runId, { onNodes: tree.merge, onChange: refresh, onTrouble }, leaving.signal);
  return { runId, element, select, refresh, leave: () => leaving.abort() };
}
