// What a person can do to a run, or to one of its nodes. Each form keeps a draft until the server has taken it.
import { openDialog } from "../common/dialog.js";
import { field, h } from "../common/dom.js";
import { draftOf } from "../common/drafts.js";
import { atFields, FieldError } from "../common/errors.js";
import { dollars } from "../common/format.js";
import { act, server } from "../server/server.js";

const REST_IS_KEPT = "The rest is kept at no cost, and this run stays as it is.";

export const metCostLimit = (run) => [run.error, ...run.gaps].some((cause) => cause?.code === "max_cost_usd");

/** Returns the new run's id. */
async function sendRerun(draft, given, controls = {}) {
  const { run_id } = await atFields(controls, act("rerun", draft.withRequestId(given)));
  draft.discard();
  return run_id;
}

/** `about` is the server's view of that name, which a host may be unable to give. */
function costLimitField(draft, about, suggestion = "") {
  const placeholder = about ? `As before: ${dollars(about.cost_limit)}` : "As before";
  const input = draft.keep("cost", h("input", { type: "number", min: 0, step: "any", placeholder, value: suggestion }));
  const most = about?.most_cost ?? Infinity;
  function read() {
    if (!input.validity.valid) throw new FieldError(input, "Give a number of dollars, or leave this empty.");
    if (input.valueAsNumber > most) {
      const remedy = "To allow more, raise max_cost_usd under [limits] in roma.toml.";
      throw new FieldError(input, `This server allows a run ${dollars(most)} at most. ${remedy}`);
    }
    return input.value ? input.valueAsNumber : null;
  }
  const hint = about && `For the new run alone, up to ${dollars(most)}`;
  return { element: field("Cost limit in dollars", input, hint), input, read };
}

export function openRerun(query, goal, about, showRun) {
  const draft = draftOf("rerun", query.run_id, query.node_id);
  const newGoal = h("textarea", { rows: 3, value: goal });
  const shownGoal = newGoal.value; // A text area has its own line ends.
  const feedback = draft.keep("feedback", h("textarea", { rows: 3 }));
  const result = draft.keep("result", h("textarea", { rows: 3 }));
  const cost = costLimitField(draft, about);
  const body = [
    h("p", {}, `A new run redoes this node and what depends on it. ${REST_IS_KEPT}`),
    field("Guidance", feedback, "Optional"),
    field("Goal", draft.keep("goal", newGoal)),
    field("Corrected result", result, "Optional: used in place of solving the node"),
    cost.element,
  ];
  async function action() {
    const given = {
      ...query,
      goal: newGoal.value === shownGoal ? null : newGoal.value,
      result: result.value.trim() || null,
      feedback: feedback.value,
      max_cost_usd: cost.read(),
    };
    showRun(await sendRerun(draft, given, { goal: newGoal, result, feedback, max_cost_usd: cost.input }));
  }
  openDialog({ title: `Rerun from node ${query.node_id}`, body, confirm: "Rerun", action });
}

/** At once, unless the cost limit was met: the same limit might then stop the new run before its first call. */
export async function redoGaps(run, about, showRun) {
  const { run_id } = run;
  const draft = draftOf("redo", run_id);
  if (!metCostLimit(run)) {
    showRun(await sendRerun(draft, { run_id }));
    return;
  }
  const doubled = about && Math.min(2 * about.cost_limit, about.most_cost);
  const cost = costLimitField(draft, about, doubled || "");
  const body = [h("p", {}, `This run met its cost limit, so give the new one more. ${REST_IS_KEPT}`), cost.element];
  async function action() {
    const max_cost_usd = cost.read();
    const boughtNothing = about && run.usage.model_calls === 0;
    if (boughtNothing && (max_cost_usd ?? 0) <= about.cost_limit && about.most_cost > about.cost_limit) {
      throw new FieldError(cost.input, `${dollars(about.cost_limit)} was too little for even one call. Give more.`);
    }
    showRun(await sendRerun(draft, { run_id, max_cost_usd }, { max_cost_usd: cost.input }));
  }
  openDialog({ title: "Redo what is missing", body, confirm: "Redo", action });
}

export function openRunAgain(run, about, showRun) {
  const draft = draftOf("again", run.run_id);
  const hasGuidance = run.guidance?.length > 0;
  const refresh = draft.keep("refresh", h("input", { type: "checkbox", checked: !hasGuidance }));
  const unsteered = draft.keep("unsteered", h("input", { type: "checkbox", checked: hasGuidance }));
  const context = draft.keep("context", h("textarea", { rows: 2 }));
  const cost = costLimitField(draft, about);
  const body = [
    h("p", {}, `A new run redoes what you choose, and whatever is missing. ${REST_IS_KEPT}`),
    h(
      "fieldset",
      {},
      h("legend", {}, "Redo"),
      h("label", {}, refresh, "What has changed, after reading the files and lists again"),
      hasGuidance && h("label", {}, unsteered, "What finished before your guidance reached it"),
    ),
    field("New context", context, "Optional: it replaces the old one, so everything is redone"),
    cost.element,
  ];
  async function action() {
    const given = {
      run_id: run.run_id,
      refresh: refresh.checked,
      unsteered: unsteered.checked,
      context: context.value.trim() || null,
      max_cost_usd: cost.read(),
    };
    if (run.status === "completed" && !given.refresh && !given.unsteered && !given.context) {
      throw new FieldError(refresh, "Choose what to redo. To redo one node, open it in the tree.");
    }
    showRun(await sendRerun(draft, given, { context, max_cost_usd: cost.input }));
  }
  openDialog({ title: "Run again", body, confirm: "Rerun", action });
}

export function openSteer(query, refresh) {
  const draft = draftOf("steer", query.run_id, query.node_id);
  const feedback = draft.keep("feedback", h("textarea", { rows: 4 }));
  const isWhole = query.node_id === "0";
  const reach = isWhole ? "the run" : "this node and those below it";
  const body = [
    h("p", {}, `Every request that ${reach} will still make includes this. Finished work stays as it is.`),
    field("Guidance", feedback),
  ];
  async function action() {
    if (!feedback.value.trim()) throw new FieldError(feedback, "Write the guidance first.");
    await atFields({ feedback }, act("steer", { ...query, feedback: feedback.value }));
    draft.discard();
    refresh();
  }
  const title = isWhole ? "Steer this run" : `Steer node ${query.node_id}`;
  openDialog({ title, body, confirm: "Send guidance", action });
}

export function openCancel(runId, refresh) {
  const body = h("p", {}, "Work stops at once. What is finished is kept, and a rerun can go on from there.");
  const action = () => act("cancel", { run_id: runId }).then(refresh);
  openDialog({ title: "Cancel this run?", body, confirm: "Cancel run", danger: true, action });
}

export function openDelete(run, showRun) {
  const body = [
    h("p.task", { tabindex: 0 }, h("b", {}, run.goal)),
    h("p", {}, "Its answer, steps and files are deleted for good. If it has not ended, it is cancelled first."),
  ];
  async function action() {
    const warnings = await server.remove(run.run_id);
    showRun(null);
    const notes = warnings.map((warning) => h("p", {}, warning));
    if (notes.length) openDialog({ title: "The run is deleted", body: notes });
  }
  openDialog({ title: "Delete this run?", body, confirm: "Delete run", danger: true, action });
}
