// One trace as a waterfall. It opens on the deepest thing that went wrong.

import { h } from "../parts/dom.js";
import { count, counted, duration, when } from "../parts/format.js";
import { live } from "../parts/live.js";
import { badge, block, card, empty, facts, heading, json, link, loaded, mono, notice, padded, toneOf } from "../parts/ui.js";

const MISHAPS = ["invalid", "not_found", "limited", "unknown"]; // Amber, but each fails its step.
const NOTHING = empty("Nothing in this trace", "Its calls have not ended yet, are someone else's, or are older than the audit keeps.");
const NO_CAUSE = "Its cause is not known. Only the causes of each caller's latest 100 failures are kept.";

const hasFailed = (span) => toneOf(span.outcome) === "bad" || MISHAPS.includes(span.outcome);

/** Each span, followed by what happened inside it. `offset` is in milliseconds from the start of the trace. */
function inOrder(spans) {
  const children = Map.groupBy(spans, (span) => span.parent);
  function under(parent, depth) {
    return (children.get(parent) ?? []).flatMap((span) => {
      const offset = (span.start - spans[0].start) * 1000;
      return [{ ...span, depth, offset }, ...under(span.id, depth + 1)];
    });
  }
  return under(null, 0);
}

function causeOf(span) {
  if (span.kind !== "call") return span.summary && block(span.summary);
  if (span.cause) return [h("h3", "Cause"), block(span.cause)];
  return hasFailed(span) && h("p.quiet", NO_CAUSE);
}

function detail(span) {
  const { call = {}, tokens = [0, 0] } = span;
  const tool = span.tool ?? (call.method === "tools/call" && call.tool);
  const known = facts({
    Outcome: badge(span.outcome),
    Began: `+${duration(span.offset)}`,
    Took: duration(span.ms),
    Caller: call.caller && [call.caller, ...call.via].join(" → "),
    Tool: tool && link(mono(tool), "catalog", { id: tool }),
    "Answered by": call.answered_by,
    "Approved by": call.approved_by,
    Tokens: tokens.some(Boolean) && `${count(tokens[0])} in, ${count(tokens[1])} out`,
    Run: span.run && link(mono(span.run), "run", { id: span.run }),
  });
  const hasArguments = Object.keys(call.arguments ?? {}).length > 0;
  const given = hasArguments && [h("h3", "Arguments, as the audit keeps them"), json(call.arguments)];
  return card([h("span.kind", span.kind), span.name], padded(known, causeOf(span), given));
}

const lengthOf = (spans) => spans.reduce((most, span) => Math.max(most, span.offset + span.ms), 0.001);

function summary(trace) {
  const spans = inOrder(trace.spans);
  const failures = spans.filter(hasFailed).length;
  const parts = [when(trace.spans[0].start), duration(lengthOf(spans)), counted(spans.length, "span"), failures && `${failures} failed`];
  return parts.filter(Boolean).join(" · ");
}

function waterfall(page, trace) {
  if (!trace.spans.length) return h("div.card", NOTHING);
  const spans = inOrder(trace.spans);
  const length = lengthOf(spans);
  const failed = spans.filter(hasFailed);
  const culprit = failed.findLast((span) => span.summary) ?? failed[0];
  const current = spans.find((span) => span.id === page.param("span")) ?? culprit ?? spans[0];

  function row(span) {
    const tone = toneOf(span.outcome);
    const indent = { paddingLeft: `${span.depth * 14}px` };
    const bar = { left: `${(100 * span.offset) / length}%`, width: `${(100 * span.ms) / length}%` };
    return h(
      "button.span",
      { type: "button", key: span.id, "aria-current": span === current && "true", onclick: () => page.remember({ span: span.id }) },
      h("span.name", { style: indent }, h("span.kind", span.kind), mono(span.name), tone !== "good" && badge(span.outcome)),
      h("span.track", h(`span.bar.${tone === "good" ? span.kind : tone}`, { style: bar })),
      h("span.number", duration(span.ms)),
    );
  }

  const marks = ["0", duration(length / 2), duration(length)].map((mark) => h("span", mark));
  const scale = h("div.span.scale", h("span"), h("span.row.apart", marks), h("span"));
  const cut = trace.cut && notice("This trace is too long to show whole. These are its latest calls.", "warn");
  return [h("div.card.waterfall", cut, scale, spans.map(row)), detail(current)];
}

export default function (page) {
  const id = page.param("id");
  return () => {
    const trace = live("trace", { id }, 3000);
    const about = trace.data?.spans.length > 0 && summary(trace.data);
    return [heading(["Trace ", mono(id)], about, link("Its calls", "calls", { trace: id })), loaded(trace, (data) => waterfall(page, data))];
  };
}
