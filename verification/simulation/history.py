"""What happened in a world. It becomes text only when someone reads it."""

from typing import NamedTuple

import msgspec

from sluicegate.store import commands as c

from .loop import SECOND

_LONGEST_VALUE = 120


class Commit(NamedTuple):
    node: str
    now: int
    commands: list
    results: list
    found_dead: list  # Their file locks showed it, before their leases ran out.
    new_tasks: list  # Each is a sequence number, an id and whether it is an undo.


class History:
    def __init__(self, timeline):
        self._timeline = timeline
        self.events = []

    def add(self, who, what):
        self.events.append((self._timeline.now, who, what))


def lines(events):
    ids = {}
    for time, who, what in events:
        if isinstance(what, Commit):
            ids |= {seq: id for seq, id, _ in what.new_tasks}
            parts = (_tell(*each, ids) for each in zip(what.commands, what.results, strict=True))
            what = "commits " + ("; ".join(filter(None, parts)) or "nothing new")
        yield f"{time / SECOND:10.6f} {who:<6}{what}"


def brief(commands):
    return ", ".join([type(each).__name__ for each in commands])


def _tell(command, result, ids):
    """It is empty for a routine command that found nothing to do."""

    def claim(seq, number):
        return f"{ids.get(seq, seq)}/{number}"

    def listed(verb, items, answers=None):
        if answers:
            items = (f"{item} -> {answer}" for item, answer in zip(items, answers, strict=True))
        return (text := ", ".join(items)) and f"{verb} {text}"

    match command:
        case c.Renew():
            return listed("Renew, recovering", (each.id for each in result.crashes)) or "Renew"
        case c.Claim():
            return listed("Claim", (claim(each.seq, each.claim) for each in result.tasks))
        case c.Succeed(results):
            return listed("Succeed", (f"{claim(*each[:2])} = {each[2]}" for each in results))
        case c.Settle(unsuccessful_runs):
            ends = (
                f"{claim(s.seq, s.claim)} {s.outcome or 'unstarted'}" for s in unsuccessful_runs
            )
            return listed("Settle", ends, [each.state for each in unsuccessful_runs])
        case c.Park(parkings):
            return listed("Park", (f"{claim(p.seq, p.claim)} for {p.reason}" for p in parkings))
        case c.Record(records):
            made = (f"{claim(r.seq, r.claim)} {r.type} {r.name}" for r in records)
            return listed("Record", made, result)
        case c.Spawn(groups):
            made = (f"{claim(g.seq, g.claim)} {[t.id for t in g.tasks] + g.again}" for g in groups)
            return listed("Spawn", made, result)
        case c.Emit(chunks):
            return listed("Emit", (f"{claim(e.seq, e.claim)} {e.value}" for e in chunks), result)
        case c.Admit(tasks):
            fates = dict.fromkeys(result.known, "known") | dict.fromkeys(result.stored, "stored")
            return listed("Admit", (f"{t.id} -> {fates.get(t.id, 'full')}" for t in tasks))
        case c.Tick(ticks):
            steps = (f"{t.task or t.name} -> {result.outcomes.get(t.name, 'stale')}" for t in ticks)
            return listed("Tick", steps)
        case c.Define(schedules):
            return listed("Define", (each.name for each in schedules), result)
        case c.Advance():
            reviews = [f"{result.unwound} unwound"] * bool(result.unwound)
            return listed("Advance", [*reviews, *(f"{id} expired" for id in result.expired)])
        case c.Poll():
            return listed("Poll finds cancelled", (claim(*each) for each in result.cancelling))
        case c.RollUp() | c.Tally():
            return ""
    asked = ", ".join(map(_json, msgspec.structs.astuple(command)))
    return f"{type(command).__name__} {asked}" + ("" if result is None else f" -> {_json(result)}")


def _json(value):
    return msgspec.json.encode(value, order="deterministic").decode()[:_LONGEST_VALUE]
