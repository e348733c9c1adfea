// The server, reached through an MCP host: JSON-RPC by postMessage, as the MCP Apps extension defines it.
import { sleep, whenVisible } from "../common/dom.js";
import { isFinal, parseJson } from "../common/format.js";

const INLINE_HEIGHT = 560;
const CALL_MILLISECONDS = 660000; // The host may ask the person to confirm an approval, for up to ten minutes.
const QUICKEST_POLL = 700;
const SLOWEST_POLL = 5000;
const awaitedReplies = new Map();
const hostState = { capabilities: {}, context: {}, lastId: 0, result: null, closed: false };

const tellHost = (message) => parent.postMessage({ jsonrpc: "2.0", ...message }, "*");

function askHost(method, params) {
  const id = ++hostState.lastId;
  return new Promise((resolve, reject) => {
    const timer = setTimeout(settle, CALL_MILLISECONDS, { error: { message: "The host did not answer." } });
    function settle({ result, error }) {
      clearTimeout(timer);
      awaitedReplies.delete(id);
      error ? reject(new Error(error.message)) : resolve(result);
    }
    awaitedReplies.set(id, settle);
    tellHost({ id, method, params });
  });
}

function contentOf({ isError, content, structuredContent }) {
  if (isError) throw new Error(content[0].text);
  return content?.length ? parseJson(content[0].text) : structuredContent;
}

const callTool = async (name, given) => contentOf(await askHost("tools/call", { name, arguments: given }));

function adoptContext(changes) {
  const { theme, displayMode, containerDimensions: room } = Object.assign(hostState.context, changes);
  if (theme) document.documentElement.dataset.theme = theme;
  if (displayMode === "fullscreen" || room?.height) return;
  const height = Math.min(INLINE_HEIGHT, room?.maxHeight ?? Infinity);
  tellHost({ method: "ui/notifications/size-changed", params: { height } });
}

/** A call's result may be most of a minute away, and until then only its goal says which run it started. */
async function findRun({ goal, run_id }, showRun) {
  if (run_id && hostState.context.toolInfo?.tool.name !== "rerun") return showRun(run_id);
  for (let tries = 0; goal && tries < 20 && !hostState.result && !hostState.closed; tries++) {
    const { runs } = await callTool("get_trace", {});
    const run = runs.find((run) => run.status === "running" && goal.startsWith(run.goal.replace(/…$/, "")));
    if (run && !hostState.result) return showRun(run.run_id);
    await sleep(QUICKEST_POLL);
  }
}

async function rootResult(run_id) {
  let text = "";
  let cursor = "0:0";
  while (cursor?.startsWith("0:")) {
    const page = await callTool("get_trace", { run_id, node_id: "0", cursor });
    text = text + (page.result ?? "");
    cursor = page.next_cursor;
  }
  return text;
}

/** For a host that relays tools but not resources: the last result, and the tree as get_trace pages it. */
async function viewByTools(name, { run_id }) {
  if (name !== "run" && name !== "tree") throw new Error("This host cannot show details. See them with roma-mcp ui.");
  const pages = [await callTool("get_trace", { run_id })];
  const { status, progress, usage, nodes } = pages[0];
  if (name === "run") {
    const last = hostState.result?.run_id === run_id ? hostState.result : {};
    const lists = { approvals: [], requests: [], gaps: [], sources: [], artifacts: [], warnings: [] };
    const times = { started: Date.parse(nodes[0].started_at) / 1000, now: Date.now() / 1000, pauses: [] };
    const ending = isFinal(status) && {
      approvals: [],
      requests: [],
      answer: last.answer ?? (await rootResult(run_id)),
    };
    return { ...lists, ...last, ...ending, ...times, run_id, status, progress, usage, goal: nodes[0].goal };
  }
  for (let cursor; (cursor = pages.at(-1).next_cursor);) pages.push(await callTool("get_trace", { run_id, cursor }));
  return {
    version: JSON.stringify([status, usage]),
    nodes: pages.flatMap((page) => page.nodes),
    final: isFinal(status),
  };
}

/** Wait between polls, but not for long once the person has acted. */
async function rest(milliseconds) {
  const before = hostState.result;
  const until = performance.now() + milliseconds;
  do await sleep(QUICKEST_POLL);
  while (hostState.result === before && performance.now() < until);
}

export const host = {
  async connect(showRun, showMessage) {
    const handlers = {
      ping() {},
      "ui/resource-teardown": () => (hostState.closed = true),
      "ui/notifications/host-context-changed": adoptContext,
      "ui/notifications/tool-input": (params) => findRun(params.arguments ?? {}, showRun).catch(() => {}),
      "ui/notifications/tool-cancelled": () => showMessage("The call was cancelled. A run that it started goes on."),
      "ui/notifications/tool-result"(params) {
        hostState.result = params.isError ? {} : contentOf(params);
        params.isError ? showMessage(params.content[0].text) : showRun(hostState.result.run_id);
      },
    };
    addEventListener("message", ({ source, data }) => {
      if (source !== parent || data?.jsonrpc !== "2.0") return;
      if (!data.method) return awaitedReplies.get(data.id)?.(data);
      const known = Object.hasOwn(handlers, data.method);
      if (known) handlers[data.method](data.params);
      const outcome = known ? { result: {} } : { error: { code: -32601, message: "Method not found" } };
      if ("id" in data) tellHost({ id: data.id, ...outcome });
    });
    addEventListener("click", (event) => {
      const link = event.target.closest("a[href]");
      if (!link || event.defaultPrevented) return;
      event.preventDefault();
      if (hostState.capabilities.openLinks) askHost("ui/open-link", { url: link.href });
    });
    const { hostCapabilities, hostContext } = await askHost("ui/initialize", {
      protocolVersion: "2026-01-26",
      appInfo: { name: "roma-mcp", version: "1" },
      appCapabilities: { availableDisplayModes: ["inline", "fullscreen"] },
    });
    hostState.capabilities = hostCapabilities;
    tellHost({ method: "ui/notifications/initialized", params: {} });
    adoptContext(hostContext);
  },

  async view(name, query) {
    if (!hostState.capabilities.serverResources) return viewByTools(name, query);
    // A read that a host has cached would show a run that stands still.
    const uri = `ui://roma/views/${name}?${new URLSearchParams({ ...query, fresh: Date.now() })}`;
    return parseJson((await askHost("resources/read", { uri })).contents[0].text);
  },

  async act(verb, given) {
    const result = (hostState.result = await callTool(verb, given));
    if (hostState.capabilities.updateModelContext) {
      const text = `The user used ${verb} in the roma-mcp viewer. Run ${result.run_id} is ${result.status}. ${result.next}`;
      askHost("ui/update-model-context", { content: [{ type: "text", text }] }).catch(() => {});
    }
    return result;
  },

  async follow(runId, { onNodes, onChange, onTrouble }, signal) {
    for (let since = "", pause = QUICKEST_POLL; !signal.aborted && !hostState.closed; await rest(pause)) {
      await whenVisible();
      const started = performance.now();
      pause = Math.min(pause * 1.3, SLOWEST_POLL);
      try {
        const { version, nodes, final } = await host.view("tree", { run_id: runId, since });
        if (version === since) continue;
        since = version;
        pause = Math.max(QUICKEST_POLL, 4 * (performance.now() - started));
        onNodes(nodes);
        onChange();
        if (final) return;
      } catch (error) {
        since = "";
        onTrouble(error);
      }
    }
  },

  canDownload: () => Boolean(hostState.capabilities.downloadFile),
  download: (runId, { name, uri, mime_type }) =>
    askHost("ui/download-file", { contents: [{ type: "resource_link", name, uri, mimeType: mime_type }] }),
  save({ name, mime_type, base64 }) {
    const resource = { uri: `file:///${encodeURIComponent(name)}`, mimeType: mime_type, blob: base64 };
    return askHost("ui/download-file", { contents: [{ type: "resource", resource }] });
  },

  canExpand: () => hostState.context.availableDisplayModes?.includes("fullscreen"),
  async expand() {
    const wanted = hostState.context.displayMode === "fullscreen" ? "inline" : "fullscreen";
    adoptContext({ displayMode: (await askHost("ui/request-display-mode", { mode: wanted })).mode });
  },
};
