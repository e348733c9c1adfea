// A tool call as a person can read it: each argument by name, texts with their own line breaks, and nothing hidden.
import { h } from "./dom.js";
import { shownJson, shownText } from "./format.js";

const LONGEST_ON_ONE_LINE = 80;

function argumentValue(value) {
  const isPlainText = typeof value === "string" && value !== "" && value === value.trim();
  if (isPlainText) return h("dd", {}, shownText(value));
  const json = shownJson(value);
  return h("dd.json", {}, json.length > LONGEST_ON_ONE_LINE ? json : json.replace(/\n */g, " "));
}

export function argumentList(values) {
  const entries = Object.entries(values ?? {});
  if (!entries.length) return h("p.note", {}, "No arguments");
  const entry = ([name, value]) => [h("dt", {}, shownText(name)), argumentValue(value)];
  return h("dl.arguments", {}, entries.map(entry));
}

export const toolCall = (tool, values) => h(".call", {}, h("code", {}, shownText(tool)), argumentList(values));
