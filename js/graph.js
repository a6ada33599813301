// The pack's nodes as they will run. A subgraph may be used twice, so an instance is a node with its hosts.
import { app } from "../../scripts/app.js";
import { isOurs } from "./hooks.js";

const ACTIVE = 0; // a node's mode, when neither muted nor bypassed

/** Every instance of our nodes: `{node, hosts}`, with the subgraph nodes around it from the outermost in. */
export function* instances(graph = app.rootGraph, hosts = []) {
  for (const node of graph.nodes) {
    if (node.isSubgraphNode()) yield* instances(node.subgraph, [...hosts, node]);
    else if (isOurs(node)) yield { node, hosts };
  }
}

/** Its id in a prompt and in the server's messages. */
export const idOf = ({ node, hosts }) => [...hosts, node].map(({ id }) => id).join(":");

export const isActive = ({ node, hosts }) => [...hosts, node].every(({ mode }) => mode === ACTIVE);

/**
 * Follows an input out through each subgraph that promotes it.
 * Gives a `{node, hosts, input, widget, link}` for each step. The last one decides the value.
 */
export function promotions({ node, hosts }, input) {
  const link = input.link == null ? undefined : node.graph.getLink(input.link);
  const step = { node, hosts, input, link, widget: node.getWidgetFromSlot(input) };
  if (!link?.originIsIoNode) return [step];
  const host = { node: hosts.at(-1), hosts: hosts.slice(0, -1) };
  return [step, ...promotions(host, host.node.inputs[link.origin_slot])];
}

/** The value of the input of this name, or undefined if there is none or another node gives it. */
export function valueOf(instance, name) {
  const input = instance.node.inputs.find((slot) => slot.name === name);
  const step = input && promotions(instance, input).at(-1);
  return step?.link ? undefined : step?.widget?.value;
}

/** The instance that a link comes from, with its output's slot, looking into subgraphs. */
function origin(link, graph, hosts) {
  const node = graph.getNodeById(link.origin_id);
  const inner = node?.isSubgraphNode() && node.resolveSubgraphOutputLink(link.origin_slot);
  if (inner?.outputNode) return origin(inner.link, node.subgraph, [...hosts, node]);
  return node && { node, hosts, slot: link.origin_slot };
}

/**
 * Text that changes whenever a value, a wire or a bypass does, on this instance or upstream of it.
 * The frontend's own prompt would tell too, but building that makes some nodes upload files.
 */
export function signature(instance) {
  const upstream = new Map([[idOf(instance), instance]]);
  const parts = [];
  for (const [id, at] of upstream) {
    const wires = at.node.inputs.map((input) => {
      const { node, hosts, link, widget } = promotions(at, input).at(-1);
      const source = link && origin(link, node.graph, hosts);
      if (source) upstream.set(idOf(source), source);
      return source ? [idOf(source), source.slot] : widget && isSent(widget) && widget.value;
    });
    const socketless = (at.node.widgets ?? []).filter((widget) => isSent(widget) && !at.node.getSlotFromWidget(widget));
    parts.push([id, at.node.type, isActive(at), wires, socketless.map(({ value }) => value)]);
  }
  return JSON.stringify(parts);
}

/** Unlike a player, a preview or our own notes. */
const isSent = (widget) => widget.serialize !== false && widget.options?.serialize !== false;
