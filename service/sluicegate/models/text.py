"""Text from handlers, made fit to store, and its size there."""

MAX_ERROR_TEXT = 2000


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
