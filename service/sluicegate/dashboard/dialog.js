// The one dialog. What it asks is described by the object given to `openDialog`:
//
//   title    its heading
//   body     a function of that object, which gives its content
//   verb     the label of its button, or nothing while there is nothing to confirm
//   submit   a function of the form's values; it may return words for a notice
//   doubt    what to say when the answer is lost
//   typed    a `draft`, if what is typed should outlast the dialog until it is sent

import { Problem } from "./api.js";
import { h } from "./dom.js";
import { button, icon } from "./parts.js";
import { change, closeDialog, notify, state } from "./state.js";

const DOUBT = "The change may or may not have been stored.";

export function drawDialog(dialog) {
  const { title, body, verb, isDangerous, isBusy, problem, typed } = dialog;
  const onsubmit = (event) => {
    event.preventDefault();
    if (verb && !dialog.isBusy) submit(dialog, event.target);
  };
  const oninput = ({ target }) => typed && change(typed, { [target.name]: target.value });
  const oncancel = (event) => {
    event.preventDefault();
    closeDialog();
  };
  const confirm = { class: isDangerous ? "danger" : "primary", "aria-disabled": isBusy && "true" };
  return h(
    "dialog",
    { "aria-label": title, oncancel },
    h(
      "form",
      { onsubmit, oninput, novalidate: true },
      h(
        "header",
        h("h2", title),
        button(icon("close"), closeDialog, { look: "plain", "aria-label": "Close" }),
      ),
      h("div.body", filled(body(dialog), typed ?? {})),
      h(
        "footer",
        problem && h("p.problem", { role: "alert" }, problem),
        button("Go back", closeDialog),
        verb && h("button", confirm, isBusy ? "Working…" : verb),
      ),
    ),
  );
}

/** The fields that were typed into the dialog of this name, by their names. */
export function draft(name) {
  if (!state.drafts.has(name)) state.drafts.set(name, Object.create(null));
  return state.drafts.get(name);
}

function filled(content, typed) {
  if (Array.isArray(content)) return content.map((each) => filled(each, typed));
  if (!content?.selector) return content;
  const { props, children } = content;
  if (Object.hasOwn(typed, props.name))
    return { ...content, props: { ...props, value: typed[props.name] } };
  return { ...content, children: filled(children, typed) };
}

async function submit(dialog, form) {
  change(dialog, { isBusy: true, problem: null });
  try {
    const unreadable = [...form.elements].find(({ validity }) => validity.badInput);
    if (unreadable) throw refusal(unreadable.name, "is not complete");
    const words = await dialog.submit(Object.fromEntries(new FormData(form)), dialog);
    for (const [name, each] of state.drafts) if (each === dialog.typed) state.drafts.delete(name);
    if (state.dialog === dialog) closeDialog();
    if (words) notify(words);
  } catch (error) {
    const name = error.type === "task-conflict" ? "id" : error.field?.match(/^\w+/)?.[0];
    const culprit = form.elements.namedItem(error.field) ?? form.elements.namedItem(name);
    const label = culprit?.labels[0]?.firstChild.textContent;
    const words = error instanceof Refusal ? `${label} ${error.message}.` : error.message;
    const problem = error.isUncertain ? `${words} ${dialog.doubt ?? DOUBT}` : words;
    if (state.dialog !== dialog) return notify(problem, { isProblem: true, stays: true });
    change(dialog, { isBusy: false, problem });
    culprit?.closest("details")?.setAttribute("open", "");
    culprit?.focus();
  }
}

/** What is wrong with a field, in words that follow its label. */
class Refusal extends Problem {}

export const refusal = (name, cause) => new Refusal(cause, "invalid-request", name);

/** A number as it is typed, or null for a blank. A comma may only separate thousands. */
export function readNumber(values, name) {
  const typed = (values[name] ?? "").normalize("NFKC").trim().replace("−", "-");
  if (!typed) return null;
  if (!/^[-+]?(\d+|[1-9]\d{0,2}([, ]\d{3})+)?(\.\d+)?$/.test(typed) || !/\d/.test(typed)) {
    throw refusal(name, "must be a number, such as 30 or 1.5");
  }
  return Number(typed.replace(/[, ]/g, ""));
}

export function readWhole(values, name, least = -Infinity) {
  const number = readNumber(values, name);
  if (number === null || (Number.isInteger(number) && number >= least)) return number;
  throw refusal(name, `must be a whole number${least > -Infinity ? `, ${least} or more` : ""}`);
}
