"""Text as the store keeps it: its size, its limits, and the notes that may follow JSON."""

MAX_ERROR_TEXT = 2000

# A stored result or signal is its JSON, and then any notes about its types, which no answer shows.
# The JSON may have line breaks of its own, but none of its lines can start with this character.
NOTES = "\n#"


def size_of(text: str | None) -> int:
    """The bytes of a text as UTF-8, which is what every stored size and byte budget counts."""
    if text is None:
        return 0
    return len(text) if text.isascii() else len(text.encode())


def storable_text(text: str, limit: int) -> str:
    """Any text, shortened in the middle to `limit` characters and valid as UTF-8."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def shown(stored: str) -> str:
    """The JSON alone. It ends with a line break if there were notes."""
    end = stored.find(NOTES)
    return stored if end < 0 else stored[: end + 1]
