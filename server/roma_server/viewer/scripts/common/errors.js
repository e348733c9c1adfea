// Errors in the page's words, shown at the field that they are about.
import { fill, h } from "./dom.js";

/** Throw one from a button's action, and its message appears under `control`. */
export class FieldError extends Error {
  constructor(control, message) {
    super(message);
    this.control = control;
  }
}

const PLAINER_WORDS = [
  [/^(String should have at least 1 character|it must not be empty|Field required).*/, "This must not be empty."],
  [/^String should have at most (\d+) characters.*/, "This is too long. The most is $1 characters."],
  [/^List should have at most (\d+) items.*/, "These are too many. The most is $1."],
  [/^String should match pattern.*/, "This holds a character that cannot be stored. Type it again."],
  [/^Input should be greater than or equal to (\S+)/, "This must be $1 or more."],
  [/^Input should be less than or equal to (\S+)/, "This must be $1 or less."],
  [/^Input should be a valid integer.*/, "This must be a whole number."],
  [/^Input should be a (valid|finite) number.*/, "This must be a number."],
  [/^Input should be a valid dictionary.*/, "This must be a JSON object."],
  [/^Input should be/, "This must be"],
  [/^it /, "This "],
];

/** The server writes for a model that calls its tools. These are the sentences that a person here may meet. */
const PAGE_WORDS = [
  [/^Run '.*' was not found\..*/s, "This run does not exist, has been deleted, or is someone else's."],
  [/^(Node '.*') was not found\..*/s, "$1 is not in this run."],
  [/^That run is still working\..*/s, "This run is still working. Wait for it, or cancel it first."],
  [/^That run has ended, so there is nothing to steer.*/s, "This run has ended. To use this guidance, rerun a node."],
  [/^The plan in subtasks cannot/, "The plan cannot"],
  [/call rerun with unsteered once/, "press Run again once"],
  [/use rerun with refresh\./, "press Run again."],
  [/rerun this run with node_id "0"/, "rerun node 0"],
  [/so cost_usd is unknown and max_cost_usd .*/, "so the cost is unknown, and only the limit on tokens binds it."],
  [/^The run met its limit max_cost_usd = .*/, "The run's cost limit left no room for this."],
];

export const inPageWords = (message) => PAGE_WORDS.reduce((text, rule) => text.replace(...rule), message);

function inPlainerWords(complaint) {
  const rule = PLAINER_WORDS.find(([pattern]) => pattern.test(complaint));
  return rule ? complaint.replace(...rule) : complaint;
}

/**
 * Wait for a call. If the server refuses an argument that `controls` names, the error is put at that control.
 * The names are the server's, such as `goal` or `subtasks.2.arguments`.
 */
export async function atFields(controls, call) {
  try {
    return await call;
  } catch (error) {
    const message = error.message.replace(/^Wrong arguments[^:]*: /, "");
    const [, place = "", colon, rest] = message.match(/^([\w.]+)(:?) (.*)/s) ?? [];
    const name = Object.keys(controls).find((name) => `${place}.`.startsWith(`${name}.`));
    if (!name) throw error;
    if (!colon) throw new FieldError(controls[name], `This ${rest}`);
    const firstComplaint = rest.split(/; [\w.]+: /)[0];
    throw new FieldError(controls[name], inPlainerWords(firstComplaint));
  }
}

let clearFieldError = () => {};

/** Show an error at its field if it has one, or else in `alert`. */
export function showError(error, alert) {
  const { control, message } = error;
  if (!control?.isConnected) {
    fill(alert, inPageWords(message));
    return;
  }
  clearFieldError();
  const line = h("p.alert", { role: "alert", id: "field-error" }, message);
  (control.closest(".field, fieldset") ?? control.parentElement).append(line);
  control.ariaInvalid = "true";
  control.setAttribute("aria-describedby", line.id);
  clearFieldError = () => {
    line.remove();
    control.ariaInvalid = null;
    control.removeAttribute("aria-describedby");
  };
  control.addEventListener("input", clearFieldError, { once: true });
  control.closest("details")?.setAttribute("open", "");
  control.focus();
  line.scrollIntoView({ block: "nearest" });
}

export function clearError(alert) {
  fill(alert);
  clearFieldError();
}
