// A recipe as a form: the choice of one, and a field for each of its parameters.
import { field, fill, h } from "../common/dom.js";
import { FieldError } from "../common/errors.js";
import { capital } from "../common/format.js";
import { cellText } from "../jobs/grid.js";

export function linesOf(text) {
  const lines = text.split("\n").map((line) => line.trim());
  return lines.filter(Boolean);
}

function parameterControl({ default: usual }) {
  if (typeof usual !== "boolean") return h("textarea", { rows: 1, placeholder: cellText(usual) });
  const option = (value, words) => h("option", { value: String(value), selected: value === usual }, words);
  return h("select", {}, option(true, "Yes"), option(false, "No"));
}

/** `onChoice` is called when another recipe has been chosen. A parameter called `files` is left to the form's own. */
export function recipeForm(draft, onChoice) {
  let recipes = [];
  let fields = [];
  const chooser = h("select", { oninput: draw }, h("option", { value: "" }, "None: describe the job"));
  const details = h(".recipe");
  const chosen = () => recipes.find(({ name }) => name === chooser.value);
  const parameter = (name) => chosen()?.parameters.find((each) => each.name === name);

  function parameterField(each) {
    const control = draft.keep(`${chooser.value}.${each.name}`, parameterControl(each));
    const hint = [each.default != null && "Optional.", each.description, each.type === "paths" && "One on each line."];
    const element = field(capital(each.name.replaceAll("_", " ")), control, hint.filter(Boolean).join(" "));
    return { ...each, control, element };
  }

  function draw() {
    fields = (chosen()?.parameters ?? []).filter(({ name }) => name !== "files").map(parameterField);
    const elements = fields.map(({ element }) => element);
    fill(details, chosen() && h("p.note", {}, chosen().description), elements);
    onChoice();
  }

  return {
    element: [field("Recipe", chooser, "Optional: a saved way to do a common job"), details],
    isChosen: () => Boolean(chosen()),
    needsFiles: () => Boolean(parameter("files")) && parameter("files").default == null,

    /** Whether the recipe takes the place of the form's own field for this argument of solve. */
    replaces(name) {
      if (name !== "files" && parameter(name)) return true;
      return ["goal", "subtasks"].includes(name) && Boolean(chosen()?.sets.includes(name));
    },

    offer({ recipes: offered, broken_recipes }) {
      recipes = offered;
      for (const { name } of recipes) chooser.append(h("option", { value: name }, name));
      for (const [name, title] of Object.entries(broken_recipes)) {
        chooser.append(h("option", { disabled: true, title }, `${name} (its file has a mistake)`));
      }
      draft.keep("recipe", chooser);
      chooser.selectedIndex = Math.max(chooser.selectedIndex, 0); // The draft's recipe may be gone.
      draw();
    },

    /** The arguments of solve. */
    read() {
      if (!chosen()) return {};
      const parameters = {};
      for (const { name, type, default: usual, control } of fields) {
        if (control.value.trim()) parameters[name] = type === "paths" ? linesOf(control.value) : control.value.trim();
        else if (usual == null) throw new FieldError(control, "The recipe needs this.");
      }
      return { recipe: chooser.value, parameters };
    },

    /** The server's refusal at its field, if it is about a parameter. */
    explain({ message }) {
      const [, name, complaint] = message.match(/^The parameter (\w+) of the recipe [^:]+: (.*)/s) ?? [];
      const named = fields.find((each) => each.name === name);
      if (named) return new FieldError(named.control, capital(complaint.replace(/^it /, "this ")));
      const isQuoted = (line) => message.startsWith(`${line} `);
      const quoted = fields.find(({ control }) => linesOf(control.value).some(isQuoted));
      return quoted && new FieldError(quoted.control, message);
    },
  };
}
