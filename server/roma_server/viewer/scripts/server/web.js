// The server, reached over REST from a browser.
import { h, sleep, whenVisible } from "../common/dom.js";
import { isFinal, parseJson } from "../common/format.js";
import { askForToken, authorized } from "./session.js";

const RUNS = "api/v1/runs";
const UPLOADS = "api/v1/uploads";
const RETRY_MILLISECONDS = 2000;

async function fetched(path, options) {
  let response;
  while ((response = await authorized(path, options)).status === 401) await askForToken();
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `The server answered ${response.status}.`), { status: response.status });
}

const fetchedJson = async (path, options) => parseJson(await (await fetched(path, options)).text());
const runPath = (runId) => `${RUNS}/${encodeURIComponent(runId)}`;

function saveBlob(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name.split("/").pop() }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** Server-sent events by fetch, since EventSource cannot send a header. */
async function* serverEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", chunk; !(chunk = await reader.read()).done;) {
    const events = (buffer + chunk.value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      const [, name, data] = event.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
      if (name) yield [name, JSON.parse(data)];
    }
  }
}

export const web = {
  view: (name, query) => fetchedJson(`viewer/${name}?${new URLSearchParams(query)}`),

  runs(parameters) {
    const given = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
    return fetchedJson(given.size ? `${RUNS}?${given}` : RUNS);
  },

  /** Delete a run, and return the server's warnings. */
  async remove(runId) {
    try {
      return (await fetchedJson(runPath(runId), { method: "DELETE" })).warnings;
    } catch (error) {
      if (error.status === 404) return []; // The reply to an earlier try was lost.
      throw error;
    }
  },

  act(verb, given) {
    const path = verb === "solve" ? RUNS : `${runPath(given.run_id)}/${verb}`;
    return fetchedJson(path, { method: "POST", body: JSON.stringify(given) });
  },

  async follow(runId, { onNodes, onChange, onTrouble }, signal) {
    while (!signal.aborted) {
      await whenVisible();
      // A browser allows a server six connections, so a tab that nobody looks at gives up its own.
      const hidden = new AbortController();
      document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
      try {
        const response = await fetched(`${runPath(runId)}/events`, {
          signal: AbortSignal.any([signal, hidden.signal]),
        });
        for await (const [name, data] of serverEvents(response)) {
          if (name === "error") throw new Error(data.error);
          if (name === "nodes") onNodes(data.nodes);
          onChange();
          if (name === "state" && isFinal(data.status)) return;
        }
      } catch (error) {
        if (signal.aborted || hidden.signal.aborted) continue;
        onTrouble(error instanceof TypeError ? new Error("The connection was lost. Trying again.") : error);
        if (error.status === 404) return;
      } finally {
        hidden.abort();
      }
      await sleep(RETRY_MILLISECONDS);
    }
  },

  canDownload: () => true,
  async download(runId, { name }) {
    const response = await fetched(`${runPath(runId)}/artifacts/${encodeURIComponent(name)}`);
    saveBlob(await response.blob(), name);
  },
  save({ name, base64 }) {
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    saveBlob(new Blob([bytes], { type: "application/octet-stream" }), name);
  },

  upload: (id, path, body, signal) =>
    fetchedJson(`${UPLOADS}/${id}/${encodeURIComponent(path)}`, { method: "PUT", body, signal }),
  deleteUpload: (id) => fetched(`${UPLOADS}/${id}`, { method: "DELETE" }),
};
