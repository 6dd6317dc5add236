// The pieces that every page is made of.

import { fill, h } from "./dom.js";
import { pretty, revealed } from "./json.js";

const TONES = {
  good: "ok done approved used compatible new active",
  busy: "running starting ready",
  warn: "waiting pending limited unknown stopped interrupted reworded half-open ejected invalid not_found deprecated",
  bad: "error failed denied unavailable rejected breaking open",
};
export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(word)) ?? "plain";
export const badge = (word, tone = toneOf(word)) => h(`span.badge.${tone}`, word.replace("_", " "));
/** For a server, running is the good state, and not a passing one. */
export const health = (state) => badge(state, state === "running" ? "good" : undefined);
export const tag = (text) => h("span.tag", text);
export const mono = (text) => h("code", typeof text === "string" ? revealed(text) : text);

export function address(page, params = {}) {
  const given = Object.entries(params).filter(([, value]) => value);
  return `#/${page}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}
export const link = (text, page, params) => h("a", { href: address(page, params) }, text);
export const traceLink = (id) => link(mono(id.slice(-8)), "trace", { id });

/** Words of ours, in which `this` is a command or a key. Not for an error's message, which may quote a server. */
export const prose = (text) => text.split("`").map((piece, index) => (index % 2 ? mono(piece) : piece));
export const notice = (text, tone = "bad") => h(`p.notice.${tone}`, { role: tone === "bad" ? "alert" : "status" }, text);
export const empty = (title, next) => h("div.empty", h("strong", title), h("p", next instanceof Node ? next : prose(next)));
export const heading = (title, about, ...actions) =>
  h("div.heading", h("div", h("h1", title), h("p.quiet", about)), h("div.row", actions));
export const card = (title, body, ...actions) => h("section.card", h("header", h("h2", title), h("div.row", actions)), body);
export const padded = (...children) => h("div.padded", children);
export const block = (text) => h("pre", { tabindex: 0 }, text);
export const json = (value) => block(pretty(value));
/** What someone is asked to approve. */
export const whole = (value) => h("pre.whole", pretty(value));
export const folded = (title, ...body) => h("details", h("summary", title), body);

export function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value);
  return h("dl.facts", given.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

/** `columns` gives each head its cell. A head may end in classes: `.number`, or `.extra` to hide it on a phone. */
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return whenEmpty;
  const all = Object.entries(columns).map(([key, cell]) => [...key.match(/^([^.]*)(.*)$/).slice(1), cell]);
  const head = h("tr", all.map(([title, classes]) => h(`th${classes}`, { scope: "col" }, title)));
  const body = rows.map((row) => h("tr", all.map(([, classes, cell]) => h(`td${classes}`, [cell(row)]))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

/** A handler that runs once at a time, and whose failure is shown and not lost. */
function guarded(work, report) {
  return async (event) => {
    event.preventDefault();
    const element = event.currentTarget;
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    try {
      await work(element);
    } catch (error) {
      if (error.name !== "AbortError") report(error.message);
    }
    element.ariaBusy = null;
  };
}

export function button(text, work, style = "", key = null) {
  const onclick = guarded(work, (problem) => dialog("That did not work", notice(problem)));
  return h(`button.${style}`, { type: "button", onclick, "data-key": key }, text);
}

/** `work` is given the values of the named fields. */
export function form(selector, work, ...children) {
  const problem = h("div.problem");
  const send = (element) => (fill(problem), work(Object.fromEntries(new FormData(element))));
  return h(selector, { onsubmit: guarded(send, (text) => fill(problem, notice(text))) }, children, problem);
}
export const submit = (text, style = "primary") => h(`button.${style}`, { type: "submit" }, text);
export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

/** Each option is a value, or `[value, text]`. */
export function select(attributes, options, chosen) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h("select", attributes, pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text)));
}

export function dialog(title, ...body) {
  const close = h("button.small", { type: "button", onclick: () => element.close() }, "Close");
  const element = h("dialog.card", { "aria-label": title, onclose: () => element.remove() }, h("header", h("h2", title), close), padded(body));
  document.body.append(element);
  element.showModal();
  addEventListener("hashchange", () => element.close(), { once: true });
  return element;
}

/** Say what an action would do, and do it on a yes. */
export function confirm(title, consequence, verb, work) {
  const act = async () => (await work(), element.close());
  const element = dialog(title, form("form.stack", act, h("p", consequence), h("div.row", submit(verb, "danger"))));
}
