// A task's tree on one time axis: its attempts, steps, waits, children and undos.
// A map is one row of counts. Below it come its first failures, and some children that still run.

import { link, taskLink } from "./address.js";
import { axisOver } from "./axis.js";
import { h } from "./dom.js";
import { count, counted, cut, joined, moment, relative, secondsBetween, took } from "./format.js";
import { members, plain } from "./json.js";
import { button, card, icon, isHeld, named, now, taskAnchor } from "./parts.js";
import { change, needsFresh, refresh, state } from "./state.js";
import { errorLine, standing } from "./wording.js";

const STEPS_AT_A_TIME = 50;
const CHILDREN_SHOWN = 5;
const UNDOS_COUNTED = 200;
const UNFOLDED = ["Failed", "Cancelling", "Running"];
const FOLDED = ["Queued", "Cancelled", "Succeeded"];
const TONES = { succeeded: "Succeeded", failed: "Failed", waiting: "Running", running: "Running" };

const stepTexts = new WeakMap();
const isMap = ({ type }) => type === "map";

/** A task's steps and the children worth showing, and the same for each child that is open. */
export async function loadTree(task, visit, get) {
  if (!task.attempt) return { task, steps: [] };
  // The steps of a task that is done change only when one of its undos is retried.
  const [keep, fresh] = task.done ? [6000, true] : [0, needsFresh()];
  const answer = await get("overview/steps", { id: task.id, fresh }, { keep, exact: true });
  if (!stepTexts.has(answer.value))
    stepTexts.set(answer.value, members(members(answer.text).steps));
  const steps = answer.value.steps.map((step, at) => ({
    ...step,
    text: stepTexts.get(answer.value)[at],
  }));

  const list = async (state, limit) =>
    (await get("tasks", { parent: task.id, state, limit, payloads: false }, { keep })).tasks;
  const inMaps = (each) => steps.some((step) => isMap(step) && step.child_states?.[each]);
  const alone = new Set(steps.filter(({ type }) => type === "spawn").map(({ child }) => child));
  const hasUndos = task.undo || task.waiting?.reason === "undo";
  const [newest, failed, ...unfolded] = await Promise.all([
    alone.size || hasUndos ? list(null, hasUndos ? UNDOS_COUNTED : STEPS_AT_A_TIME) : [],
    task.undo === "failed" ? list("Failed", STEPS_AT_A_TIME) : [],
    ...UNFOLDED.filter(inMaps).map((each) => list(each, 2 * CHILDREN_SHOWN)),
  ]);
  const mapped = unfolded
    .flat()
    .filter(({ id, is_undo }) => !is_undo && !alone.has(id))
    .slice(0, CHILDREN_SHOWN);
  const children = new Map([newest, failed, unfolded].flat(2).map((child) => [child.id, child]));
  // A failed undo is one of this task's, or lies further down, under a child that says so.
  const failedUndos = [...children.values()].filter(
    (child) => (child.is_undo && child.state === "Failed") || child.undo === "failed",
  );
  const undos = newest.filter(({ is_undo, state }) => is_undo && state !== "Failed").reverse();
  const hasOlderUndos = newest[UNDOS_COUNTED - 1]?.is_undo;

  const open = [...children.values()].filter(({ id }) => visit.open?.has(id));
  const branches = await Promise.all(open.map((child) => loadTree(child, visit, get)));
  return { task, steps, children, mapped, failedUndos, undos, hasOlderUndos, branches };
}

export function timelineCard(tree, attempts) {
  const { task, steps } = tree;
  if (!steps.length && attempts.length < 2) return null;
  const rows = [...failedUndoRows(tree, 0), ...attempts.map(attemptRow), ...stepRows(tree, 0)];
  const end = task.ended_at ?? now();
  const bars = rows.filter(({ from }) => from);
  const times = [task.accepted_at, end, ...bars.flatMap(({ from, to }) => [from, to ?? end])];
  const { place, cuts } = axisOver(times.map(Date.parse));
  const between = (from, to) => ({ "--from": place(from), "--to": place(to) });
  const shading = cuts.map((ends) => h("span.cut", between(...ends)));

  const drawRow = ({ key, depth = 0, type, label, detail, tone, from, to, isWait }) => {
    const ends = from && between(Date.parse(from), Date.parse(to ?? end));
    return h(
      "li",
      { key, "data-tone": tone, "--depth": depth },
      h("div.what", h("span.type", type), h("div.label", label), detail && h("div.detail", detail)),
      h(
        "div.track",
        shading,
        from && h("i", { ...ends, "data-wait": isWait, title: moment(from) }),
      ),
      h("small.length", from && from !== to && took(from, to ?? end)),
    );
  };
  const note = joined(
    `${took(task.accepted_at, end)} in all`,
    cuts.length > 0 && "shaded stretches are drawn shorter",
  );
  return card("Timeline", h("small", note), h("ol.timeline", rows.map(drawRow)));
}

function attemptRow({ number, outcome, started_at: from, ended_at: to }) {
  const word = outcome ?? "running";
  const tone = TONES[word] ?? (["cancelled", "shutdown"].includes(word) ? "Cancelled" : "Failed");
  return { type: "attempt", label: `${number}: ${word}`, tone, from, to };
}

/** Of many steps, it shows those that failed or wait, and then the newest. */
function stepRows(tree, depth) {
  const { visit } = state;
  const { mapped = [] } = tree;
  const registered = tree.steps.filter(({ type }) => type === "undo");
  const foldsUndos = registered.length > CHILDREN_SHOWN;
  const steps = tree.steps.filter(({ type }) => type !== "undo" || !foldsUndos);
  const most = visit.stepsShown ?? STEPS_AT_A_TIME;
  const urgency = (step) => Number(step.state === "failed" || step.state === "waiting");
  const shown = new Set(
    steps
      .toReversed()
      .sort((a, b) => urgency(b) - urgency(a))
      .slice(0, most),
  );
  const more = () => change(visit, { stepsShown: most + STEPS_AT_A_TIME });
  const hidden = steps.length - shown.size;
  const rows = hidden
    ? [{ depth, label: button(`Show more of ${counted(hidden, "other step")}`, more) }]
    : [];

  const maps = steps.filter(isMap);
  const below = (map) =>
    mapped
      .filter((child) => mapOf(child, maps) === map)
      .flatMap((child) => childRows(child, tree, { depth: depth + 1 }));
  for (const step of steps.filter((each) => shown.has(each))) {
    const child = step.type === "spawn" && tree.children.get(step.child);
    const row = {
      key: `${tree.task.id}/${step.name}`,
      depth,
      type: step.type,
      label: named(step.name),
    };
    rows.push(
      ...(child ? childRows(child, tree, row) : [{ ...row, ...stepFacts(step, tree.task) }]),
    );
    if (isMap(step)) rows.push(...below(step));
  }
  const unplaced = below(null);
  if (unplaced.length) rows.push({ depth, label: "Children of the maps" }, ...unplaced);
  if (foldsUndos)
    rows.push({ depth, type: "undo", label: `${count(registered.length)} registered` });
  return [...rows, ...undoRows(tree, depth)];
}

function failedUndoRows(tree, depth) {
  const row = ({ id, is_undo }) => ({
    key: `failed ${id}`,
    depth,
    type: is_undo ? "undo" : "child",
  });
  return (tree.failedUndos ?? []).flatMap((child) => childRows(child, tree, row(child)));
}

/** The undos that have not failed. Of many, those that succeeded are only counted. */
function undoRows(tree, depth) {
  const { task, undos = [], hasOlderUndos } = tree;
  const folded =
    undos.length > CHILDREN_SHOWN ? undos.filter(({ state }) => state === "Succeeded") : [];
  const rows = undos
    .filter((undo) => !folded.includes(undo))
    .flatMap((undo) => childRows(undo, tree, { depth, type: "undo" }));
  if (!folded.length) return rows;
  const href = link("tasks", { parent: task.id, state: "Succeeded" });
  const label = h(
    "a",
    { href },
    `${count(folded.length)}${hasOlderUndos ? " or more" : ""} succeeded`,
  );
  const [from, to] = [folded[0].started_at, folded.at(-1).ended_at];
  return [{ depth, type: "undo", label, tone: "Succeeded", from, to }, ...rows];
}

/** A child does not name its map. This is the only one that can have made it, or else null. */
function mapOf({ id, state, accepted_at: at }, maps) {
  const wasOpen = ({ started_at: from, ended_at: to }) =>
    secondsBetween(from, at) >= 0 && secondsBetween(at, to ?? at) >= 0;
  const tests = [({ child }) => child === id, (map) => map.child_states?.[state], wasOpen];
  let left = maps;
  for (const test of tests) {
    if (left.some(test)) left = left.filter(test);
  }
  return left.length === 1 ? left[0] : null;
}

function stepFacts(step, task) {
  const { type, started_at: from } = step;
  return {
    detail: isMap(step) ? mapCounts(step, task) : [tries(step), outcome(step)].flat(),
    tone: TONES[step.state] ?? "Cancelled",
    isWait: type === "receive" || type === "delay",
    from,
    to: type === "undo" ? from : (step.ended_at ?? task.ended_at),
  };
}

function tries({ tries: count, deadline, ended_at: end }) {
  if (!count || (count === 1 && end)) return "";
  const next = deadline ? `, next ${relative(deadline, now())}` : "";
  return `${count} ${count === 1 ? "try" : "tries"}${next} · `;
}

function outcome({ error, child, result, text, deadline, state: word }) {
  if (error) return errorLine(error);
  if (child) return [word, " · ", taskAnchor(child)];
  if (word === "set_aside") return "set aside, as its value has the wrong type";
  if (result !== null) return h("code", cut(plain(members(text).result), 120));
  const isOpen = word === "waiting" && deadline;
  return isOpen ? `waiting until ${moment(deadline)}, ${relative(deadline, now())}` : word;
}

function mapCounts({ children, child_states: states }, task) {
  const present = [...UNFOLDED, ...FOLDED].filter((each) => states?.[each]);
  const anchor = (each) =>
    h(
      "a.count",
      { href: link("tasks", { parent: task.id, state: each }), "data-tone": each },
      `${count(states[each])} ${each}`,
    );
  return [
    h(
      "div.shares",
      present.map((each) => h("i", { "data-tone": each, "--share": states[each] })),
    ),
    h("div.counts", h("span", `${count(children ?? 0)} in all`), present.map(anchor)),
  ];
}

/** A child, in the `row` of the step that made it or in one of its own, and its steps if open. */
function childRows(child, tree, row) {
  const { visit } = state;
  const { id, kind, attempt } = child;
  const isOpen = visit.open?.has(id) ?? false;
  const toggle = () => {
    const open = new Set(visit.open);
    if (!open.delete(id)) open.add(id);
    change(visit, { open });
    refresh();
  };
  const opener = {
    look: "plain opener",
    "aria-expanded": String(isOpen),
    "aria-label": `Steps of ${id}`,
  };
  const own = {
    key: id,
    type: "child",
    ...row,
    label: [
      h("a", { href: taskLink(id) }, row.label ?? named(kind)),
      h("small", row.label ? named(kind) : `…${id.slice(-8)}`),
      attempt > 0 && button(icon("next"), toggle, opener),
    ],
    detail: joined(child.state, child.state !== "Succeeded" && standing(child, now())),
    tone: isHeld(child) ? "Failed" : child.state,
    isWait: child.state === "Queued",
    from: child.started_at ?? child.accepted_at,
    to: child.ended_at,
  };
  const branch = isOpen && tree.branches.find(({ task }) => task.id === id);
  if (!branch) return [own];
  const none = { depth: row.depth + 1, detail: "It has recorded no step." };
  const below = [...failedUndoRows(branch, row.depth + 1), ...stepRows(branch, row.depth + 1)];
  return [own, ...(below.length ? below : [none])];
}
