// JSON as it was written. `JSON.parse` rounds 9007199254740993 and moves a key such as "2024" to
// the front, so users' values are cut from an answer's text and are never parsed whole.

import { Problem } from "./api.js";

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
const DEPTH = { "{": 1, "[": 1, "}": -1, "]": -1 };

/** The text of each value in a JSON object, by key, or in an array, by index. */
export function members(text) {
  const found = Object.create(null);
  let [depth, index, start, key, last] = [0, 0];
  for (const { 0: token, index: at } of text.matchAll(TOKEN)) {
    if (depth === 1 && token === ":") [key, start] = [JSON.parse(last), at + 1];
    else if (depth === 1 && ",]}".includes(token)) {
      if (start < at) found[key ?? index++] = text.slice(start, at).trim();
      start = at + 1;
    } else if (depth === 0) start = at + 1;
    depth += DEPTH[token] ?? 0;
    last = token;
  }
  return found;
}

/** Yields a role and a text for each piece of the indented form. Strings may lose their escapes. */
export function* pieces(text, keepsEscapes = false) {
  let [depth, last] = [0, ""];
  const margin = () => `\n${"  ".repeat(depth)}`;
  for (const { 0: token, index } of text.matchAll(TOKEN)) {
    const [closes, follows] = [DEPTH[token] < 0, DEPTH[last] > 0];
    if (closes) depth -= 1;
    if (last === "," || closes !== follows) yield ["", margin()];
    if (token[0] === '"' && !keepsEscapes) {
      const isKey = /^\s*:/.test(text.substr(index + token.length, 20));
      const words = JSON.parse(token).replace(/\r?\n/g, `${margin()}  `);
      yield [isKey ? "key" : "string", `"${words}"`];
    } else if (/^[-\w]/.test(token)) yield ["literal", token];
    else yield ["", token === ":" ? ": " : token];
    if (DEPTH[token] > 0) depth += 1;
    last = token;
  }
}

export const indented = (text) => Array.from(pieces(text, true), ([, piece]) => piece).join("");

/** A string as its own words, and any other value as JSON. */
export const plain = (text) => (text[0] === '"' ? JSON.parse(text) : text);

/** What was typed, if that is one JSON value. `advice` says what would be. */
export function checked(typed, field, advice) {
  const text = typed.trim();
  try {
    JSON.parse(text);
  } catch (error) {
    const cause = /[“”]/.test(text) ? "it has curly quotes" : error.message;
    throw new Problem(`The ${field} is not JSON: ${cause}. ${advice}`, "invalid-request", field);
  }
  return text;
}
