// The calls that wait for a person, with their exact arguments.

import { operate } from "../api.js";
import { fill, h } from "../parts/dom.js";
import { counted, when } from "../parts/format.js";
import { badge, button, card, empty, facts, heading, mono, padded, table, traceLink, whole } from "../parts/ui.js";

const MOST = 50;
const PAST = {
  "Asked.extra": (each) => h("span.quiet", when(each.created)),
  Tool: (each) => mono(each.tool),
  Caller: (each) => each.caller,
  State: (each) => badge(each.state),
  "Decided by.extra": (each) => each.decided_by,
  "Reason.wide.words.extra": (each) => each.reason,
};

function request(page, asked, decided) {
  const reason = h("input.grow", { placeholder: "Reason for the caller (optional)", "aria-label": "Reason", maxlength: 2000 });
  const decide = (verdict) => async () => {
    await operate(verdict, { id: asked.id, reason: reason.value || null });
    fill(actions, badge(verdict === "approve" ? "approved" : "denied"));
    await decided();
  };
  const actions = h("div.row.verdict", reason, button("Deny", decide("deny"), "danger"), button("Approve", decide("approve"), "primary"));
  const about = facts({
    Caller: [asked.caller, ...asked.via].join(" → "),
    Asked: when(asked.created),
    Expires: when(asked.expires),
    Trace: page.may("owner") && asked.trace && traceLink(asked.trace),
  });
  const element = card(mono(asked.tool), padded(about, whole(asked.arguments), actions), h("span.quiet", mono(asked.id)));
  element.classList.add("approval");
  return { element, end: () => reason.isConnected && fill(actions, h("span.quiet", "This no longer waits.")) };
}

export default async function (page) {
  const [about, waiting, nothing, past] = [h("span"), h("div.stack"), h("div"), h("div")];
  // A card stays in its place until the page is left, so that no other call's button slides under a click.
  const cards = new Map();
  const decided = () => Promise.all([look(), page.recount.then((recount) => recount())]);
  const load = () => Promise.all([page.load("approvals", { limit: MOST }), page.load("approvals", { all: true, limit: MOST })]);
  const look = await page.watch(1500, load, ([pending, all]) => {
    for (const asked of pending.filter((each) => !cards.has(each.id))) {
      cards.set(asked.id, request(page, asked, decided));
      waiting.append(cards.get(asked.id).element);
    }
    for (const [id, { end }] of cards) if (!pending.some((each) => each.id === id)) end();
    fill(about, `${pending.length === MOST ? "At least " : ""}${counted(pending.length, "call")} waiting`);
    fill(nothing, !cards.size && h("div.card", empty("Nothing waits for you", "A call that matches `approve:` in the configuration appears here as it is made.")));
    fill(past, table(PAST, all.filter((each) => each.state !== "pending"), empty("None yet", "What was approved, denied or left to expire is listed here.")));
  });
  fill(page.root, heading("Approvals", about), waiting, nothing, card("Decided", past));
}
