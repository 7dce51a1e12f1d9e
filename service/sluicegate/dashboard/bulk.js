// Retry, cancel and delete for many tasks. The service first counts what the action would take,
// and the action then leaves alone every task that was accepted, or that ended, after that count.

import * as api from "./api.js";
import { h } from "./dom.js";
import { capitalised, count, counted } from "./format.js";
import { chips } from "./filters.js";
import { change, openDialog, readAgain, state } from "./state.js";

export const ACTIONS = {
  retry: {
    states: ["Failed", "Cancelled"],
    effect: "Each goes back in the queue and keeps its history.",
    skips:
      "Only Failed and Cancelled roots are retried, unless they were superseded or an undo failed.",
    done: (tasks) => `${tasks} queued again.`,
  },
  cancel: {
    states: ["Queued", "Running"],
    effect: "Each is asked to stop, and is Cancelled once its whole tree has cleaned up.",
    skips: "Only Queued and Running roots are cancelled, each with its tree.",
    done: (tasks) => `${tasks} asked to stop.`,
  },
  delete: {
    states: ["Succeeded", "Failed", "Cancelled"],
    effect: "Each goes for good, with its children, result and history. Its id can be used again.",
    skips:
      "Only roots that have ended are deleted, each with its tree. If an undo failed, the root must be selected.",
    done: (tasks) => `${tasks} deleted.`,
  },
};

/** Confirms an action on all that the filters match. `after` runs once it has been carried out. */
export function confirmMatching(action, filters, after) {
  return confirmBulk(action, filters, () => chips(filters), after);
}

/** The same for some tasks as they were shown. One that has changed since is left alone. */
export function confirmChosen(action, chosen, after) {
  const fitting = chosen.filter(({ state }) => ACTIONS[action].states.includes(state));
  const states = new Set(fitting.map(({ state }) => state));
  // A task that has run again, or a new one under its id, is later than all that were shown.
  const latest = Math.max(...fitting.map((task) => Date.parse(task.ended_at ?? task.accepted_at)));
  const which = {
    ids: fitting.map(({ id }) => id),
    until: new Date(latest + 1).toISOString(),
    state: states.size === 1 ? fitting[0].state : undefined,
  };
  const describe = ({ found, isCounted }) => {
    const left = isCounted ? fitting.length - found : 0;
    const cause = `${left > 1 ? "have" : "has"} changed since being shown`;
    const other = action === "cancel" ? "" : ", or cannot be taken";
    const owing = action === "delete" ? fitting.filter(({ undo }) => undo === "failed").length : 0;
    const warning = (text) => h("p.callout", { "data-tone": "warn" }, text);
    return [
      h("p.quiet", chosen.length > 1 ? `Of the ${chosen.length} selected.` : h("bdi", chosen[0].id)),
      owing > 0 &&
        warning(`An undo failed in ${counted(owing, "tree")}. That work will never be taken back.`),
      left > 0 && warning(`Left alone: ${counted(left, "task")} that ${cause}${other}.`),
    ];
  };
  return confirmBulk(action, which, describe, after);
}

async function confirmBulk(action, which, describe, after) {
  const { effect, skips, done } = ACTIONS[action];
  const name = capitalised(action);
  const dialog = { title: `${name} tasks`, isDangerous: action !== "retry", found: 0, taken: 0 };

  /** Goes on until the end, or until the dialog is closed. Returns whether it reached the end. */
  async function sweep(tally, fields) {
    let { cursor } = fields;
    do {
      const answer = await api.write(`bulk/${action}`, {
        ...which,
        ...dialog.bound,
        ...fields,
        cursor,
      });
      dialog.start ??= answer.first_cursor;
      change(dialog, { [tally]: dialog[tally] + answer.count });
      cursor = answer.next_cursor;
    } while (cursor && state.dialog === dialog);
    return !cursor;
  }

  dialog.body = ({ found, taken, isCounted, isBusy }) => [
    h(
      "p.tally",
      { role: "status" },
      isCounted ? counted(found, "task") : `Counting… ${count(found)}`,
    ),
    describe(dialog),
    found > 0 && h("p", effect),
    h("p.quiet", skips),
    isBusy && taken > 0 && h("p", `${count(taken)} so far. Closing this stops the rest.`),
  ];
  dialog.submit = async () => {
    try {
      const isWhole = await sweep("taken", { cursor: dialog.start });
      if (state.dialog === dialog) after?.();
      const words = done(counted(dialog.taken, "task"));
      if (!isWhole) return `${words} The rest were left alone.`;
      if (dialog.taken >= dialog.found) return words;
      const cause = dialog.isInDoubt
        ? "may have been taken by the try that got no answer"
        : "had changed since the count";
      return `${words} The other ${count(dialog.found - dialog.taken)} ${cause}.`;
    } catch (problem) {
      dialog.isInDoubt ||= problem.isUncertain;
      throw problem;
    } finally {
      readAgain();
    }
  };

  openDialog(dialog);
  try {
    if (action !== "cancel" && !which.ids) {
      const { now } = JSON.parse(await api.read("overview/viewer"));
      if (!(Date.parse(which.until) < Date.parse(now))) dialog.bound = { until: now };
    }
    await sweep("found", { dry_run: true });
    const verb = dialog.found > 0 && `${name} ${counted(dialog.found, "task")}`;
    change(dialog, { isCounted: true, verb });
  } catch (problem) {
    change(dialog, { problem: `${problem.message} Nothing was changed.` });
  }
}
