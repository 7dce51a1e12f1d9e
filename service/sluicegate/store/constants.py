"""The numbers in the rules of both stores. A rule's file writes one as `{NAME}`."""

from sluicegate.store.commands import Blocker

FORMAT = 2

BYTE_BUDGET = 4_000_000
"""The payloads that one commit, claim, read or prune handles. The first task always fits."""

KEPT_ATTEMPTS = 20
ATTEMPT_BYTES = 10_000  # A prune reckons this for each attempt, with its traceback.
RELEASED_AT_ONCE = 2000
FEW_LANES = 4  # With more lanes than this, a claim first looks near the first head.
REACH = 20  # It looks at this many sequence numbers for each slot.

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

IN_RULES: dict[str, object] = {
    **{name: value for name, value in globals().items() if name.isupper()},
    **{name: blocker.value for name, blocker in Blocker.__members__.items()},
}
