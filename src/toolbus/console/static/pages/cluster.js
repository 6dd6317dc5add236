// Beyond this process: nodes and workers, peer buses, and the servers that registered themselves.

import { fill, h } from "../parts/dom.js";
import { count, duration, when } from "../parts/format.js";
import { card, empty, heading, health, link, mono, table, tag } from "../parts/ui.js";

const named = ({ name }) => link(h("strong", name), "catalog", { server: name });
const state = (each) => [health(each.state), each.problem && h("small.cause", each.problem)];
const NODES = {
  Id: (node) => h("span.row", mono(node.id), node.self && tag("this one")),
  Kind: (node) => node.kind,
  "Address.wide": (node) => node.url && mono(node.url),
  "Process.extra": (node) => `${node.pid} on ${node.host}`,
  "Version.extra": (node) => node.version,
  "Started.extra": (node) => h("span.quiet", when(node.started)),
};
const PEERS = {
  Peer: named,
  "State.wide": state,
  "Address.extra": (peer) => mono(peer.url),
  "Tools.number": (peer) => count(peer.tools),
  "Duplicates left out.number.extra": (peer) => count(peer.duplicates),
};
const REGISTERED = {
  Server: named,
  "State.wide": state,
  "Address.extra": (server) => mono(server.url),
  "Holder.extra": (server) => server.holder,
  "Lease.number.extra": (server) => duration(server.lease * 1000),
  "Tools.number": (server) => count(server.tools),
};

export default async function (page) {
  const body = h("div.stack");
  fill(page.root, heading("Cluster", "The nodes of this bus, and what they reach"), body);
  const load = () => Promise.all(["nodes", "peers", "registered"].map((name) => page.load(name)));
  await page.watch(2000, load, ([nodes, peers, registered]) =>
    fill(
      body,
      card("Nodes and workers", table(NODES, nodes, empty("None is listed", "Set `cluster:` in the configuration to let several nodes act as one."))),
      card("Peers", table(PEERS, peers, empty("No peers", "To use another bus's tools, add it as a server with `peer: true`."))),
      card("Registered servers", table(REGISTERED, registered, empty("None has registered", "A server written with toolbus joins by its `register=` option."))),
    ),
  );
}
