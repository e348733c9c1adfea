// The panel about one node.
import { alertLine, coalesced, fill, h, icon, iconButton, keyed, redraw, section } from "../common/dom.js";
import { inPageWords } from "../common/errors.js";
import { duration, figures, isFinal, money, pill, tokens } from "../common/format.js";
import { gapList, nodeLink, prose, sourceList } from "../common/prose.js";
import { server } from "../server/server.js";
import { openRerun, openSteer } from "./actions.js";
import { drawStep, newStep } from "./steps.js";

const OPEN_STATUSES = ["pending", "running", "waiting", "stopped"];

export function nodePanel(runId, id, tree, { select, showRun, refresh }) {
  const query = { run_id: runId, node_id: id };
  const status = h("span");
  const about = h("div");
  const outcome = h("div");
  const steps = h(".steps");
  const alert = alertLine();
  let detail = null;
  let aboutRun = null;
  const steer = h("button", { hidden: true, onclick: () => openSteer(query, refresh) }, "Steer");
  const rerun = h(
    "button",
    { disabled: true, onclick: () => openRerun(query, detail.goal, aboutRun, showRun) },
    icon("rerun"),
    "Rerun",
  );
  const element = h(
    "aside.node",
    { "aria-label": `Node ${id}` },
    h(
      "header",
      {},
      h("h2", {}, `Node ${id}`),
      status,
      steer,
      rerun,
      iconButton("close", "Close the node", () => select(null)),
    ),
    h(".body", { tabindex: 0 }, about, alert, outcome, section("Steps", steps)),
  );

  function drawAbout(run) {
    const node = tree.nodes.get(id);
    if (!node) return;
    const { usage, depends_on: needs } = node;
    const time = node.start ? duration(tree.seconds(node)) : "–";
    steer.hidden = isFinal(run.status) || !OPEN_STATUSES.includes(node.status);
    rerun.disabled = !detail || run.status === "running";
    rerun.title = run.status === "running" ? "Wait for the run, or cancel it, to rerun a node" : "";
    redraw(status, node.status, () => pill(node.status));
    redraw(about, [usage, time, detail?.goal, node.note], () => [
      h("p.task", { tabindex: 0 }, detail?.goal ?? node.goal),
      node.note && h("p.note", {}, inPageWords(node.note)),
      figures({ Kind: node.kind, Time: time, "Own tokens": tokens(usage), "Own cost": money(usage.cost_usd) }),
      needs.length > 0 &&
        section(
          "Depends on",
          h(
            ".chips",
            {},
            needs.map((other) => nodeLink(other, select)),
          ),
        ),
    ]);
  }

  let latestRun = null;
  const load = coalesced(async () => {
    try {
      detail = await server.view("node", query);
    } catch (error) {
      return fill(alert, inPageWords(error.message));
    }
    const { result, rendered } = detail;
    fill(alert);
    drawAbout(latestRun);
    redraw(
      outcome,
      result,
      () =>
        result && [
          result.text && section("Result", prose(rendered, result.text, result.sources)),
          result.feedback && section("Feedback", h("p.note", {}, result.feedback)),
          gapList(result.gaps, select),
          sourceList(result.sources),
        ],
    );
    const working = latestRun.status === "running";
    keyed(
      steps,
      detail.steps,
      (step) => step.path,
      newStep,
      (row, step) => drawStep(row, step, query, working),
    );
  });

  return {
    id,
    element,
    update(run, latestAbout) {
      aboutRun = latestAbout;
      drawAbout((latestRun = run));
      if (!detail?.result) load();
    },
  };
}
