// Numbers and times, as people read them.

export const count = (number) => number.toLocaleString("en-US");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const short = (number) => number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });

export function duration(ms) {
  if (ms == null) return "–";
  const [size, unit] = ms < 1000 ? [1, "ms"] : ms < 120e3 ? [1e3, "s"] : ms < 72e5 ? [6e4, "min"] : [36e5, "h"];
  return `${Number((ms / size).toPrecision(ms < 1 ? 2 : 3))} ${unit}`;
}

const dateOf = (moment) => new Date(typeof moment === "number" ? moment * 1000 : moment);
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

/** From seconds since 1970, or ISO 8601. */
export const clock = (moment) => CLOCK.format(dateOf(moment));

export function when(moment) {
  if (moment == null) return "–";
  const day = DAY.format(dateOf(moment));
  return day === DAY.format(new Date()) ? clock(moment) : `${day}, ${clock(moment)}`;
}
