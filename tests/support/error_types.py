"""Types of errors that are hard to store and to find. Every release can import this."""

from tests.support.servers import listening

TYPES = [
    "Plain",
    'Say"no',
    'Say"yes',
    "Say\\",
    'Say\\"',
    "C:\\u0000\\new",
    "two\nlines\t\x01\x7f\u2028.",
    "Größe文😀",
    "L" * 200,
    "L" * 200 + "a",
    "L" * 200 + "b",
    "".join(map(chr, range(0x4E00, 0x4E00 + 1999))),
]


async def fail_as(name):
    raise type(name, (Exception,), {})('a "message" with \0 and \\')


async def assert_each_type_is_found(service):
    """Each type has the Failed task `ends` and the Queued task `waits`, with its number."""
    async with listening(service.app) as http:
        groups = (await http.get("/overview/failures")).json()["groups"]
        assert sorted((each["error"], each["count"]) for each in groups) == [
            (name, 1) for name in sorted(TYPES)
        ]
        for number, name in enumerate(TYPES):
            page = (await http.get("/tasks", params={"error": name})).json()
            assert {task["id"] for task in page["tasks"]} == {f"ends{number}", f"waits{number}"}
            assert await service.count(error=type(name, (Exception,), {})) == 2
            assert await service.delete_many(error=name) == 1
            assert await service.cancel_many(error=name) == 1
