// Has each official TypeScript client make a task of a call to TOOL, through the gateway at CALLGATE_URL, and finish it.
import * as second from "@modelcontextprotocol/client";
import { TasksClientExtension } from "@modelcontextprotocol/client/ext/tasks";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const { CALLGATE_URL, CALLGATE_KEY, TOOL } = process.env;
const capabilities = { elicitation: { form: {} } };
const answer = { action: "accept", content: { interpretation: "snake" } };
const call = (topic) => ({ name: TOOL, arguments: { topic, ambiguous: true } });

function transport(Transport, run) {
  const headers = { Authorization: `Bearer ${CALLGATE_KEY}`, "X-Run-Id": run };
  return new Transport(new URL("/mcp", CALLGATE_URL), { requestInit: { headers } });
}

async function withFirst() {
  const client = new Client({ name: "first", version: "1" }, { capabilities });
  client.setRequestHandler(ElicitRequestSchema, () => answer);
  await client.connect(transport(StreamableHTTPClientTransport, "first"));
  await client.listTools(); // It asks for a task only if the tool's entry offers one.
  const seen = { states: [] };
  for await (const { task, result, error } of client.experimental.tasks.callToolStream(call("first python"))) {
    if (error) throw error;
    if (task) seen.states.push(task);
    seen.result = result;
  }
  seen.listed = (await client.experimental.tasks.listTasks()).tasks;
  await client.close();
  return seen;
}

async function withSecond() {
  const tasks = new TasksClientExtension();
  const options = { capabilities, extensions: [tasks], versionNegotiation: { mode: "auto" } };
  const client = new second.Client({ name: "second", version: "1" }, options);
  await client.connect(transport(second.StreamableHTTPClientTransport, "second"));
  const { task } = await tasks.callTool(call("second python"));
  const states = [task];
  const { result } = await tasks.waitFor(task.taskId, {
    async onUpdate(state) {
      states.push(state);
      for (const key of Object.keys(state.inputRequests ?? {})) await tasks.update(task.taskId, { [key]: answer });
    },
  });
  await client.close();
  return { states, result };
}

const [first, other] = await Promise.all([withFirst(), withSecond()]);
console.log(JSON.stringify({ first, second: other }));
