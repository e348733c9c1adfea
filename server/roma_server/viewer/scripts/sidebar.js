// The list of runs.
import { settle } from "./common/buttons.js";
import { alertLine, coalesced, fill, h, icon, iconButton, keyed, redraw } from "./common/dom.js";
import { ago, counted, isFinal, statusLook, statusName } from "./common/format.js";
import { server } from "./server/server.js";
import { session, signOut } from "./server/session.js";
import { openStart } from "./start.js";

const LIST_MILLISECONDS = 3000;
const LONGEST_QUERY = 500;

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("roma-theme", dataset.theme);
}

function signedInAs() {
  if (!session.token) return null;
  const name = session.name || "The operator";
  return h("footer", {}, h("small", { title: name }, name), h("button.plain", { onclick: signOut }, "Sign out"));
}

export function sidebar(showRun) {
  let runs = [];
  /** The runs in which approvals wait, however old, by id. */
  let waiting = new Map();
  let pages = 1;
  let current = null;

  const list = h("ul");
  const alert = alertLine();
  const nothing = h("p.nothing", { hidden: true }, "No run's goal or answer has those words.");
  const older = h("button.plain", { hidden: true, onclick: showOlder }, "Show older runs");
  const needsYou = h("button.needs-you", { hidden: true, "aria-pressed": "false", onclick: switchToWaiting });
  const search = h("input", {
    type: "search",
    placeholder: "Search runs",
    "aria-label": "Search runs",
    maxlength: LONGEST_QUERY,
    oninput: searchAnew,
  });
  const menu = iconButton("menu", "Show or hide the runs", () => element.classList.toggle("open"));
  const element = h(
    "nav.sidebar",
    { "aria-label": "Runs" },
    h("button.skip", { onclick: () => document.querySelector("main").focus() }, "Skip the list"),
    h(
      "header",
      {},
      h("span.logo", {}, icon("logo")),
      h("b", {}, "ROMA"),
      iconButton("theme", "Switch between light and dark", switchTheme),
      menu,
    ),
    h("button.primary", { onclick: () => openStart(showRun) }, icon("plus"), "New run"),
    h(".finder", {}, search, needsYou),
    h(".list", {}, alert, nothing, list, older),
    signedInAs(),
  );

  const showsOnlyWaiting = () => needsYou.ariaPressed === "true";

  function showOlder() {
    pages++;
    refresh();
  }

  function searchAnew() {
    pages = 1;
    needsYou.ariaPressed = "false";
    refresh();
  }

  function switchToWaiting() {
    needsYou.ariaPressed = String(!showsOnlyWaiting());
    refresh();
  }

  function drawEntry({ firstChild: link }, { run_id, goal, status, progress, started_at }) {
    const approvals = waiting.get(run_id)?.approval_count;
    const shownStatus = approvals && status === "running" ? "needs_approval" : status;
    const when = isFinal(status) ? ago(Date.parse(started_at)) : `${progress.done}/${progress.total}`;
    const facts = [statusName(shownStatus), approvals && `${approvals} waiting`, when].filter(Boolean).join(" · ");
    link.ariaCurrent = run_id === current ? "page" : null;
    link.classList.toggle("needs-person", Boolean(approvals) || status === "interrupted");
    redraw(link, facts, () => [icon(statusLook(shownStatus)), h("span", {}, goal), h("small", {}, facts)]);
  }

  function draw() {
    if (!waiting.size) needsYou.ariaPressed = "false";
    needsYou.hidden = !waiting.size;
    needsYou.textContent = `${counted(waiting.size, "run")} waiting for you`;
    menu.classList.toggle("marked", waiting.size > 0);
    const shown = showsOnlyWaiting() ? [...waiting.values()] : runs;
    const entry = ({ run_id }) => h("li", {}, h("a", { href: `#${new URLSearchParams({ run: run_id })}` }));
    keyed(list, shown, (run) => run.run_id, entry, drawEntry);
  }

  async function readPages(query) {
    const read = [await server.runs({ query })];
    while (read.length < pages && read.at(-1).next_cursor) {
      read.push(await server.runs({ query, cursor: read.at(-1).next_cursor }));
    }
    return read;
  }

  const refresh = coalesced(async () => {
    const query = search.value.trim();
    try {
      const [read, needing] = await Promise.all([readPages(query), server.view("waiting", {})]);
      runs = read.flatMap((page) => page.runs);
      waiting = new Map(needing.runs.map((run) => [run.run_id, run]));
      fill(alert);
      draw();
      older.hidden = !read.at(-1).next_cursor || showsOnlyWaiting();
      nothing.hidden = !query || list.children.length > 0;
    } catch (error) {
      redraw(alert, [error.message, alert.textContent], () => error.message);
    }
  });
  setInterval(() => document.hidden || refresh(), LIST_MILLISECONDS);

  return {
    element,
    refresh,
    newest: async () => (await server.runs({})).runs[0]?.run_id,

    mark(runId) {
      current = runId;
      if (element.classList.contains("open")) settle(); // On a phone, the run moves up as the list closes.
      element.classList.remove("open");
      draw();
    },

    update({ run_id, status, progress, approval_count }) {
      const listed = runs.find((run) => run.run_id === run_id) ?? waiting.get(run_id);
      if (!listed) return;
      Object.assign(listed, { status, progress });
      if (approval_count) waiting.set(run_id, { ...listed, approval_count });
      else waiting.delete(run_id);
      draw();
    },
  };
}
