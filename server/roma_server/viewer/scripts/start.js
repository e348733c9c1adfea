// Starting a run, with all that solve can be given.
import { fill, h, icon } from "./common/dom.js";
import { openDialog } from "./common/dialog.js";
import { draftOf } from "./common/drafts.js";
import { atFields, FieldError } from "./common/errors.js";
import { money } from "./common/format.js";
import { modelAdvice } from "./common/setup.js";
import { REVIEWS } from "./jobs/inputs.js";
import { act, inHost, server } from "./server/server.js";
import { checkOption, startOptions } from "./start/options.js";
import { recipeForm } from "./start/recipe.js";
import { explainRefusal } from "./start/refusals.js";
import { uploadPicker } from "./start/uploads.js";

/** It starts open if the draft has anything in it. */
function foldedOptions(title, options) {
  const layout = options.map(({ element }) => element);
  const isUsed = options.some(({ control }) => (control.type === "checkbox" ? control.checked : control.value));
  return h("details.options", { open: isUsed }, h("summary", {}, icon("chevron"), title), h("div", {}, layout));
}

function startLayout(options, recipe, picker, reviews) {
  const elements = (...names) => names.map((name) => options[name].element);
  const { repository, check, output_schema, subtasks, combine, detach, delegate } = options;
  const reviewBoxes = reviews.map(({ element }) => element);
  return [
    recipe.element,
    elements("goal", "context"),
    picker?.element,
    elements("files"),
    h(".pair", {}, elements("profile", "max_cost_usd", "sample", "max_depth")),
    h("fieldset", {}, h("legend", {}, "Stop for my approval of"), reviewBoxes),
    foldedOptions("Change a repository", [repository, check]),
    foldedOptions("More options", [output_schema, subtasks, combine, detach, delegate]),
  ];
}

/** With `earlier`, a run, the new one is a follow-up that builds on its results and files. */
export function openStart(showRun, earlier = null) {
  const draft = draftOf("start", earlier?.run_id ?? "");
  const options = startOptions();
  const reviews = Object.entries(REVIEWS).map(([name, label]) => ({ name, ...checkOption(label) }));
  for (const [name, { control }] of Object.entries(options)) if (name !== "profile") draft.keep(name, control);
  for (const { name, control } of reviews) draft.keep(`review.${name}`, control);

  const setup = server.view("setup", {});
  const uploadLimits = setup.then(({ uploads }) => uploads);
  const picker = server.upload && uploadPicker(draft, uploadLimits);
  const recipe = recipeForm(draft, hideReplaced);
  const advice = h("div");
  let limits = {};
  const ready = Promise.all([setup, uploadLimits]).then(([offered]) => offer(offered));
  ready.catch(() => {}); // Starting will say what is wrong.

  function hideReplaced() {
    for (const [name, { element }] of Object.entries(options)) element.hidden = recipe.replaces(name);
    options.combine.element.hidden = recipe.replaces("subtasks");
    options.repository.element.closest("details").hidden = recipe.replaces("repository") && recipe.replaces("check");
  }

  function offer(offered) {
    const { profile, files, max_cost_usd, max_depth } = options;
    for (const [name, title] of Object.entries(offered.profiles)) profile.control.append(h("option", { title }, name));
    draft.keep("profile", profile.control);
    limits = offered.limits;
    max_cost_usd.control.placeholder = `Up to ${money(limits.max_cost_usd)}`;
    max_depth.control.placeholder = `Up to ${limits.max_depth}`;
    const roots = offered.roots.join(", ");
    files.element.append(h("small.roots", {}, roots ? `In ${roots}` : "None can be read until roma.toml has roots."));
    recipe.offer(offered);
    fill(advice, !inHost && modelAdvice(offered));
  }

  /** The server would lower these without a word. A profile may have limits of its own. */
  function checkLimits(given) {
    if (given.profile) return;
    for (const [name, most] of Object.entries(limits)) {
      const complaint = `The server allows ${most} at most. Its operator can raise ${name} in roma.toml.`;
      if (given[name] > most) throw new FieldError(options[name].control, complaint);
    }
  }

  async function readForm() {
    await ready.catch((error) => {
      if (draft.read("recipe") || draft.read("profile")) throw error; // The run would start without them.
    });
    const given = { ...recipe.read(), from_run: earlier?.run_id };
    for (const [name, { element, read }] of Object.entries(options)) if (!element.hidden) given[name] = read();
    if (given.goal === null) throw new FieldError(options.goal.control, "Write a goal first.");
    checkLimits(given);
    given.review = reviews.filter(({ read }) => read()).map(({ name }) => name);
    given.files.push(...((await picker?.addresses()) ?? []));
    if (recipe.needsFiles() && !given.files.length) {
      throw new FieldError(options.files.control, "The recipe needs files. Add some, or give their paths.");
    }
    return given;
  }

  async function start(given) {
    try {
      return await act("solve", draft.withRequestId(given));
    } catch (error) {
      throw picker?.explain(error) ?? recipe.explain(error) ?? explainRefusal(error, options) ?? error;
    }
  }

  function discard() {
    picker?.discardAll();
    draft.discard();
  }

  async function action() {
    const controls = Object.fromEntries(Object.entries(options).map(([name, { control }]) => [name, control]));
    const { run_id } = await atFields(controls, start(await readForm()));
    discard();
    showRun(run_id);
  }

  function startAgain() {
    discard();
    form.closest("dialog").close();
    openStart(showRun, earlier);
  }

  const form = h(
    ".start",
    {},
    advice,
    earlier && h("p.note", {}, "The new run is given the results and files of: ", h("b", {}, earlier.goal)),
    startLayout(options, recipe, picker, reviews),
    h("div", {}, h("button.plain", { onclick: startAgain }, "Clear the form")),
  );
  openDialog({ title: earlier ? "Follow up" : "New run", body: form, confirm: "Start", action });
}
