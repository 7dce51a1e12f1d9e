"""The work that clients ask for, and the settings that every node runs it under."""

from msgspec import Struct

# A node that is cut off stops its work after half of NODE_TIMEOUT. KILL_AFTER and every ordinary
# cleanup fit into the other half, with room for a loaded machine.
NODE_TIMEOUT = 4.0
# A node that is alive but silent keeps its tasks for this long. One that cannot write stops its
# work half of NODE_TIMEOUT sooner. A busy spell, and a slow heartbeat before it, must fit in that.
HANG_TIMEOUT = 2.5 * NODE_TIMEOUT
KILL_AFTER = 0.5
GRACE = 0.3
TIMEOUT = 0.15
LIMIT = 3
FOREVER = 600.0
SIGNAL = "go"
GROUP_LIMIT = 4
GROUP_CAPACITY = 30
RATE = (3, 0.5)  # This is the rate of the kind "rated".
SAY, BYE = "say", "bye"
STEP_RETRIES = 2
QUOTA_LIMIT = 2
RETENTION = 45.0
# A write that got no answer may still be made this much later, as when a freeze ends.
LATE_WRITE = HANG_TIMEOUT + NODE_TIMEOUT
POISON = "poison"  # The store is made to reject any value that contains this word.


class Step(Struct, frozen=True, omit_defaults=True):
    """What one attempt does. A task's input is a list of these; later attempts just succeed."""

    work: float = 0
    cleanup: float = 0
    fails: bool = False
    stubborn: bool = False  # It returns its result even when it is interrupted.
    cleans_until_stopped: bool = False  # The first interruption finds it in its cleanup.


class Plan(Struct, frozen=True, omit_defaults=True):
    """What one task of a tree does, in this order, after an undo and a step of its own."""

    children: "list[Plan]" = []  # Each is spawned.
    leaves: list[list[Step]] = []  # These are the inputs of a map.
    awaits_children: bool = True
    cancels_a_child: bool = False
    delay: float = 0
    receives: bool = False  # It waits for the signal SIGNAL, for ever.
    fails: bool = False
    freezes: bool = False  # Before anything else, its first attempt sends its node SIGSTOP.


class Family(Struct, frozen=True, omit_defaults=True):
    """What a parent with retries does: a step, a spawn for each leaf, and a wait for them all."""

    leaves: list[list[Step]] = []
    leaf_kind: str = "leaf"
    failures: int = 0  # So many of its first attempts fail.
    fails_early: bool = True  # They fail before the wait, while their children run.


class Order(Struct, frozen=True, omit_defaults=True):
    """A transaction that stores a row and submits a task."""

    work: float = 0  # It stays open for this long.
    commits: bool = True


class Chat(Struct, frozen=True):
    """A conversation, which goes on until a message ends with BYE."""

    turns: int  # It restarts after so many.
    heard: list[str] = []  # The messages that it took before its last restart.


class Spell(Struct, frozen=True):
    """How long a handler keeps one node busy. On another node, or too late, it returns at once."""

    node: str
    seconds: float
    begins_by: float


class Write(Struct, frozen=True):
    """A value that a handler gives to the store, as its "result", a "step" or an "emit"."""

    where: str
    is_bad: bool


def needs_a_process(kind):
    return "process" in kind
