// The controls for the list's filters. Each has the API's name for it in the address.

import { link } from "./address.js";
import { h } from "./dom.js";
import { capitalised, moment } from "./format.js";
import { button, field, icon, input, kindSelect, named, select } from "./parts.js";
import { change, refine } from "./state.js";
import { WAITING_FOR } from "./wording.js";

const TIMES = ["since", "until"];
const ALWAYS_SHOWN = ["state", "kind", "id_prefix", "children", "cursors"];

let forms = 0;

const localTime = (time) => (Date.parse(time) ? moment(time) : time);

/** The same list with other filters, from its first page. */
export const refined = (query, changes) => link("tasks", { ...query, cursors: null, ...changes });

/** What a control shows while its filter is the address's. */
function applied(query, name) {
  const value = query[name] ?? "";
  return TIMES.includes(name) ? localTime(value).replace(" ", "T") : value;
}

/**
 * The visit's `unapplied` says that the form shows something which the list does not obey yet. It
 * has a `problem` if that cannot be obeyed, as with a date that lacks its time.
 */
function unappliedIn(form, query) {
  const controls = [...form.elements];
  const unreadable = controls.find(({ validity }) => !validity.valid);
  if (unreadable) {
    const fault = unreadable.validity.badInput ? "needs a date and a time" : "is out of range";
    return { problem: `${capitalised(unreadable.name)} ${fault}. Complete it, or clear it.` };
  }
  const isTyped = ({ type, name, value }) =>
    (type === "text" || type === "search") && value.trim() !== applied(query, name);
  return controls.some(isTyped) ? {} : null;
}

export function filterForm(visit) {
  const { query, showsAllFilters: isOpen = false } = visit;
  // A visit that this form did not begin gets a new form, with nothing left over in it.
  const formKey = (visit.formKey ??= ++forms);
  const check = ({ currentTarget: form }) => change(visit, { unapplied: unappliedIn(form, query) });
  const onchange = (event) => {
    let { name, value, checked, validity, form } = event.target;
    if (!validity.valid) return check(event);
    const unapplied = unappliedIn(form, { ...query, [name]: value.trim() });
    if (name === "children") value = checked || null;
    else if (TIMES.includes(name)) value &&= new Date(value).toISOString();
    refine(refined(query, { [name]: value }), { showsAllFilters: isOpen, formKey, unapplied });
  };
  const text = (name, props) => input(name, { value: applied(query, name), ...props });
  const time = (name) =>
    text(name, {
      type: "datetime-local",
      step: 1,
      min: "1970-01-01T00:00",
      max: "9998-12-31T00:00",
    });
  const reasons = Object.entries(WAITING_FOR).map(([reason, words]) => [
    reason,
    capitalised(words),
  ]);
  const others = Object.entries(query).filter(([name]) => !ALWAYS_SHOWN.includes(name));
  const toggle = () => change(visit, { showsAllFilters: !isOpen, unapplied: null });

  return h(
    "form.filters",
    {
      key: formKey,
      role: "search",
      onchange,
      oninput: (event) => event.target.type === "checkbox" || check(event),
      onkeyup: check, // Half of a date fires no other event.
      onsubmit: (event) => event.preventDefault(),
    },
    text("id_prefix", {
      type: "search",
      placeholder: "Id starts with…",
      "aria-label": "Id starts with",
    }),
    kindSelect(query.kind, { "aria-label": "Kind" }),
    !query.parent &&
      h(
        "label.check",
        input("children", { type: "checkbox", checked: query.children === "true" }),
        "Include children",
      ),
    button("More filters", toggle, { "aria-expanded": String(isOpen) }),
    isOpen
      ? h(
          "div.fields",
          field("Error type", text("error")),
          field("Waiting for", select("waiting", query.waiting, [["", "Anything"], ...reasons])),
          field("Group", text("group")),
          field("Key", text("key")),
          field("Parent", text("parent")),
          field("Since", time("since"), "Its end, or else its acceptance."),
          field("Until", time("until")),
        )
      : chips(Object.fromEntries(others), query),
  );
}

/** Filters in words. With the list's `query`, each is a link that removes it. */
export function chips(filters, query) {
  const chip = ([name, value]) => {
    const words = [h("span", name), named(TIMES.includes(name) ? localTime(value) : value)];
    if (!query) return h("span.chip", words);
    return h(
      "a.chip",
      { href: refined(query, { [name]: null }), title: "Remove this filter" },
      words,
      icon("close"),
    );
  };
  const all = Object.entries(filters);
  return all.length > 0 && h("div.chips", all.map(chip));
}
