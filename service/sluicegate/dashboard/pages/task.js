// One task: where it stands, its tree, output, values and attempts, and what can be done to it.

import { link, withQuery } from "../address.js";
import { newId, taskPath } from "../api.js";
import { confirmChosen } from "../bulk.js";
import { h } from "../dom.js";
import { joined, moment, percent, took } from "../format.js";
import { checked, members } from "../json.js";
import { followOutput, outputCard } from "../output.js";
import {
  badge,
  button,
  card,
  field,
  heading,
  named,
  now,
  progressBar,
  taskAnchor,
} from "../parts.js";
import { act, go, openDialog, write } from "../state.js";
import { loadTree, timelineCard } from "../timeline.js";
import { takeAway, valueCard } from "../value.js";
import { cleanupWords, moments, standing } from "../wording.js";

export const task = { title: "Task", load, draw };

async function load(visit, get) {
  const path = taskPath(visit.id);
  const { text, value: task } = await get(path, {}, { exact: true });
  const [{ attempts }, tree] = await Promise.all([
    get(`${path}/attempts`),
    loadTree(task, visit, get),
  ]);
  followOutput(visit, task);
  const texts = task === visit.data?.task ? visit.data.texts : members(text);
  return { task, texts, attempts, tree };
}

function draw(visit) {
  const back = h("a.back", { href: visit.lastList ?? link("tasks") }, "Tasks");
  if (!visit.data) return [back, heading(named(visit.id))];
  const { task, texts, attempts, tree } = visit.data;
  const { id } = task;
  const isTooLate = visit.wasCancelled && task.done && task.state !== "Cancelled";
  return [
    back,
    heading(named(id), actions(task, visit)),
    h(
      "section.card.summary",
      { "aria-label": "Summary", "data-tone": task.state },
      h("p.standing", badge(task.state), h("bdi", standing(task, now()))),
      progressBar(task),
      isTooLate && h("p.quiet", `The cancel came too late: it is ${task.state}.`),
      retryAdvice(task),
      h(
        "ol.moments",
        moments(task).map(([name, mark, words]) =>
          h("li", { class: mark }, h("b", name), h("span", words)),
        ),
      ),
    ),
    signalsWanted(tree).map((name) => signalCallout(id, name)),
    timelineCard(tree, attempts),
    h(
      "div.columns",
      h(
        "div.stack",
        task.state === "Succeeded" && valueCard("Result", texts.result, `${id}-result`),
        outputCard(visit.output, task),
        attempts.length > 0 && card("Attempts", null, attempts.toReversed().map(drawAttempt)),
      ),
      h(
        "div.stack",
        card("Details", null, facts(task, tree)),
        texts.input !== "null" && valueCard("Input", texts.input, `${id}-input`),
      ),
    ),
  ];
}

const hasFailed = ({ state }) => state === "Failed" || state === "Cancelled";

function actions(task, visit) {
  const { id, done, parent, is_undo: isUndo } = task;
  const retry = async () => {
    await write(`${taskPath(id)}/retry`);
    visit.wasCancelled = false;
    return "It is queued again.";
  };
  const leave = () => go(visit.lastList ?? link("tasks"));
  return [
    hasFailed(task) && !retryAdvice(task) && button("Retry", () => act(retry), { look: "primary" }),
    !done &&
      !isUndo &&
      task.state !== "Cancelling" &&
      button("Cancel", () => confirmCancel(task, visit)),
    done && !parent && button("Delete", () => confirmChosen("delete", [task], leave)),
  ];
}

/** Says why a task that did not succeed cannot be retried, and what can. */
function retryAdvice(task) {
  if (!hasFailed(task)) return null;
  if (task.parent && !task.is_undo) {
    return h(
      "p.quiet",
      "A child runs again when its root is retried. Its parent is ",
      taskAnchor(task.parent),
      ".",
    );
  }
  return (
    task.undo === "failed" && h("p.quiet", "An undo in its tree failed. Retry that undo first.")
  );
}

function confirmCancel({ id, parent }, visit) {
  openDialog({
    title: "Cancel this task",
    verb: "Cancel the task",
    isDangerous: true,
    body: () => [
      h("p", h("b", named(id))),
      h("p", "It is asked to stop, and is Cancelled once its whole tree has cleaned up."),
      parent &&
        h(
          "p.callout",
          { "data-tone": "warn" },
          h(
            "span",
            "This can end its whole tree. Unless its parent ",
            h("b", named(parent)),
            " handles a cancelled child, its siblings are cancelled too, and the root fails.",
          ),
        ),
    ],
    async submit() {
      await write(`${taskPath(id)}/cancel?wait=0`);
      visit.wasCancelled = true;
    },
  });
}

function signalsWanted({ task, steps }) {
  if (task.state !== "Running") return [];
  const receives = steps.filter(({ type, state }) => type === "receive" && state === "waiting");
  const first = task.waiting?.reason === "signal" ? [task.waiting.detail] : [];
  return [...new Set([...first, ...receives.map(({ name }) => name)])];
}

function signalCallout(id, name) {
  const open = () => {
    const path = withQuery(`${taskPath(id)}/signals/${encodeURIComponent(name)}`, {
      signal_id: newId(),
    });
    const editor = h("textarea", {
      name: "value",
      rows: 4,
      autofocus: true,
      spellcheck: "false",
      autocapitalize: "off",
    });
    const hint =
      "A blank sends null. A value of a type that the handler does not expect can fail the task.";
    openDialog({
      title: `Send the signal ${name}`,
      verb: "Send",
      doubt: "The signal may have been stored. Sending it again from here is safe.",
      body: () => field("Value, as JSON", editor, hint),
      async submit({ value }) {
        const advice = 'Write true, 42 or "text in double quotes".';
        const { accepted } = await write(path, checked(value.trim() || "null", "value", advice));
        return accepted
          ? "The signal is stored."
          : "The signal was already stored, with its first value.";
      },
    });
  };
  return h(
    "div.callout",
    { key: name, "data-tone": "Running" },
    h("span", "It is waiting for the signal ", h("b", named(name)), "."),
    button("Send signal", open, { look: "primary" }),
  );
}

function facts(task, { steps }) {
  const filtered = (name) =>
    task[name] &&
    h(
      "a",
      { href: link("tasks", { [name]: task[name], children: task.parent && true }) },
      named(task[name]),
    );
  const { waiting, progress } = task;
  const rows = [
    ["Kind", filtered("kind")],
    [task.is_undo ? "Undo of" : "Parent", task.parent && taskAnchor(task.parent)],
    [
      "Children",
      steps.some((step) => step.children || step.child) &&
        h("a", { href: link("tasks", { parent: task.id }) }, "List them"),
    ],
    ["Group", filtered("group")],
    ["Key", filtered("key")],
    ["Behind", waiting?.reason === "key" && waiting.detail && taskAnchor(waiting.detail)],
    ["Priority", task.priority],
    ["Restarts", task.restarts > 0 && task.restarts],
    ["Due", task.state === "Queued" && moment(task.run_at)],
    [
      "Progress",
      hasFailed(task) && progress && joined(percent(progress.fraction), progress.message),
    ],
    ["Note", task.note && named(task.note)],
    [
      "Meta",
      Object.entries(task.meta).map(([name, text]) => h("div", named(name), ": ", named(text))),
    ],
  ];
  const shown = rows.filter(([, content]) => content && content.length !== 0);
  return h(
    "dl.facts",
    shown.map(([name, content]) => h("div", { key: name }, h("dt", name), h("dd", content))),
  );
}

function drawAttempt(attempt, index) {
  const { number, outcome, started_at, ended_at, cleanup, error, traceback } = attempt;
  const timing = joined(
    moment(started_at),
    ended_at && took(started_at, ended_at),
    cleanup && `cleanup ${cleanupWords(attempt)}`,
  );
  const text = traceback ?? (error && `${error.type}: ${error.message}`);
  const title = [h("b", `Attempt ${number}: ${outcome ?? "running"}`), h("small", timing)];
  if (!text) return h("div.attempt", { key: number }, h("p", title));
  return h(
    "details.attempt",
    { key: number, open: index === 0 },
    h("summary", title),
    h("pre.value", text),
    h(
      "div.controls",
      takeAway(() => text),
    ),
  );
}
