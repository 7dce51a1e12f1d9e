"""One process that submits one task at a time, or inserts one plain row at a time.

It starts when a line arrives on its input, and prints how many it made in the given seconds.
"""

import sys
import time

import asyncpg
import uvloop

from .handlers import service


async def repeat(write, seconds):
    await write()
    print("ready", flush=True)
    sys.stdin.readline()
    count, deadline = 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        await write()
        count += 1
    print(count, flush=True)


async def main(role, address, seconds):
    if role == "insert":
        connection = await asyncpg.connect(address)
        return await repeat(lambda: connection.execute("INSERT INTO plain VALUES (1)"), seconds)
    service.configure(store=address, concurrency=0, capacity=10**7)
    async with service:
        await repeat(lambda: service.submit("noop", "0"), seconds)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], sys.argv[2], float(sys.argv[3])))
