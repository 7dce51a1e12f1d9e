// Numbers and times for people. `now` is always the store's clock, never the browser's.

const UNITS = [
  ["d", 86_400],
  ["h", 3_600],
  ["min", 60],
  ["s", 1],
];

export const count = (number) => number.toLocaleString("en");

/** Rounded down, so that only the whole is 100%. The nudge is for the likes of 0.29 * 100. */
export const percent = (fraction) => `${Math.floor(fraction * 100 + 1e-9)}%`;

export const secondsBetween = (from, to) => (Date.parse(to) - Date.parse(from)) / 1000;

export function span(from, to) {
  const seconds = Math.max(0, secondsBetween(from, to));
  const [unit, size] = UNITS.find(([, size]) => seconds >= 2 * size) ?? UNITS.at(-1);
  return `${Math.round(seconds / size)} ${unit}`;
}

export function duration(from, to) {
  const seconds = secondsBetween(from, to);
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : span(from, to);
}

export function moment(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

export const joined = (...parts) => parts.filter(Boolean).join(" · ");
