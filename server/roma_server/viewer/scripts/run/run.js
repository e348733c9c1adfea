// The page of one run. It only reads, until a person presses a button.
import { alertLine, coalesced, fill, h, icon, iconButton, redraw, sleep } from "../common/dom.js";
import { actionButton, steadily } from "../common/buttons.js";
import { answerPage } from "./answer.js";
import { inPageWords } from "../common/errors.js";
import { modelAdvice } from "../common/setup.js";
import { openCancel, openDelete, openRunAgain, openSteer, redoGaps } from "./actions.js";
import { guidanceList, sourceNotice, stopNotice } from "./notices.js";
import { counted, duration, figures, isFinal, money, pill, tokens } from "../common/format.js";
import { nodePanel } from "./node.js";
import { pendingList } from "../pending/pending.js";
import { act, inHost, server } from "../server/server.js";
import { jobPanes } from "../jobs/panes.js";
import { openStart } from "../start.js";
import { treeView } from "./tree.js";

const REFRESH_MILLISECONDS = 200;

export function runPage(runId, { showRun, showNode, onChange }) {
  const leaving = new AbortController();
  let run = null;
  let panel = null;
  let tabChosen = false;
  const tree = treeView(select, leaving.signal);
  const status = h("span", { role: "status" });
  const title = h("h1");
  const buttons = h(".buttons");
  const totals = h(".totals");
  /** The server's views of these names. Each is null until it is read, and in a host that relays only tools. */
  let about = null;
  let setup = null;
  const trouble = alertLine();
  const alert = alertLine();
  const notice = h(".notices");
  const source = h(".notices");
  const guidance = h("div");
  const pending = pendingList(runId, { select, refresh: () => refresh(), focusTree: focusPane });
  const job = jobPanes(runId, select);
  const panes = { Tree: tree.element, Answer: h(".answer", { tabindex: 0 }), ...job.elements };
  const tabs = Object.keys(panes).map((name) => h("button", { role: "tab", onclick: () => chooseTab(name) }, name));
  const header = h(
    "header",
    {},
    h(".line", {}, status, h("span.id", {}, runId), buttons),
    title,
    source,
    totals,
    trouble,
    alert,
    notice,
    guidance,
  );
  const tabList = h(".tabs", { role: "tablist", onkeydown: switchTabs }, tabs);
  const element = h(
    ".run",
    { onkeydown: closeOnEscape },
    h(".overview", {}, header, pending.element, tabList, Object.values(panes)),
  );

  function showTab(name) {
    for (const tab of tabs) {
      const shown = tab.textContent === name;
      Object.assign(tab, { ariaSelected: shown, tabIndex: shown ? 0 : -1 });
      Object.assign(panes[tab.textContent], { role: "tabpanel", ariaLabel: tab.textContent, hidden: !shown });
    }
    job.update(run, tabs);
  }

  function chooseTab(name) {
    tabChosen = true;
    showTab(name);
  }

  function switchTabs({ key, target }) {
    if (key !== "ArrowLeft" && key !== "ArrowRight") return;
    const offered = tabs.filter((tab) => !tab.hidden);
    const step = key === "ArrowRight" ? 1 : -1;
    const other = offered.at((offered.indexOf(target) + step) % offered.length);
    other.focus();
    other.click();
  }

  function focusPane() {
    if (tree.element.hidden) tabList.querySelector("[aria-selected=true]").focus();
    else tree.focus();
  }

  function closeOnEscape({ key, target }) {
    if (key === "Escape" && panel && !target.matches("input, textarea")) select(null);
  }

  function select(id) {
    if (id === (panel?.id ?? null)) return;
    panel?.element.remove();
    panel = id && nodePanel(runId, id, tree, { select, showRun, refresh });
    if (panel) {
      element.append(panel.element);
      if (!job.tableInFront()) chooseTab("Tree");
      if (run) panel.update(run, about);
    }
    tree.mark(id);
    (job.tableInFront() ?? tree).focus();
    showNode(id);
  }

  const canResume = () => run.status === "interrupted" || (run.status === "needs_input" && setup?.has_model === true);
  const resume = () => act("solve", { run_id: runId }).then(refresh);

  async function goOnWithModel() {
    setup = await server.view("setup", {});
    if (!setup.has_model) throw new Error("No model is set yet.");
    await resume();
  }

  function liveButtons() {
    return [
      canResume() && actionButton(".primary", "Resume", alert, resume),
      h("button", { onclick: () => openSteer({ run_id: runId, node_id: "0" }, refresh) }, "Steer"),
      h("button", { onclick: () => openCancel(runId, refresh) }, "Cancel"),
    ];
  }

  function finalButtons() {
    const redo = () => redoGaps(run, about, showRun);
    return [
      run.status !== "completed" && actionButton("", [icon("rerun"), "Redo what is missing"], alert, redo),
      run.answer && h("button", { onclick: () => openStart(showRun, run) }, "Follow up"),
      h("button", { onclick: () => openRunAgain(run, about, showRun) }, "Run again"),
    ];
  }

  function drawButtons() {
    return [
      isFinal(run.status) ? finalButtons() : liveButtons(),
      server.remove && iconButton("bin", "Delete", () => openDelete(run, showRun)),
      server.canExpand?.() && iconButton("expand", "Full screen", server.expand),
    ];
  }

  function drawNotices() {
    const advice = run.requests.length > 0 && setup && modelAdvice(setup);
    if (advice) advice.append(actionButton("", "I have set one: go on", alert, goOnWithModel));
    return [
      stopNotice(run, about),
      advice,
      run.omitted > 0 && h("p.note", {}, `${counted(run.omitted, "more item")} will appear as these are answered.`),
    ];
  }

  function draw() {
    const { usage, progress } = run;
    redraw(status, run.status, () => pill(run.status));
    redraw(title, run.goal, () => (title.title = run.goal));
    const hadFocus = buttons.contains(document.activeElement);
    const offered = [isFinal(run.status), run.status === "completed", canResume()];
    redraw(buttons, offered, drawButtons);
    if (hadFocus && !buttons.contains(document.activeElement)) focusPane();
    redraw(totals, [usage, progress], () =>
      figures({
        Nodes: `${progress.done.toLocaleString("en")} of ${progress.total.toLocaleString("en")}`,
        Time: duration(usage.seconds),
        "Model calls": usage.model_calls.toLocaleString("en"),
        Tokens: tokens(usage),
        Cost: money(usage.cost_usd),
      }),
    );
    redraw(notice, [run.error, run.omitted, run.requests.length > 0, setup, about?.cost_limit], drawNotices);
    redraw(source, [run.status, about?.source && progress.total], () => sourceNotice(about, run, { select, showRun }));
    redraw(guidance, run.guidance ?? null, () => guidanceList(run.guidance, select));
    pending.update(run);
    redraw(panes.Answer, [run.status, run.artifacts, run.answer?.length], () => answerPage(run, select));
    if (run.answer && !tabChosen) {
      const inTree = tree.element.contains(document.activeElement);
      chooseTab("Answer");
      if (inTree) tabs[1].focus();
    }
    job.update(run, tabs);
    tree.setRun(run, about?.reused);
    panel?.update(run, about);
  }

  const onTrouble = (error) => fill(trouble, inPageWords(error.message));

  /** The run, and whenever its status has changed the views that seldom do. The page can do without those. */
  async function read() {
    const latest = await server.view("run", { run_id: runId });
    if (latest.status !== run?.status) {
      about = await server.view("about", { run_id: runId }).catch(() => about);
    }
    const needsSetup = !inHost && latest.requests.length > 0 && !setup;
    if (needsSetup) setup = await server.view("setup", {}).catch(() => null);
    run = latest;
  }

  const refresh = coalesced(async () => {
    const started = performance.now();
    try {
      await read();
    } catch (error) {
      return onTrouble(error);
    }
    if (leaving.signal.aborted) return;
    fill(trouble);
    steadily(draw);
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
