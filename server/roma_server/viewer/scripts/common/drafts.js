// What a person has typed and not yet sent. It outlasts a closed dialog, a visit to another run, and a reload.

const DRAFT_PREFIX = "roma-draft:";
const openDrafts = new Map();
/** Those that the tab's storage refused, because it is full or a host's sandbox forbids it. */
const unstoredDrafts = new Set();

addEventListener("beforeunload", (event) => {
  if (unstoredDrafts.size) event.preventDefault();
});

function storedDraft(key) {
  try {
    return JSON.parse(sessionStorage.getItem(DRAFT_PREFIX + key)) ?? {};
  } catch {
    return {};
  }
}

function storeDraft(key, values) {
  const isEmpty = Object.keys(values).length === 0;
  unstoredDrafts.delete(key);
  try {
    sessionStorage.removeItem(DRAFT_PREFIX + key);
    if (!isEmpty) sessionStorage.setItem(DRAFT_PREFIX + key, JSON.stringify(values));
  } catch {
    if (!isEmpty) unstoredDrafts.add(key);
  }
}

/** FNV-1a. The browser's own digests exist only on https and localhost. */
function textChecksum(text) {
  let sum = 0x811c9dc5;
  for (let index = 0; index < text.length; index++) sum = Math.imul(sum ^ text.charCodeAt(index), 0x01000193);
  return sum >>> 0;
}

/** The draft of one form, such as `draftOf("rerun", runId, nodeId)`. Discard it once the server has taken the form. */
export function draftOf(...names) {
  const key = names.join("/");
  if (!openDrafts.has(key)) openDrafts.set(key, storedDraft(key));
  const values = openDrafts.get(key);

  function write(name, value) {
    if (value === undefined) delete values[name];
    else values[name] = value;
    storeDraft(key, values);
  }

  return {
    read: (name) => values[name],
    write,
    isEmpty: () => Object.keys(values).length === 0,

    /** Give a control what was typed into it before, and keep what is typed from now on. Returns the control. */
    keep(name, control) {
      const property = control.type === "checkbox" ? "checked" : "value";
      const original = control[property];
      if (name in values) control[property] = values[name];
      control.addEventListener("input", () => {
        write(name, control[property] === original ? undefined : control[property]);
      });
      return control;
    },

    /** The arguments with a request_id that is the same until they change, so a lost reply starts no second run. */
    withRequestId(given) {
      if (!values.nonce) write("nonce", crypto.getRandomValues(new Uint32Array(4)).join("-"));
      return { ...given, request_id: `${values.nonce}-${textChecksum(JSON.stringify(given))}` };
    },

    discard() {
      for (const name of Object.keys(values)) delete values[name];
      storeDraft(key, values);
    },
  };
}

export function discardAllDrafts() {
  openDrafts.clear();
  unstoredDrafts.clear();
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(DRAFT_PREFIX)) sessionStorage.removeItem(key);
}
