"""The numbers in the rules of both stores. A rule's file writes one as `{NAME}`."""

from sluicegate.models.records import FACT_TYPES, HIDDEN_TYPES, WAIT_TYPES
from sluicegate.store import histograms
from sluicegate.store.commands import Blocker

FORMAT = 3

BYTE_BUDGET = 4_000_000
"""The payloads that one commit, claim, read or prune handles. The first task always fits."""

MAX_REPEATED_BYTES = 32_000_000  # The stored tasks that answer the duplicates of one batch.

KEPT_ATTEMPTS = 20
ATTEMPT_BYTES = 10_000  # A prune's estimate for one attempt, with its traceback and logs.
ROW_BYTES = 100  # A prune's estimate for one record, chunk or signal, besides its value.
CLEARED_AT_ONCE = 5000  # The rows of each table that a commit deletes from journals.
DESCENDANT_BYTES = 2000  # A bulk call's estimate for one task under a root.
UNDO_BYTES = 100_000  # A review's estimate for starting one undo, besides its input.
ENDING_BYTES = f"""endings.size + {ATTEMPT_BYTES} * CASE WHEN attempt > {KEPT_ATTEMPTS}
    THEN {KEPT_ATTEMPTS} WHEN state = 'Succeeded' THEN attempt - 1 ELSE attempt END"""
ADVANCED_AT_ONCE = 1000  # The delayed, staged or held tasks that one commit moves on.
EXPIRED_AT_ONCE = 250
REWOUND_AT_ONCE = 250  # The rows of each table whose times one commit corrects.
PASSED_AT_ONCE = 2000  # The kept trees, or a kind's reserved groups, that one commit steps over.
WOKEN_BY_A_HEARTBEAT = 100  # After a deploy. Each replays its past, and other work must go on.
LOOK_AHEAD = 100  # A node looks past this many due times of other kinds for one of its own.
FEW_LANES = 4  # With more lanes than this, a claim first looks near the first head.
KEPT_TURNS = 16  # A lane that has had turns at so many priorities forgets them at its next.
REACH = 20  # That first look covers this many sequence numbers for each slot.
EPOCH_FACTOR = 25  # An epoch lasts at least this many times as long as it took to begin.
MOVED_PER_EPOCH = 200  # Rows that are written again, so that a mark can pass them.
PASSED_PER_EPOCH = 50_000  # Tasks that are looked at for one with a key.
LONG_CLAIM = 10_000_000  # A new epoch moves older claims forward in their index.

# Submits that PostgreSQL stages without the lock: how many run at once, and the tasks of each.
SEATS, TASKS_PER_SEAT = 32, 16
MOST_STAGED = 200  # With this many staged, a submit takes the lock and adds them to their lanes.

# When a node dies, nobody knows which of its tasks killed it. So a task that has seen two deaths
# becomes a suspect. Its weight doubles with each further death, and a node carries only so much
# weight, which halves its company each time until the culprit dies alone.
CRASHES_OF_A_SUSPECT = 2
CRASHES_TO_RUN_ALONE = 8
SUSPECT_WEIGHT = 2**CRASHES_TO_RUN_ALONE
CRASHES_TO_FAIL_ALONE = 3
CRASHES_TO_FAIL = 10
CRASH_ERROR = (
    '{"type":"Crashed","message":"the process that ran this task died or stopped answering"}'
)

MINUTE = 60_000_000
SHORTEST_HOLD, LONGEST_HOLD = 1_000_000, 5 * MINUTE
ROLLUPS_KEPT = 24 * 60 * MINUTE
TALLIES_KEPT = 7 * 24 * 60 * MINUTE  # An outage must be shorter, or a resend could count twice.
HAS_FAILED = "outcome IN ('failed', 'timeout')"  # The attempt's own handler ended it.
IS_TIMED = "(attempt > 0 AND state <> 'Cancelled')"  # The last attempt ran to its end.
TIME_BOUNDS = histograms.BOUNDS
WAIT_BUCKET = histograms.bucket_in_sql("started_at - run_at")
RUN_BUCKET = histograms.bucket_in_sql("ended_at - started_at")
RECENT = 10 * MINUTE
LONG_WAIT = 5 * MINUTE
MOST_FAILURES = 100_000  # The status counts no more than this of one kind and error type,
MOST_TROUBLED = 20_000  # and this of the tasks that are retried, are held, or are failed undos.
LOST_NODES = 100
LOST_NODES_KEPT = 60 * MINUTE

SCHEDULE_KEY = " schedule:"  # A caller's key is trimmed, so the space keeps these out of reach.
IS_TICKING = "NOT is_paused AND origin <> 'undeclared'"
SCHEDULE_FIELDS = """'name', name, 'version', version, 'timing', timing, 'catch_up', catch_up,
    'settled_at', settled_at, 'kind', kind, 'group', group_name,
    'is_named', CAST(is_named AS integer), 'input', input, 'begins_at', begins_at, 'ran', ran,
    'priority', priority"""
UNTIL_NEXT_TICK = 10**18  # The default `catch_up`, which only the next tick cuts short.
CLOCK_SLACK = 1_000_000  # A read may see a commit that is a little later than its own time.
NO_BOUND = 2**31 - 1
LONGEST_DEBOUNCE = 10  # A task runs at most this many times its debounce after the first was sent.
SUPERSEDED_BY_A_SUBMIT = 20  # `Supersede` ends the rest of a longer backlog.
SUPERSEDED_BY = "its place was taken by "
EXPIRED_ERROR = '{"type":"Expired","message":"it did not start before it expired"}'
MAY_EXPIRE = "expires_at IS NOT NULL AND attempt = 0"
HAS_TIMER = f"(blockers & 1 <> 0 OR ({MAY_EXPIRE}))"  # As in the index `live_timed`.
HAS_DEADLINE = "deadline IS NOT NULL AND (ended_at IS NULL OR type = 'timeout')"  # `records_timed`
AWAITS_SIGNAL = "wait_reason = 'signal' AND blockers & 17 <> 0"  # As in the index `live_parked`.

QUOTA_PREFIX = "  "  # In `limits`, a quota is a kind with this in front of its name.
IS_IN_LINE = "type = 'backoff' AND digest IS NOT NULL AND ended_at IS NULL AND NOT is_void"
OFFERED_AT_ONCE = 100
MOST_OFFERS = 1000  # Those of one quota that have yet to be taken.
OFFER_LASTS = 10_000_000
STARTS_SOON = "('worker', 'limit', 'rate')"  # A task that waits only for these gets an offer.

TASKS_IN_A_TREE = 100_000
LEVELS_IN_A_TREE = 32
UNREAD_SIGNALS = 1000
LAST_SEQ = 2**62
CHUNKS_DROPPED_AT_ONCE = 10_000
KEPT_SIGNALS = 1000  # A restart keeps at least this many of those taken, so resends are known.

# A live task's `state` is finer than the one that callers see. Each has a count in its lane:
#
#   Queued, QueuedChild   It has not started this attempt. Only a root takes a slot of `capacity`.
#   Running, Cancelling   A node has it.
#   Waiting               A root waits for its children or undos, and takes a slot of `capacity`.
#   Sleeping              A root waits for a signal or a time, within `waiting_capacity`.
#   WaitingChild          A child waits for any of those.
#   Unwinding             It has been cancelled, and no node has it.
SHOWN_STATE = """CASE live.state WHEN 'QueuedChild' THEN 'Queued' WHEN 'Unwinding' THEN 'Cancelling'
    WHEN 'Waiting' THEN 'Running' WHEN 'Sleeping' THEN 'Running' WHEN 'WaitingChild' THEN 'Running'
    ELSE live.state END"""
QUEUED = "('Queued', 'QueuedChild')"
CLAIMED = "('Running', 'Cancelling')"
CANCELLED = "('Cancelling', 'Unwinding')"
IN_CAPACITY = "('Queued', 'Waiting')"
ENDED = "('Succeeded', 'Failed', 'Cancelled')"
# PostgreSQL would take "node IS NOT NULL" for a reason to search the index of claims.
IS_CLAIMED = f"live.state IN {CLAIMED}"
# `is_ahead` stays set once the claim is over, so it counts only while the task is claimed.
IS_AHEAD = f"(is_ahead AND {IS_CLAIMED})"
MAY_GO_AHEAD = "(attempt = 0 AND expires_at IS NULL)"
CLEANUP_RANK = (
    "CASE cleanup WHEN 'finished' THEN 1 WHEN 'killed' THEN 2 WHEN 'unknown' THEN 3 ELSE 0 END"
)
FACTS, WAITS = str(FACT_TYPES), str(WAIT_TYPES)
CHILDREN_ARE_DONE = "unfinished = 0 AND (spawned = total OR (has_failed AND fails_fast))"
IS_RETRIED_STEP = "type = 'backoff' AND NOT is_void AND has_failed AND NOT is_given_up"

# A retry by hand takes a task that was held, even if its next try is due.
WAS_JUST_HELD = "held_claim = claim AND node IS NULL AND verdict IS NULL"
IS_BEING_TRIED = "held_claim = claim - 1 AND state = 'Running'"
IS_VISIBLE = f"type NOT IN {tuple(sorted(HIDDEN_TYPES))}"
# A record from before a retry's new input belongs to every version: see `records.EVERY_VERSION`.
RECORD_VERSION = "CASE WHEN place <= new_input_at AND type <> 'receive' THEN '' ELSE version END"

# No park says what a claimed task waits for, so its pending records do. They are ranked as in
# `ownership/journal.py`, and chosen as in the index `records_pending`.
MAY_WAIT_IN_MEMORY = "live.state = 'Running' AND has_journal"
FIRST_WAIT = """WHERE seq = tasks.seq AND ended_at IS NULL
    AND type IN ('receive', 'map', 'delay', 'backoff') AND NOT is_void
    ORDER BY type <> 'receive', type <> 'map', type <> 'backoff' OR digest IS NULL, place LIMIT 1"""
RECORD_REASON = f"""CASE WHEN type = 'receive' THEN 'signal' WHEN type = 'map' THEN 'children'
    WHEN {IS_IN_LINE} THEN 'quota' ELSE 'time' END"""
RECORD_DETAIL = f"CASE WHEN {IS_IN_LINE} THEN digest ELSE name END"

# A row of the view `snapshots` as `rows.read_task` takes it.
SNAPSHOT_FIELDS = """true, seq, id, kind, state, blockers, waits_for, priority, key, attempt,
    cleanup, progress, error, accepted_at, run_at, started_at, ended_at, size, is_named, meta,
    note, input, result, parent, is_undo, wait_reason, wait_detail, undo, chunks, group_name,
    first_input, first_is_named, restarts"""

STEP_REFUSED = "SG001"  # The SQLSTATE with which a rule refuses a handler's own transaction.
ANOTHER_DATABASE = "it needs the store's own PostgreSQL database, and begin is for another"

IN_RULES: dict[str, object] = {
    **{name: value for name, value in globals().items() if name.isupper()},
    **{name: blocker.value for name, blocker in Blocker.__members__.items()},
}
