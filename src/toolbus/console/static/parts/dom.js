// Building the page. A child is a node or is made text: nothing here, or anywhere, parses markup.

import { isForeign } from "./json.js";

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

// A server may put an object where text belongs. It must not be taken for attributes.
const isOurs = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype && !isForeign(value);
const asChild = (child) => (child instanceof Node || typeof child !== "object" ? child : JSON.stringify(child));

function build(namespace, selector, children) {
  const [tag, ...classes] = selector.split(".").filter(Boolean);
  const element = document.createElementNS(namespace, tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = isOurs(children[0]) ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of present(children)) element.append(asChild(child));
  return element;
}

/** `h("a.quiet", {href}, "text", child)`. */
export const h = (selector, ...children) => build("http://www.w3.org/1999/xhtml", selector, children);
export const svg = (selector, ...children) => build("http://www.w3.org/2000/svg", selector, children);

/** Replace what an element holds. The keyboard's place is kept, if its element has a `data-key` or an address. */
export function fill(element, ...children) {
  const keyOf = (each) => each.dataset.key ?? each.getAttribute("href");
  const key = element.contains(document.activeElement) && keyOf(document.activeElement);
  element.replaceChildren();
  for (const child of present(children)) element.append(asChild(child));
  if (key) [...element.querySelectorAll("[data-key], a")].find((each) => keyOf(each) === key)?.focus({ preventScroll: true });
  return element;
}
