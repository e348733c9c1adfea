// The list of runs.
import { alertLine, coalesced, fill, h, icon, iconButton, keyed, redraw } from "./common/dom.js";
import { ago, isFinal, statusLook, statusName } from "./common/format.js";
import { server } from "./server/server.js";
import { openStart } from "./start.js";

const LIST_MILLISECONDS = 3000;

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("roma-theme", (dataset.theme = dark ? "light" : "dark"));
}

export function sidebar(showRun) {
  let [runs, pages, current] = [[], 1, null];
  const [list, alert] = [h("ul"), alertLine()];
  const older = h("button.plain", { hidden: true, onclick: () => refresh(pages++) }, "Show older runs");
  const element = h(
    "nav.sidebar",
    { "aria-label": "Runs" },
    h(
      "header",
      {},
      h("span.logo", {}, icon("logo")),
      h("b", {}, "ROMA"),
      iconButton("theme", "Switch between light and dark", switchTheme),
      iconButton("menu", "Show or hide the runs", () => element.classList.toggle("open")),
    ),
    h("button.primary", { onclick: () => openStart(showRun) }, icon("plus"), "New run"),
    h(".list", {}, alert, list, older),
  );

  function drawEntry({ firstChild: link }, { run_id, goal, status, progress, started_at }) {
    const facts = `${statusName(status)} · ${isFinal(status) ? ago(Date.parse(started_at)) : `${progress.done}/${progress.total}`}`;
    link.ariaCurrent = run_id === current ? "page" : null;
    redraw(link, facts, () => [icon(statusLook(status)), h("span", {}, goal), h("small", {}, facts)]);
  }

  function draw() {
    const entry = ({ run_id }) => h("li", {}, h("a", { href: `#${new URLSearchParams({ run: run_id })}` }));
    keyed(list, runs, (run) => run.run_id, entry, drawEntry);
  }

  const refresh = coalesced(async () => {
    try {
      const read = [await server.runs()];
      while (read.length < pages && read.at(-1).next_cursor) read.push(await server.runs(read.at(-1).next_cursor));
      runs = read.flatMap((page) => page.runs);
      older.hidden = !read.at(-1).next_cursor;
      fill(alert);
      draw();
    } catch (error) {
      redraw(alert, [error.message, alert.textContent], () => error.message);
    }
  });
  setInterval(() => document.hidden || refresh(), LIST_MILLISECONDS);

  return {
    element,
    refresh,
    newest: () => runs[0]?.run_id,

    mark(runId) {
      current = runId;
      element.classList.remove("open");
      draw();
    },

    update({ run_id, status, progress }) {
      const listed = runs.find((run) => run.run_id === run_id);
      if (listed) draw(Object.assign(listed, { status, progress }));
    },
  };
}
