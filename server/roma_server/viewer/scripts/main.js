// The two ways in: a browser, where the fragment says what is shown, and an MCP host, where a tool call does.
import { fill, h, icon } from "./common/dom.js";
import { host } from "./server/host.js";
import { runPage } from "./run/run.js";
import { inHost } from "./server/server.js";
import { sidebar } from "./sidebar.js";
import { openStart } from "./start.js";
import { rememberToken } from "./server/web.js";

const main = h("main");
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

async function startInBrowser() {
  const fragment = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;
  function showRun(run) {
    location.hash = fragment({ run });
    runs.refresh();
  }
  const runs = sidebar(showRun);
  const showNode = (node) => history.replaceState(null, "", fragment({ run: shownPage.runId, node }));
  function onChange(run) {
    document.title = `${run.approvals.length ? `(${run.approvals.length}) ` : ""}${run.goal.slice(0, 60)} · ROMA`;
    runs.update(run);
  }

  async function route() {
    const { token, run, node } = Object.fromEntries(new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")));
    if (token) {
      rememberToken(token);
      document.querySelector("dialog")?.close();
    }
    history.replaceState(null, "", fragment({ run, node })); // The token must not stay in the address bar.
    const listed = runs.refresh();
    if (!run) await listed;
    if (!run && location.hash) return; // The person has chosen a run meanwhile.
    const runId = run ?? runs.newest();
    showPage(runId, { showRun, showNode, onChange });
    runs.mark(runId);
    if (shownPage) return shownPage.select(node ?? null);
    welcome(
      h("h1", {}, "No runs yet"),
      h(
        "p",
        {},
        "Give a goal, and watch it split into a tree of agents. Runs that your MCP hosts start appear here too.",
      ),
      h("button.primary", { onclick: () => openStart(showRun) }, "Start a run"),
    );
  }

  document.documentElement.dataset.theme = localStorage.getItem("roma-theme") ?? "";
  document.body.append(runs.element, main);
  addEventListener("hashchange", route);
  await route();
}

inHost ? startInHost() : startInBrowser();
