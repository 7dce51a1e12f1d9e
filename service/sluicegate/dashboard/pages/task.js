// One task: where it stands, its tree, output, values and attempts, and what can be done to it.

import { link } from "../address.js";
import { taskPath } from "../api.js";
import { confirmChosen } from "../bulk.js";
import { h } from "../dom.js";
import { count, joined, moment, percent, sum, took } from "../format.js";
import { members } from "../json.js";
import { followOutput, outputCard } from "../output.js";
import {
  actionButton,
  button,
  callout,
  card,
  heading,
  isHeld,
  named,
  now,
  progressBar,
  stateBadge,
  taskAnchor,
} from "../parts.js";
import { openRepair } from "../repair.js";
import { loadSignalForms, otherSignals, replyCard, signalCallouts } from "../signals.js";
import { can, go, openDialog, write } from "../state.js";
import { loadTree, timelineCard } from "../timeline.js";
import { takeAway, valueCard } from "../value.js";
import { cleanupWords, moments, standing } from "../wording.js";

const HELD = "The code does not fit it. Deploy code that does, or retry it with changes.";

export const task = { title: "Task", load, draw };

async function load(visit, get, viewer) {
  const path = taskPath(visit.id);
  const { text, value: task } = await get(path, {}, { exact: true });
  const [{ attempts }, tree, forms] = await Promise.all([
    get(`${path}/attempts`),
    loadTree(task, visit, get),
    loadSignalForms(task, viewer, get),
  ]);
  followOutput(visit, task);
  const texts = task === visit.data?.task ? visit.data.texts : members(text);
  return { task, texts, attempts, tree, forms };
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
      h("p.standing", stateBadge(task), h("bdi", isHeld(task) ? HELD : standing(task, now()))),
      isHeld(task) && callout("bad", named(task.waiting.detail)),
      progressBar(task),
      isTooLate && h("p.quiet", `The cancel came too late: it is ${task.state}.`),
      retryAdvice(task, tree),
      h(
        "ol.moments",
        moments(task).map(([name, mark, words]) =>
          h("li", { class: mark }, h("b", name), h("span", words)),
        ),
      ),
    ),
    signalCallouts(visit.data),
    replyCard(visit),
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
        otherSignals(visit.data),
        texts.input !== "null" && valueCard("Input", texts.input, `${id}-input`),
      ),
    ),
  ];
}

const hasFailed = ({ state }) => state === "Failed" || state === "Cancelled";

function actions(task, visit) {
  const { id, done, parent, is_undo: isUndo } = task;
  const retried = () => {
    visit.wasCancelled = false;
    return "It is queued again.";
  };
  const retry = () => write(`${taskPath(id)}/retry`).then(retried);
  const leave = () => go(visit.lastList ?? link("tasks"));
  const mayRetry = isHeld(task) || (hasFailed(task) && !retryAdvice(task, visit.data.tree));
  const mayCancel = !done && !isUndo && task.state !== "Cancelling";
  return [
    mayRetry &&
      can("steer") && [
        actionButton("retry", "Retry", retry, { look: "primary" }),
        button("Retry with changes", () => openRepair(visit.data, retried)),
      ],
    mayCancel && can("cancel") && button("Cancel", () => confirmCancel(task, visit)),
    done &&
      !parent &&
      can("steer") &&
      button("Delete", () => confirmChosen("delete", [task], leave)),
  ];
}

/** Says why a task that did not succeed cannot be retried, and what can. */
function retryAdvice(task, { failedUndos = [] }) {
  if (!hasFailed(task)) return null;
  if (task.parent && !task.is_undo) {
    return h(
      "p.quiet",
      "A child runs again when its root is retried. Its parent is ",
      taskAnchor(task.parent),
      ".",
    );
  }
  const anchors = failedUndos.slice(0, 5).map(({ id }) => [" ", taskAnchor(id)]);
  const advice = "An undo in its tree failed. Retry that undo first.";
  return task.undo === "failed" && callout("bad", [advice, anchors]);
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
        callout("warn", [
          "This can end its whole tree. Unless its parent ",
          h("b", named(parent)),
          " handles a cancelled child, its siblings are cancelled too, and the root fails.",
        ]),
    ],
    async submit() {
      await write(`${taskPath(id)}/cancel?wait=0`);
      visit.wasCancelled = true;
    },
  });
}

/** How far a task that did not succeed had come. Its children that failed are no progress. */
function reached({ progress }, steps) {
  const maps = steps.filter(({ type }) => type === "map");
  const total = sum(maps.map(({ children }) => children));
  const ended = sum(maps.map(({ children_ended }) => children_ended));
  // The service gives this message to a task whose handler reports no progress of its own.
  if (!total || progress?.message !== `${ended} of ${total}`) {
    return progress && `last reported ${joined(percent(progress.fraction), progress.message)}`;
  }
  const succeeded = sum(maps.map(({ child_states: states }) => states?.Succeeded));
  return `${count(succeeded)} of ${count(total)} children succeeded`;
}

function facts(task, { steps }) {
  const filtered = (name) =>
    task[name] &&
    h(
      "a",
      { href: link("tasks", { [name]: task[name], children: task.parent && true }) },
      named(task[name]),
    );
  const { waiting } = task;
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
    ["Progress", hasFailed(task) && reached(task, steps)],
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
  const { number, outcome, started_at, ended_at, cleanup, error, traceback, logs, node } = attempt;
  const timing = joined(
    moment(started_at),
    ended_at && took(started_at, ended_at),
    cleanup && `cleanup ${cleanupWords(attempt)}`,
    node && `on ${node}`,
    attempt.retry && retryWords(attempt.retry),
  );
  const text = traceback ?? (error && `${error.type}: ${error.message}`);
  const title = [h("b", `Attempt ${number}: ${outcome ?? "running"}`), h("small", named(timing))];
  if (!text && !logs.length) return h("div.attempt", { key: number }, h("p", title));
  const lines = logs.map(
    ({ time, level, logger, message }) => `${moment(time)} ${level} ${logger}: ${message}`,
  );
  return h(
    "details.attempt",
    { key: number, open: index === 0 },
    h("summary", title),
    text && h("pre.value", text),
    logs.length > 0 && [h("h3", "Logs"), h("pre.value.logs", { tabindex: 0 }, lines.join("\n"))],
    h(
      "div.controls",
      takeAway(() => [...lines, text].filter(Boolean).join("\n")),
    ),
  );
}

function retryWords({ from_step: step, has_new_input: hasNewInput }) {
  return `retried by hand${step ? ` from ${step}` : ""}${hasNewInput ? " with a new input" : ""}`;
}
