// Controls for a value whose type the service has described, and the JSON text that they make.
// A plain value, or an object of plain values, gets a control for each. Any other is typed as JSON.

import { refusal } from "./dialog.js";
import { h } from "./dom.js";
import { joined } from "./format.js";
import { checked, plain } from "./json.js";
import { field, input, select } from "./parts.js";

const NUMBERS = { integer: /^-?(0|[1-9]\d*)$/, number: /^-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?$/i };
const ADVICE = 'Write true, 42 or "text in double quotes".';

const typeOf = ({ type }) => type.replace(/^null or | or null$/, "");
const isPlain = (each) =>
  /^(boolean|choice|integer|number|string)$/.test(typeOf(each)) && !/[.[*]/.test(each.path);
const nameOf = ({ path }) => (path ? `value.${path}` : "value");

function plainFields(form) {
  const [whole, ...parts] = form?.fields ?? [];
  const fields = whole?.type === "object" ? parts : [whole];
  return whole && fields.length > 0 && fields.every(isPlain) ? fields : null;
}

export function editor(name, value = "", props) {
  const rows = Math.max(3, Math.min(12, value.split("\n").length + 1));
  return h("textarea", { name, value, rows, spellcheck: "false", autocapitalize: "off", ...props });
}

function factsOf(each, limits = each.limits) {
  const need =
    each.default === null ? (each.required ? "required" : "optional") : `default ${each.default}`;
  return joined(each.type, need, ...limits, each.description);
}

/** What each field takes, for a value that is typed as JSON. */
export function schemaList(fields, whole) {
  const item = (each) => h("li", h("code", each.path || whole), h("span", factsOf(each)));
  return h("ul.schema", fields.map(item));
}

/** Without a `form`, the value's type is unknown. */
export function valueControls(form) {
  const fields = plainFields(form);
  if (fields) return fields.map(control);
  const hint = !form && "A blank sends null. The handler sets aside a value of the wrong type.";
  return [
    field("Value, as JSON", editor("value", form?.example_text, { autofocus: true }), hint),
    form && schemaList(form.fields, "value"),
  ];
}

function control(each, index) {
  const [name, label, props] = [nameOf(each), each.path || "Value", { autofocus: index === 0 }];
  const choices =
    typeOf(each) === "boolean"
      ? [
          ["true", "Yes"],
          ["false", "No"],
        ]
      : each.choices.map((text) => [text, plain(text)]);
  if (!choices.length) return field(label, input(name, props), factsOf(each));
  // No answer is chosen in advance, so that none is sent by accident.
  return field(label, select(name, "", [["", "Choose…"], ...choices], props), factsOf(each, []));
}

export function valueText(values, form) {
  const fields = plainFields(form);
  if (!fields) return checked(values.value.trim() || "null", "value", ADVICE);
  if (!fields[0].path) return fieldText(values, fields[0]);
  const pairs = fields.map((each) => [JSON.stringify(each.path), fieldText(values, each)]);
  return `{${pairs.flatMap(([key, text]) => (text ? `${key}:${text}` : []))}}`;
}

/** Null leaves the field out. A number stays text, so that it keeps every digit. */
function fieldText(values, each) {
  const [name, type] = [nameOf(each), typeOf(each)];
  const typed = type === "string" ? values[name] : values[name].trim();
  if (!typed && !each.required) return null;
  if (!typed && type !== each.type) return "null";
  if (type === "string") return JSON.stringify(typed);
  if (!typed) throw refusal(name, "is needed");
  if (NUMBERS[type]?.test(typed) === false) {
    throw refusal(name, type === "integer" ? "must be a whole number" : "must be a number");
  }
  return typed;
}
