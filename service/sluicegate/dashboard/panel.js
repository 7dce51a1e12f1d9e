// One task: its four moments, input, result and attempts, and the buttons that steer it.

import * as api from "./api.js";
import { fill, fromTemplate, onPress, setEnabled, setText, syncChildren } from "./dom.js";
import { duration, joined, moment } from "./format.js";
import { display, parseExactly } from "./json.js";
import { focusRow } from "./list.js";
import { refresh } from "./polling.js";
import { showProgress } from "./progress.js";
import { go } from "./view.js";
import { attemptTitle, cleanupLine, detail, errorLine, moments } from "./wording.js";

const root = document.getElementById("task");
const details = root.querySelector(".details");
const [close, cancel, retry] = root.querySelectorAll("button");

// Replaced whenever another task is opened, so that a late answer cannot land on the wrong one.
let open = { id: "" };

/** Follows the address. An empty id closes the panel. */
export function openTask(id) {
  const earlier = open.id;
  if (id === earlier) return;
  open = { id };
  root.hidden = !id;
  details.hidden = true;
  root.querySelector(".attempts").replaceChildren();
  fill(root, { id, absence: "Loading…", answer: "" });
  if (id) root.querySelector("h2").focus();
  else focusRow(earlier);
}

/** Opens a task with a word on how it came to be here. */
export function introduceTask(id, answer) {
  go({ task: id });
  openTask(id);
  fill(root, { answer });
}

export async function loadTask() {
  const { id, loaded } = open;
  if (!id) return null;
  const text = await api.taskText(id);
  if (text === loaded?.text) return loaded;
  const task = JSON.parse(text);
  const { input, result } = parseExactly(text);
  const stage = joined(task.state, task.attempt, task.accepted_at, task.ended_at);
  return {
    text,
    task,
    stage,
    input: display(input),
    result: task.state === "Succeeded" ? display(result) : "",
    attempts: stage === loaded?.stage ? loaded.attempts : await api.attempts(id),
  };
}

/** `loaded` is what `loadTask` gave, or its problem. */
export function showTask(loaded, now) {
  if (!loaded) return;
  const { task, input, result, attempts } = loaded;
  details.hidden = !task;
  fill(root, { absence: loaded.message });
  if (!task) return;
  open.loaded = loaded;

  const { kind, state, key, priority, note, parent } = task;
  details.dataset.state = state;
  fill(details, { kind, state, key, parent, note, input, result });
  fill(details, { priority: priority || "", detail: detail(task, now) });
  showProgress(details.querySelector("progress"), task);
  showMoments(task);
  showAttempts(attempts);
  setEnabled(cancel, !task.is_undo && (state === "Queued" || state === "Running"));
  setEnabled(retry, state === "Failed" || state === "Cancelled");
  if (open.wasAskedToCancel && task.done) {
    open.wasAskedToCancel = false;
    if (state !== "Cancelled") fill(root, { answer: `The cancel came too late: it is ${state}.` });
  }
}

function showMoments(task) {
  const items = root.querySelector(".moments").children;
  moments(task).forEach(([mark, words], index) => {
    items[index].className = mark;
    setText(items[index].querySelector("span"), words);
  });
}

function showAttempts(attempts) {
  syncChildren(root.querySelector(".attempts"), attempts.toReversed(), {
    key: (attempt) => attempt.started_at + attempt.number,
    create: () => fromTemplate("attempt"),
    update(item, attempt) {
      const { started_at, ended_at, cleanup, error, traceback } = attempt;
      const took = ended_at && duration(started_at, ended_at);
      const timing = joined(moment(started_at), took, cleanupLine(cleanup));
      fill(item, { title: attemptTitle(attempt), timing, error: errorLine(error), traceback });
    },
  });
}

async function steer(button, request) {
  const asked = open;
  setEnabled(button, false);
  fill(root, { answer: "" });
  try {
    await request(asked.id);
    asked.wasAskedToCancel = button === cancel;
  } catch (problem) {
    const doubt = problem.isUncertain ? ` The ${button.name} may or may not have been stored.` : "";
    if (asked === open) fill(root, { answer: problem.message + doubt });
    setEnabled(button, asked === open);
  }
  refresh();
}

onPress(cancel, () => steer(cancel, api.cancel));
onPress(retry, () => steer(retry, api.retry));
onPress(close, () => go({ task: "" }));

document.querySelector("main").addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && open.id) go({ task: "" });
});
