"""A stored result or signal is its JSON, and may go on with notes that no answer shows."""

# Stored JSON may have line breaks of its own, but none of its lines can start with this character.
NOTES = "\n#"


def shown(stored: str) -> str:
    """The JSON alone. It ends with a line break if there were notes."""
    end = stored.find(NOTES)
    return stored if end < 0 else stored[: end + 1]
