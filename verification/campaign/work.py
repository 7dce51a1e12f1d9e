"""The work that clients ask for, and the settings that every node runs it under."""

from msgspec import Struct

# A node that is cut off stops its work after half of NODE_TIMEOUT. KILL_AFTER and every ordinary
# cleanup fit into the other half, with room for a loaded machine.
NODE_TIMEOUT = 4.0
KILL_AFTER = 0.5
GRACE = 0.3
TIMEOUT = 0.15
LIMIT = 3
FOREVER = 600.0
SIGNAL = "go"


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
    delay: float = 0
    receives: bool = False  # It waits for the signal SIGNAL, for ever.
    fails: bool = False
