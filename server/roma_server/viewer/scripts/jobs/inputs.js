// What a run was given.
import { fill, h, icon, section } from "../common/dom.js";
import { counted, money, shownJson, shownText } from "../common/format.js";
import { server } from "../server/server.js";
import { fileButton, whenRead } from "./files.js";

const INPUT_FILES_AT_ONCE = 100;
export const REVIEWS = { plan: "The plan", all_plans: "Every plan", results: "Every result", answer: "The answer" };

function inputFiles(runId, names) {
  let shownCount = INPUT_FILES_AT_ONCE;
  const list = h(".chips");
  const more = h("button.plain", { onclick: showMore });
  const query = h("input", { type: "search", placeholder: "Find a file", "aria-label": "Find a file", oninput: draw });
  query.hidden = names.length <= INPUT_FILES_AT_ONCE;

  function button(name) {
    const path = name.split("/").map(encodeURIComponent).join("/");
    return fileButton(runId, { name, uri: `roma://runs/${runId}/files/${path}` });
  }
  function draw() {
    const found = names.filter((name) => name.toLowerCase().includes(query.value.trim().toLowerCase()));
    fill(list, found.length ? found.slice(0, shownCount).map(button) : h("p.nothing", {}, "No file has that name."));
    more.hidden = found.length <= shownCount;
    more.textContent = `Show more of the ${counted(found.length, "file")}`;
  }
  function showMore() {
    const firstNew = shownCount;
    shownCount += INPUT_FILES_AT_ONCE;
    draw();
    list.children[firstNew].focus();
  }
  draw();
  return h(".input-files", {}, query, list, more);
}

function givenOptions({ repository, profile, review, sample, limits }) {
  const options = {
    Repository: repository?.folder,
    Check: repository?.check,
    Profile: profile,
    "Stops for": [...new Set(review)].map((name) => REVIEWS[name]).join(", "),
    Sample: sample && counted(sample, "item"),
    "Cost limit": money(limits.max_cost_usd),
    "Levels of splitting": `Up to ${limits.max_depth}`,
  };
  const entry = ([name, value]) => value && [h("dt", {}, name), h("dd", {}, shownText(value))];
  return h("dl.arguments", {}, Object.entries(options).map(entry));
}

function inputsPage(runId, given) {
  const { goal, context, context_length, files, subtasks, output_schema } = given;
  const folded = (title, value) =>
    h("details", {}, h("summary", {}, icon("chevron"), title), h("pre", { tabindex: 0 }, shownJson(value)));
  const none = () => h("p.nothing", {}, "None.");
  const isCut = context_length > [...context].length;
  return h(
    "article.inputs",
    {},
    h("h2.unseen", {}, "Inputs"),
    section("Goal", h("p.given", {}, goal)),
    section(
      "Context",
      context ? h("pre", { tabindex: 0 }, context) : none(),
      isCut && h("p.note", {}, `This is the start of ${counted(context_length, "character")}.`),
    ),
    section(files.length ? counted(files.length, "file") : "Files", files.length ? inputFiles(runId, files) : none()),
    section(
      "Options",
      givenOptions(given),
      subtasks.length > 0 && folded("The subtasks that it was given", subtasks),
      output_schema && folded("The schema of its answer", output_schema),
    ),
  );
}

export function inputsPane(runId) {
  const element = h(".pane", { tabindex: 0 });
  let isRead = false;
  function show() {
    if (isRead) return;
    isRead = true;
    const reply = server.view("inputs", { run_id: runId });
    reply.catch(() => (isRead = false));
    const draw = (given) => inputsPage(runId, given);
    fill(element, whenRead(reply, draw));
  }
  return { element, appliesTo: () => true, show };
}
