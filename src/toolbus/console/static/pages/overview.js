// Live traffic, and each server's health.

import { operate } from "../api.js";
import { chart } from "../parts/chart.js";
import { fill, h } from "../parts/dom.js";
import { count, counted, duration, short } from "../parts/format.js";
import { badge, block, button, card, confirm, dialog, empty, heading, health, link, notice, select, table } from "../parts/ui.js";

const SPANS = [["60", "Last minute"], ["300", "Last 5 minutes"], ["900", "Last 15 minutes"], ["3600", "Last hour"]];
const [AT_FIRST, MOST_NOTES] = [25, 20];

function charts({ points, step, calls, errors, p50, p95 }) {
  const times = points.map((point) => point.at);
  const of = (key, by = 1) => points.map((point) => point[key] && point[key] / by);
  const rate = (value) => `${short(value)}/s`;
  return [
    { title: "Traffic", figure: count(calls), caption: "calls", format: rate, series: [{ name: "calls", values: of("calls", step), tone: "busy", area: true }] },
    {
      title: "Latency", figure: duration(p50), caption: `median · p95 ${duration(p95)}`, format: duration,
      series: [{ name: "p95", values: of("p95"), tone: "warn" }, { name: "median", values: of("p50"), tone: "busy" }],
    },
    {
      title: "Errors", figure: count(errors), caption: calls ? `${Number(((100 * errors) / calls).toPrecision(2))}% of calls` : "", format: rate,
      series: [{ name: "errors", values: of("errors", step), tone: "bad", area: true }],
    },
  ].map((each) => chart({ ...each, times }));
}

async function showStderr(server) {
  const lines = await operate("logs", { server, lines: 500 });
  const text = lines.length ? block(lines.join("\n")) : empty("Nothing yet", "This server has written nothing to stderr.");
  dialog(`stderr of ${server}`, text);
  text.scrollTop = text.scrollHeight;
}

function stateOf({ state, breaker, problem, replicas }) {
  const serving = replicas?.filter((each) => each.state === "running" && !each.ejected).length;
  return [
    h("span.row", health(state), breaker !== "closed" && badge(`breaker ${breaker}`, "bad"), replicas && h("span.quiet", `${serving} of ${replicas.length} replicas`)),
    problem && h("small.cause", problem),
  ];
}

export default async function (page) {
  const [about, notes, graphs, servers] = [h("span"), h("div.stack"), h("div.charts"), h("div")];
  const span = select({ "aria-label": "Period", onchange: () => (page.remember({ seconds: span.value }), look()) }, SPANS, page.params.get("seconds") ?? "300");
  let most = AT_FIRST, draw;

  const restart = ({ name, active }) => {
    const work = async () => (await operate("restart", { server: name }), look());
    return active ? confirm(`Restart ${name}?`, `This ends ${counted(active, "call")} in flight.`, "Restart", work) : work();
  };
  const columns = {
    Server: (server) => link(h("strong", server.name), "catalog", { server: server.name }),
    "State.wide": stateOf,
    "Transport.extra": (server) => h("span.quiet", [server.transport, server.protocol].filter(Boolean).join(" · ")),
    "Tools.number.extra": (server) => count(server.tools),
    "Calls.number.extra": (server) => link(count(server.calls ?? 0), "calls", { tool: `${server.name}:*` }),
    "Errors.number.extra": (server) => h(server.errors ? "span.bad" : "span.quiet", count(server.errors ?? 0)),
    "Median.number.extra": (server) => duration(server.p50),
    "In flight.number.extra": ({ active, queued }) => `${active}${queued ? ` + ${queued} queued` : ""}`,
    ".actions": (server) => [
      button("stderr", () => showStderr(server.name), "small", `stderr ${server.name}`),
      button("Restart", () => restart(server), "small", `restart ${server.name}`),
    ],
  };

  const load = () => Promise.all([page.load("status", { wait: false }), page.load("traffic", { seconds: Number(span.value) })]);
  const look = await page.watch(1000, load, (draw = ([status, traffic]) => {
    const rows = status.servers.map((server) => ({ ...server, ...traffic.servers[server.name] }));
    const isTroubled = (server) => Boolean(server.problem) || server.breaker !== "closed";
    rows.sort((one, other) => isTroubled(other) - isTroubled(one));
    const showAll = () => ((most = Infinity), draw([status, traffic]));
    const running = rows.filter((server) => server.state === "running").length;
    fill(about, `${running} of ${counted(rows.length, "server")} running · ${counted(rows.reduce((sum, each) => sum + each.tools, 0), "tool")} · version ${status.version}`);
    fill(notes, status.notes.slice(0, MOST_NOTES).map((note) => notice(note, "warn")));
    fill(graphs, charts(traffic));
    fill(
      servers,
      table(columns, rows.slice(0, most), empty("No servers yet", "Add one with `toolbus add`, or import a client's file with `toolbus init`.")),
      rows.length > most && h("footer", button(`Show all ${rows.length}`, showAll, "small", "all")),
    );
  }));
  fill(page.root, heading("Overview", about, span), notes, graphs, card("Servers", servers, h("span.quiet", "Counts since this node started")));
}
