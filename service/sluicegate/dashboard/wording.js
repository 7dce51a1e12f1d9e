// A task in words, which are those of the commands and the docs. Each says only what has happened.

import {
  capitalised,
  counted,
  cut,
  joined,
  moment,
  percent,
  relative,
  span,
  took,
} from "./format.js";

export const STATES = ["Queued", "Running", "Cancelling", "Succeeded", "Failed", "Cancelled"];

export const WAITING_FOR = {
  time: "its time",
  key: "an earlier task with its key",
  limit: "its kind's limit",
  rate: "its kind's rate",
  node: "a node that has its kind",
  worker: "a free worker",
  paused: "its kind or group to be resumed",
  group: "its group's limit or rate",
  children: "its children",
  signal: "a signal",
  quota: "a quota",
  undo: "its undos",
  code: "code that fits it",
};

export const errorLine = (error) =>
  error && [error.type, cut(error.message, 300)].filter(Boolean).join(": ");

function waitingLine({ reason, detail }) {
  return `Waiting for ${WAITING_FOR[reason] ?? reason}${detail ? ` (${cut(detail, 120)})` : ""}`;
}

/** One line on where the task stands. */
export function standing(task, now) {
  const { progress, waiting } = task;
  const error = errorLine(task.error);
  const undo = task.undo && `undo ${task.undo}`;
  const restarts = task.restarts > 0 && counted(task.restarts, "restart");
  switch (task.state) {
    case "Queued":
      return joined(
        waiting && waitingLine(waiting),
        waiting?.reason === "time" && `due ${relative(task.run_at, now)}`,
        task.attempt > 0 && `attempt ${task.attempt + 1} is next`,
        error,
      );
    case "Running":
      if (waiting)
        return joined(
          waitingLine(waiting),
          waiting.reason === "children" && progress?.message,
          restarts,
        );
      return joined(
        progress ? percent(progress.fraction) : `Running for ${span(task.started_at, now)}`,
        progress?.message,
        task.attempt > 1 && `attempt ${task.attempt}`,
        restarts,
      );
    case "Cancelling":
      return waiting ? waitingLine(waiting) : "Asked to stop; its handler has not returned yet";
    case "Succeeded":
      return `Took ${took(task.started_at, task.ended_at)}`;
    default:
      return joined(error || `Cleanup ${cleanupWords(task)}`, undo);
  }
}

/** The words give no cause, which is shown only in the task's error. */
export const cleanupWords = ({ cleanup }) => cleanup.replace("_", " ");

/** Accepted, taken, ended and cleaned up: for each, its name, how it stands and the words. */
export function moments(task) {
  const notYet = ["pending", "Not yet"];
  let taken = ["reached", task.started_at && moment(task.started_at)];
  if (task.state === "Queued") taken = task.attempt ? ["pending", "Back in the queue"] : notYet;
  else if (!task.started_at) taken = ["skipped", "Never"];
  const mark = { finished: "reached", not_started: "skipped" }[task.cleanup] ?? "doubtful";
  return [
    ["Accepted", "reached", moment(task.accepted_at)],
    ["Taken", ...taken],
    ["Ended", ...(task.done ? ["reached", moment(task.ended_at)] : notYet)],
    ["Cleanup", ...(task.cleanup ? [mark, capitalised(cleanupWords(task))] : notYet)],
  ];
}
