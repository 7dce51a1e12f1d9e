"""Runs one role of one peer: `ROLE MODULE ADDRESS OPTIONS TUNING`, until it is killed."""

import gc
import inspect
import json
import socket
import sys
from importlib import import_module

import msgspec
import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

BACKLOG = 2048


class Body(msgspec.Struct):
    id: str
    text: str


def create_app(submit):
    """The one route that the peers and the bare limit all stand behind."""
    decode, encode = msgspec.json.Decoder(Body).decode, msgspec.json.Encoder().encode

    async def accept(request):
        body = decode(await request.body())
        await submit(body.text)
        answer = encode({"id": body.id, "state": "Queued"})
        return Response(answer, 202, {"location": f"/tasks/{body.id}"}, "application/json")

    return Starlette(routes=[Route("/tasks", accept, methods=["POST"])])


async def serve(peer, address, runs):
    async with peer.producer(address, runs) as submit:
        config = uvicorn.Config(  # as `sluicegate serve` has it
            create_app(submit),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
        )
        with socket.create_server(("127.0.0.1", 0), backlog=BACKLOG) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            print(f"serving http://127.0.0.1:{listener.getsockname()[1]}")
            await uvicorn.Server(config).serve([listener])


async def fill(peer, address, count):
    await peer.fill(address, [str(number) for number in range(count)])
    print("filled")


def work(peer, address):
    return peer.work(address)


if __name__ == "__main__":
    gc.set_threshold(20_000)  # as `sluicegate serve` and `work` have it
    role, module, address, options, tuning = sys.argv[1:]
    peer = import_module(module)
    peer.TUNING.update(json.loads(tuning))
    start = {"serve": serve, "fill": fill, "work": work}[role]
    running = start(peer, address, **json.loads(options))
    if inspect.iscoroutine(running):
        uvloop.run(running)
