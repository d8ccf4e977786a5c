// What the open workflow would send as a node's inputs, and whether a prompt that ran had the same.
// The editor's own graphToPrompt cannot be asked: it lets widgets draw random numbers and upload files.

import { app } from "../../scripts/app.js";

const [MUTED, BYPASSED] = [2, 4];
const MAX_HOPS = 1000; // a workflow that is being edited may hold a loop

export const rootGraph = () => app.rootGraph ?? app.graph;

/** Each node as a place: the node, the subgraph nodes that hold it, and its id in a prompt. */
export function* places(graph = rootGraph(), parents = []) {
  for (const node of graph.nodes) {
    yield { node, parents, id: [...parents, node].map((each) => each.id).join(":") };
    if (node.subgraph) yield* places(node.subgraph, [...parents, node]);
  }
}

export const isActive = ({ node, parents }) =>
  [node, ...parents].every(({ mode }) => ![MUTED, BYPASSED].includes(mode));

const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);

/** `{ place, output }` of the node that feeds an input, `{ widget }` for one on a subgraph, or nothing. */
function follow(node, parents, slot, hops = 0) {
  const input = node.inputs?.[slot];
  const link = input?.link != null && node.graph?.getLink(input.link);
  return link && hops < MAX_HOPS ? followLink(link, node.graph, parents, hops + 1) : undefined;
}

function followLink(link, graph, parents, hops) {
  const slot = link.origin_slot;
  if (link.originIsIoNode) {
    const holder = parents.at(-1);
    const input = holder?.inputs[slot];
    if (input?.link != null) return follow(holder, parents.slice(0, -1), slot, hops);
    const widget = input && holder.getWidgetFromSlot(input);
    return widget && { widget };
  }
  const node = graph.getNodeById(link.origin_id);
  if (!node || node.mode === MUTED || hops >= MAX_HOPS) return undefined;
  if (node.mode === BYPASSED) {
    const fits = (input) => input && LiteGraph.isValidConnection(input.type, node.outputs[slot].type);
    return follow(node, parents, fits(node.inputs[slot]) ? slot : node.inputs.findIndex(fits), hops);
  }
  if (node.subgraph) {
    const inner = node.subgraph.outputNode.slots[slot]?.getLinks()[0];
    return inner && followLink(inner, node.subgraph, [...parents, node], hops + 1);
  }
  if (!node.isVirtualNode) return { place: { node, parents }, output: slot };
  if (node.type === "PrimitiveNode") return { widget: node.widgets?.[0] };
  const onward = node.getInputLink(slot);
  return onward && followLink(onward, graph, parents, hops + 1);
}

function source({ node, parents }, name) {
  return follow(node, parents, node.findInputSlot(name)) ?? { widget: widgetOf(node, name) };
}

/** An input's value, also through a subgraph or from a primitive. What a node computes is not known before a run. */
export function inputValue(place, name) {
  const { place: from, widget } = source(place, name);
  return from ? (from.node.type.startsWith("Primitive") ? inputValue(from, "value") : undefined) : widget?.value;
}

export const hasSource = (place, name) => Boolean(source(place, name).place);

function holdsValue(widget, sent) {
  // Such a widget sends something else than it shows: one of {a|b}, text without its comments, an upload's name.
  const isRewritten = widget.serializeValue && (typeof widget.value !== "string" || /\{|\/[/*]|%/.test(widget.value));
  return isRewritten || JSON.stringify(widget.value ?? null) === JSON.stringify(sent?.__value__ ?? sent);
}

/** If the node at `place` has the inputs that `id` had in `prompt`, all the way up: the node for each id. */
export function sameInputs(prompt, id, place, found = new Map()) {
  if (found.has(id)) return found;
  const { node } = place;
  if (prompt[id]?.class_type !== node.comfyClass) return null;
  found.set(id, node);
  const sent = prompt[id].inputs ?? {};
  const names = new Set([...Object.keys(sent), ...(node.inputs ?? []).map((input) => input.name)]);
  const isSame = (name) => {
    const [then, now] = [sent[name], source(place, name)];
    if (Array.isArray(then)) return now.output === then[1] && sameInputs(prompt, then[0], now.place, found);
    if (now.place) return false;
    if (!now.widget) return true;
    return name in sent ? holdsValue(now.widget, then) : isDefault(node, name, now.widget);
  };
  return [...names].every(isSame) ? found : null;
}

/** A script may leave out an optional input. */
function isDefault(node, name, widget) {
  const options = node.constructor.nodeData?.input?.optional?.[name]?.[1];
  return options?.default === undefined || options.default === widget.value;
}
