// Files and folders from the person's own computer. They are sent as they are chosen, so a draft can name them.
import { alertLine, fill, h, icon, iconButton, keyed } from "../common/dom.js";
import { FieldError } from "../common/errors.js";
import { counted, shownText } from "../common/format.js";
import { fileSize } from "../jobs/files.js";
import { server } from "../server/server.js";

const UPLOADS_AT_ONCE = 3; // A browser allows a server six connections, and the page needs some of its own.
const MOST_LISTED_ALONE = 20; // More loose files than this are one entry of the list.
const UNWANTED_PATH = /\/(\.|node_modules\/)/; // The server would skip these in a folder.

/** By upload id: its `done` promise and its `controller`. Sending goes on when the dialog is closed. */
const uploadsUnderWay = new Map();
let redrawUploads = () => {};

/** Each file in or below what was dropped, with its `path`. */
async function droppedFiles(entry) {
  const path = entry.fullPath.slice(1);
  if (entry.isFile) return [{ path, file: await new Promise((resolve, reject) => entry.file(resolve, reject)) }];
  const reader = entry.createReader();
  let found = [];
  while (true) {
    const children = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!children.length) return found;
    found = found.concat(...(await Promise.all(children.map(droppedFiles))));
  }
}

/** What was chosen as `[name, files]`: each folder, and each loose file or else all of them with no name. */
function uploadGroups(chosen) {
  const looseCount = chosen.filter(({ path }) => !path.includes("/")).length;
  return Map.groupBy(chosen, ({ path }) => {
    if (path.includes("/")) return path.split("/")[0];
    return looseCount > MOST_LISTED_ALONE ? "" : path;
  });
}

const uploadAddress = ({ id, name }) => (name ? `upload:${id}/${name}` : `upload:${id}`);
const uploadTitle = ({ name, count }) => (name ? shownText(name) : counted(count, "file"));

function uploadProblem({ id, sent, count, problem }) {
  if (sent === count || uploadsUnderWay.has(id)) return "";
  return `${problem ?? "Sending was cut short."} Remove it, and choose it again.`;
}

function uploadFacts(upload) {
  const { id, name, count, sent, bytes, leftOut } = upload;
  if (uploadsUnderWay.has(id)) return `Sending: ${sent.toLocaleString("en")} of ${counted(count, "file")}`;
  const size = name && count > 1 ? `${counted(count, "file")}, ${fileSize(bytes)}` : fileSize(bytes);
  return uploadProblem(upload) || [size, ...leftOut].join(". ");
}

/** `limits` is a promise of the server's. */
export function uploadPicker(draft, limits) {
  const all = () => draft.read("uploads") ?? [];
  const list = h("ul.uploads");
  const alert = alertLine();
  const hint = h("small", {}, "or drop them here");

  function save(uploads = all()) {
    draft.write("uploads", uploads.length ? uploads : undefined);
    redrawUploads();
  }

  async function send(upload, files, controller) {
    const waiting = [...files];
    async function sendInTurn() {
      while (waiting.length && !controller.signal.aborted) {
        const { path, file } = waiting.shift();
        await server.upload(upload.id, path, file, controller.signal);
        upload.sent++;
        redrawUploads();
      }
    }
    try {
      await Promise.all(Array.from({ length: UPLOADS_AT_ONCE }, sendInTurn));
    } catch (error) {
      controller.abort();
      upload.problem = error.message;
    }
    uploadsUnderWay.delete(upload.id);
    save();
  }

  function addGroup(name, chosen, { largest_file, most_files, most_bytes }) {
    const visible = chosen.filter(({ path }) => !UNWANTED_PATH.test(path));
    const tooLarge = visible.filter(({ file }) => file.size > largest_file);
    const files = visible.filter(({ file }) => file.size <= largest_file);
    const leftOut = [];
    if (visible.length < chosen.length) {
      leftOut.push(`Left out as hidden or in node_modules: ${counted(chosen.length - visible.length, "file")}`);
    }
    if (tooLarge.length) {
      leftOut.push(`Left out as over ${fileSize(largest_file)}: ${tooLarge.map(({ path }) => path).join(", ")}`);
    }
    if (!files.length) throw new Error(`${leftOut.join(". ")}. That leaves nothing to send.`);
    const bytes = files.reduce((sum, { file }) => sum + file.size, 0);
    if (files.length > most_files || bytes > most_bytes) {
      const most = `${counted(most_files, "file")} and ${fileSize(most_bytes)}`;
      throw new Error(`That is ${counted(files.length, "file")} and ${fileSize(bytes)}. The most is ${most}.`);
    }

    const id = crypto.getRandomValues(new Uint32Array(1))[0].toString(36);
    const upload = { id, name, count: files.length, bytes, leftOut, sent: 0 };
    const controller = new AbortController();
    uploadsUnderWay.set(id, { controller, done: send(upload, files, controller) });
    save([...all(), upload]);
  }

  /** `choosing` is a promise of files with their paths. */
  async function add(choosing) {
    const problems = [];
    try {
      const chosen = await choosing;
      const allowed = await limits;
      if (!chosen.length) problems.push("There is no file in that.");
      for (const [name, files] of uploadGroups(chosen)) {
        try {
          addGroup(name, files, allowed);
        } catch (error) {
          problems.push(error.message);
        }
      }
    } catch (error) {
      problems.push(error.message);
    }
    fill(alert, problems.join(" "));
  }

  let adding = Promise.resolve();
  function chooser(label, attributes) {
    function onchange() {
      adding = add([...input.files].map((file) => ({ path: file.webkitRelativePath || file.name, file })));
      input.value = "";
    }
    const input = h("input", { type: "file", hidden: true, onchange, ...attributes });
    return [h("button", { onclick: () => input.click() }, label), input];
  }

  function ondrop(event) {
    event.preventDefault();
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    adding = add(Promise.all(entries.map(droppedFiles)).then((groups) => groups.flat()));
  }

  function discard({ id }) {
    uploadsUnderWay.get(id)?.controller.abort();
    server.deleteUpload(id).catch(() => {}); // The server deletes it within a day in any case.
  }

  function newEntry(upload) {
    function remove() {
      discard(upload);
      save(all().filter(({ id }) => id !== upload.id));
      element.querySelector("button").focus();
    }
    const title = uploadTitle(upload);
    const words = h("div", {}, h("span", {}, title), h("small"));
    return h("li", { "data-upload": upload.id }, icon("file"), words, iconButton("close", `Remove ${title}`, remove));
  }

  function updateEntry(entry, upload) {
    fill(entry.querySelector("small"), uploadFacts(upload)).classList.toggle("alert", Boolean(uploadProblem(upload)));
  }

  const errorAt = ({ id }, message) => new FieldError(list.querySelector(`[data-upload="${id}"] button`), message);
  const element = h(
    ".field.drop",
    { role: "group", "aria-label": "Files from this computer", ondrop, ondragover: (event) => event.preventDefault() },
    h(".chips", {}, chooser("Add files", { multiple: true }), chooser("Add a folder", { webkitdirectory: true }), hint),
    list,
    alert,
  );
  redrawUploads = () => keyed(list, all(), ({ id }) => id, newEntry, updateEntry);
  redrawUploads();
  limits.then(
    ({ largest_file }) => hint.append(`. Up to ${fileSize(largest_file)} each.`),
    () => {}, // Choosing a file will say what is wrong.
  );

  return {
    element,

    /** For `files`, once all has been sent. */
    async addresses() {
      await adding;
      await Promise.all(all().map(({ id }) => uploadsUnderWay.get(id)?.done));
      const broken = all().find(uploadProblem);
      if (broken) throw errorAt(broken, `${uploadTitle(broken)} was not sent whole. Remove it to go on.`);
      return all().map(uploadAddress);
    },

    /** The server's refusal at its field, if it is about an upload. */
    explain({ message }) {
      const gone = all().find((upload) => message.startsWith(`${uploadAddress(upload)} is not among`));
      return gone && errorAt(gone, `${uploadTitle(gone)} is no longer on the server. Remove it, and choose it again.`);
    },

    discardAll: () => all().forEach(discard),
  };
}
