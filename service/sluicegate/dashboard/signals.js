// Sends a task a signal, or a request whose reply is then shown.

import { withQuery } from "./address.js";
import { newId, taskPath } from "./api.js";
import { draft } from "./dialog.js";
import { h } from "./dom.js";
import { valueControls, valueText } from "./form.js";
import { members } from "./json.js";
import { button, callout, card, field, named, select } from "./parts.js";
import { can, change, openDialog, state, write } from "./state.js";
import { valueCard } from "./value.js";

const REPLY_WAIT = 20;
const WAYS = [
  ["signals", "A signal"],
  ["requests", "A request, and wait for its reply"],
];

/** A form for each signal that the task declares. They change only with a deploy. */
export async function loadSignalForms(task, viewer, get) {
  if (task.done || !viewer.can.includes("signal")) return [];
  return (await get("overview/signals", { id: task.id }, { keep: 60_000 })).signals;
}

function awaited({ task, steps }) {
  if (task.state !== "Running") return [];
  const receives = steps.filter(({ type, state }) => type === "receive" && state === "waiting");
  const first = task.waiting?.reason === "signal" ? [task.waiting.detail] : [];
  return [...new Set([...first, ...receives.map(({ name }) => name)])];
}

export function signalCallouts({ tree, forms }) {
  return awaited(tree).map((name) => {
    const open = () => compose(tree.task, name, forms);
    const send = can("signal") && button("Send signal", open, { key: name, look: "primary" });
    return callout("Running", ["It is waiting for the signal ", h("b", named(name)), "."], send);
  });
}

/** The declared signals that it is not waiting for. One that is sent stays in its mailbox. */
export function otherSignals({ tree, forms }) {
  const others = forms.filter(({ name }) => !awaited(tree).includes(name));
  const offer = ({ name }) =>
    button(named(name), () => compose(tree.task, name, forms), { key: name });
  return (
    others.length > 0 && card("Other signals", null, h("div.controls.offers", others.map(offer)))
  );
}

export const replyCard = ({ reply, id }) =>
  reply && valueCard(`Reply to ${reply.name}`, reply.text, `${id}-reply`);

function compose({ id }, name, forms) {
  const { visit } = state;
  const form = forms.find((each) => each.name === name);
  const typed = draft(`signal ${id} ${name}`);
  typed.signalId ??= newId();
  openDialog({
    title: `Send the signal ${name}`,
    verb: "Send",
    typed,
    doubt: "The signal may have been stored. Sending it again from here is safe.",
    body: () => [valueControls(form), field("Send as", select("way", "signals", WAYS))],
    async submit(values) {
      const isRequest = values.way === "requests";
      const query = { signal_id: typed.signalId, wait: isRequest ? REPLY_WAIT : null };
      const path = withQuery(`${taskPath(id)}/${values.way}/${encodeURIComponent(name)}`, query);
      const text = await write(path, valueText(values, form), { exact: true }).catch((problem) => {
        if (problem.type === "rejected") typed.signalId = newId(); // That id's answer is final.
        throw problem;
      });
      const { accepted, answered } = JSON.parse(text);
      if (!isRequest)
        return accepted
          ? "The signal is stored."
          : "The signal was already stored, with its first value.";
      if (!answered)
        throw new Error("The request is stored, and has no reply yet. Send waits for it again.");
      change(visit, { reply: { name, text: members(text).reply } });
      return "It has replied.";
    },
  });
}
