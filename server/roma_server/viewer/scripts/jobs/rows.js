// The table of a for_each, as it fills.
import { alertLine, coalesced, fill, h, icon, keyed, redraw, sleep } from "../common/dom.js";
import { actionButton } from "../common/buttons.js";
import { capital, counted } from "../common/format.js";
import { server } from "../server/server.js";
import { dataGrid } from "./grid.js";

const OWN_COLUMN_COUNT = 3; // item, node_id and status.
const ROW_STATUS_ORDER = ["completed", "partial", "disputed", "failed", "skipped", "pending"];
const ROWS_SHORTEST_REST = 400; // Milliseconds between two readings.
const ROWS_REST_FACTOR = 4; // The rest is this many times as long as a reading took, so a large table costs little.

const rowStatusIcon = (status) => icon(status === "disputed" ? "partial" : status);

/** A grid of rows that begin with item, node_id and status. `setItems` takes what is wrong with each, by node. */
export function itemGrid(label, select, onShown) {
  function nodeCell(nodeId) {
    const attributes = { tabindex: -1, title: `Open node ${nodeId}`, onclick: () => select(nodeId) };
    return h("div", { role: "gridcell" }, nodeId && h("button.chip", attributes, nodeId));
  }

  function drawCells(texts, plainCell) {
    const [item, nodeId, status] = texts;
    const reason = texts.at(-1);
    const fields = texts.slice(OWN_COLUMN_COUNT, -1);
    const own = [
      plainCell(item, 0),
      nodeCell(nodeId),
      h(".status", { role: "gridcell", title: reason || null }, rowStatusIcon(status), status),
    ];
    if (reason && !fields.some(Boolean)) return [own, h(".reason", { role: "gridcell", title: reason }, reason)];
    return [own, fields.map((text, index) => plainCell(text, OWN_COLUMN_COUNT + index))];
  }

  const grid = dataGrid({ label, drawCells, onShown, onOpen: ([, nodeId]) => nodeId && select(nodeId) });
  function setItems(columns, rows, reasons = {}) {
    const withReasons = rows.map((row) => [...row, reasons[row[1]]]);
    grid.setRows(columns, withReasons);
  }
  return { ...grid, setItems };
}

function tablePage(runId, { node_id, name }, select) {
  const query = { run_id: runId, node_id };
  let table = null;
  let chosenStatus = "";
  const alert = alertLine();
  const remarks = h("p.note", { role: "status" });
  const count = h("small", {}, "Reading the rows…");
  const statusButtons = h(".chips", { role: "group", "aria-label": "Items by status" });
  const grid = itemGrid(`Rows of ${name}`, select, drawCount);

  function drawCount(shownCount) {
    const all = counted(table.rows.length, "row");
    const words = shownCount === table.rows.length ? all : `${shownCount.toLocaleString("en")} of ${all}`;
    fill(count, words, table.omitted > 0 && `. A download has ${table.omitted.toLocaleString("en")} more`);
  }

  function chooseStatus(status) {
    chosenStatus = status === chosenStatus ? "" : status;
    grid.keepOnly(([, , rowStatus]) => !chosenStatus || rowStatus === chosenStatus);
    drawStatuses();
  }

  function drawStatuses() {
    const present = ROW_STATUS_ORDER.filter((status) => table.statuses[status] || status === chosenStatus);
    const newButton = (status) => h("button.toggle", { onclick: () => chooseStatus(status) });
    function update(button, status) {
      const words = `${capital(status)} ${(table.statuses[status] ?? 0).toLocaleString("en")}`;
      button.ariaPressed = status === chosenStatus;
      redraw(button, words, () => [rowStatusIcon(status), words]);
    }
    keyed(statusButtons, present, (status) => status, newButton, update);
  }

  const downloadButton = (label, format) =>
    actionButton("", [icon("download"), h("span.unseen", {}, "Download every row as "), label], alert, async () => {
      const file = await server.view("download", { ...query, format });
      await server.save(file);
      fill(remarks, file.notes.join(". "));
    });
  const downloads = server.canDownload() && [downloadButton("CSV", "csv"), downloadButton("Excel", "xlsx")];

  async function load() {
    try {
      table = await server.view("rows", query);
    } catch (error) {
      fill(alert, error.message);
      return false;
    }
    fill(alert);
    grid.setItems(table.columns, table.rows, table.reasons);
    drawStatuses();
    return true;
  }

  const element = h(
    ".table-page",
    {},
    h(".toolbar", {}, grid.filters, h(".downloads", {}, downloads)),
    h(".toolbar", {}, statusButtons, count),
    alert,
    remarks,
    grid.element,
  );
  return { element, load, focus: () => grid.element.focus(), loadedAt: null };
}

export function rowsPane(runId, select) {
  const pages = new Map();
  let run = null;
  const chooser = h("select", { "aria-label": "Table", hidden: true, oninput: () => refresh() });
  const place = h(".table-place");
  const element = h(".tables", {}, chooser, place);

  function chosenPage() {
    const table = run.tables.find(({ node_id }) => node_id === chooser.value);
    if (!pages.has(table.node_id)) pages.set(table.node_id, tablePage(runId, table, select));
    return pages.get(table.node_id);
  }

  const load = coalesced(async () => {
    const page = chosenPage();
    const moment = JSON.stringify([run.status, run.progress]);
    if (page.loadedAt === moment || element.hidden || !element.isConnected) return;
    const started = performance.now();
    if (await page.load()) page.loadedAt = moment;
    await sleep(Math.max(ROWS_SHORTEST_REST, ROWS_REST_FACTOR * (performance.now() - started)));
  });

  function refresh() {
    const page = chosenPage();
    if (place.firstChild !== page.element) fill(place, page.element);
    load();
  }

  return {
    element,
    appliesTo: ({ tables }) => tables?.length > 0,
    focus: () => chosenPage().focus(),

    show(latest) {
      run = latest;
      const option = ({ node_id, name }) => h("option", { value: node_id }, `${name} (node ${node_id})`);
      keyed(chooser, run.tables, ({ node_id }) => node_id, option);
      chooser.hidden = run.tables.length < 2;
      refresh();
    },
  };
}
