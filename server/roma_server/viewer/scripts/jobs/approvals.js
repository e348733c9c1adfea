// The approvals that show a job's own work: a sample's rows with the forecast for all, and a patch.
import { h } from "../common/dom.js";
import { toolCall } from "../common/arguments.js";
import { figures, money, shownText } from "../common/format.js";
import { changesView } from "./changes.js";
import { itemGrid } from "./rows.js";

function forecastFigures({ items, model_calls, tokens: tokenCount, cost_usd, note }) {
  const forecast = figures({
    "Projected cost": money(cost_usd),
    Items: items.toLocaleString("en"),
    "Model calls": model_calls.toLocaleString("en"),
    Tokens: tokenCount.toLocaleString("en"),
  });
  return h("div", {}, forecast, h("small", {}, note));
}

function sampleApproval({ rows, note, estimate }, select) {
  const [words] = note.split("\n\n|"); // What follows is the rows again, as Markdown.
  const element = h(".job-approval", {}, h("p.note", {}, words), forecastFigures(estimate));
  if (!rows.length) return { title: "Start on these items?", element, canRevise: false };
  const grid = itemGrid("Rows of the sample", select);
  // An object's keys that look like numbers come first, so the order is set here.
  const names = [...new Set(["item", "node_id", "status", ...Object.keys(rows[0])])];
  grid.setItems(
    names.map((name) => ({ name })),
    rows.map((row) => names.map((name) => row[name])),
  );
  element.append(grid.element);
  return { title: "Do the rest like this sample?", element, canRevise: true };
}

function patchApproval({ tool, arguments: given, note }, runId) {
  // The note begins with the files and their counts, which the diff shows better.
  const caveats = note.search(/^(No check was given|The check passes|Gap:) ?/m);
  const summary = note.slice(0, Math.max(caveats, 0));
  const element = h(
    ".job-approval",
    {},
    toolCall(tool, given),
    h("p.note.given", {}, shownText(note.slice(summary.length))),
    changesView(runId, h("pre", { tabindex: 0 }, shownText(summary))),
  );
  return { title: "Apply these changes to your working tree?", element, canRevise: false };
}

/** Its `title`, its `element` in place of the usual note, estimate and editor, and `canRevise`. Null for the others. */
export function jobApproval(approval, runId, select) {
  if (approval.rows) return sampleApproval(approval, select);
  if (approval.id.startsWith("0/repository/apply/")) return patchApproval(approval, runId);
  return null;
}
