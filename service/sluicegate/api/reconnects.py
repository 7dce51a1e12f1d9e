"""The answer that an `EventSource` gets in place of a 503, here and from Django's view.

A browser gives up for good on any answer but a 200, and reconnects when a stream ends. So it gets a
stream that ends at once. Callers that did not ask for a stream by name still get the 503.
"""

import json

HEADERS = {"content-type": "text/event-stream", "cache-control": "no-store"}


def is_event_source(method: str, path: str, accept: str) -> bool:
    return (
        method == "GET"
        and path.endswith(("/events", "/output"))
        and accept.lower().startswith("text/event-stream")
    )


def try_again(cause: Exception) -> bytes:
    """The stream has no blank line, which would end an event and could reset `Last-Event-ID`."""
    return f": unavailable: {json.dumps(str(cause))}\nretry: 1000\n".encode()
