// The refusals of solve that name no argument in the usual way, at their fields and in the page's words.
import { FieldError } from "../common/errors.js";

const SUBTASK_COMPLAINT = /^Wrong arguments[^:]*: subtasks\.(\d+)\.?(\w*)\S*: (.*?)(; [\w.]+: .*)?$/s;
/** How to tell each, its field, and what takes the place of the words that told it. */
const START_REFUSALS = [
  [/^The plan in subtasks cannot be used\. /, "subtasks", ""],
  [/^combine says .*/s, "combine", "This is for your own subtasks. Write some, or leave it at By a model."],
  [/^check is the command .*/s, "repository", "A check needs a repository to run in."],
  [/^This server is shared, and a run with a repository|^A repository is on one machine/, "repository", "$&"],
  [/^detach cannot work in host mode.*/s, "detach", "This needs a model of the server's own, and none is set."],
];

function subtaskComplaint([, index, name, complaint]) {
  const subtask = `Subtask ${Number(index) + 1}`;
  if (/^(Field required|String should have at least 1)/.test(complaint)) return `${subtask} needs its ${name}.`;
  if (name) return `${subtask}, its ${name}: ${complaint.replace(/^Input should/, "it must")}`;
  return `${subtask}: ${complaint.replace(/^Input should be a valid dictionary.*/, "it must be a JSON object.")}`;
}

const namesPath = (message, path) => [" ", ".", ":"].some((end) => message.includes(path + end));

/** A FieldError at one of `options`, or null if the refusal is about none of them. */
export function explainRefusal({ message, status }, options) {
  const errorAt = (name, words) => new FieldError(options[name].control, words);
  const aboutSubtask = message.match(SUBTASK_COMPLAINT);
  if (aboutSubtask) return errorAt("subtasks", subtaskComplaint(aboutSubtask));
  for (const [pattern, name, words] of START_REFUSALS) {
    if (pattern.test(message) && !options[name].element.hidden) return errorAt(name, message.replace(pattern, words));
  }
  if (status !== 400 || message.startsWith("Wrong arguments")) return null;
  if (options.files.read().some((path) => namesPath(message, path))) return errorAt("files", message);
  const repository = !options.repository.element.hidden && options.repository.read();
  if (repository && namesPath(message, repository)) return errorAt("repository", message);
  return null;
}
