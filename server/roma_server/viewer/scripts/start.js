// Starting a run.
import { field, h } from "./common/dom.js";
import { openDialog } from "./common/dialog.js";
import { act, server } from "./server/server.js";

const REVIEWS = { plan: "The plan", all_plans: "Every plan", results: "Every result", answer: "The answer" };

export function openStart(showRun) {
  const goal = h("textarea", { rows: 4, placeholder: "The whole job, with all that someone new to it would need." });
  const context = h("textarea", { rows: 2 });
  const profile = h("select", {}, h("option", { value: "" }, "Default"));
  const cost = h("input", { type: "number", min: 0, step: "any", placeholder: "The server's limit" });
  const boxes = Object.keys(REVIEWS).map((value) => h("input", { type: "checkbox", value }));
  const request_id = crypto.getRandomValues(new Uint32Array(4)).join("-"); // A retry after a lost reply starts no second run.
  server.view("setup", {}).then(
    ({ profiles }) => profile.append(...Object.entries(profiles).map(([name, title]) => h("option", { title }, name))),
    () => {}, // Starting will say what is wrong.
  );
  async function action() {
    if (!goal.value.trim()) throw new Error("Write a goal first.");
    if (!cost.validity.valid) throw new Error("The cost limit must be a number of dollars, or empty.");
    const { run_id } = await act("solve", {
      goal: goal.value,
      context: context.value,
      profile: profile.value || null,
      max_cost_usd: cost.value ? cost.valueAsNumber : null,
      review: boxes.filter((box) => box.checked).map((box) => box.value),
      request_id,
    });
    showRun(run_id);
  }
  const body = [
    field("Goal", goal),
    field("Context", context, "Optional: background that every agent sees"),
    h(".pair", {}, field("Profile", profile), field("Cost limit in dollars", cost)),
    h(
      "fieldset",
      {},
      h("legend", {}, "Stop for my approval of"),
      boxes.map((box) => h("label", {}, box, REVIEWS[box.value])),
    ),
  ];
  openDialog({ title: "New run", body, confirm: "Start", action });
}
