// The latest result of each node. It is kept here, not on the node, because switching tabs and undoing both
// rebuild every node, and because nothing of it may reach the saved workflow.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const MAX_RESULTS = 200;
// A report does not say which of the two kinds of node it is for.
const STORED_AS = { RaylightAttentionBackend: "AttentionBackendPatch" };
const results = new Map();
const viewers = new WeakMap();

const rootGraph = () => app.rootGraph ?? app.graph;

/** Every node with its id in a prompt, where a node inside subgraphs is "outer:inner". */
function* walk(graph, prefix = "") {
  for (const node of graph.nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* walk(node.subgraph, `${prefix}${node.id}:`);
  }
}

/** A `workflow` of null is the open one. */
const keyOf = (workflow, type, id) => `${workflow ?? rootGraph().id}/${type}/${id}`;

/** Calls `show(result)` whenever the node has a new result, and again after the node has been rebuilt. */
export function watchResults(node, show) {
  viewers.set(node, show);
}

export const storedResult = (workflow, type, id) => results.get(keyOf(workflow, type, id));

export function storeResult(workflow, type, id, result) {
  const key = keyOf(workflow, type, id);
  results.delete(key);
  results.set(key, result);
  if (results.size > MAX_RESULTS) results.delete(results.keys().next().value);
  showResults(key);
}

/** Marks the reports that the prompt's workflow has now, but none that arrives while the server is asked. */
export async function markReportsEarlier(prompt) {
  const type = "AttentionBackendPatch";
  const reports = [...results].filter(([key, report]) => key.includes(`/${type}/`) && !report.isEarlier);
  if (!reports.length) return;
  const prefix = keyOf(await workflowOf(prompt), type, "");
  for (const [key, report] of reports.filter(([key]) => key.startsWith(prefix))) {
    report.isEarlier = true;
    showResults(key);
  }
}

/** ComfyUI's own events name no workflow, and the user may have changed tabs. A job moves from queue to history. */
export async function workflowOf(prompt) {
  const get = async (path) => (await api.fetchApi(path)).json();
  const running = (await get("/queue")).queue_running.find((job) => job[1] === prompt);
  const job = running ?? (await get(`/history/${prompt}`))[prompt]?.prompt;
  return job?.[3].extra_pnginfo?.workflow?.id ?? null;
}

/** Shows the open workflow's results: all of them, or the one stored under `only`. */
export function showResults(only) {
  for (const [id, node] of walk(rootGraph())) {
    const key = keyOf(rootGraph().id, STORED_AS[node.comfyClass] ?? node.comfyClass, id);
    if (results.has(key) && key === (only ?? key)) viewers.get(node)?.(results.get(key));
  }
}
