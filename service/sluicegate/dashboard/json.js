// JSON whose numbers keep their digits: JavaScript would read 9007199254740993 as ...992.

const LONGEST_INDENTED = 100_000;

/** Parses for `display`: each number stays as it was written. */
export function parseExactly(text) {
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" ? JSON.rawJSON(source) : value,
  );
}

export function display(value) {
  const compact = JSON.stringify(value);
  return compact.length > LONGEST_INDENTED ? compact : JSON.stringify(value, null, 2);
}

/** `fields` as JSON, with `input` exactly as it was typed. Throws if that is not one JSON value. */
export function withInput(fields, input) {
  JSON.parse(input);
  return `{"input":${input},${JSON.stringify(fields).slice(1)}`;
}
