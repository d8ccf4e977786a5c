// Which results each node shows. The server keeps them with the inputs that made them, and nothing of them reaches
// the saved workflow. Node ids decide nothing: they repeat between workflows, and change in a subgraph.

import { api } from "../../scripts/api.js";
import { html } from "./dom.js";
import { isActive, places, rootGraph, sameInputs } from "./graph_inputs.js";

const MAX_RESULTS = 200;
const EDITING_PAUSE_MS = 60;
const EARLIER = "From an earlier run: the seed or another input has changed";
let results = []; // oldest first
let fetching = Promise.resolve();
let timer;
const viewers = new WeakMap();

/** Calls `show(results, isEarlier)` when either changes. `isEarlier`: the workflow is no longer what made them. */
export function watchResults(node, show) {
  viewers.set(node, { show, results: [], isEarlier: false });
}

export const ageMark = () => html("p", { class: "ab-age" }, EARLIER);

/** `livePrompt` is the one that is running, if any. One request at a time, so that each asks only for what is new. */
export function fetchResults(livePrompt) {
  fetching = fetching.then(async () => {
    const response = await api.fetchApi(`/attention_backends/results?after=${results.at(-1)?.number ?? 0}`);
    const fresh = await response.json();
    const isReplaced = ({ kind, prompt, node }) =>
      kind === "benchmark" && fresh.some((each) => each.prompt === prompt && each.node === node);
    results = [...results.filter((result) => !isReplaced(result)), ...fresh].slice(-MAX_RESULTS);
    showResults(fresh.filter(({ prompt }) => prompt === livePrompt));
  });
  fetching = fetching.catch((error) => console.warn("Attention backends: no results from the server.", error));
}

export function showResultsSoon() {
  clearTimeout(timer);
  timer = setTimeout(showResults, EDITING_PAUSE_MS);
}

/** The ids of the nodes that show a result: the one that it is from, and that one's settings node. */
function shownBy({ kind, node, inputs }) {
  return kind === "report" ? [node, inputs[node]?.inputs?.settings?.[0]] : [node];
}

const numbersOf = (found) => found.map(({ number }) => number).join();
const add = (map, key, value) => map.set(key, [...(map.get(key) ?? []), value]);
const ofLatestPrompt = (found) => found.filter(({ prompt }) => prompt === found.at(-1).prompt);

/** The same inputs can be refused and later run, or the reverse, since the user may have installed something. */
function withoutOutdated(found) {
  const latest = found.at(-1);
  return latest?.kind === "refusal" ? [latest] : found.filter(({ kind }) => kind !== "refusal");
}

/** For each node, the results of samplers and benchmarks that have the same inputs now. */
function currentResults(all) {
  const current = new Map();
  for (const place of all.filter(isActive)) {
    const matches = results
      .map((result) => ({ result, prompt: result.prompt, nodes: sameInputs(result.inputs, result.maker, place) }))
      .filter(({ nodes }) => nodes);
    for (const { result, nodes } of ofLatestPrompt(matches)) {
      for (const id of shownBy(result)) add(current, nodes.get(id), result);
    }
  }
  return current;
}

/** For a node that is as it was, while something after it has changed, as a seed does after every run. */
function earlierResults(place, fresh) {
  const isItsOwn = (result) =>
    result.workflow === rootGraph().id &&
    shownBy(result).includes(place.id) &&
    result.inputs[place.id]?.class_type === place.node.comfyClass &&
    (fresh.includes(result) || sameInputs(result.inputs, place.id, place));
  return ofLatestPrompt(results.filter(isItsOwn));
}

/** `fresh` results have just arrived, and may be for inputs that the user has changed during the run. */
function showResults(fresh = []) {
  const all = results.length ? [...places()] : [];
  const current = currentResults(all);
  for (const place of all.filter(({ node }) => viewers.has(node))) {
    const viewer = viewers.get(place.node);
    const own = [...new Set(current.get(place.node))];
    // Of two samplers, one may be as it was while the other's seed has moved on.
    const earlier = earlierResults(place, fresh).filter(({ maker }) => !own.some((result) => result.maker === maker));
    const isNewer = earlier.at(-1)?.number >= (viewer.results.at(-1)?.number ?? 0);
    const found = withoutOutdated([...own, ...earlier].sort((a, b) => a.number - b.number));
    const shown = own.length || isNewer ? found : viewer.results;
    const isEarlier = shown.some((result) => !own.includes(result));
    if (isEarlier === viewer.isEarlier && numbersOf(shown) === numbersOf(viewer.results)) continue;
    Object.assign(viewer, { results: shown, isEarlier });
    viewer.show(shown, isEarlier);
  }
}
