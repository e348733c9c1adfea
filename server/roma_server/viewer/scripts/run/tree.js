// The tree beside its timeline. Only the rows in sight exist, so its size does not matter.
import { fill, h, icon, keyed, redraw, svg } from "../common/dom.js";
import { counted, duration } from "../common/format.js";
import { criticalPath, parallelism, ticks, workingClock } from "./timeline.js";

const ROW = 34; // Pixels, as in tree.css.
const SPARE_ROWS = 6;
const COLUMNS = 200; // Of the chart of parallelism.
const parentId = (id) => id.slice(0, Math.max(id.lastIndexOf("."), 0));
const percent = (share) => `${(share * 100).toFixed(3)}%`;

export function treeView(select, signal) {
  const nodes = new Map();
  const collapsed = new Set();
  let rows = [];
  let rowOf = new Map();
  let critical = new Set();
  let run = null;
  let readAt = 0;
  let cursor = "0";
  let selected = null;
  let stale = true;
  let frame = 0;
  let reused = new Set();
  let clock = () => 0;
  let length = 1;
  let now = 0;

  const filter = h("input", {
    type: "search",
    placeholder: "Filter nodes",
    "aria-label": "Filter nodes",
    oninput: rebuild,
  });
  const legend = h(".legend");
  const axis = h(".axis", { "aria-hidden": "true" });
  const links = svg("path", {});
  const overlay = svg("svg", { class: "links", preserveAspectRatio: "none", "aria-hidden": "true" }, links);
  const list = h(".rows", { onclick });
  const scroller = h(
    ".scroller",
    { role: "tree", tabindex: 0, "aria-label": "Nodes", onscroll: schedule, onkeydown },
    h(".canvas", {}, overlay, list),
  );
  const nothing = h("p.nothing", { hidden: true }, "No node has that id, status or text.");
  const element = h(".tree", {}, h(".tools", {}, filter, legend), h(".ruler", {}, axis), nothing, scroller);
  new ResizeObserver(() => schedule(true)).observe(scroller);
  const ticker = setInterval(() => run?.status === "running" && schedule(true), 500);
  signal.addEventListener("abort", () => clearInterval(ticker));

  function rebuild() {
    const wanted = filter.value.trim().toLowerCase();
    const matches = (node) => node.id === wanted || node.status === wanted || node.goal.toLowerCase().includes(wanted);
    function visit(node) {
      const mark = rows.push(node);
      if (wanted || !collapsed.has(node.id)) node.children.forEach(visit);
      if (wanted && rows.length === mark && !matches(node)) rows.pop();
    }
    rows = [];
    if (nodes.has("0")) visit(nodes.get("0"));
    rowOf = new Map(rows.map((node, index) => [node.id, index]));
    nothing.hidden = !wanted || rows.length > 0;
    scroller.firstChild.style.height = `${rows.length * ROW}px`;
    schedule();
  }

  function schedule(timesChanged) {
    stale ||= timesChanged === true;
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      if (!run || !nodes.has("0")) return;
      if (stale) measure();
      stale = false;
      drawRows();
    });
  }

  const span = (node) => [clock(node.start), clock(node.end ?? now)];

  function measure() {
    const root = nodes.get("0");
    now = root.end ?? run.now + (run.status === "running" ? (performance.now() - readAt) / 1000 : 0);
    clock = workingClock(root.start ?? now, run.pauses);
    length = Math.max(clock(now), 0.001);
    critical = criticalPath(root, nodes);
    const leaves = [...nodes.values()].filter(
      (node) => node.start && !node.children.length && node.status !== "waiting",
    );
    const counts = parallelism(leaves.map(span), length, COLUMNS);
    const peak = Math.max(...counts);
    const outline = counts.map((count) => `V${peak - count}h1`).join("");
    function placed(mark, time) {
      mark.style.left = percent(time / length);
      return mark;
    }
    fill(
      axis,
      svg(
        "svg",
        { viewBox: `0 0 ${COLUMNS} ${peak || 1}`, preserveAspectRatio: "none" },
        svg("path", { d: `M0 ${peak}${outline}V${peak}Z` }),
      ),
      ticks(length, Math.max(axis.clientWidth / 70, 2)).map((time) =>
        placed(h("span", {}, time ? duration(time) : "0"), time),
      ),
      run.pauses
        .slice(0, 100)
        .map(([from, to]) => placed(h("i", { title: `A pause of ${duration(to - from)}` }), clock(from))),
    );
    redraw(legend, [peak, critical.size > 0, run.pauses.length], () => [
      critical.size > 0 && h("span.key-critical", {}, "Critical path"),
      peak > 1 && h("span.key-parallel", {}, `Up to ${peak.toLocaleString("en")} at once`),
      run.pauses.length > 0 && h("span.key-pause", {}, `${counted(run.pauses.length, "pause")} left out`),
    ]);
  }

  function drawRows() {
    const first = Math.max(Math.floor(scroller.scrollTop / ROW) - SPARE_ROWS, 0);
    const shown = rows.slice(first, first + Math.ceil(scroller.clientHeight / ROW) + 2 * SPARE_ROWS);
    const make = (node) =>
      h(
        ".row",
        { role: "treeitem", id: `node-${node.id}`, "data-id": node.id },
        h(".label"),
        h(".took"),
        h(".lane", {}, h(".bar")),
      );
    list.style.transform = overlay.style.transform = `translateY(${first * ROW}px)`;
    keyed(list, shown, (node) => node.id, make, drawRow);
    if (shown.some((node) => node.id === cursor)) scroller.setAttribute("aria-activedescendant", `node-${cursor}`);
    else scroller.removeAttribute("aria-activedescendant");

    function elbow(from, to) {
      if (!from?.end || !rowOf.has(from.id)) return "";
      // A dashed line costs its whole length to draw, even out of sight.
      const height = (node) => Math.min(Math.max(rowOf.get(node.id) - first + 0.5, 0), shown.length);
      return `M${clock(from.end) / length} ${height(from)}V${height(to)}H${clock(to.start) / length}`;
    }
    const elbows = shown.flatMap((node) =>
      node.start ? node.depends_on.slice(-8).map((id) => elbow(nodes.get(id), node)) : [],
    );
    links.setAttribute("d", elbows.join(""));
    overlay.setAttribute("viewBox", `0 0 1 ${shown.length || 1}`);
    overlay.style.height = `${shown.length * ROW}px`;
  }

  function drawRow(row, node) {
    const [label, took, lane] = row.children;
    const [from, to] = node.start ? span(node) : [0, 0];
    const depth = node.id.split(".").length;
    const needs = node.depends_on;
    const kept = reused.has(node.id) || (node.end && node.end < run.started);
    row.className = `row is-${node.status}`;
    row.classList.toggle("critical", critical.has(node.id));
    row.classList.toggle("cursor", node.id === cursor);
    row.classList.toggle("needed", nodes.get(selected)?.depends_on.includes(node.id) ?? false);
    row.style.setProperty("--depth", depth - 1);
    Object.assign(row, {
      ariaLevel: depth,
      ariaPosInSet: depth > 1 ? node.id.split(".").pop() : 1,
      ariaSetSize: nodes.get(parentId(node.id))?.children.length ?? 1,
      ariaSelected: node.id === selected,
      ariaExpanded: node.children.length ? !collapsed.has(node.id) : null,
    });
    redraw(label, [node.status, node.goal, kept], () => [
      h("span.twisty", {}, icon("chevron")),
      icon(node.status),
      h("span.id", {}, node.id),
      h("span.goal", { title: node.goal }, node.goal),
      h("span.unseen", {}, node.status),
      needs.length > 0 &&
        h("span.after", {}, `after ${needs.length > 2 ? counted(needs.length, "node") : needs.join(", ")}`),
      kept && h("span.after", { title: "Copied from the earlier run, at no cost" }, "kept"),
    ]);
    took.textContent = node.start ? duration(to - from) : "";
    lane.firstChild.hidden = !node.start;
    Object.assign(lane.firstChild.style, { left: percent(from / length), width: percent((to - from) / length) });
  }

  function fold(id, closed) {
    closed ? collapsed.add(id) : collapsed.delete(id);
    rebuild();
  }

  function moveTo(id) {
    cursor = id;
    const top = (rowOf.get(id) ?? 0) * ROW;
    scroller.scrollTop = Math.max(Math.min(scroller.scrollTop, top), top + ROW - scroller.clientHeight);
    schedule();
  }

  function onclick({ target }) {
    const id = target.closest(".row")?.dataset.id;
    if (id && target.closest(".twisty") && nodes.get(id).children.length) fold(id, !collapsed.has(id));
    else if (id) select(id);
  }

  function onkeydown(event) {
    if (!rows.length || event.altKey || event.ctrlKey || event.metaKey) return;
    const at = rowOf.get(cursor) ?? 0;
    const { id, children } = rows[at];
    const page = Math.floor(scroller.clientHeight / ROW);
    const go = (index) => moveTo(rows[Math.min(Math.max(index, 0), rows.length - 1)].id);
    const action = {
      ArrowDown: () => go(at + 1),
      ArrowUp: () => go(at - 1),
      PageDown: () => go(at + page),
      PageUp: () => go(at - page),
      Home: () => go(0),
      End: () => go(rows.length),
      ArrowRight: () => (collapsed.has(id) ? fold(id, false) : children.length && go(at + 1)),
      ArrowLeft: () => (children.length && !collapsed.has(id) ? fold(id, true) : moveTo(parentId(id) || id)),
      Enter: () => select(id),
      " ": () => select(id),
      "/": () => filter.focus(),
    }[event.key];
    if (action) event.preventDefault();
    action?.();
  }

  return {
    element,
    nodes,
    focus: () => scroller.focus(),
    seconds: (node) => workingClock(node.start, run.pauses)(node.end ?? run.now),

    /** Entries come parents first, and siblings in order. */
    merge(entries) {
      for (const entry of entries) {
        if (!nodes.has(entry.id)) {
          nodes.set(entry.id, { children: [] });
          nodes.get(parentId(entry.id))?.children.push(nodes.get(entry.id));
        }
        const times = {
          start: Date.parse(entry.started_at) / 1000 || null,
          end: Date.parse(entry.ended_at) / 1000 || null,
        };
        Object.assign(nodes.get(entry.id), entry, times);
      }
      stale = true;
      rebuild();
    },

    setRun(latest, reusedIds = []) {
      if (reusedIds.length !== reused.size) reused = new Set(reusedIds);
      run = latest;
      readAt = performance.now();
      schedule(true);
    },

    mark(id) {
      selected = id;
      for (let above = id; (above &&= parentId(above));) collapsed.delete(above);
      rebuild();
      if (id) moveTo(id);
    },
  };
}
