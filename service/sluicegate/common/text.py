"""Text from handlers, made fit to store."""


def storable_text(text: str, limit: int) -> str:
    """Any text, shortened in the middle to `limit` characters and valid as UTF-8."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
