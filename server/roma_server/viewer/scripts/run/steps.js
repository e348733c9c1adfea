// A step of a node. Its prompt and output are read when it is opened.
import { alertLine, fill, h, icon, redraw } from "../common/dom.js";
import { capital, duration, money, shownJson, tokens } from "../common/format.js";
import { server } from "../server/server.js";

const STEP_LOOKS = { done: "completed", started: "running", void: "stopped" };
const STEP_NAMES = { plan: "Accepted plan", draft: "Proposed plan", answer: "Saved answer", files: "Input files" };

const DECISION_LOOKS = {
  approve: { look: "completed", word: "approved" },
  revise: { look: "partial", word: "sent back" },
  reject: { look: "failed", word: "refused" },
};
const NOT_REPEATED = { look: "skipped", word: "not repeated" };

function decisionLook({ decision, is_repeat }) {
  return is_repeat && decision !== "approve" ? NOT_REPEATED : DECISION_LOOKS[decision];
}

function stepName({ tool, role, asks_about }) {
  if (tool) return h("code", {}, tool);
  if (asks_about) return `Approval: ${asks_about}`;
  return STEP_NAMES[role] ?? capital(role);
}

function stepLook(step, working) {
  const { state } = step;
  if (step.decision) return decisionLook(step).look;
  if (state === "started" && !working) return "stopped";
  return STEP_LOOKS[state] ?? state;
}

function block(title, value, selector = "") {
  if (value == null || value === "") return null;
  const text = typeof value === "string" ? value : shownJson(value);
  return h(`.block${selector}`, {}, h("h4", {}, title), h("pre", { tabindex: 0 }, text));
}

const callBlocks = (calls) => (calls ?? []).map((call) => block(`Calls ${call.name}`, call.arguments ?? {}));

function stepBody(step, { inputs, output }) {
  const asked = inputs?.messages
    ? [
        inputs.messages.map((message) => [block(capital(message.role), message.content), callBlocks(message.calls)]),
        block("Tools offered", inputs.tools?.map((tool) => tool.name).join(", ")),
      ]
    : block(
        inputs?.prompt ? "Prompt" : step.tool ? "Arguments" : "Inputs",
        inputs?.prompt ?? (step.tool ? inputs.arguments : inputs),
      );
  const given =
    output?.text != null || output?.calls
      ? [
          block(step.model ? "Reply" : "Output", output.text, ".reply"),
          callBlocks(output.calls),
          block("Notes", output.notes?.join("\n")),
        ]
      : block(step.state === "failed" ? "Error" : "Output", output, ".reply");
  return [
    h("p.id", {}, [step.path, step.model].filter(Boolean).join(" · ")),
    asked,
    given,
    block("Files", step.files.join("\n")),
  ];
}

export const newStep = () => h("details.step", {}, h("summary"), h(".inside"));

export function drawStep(element, step, query, working) {
  const [summary, inside] = element.children;
  const look = stepLook(step, working);
  const { usage } = step;
  const spent = usage.model_calls ? [`${tokens(usage)} tokens`, usage.cost_usd && money(usage.cost_usd)] : [];
  redraw(summary, [step, look], () => [
    icon("chevron"),
    icon(look),
    h("span.name", {}, stepName(step)),
    step.decision ? h(`span.pill.worded.is-${look}`, {}, decisionLook(step).word) : h("span.unseen", {}, look),
    h("small", {}, [...spent, step.ended_at && duration(usage.seconds)].filter(Boolean).join(" · ")),
  ]);
  element.ontoggle = async () => {
    if (!element.open || inside.dataset.state === step.state) return;
    try {
      fill(inside, stepBody(step, await server.view("step", { ...query, path: step.path })));
      inside.dataset.state = step.state;
    } catch (error) {
      fill(inside, fill(alertLine(), error.message));
    }
  };
  element.ontoggle();
}
