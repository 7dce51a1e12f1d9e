"""What has been answered or shown, and whether the store still has it.

A fact is a subject, a name and a value. Its value only grows, so the greatest is the one to keep.
"""

from contextlib import suppress

from sluicegate import TaskEnded, TaskNotFound

SIGNAL = "go"
PAUSED, RESUMING, RESUMED = range(3)


def facts_of(task):
    yield "task", task.id, [task.accepted_at.isoformat(), len(task.input or "")]
    if task.state in ("Cancelling", "Cancelled"):
        yield "cancel", task.id, True
    if task.done:
        yield "ending", task.id, [task.state, task.result, task.ended_at.isoformat()]


async def ask(service, name, timeout=None):
    return await service.ask(name, SIGNAL, name, signal_id=name, timeout=timeout)


class Ledger:
    def __init__(self):
        self.facts = {}
        self.due = set()  # These have not been checked since a cut.

    def add(self, subject, name, value):
        """Returns a complaint if the fact contradicts an earlier one."""
        known = self.facts.get(key := (subject, name))
        if known is None or (subject == "pause" and value > known):
            self.facts[key] = value
            self.due.add(key)
        elif subject != "pause" and value != known:
            return f"changed: the {subject} of {name} was {known}, and then {value}"

    async def losses(self, service, keys):
        tasks, paused, cursor = {}, set(), None
        for name in {name for subject, name in keys if subject != "pause"}:
            with suppress(TaskNotFound):
                tasks[name] = await service.get(name)
        while True:
            page = await service.limits(cursor=cursor)
            paused |= {each.group for each in page.limits if each.paused}
            if not (cursor := page.next_cursor):
                break
        for subject, name in sorted(keys):
            value = self.facts[subject, name]
            if subject == "pause":
                is_kept = value == RESUMING or (name in paused) == (value == PAUSED)
            else:
                is_kept = name in tasks and await _has(service, tasks[name], subject, value)
            if not is_kept:
                state = tasks[name].state if name in tasks else "missing"
                yield f"lost: the {subject} of {name}, {value}; its task is {state}"


async def _has(service, task, subject, value):
    if subject == "step":
        return any(step.result == value for step in await service.steps(task.id))
    if subject == "answer":
        with suppress(TaskEnded, TimeoutError):
            return await ask(service, task.id, timeout=0) == value
        return False
    if subject == "signal":
        with suppress(TaskEnded):
            if not task.done:
                return not await service.signal(task.id, SIGNAL, value, signal_id=value)
        task = await service.get(task.id)
        return task.state != "Succeeded" or task.result == value
    if subject == "cancel" and task.state == "Succeeded":
        return True  # Its work finished anyway.
    return (subject, task.id, value) in facts_of(task)
