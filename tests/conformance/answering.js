// Answers server-everything's questions, through the gateway at CALLGATE_URL, with each official TypeScript client.
import * as second from "@modelcontextprotocol/client";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import * as types from "@modelcontextprotocol/sdk/types.js";

const { CALLGATE_URL, CALLGATE_KEY, CALLS } = process.env;
const capabilities = { elicitation: { form: {}, url: {} }, sampling: {}, roots: { listChanged: true } };
const schemas = {
  "elicitation/create": types.ElicitRequestSchema,
  "sampling/createMessage": types.CreateMessageRequestSchema,
  "roots/list": types.ListRootsRequestSchema,
};
const clients = {
  first: [Client, StreamableHTTPClientTransport, {}, (method) => schemas[method]],
  second: [second.Client, second.StreamableHTTPClientTransport, { versionNegotiation: { mode: "auto" } }, String],
};

const seen = {};
for (const [name, [Kind, Transport, options, handlerFor]] of Object.entries(clients)) {
  const headers = { Authorization: `Bearer ${CALLGATE_KEY}`, "X-Run-Id": name };
  const client = new Kind({ name, version: "1" }, { ...options, capabilities });
  const answers = {
    "elicitation/create": { action: "accept", content: { name: `User of ${name}` } },
    "sampling/createMessage": { role: "assistant", model: "none", content: { type: "text", text: `Model of ${name}` } },
    "roots/list": { roots: [{ uri: `file:///folder-of-${name}` }] },
  };
  for (const [method, answer] of Object.entries(answers)) client.setRequestHandler(handlerFor(method), () => answer);
  await client.connect(new Transport(new URL("/mcp", CALLGATE_URL), { requestInit: { headers } }));
  seen[name] = [];
  for (const [tool, args] of JSON.parse(CALLS)) seen[name].push(await client.callTool({ name: tool, arguments: args }));
  await client.close();
}
console.log(JSON.stringify(seen));
