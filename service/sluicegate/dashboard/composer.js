// The form that submits a task. Its input starts as the kind's example, and stays once it is edited.

import { taskLink, withQuery, withoutBlanks } from "./address.js";
import * as api from "./api.js";
import { draft, readNumber, readWhole } from "./dialog.js";
import { h } from "./dom.js";
import { editor, schemaList } from "./form.js";
import { checked } from "./json.js";
import { button, field, input, select } from "./parts.js";
import { change, go, notify, openDialog, state, write } from "./state.js";

const NUMBERS = ["delay", "expires", "debounce"];

export function openComposer() {
  const { kinds } = state.service.viewer;
  const typed = draft("task");
  typed.id ??= api.newId(); // It stays with the draft, in case that was stored unanswered.
  const filtered = kinds.find(({ name }) => name === state.visit.query.kind);
  const doubt = "The task may have been stored. Submitting the same id again is safe.";
  const dialog = { title: "New task", typed, body, submit, doubt };
  if (typed.input === undefined) delete typed.kind;
  openDialog(dialog);
  choose(dialog, typed.kind ?? (filtered ?? kinds.find((each) => each.default) ?? kinds[0]).name);
}

async function choose(dialog, kind) {
  dialog.asking?.abort();
  const asking = new AbortController();
  dialog.typed.kind = kind;
  change(dialog, { kind, asking, form: null, verb: null, problem: null });
  try {
    const form = JSON.parse(await api.read(withQuery("overview/form", { kind }), asking.signal));
    if (!asking.signal.aborted) change(dialog, { form, verb: "Submit" });
  } catch (problem) {
    if (!asking.signal.aborted) change(dialog, { problem: problem.message });
  }
}

/** A handler that takes one string gets what is typed, so nobody has to write escapes. */
const takesText = ({ fields: [first] }) =>
  first?.path === "" && /^string( or null)?$/.test(first.type);

function body(dialog) {
  const { kind, form, typed } = dialog;
  const { viewer, overview: { capacity, capacity_used: used } = {} } = state.service;
  const kinds = viewer.kinds.map(({ name }) => [name, name]);
  const onchange = ({ target }) => choose(dialog, target.value);
  const seconds = { inputmode: "decimal", placeholder: "seconds" };
  return [
    used >= capacity &&
      h(
        "p.callout",
        { "data-tone": "warn" },
        "The queue is full, so a new task is refused until there is room.",
      ),
    field(
      "Kind",
      select("kind", kind, kinds, { onchange, autofocus: true }),
      form?.description?.split("\n\n")[0],
    ),
    form ? inputFields(form, typed) : h("p.quiet", "Loading…"),
    h(
      "div.fields",
      field("Id", input("id"), "The same id never makes a second task."),
      field("Note", input("note")),
    ),
    h(
      "details",
      h("summary", "Scheduling"),
      h(
        "div.fields",
        field("Delay", input("delay", seconds)),
        field("Run at", input("run_at", { type: "datetime-local" }), "It is in your time zone."),
        field("Priority", input("priority", { placeholder: "0" }), "Higher runs first."),
        field("Expires", input("expires", seconds), "It fails unless it starts this soon."),
        !viewer.group && field("Group", input("group"), "Groups take turns."),
        field("Key", input("key"), "Tasks with one key run in order."),
        field("Debounce", input("debounce", seconds), "It replaces a waiting task with its key."),
        field(
          "Unique",
          select("unique", "", [
            ["", "No"],
            ["true", "Yes"],
          ]),
          "An unfinished task with its key stands for it.",
        ),
      ),
    ),
  ];
}

function inputFields(form, typed) {
  if (!form.takes_input) return h("p.quiet", "This kind takes no input.");
  const example = takesText(form) ? (form.example ?? "") : form.example_text;
  const reset = () => {
    delete typed.input;
    change(typed, {});
  };
  return [
    field(
      takesText(form) ? "Input, as text" : "Input, as JSON",
      editor("input", typed.input ?? example),
      !form.example_fits && "This example only shows the shape. Edit it to fit.",
    ),
    schemaList(form.fields, "input"),
    h("div.controls", button("Use the example", typed.input !== undefined && reset)),
  ];
}

function inputText(typed, form) {
  if (takesText(form)) return typed ? JSON.stringify(typed) : null;
  return typed?.trim() ? checked(typed, "input", adviceFor(form)) : null;
}

function adviceFor({ example_text: example }) {
  if (example === "null") return "Put text in double quotes.";
  return `This kind takes a value like ${example.replace(/\s*\n\s*/g, " ").slice(0, 120)}`;
}

async function submit(values, { form }) {
  const options = withoutBlanks({
    ...Object.fromEntries(["note", "group", "key"].map((name) => [name, values[name]?.trim()])),
    ...Object.fromEntries(NUMBERS.map((name) => [name, readNumber(values, name)])),
    priority: readWhole(values, "priority"),
    run_at: values.run_at && new Date(values.run_at).toISOString(),
    unique: values.unique && true,
  });
  const fields = JSON.stringify({ id: values.id, kind: values.kind, ...options });
  const text = inputText(values.input, form);
  const task = await write("tasks", text ? `{"input":${text},${fields.slice(1)}` : fields);
  if (state.dialog?.form !== form) return `Task ${task.id} is stored.`;
  go(taskLink(task.id));
  if (task.accepted) return "Accepted.";
  const ignored = Object.keys(options).join(", ");
  const unused = ignored && ` It keeps its own options, so these were ignored: ${ignored}.`;
  notify(`This task was already there, and none was added.${unused}`, { stays: true });
}
