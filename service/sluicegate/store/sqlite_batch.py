"""Applies one batch inside a SQLite transaction.

Statements are few, take JSON arrays, and answer with one JSON value: sqlite3 gives up the GIL for
every statement and every row, and getting it back from a busy thread can take 5 ms.
"""

import sqlite3
from collections.abc import Callable
from typing import Any

import msgspec

from sluicegate.store.interface import PRUNE_BATCH, Batch, Claim, Heartbeat, Hold, Outcome, Receipt
from sluicegate.tasks import TaskError, TaskId, TaskState, WaitingFor

MAX_CRASHES = 3

_READY = """
    SELECT json_group_array(json_array(-priority, seq)) FROM (
        SELECT priority, seq FROM tasks INDEXED BY tasks_ready
        WHERE state = 'Queued' AND hold = 0 AND kind = :kind
        ORDER BY priority DESC, seq LIMIT :room
    )
"""
_SURVEY = """
    SELECT json_object(
        'admitted', json((SELECT json_group_object(id, hold) FROM tasks WHERE seq > :last_old_seq)),
        'waits', json((SELECT json_group_object(kind, reason) FROM (
            SELECT kind, max(reason) AS reason FROM kind_waits GROUP BY kind
        ))),
        'openings', json((
            SELECT json_group_array(json_array(kind, process, limit_room, rate_room, period))
            FROM counts JOIN allowances USING (kind)
            WHERE state = 'Queued' AND tasks > 0 AND node = :node
                AND (SELECT expires_at FROM nodes WHERE id = :node) > :now
        )),
        'cancelling', json((
            SELECT json_group_array(json_array(seq, token)) FROM tasks
            WHERE state = 'Cancelling' AND node = :node
        )),
        'due_at', (SELECT min(due) FROM (
            SELECT min(run_at) AS due FROM tasks INDEXED BY tasks_delayed
            WHERE state = 'Queued' AND hold = 1
            UNION ALL SELECT min(frees_at) FROM starts
        ))
    )
"""
_OUTCOMES = """
    WITH item AS MATERIALIZED (SELECT value FROM json_each(:outcomes)),
    outcome AS MATERIALIZED (
        SELECT json_extract(value, '$.seq') AS seq, json_extract(value, '$.token') AS token,
            json_extract(value, '$.state') AS state, json_extract(value, '$.ending') AS ending,
            json_extract(value, '$.cleanup') AS cleanup, json_extract(value, '$.result') AS result,
            json_extract(value, '$.error') AS error, json_extract(value, '$.delay') AS delay,
            json_extract(value, '$.traceback') AS traceback
        FROM item
    )
"""
_CLAIM_IS_CURRENT = "tasks.seq = outcome.seq AND tasks.token = outcome.token AND node IS NOT NULL"
_CRASHED = msgspec.json.encode(
    TaskError("Crashed", "the process that ran this task died or stopped answering")
).decode()


class _Opening(msgspec.Struct, array_like=True):
    """A kind that has Queued tasks and that this node offers."""

    kind: str
    process: int
    limit_room: int | None
    rate_room: int | None
    period: int | None


class _Survey(msgspec.Struct):
    admitted: dict[TaskId, Hold]
    waits: dict[str, WaitingFor]
    openings: list[_Opening]
    cancelling: list[tuple[int, int]]
    due_at: int | None


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Transaction:
    def __init__(self, connection: sqlite3.Connection, node: str, now: int) -> None:
        self._connection = connection
        self._node = node
        self._now = now
        self._receipt = Receipt(now=now)

    def apply(self, batch: Batch, is_alive: Callable[[str], bool]) -> Receipt:
        if batch.heartbeat:
            self._renew(batch.heartbeat)
            self._reap(is_alive)
        if batch.reports:
            self._report(batch)
        if batch.outcomes:
            self._settle(batch.outcomes)
        if batch.retries:
            self._retry(batch)
        last_old_seq = self._admit(batch) if batch.submissions else None
        if batch.cancels:
            self._cancel(batch)
        openings = self._survey(last_old_seq)
        if len(self._receipt.admitted) < len(batch.submissions):
            self._find_known(batch)
        if batch.slots:
            self._claim(openings, batch.slots, batch.process_slots)
        if batch.retention is not None:
            self._prune(batch.retention)
        if batch.leaving:
            self._remove_node(self._node)
        if batch.heartbeat:
            self._list_held()
        return self._receipt

    def _run(self, sql: str, **parameters: object) -> sqlite3.Cursor:
        return self._connection.execute(sql, {"node": self._node, "now": self._now, **parameters})

    def _read(self, sql: str, shape: Any = Any, /, **parameters: object) -> Any:
        return msgspec.json.decode(self._run(sql, **parameters).fetchone()[0], type=shape)

    def _renew(self, heartbeat: Heartbeat) -> None:
        # If nobody has been heard for a while, the store was out: everyone gets a fresh lease.
        self._run(
            """UPDATE nodes SET expires_at = :now + timeout
            WHERE (SELECT max(seen_at + timeout / 3) FROM nodes) < :now"""
        )
        self._run(
            """INSERT INTO nodes
            VALUES (:node, :name, :concurrency, :timeout, :now, :now, :now + :timeout)
            ON CONFLICT DO UPDATE SET seen_at = :now, expires_at = :now + :timeout""",
            name=heartbeat.name,
            concurrency=heartbeat.concurrency,
            timeout=heartbeat.timeout,
        )
        self._run(
            """INSERT OR IGNORE INTO offers
            SELECT json_extract(value, '$.kind'), :node, json_extract(value, '$.process'),
                json_extract(value, '$.rerun'), json_extract(value, '$.max_running'),
                json_extract(value, '$.max_starts'), json_extract(value, '$.period')
            FROM json_each(:offers)""",
            offers=as_json(heartbeat.offers),
        )

    def _reap(self, is_alive: Callable[[str], bool]) -> None:
        others = self._run("SELECT id, expires_at FROM nodes WHERE id <> :node").fetchall()
        for node, expires_at in others:
            if expires_at < self._now or not is_alive(node):
                self._remove_node(node)

    def _remove_node(self, node: str) -> None:
        orphans = self._read(
            """SELECT json_group_array(json_array(seq, token, rerun AND crashes + 1 < :max_crashes))
            FROM tasks JOIN offers USING (kind, node)
            WHERE state IN ('Running', 'Cancelling') AND node = :node""",
            node=node,
            max_crashes=MAX_CRASHES,
        )
        self._settle(
            [
                Outcome(
                    seq,
                    token,
                    TaskState.QUEUED if runs_again else TaskState.FAILED,
                    ending="crashed",
                    cleanup="unknown",
                    error=_CRASHED,
                )
                for seq, token, runs_again in orphans
            ]
        )
        self._run("DELETE FROM offers WHERE node = :node", node=node)
        self._run("DELETE FROM nodes WHERE id = :node", node=node)
        self._receipt.recovered += len(orphans)

    def _report(self, batch: Batch) -> None:
        self._run(
            """INSERT OR REPLACE INTO reports
            SELECT seq, token, json_extract(value, '$.progress')
            FROM json_each(:reports) CROSS JOIN tasks
            WHERE seq = json_extract(value, '$.seq') AND token = json_extract(value, '$.token')
                AND node IS NOT NULL""",
            reports=as_json(batch.reports),
        )

    def _settle(self, outcomes: list[Outcome]) -> None:
        if unsuccessful := [each for each in outcomes if each.ending not in (None, "succeeded")]:
            self._run(
                f"""{_OUTCOMES} INSERT INTO attempts
                SELECT tasks.seq, attempt, started_at, :now, ending, outcome.cleanup,
                    outcome.error, traceback
                FROM outcome CROSS JOIN tasks WHERE {_CLAIM_IS_CURRENT}""",
                outcomes=as_json(unsuccessful),
            )
        self._run(
            f"""{_OUTCOMES} UPDATE tasks SET
                state = iif(tasks.state = 'Cancelling' AND outcome.state <> 'Succeeded',
                    'Cancelled', outcome.state),
                ended_at = iif(tasks.state = 'Cancelling' OR outcome.state <> 'Queued', :now, NULL),
                node = NULL,
                hold = delay IS NOT NULL,
                run_at = coalesce(:now + delay, run_at),
                attempt = attempt - (ending IS NULL),
                failures = failures + (ending IS 'failed' OR ending IS 'timeout'),
                crashes = crashes + (ending IS 'crashed'),
                cleanup = coalesce(outcome.cleanup, tasks.cleanup),
                error = outcome.error,
                result = outcome.result
            FROM outcome WHERE {_CLAIM_IS_CURRENT}
                AND tasks.seq IN (SELECT seq FROM outcome)""",
            outcomes=as_json(outcomes),
        )

    def _retry(self, batch: Batch) -> None:
        retried = self._run(
            """UPDATE tasks SET state = 'Queued', hold = iif(key IS NULL, 0, 2), run_at = :now,
                ended_at = NULL, error = NULL, failures = 0, crashes = 0
            WHERE id IN (SELECT value FROM json_each(:ids)) AND +state IN ('Failed', 'Cancelled')
            RETURNING id""",
            ids=as_json(batch.retries),
        )
        self._receipt.retried = {task_id for (task_id,) in retried}

    def _admit(self, batch: Batch) -> int | None:
        """Returns the sequence number that the admitted tasks come after, if there are any."""
        inserted = self._run(
            """INSERT INTO tasks (id, kind, input, note, priority, key, hold, accepted_at, run_at)
            WITH item AS MATERIALIZED (SELECT value FROM json_each(:submissions)),
            new AS (
                SELECT value, json_extract(value, '$.key') AS key, max(
                    :now + coalesce(json_extract(value, '$.delay'), 0),
                    coalesce(json_extract(value, '$.run_at'), 0)
                ) AS run_at
                FROM item
            )
            SELECT json_extract(value, '$.id'), json_extract(value, '$.draft.kind'),
                json_extract(value, '$.draft.input'), json_extract(value, '$.note'),
                coalesce(json_extract(value, '$.priority'), 0), key,
                iif(key IS NULL, run_at > :now, 2), :now, run_at
            FROM new
            WHERE NOT EXISTS (SELECT 1 FROM tasks WHERE id = json_extract(value, '$.id'))
            LIMIT (
                SELECT max(:capacity - coalesce(sum(tasks), 0), 0)
                FROM counts WHERE state = 'Queued'
            )""",
            submissions=as_json(batch.submissions),
            capacity=batch.capacity,
        )
        return (inserted.lastrowid or 0) - inserted.rowcount if inserted.rowcount else None

    def _find_known(self, batch: Batch) -> None:
        admitted = self._receipt.admitted
        self._receipt.known = self._read(
            """SELECT json_group_array(id) FROM tasks
            WHERE id IN (SELECT value FROM json_each(:ids))""",
            set[str],
            ids=as_json([new.id for new in batch.submissions if new.id not in admitted]),
        )

    def _cancel(self, batch: Batch) -> None:
        self._run(
            """UPDATE tasks SET state = iif(state = 'Queued', 'Cancelled', 'Cancelling'),
                ended_at = iif(state = 'Queued', :now, NULL), error = NULL
            WHERE id IN (SELECT value FROM json_each(:ids)) AND +state IN ('Queued', 'Running')""",
            ids=as_json(batch.cancels),
        )

    def _survey(self, last_old_seq: int | None) -> list[_Opening]:
        survey: _Survey = self._read(_SURVEY, _Survey, last_old_seq=last_old_seq)
        if survey.due_at is not None and survey.due_at <= self._now:
            self._release_due()
            survey = self._read(_SURVEY, _Survey, last_old_seq=last_old_seq)
        receipt = self._receipt
        receipt.admitted, receipt.waits = survey.admitted, survey.waits
        receipt.cancelling, receipt.due_at = survey.cancelling, survey.due_at
        return survey.openings

    def _release_due(self) -> None:
        self._run(
            """UPDATE tasks SET hold = 0 WHERE seq IN (
                SELECT seq FROM tasks INDEXED BY tasks_delayed
                WHERE state = 'Queued' AND hold = 1 AND run_at <= :now ORDER BY run_at LIMIT 10000
            )"""
        )
        self._run("DELETE FROM starts WHERE frees_at <= :now")

    def _claim(self, openings: list[_Opening], slots: int, process_slots: int) -> None:
        in_process: list[list[int]] = []
        in_worker_process: list[list[int]] = []
        for each in openings:
            room = min(n for n in (slots, each.limit_room, each.rate_room) if n is not None)
            if room > 0:
                ready = self._read(_READY, kind=each.kind, room=room)
                (in_worker_process if each.process else in_process).extend(ready)
        chosen = sorted(in_process + sorted(in_worker_process)[:process_slots])[:slots]
        if not chosen:
            return

        seqs = as_json([seq for _, seq in chosen])
        self._run(
            """UPDATE tasks SET state = 'Running', node = :node, token = token + 1,
                attempt = attempt + 1, started_at = :now, error = NULL
            WHERE seq IN (SELECT value FROM json_each(:seqs))""",
            seqs=seqs,
        )
        self._receipt.claims = self._read(
            """SELECT json_group_array(json_object('seq', seq, 'token', token, 'id', tasks.id,
                'kind', kind, 'input', input, 'attempt', attempt, 'failures', failures))
            FROM json_each(:seqs) CROSS JOIN tasks WHERE seq = value""",
            list[Claim],
            seqs=seqs,
        )
        for each in openings:
            if each.period is not None:
                self._count_starts(each.kind, each.period)

    def _count_starts(self, kind: str, period: int) -> None:
        receipt, frees_at = self._receipt, self._now + period
        if started := sum(claim.kind == kind for claim in receipt.claims):
            self._run(
                """INSERT INTO starts SELECT :kind, before + 1, before + :started, :frees_at FROM (
                    SELECT coalesce(
                        (SELECT last FROM starts WHERE kind = :kind ORDER BY first DESC LIMIT 1), 0
                    ) AS before
                )""",
                kind=kind,
                started=started,
                frees_at=frees_at,
            )
            receipt.due_at = min(receipt.due_at or frees_at, frees_at)

    def _prune(self, retention: int) -> None:
        self._receipt.pruned = self._run(
            """DELETE FROM tasks WHERE seq IN (
                SELECT seq FROM tasks WHERE ended_at <= :now - :retention LIMIT :limit
            )""",
            retention=retention,
            limit=PRUNE_BATCH,
        ).rowcount

    def _list_held(self) -> None:
        self._receipt.held = self._read(
            """SELECT json_group_array(json_array(seq, token)) FROM tasks
            WHERE state IN ('Running', 'Cancelling') AND node = :node""",
            list[tuple[int, int]],
        )
