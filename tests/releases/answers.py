"""Compares what two releases answered."""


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
