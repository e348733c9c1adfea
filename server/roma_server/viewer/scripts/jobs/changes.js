// What a run changed in a repository: the check's output, and the patch.
import { alertLine, h, icon, redraw } from "../common/dom.js";
import { actionButton } from "../common/buttons.js";
import { shownText } from "../common/format.js";
import { server } from "../server/server.js";
import { diffView } from "./diff.js";
import { whenRead } from "./files.js";

const PATCH_NAME = "changes.patch";
const patchOf = (run) => run.artifacts.find(({ name }) => name === PATCH_NAME);

function checkEntry({ command, changed_files, passed, ending, output }, isLast) {
  const tree = changed_files ? "with the changes" : "on the untouched tree";
  const summary = h(
    "summary",
    {},
    icon("chevron"),
    icon(passed ? "completed" : "failed"),
    h("span", {}, `The check ${passed ? "passed" : "failed"} ${tree}`, changed_files > 0 && !isLast && ", at first"),
  );
  const transcript = `$ ${shownText(command)}\n${output.trimEnd()}`.trimEnd();
  return h(
    "details.check",
    { open: isLast && !passed },
    summary,
    h("pre", { tabindex: 0 }, transcript, h("small", {}, `\nIt ${ending.replace(/\.$/, "")}.`)),
  );
}

/** `inPlace` is shown if the patch cannot be read. */
export function changesView(runId, inPlace) {
  function draw({ patch, note, checks }) {
    const entries = checks.map((check, index) => checkEntry(check, index === checks.length - 1));
    return h(".patch", {}, note && h("p.notice", {}, note), entries, diffView(patch));
  }
  return whenRead(server.view("changes", { run_id: runId }), draw, inPlace);
}

export function changesPane(runId) {
  const element = h(".pane.wide", { tabindex: 0 });
  function draw(patch) {
    const alert = alertLine();
    const download = () => server.download(runId, patch);
    const button = server.canDownload() && actionButton("", [icon("download"), PATCH_NAME], alert, download);
    return [h("h2.unseen", {}, "Changes"), changesView(runId), h(".chips", {}, button), alert];
  }
  return {
    element,
    appliesTo: (run) => Boolean(patchOf(run)),
    show: (run) => redraw(element, patchOf(run), () => draw(patchOf(run))),
  };
}
