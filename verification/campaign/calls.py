"""The HTTP API, with every answer written into the history."""

import asyncio
import itertools
import time
from contextlib import suppress
from urllib.parse import urlencode

import msgspec

from verification.campaign.history import Answer, ScheduleView, Setting, Snapshot, seconds
from verification.campaign.work import SAY, SIGNAL

PATIENCE = 30.0


class Unanswered(Exception):
    """A read met a fault."""


class Calls:
    """A call hangs up when its `patience` runs out. With 0, that is as soon as it has been sent."""

    def __init__(self, history):
        self.accepted = 0
        self.ended = {}  # Each task that was seen to be done, with its latest ending.
        self._history = history
        self._notes = (f"submission-{number}" for number in itertools.count())

    def may_be_pruned(self, task_id):
        """Whether it ended so long ago that sending it again might store a new task."""
        task = self.ended.get(task_id)
        return task and time.time() - seconds(task.ended_at) > self._history.retention / 3

    async def submit(self, node, task, wait=0, patience=PATIENCE):
        task = task | {"note": next(self._notes)}
        sent = time.monotonic()
        status, body = await _exchange(node, f"POST /tasks?wait={wait}", task, patience)
        return self._record_submit(task, sent, status, body)

    async def submit_batch(self, node, tasks, patience=PATIENCE):
        tasks = [task | {"note": next(self._notes)} for task in tasks]
        sent = time.monotonic()
        status, body = await _exchange(node, "POST /batches", {"tasks": tasks}, patience)
        outcomes = [(status, body)] * len(tasks)
        if status == 200:
            outcomes = [
                (each["status"], each.get("task") or each["problem"]) for each in body["outcomes"]
            ]
        return [
            self._record_submit(task, sent, *outcome)
            for task, outcome in zip(tasks, outcomes, strict=True)
        ]

    async def get(self, node, task_id, wait=0, patience=PATIENCE):
        sent = time.monotonic()
        answer = await _exchange(node, f"GET /tasks/{task_id}?wait={wait}", None, patience)
        return self._record("get", task_id, sent, *answer)

    async def cancel(self, node, task_id, wait=0, patience=PATIENCE):
        sent = time.monotonic()
        answer = await _exchange(node, f"POST /tasks/{task_id}/cancel?wait={wait}", None, patience)
        return self._record("cancel", task_id, sent, *answer)

    async def signal(self, node, task_id, patience=PATIENCE):
        sent, target = time.monotonic(), f"POST /tasks/{task_id}/signals/{SIGNAL}?signal_id=only"
        answer = await _exchange(node, target, True, patience)
        return self._record("signal", task_id, sent, *answer)

    async def ask(self, node, task_id, message, patience=PATIENCE):
        sent = time.monotonic()
        line = f"POST /tasks/{task_id}/requests/{SAY}?signal_id={message}&wait=1"
        status, body = await _exchange(node, line, message, patience)
        answer = self._record("ask", task_id, sent, status, body)
        answer.note, answer.reply = message, tuple(body["reply"]) if status == 200 else None
        return answer

    async def retry(self, node, task_id):
        sent = time.monotonic()
        answer = await _exchange(node, f"POST /tasks/{task_id}/retry", None, PATIENCE)
        return self._record("retry", task_id, sent, *answer)

    async def bulk(self, node, action, filters, matching):
        """Returns whether it ran to its end. Each id that may be `matching` gets the answer."""
        sent, line = time.monotonic(), f"POST /bulk/{action}"
        status, body = await _exchange(node, line, filters, PATIENCE)
        while status == 200 and (cursor := body["next_cursor"]):
            status, body = await _exchange(node, line, filters | {"cursor": cursor}, PATIENCE)
        received = time.monotonic()
        self._history.answers += [
            Answer(f"{action}_many", task_id, sent, received, status) for task_id in matching
        ]
        return status == 200

    async def steer(self, node, scope, name, field, value):
        """Returns whether the change is known to be stored."""
        line, body = "PATCH /limits", {scope: name, field: value}
        if field == "paused":
            line, body = f"POST /{'pause' if value else 'resume'}", {scope: name}
        sent = time.monotonic()
        is_stored = await self.send(node, line, body)
        setting = Setting(scope, name, field, value, sent, time.monotonic(), is_stored)
        self._history.settings.append(setting)
        return is_stored

    async def send(self, node, request_line, body=None):
        status, answer = await _exchange(node, request_line, body, PATIENCE)
        assert status in (None, 200, 201, 503), f"{request_line}: {status} {answer}"
        return status in (200, 201)

    async def schedules(self, node):
        views = msgspec.convert((await read(node, "/schedules"))["schedules"], list[ScheduleView])
        self._history.schedules += views
        return views

    async def page(self, node, cursor, filters):
        sent = time.monotonic()
        page = await read(node, f"/tasks?{urlencode(filters | {'limit': 200, 'cursor': cursor})}")
        tasks = [self._record("list", t["id"], sent, 200, t).task for t in page["tasks"]]
        return tasks, page["next_cursor"]

    async def crashed_attempts(self, node, task_id):
        attempts = (await read(node, f"/tasks/{task_id}/attempts")).get("attempts", [])
        return {(task_id, each["number"]) for each in attempts if each["outcome"] == "crashed"}

    def _record_submit(self, task, sent, status, body):
        answer = self._record("submit", task["id"], sent, status, body)
        answer.note, answer.expires = task["note"], task.get("expires")
        return answer

    def _record(self, verb, task_id, sent, status, body):
        answer = Answer(verb, task_id, sent, time.monotonic(), status)
        if status in (200, 202) and verb not in ("signal", "ask"):
            task = answer.task = msgspec.convert(body, Snapshot)
            if task.id != task_id:
                answer.id, answer.alias = task.id, task_id
            if task.ended_at:
                earlier = self.ended.get(task.id, task)
                self.ended[task.id] = max(task, earlier, key=lambda each: seconds(each.ended_at))
        elif body and status >= 400:
            answer.problem = "group-full" if body.get("group") else body["type"].rpartition(":")[2]
            answer.blames_a_rejection = "the store rejected" in body.get("detail", "")
        self.accepted += (verb, status) == ("submit", 202)
        self._history.answers.append(answer)
        return answer


async def read(node, path):
    status, body = await _exchange(node, f"GET {path}", None, PATIENCE)
    if status in (None, 503):
        raise Unanswered(path)
    assert status in (200, 404), f"GET {path}: {status} {body}"
    return body


async def _exchange(node, request_line, body, patience):
    """One request on a bare socket, which can be dropped at any moment and is never retried."""
    content = b"" if body is None else msgspec.json.encode(body)
    head = f"{request_line} HTTP/1.0\r\nhost: 127.0.0.1\r\ncontent-length: {len(content)}\r\n\r\n"
    try:
        async with asyncio.timeout(PATIENCE):
            reader, writer = await node.connect()
    except OSError:
        return None, None
    try:
        writer.write(head.encode() + content)
        async with asyncio.timeout(patience):
            answer_head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(answer_head.partition(b"content-length:")[2].split()[0])
            answer = await reader.readexactly(length)
    except (OSError, EOFError):  # TimeoutError is an OSError
        return None, None
    finally:
        writer.close()
        with suppress(OSError):
            await writer.wait_closed()
    return int(answer_head.split()[1]), msgspec.json.decode(
        answer
    ) if b"json" in answer_head else None
