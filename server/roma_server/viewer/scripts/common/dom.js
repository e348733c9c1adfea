// Elements are only ever built here, from tags and texts, so nothing from a run can become markup.

export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "value") element.value = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

/** Redraw only when `data` has changed, so that focus, selection and scrolling survive updates. */
const drawnFrom = new WeakMap();
export function redraw(element, data, draw) {
  const key = JSON.stringify(data);
  if (drawnFrom.get(element) !== key) fill(element, draw());
  drawnFrom.set(element, key);
}

/** Keep one child for each item, made once and left in place for as long as its key is among the items. */
const childrenByKey = new WeakMap();
export function keyed(parent, items, keyOf, make, update = () => {}) {
  const before = childrenByKey.get(parent) ?? new Map();
  const after = new Map(items.map((item) => [keyOf(item), before.get(keyOf(item)) ?? make(item)]));
  for (const [key, child] of before) if (!after.has(key)) child.remove();
  items.forEach((item, index) => {
    const child = after.get(keyOf(item));
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    update(child, item);
  });
  childrenByKey.set(parent, after);
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}

const RING = "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2Z";
const ICONS = {
  completed: `${RING}M5.5 8.2l1.8 1.8 3.2-3.7`,
  failed: `${RING}M6 6l4 4M10 6l-4 4`,
  partial: `${RING}M8 5v3.5M8 10.9v.1`,
  waiting: `${RING}M6.5 6v4M9.5 6v4`,
  stopped: `${RING}M6.5 6.5h3v3h-3Z`,
  skipped: `${RING}M4 12l8-8`,
  pending: RING,
  running: "M8 2a6 6 0 1 1-6 6",
  logo: "M8 3v5M3.5 13V8h9v5M8 8v5",
  chevron: "M6 4l4 4-4 4",
  up: "M4 10l4-4 4 4",
  down: "M4 6l4 4 4-4",
  bin: "M3 4.5h10M6.5 4.5v-2h3v2M4.5 4.5l.5 9h6l.5-9",
  download: "M8 2.5v8M5 7.5l3 3 3-3M3 13.5h10",
  close: "M4 4l8 8M12 4l-8 8",
  plus: "M8 3v10M3 8h10",
  menu: "M3 4h10M3 8h10M3 12h10",
  file: "M4 2h5l3 3v9H4ZM9 2v3h3",
  theme: "M13.3 9.6A5.6 5.6 0 0 1 6.4 2.7a5.6 5.6 0 1 0 6.9 6.9Z",
  rerun: "M13 8a5 5 0 1 1-1.7-3.75M12 1.8v3H9",
  expand: "M9.5 3H13v3.5M6.5 13H3V9.5M13 3L9.5 6.5M3 13l3.5-3.5",
};

export function icon(name) {
  const attributes = { viewBox: "0 0 16 16", class: `icon is-${name}`, "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: ICONS[name] ?? RING }));
}

export function iconButton(name, label, onclick) {
  return h("button.plain", { "aria-label": label, title: label, onclick }, icon(name));
}

export function field(label, control, hint) {
  const title = h("span", {}, label, hint && h("small", {}, hint));
  return h(".field", {}, h("label", {}, title, control));
}

export function section(title, ...children) {
  return h("section.part", {}, h("h3", {}, title), children);
}

export const alertLine = () => h("p.alert", { role: "alert" });

/** An async function that never overlaps itself: calls made meanwhile become one more call. */
export function coalesced(work) {
  let running = null;
  let again = false;
  async function loop() {
    try {
      do {
        again = false;
        await work();
      } while (again);
    } finally {
      running = null;
    }
  }
  return () => {
    again = true;
    return (running ??= loop());
  };
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export async function whenVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
