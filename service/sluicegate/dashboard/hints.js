// What a kind's input looks like, read from openapi.json.

import * as api from "./api.js";

const DEEPEST = 3; // also ends a recursive type

let described = null;

/** A hint is only a help: without the document, the form works all the same. */
export async function inputHint(kind) {
  described ??= await api.openapi().catch(() => null);
  const schemas = described?.components.schemas ?? {};
  const request = Object.values(schemas).find(
    ({ title, properties }) => title === kind && properties?.kind?.const === kind,
  );
  if (!request) return { purpose: "", shape: "", isText: false };
  const { input } = request.properties;
  return {
    purpose: request.description.split("\n\n")[0],
    shape:
      input.type === "null" ? "Takes no input" : `Expected: ${sketch(input, schemas, DEEPEST)}`,
    isText: input.type === "string",
  };
}

/** Such as `{"item": string, "amount"?: integer}`. */
function sketch(schema, schemas, depth) {
  const inner = (part) => (depth ? sketch(part, schemas, depth - 1) : "…");
  const { $ref, anyOf, items, properties, required = [], type } = schema;
  if ($ref) return sketch(schemas[$ref.split("/").at(-1)] ?? {}, schemas, depth);
  if (anyOf) return anyOf.map(inner).join(" | ");
  if (schema.enum?.every((each) => typeof each === "string")) {
    return schema.enum.map((each) => JSON.stringify(each)).join(" | ");
  }
  if (items) return `[${inner(items)}]`;
  if (!properties) return type ?? "any JSON";
  const fields = Object.entries(properties).map(
    ([name, part]) => `"${name}"${required.includes(name) ? "" : "?"}: ${inner(part)}`,
  );
  return `{${fields.join(", ")}}`;
}
