// Files, seen in the page. The server has made each into text, rows, a tree of elements or a picture.
import { alertLine, fill, h, icon, section } from "../common/dom.js";
import { actionButton, steadily } from "../common/buttons.js";
import { openDialog } from "../common/dialog.js";
import { inPageWords } from "../common/errors.js";
import { counted, isFinal, shownText } from "../common/format.js";
import { prose } from "../common/prose.js";
import { server } from "../server/server.js";
import { diffView } from "./diff.js";
import { dataGrid } from "./grid.js";

const PICTURES_IN_ANSWER = 12;
const SIZE_UNITS = { GB: 1e9, MB: 1e6, kB: 1e3 };
const PICTURE_NAME = /\.(png|jpe?g|gif|webp|svg)$/i;

export function fileSize(bytes) {
  for (const [unit, size] of Object.entries(SIZE_UNITS)) {
    if (bytes >= size) return `${Number((bytes / size).toPrecision(3))} ${unit}`;
  }
  return counted(bytes, "byte");
}

/** An element that holds `draw(reply)` once the server has replied, or else the error and `inPlace`. */
export function whenRead(reply, draw, inPlace) {
  const element = h(".read", {}, h("p.nothing", {}, "Reading…"));
  reply
    .then((value) => steadily(() => fill(element, draw(value))))
    .catch((error) => fill(element, h("p.alert", { role: "alert" }, inPageWords(error.message)), inPlace));
  return element;
}

function pictureOf(source, name) {
  const onerror = () => picture.replaceWith(h("p.note", {}, "This picture is damaged, and cannot be shown."));
  const picture = h("img.picture", { src: source, alt: name, onerror });
  return picture;
}

function sheetsView(sheets) {
  const count = h("small");
  const chooser = h("select", { "aria-label": "Sheet", hidden: sheets.length < 2, oninput: drawSheet });
  fill(
    chooser,
    sheets.map(({ name }) => h("option", {}, name)),
  );
  const chosen = () => sheets[chooser.selectedIndex];
  function onShown(shownCount) {
    const { omitted } = chosen();
    fill(count, counted(shownCount, "row"), omitted > 0 && `. The download has ${omitted.toLocaleString("en")} more`);
  }
  const grid = dataGrid({ label: "Rows", onShown });
  function drawSheet() {
    grid.setRows(chosen().columns, chosen().rows);
  }
  drawSheet();
  return h(".table-page.sheet", {}, h(".toolbar", {}, chooser, grid.filters, count), grid.element);
}

function pagesView(query, first) {
  const list = h(".pages");
  const alert = alertLine();
  const more = actionButton("", "Show more pages", alert, async () => {
    add(await server.view("file", { ...query, page: list.children.length + 1 }));
  });
  function add({ pages, page_count }) {
    for (const { number, image, text } of pages) {
      const title = `Page ${number} of ${page_count}`;
      const summary = h("summary", {}, icon("chevron"), `Text of page ${number} of ${page_count}`);
      const words = h("details", { open: !image }, summary, h("pre", {}, text || "(It has none.)"));
      list.append(h("div", {}, image && pictureOf(image, title), words));
    }
    more.hidden = list.children.length >= page_count;
  }
  add(first);
  return [list, h(".chips", {}, more), alert];
}

function fileContent(query, file) {
  if (file.image) return pictureOf(file.image, query.path);
  if (file.sound) return h("audio", { controls: true, src: file.sound, "aria-label": query.path });
  if (file.pages) return pagesView(query, file);
  if (file.rendered) {
    const markup = h("details", {}, h("summary", {}, icon("chevron"), "As it is written"), h("pre", {}, file.text));
    return [prose(file.rendered, "", []), file.text && markup];
  }
  if (file.sheets?.length) return sheetsView(file.sheets);
  if (file.patch) return diffView(file.patch);
  return file.text && h("pre", {}, file.text);
}

/** `file` is an artifact, or has at least a `name` and a `uri`. */
export function openFile(runId, file) {
  const query = { run_id: runId, path: file.name };
  const draw = (read) => [
    h("p.note", {}, fileSize(read.bytes), read.note && ` · ${read.note}`),
    fileContent(query, read),
  ];
  const body = whenRead(server.view("file", query), draw);
  const confirm = server.canDownload() && "Download";
  openDialog({ title: shownText(file.name), body, wide: true, confirm, action: () => server.download(runId, file) });
  body.closest(".body").tabIndex = 0; // So that the keyboard can scroll it.
}

export function fileButton(runId, file) {
  const name = shownText(file.name);
  return h("button.file", { title: name, onclick: () => openFile(runId, file) }, icon("file"), h("span", {}, name));
}

/** What a run made: a button for each file and, once the list no longer changes, its first pictures themselves. */
export function madeFiles({ run_id, status, artifacts }) {
  function figure({ name }) {
    const draw = ({ image, note }) => (image ? pictureOf(image, name) : h("p.note", {}, note));
    const picture = whenRead(server.view("file", { run_id, path: name }), draw);
    return h("figure", {}, picture, h("figcaption", {}, h("small", {}, shownText(name))));
  }
  if (!artifacts.length) return null;
  const isShown = ({ name }) => isFinal(status) && PICTURE_NAME.test(name);
  const pictures = artifacts.filter(isShown).slice(0, PICTURES_IN_ANSWER);
  const buttons = artifacts.map((artifact) => fileButton(run_id, artifact));
  return section("Files", pictures.length > 0 && h(".gallery", {}, pictures.map(figure)), h(".chips", {}, buttons));
}
