// An MCP result: pictures as pictures, sound as sound, and all else as text. No link of a server's is followed.

import { h } from "./dom.js";
import { count } from "./format.js";
import { block, folded, json, mono } from "./ui.js";

const LONGEST = 200_000;

function text(whole) {
  if (whole.length <= LONGEST) return block(whole);
  return [block(whole.slice(0, LONGEST)), h("p.quiet", `The first ${count(LONGEST)} of ${count(whole.length)} characters.`)];
}

function content(item) {
  const { text: words, data, blob, mimeType, uri } = item?.resource ?? item ?? {};
  const [, medium] = /^(image|audio)\/[\w.+-]+$/.exec(mimeType) ?? [];
  const source = uri && h("p", mono(uri));
  if (typeof words === "string") return [source, text(words)];
  if (!medium || typeof (data ?? blob) !== "string") return json(blob ? { uri, mimeType, blob: `${blob.length} characters of base64` } : item);
  const src = `data:${mimeType};base64,${data ?? blob}`;
  return [source, medium === "image" ? h("img.picture", { src, alt: "The image in the result" }) : h("audio", { src, controls: true })];
}

export function result({ content: items, contents, messages, structuredContent }) {
  const shown = [
    [items ?? contents ?? []].flat().map(content),
    [messages ?? []].flat().map((message) => [h("h3", message?.role), content(message?.content)]),
    structuredContent === undefined ? [] : folded("Structured content", json(structuredContent)),
  ].flat();
  return h("div.stack.result", shown.length ? shown : h("p.quiet", "The result is empty."));
}
