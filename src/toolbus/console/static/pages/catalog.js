// Finding a tool, prompt or resource; and for one of them its schemas, its changes and a form to try it.

import { follow, newTrace, operate } from "../api.js";
import { fill, h } from "../parts/dom.js";
import { count, duration, when } from "../parts/format.js";
import { pretty } from "../parts/json.js";
import { result } from "../parts/result.js";
import { argumentsFor } from "../parts/schema.js";
import { address, badge, button, card, empty, folded, form, heading, json, link, mono, notice, padded, select, submit, tag } from "../parts/ui.js";

const PAGE = 50;
const KINDS = [["tools", "Tools"], ["prompts", "Prompts"], ["resources", "Resources"]];

/** The schema of what it needs, the operation that uses it, and that operation's arguments. */
function usage(kind, entry) {
  const withId = (given) => ({ id: entry.id, arguments: given });
  if (kind === "tools") return { schema: entry.inputSchema, verb: "Call", operation: "call", wrap: withId };
  if (kind === "resources") {
    const schema = { properties: { uri: { type: "string", default: entry.uri ?? entry.uriTemplate } } };
    return { schema, verb: "Read", operation: "read", wrap: (given) => ({ uri: given.uri ?? entry.uri ?? entry.uriTemplate }) };
  }
  const asked = entry.arguments ?? [];
  const properties = Object.fromEntries(asked.map(({ name, description }) => [name, { type: "string", description }]));
  const required = asked.filter((each) => each.required).map((each) => each.name);
  return { schema: { properties, required }, verb: "Get", operation: "prompt", wrap: withId };
}

/** Put a server's question to the person, inside `place`. An address in it is shown, and never followed. */
function answerTo({ message, url, requestedSchema }, place) {
  return new Promise((resolve) => {
    const given = requestedSchema && argumentsFor(requestedSchema);
    const accept = () => resolve({ action: "accept", content: given?.read() });
    const others = [button("Decline", () => resolve({ action: "decline" })), button("Dismiss", () => resolve({ action: "cancel" }))];
    const asked = [h("div.row", badge("waiting"), "The server asks:"), h("p.words", message), url && h("p", mono(url))];
    fill(place, form("form.stack", accept, asked, given?.element, h("div.row", submit(given ? "Answer" : "Accept"), others)));
    place.querySelector("input, select, textarea, button").focus();
  });
}

function trying({ schema, verb, operation, wrap }) {
  const [given, outcome] = [argumentsFor(schema), h("div.stack.outcome", { "aria-live": "polite" })];
  const send = async () => {
    const [values, trace, began, stop] = [wrap(given.read()), newTrace(), performance.now(), new AbortController()];
    const progress = h("span.quiet");
    const onProgress = ({ message, data, progress: done, total }) => fill(progress, message ?? data ?? `${done} of ${total ?? "?"}`);
    const ended = (word) => h("div.row", badge(word), h("span.quiet", duration(performance.now() - began)), link("Open the trace", "trace", { id: trace }));
    const round = (more) => {
      fill(outcome, h("div.row", badge("running"), button("Cancel", () => stop.abort(), "small"), progress));
      return follow("asking", { params: { name: operation, arguments: values, ...more } }, { trace, onProgress, signal: stop.signal });
    };
    try {
      let answer = await round();
      while (answer.resultType === "input_required") {
        const responses = [];
        for (const [key, question] of Object.entries(answer.inputRequests)) responses.push([key, await answerTo(question.params ?? {}, outcome)]);
        answer = await round({ requestState: answer.requestState, inputResponses: Object.fromEntries(responses) });
      }
      fill(outcome, ended(answer.isError ? "error" : "ok"), result(answer));
    } catch (error) {
      fill(outcome, stop.signal.aborted ? ended("cancelled") : [ended("failed"), notice(error.message)]);
    }
  };
  return padded(form("form.stack", send, given.element, h("div.row", submit(verb), given.toggle)), outcome);
}

/** Two definitions side by side. A line is marked if the other has none like it. */
function difference(before, after) {
  const [old, now] = [before, after].map((each) => (each ? pretty(each).split("\n") : []));
  const side = (lines, others, tone) => {
    const known = new Set(others.map((line) => line.replace(/,$/, "")));
    return h("pre", { tabindex: 0 }, lines.map((line) => h(known.has(line.replace(/,$/, "")) ? "span" : `mark.${tone}`, `${line}\n`)));
  };
  return h("div.pair", side(old, now, "bad"), side(now, old, "good"));
}

function change({ grade, at, differences, before, after }) {
  return h(
    "div.stack.change",
    h("div.row", badge(grade), h("span.quiet", when(at))),
    h("ul", differences.map((each) => h("li", each.what))),
    folded("Before and after", difference(before, after)),
  );
}

async function detail(page, kind, id, redraw) {
  const [entry, versions] = await Promise.all([page.load("describe", { id, kind }), kind === "tools" && page.load("versions", { tool: id, n: 20 }).catch(() => null)]);
  const accept = async () => (await operate("accept_versions", { tool: id }), redraw());
  const waiting = versions?.waiting?.map(({ grade, locked }) =>
    h("div.row.apart", notice([`A ${grade} change waits to be accepted`, locked && [" with ", mono("toolbus lock")], "."], "warn"), page.may("owner") && !locked && button("Accept", accept)),
  );
  const labels = [kind === "tools" && (entry.read_only ? badge("read-only", "plain") : badge("writes", "warn")), entry.tags.map(tag)];
  const schemas = [["Input schema", entry.inputSchema], ["Output schema", entry.outputSchema], ["Annotations", entry.annotations]].filter(([, each]) => each);
  return [
    card(mono(entry.id), padded(entry.title && h("strong", entry.title), h("p.words", entry.description || "It has no description."), schemas.length > 0 && h("div", schemas.map(([name, each]) => folded(name, json(each))))), labels, link("Calls", "calls", { tool: id })),
    card("Try it", trying(usage(kind, entry))),
    versions && card("Versions", padded(waiting, versions.history.length ? versions.history.map(change) : h("p.quiet", "It has not changed since it was first seen."))),
  ];
}

export default async function (page) {
  const { params } = page;
  const [list, total, chosen] = [h("div.list"), h("span"), h("div.stack.detail", { tabindex: -1 })];
  const query = h("input.grow", { type: "search", value: params.get("query"), placeholder: "Search by name, or by what you want done", "aria-label": "Search" });
  const kind = select({ "aria-label": "Kind", onchange: () => (open(null), find()) }, KINDS, params.get("kind"));
  const servers = h("span");
  let [searches, openings, typing] = [0, 0, null];

  async function open(id) {
    const turn = ++openings;
    page.remember({ id });
    for (const item of list.querySelectorAll("a")) item.ariaCurrent = item.dataset.key === id ? "true" : null;
    const nothing = h("div.card", empty("Choose one to see it here", "You get its schemas, its changes, and a form to try it."));
    const shown = id ? await detail(page, kind.value, id, () => open(id)).catch((error) => notice(error.message)) : nothing;
    if (turn === openings) fill(chosen, shown);
  }

  function item({ id, description }) {
    const onclick = async (event) => {
      if (event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      await open(id);
      chosen.focus({ preventScroll: chosen.offsetLeft > list.offsetLeft + 100 });
    };
    const attributes = { href: address("catalog", { kind: kind.value, id }), onclick, "data-key": id, "aria-current": id === params.get("id") && "true" };
    return h("a", attributes, mono(id), h("small", description));
  }

  async function find(earlier = []) {
    const [turn, server] = [++searches, params.get("server")];
    page.remember({ query: query.value, kind: kind.value === "tools" ? null : kind.value });
    const found = await page.load("browse", { kind: kind.value, query: query.value, server, offset: earlier.length, limit: PAGE });
    if (turn !== searches) return;
    const entries = [...earlier, ...found.entries];
    const options = Object.entries({ ...(server && { [server]: 0 }), ...found.servers }).map(([name, number]) => [name, `${name} (${count(number)})`]);
    const onchange = (event) => (page.remember({ server: event.target.value }), find());
    const next = query.value || server ? "Try other words, or another server." : "Add a server with `toolbus add`, or ask for a role that allows more.";
    fill(servers, select({ "aria-label": "Server", "data-key": "server", onchange }, [["", "All servers"], ...options], server));
    fill(total, `${count(found.total)} ${found.total === 1 ? kind.value.slice(0, -1) : kind.value}`);
    fill(list, entries.length ? entries.map(item) : empty(`No ${kind.value} found`, next), entries.length < found.total && h("footer", button("Show more", () => find(entries), "small", "more")));
  }

  query.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => page.signal.aborted || find().catch((error) => fill(list, notice(error.message))), 120);
  });
  fill(page.root, heading("Catalog", total), h("div.row.filters", query, kind, servers), h("div.split", h("div.card", list), chosen));
  await Promise.all([find(), open(params.get("id"))]);
}
