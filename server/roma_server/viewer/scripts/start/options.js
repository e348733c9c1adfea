// The fields for the arguments of solve. Each has its `control`, its `element`, and `read`, which gives its value.
import { field, h } from "../common/dom.js";
import { FieldError } from "../common/errors.js";
import { linesOf } from "./recipe.js";

const COMBINES = { "": "By a model", concat: "Joined in order", last: "The last one's result" };
const EXAMPLE_SCHEMA = '{"type": "object", "properties": {"total": {"type": "number"}}}';
const EXAMPLE_SUBTASKS = `[{"id": "read", "goal": "Read the report"},
 {"id": "judge", "goal": "Judge it", "depends_on": ["read"]}]`;

function textOption(label, control, hint) {
  return { control, element: field(label, control, hint), read: () => (control.value.trim() ? control.value : null) };
}

function numberOption(label, attributes, complaint, hint) {
  const control = h("input", { type: "number", ...attributes });
  function read() {
    if (!control.validity.valid) throw new FieldError(control, complaint);
    return control.value ? control.valueAsNumber : null;
  }
  return { ...textOption(label, control, hint), read };
}

/** Its value is the text itself, which the server reads without rounding any number. */
function jsonOption(label, placeholder, hint) {
  const option = textOption(label, h("textarea.code", { rows: 3, placeholder, spellcheck: "false" }), hint);
  const [opening] = placeholder;
  function read() {
    const text = option.read()?.trim();
    if (!text) return null;
    try {
      JSON.parse(text);
    } catch (error) {
      throw new FieldError(option.control, `This is not valid JSON. ${error.message}.`);
    }
    if (!text.startsWith(opening)) throw new FieldError(option.control, `This must begin with ${opening}.`);
    return text;
  }
  return { ...option, read };
}

export function checkOption(label) {
  const control = h("input", { type: "checkbox" });
  return { control, element: h(".field.tick", {}, h("label", {}, control, label)), read: () => control.checked };
}

export function startOptions() {
  const goal = h("textarea", { rows: 4, placeholder: "The whole job, with all that someone new to it would need." });
  const paths = h("textarea.code", { rows: 1, placeholder: "contracts/**/*.pdf", spellcheck: "false" });
  const combines = Object.entries(COMBINES).map(([value, words]) => h("option", { value }, words));
  return {
    goal: textOption("Goal", goal),
    context: textOption("Context", h("textarea", { rows: 2 }), "Optional: background that every agent sees"),
    files: {
      ...textOption("Paths on the server", paths, "Files, folders or globs, one on each line"),
      read: () => linesOf(paths.value),
    },
    profile: textOption("Profile", h("select", {}, h("option", { value: "" }, "Default"))),
    max_cost_usd: numberOption(
      "Cost limit in dollars",
      { min: 0, step: "any", placeholder: "The server's limit" },
      "The cost limit must be a number of dollars, or empty.",
    ),
    sample: numberOption(
      "Try a few items first",
      { min: 1, placeholder: "How many" },
      "This must be a whole number from 1 up, or empty.",
    ),
    max_depth: numberOption(
      "Levels of splitting",
      { min: 0, placeholder: "The server's limit" },
      "This must be a whole number from 0 up, or empty.",
    ),
    repository: textOption("Repository", h("input.code"), "A git folder on the server"),
    check: textOption("Check", h("input.code", { placeholder: "pytest -q" }), "The command that must then pass"),
    output_schema: jsonOption("Schema", EXAMPLE_SCHEMA, "JSON Schema, for an answer that is data"),
    subtasks: jsonOption("Your own subtasks", EXAMPLE_SUBTASKS, "As JSON, if you would split the job yourself"),
    combine: textOption("How their results are put together", h("select", {}, combines)),
    detach: checkOption("Go on after this server has ended"),
    delegate: checkOption("Leave the requests to a host's subagents"),
  };
}
