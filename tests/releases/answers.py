"""Compares what two releases answered."""

import msgspec


def as_json(answer):
    return msgspec.json.decode(msgspec.json.encode(answer))


def with_todays_waits(old):
    """An old answer, with each `waiting_for` put as the `waiting` that has replaced it."""
    if isinstance(old, dict):
        new = {name: with_todays_waits(old[name]) for name in old if name != "waiting_for"}
        if "waiting_for" in old:
            new.setdefault("waiting", old["waiting_for"] and {"reason": old["waiting_for"]})
        return new
    return list(map(with_todays_waits, old)) if isinstance(old, list) else old


def as_known_to(old, new):
    """`new` without the fields that `old` lacks, as a later release may add some."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: as_known_to(old[name], new[name]) for name in old if name in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_known_to, old, new))
    return new


def timeless(answer):
    """The answer without what differs from run to run. It still shows whether each was given."""
    if isinstance(answer, dict):
        return {
            name: bool(value) if name.endswith("_at") or name == "traceback" else timeless(value)
            for name, value in answer.items()
        }
    return list(map(timeless, answer)) if isinstance(answer, list) else answer
