// Uses the gateway at CALLGATE_URL through each official TypeScript client, and prints what each one saw.
import * as second from "@modelcontextprotocol/client";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const { CALLGATE_URL, CALLGATE_KEY, FOLDER } = process.env;
const clients = {
  first: [Client, StreamableHTTPClientTransport, {}],
  second: [second.Client, second.StreamableHTTPClientTransport, { versionNegotiation: { mode: "auto" } }],
};

const seen = {};
for (const [name, [Kind, Transport, options]] of Object.entries(clients)) {
  const headers = { Authorization: `Bearer ${CALLGATE_KEY}`, "X-Run-Id": name };
  const transport = new Transport(new URL("/mcp", CALLGATE_URL), { requestInit: { headers } });
  const client = new Kind({ name, version: "1" }, options);
  await client.connect(transport);
  const call = (tool, args) => client.callTool({ name: tool, arguments: args });
  const path = `${FOLDER}/${name}.txt`;
  seen[name] = {
    revision: transport.protocolVersion,
    // Listing first makes the client check each result against the tool's output schema.
    tools: (await client.listTools()).tools.map((tool) => tool.name),
    written: await call("fs_write_file", { path, content: `From the ${name} client` }),
    read: await call("fs_read_text_file", { path }),
    invalid: await call("fs_read_text_file", {}),
    missing: await call("fs_read_text_file", { path: `${FOLDER}/missing.txt` }),
    denied: await call("fs_move_file", { source: path, destination: `${path}.moved` }),
  };
  await client.close();
}
console.log(JSON.stringify(seen));
