// A table that can be sorted and filtered. Only the rows in sight are drawn, so its length costs nothing to scroll.
import { fill, h, icon, keyed, redraw } from "../common/dom.js";

const GRID_ROW_PIXELS = 32;
const GRID_SPARE_ROWS = 6; // Drawn beyond each edge, so that quick scrolling shows no blank.
const GRID_ROWS_MEASURED = 200;
const GRID_COLUMN = { narrowest: 76, widest: 340, perCharacter: 7.4, margins: 44 }; // Pixels.
const IN_NATURAL_ORDER = new Intl.Collator("en", { numeric: true, sensitivity: "base" });
const COMPARISONS = {
  "<": (order) => order < 0,
  "<=": (order) => order <= 0,
  "=": (order) => order === 0,
  "!=": (order) => order !== 0,
  ">=": (order) => order >= 0,
  ">": (order) => order > 0,
};

export function cellText(value) {
  if (value == null) return "";
  return typeof value === "string" ? value : JSON.stringify(value);
}

const isNumeral = (text) => /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text);

function compareCells(first, second) {
  if (isNumeral(first) && isNumeral(second)) return first - second;
  return IN_NATURAL_ORDER.compare(first, second);
}

/** A test of one cell's text: it contains `query`, or for a query such as `> 100` it compares so. */
function cellTest(query) {
  const [, operator, operand] = query.match(/^([<>!]=|[<>=])\s*(.*)$/) ?? [];
  if (!operator) return (text) => text.toLowerCase().includes(query.toLowerCase());
  if (operator.startsWith("<") || operator.startsWith(">")) {
    const isComparable = (text) => text !== "" && isNumeral(text) === isNumeral(operand);
    return (text) => isComparable(text) && COMPARISONS[operator](compareCells(text, operand));
  }
  return (text) => COMPARISONS[operator](compareCells(text, operand));
}

/**
 * `drawCells(texts, plainCell)` gives a row's cells, where they are more than text. `onOpen(texts)` answers Enter.
 * `onShown(count)` is told how many rows pass the filters.
 */
export function dataGrid({ label, drawCells, onOpen = () => {}, onShown = () => {} }) {
  let columns = [];
  let entries = []; // Each has its `index` among all rows, and its cells' `texts`.
  let shown = [];
  let sorting = null;
  let isWanted = () => true;
  let position = 0; // Of the keyboard, among those shown.
  const idPrefix = `grid${crypto.getRandomValues(new Uint32Array(1))}-`;
  const widths = new Map();

  const query = h("input", { type: "search", "aria-label": "Filter the rows", oninput: arrangeFromTop });
  query.placeholder = "Filter: some text, or > 100";
  query.addEventListener("keydown", (event) => {
    if (event.key === "Enter") event.stopPropagation(); // In a dialog, it would press the main button.
  });
  const scope = h("select", { "aria-label": "Column to filter", oninput: arrangeFromTop });
  const head = h(".grid-head", { role: "row", "aria-rowindex": 1 });
  const body = h(".grid-body", { role: "rowgroup" });
  const element = h(
    ".grid",
    { role: "grid", "aria-label": label, tabindex: 0, onscroll: drawInSight, onkeydown },
    head,
    body,
  );
  new ResizeObserver(drawInSight).observe(element);

  function sortBy(name) {
    if (sorting?.name !== name) sorting = { name, direction: "ascending" };
    else if (sorting.direction === "ascending") sorting = { name, direction: "descending" };
    else sorting = null;
    arrangeFromTop();
  }

  function heading({ name, isNumeric }) {
    const button = h("button", { title: `Sort by ${name}`, onclick: () => sortBy(name) });
    fill(button, h("span", {}, name || "(no name)"), icon("chevron"));
    return h(isNumeric ? ".number" : "div", { role: "columnheader" }, button);
  }

  function filtered() {
    const wanted = entries.filter(({ texts }) => isWanted(texts));
    if (!query.value.trim()) return wanted;
    const test = cellTest(query.value.trim());
    const column = columns.findIndex(({ name }) => name === scope.value);
    if (scope.value && column >= 0) return wanted.filter(({ texts }) => test(texts[column]));
    return wanted.filter(({ texts }) => texts.some(test));
  }

  /** Empty cells come last in either direction. */
  function sorted(unsorted) {
    const column = columns.findIndex(({ name }) => name === sorting?.name);
    if (column < 0) return unsorted;
    const sign = sorting.direction === "ascending" ? 1 : -1;
    const filled = unsorted.filter(({ texts }) => texts[column] !== "");
    filled.sort((first, second) => sign * compareCells(first.texts[column], second.texts[column]));
    return filled.concat(unsorted.filter(({ texts }) => texts[column] === ""));
  }

  function arrange() {
    shown = sorted(filtered());
    position = Math.max(0, Math.min(position, shown.length - 1));
    columns.forEach(({ name }, index) => {
      head.children[index].ariaSort = name === sorting?.name ? sorting.direction : null;
    });
    element.ariaRowCount = shown.length + 1;
    body.style.height = `${shown.length * GRID_ROW_PIXELS}px`;
    drawInSight();
    onShown(shown.length);
  }

  function arrangeFromTop() {
    position = 0;
    element.scrollTop = 0;
    arrange();
  }

  function plainCell(text, column) {
    return h(columns[column].isNumeric ? ".number" : "div", { role: "gridcell", title: text || null }, text);
  }

  function drawInSight() {
    const first = Math.max(0, Math.floor(element.scrollTop / GRID_ROW_PIXELS) - GRID_SPARE_ROWS);
    const count = Math.ceil(element.clientHeight / GRID_ROW_PIXELS) + 2 * GRID_SPARE_ROWS;
    const inSight = shown.slice(first, first + count).map((entry, offset) => ({ ...entry, place: first + offset }));
    body.style.paddingTop = `${first * GRID_ROW_PIXELS}px`;
    keyed(body, inSight, ({ index }) => index, newRow, updateRow);
    const current = body.querySelector(".current");
    if (current) element.setAttribute("aria-activedescendant", current.id);
    else element.removeAttribute("aria-activedescendant");
  }

  function newRow({ index }) {
    function onpointerdown() {
      position = row.ariaRowIndex - 2;
      drawInSight();
    }
    const row = h(".grid-row", { role: "row", id: idPrefix + index, onpointerdown });
    return row;
  }

  function updateRow(row, { texts, place }) {
    row.ariaRowIndex = place + 2;
    row.classList.toggle("current", place === position);
    redraw(row, texts, () => (drawCells ? drawCells(texts, plainCell) : texts.map(plainCell)));
  }

  function onkeydown(event) {
    if (event.target !== element || !shown.length) return;
    if (event.key === "Enter") onOpen(shown[position].texts);
    const rowsInSight = Math.max(1, Math.floor(element.clientHeight / GRID_ROW_PIXELS) - 1);
    const moves = {
      ArrowUp: -1,
      ArrowDown: 1,
      PageUp: -rowsInSight,
      PageDown: rowsInSight,
      Home: -Infinity,
      End: Infinity,
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    position = Math.max(0, Math.min(position + moves[event.key], shown.length - 1));
    const highest = position * GRID_ROW_PIXELS;
    const lowest = highest + 2 * GRID_ROW_PIXELS - element.clientHeight; // The heading covers one row.
    element.scrollTop = Math.min(Math.max(element.scrollTop, lowest), highest);
    drawInSight();
  }

  /** A column never grows narrower, so the table holds still as it fills. */
  function measured({ name }, index) {
    const sample = [];
    for (const { texts } of entries) {
      if (texts[index] !== "") sample.push(texts[index]);
      if (sample.length === GRID_ROWS_MEASURED) break;
    }
    const { narrowest, widest, perCharacter, margins } = GRID_COLUMN;
    const wanted = Math.max(name.length, ...sample.map((text) => text.length)) * perCharacter + margins;
    widths.set(name, Math.max(widths.get(name) ?? narrowest, Math.min(Math.ceil(wanted), widest)));
    return { name, isNumeric: sample.length > 0 && sample.every(isNumeral) };
  }

  function drawScopes(names) {
    const chosen = scope.value;
    const option = (name) => h("option", { value: name, selected: name === chosen }, name);
    return [h("option", { value: "" }, "In any column"), names.filter(Boolean).map(option)];
  }

  return {
    element,
    filters: [query, scope],

    /** A row may have more values than there are columns. They are not shown, but `drawCells` is given them. */
    setRows(newColumns, rows) {
      entries = rows.map((row, index) => ({ index, texts: row.map(cellText) }));
      columns = newColumns.map(measured);
      const names = columns.map(({ name }) => name);
      element.style.setProperty("--columns", names.map((name) => `${widths.get(name)}px`).join(" "));
      redraw(head, columns, () => columns.map(heading));
      redraw(scope, names, () => drawScopes(names));
      arrange();
    },

    keepOnly(test) {
      isWanted = test;
      arrangeFromTop();
    },
  };
}
