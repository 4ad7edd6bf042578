// Lists the gateway's tools through each official TypeScript client, and calls those that CALLS names.
// With BRIDGE, a command, the clients launch that and do not use HTTP.
import * as second from "@modelcontextprotocol/client";
import * as secondStdio from "@modelcontextprotocol/client/stdio";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const { CALLGATE_URL, CALLGATE_KEY, CALLS = "[]", BRIDGE } = process.env;
const modern = { versionNegotiation: { mode: "auto" } };
const clients = {
  first: [Client, StreamableHTTPClientTransport, StdioClientTransport, {}],
  second: [second.Client, second.StreamableHTTPClientTransport, secondStdio.StdioClientTransport, modern],
};

const seen = {};
for (const [name, [Kind, Http, Stdio, options]] of Object.entries(clients)) {
  const headers = { Authorization: `Bearer ${CALLGATE_KEY}`, "X-Run-Id": name };
  const client = new Kind({ name, version: "1" }, options);
  await client.connect(
    BRIDGE
      ? new Stdio({ command: BRIDGE, args: ["stdio"], env: { CALLGATE_URL, CALLGATE_KEY }, stderr: "ignore" })
      : new Http(new URL("/mcp", CALLGATE_URL), { requestInit: { headers } }),
  );
  const { tools, results } = (seen[name] = { tools: [], results: {} });
  let cursor;
  do {
    const page = await client.listTools(cursor && { cursor });
    tools.push(...page.tools.map((tool) => tool.name));
    cursor = page.nextCursor;
  } while (cursor);
  for (const [tool, args] of JSON.parse(CALLS)) {
    results[tool] = (await client.callTool({ name: tool, arguments: args })).structuredContent;
  }
  await client.close();
}
console.log(JSON.stringify(seen));
