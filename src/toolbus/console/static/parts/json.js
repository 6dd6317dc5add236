// JSON, exactly: an approver must see the very number that will be sent, and the characters that do not show.

const foreign = new WeakSet();
export const isForeign = (value) => foreign.has(value);

export function parse(text) {
  return JSON.parse(text, (key, value, context) => {
    if (value !== null && typeof value === "object") foreign.add(value);
    const isRounded = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
    return isRounded && context?.source && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
  });
}

const UNSEEN = /[\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u007f-\u00a0]/gu;
const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

export function pretty(value) {
  return (JSON.stringify(value, null, 2) ?? "").replace(UNSEEN, (character) => character.split("").map(escaped).join(""));
}
