"""Each target makes one case: its input, and the call that raises if the answer is not sound."""

import asyncio
import json
import os
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from urllib.parse import quote, unquote, urlencode

from sluicegate import Context, InvalidRequest, Service, StoreError
from sluicegate.schedules.timing import Timing, read_timing
from sluicegate.store.address import is_postgres, postgres_url, sqlite_path
from sluicegate.store.postgres.address import PostgresAddress
from verification.fuzz import texts
from verification.fuzz.texts import CURSORS, FILTERS, NAMES, NUMBERS, damaged

YEAR = 365 * 86_400 * 10**6


@asynccontextmanager
async def running_service(address):
    service = Service(address)

    @service.task
    async def job(ctx: Context):
        await ctx.emit("chunk")

    async with service:
        await service.submit(job, id="done", group="acme", key="acme")
        await service.wait("done")
        await service.pause(kind=job)  # Fuzzed schedules tick, and their tasks only wait.
        yield service


def address(random):
    """It is only parsed. Nothing that it names is resolved, opened or created."""

    async def parse(text, _service):
        try:
            if is_postgres(text):
                PostgresAddress(postgres_url(text)).conninfo.encode()
            else:
                assert b"\0" not in os.fsencode(sqlite_path(text)), "no file can have this name"
        except StoreError as error:
            assert "secret" not in str(error), "the refusal shows the password"

    return partial(parse, damaged(random, texts.ADDRESSES))


def cron(random):
    async def tick(expression, zone, after, _service):
        with suppress(InvalidRequest):
            timing = Timing.checked(expression, zone, None)
            ticks = [after, *islice(timing.ticks_after(after), 3)]
            assert ticks == sorted(set(ticks)), "the ticks do not rise"
            return timing, ticks

    async def tick_and_store(*arguments):
        if found := await tick(*arguments):
            timing, (after, *ticks) = found
            assert [*islice(read_timing(timing.stored).ticks_after(after), 3)] == ticks

    zone = damaged(random, texts.ZONES) if random.random() < 0.3 else "UTC"
    after = random.randrange(55 * YEAR, 70 * YEAR)
    return partial(tick_and_store, damaged(random, texts.CRONS), zone, after)


def page(random):
    paging = {"cursor": CURSORS, "limit": NUMBERS}
    path, parameters = random.choice(
        [
            ("/tasks", paging | FILTERS | {"roots": ["true"], "payloads": ["0"]}),
            ("/tasks", paging),
            ("/count", FILTERS | {"cursor": CURSORS}),
            ("/schedules", paging | {"group": NAMES}),
            ("/groups", paging),
            ("/limits", paging),
            ("/overview/history", {"span": ["hour", "day"], "kind": NAMES}),
            ("/overview/failures", {"since": texts.TIMES, "kind": NAMES}),
            ("/overview/holdups", {"fresh": ["true", "false"]}),
            ("/status", {"fresh": ["true", "false"]}),
            ("/overview/steps", {"id": NAMES}),
            ("/overview/signals", {"id": NAMES}),
            ("/overview/groups", {"search": NAMES}),
        ]
    )
    return partial(_request, "GET", path, _some(random, parameters), {}, "")


def bulk(random):
    fields = _some(random, FILTERS) | _some(random, {"cursor": CURSORS[1:2]})
    # Only tasks of schedules can match, so the streams keep theirs.
    body = json.dumps(fields | {"id_prefix": "every"})
    path = f"/bulk/{random.choice(['retry', 'cancel', 'delete'])}"
    return partial(_request, "POST", path, {}, {}, body)


def stream(random):
    task = _quoted(damaged(random, ["done"])) if random.random() < 0.3 else "done"
    path = f"/tasks/{task}{random.choice(['', '/events', '/output', '/steps', '/attempts'])}"
    headers = _some(random, {"last-event-id": texts.EVENT_IDS, "prefer": ["wait=1"]})
    query = _some(random, {"after": NUMBERS, "wait": NUMBERS})
    return partial(_request, "GET", path, query, headers, "")


def schedule(random):
    name = _quoted(damaged(random, ["every"])) if random.random() < 0.2 else "every"
    fields = _some(random, {"timezone": texts.ZONES, "group": NAMES}) | {"kind": "job"}
    numbers = _some(random, {"catch_up": NUMBERS})
    if random.random() < 0.6:
        fields["cron"] = damaged(random, texts.CRONS)
    else:
        numbers["every"] = damaged(random, NUMBERS)

    async def set_and_remove(path, body, service):
        await _request("PUT", path, {}, {}, body, service)
        await _request("GET", "/schedules", {}, {}, "", service)
        await _request("DELETE", path, {}, {}, "", service)

    return partial(set_and_remove, f"/schedules/{name}", _body(fields, numbers))


def limits(random):
    numbers = _some(random, {"limit": NUMBERS, "capacity": NUMBERS})
    if random.random() < 0.4:
        numbers["rate"] = f"[{random.choice(NUMBERS)}, {random.choice(NUMBERS)}]"

    async def set_and_submit(group, numbers, service):
        await _request("PATCH", "/limits", {}, {}, _body({"group": group}, numbers), service)
        task = json.dumps({"id": f"in {group}"[:50], "kind": "job", "group": group})
        await _request("POST", "/tasks", {}, {}, task, service)
        await _request("GET", "/tasks", {"group": group}, {}, "", service)

    return partial(set_and_submit, damaged(random, NAMES), numbers)


TARGETS = {each.__name__: each for each in (address, cron, page, bulk, stream, schedule, limits)}


def _some(random, parameters):
    names = random.sample([*parameters], random.randint(0, min(len(parameters), 2)))
    return {name: damaged(random, parameters[name]) for name in names}


def _body(fields, numbers):
    """The numbers go in as they are written."""
    return json.dumps(fields)[:-1] + "".join(f', "{k}": {v}' for k, v in numbers.items()) + "}"


def _bytes(text):
    return text.encode(errors="surrogatepass")


def _quoted(text):
    return quote(_bytes(text), safe="")


async def _request(method, path, query, headers, body, service):
    """Calls the app as a server would, with no client to tidy the request first."""
    scope = {
        "type": "http",
        "method": method,
        "scheme": "http",
        "path": unquote(path),
        "query_string": urlencode(query, errors="surrogatepass").encode(),
        "headers": [(b"host", b"localhost"), (b"content-type", b"application/json")]
        + [(name.encode(), _bytes(value)) for name, value in headers.items()],
    }
    incoming, sent = asyncio.Queue(), asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": _bytes(body)})
    await service.app(scope, incoming.get, sent.put)
    status, answer = sent.get_nowait()["status"], sent.get_nowait().get("body", b"")
    assert status < 500, f"{status} {answer}"
    if status >= 400:
        assert json.loads(answer)["detail"] and len(answer) < 20_000, "the refusal is not clear"
    assert path == "/readyz" or await _request("GET", "/readyz", {}, {}, "", service) == 200
    return status
