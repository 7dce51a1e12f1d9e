"""Offers tasks at a fixed rate, however slowly they are answered: `URL RATE SECONDS`.

wrk cannot do this: it waits for each answer, and does not time 429s apart from 202s.
"""

import asyncio
import json
import re
import sys
import time
from collections import defaultdict
from urllib.parse import urlsplit

import uvloop

from .clients import CONNECTIONS

REQUEST = b"POST /tasks HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%s"
CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


async def flood(url, rate, seconds):
    """By status, each task's number and latency. Waiting for a free connection counts."""
    due = asyncio.Queue()
    answers = defaultdict(list)

    async def send_what_is_due():
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        while item := await due.get():
            number, since = item
            body = b'{"id":"%d","text":"%d"}' % (number, number)
            writer.write(REQUEST % (len(body), body))
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(CONTENT_LENGTH.search(head)[1]))
            answers[int(head[9:12])].append((number, time.perf_counter() - since))
        writer.close()

    async with asyncio.TaskGroup() as senders:
        for _ in range(CONNECTIONS):
            senders.create_task(send_what_is_due())
        print("flooding")
        began = time.perf_counter()
        for number in range(rate * seconds):
            while time.perf_counter() < began + number / rate:
                await asyncio.sleep(0.001)
            due.put_nowait((number, time.perf_counter()))
        for _ in range(CONNECTIONS):
            due.put_nowait(None)
    return {"seconds": time.perf_counter() - began, "answers": answers}


if __name__ == "__main__":
    url, rate, seconds = sys.argv[1:]
    print(json.dumps(uvloop.run(flood(url, int(rate), int(seconds)))))
