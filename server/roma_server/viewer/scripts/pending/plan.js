// A plan that a person can edit before approving it.
import { steadily } from "../common/buttons.js";
import { alertLine, h, icon, iconButton, keyed } from "../common/dom.js";
import { clearError, FieldError, showError } from "../common/errors.js";
import { counted, parseJson, shownJson } from "../common/format.js";

const KINDS = ["think", "search", "write", "code"];
const SUBTASKS_AT_ONCE = 50;

function idsIn(text) {
  const parts = text.split(",").map((part) => part.trim());
  return parts.filter(Boolean);
}

function subtaskFacts({ executors, for_each, review, arguments: values }) {
  const facts = [];
  if (values) facts.push(`calls ${executors.join(", ")} with these arguments, whatever the goal says`);
  else if (executors?.length) facts.push(`uses ${executors.join(", ")}`);
  if (for_each) facts.push(`for each item of ${for_each}`);
  if (review) facts.push("stops for review");
  return facts.join(" · ");
}

/** While a person edits a subtask's arguments, they are text. */
function readArguments(text) {
  try {
    const values = parseJson(text);
    return text.trim().startsWith("{") ? values : null;
  } catch {
    return null;
  }
}

export function planEditor(approval, draft, onEdit) {
  const original = JSON.stringify(approval.subtasks ?? []);
  const subtasks = parseJson(draft.read("subtasks") ?? original);
  const removals = parseJson(draft.read("removals") ?? "[]");
  let shown = SUBTASKS_AT_ONCE;

  const alert = alertLine();
  const list = h("ol.plan", { oninput: save });
  const titles = ["Id", "Goal", "Kind", "After"].map((name) => h("small", {}, name));
  const headings = h(".headings", { "aria-hidden": "true" }, titles);
  const more = h("button.plain", { onclick: showMore });
  const undo = h("button.plain", { onclick: undoRemoval });
  const adder = h("button.plain", { onclick: add }, icon("plus"), "Add a subtask");
  const element = h("div", {}, headings, list, alert, h(".chips", {}, adder, undo, more));

  const isEdited = () => JSON.stringify(subtasks) !== original;

  function save() {
    draft.write("subtasks", isEdited() ? JSON.stringify(subtasks) : undefined);
    draft.write("removals", removals.length ? JSON.stringify(removals) : undefined);
    onEdit();
  }

  /** The control for one of a subtask's fields, brought into the page if its row was not yet shown. */
  function controlOf(subtask, name) {
    const index = subtasks.indexOf(subtask);
    if (index >= shown) {
      shown = index + 1;
      draw();
    }
    return list.children[index].querySelector(`[name=${name}]`);
  }

  function argumentsEditor(subtask) {
    const planned = approval.subtasks.find(({ id }) => id === subtask.id).arguments;
    const plannedText = shownJson(planned);
    const isChanged = typeof subtask.arguments === "string";
    const text = h("textarea.json", {
      name: "arguments",
      value: isChanged ? subtask.arguments : plannedText,
      "aria-label": `Arguments of ${subtask.id}`,
      spellcheck: "false",
      hidden: true,
      oninput: () => (subtask.arguments = text.value === plannedText ? planned : text.value),
    });
    const opener = h("button.plain", { onclick: openAndFocus }, "Edit the call");
    const preview = h(".preview", {}, h("pre", {}, plannedText), opener);
    function open() {
      preview.hidden = true;
      text.hidden = false;
    }
    function openAndFocus() {
      open();
      text.focus();
    }
    if (isChanged) open();
    return { elements: [preview, text], open };
  }

  function row(subtask) {
    const { id } = subtask;
    const call = subtask.arguments == null ? null : argumentsEditor(subtask);
    function editGoal({ target }) {
      subtask.goal = target.value;
      call?.open(); // A new goal changes nothing that a direct call does.
    }
    const options = KINDS.map((kind) => h("option", { selected: kind === subtask.kind }, kind));
    const facts = subtaskFacts(subtask);
    return h(
      "li",
      {},
      h("span.id", { title: id }, id),
      h("textarea", { name: "goal", rows: 1, value: subtask.goal, "aria-label": `Goal of ${id}`, oninput: editGoal }),
      h("select", { "aria-label": `Kind of ${id}`, oninput: ({ target }) => (subtask.kind = target.value) }, options),
      h("input", {
        name: "depends_on",
        "aria-label": `Dependencies of ${id}`,
        title: "The ids that it needs, with commas between",
        oninput: ({ target }) => (subtask.depends_on = idsIn(target.value)),
      }),
      h(
        ".actions",
        {},
        iconButton("up", `Move ${id} up`, (event) => move(subtask, -1, event.currentTarget)),
        iconButton("down", `Move ${id} down`, (event) => move(subtask, 1, event.currentTarget)),
        iconButton("close", `Remove ${id}`, () => remove(subtask)),
      ),
      facts && h("small", {}, facts),
      call?.elements,
    );
  }

  function updateRow(item, subtask) {
    const [up, down, remover] = item.querySelector(".actions").children;
    item.querySelector("[name=depends_on]").value = subtask.depends_on.join(", ");
    up.disabled = subtask === subtasks[0];
    down.disabled = subtask === subtasks.at(-1);
    // The server reads an empty list as the plan unchanged.
    remover.disabled = subtasks.length === 1 && original !== "[]";
  }

  function draw() {
    keyed(list, subtasks.slice(0, shown), (subtask) => subtask.id, row, updateRow);
    headings.hidden = !subtasks.length;
    more.hidden = subtasks.length <= shown;
    more.textContent = `Show more of the ${counted(subtasks.length, "subtask")}`;
    undo.hidden = !removals.length;
    undo.textContent = `Undo removing ${removals.at(-1)?.subtask.id}`;
  }

  function showMore() {
    shown += SUBTASKS_AT_ONCE;
    steadily(draw);
  }

  /** Show and keep a change to the list, and put the cursor into the goal of `next`. */
  function changed(next) {
    clearError(alert);
    steadily(() => {
      draw();
      save();
      if (next) controlOf(next, "goal").focus();
    });
  }

  function add() {
    const known = [...subtasks, ...removals.map((removal) => removal.subtask)];
    const taken = new Set([...known.map((subtask) => subtask.id), ...(approval.existing ?? [])]);
    let number = subtasks.length + 1;
    while (taken.has(`step${number}`)) number++;
    subtasks.push({ id: `step${number}`, goal: "", kind: "think", depends_on: [] });
    changed(subtasks.at(-1));
  }

  function move(subtask, by, button) {
    const index = subtasks.indexOf(subtask);
    subtasks.splice(index, 1);
    subtasks.splice(index + by, 0, subtask);
    shown = Math.max(shown, index + by + 1);
    draw();
    save();
    if (button.disabled) controlOf(subtask, "goal").focus();
    else button.focus();
  }

  /** What came after the removed subtask now comes after what that one waited for. */
  function remove(subtask) {
    const each = subtasks.find((other) => other.for_each === subtask.id);
    if (each) {
      const message = `${each.id} is done for each item of ${subtask.id}, so remove ${each.id} first.`;
      showError(new FieldError(controlOf(subtask, "goal"), message), alert);
      return;
    }
    const index = subtasks.indexOf(subtask);
    subtasks.splice(index, 1);
    const dependants = subtasks.filter((other) => other.depends_on.includes(subtask.id));
    removals.push({ subtask, index, dependants: dependants.map(({ id, depends_on }) => ({ id, depends_on })) });
    for (const other of dependants) {
      const needs = other.depends_on.flatMap((id) => (id === subtask.id ? subtask.depends_on : id));
      other.depends_on = [...new Set(needs)];
    }
    changed(subtasks[index] ?? subtasks.at(-1));
  }

  function undoRemoval() {
    const { subtask, index, dependants } = removals.pop();
    subtasks.splice(index, 0, subtask);
    for (const { id, depends_on } of dependants) subtasks.find((other) => other.id === id).depends_on = depends_on;
    changed(subtask);
  }

  function checked(subtask, ids) {
    const fault = (name, message) => new FieldError(controlOf(subtask, name), message);
    if (!subtask.goal.trim()) throw fault("goal", `Write a goal for ${subtask.id}, or remove it.`);
    const missing = subtask.depends_on.find((id) => !ids.has(id));
    if (missing) throw fault("depends_on", `No subtask has the id “${missing}”.`);
    if (typeof subtask.arguments !== "string") return subtask;
    const values = readArguments(subtask.arguments);
    if (!values) throw fault("arguments", 'The arguments must be one JSON object, such as {"name": "value"}.');
    return { ...subtask, arguments: values };
  }

  function edits() {
    if (!isEdited()) return null;
    const ids = new Set([...subtasks.map((subtask) => subtask.id), ...(approval.existing ?? [])]);
    // As text, which a host passes on without rounding its numbers.
    return { subtasks: JSON.stringify(subtasks.map((subtask) => checked(subtask, ids))) };
  }

  function controls() {
    const byName = {};
    for (const [index, item] of [...list.children].entries()) {
      for (const control of item.querySelectorAll("[name]")) byName[`subtasks.${index}.${control.name}`] = control;
    }
    return byName;
  }

  /** The server's refusal of the plan as a whole. Only it looks for cycles. */
  function explain(error) {
    const cycle = error.message.match(/form a cycle: (.*)\.$/)?.[1].split(" -> ");
    const first = cycle && subtasks.find((subtask) => subtask.id === cycle[0]);
    if (!first) return error;
    return new FieldError(controlOf(first, "depends_on"), `These would wait for each other: ${cycle.join(" → ")}.`);
  }

  draw();
  return { element, isEdited, edits, controls, explain };
}
