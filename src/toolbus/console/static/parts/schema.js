// A form from a JSON Schema. What has no fitting control is typed as JSON, and the server stays the judge.

import { fill, h } from "./dom.js";
import { pretty, typed } from "./json.js";
import { button, field, select } from "./ui.js";

const DEEPEST = 3;
const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** Less a local reference, and the choice of null. */
function plain(schema, root, hops = 0) {
  if (!isObject(schema) || hops > 8) return {};
  const { $ref, anyOf, oneOf, ...own } = schema;
  if (typeof $ref === "string" && $ref.startsWith("#/")) {
    return { ...plain($ref.slice(2).split("/").reduce((at, key) => at?.[key], root), root, hops + 1), ...own };
  }
  const choices = [anyOf ?? oneOf ?? []].flat().filter((each) => each?.type !== "null");
  const types = [own.type].flat().filter((type) => type && type !== "null");
  if (choices.length && choices.every((each) => each?.const !== undefined)) return { ...own, enum: choices.map((each) => each.const) };
  if (choices.length === 1) return { ...plain(choices[0], root, hops + 1), ...own };
  return { ...own, type: types.length === 1 ? types[0] : undefined };
}

export function fromJson(text, name) {
  try {
    return typed(text);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
}

function jsonOrText(text) {
  try {
    return typed(text);
  } catch {
    return text;
  }
}

/** A control, and a way to read its value: undefined if it was left empty. */
function control(name, schema, required) {
  const usual = schema.default == null ? null : typeof schema.default === "string" ? schema.default : JSON.stringify(schema.default);
  const choices = schema.type === "boolean" ? [true, false] : Array.isArray(schema.enum) && schema.enum;
  if (choices) {
    const options = choices.map((each, index) => [index, typeof each === "string" ? each : JSON.stringify(each)]);
    const element = select({ required }, [["", usual ? `${usual} (default)` : ""], ...options]);
    return [element, () => choices[element.value]];
  }
  if (schema.type === "string" || !schema.type) {
    const element = h("textarea", { rows: 1, placeholder: usual, spellcheck: "false" });
    const read = () => (schema.type ? element.value : jsonOrText(element.value));
    return [element, () => (element.value || required ? read() : undefined)];
  }
  const shape = schema.type === "array" ? JSON.stringify(plain(schema.items, {}).enum) ?? "[ … ]" : "JSON";
  const element = ["integer", "number"].includes(schema.type)
    ? h("input", { required, placeholder: usual, inputmode: "decimal" })
    : h("textarea.code", { required, rows: 2, placeholder: usual ?? shape, spellcheck: "false" });
  return [element, () => (element.value.trim() ? fromJson(element.value, name) : undefined)];
}

function fields(schema, root, depth, isNeeded) {
  const properties = Object.entries(isObject(schema.properties) ? schema.properties : {}).map(([name, written]) => {
    const its = plain(written, root);
    const required = Array.isArray(schema.required) && schema.required.includes(name);
    const label = [h("code", name), h("span.quiet", [its.type ?? "text or JSON", required && "required"].filter(Boolean).join(", "))];
    if (isObject(its.properties) && depth < DEEPEST) {
      const inner = fields(its, root, depth + 1, required && isNeeded);
      return [name, h("fieldset.stack", h("legend", label), inner.elements), inner.read];
    }
    const [element, read] = control(name, its, required && isNeeded);
    return [name, field(label, element, its.description), read];
  });
  const read = () => {
    const given = properties.map(([name, , read]) => [name, read()]).filter(([, value]) => value !== undefined);
    return given.length || isNeeded ? Object.fromEntries(given) : undefined;
  };
  return { elements: properties.map(([, element]) => element), read };
}

/** `element` holds the fields, `read()` gives the arguments, and `toggle` is a button to type them all as JSON. */
export function argumentsFor(schema) {
  const built = fields(plain(schema, schema), schema, 1, true);
  const usual = built.elements.length ? built.elements : h("p.quiet", "It takes no arguments.");
  const text = h("textarea.code", { rows: 6, spellcheck: "false" });
  const element = h("div.stack", usual);
  const toggle = button("Edit as JSON", () => {
    const toJson = !text.isConnected;
    if (toJson) text.value = pretty(built.read());
    fill(element, toJson ? field("Arguments", text) : usual);
    fill(toggle, toJson ? "Use the form" : "Edit as JSON");
  });
  return { element, toggle, read: () => (text.isConnected ? fromJson(text.value, "This") : built.read()) };
}
