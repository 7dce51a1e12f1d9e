"""The HTTP API, with every answer written into the history."""

import asyncio
import itertools
import time
from contextlib import suppress

import msgspec

from verification.campaign.history import Answer, Snapshot
from verification.campaign.work import SIGNAL

PATIENCE = 30.0


class Calls:
    """A call hangs up when its `patience` runs out. With 0, that is as soon as it has been sent."""

    def __init__(self, history):
        self.accepted = 0
        self._history = history
        self._notes = (f"submission-{number}" for number in itertools.count())

    async def submit(self, node, task, wait=0, patience=PATIENCE):
        task = task | {"note": next(self._notes)}
        sent = time.monotonic()
        status, body = await _exchange(node, f"POST /tasks?wait={wait}", task, patience)
        return self._record("submit", task["id"], sent, status, body, task["note"])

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
            self._record("submit", task["id"], sent, *outcome, task["note"])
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

    async def list(self, node, state=""):
        tasks, cursor = [], ""
        while cursor is not None:
            sent = time.monotonic()
            page = await _read(node, f"/tasks?limit=200&state={state}&cursor={cursor}")
            tasks += [self._record("list", t["id"], sent, 200, t).task for t in page["tasks"]]
            cursor = page["next_cursor"]
        return tasks

    async def crashed_attempts(self, node, task_id):
        attempts = (await _read(node, f"/tasks/{task_id}/attempts"))["attempts"]
        return {(task_id, each["number"]) for each in attempts if each["outcome"] == "crashed"}

    def _record(self, verb, task_id, sent, status, body, note=None):
        answer = Answer(verb, task_id, sent, time.monotonic(), status, note=note)
        if status in (200, 202):
            answer.task = None if verb == "signal" else msgspec.convert(body, Snapshot)
        elif body:
            answer.problem = body["type"].rpartition(":")[2]
        self.accepted += (verb, status) == ("submit", 202)
        self._history.answers.append(answer)
        return answer


async def _read(node, path):
    status, body = await _exchange(node, f"GET {path}", None, PATIENCE)
    assert status == 200, f"GET {path} on a healthy node: {status} {body}"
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
