// A task's snapshot in words. Each says only what has happened.

import { duration, joined, moment, percent, span } from "./format.js";

const WAITING_FOR = {
  key: "Waits for another task with its key",
  limit: "Waits: its kind is at its limit",
  rate: "Waits: its kind is at its rate",
  node: "Waits for a node that runs its kind",
  worker: "Waits for a free worker",
  children: "Waits for its children",
  signal: "Waits for a signal",
  time: "Waits for a delay to end",
  undo: "Waits for its undos",
};

const CLEANUP = {
  not_started: "not needed: the handler did not start",
  finished: "finished",
  killed: "cut short: its process was killed",
  unknown: "unknown: its node was lost",
};

const OUTCOME = {
  timeout: "timed out",
  shutdown: "stopped by a shutdown",
  lost: "stopped: its node lost the claim",
};

export const errorLine = (error) => error && [error.type, error.message].filter(Boolean).join(": ");
export const cleanupLine = (cleanup) => cleanup && `cleanup ${CLEANUP[cleanup]}`;

const capitalised = (text) => text.replace(/^./, (first) => first.toUpperCase());

const waitingLine = ({ reason, detail }) =>
  [WAITING_FOR[reason] ?? `Waits for ${reason}`, detail].filter(Boolean).join(": ");

/** One line on where the task stands. */
export function detail(task, now) {
  const { progress, error, cleanup, waiting } = task;
  const undo = task.undo && `undo ${task.undo}`;
  switch (task.state) {
    case "Queued":
      return joined(
        task.waiting_for === "time" ? `Due in ${span(now, task.run_at)}` : waitingLine(waiting),
        task.attempt > 0 && `attempt ${task.attempt + 1} is next`,
        errorLine(error),
      );
    case "Running":
      if (waiting) return joined(waitingLine(waiting), progress?.message);
      return joined(
        progress ? percent(progress.fraction) : `For ${span(task.started_at, now)}`,
        progress?.message,
        task.attempt > 1 && `attempt ${task.attempt}`,
      );
    case "Cancelling":
      if (waiting) return `Asked to stop. ${waitingLine(waiting)}`;
      return "Asked to stop; its handler has not returned yet";
    case "Succeeded":
      return `Took ${duration(task.started_at, task.ended_at)}`;
    case "Failed":
      return joined(errorLine(error), cleanup !== "finished" && cleanupLine(cleanup), undo);
    case "Cancelled":
      return joined(`Cleanup ${cleanupMoment(task)[1].toLowerCase()}`, errorLine(error), undo);
  }
}

/** Accepted, taken, ended and cleaned up: for each, how it stands and the words for that. */
export function moments(task) {
  const notYet = ["pending", "Not yet"];
  let taken = ["reached", task.started_at && moment(task.started_at)];
  if (task.state === "Queued") taken = task.attempt ? ["pending", "Back in the queue"] : notYet;
  else if (!task.attempt) taken = ["skipped", "Never"];

  return [
    ["reached", moment(task.accepted_at)],
    taken,
    task.done ? ["reached", moment(task.ended_at)] : notYet,
    cleanupMoment(task),
  ];
}

function cleanupMoment({ state, cleanup, error }) {
  if (!cleanup) return ["pending", "Not finished"];
  // A cancel clears the error, so this one came from the handler while it was stopping.
  if (state === "Cancelled" && cleanup === "finished" && error) {
    return ["doubtful", "Ended with an error"];
  }
  const mark = { finished: "reached", not_started: "skipped" }[cleanup] ?? "doubtful";
  return [mark, capitalised(CLEANUP[cleanup])];
}

export function attemptTitle({ number, outcome }) {
  return `Attempt ${number} ${OUTCOME[outcome] ?? outcome ?? "is running"}`;
}
