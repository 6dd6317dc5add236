// One run as it goes: its plan, what it waits for, its steps and its decisions.

import { operate } from "../api.js";
import { button, confirm, dialog, plainButton } from "../parts/actions.js";
import { h } from "../parts/dom.js";
import { clock, count, took, when } from "../parts/format.js";
import { graph } from "../parts/graph.js";
import { act, live, query } from "../parts/live.js";
import { questions } from "../parts/questions.js";
import { result } from "../parts/result.js";
import { address, badge, block, card, empty, facts, heading, json, link, loaded, mono, notice, padded, quiet, table, tag } from "../parts/ui.js";

const MOST_SHOWN = 300;
const PAUSE = 500;

/** Only what has changed is fetched, until the run's state changes, which may change every step's. */
async function loadRun(id, earlier, signal) {
  const news = earlier && (await operate("run", { id, since: earlier.revision, peek: true }, signal));
  if (!news || news.state !== earlier.state) return operate("run", { id, peek: true }, signal);
  const steps = new Map([...earlier.steps, ...news.steps].map((step) => [step.id, step]));
  return { ...earlier, ...news, steps: [...steps.values()], decisions: [...earlier.decisions, ...news.decisions] };
}

const innerRunLink = (step) => step.inner_run && link(mono(step.inner_run), "run", { id: step.inner_run });

function stepDetails(step) {
  const outcome = step.result && (step.kind === "step" ? result(step.result) : json(step.result));
  return [
    facts({
      State: badge(step.state),
      Tool: step.tool && mono(step.tool),
      Started: step.started && when(step.started),
      Took: took(step),
      "Its run": innerRunLink(step),
    }),
    step.arguments != null && [h("h3", "Arguments"), json(step.arguments)],
    outcome ? [h("h3", "Result"), outcome] : step.summary && block(step.summary),
  ];
}

function showStep(run, step) {
  dialog(`${step.kind} ${step.id}`, () => loaded(live("run_step", { id: run.id, step: step.id }, 2 * PAUSE), stepDetails));
}

function actions({ id, state, trace, waiting }) {
  const consequence = "It cannot be resumed. A call in flight may still have its effect.";
  const askToCancel = () => confirm("Cancel this run?", consequence, "Cancel the run", () => act("cancel", { id }));
  const canResume = ["stopped", "failed"].includes(state) || (state === "waiting" && waiting.some((each) => each.inner_run));
  return [
    state === "running" && button("Pause", () => act("interrupt", { id })),
    canResume && button("Resume", () => act("resume", { id })),
    !["done", "cancelled"].includes(state) && plainButton("Cancel…", askToCancel),
    h("a.button", { href: address("trace", { id: trace }) }, "Open the trace"),
  ];
}

function summary(run) {
  const [tokensIn, tokensOut] = [0, 1].map((side) => run.steps.reduce((sum, step) => sum + step.tokens[side], 0));
  const parts = [
    `Run ${run.id} for ${run.caller}`,
    `started ${when(run.started)}`,
    run.ended && `took ${took(run)}`,
    tokensIn && `${count(tokensIn)} tokens in, ${count(tokensOut)} out`,
    run.cost && `$${Number(run.cost.toPrecision(3))}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function planCard(run) {
  const isLoopItem = (step) => /\[\d+\]/.test(step.id);
  const drawn = run.steps.filter((step) => step.tool && !isLoopItem(step)).slice(0, MOST_SHOWN);
  const plan = drawn.length ? graph(drawn, (step) => showStep(run, step)) : empty("No steps yet", "They appear here as the agent plans them.");
  return card("Plan", h("div.scroll.padded", plan));
}

function stepsCard(run) {
  const columns = {
    Step: (step) => plainButton(step.id, () => showStep(run, step), "link"),
    "Tool.extra": (step) => h("span.row", step.tool ? mono(step.tool) : tag(step.kind), innerRunLink(step)),
    State: (step) => badge(step.state, step.state === "pending" ? "plain" : undefined),
    "Summary.wide.clip.extra": (step) => quiet(step.summary),
    "Took.number": took,
  };
  const isCut = run.steps.length > MOST_SHOWN;
  const failedFirst = (one, other) => (other.state === "failed") - (one.state === "failed");
  const shown = isCut ? run.steps.toSorted(failedFirst).slice(0, MOST_SHOWN) : run.steps;
  const note = isCut && quiet(`${MOST_SHOWN} of ${count(run.steps.length)}, failures first`);
  return card("Steps", table(columns, shown, empty("None yet", "")), note);
}

const DECISIONS = {
  "Time.extra": (each) => quiet(clock(each.at)),
  Decision: (each) => tag(each.decision),
  Step: (each) => each.step,
  "Reason.wide.words": (each) => each.reason,
  "By.extra": (each) => each.by ?? "the agent",
};
const NO_DECISIONS = empty("None so far", "Choices, skips, fallbacks and people's verdicts appear here.");

function runView(page, run) {
  const hasInputs = Object.keys(run.inputs ?? {}).length > 0;
  return [
    heading([run.agent, badge(run.state)], summary(run), actions(run)),
    run.request && h("p.request.words", run.request),
    run.error && notice(run.error),
    questions(page, run),
    planCard(run),
    hasInputs && card("Inputs", padded(json(run.inputs))),
    run.output != null && card("Output", padded(typeof run.output === "string" ? block(run.output) : json(run.output))),
    stepsCard(run),
    card("Decisions", table(DECISIONS, run.decisions.slice(-MOST_SHOWN), NO_DECISIONS)),
  ];
}

export default function (page) {
  const id = page.param("id");
  return () => {
    const run = query(["whole run", id], (signal, { data }) => loadRun(id, data, signal), PAUSE);
    return loaded(run, (data) => runView(page, data));
  };
}
