// One trace as a waterfall. It opens on the deepest thing that went wrong.

import { fill, h } from "../parts/dom.js";
import { count, counted, duration, when } from "../parts/format.js";
import { badge, block, card, empty, facts, heading, json, link, mono, notice, padded, toneOf } from "../parts/ui.js";

const MISHAPS = ["invalid", "not_found", "limited", "unknown"]; // Amber, but each fails its step.

/** Each span, followed by what happened inside it. */
function inOrder(spans) {
  const children = Map.groupBy(spans, (span) => span.parent);
  const under = (parent, depth) => (children.get(parent) ?? []).flatMap((span) => [{ ...span, depth }, ...under(span.id, depth + 1)]);
  return under(null, 0);
}

function detail(span, began) {
  const { call = {}, tokens = [0, 0] } = span;
  const known = facts({
    Outcome: badge(span.outcome),
    Began: `+${duration((span.start - began) * 1000)}`,
    Took: duration(span.ms),
    Caller: call.caller && [call.caller, ...call.via].join(" → "),
    Tool: (span.tool ?? (call.method === "tools/call" && call.tool)) && link(mono(span.tool ?? call.tool), "catalog", { id: span.tool ?? call.tool }),
    "Answered by": call.answered_by,
    "Approved by": call.approved_by,
    Tokens: tokens.some(Boolean) && `${count(tokens[0])} in, ${count(tokens[1])} out`,
    Run: span.run && link(mono(span.run), "run", { id: span.run }),
  });
  const given = Object.keys(call.arguments ?? {}).length > 0 && [h("h3", "Arguments, as the audit keeps them"), json(call.arguments)];
  return card([h("span.kind", span.kind), span.name], padded(known, span.summary && block(span.summary), given));
}

export default async function (page) {
  const [id, about, rows, chosen] = [page.params.get("id"), h("span"), h("div.card.waterfall"), h("div")];
  fill(page.root, heading(["Trace ", mono(id)], about, link("Its calls", "calls", { trace: id })), rows, chosen);

  function draw(trace) {
    if (!trace.spans.length) return fill(rows, empty("Nothing in this trace", "Its calls have not ended yet, are someone else's, or are older than the audit keeps."));
    const [spans, began] = [inOrder(trace.spans), trace.spans[0].start];
    const whole = spans.reduce((most, span) => Math.max(most, (span.start - began) * 1000 + span.ms), 0.001);
    const failed = spans.filter((span) => toneOf(span.outcome) === "bad" || MISHAPS.includes(span.outcome));
    const culprit = failed.findLast((span) => span.summary) ?? failed[0];
    const current = spans.find((span) => span.id === page.params.get("span")) ?? culprit ?? spans[0];
    const row = (span) => {
      const bar = { left: `${(1e5 * (span.start - began)) / whole}%`, width: `${(100 * span.ms) / whole}%` };
      const tone = toneOf(span.outcome);
      return h(
        "button.span",
        { type: "button", "data-key": span.id, "aria-current": span === current && "true", onclick: () => (page.remember({ span: span.id }), draw(trace)) },
        h("span.name", { style: { paddingLeft: `${span.depth * 14}px` } }, h("span.kind", span.kind), mono(span.name), tone !== "good" && badge(span.outcome)),
        h("span.track", h(`span.bar.${tone === "good" ? span.kind : tone}`, { style: bar })),
        h("span.number", duration(span.ms)),
      );
    };
    const scale = h("div.span.scale", h("span"), h("span.row.apart", [0, 0.5, 1].map((share) => h("span", share ? duration(whole * share) : "0"))), h("span"));
    fill(about, `${when(began)} · ${duration(whole)} · ${counted(spans.length, "span")}${failed.length ? ` · ${failed.length} failed` : ""}`);
    fill(rows, trace.cut && notice("This trace is too long to show whole. These are its latest calls.", "warn"), scale, spans.map(row));
    fill(chosen, detail(current, began));
  }

  await page.watch(3000, () => page.load("trace", { id }), draw);
}
