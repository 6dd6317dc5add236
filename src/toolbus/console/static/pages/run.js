// One run as it goes: its plan, what it waits for, its steps and its decisions.

import { operate } from "../api.js";
import { fill, h } from "../parts/dom.js";
import { clock, count, duration, when } from "../parts/format.js";
import { graph } from "../parts/graph.js";
import { pretty } from "../parts/json.js";
import { result } from "../parts/result.js";
import { fromJson } from "../parts/schema.js";
import { address, badge, block, button, card, confirm, dialog, empty, facts, field, form, heading, json, link, mono, notice, padded, submit, table, tag, whole } from "../parts/ui.js";

const MOST_SHOWN = 300;
const VERDICTS = { approve: "Approve", edit: "Edit…", reject: "Reject", done: "It happened", retry: "Do it again" };
const took = ({ started, ended }) => duration(started && ended && (ended - started) * 1000);

async function showStep(run, { id }) {
  const step = await operate("run_step", { id: run, step: id });
  const outcome = step.result && (step.kind === "step" ? result(step.result) : json(step.result));
  dialog(
    `${step.kind} ${id}`,
    facts({ State: badge(step.state), Tool: step.tool && mono(step.tool), Took: took(step) }),
    step.arguments != null && [h("h3", "Arguments"), json(step.arguments)],
    outcome ? [h("h3", "Result"), outcome] : step.summary && block(step.summary),
  );
}

function question(page, asked, decide) {
  const reason = h("input.grow", { placeholder: "Reason (optional)", "aria-label": "Reason", maxlength: 2000 });
  const send = (verdict, value) => decide({ verdict, step: asked.step, reason: reason.value, value });
  const edit = () => {
    const save = async ({ value }) => (await send("edit", fromJson(value, "This")), editor.close());
    const text = h("textarea.code", { name: "value", rows: 10 }, pretty(asked.arguments));
    const editor = dialog(`Edit ${asked.step}`, form("form.stack", save, field("As JSON", text), h("div.row", submit("Go on with this"))));
  };
  const choices = asked.choices.map((verdict) => button(VERDICTS[verdict], verdict === "edit" ? edit : () => send(verdict), verdict === "approve" ? "primary" : ""));
  const elsewhere = asked.question === "approval" && page.may("approver") && link("Decide it in Approvals", "approvals");
  return card(["Waiting: ", mono(asked.tool ?? asked.step)], padded(h("p", asked.why), whole(asked.arguments), h("div.row", reason, choices, elsewhere)), badge("waiting"));
}

export default async function (page) {
  const id = page.params.get("id");
  const [head, questions, plan, rest] = [h("div.stack"), h("div.stack"), h("div.scroll.padded"), h("div.stack")];
  let known, asking;

  /** Only what has changed is fetched, until the run's state changes, which may change every step's. */
  async function load() {
    const earlier = known;
    const news = await page.load("run", { id, since: earlier?.revision ?? 0 });
    if (!earlier) return (known = news);
    if (news.state !== earlier.state) return (known = await page.load("run", { id }));
    const steps = [...new Map([...earlier.steps, ...news.steps].map((step) => [step.id, step])).values()];
    return (known = { ...news, steps, decisions: [...earlier.decisions, ...news.decisions] });
  }

  const act = async (name, given) => (await operate(name, { id, ...given }), look());
  const stepColumns = {
    Step: (step) => button(step.id, () => showStep(id, step), "link", `row ${step.id}`),
    "Tool.extra": (step) => (step.tool ? mono(step.tool) : tag(step.kind)),
    State: (step) => badge(step.state, step.state === "pending" ? "plain" : undefined),
    "Summary.wide.clip.extra": (step) => h("span.quiet", step.summary),
    "Took.number": took,
  };
  const decisionColumns = {
    "Time.extra": (each) => h("span.quiet", clock(each.at)),
    Decision: (each) => tag(each.decision),
    Step: (each) => each.step,
    "Reason.wide.words": (each) => each.reason,
    "By.extra": (each) => each.by ?? "the agent",
  };

  function draw(run) {
    const tokens = [0, 1].map((side) => run.steps.reduce((sum, step) => sum + step.tokens[side], 0));
    const cancel = () => confirm("Cancel this run?", "It cannot be resumed. A call in flight may still have its effect.", "Cancel the run", () => act("cancel"));
    const actions = [
      run.state === "running" && button("Pause", () => act("interrupt"), "", "pause"),
      ["stopped", "failed"].includes(run.state) && button("Resume", () => act("resume"), "", "resume"),
      !["done", "cancelled"].includes(run.state) && button("Cancel…", cancel, "", "cancel"),
      h("a.button", { href: address("trace", { id: run.trace }) }, "Open the trace"),
    ];
    const about = [`Run ${run.id} for ${run.caller}`, when(run.started), run.ended && took(run), tokens[0] && `${count(tokens[0])} tokens in, ${count(tokens[1])} out`];
    fill(head, heading([run.agent, badge(run.state)], about.filter(Boolean).join(" · "), actions), run.request && h("p.request.words", run.request), run.error && notice(run.error));
    if (asking !== (asking = pretty(run.waiting))) fill(questions, run.waiting.map((each) => question(page, each, (given) => act("decide", given))));
    const drawn = run.steps.filter((step) => step.tool && !/\[\d+\]/.test(step.id)).slice(0, MOST_SHOWN);
    fill(plan, drawn.length ? graph(drawn, (step) => showStep(id, step)) : empty("No steps yet", "They appear here as the agent plans them."));
    const failedFirst = run.steps.length > MOST_SHOWN ? run.steps.toSorted((one, other) => (other.state === "failed") - (one.state === "failed")) : run.steps;
    fill(
      rest,
      run.output != null && card("Output", padded(typeof run.output === "string" ? block(run.output) : json(run.output))),
      card("Steps", table(stepColumns, failedFirst.slice(0, MOST_SHOWN), empty("None yet", "")), run.steps.length > MOST_SHOWN && h("span.quiet", `${MOST_SHOWN} of ${count(run.steps.length)}, failures first`)),
      card("Decisions", table(decisionColumns, run.decisions.slice(-MOST_SHOWN), empty("None so far", "Choices, skips, fallbacks and people's verdicts appear here."))),
    );
  }

  const look = await page.watch(500, load, draw);
  fill(page.root, head, questions, card("Plan", plan), rest);
}
