// A patch as a diff. Nothing in it is invisible, since a person approves what they see here.
import { h, icon } from "../common/dom.js";
import { counted, shownText } from "../common/format.js";

const DIFF_LINES_AT_ONCE = 1500; // Files past this many lines start folded, and a longer one is shown in parts.
const DIFF_LINE_KINDS = { "+": "added", "-": "removed", " ": "kept", "@": "hunk" };
const GIT_ESCAPES = { a: "\x07", b: "\b", t: "\t", n: "\n", v: "\v", f: "\f", r: "\r" };

/** Git puts an unusual name in quotes, with its bytes as octal escapes. */
function unquotedPath(path) {
  if (!path.startsWith('"')) return path.replace(/\t$/, "");
  function unescaped(_, octals, letter) {
    if (letter) return GIT_ESCAPES[letter] ?? letter;
    const bytes = octals.match(/\d+/g).map((digits) => parseInt(digits, 8));
    return new TextDecoder().decode(new Uint8Array(bytes));
  }
  return path.replace(/^"|"\t?$/g, "").replace(/((?:\\[0-7]{3})+)|\\(.)/g, unescaped);
}

/** Each file's `header` lines, and the `lines` from its first hunk on. */
function splitPatch(patch) {
  const files = [];
  for (const line of patch.replace(/\n$/, "").split("\n")) {
    if (line.startsWith("diff --git ")) files.push({ header: [], lines: [] });
    const file = files.at(-1);
    if (file?.lines.length || line.startsWith("@@ ")) file?.lines.push(line);
    else file?.header.push(line);
  }
  return files;
}

function describedFile({ header, lines }) {
  const after = (start) => header.find((line) => line.startsWith(start))?.slice(start.length);
  const pair = after("diff --git "); // The same name twice, as a/NAME b/NAME, unless the file was renamed.
  let name = unquotedPath(pair.slice(Math.ceil(pair.length / 2))).replace(/^b\//, "");
  if (after("rename to ")) name = `${unquotedPath(after("rename from "))} → ${unquotedPath(after("rename to "))}`;
  const mode = after("new file mode ") ?? after("new mode ");
  const facts = [
    after("new file mode ") && "new",
    after("deleted file mode ") && "deleted",
    after("rename to ") && "renamed",
    mode === "100755" && "executable",
    mode === "120000" && "symbolic link",
    after("old mode ") === "100755" && "no longer executable",
    (after("GIT binary patch") ?? after("Binary files ")) != null && "binary",
  ];
  const count = (mark) => lines.filter((line) => line.startsWith(mark)).length;
  return { name, facts: facts.filter(Boolean), lines, added: count("+"), removed: count("-") };
}

function* diffRows(lines) {
  let before = 0;
  let after = 0;
  for (const line of lines) {
    const kind = DIFF_LINE_KINDS[line[0]] ?? "remark";
    const [, beforeStart, afterStart] = line.match(/^@@ -(\d+)\S* \+(\d+)/) ?? [];
    if (beforeStart) {
      before = Number(beforeStart);
      after = Number(afterStart);
    }
    const beforeNumber = kind === "removed" || kind === "kept" ? before++ : "";
    const afterNumber = kind === "added" || kind === "kept" ? after++ : "";
    const lineEnd = line.endsWith("\r") && h("small", { title: "Carriage return" }, " CR");
    yield h(
      `.diff-line.${kind}`,
      {},
      h("span.number", { "aria-hidden": "true" }, String(beforeNumber)),
      h("span.number", { "aria-hidden": "true" }, String(afterNumber)),
      h("code", {}, shownText(line.replace(/\r$/, "")), lineEnd),
    );
  }
}

const lineCounts = (added, removed) => [h("span.added", {}, `+${added}`), " ", h("span.removed", {}, `−${removed}`)];

function fileDiff({ name, facts, lines, added, removed }, isOpen) {
  const rows = diffRows(lines);
  const body = h(".diff-lines");
  const more = h("button.plain", { hidden: true, onclick: drawMore });
  function drawMore() {
    const end = Math.min(body.children.length + DIFF_LINES_AT_ONCE, lines.length);
    for (let index = body.children.length; index < end; index++) body.append(rows.next().value);
    const left = lines.length - body.children.length;
    more.hidden = left === 0;
    more.textContent = `Show more: ${counted(left, "line")} left`;
  }
  const summary = h(
    "summary",
    {},
    icon("chevron"),
    h("code", {}, shownText(name).replaceAll("\n", "\\n")),
    h("small", {}, facts.length > 0 && `${facts.join(", ")} `, lineCounts(added, removed)),
  );
  const ontoggle = () => body.firstChild || drawMore();
  return h("details.diff-file", { open: isOpen, ontoggle }, summary, body, more);
}

export function diffView(patch) {
  const files = splitPatch(patch).map(describedFile);
  if (!patch) return h("p.nothing", {}, "No file is changed.");
  if (!patch.startsWith("diff --git ")) return h("pre", { tabindex: 0 }, shownText(patch));
  const total = (name) => files.reduce((sum, file) => sum + file[name], 0);
  let linesSoFar = 0;
  const entries = files.map((file) => {
    const isOpen = linesSoFar < DIFF_LINES_AT_ONCE;
    linesSoFar += file.lines.length;
    return fileDiff(file, isOpen);
  });
  const totals = h("p", {}, `${counted(files.length, "file")} changed `, lineCounts(total("added"), total("removed")));
  return h(".diff", {}, totals, entries);
}
