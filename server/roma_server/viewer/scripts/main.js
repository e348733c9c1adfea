// The two ways in: a browser, where the fragment says what is shown, and an MCP host, where a tool call does.
import { fill, h, icon } from "./common/dom.js";
import { modelAdvice } from "./common/setup.js";
import { host } from "./server/host.js";
import { runPage } from "./run/run.js";
import { inHost, server } from "./server/server.js";
import { signIn } from "./server/session.js";
import { sidebar } from "./sidebar.js";
import { openStart } from "./start.js";

const main = h("main", { tabindex: -1 });
let shownPage = null;

function showPage(runId, handlers) {
  if (shownPage?.runId === runId) return;
  shownPage?.leave();
  shownPage = runId ? runPage(runId, handlers) : null;
  fill(main, shownPage?.element);
}

const welcome = (...children) => fill(main, h(".welcome", {}, h("span.logo", {}, icon("logo")), children));

function startInHost() {
  function showRun(runId) {
    showPage(runId, { showRun, showNode() {}, onChange() {} });
    shownPage.refresh();
  }
  document.body.append(welcome(h("p", {}, "Starting…")));
  host.connect(showRun, (message) => shownPage ?? welcome(h("p", {}, message)));
}

const fragmentOf = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;

/** What the address names. A token is taken out of it, since it must not stay in the address bar. */
function readAddress() {
  const { token, run, node } = Object.fromEntries(new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")));
  history.replaceState(null, "", fragmentOf({ run, node }));
  return { token: token || undefined, run, node };
}

async function welcomeFirstRun(showRun) {
  const advice = h("div");
  welcome(
    h("h1", {}, "No runs yet"),
    h(
      "p",
      {},
      "Give a goal, and watch it split into a tree of agents. Runs that your MCP hosts start appear here too.",
    ),
    h("button.primary", { onclick: () => openStart(showRun) }, "Start a run"),
    advice,
  );
  fill(advice, await server.view("setup", {}).then(modelAdvice, (error) => h("p.alert", {}, error.message)));
}

function startRouting() {
  function showRun(run) {
    const isSameAddress = !run && !location.hash;
    location.hash = fragmentOf({ run });
    if (isSameAddress) route();
  }
  const runs = sidebar(showRun);
  const showNode = (node) => history.replaceState(null, "", fragmentOf({ run: shownPage.runId, node }));
  function onChange(run) {
    const count = run.approval_count ? `(${run.approval_count}) ` : "";
    document.title = `${count}${run.goal.slice(0, 60)} · ROMA`;
    runs.update(run);
  }

  async function route() {
    const { token, run, node } = readAddress();
    if (token) await signIn(token);
    runs.refresh();
    const runId = run ?? (await runs.newest().catch(() => null)); // The list shows the error.
    if (!run && location.hash) return; // The person has chosen a run meanwhile.
    if (runId !== shownPage?.runId) document.title = "ROMA";
    showPage(runId, { showRun, showNode, onChange });
    runs.mark(runId);
    if (shownPage) shownPage.select(node ?? null);
    else await welcomeFirstRun(showRun);
  }

  document.body.prepend(runs.element);
  addEventListener("hashchange", route);
  route();
}

async function startInBrowser() {
  const takeToken = () => signIn(readAddress().token);
  document.documentElement.dataset.theme = localStorage.getItem("roma-theme") ?? "";
  document.body.append(main);
  addEventListener("hashchange", takeToken);
  try {
    await takeToken();
  } catch (error) {
    welcome(h("p", { role: "alert" }, error.message), h("button", { onclick: () => location.reload() }, "Try again"));
    return;
  }
  removeEventListener("hashchange", takeToken);
  startRouting();
}

inHost ? startInHost() : startInBrowser();
