// Calls solve through the official Tasks client, and prints the result with the methods that it took.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { createTaskSessionFromClient, resultFromTaskOutcome } from "@modelcontextprotocol/ext-tasks/client";

const url = new URL(process.argv[2]);
const protocolVersion = "2026-07-28";
const clientInfo = { name: "tasks-host", version: "1" };
const clientCapabilities = { extensions: { "io.modelcontextprotocol/tasks": {} } };
const methods = [];

// The package leaves the sending of 2026 requests to its host.
async function rawDispatch(request) {
  const headers = {
    "content-type": "application/json",
    accept: "application/json, text/event-stream",
    "mcp-protocol-version": protocolVersion,
    "mcp-method": request.method,
    "mcp-name": request.params.taskId ?? request.params.name,
  };
  const body = JSON.stringify({ jsonrpc: "2.0", id: methods.push(request.method), ...request });
  const text = await (await fetch(url, { method: "POST", headers, body })).text();
  const { result, error } = JSON.parse(text.match(/^(?:data: )?(\{.*)$/m)[1]);
  return error ? { kind: "error", error } : { kind: "result", result };
}

const client = new Client(clientInfo, { capabilities: clientCapabilities, versionNegotiation: { mode: "auto" } });
await client.connect(new StreamableHTTPClientTransport(url));
const v2RequestFraming = { protocolVersion, clientInfo, clientCapabilities };
const session = createTaskSessionFromClient(client, { endpointId: "roma", rawDispatch, v2RequestFraming });
const execution = await session.callTool("solve", { goal: "job", wait_seconds: 0 });
const result = resultFromTaskOutcome((await execution.settle()).outcome);
console.log(JSON.stringify({ methods, result }));
await session.close();
await client.close();
