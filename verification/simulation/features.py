"""Counts what a world has reached, by what the store did and not by what was asked of it."""

import json

from sluicegate.store import commands as c

_WAITS = {
    "limit": "a task held by a limit",
    "rate": "a task held by a rate",
    "paused": "a task held by a pause",
    "group": "a task held by its group",
}
_ERRORS = {
    "Superseded": "a task superseded by a debounce",
    "Expired": "a task that expired",
    "Timeout": "a task that timed out",
    "Crashed": "a task failed by crashes",
}
FEATURES = (
    *(f"a {what} that {end}" for what in ("root", "child") for end in ("succeeded", "failed")),
    *("a root that was cancelled", "a child that was cancelled", "a tree that succeeded"),
    *("an undo that succeeded", "an undo that failed", "a child that was queued again"),
    *("a step that was tried again", "a held quota"),
    *("a stored step", "a stored chunk", "output that was read", "a signal that was received"),
    *(f"a task parked for {reason}" for reason in ("signal", "time", "children", "quota")),
    *("a request that was answered", "a task that had restarted"),
    *_WAITS.values(),
    *_ERRORS.values(),
    *("a task held by a key", "a claim in a group", "an id that unique led to another task"),
    *("a repeated id", "a full queue", "a full group", "a retry by hand", "a pruned task"),
    *("a retry from a step", "a new input"),
    *("a tick", "a tick held by its last run", "a tick that lost a race", "a run by hand"),
    *(f"a bulk {action}" for action in ("retry", "cancel", "delete")),
    *(
        "a crash of a node with tasks or calls",
        "a task recovered from a crash",
        "a claim of a suspect",
    ),
    *("a claim given back unstarted", "a handler that outlasted its claim", "a refused record"),
    *("a start of a task claimed ahead", "a confirmed start"),
    "a cancel that went on in a later commit",
)


def count_command(reached, model, command, result):
    if counter := _COUNTERS.get(type(command)):
        for feature, times in counter(model, command, result):
            reached[feature] += times


def count_ending(reached, task):
    what = "an undo" if task.is_undo else "a child" if task.parent else "a root"
    end = "was cancelled" if task.state == "Cancelled" else task.state.lower()
    reached[f"{what} that {end}"] += 1
    reached["a task that had restarted"] += bool(task.restarts)
    reached["a tree that succeeded"] += end == "succeeded" and bool(task.descendants)
    if feature := task.error and _ERRORS.get(json.loads(task.error)["type"]):
        reached[feature] += 1


def _admit(model, command, result):
    for id, blockers in result.stored.items():
        kind = model.tasks[id].kind
        wait = result.own_waits[id][0] if id in result.own_waits else result.waits.get(kind)
        if not blockers and wait in _WAITS:
            yield _WAITS[wait], 1
        yield "a task held by a key", bool(blockers & c.Blocker.KEY)
    yield "an id that unique led to another task", len(result.aliases)
    yield "a repeated id", len(result.known) - len(result.aliases)
    yield "a full group", len(result.full_groups)
    is_refused = len(command.tasks) > len(result.stored) + len(result.known)
    yield "a full queue", is_refused and not result.full_groups


def _claim(model, _, result):
    for each in result.tasks:
        yield "a claim in a group", each.group is not None
        yield "a claim of a suspect", model.tasks[each.id].is_suspect


def _record(_, command, result):
    for record, is_allowed in zip(command.records, result, strict=True):
        yield "a stored step", is_allowed and record.type == "step"
        yield "a step that was tried again", is_allowed and record.tries > 1
        yield "a refused record", not is_allowed


def _spawn(_, command, result):
    for group, verdict in zip(command.groups, result, strict=True):
        yield "a child that was queued again", len(group.again) * (verdict == "ok")


def _tick(_, command, result):
    for tick in command.ticks:
        outcome = result.outcomes.get(tick.name)
        yield "a run by hand" if tick.seen is None else "a tick", outcome == "submitted"
        yield "a tick held by its last run", outcome == "last_run"
        yield "a tick that lost a race", outcome is None


_COUNTERS = {
    c.Admit: _admit,
    c.Claim: _claim,
    c.Record: _record,
    c.Spawn: _spawn,
    c.Tick: _tick,
    c.Advance: lambda model, *_: [("a cancel that went on in a later commit", bool(model.cancels))],
    c.Confirm: lambda _, command, __: [("a confirmed start", len(command.claims))],
    c.Free: lambda _, command, __: [("a held quota", bool(each.holds)) for each in command.steps],
    c.Emit: lambda _, __, result: [("a stored chunk", sum(result))],
    c.Requeue: lambda _, __, result: [("a retry by hand", len(result))],
    c.Repair: lambda _, command, result: [
        ("a retry from a step" if each.from_step else "a new input", verdict == "queued")
        for each, verdict in zip(command.repairs, result, strict=True)
    ],
    c.Prune: lambda _, __, result: [("a pruned task", result)],
    c.Renew: lambda _, __, result: [("a task recovered from a crash", len(result.crashes))],
    c.Bulk: lambda _, command, result: [(f"a bulk {command.filter.action}", result.tasks)],
    c.Park: lambda _, command, __: [(f"a task parked for {p.reason}", 1) for p in command.parkings],
    c.Settle: lambda _, command, __: [
        ("a claim given back unstarted", each.outcome is None) for each in command.unsuccessful_runs
    ],
}
