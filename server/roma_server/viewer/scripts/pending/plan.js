// A plan that a person can edit before approving it.
import { h, icon, iconButton, keyed } from "../common/dom.js";
import { counted, parseJson, shownJson } from "../common/format.js";

const KINDS = ["think", "search", "write", "code"];
const SUBTASKS_AT_ONCE = 50;

export function planEditor(approval, onEdit) {
  const original = JSON.stringify(approval.subtasks ?? []);
  const subtasks = parseJson(original);
  let shown = SUBTASKS_AT_ONCE;
  const list = h("ol.plan", { oninput: onEdit });
  const headings = h(
    ".headings",
    { "aria-hidden": "true" },
    ["Id", "Goal", "Kind", "After"].map((name) => h("small", {}, name)),
  );
  const more = h("button.plain", { onclick: () => draw((shown += SUBTASKS_AT_ONCE)) });
  const element = h(
    "div",
    {},
    headings,
    list,
    h("button.plain", { onclick: add }, icon("plus"), "Add a subtask"),
    more,
  );

  function row(subtask) {
    const { id, executors, for_each, review } = subtask;
    const sets =
      (name, read = (text) => text) =>
      ({ target }) =>
        (subtask[name] = read(target.value));
    const ids = (text) =>
      text
        .split(",")
        .map((part) => part.trim())
        .filter(Boolean);
    const options = KINDS.map((kind) => h("option", { selected: kind === subtask.kind }, kind));
    const facts = [
      executors?.length && `uses ${executors.join(", ")}`,
      for_each && `for each item of ${for_each}`,
      review && "stops for review",
    ];
    return h(
      "li",
      {},
      h("span.id", { title: id }, id),
      h("textarea", { rows: 1, value: subtask.goal, "aria-label": `Goal of ${id}`, oninput: sets("goal") }),
      h("select", { "aria-label": `Kind of ${id}`, oninput: sets("kind") }, options),
      h("input", {
        "aria-label": `Dependencies of ${id}`,
        title: "The ids that it needs, with commas between",
        oninput: sets("depends_on", ids),
      }),
      iconButton("close", `Remove ${id}`, () => remove(subtask)),
      facts.some(Boolean) && h("small", {}, facts.filter(Boolean).join(" · ")),
      subtask.arguments && h("pre", {}, shownJson(subtask.arguments)),
    );
  }

  function draw() {
    keyed(
      list,
      subtasks.slice(0, shown),
      (subtask) => subtask.id,
      row,
      (item, subtask) => {
        item.querySelector("input").value = subtask.depends_on.join(", ");
        // The server reads an empty list as the plan unchanged.
        item.querySelector("button").disabled = subtasks.length === 1 && original !== "[]";
      },
    );
    headings.hidden = !subtasks.length;
    more.hidden = subtasks.length <= shown;
    more.textContent = `Show more of the ${counted(subtasks.length, "subtask")}`;
  }

  function add() {
    const taken = new Set([...subtasks.map((subtask) => subtask.id), ...(approval.existing ?? [])]);
    let number = subtasks.length + 1;
    while (taken.has(`step${number}`)) number++;
    shown = Math.max(shown, subtasks.push({ id: `step${number}`, goal: "", kind: "think", depends_on: [] }));
    draw();
    list.lastChild.querySelector("textarea").focus();
    onEdit();
  }

  function remove(gone) {
    const index = subtasks.indexOf(gone);
    subtasks.splice(index, 1);
    for (const subtask of subtasks) subtask.depends_on = subtask.depends_on.filter((id) => id !== gone.id);
    draw();
    (list.children[index] ?? list.lastChild)?.querySelector("textarea").focus();
    onEdit();
  }

  draw();
  // As text, which a host passes on without rounding its numbers.
  const edits = (text = JSON.stringify(subtasks)) => (text === original ? null : { subtasks: text });
  return { element, edits };
}
