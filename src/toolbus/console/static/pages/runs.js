// Starting an agent, and the runs so far.

import { follow, newTrace } from "../api.js";
import { fill, h } from "../parts/dom.js";
import { duration, when } from "../parts/format.js";
import { argumentsFor } from "../parts/schema.js";
import { address, badge, button, card, empty, field, form, heading, link, padded, select, submit, table, traceLink } from "../parts/ui.js";

const PAGE = 50;
const STATES = ["running", "waiting", "stopped", "failed", "cancelled", "done"];
const COLUMNS = {
  "Started.extra": (run) => h("span.quiet", when(run.started)),
  Agent: (run) => link(h("strong", run.agent), "run", { id: run.id }),
  "Request.wide.clip": (run) => run.request,
  "Caller.extra": (run) => run.caller,
  State: (run) => badge(run.state),
  "Took.number.extra": (run) => duration(run.ended && (run.ended - run.started) * 1000),
  "Trace.extra": (run) => traceLink(run.trace),
};

function starter(agents) {
  if (!agents.length) return empty("No agent to start", "List an agent's file under `agents:` in the configuration, or ask for a role that allows one.");
  const about = h("div.stack");
  const choice = select({ onchange: () => choose() }, agents.map((agent, index) => [index, agent.id.replace("agents:", "")]));
  let given;
  const choose = () => {
    given = argumentsFor(agents[choice.value].inputSchema);
    fill(about, h("p.quiet", agents[choice.value].description), given.element);
  };
  const start = async () => {
    const run = await follow("start", { agent: agents[choice.value].id, inputs: given.read() }, { trace: newTrace(), onProgress() {} });
    location.hash = address("run", { id: run.id });
  };
  choose();
  return padded(form("form.stack", start, field("Agent", choice), about, h("div.row", submit("Start"))));
}

export default async function (page) {
  const list = h("div");
  const onchange = () => (page.remember({ state: state.value }), (before = undefined), look());
  const state = select({ "aria-label": "State", onchange }, [["", "Any state"], ...STATES], page.params.get("state"));
  let before;
  const turnTo = (moment) => ((before = moment), look());
  const draw = (runs) =>
    fill(
      list,
      table(COLUMNS, runs, empty(state.value ? `No run is ${state.value}` : "No runs yet", "Start an agent here, or with `toolbus run` or `toolbus ask`.")),
      (before || runs.length === PAGE) &&
        h("footer", before && button("Newest", () => turnTo(), "small"), runs.length === PAGE && button("Older", () => turnTo(runs.at(-1).started), "small", "older")),
    );
  const load = () => page.load("runs", { limit: PAGE, before, state: state.value || undefined });
  const [agents, look] = await Promise.all([page.load("agents"), page.watch(2000, load, draw)]);
  fill(page.root, heading("Runs", "What agents did, and what they are doing"), h("div.split", card("Start an agent", starter(agents)), card("Runs", list, state)));
}
