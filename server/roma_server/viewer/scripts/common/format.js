// Statuses, amounts and times, in words.
import { h, icon } from "./dom.js";

const RUN_STATUSES = {
  running: ["Running", "running"],
  needs_approval: ["Needs approval", "waiting"],
  needs_input: ["Needs a reply", "waiting"],
  interrupted: ["Interrupted", "partial"],
  cancelled: ["Cancelled", "stopped"],
};

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const statusName = (status) => RUN_STATUSES[status]?.[0] ?? capital(status);
export const statusLook = (status) => RUN_STATUSES[status]?.[1] ?? status;
export const isFinal = (status) => ["completed", "partial", "failed", "cancelled"].includes(status);
export const pill = (status) =>
  h(`span.pill.is-${statusLook(status)}`, {}, icon(statusLook(status)), statusName(status));
export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 59.5) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const whole = Math.round(seconds);
  const minutes = Math.round(seconds / 60);
  return whole < 3600 ? `${Math.floor(whole / 60)}m ${whole % 60}s` : `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

export function money(dollars) {
  if (dollars == null) return "unknown";
  return dollars && dollars < 0.0001 ? "<$0.0001" : `$${dollars.toFixed(dollars && dollars < 0.1 ? 4 : 2)}`;
}

/** A limit, with every digit that was given. */
export const dollars = (amount) =>
  `$${amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 8 })}`;

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
export const tokens = (usage) => COMPACT.format(usage.input_tokens + usage.output_tokens);

export function ago(milliseconds) {
  const minutes = Math.floor((Date.now() - milliseconds) / 60000);
  if (minutes < 60) return minutes < 1 ? "just now" : `${minutes} min ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h ago` : new Date(milliseconds).toLocaleDateString();
}

export function figures(pairs) {
  const figure = ([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value));
  return h("dl.figures", {}, Object.entries(pairs).map(figure));
}

/** JSON whose long integers, such as ids, keep every digit when they are shown or sent back. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, { source = "" } = {}) =>
    Number.isSafeInteger(value) || !/^-?\d+$/.test(source) ? value : JSON.rawJSON(source),
  );

/** Text in which no character is invisible or turns the text around, so that what is approved is what was seen. */
export function shownText(text) {
  const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const hidden = /(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;
  return text.replace(hidden, (character) => character.split("").map(escaped).join(""));
}

export const shownJson = (value) => shownText(JSON.stringify(value, null, 2));
