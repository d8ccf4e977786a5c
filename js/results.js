// The latest result of each node. It is kept here, not on the node, because switching tabs and undoing both
// rebuild every node, and because nothing of it may reach the saved workflow.

import { app } from "../../scripts/app.js";

const MAX_RESULTS = 200;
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

const keyOf = (workflow, type, id) => `${workflow}/${type}/${id}`;

/** Calls `show(result)` whenever the node has a new result, and again after the node has been rebuilt. */
export function watchResults(node, show) {
  viewers.set(node, show);
}

/** A `workflow` of null is the open one. */
export function storeResult(workflow, type, id, result) {
  const key = keyOf(workflow ?? rootGraph().id, type, id);
  results.delete(key);
  results.set(key, result);
  if (results.size > MAX_RESULTS) results.delete(results.keys().next().value);
  showResults(key);
}

/** Adds `fields` to the result of every node of this type in the open workflow. */
export function amendResults(type, fields) {
  for (const [id] of walk(rootGraph())) {
    const result = results.get(keyOf(rootGraph().id, type, id));
    if (result) storeResult(null, type, id, { ...result, ...fields });
  }
}

/** Shows the open workflow's results: all of them, or the one stored under `only`. */
export function showResults(only) {
  for (const [id, node] of walk(rootGraph())) {
    const key = keyOf(rootGraph().id, node.comfyClass, id);
    if (results.has(key) && key === (only ?? key)) viewers.get(node)?.(results.get(key));
  }
}
