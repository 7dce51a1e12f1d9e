"""What a handler is in the middle of, as CPython and asyncio show it.

No public API says that a task is in a `finally` block, or what it waits for. All our knowledge of
CPython and of asyncio's private names is here and in `bytecode.py`, so a new Python can break only
those. Where a wait is not recognised, the answer is that the task is at work, which is always safe.
"""

import asyncio
import concurrent.futures
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile, zip_longest
from types import CodeType, FrameType, MethodType
from typing import Any, Literal

from sluicegate.runtime.bytecode import blocks_of

# These exits wait for work to finish, so they are ordinary waits and not cleanups.
_GROUP_EXITS = {"TaskGroup.__aexit__", "TaskGroup._aexit", "Executor.__exit__", "Popen.__exit__"}
_EXITS = {"__aexit__", "__exit__"}
_CALLERS_OF_HANDLERS = {"sluicegate.execution.invocation", "sluicegate.durable.branches"}
_OURS = tuple(f"sluicegate.{each}" for each in ("execution.", "durable.", "ownership.", "context"))
_WRAPPERS = {
    "async_generator_asend",
    "async_generator_athrow",
    "anext_awaitable",
    "coroutine_wrapper",
}
# The tasks of one Pydantic AI run hand work to each other, through events, in these modules.
_AGENT_RUN = {
    "pydantic_ai._agent_graph",
    "pydantic_ai._tool_execution",
    "pydantic_ai.agent",
    "pydantic_ai.agent.abstract",
    "pydantic_ai.capabilities.process_event_stream",
    "pydantic_graph.graph_builder",
}
_LOCKS = (asyncio.Lock, asyncio.Semaphore)
_DURABLE_WAITS = {"Calls._named", "Calls._back_off", "Calls._hold"}
_TIMEOUTS = {"timeout", "timeout_at", "wait_for", "wait", "fail_after", "move_on_after"}
_STDLIB = os.path.dirname(os.__file__)


def frames_of(coroutine: Any) -> list[FrameType]:
    """The frames of a suspended coroutine, the outermost first."""
    return [frame for _, frame in _chain(coroutine)]


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """The running frames from the handler's own down to this one."""
    frames = []
    while frame and _module(frame) not in _CALLERS_OF_HANDLERS:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def variables() -> list[tuple[str, Any]]:
    """The local variables of the user's frames in `stack_of`. Every step asks, so it is quick."""
    found: list[tuple[str, Any]] = []
    frame: FrameType | None = sys._getframe(2)
    while frame and (module := frame.f_globals.get("__name__", "")) not in _CALLERS_OF_HANDLERS:
        if not module.startswith("sluicegate."):
            found += frame.f_locals.items()
        frame = frame.f_back
    return found


def is_cleaning_up(frames: list[FrameType], *, is_waiting: bool = False) -> bool:
    """Whether any of the user's frames is in a cleanup.

    That is a `finally` block, the exit of a `with` block, or an `except` block that must end by
    raising. Such an `except` block does not count during a durable wait, or during a sleep just
    before its `raise`. Pass `is_waiting` for a durable wait that the frames do not show.
    """
    is_leaving_a_group = any(frame.f_code.co_qualname in _GROUP_EXITS for frame in frames)
    is_waiting = is_waiting or is_in_durable_wait(frames)
    for frame, inner in zip_longest(frames, frames[1:]):
        code, module, at = frame.f_code, _module(frame), frame.f_lasti
        if code.co_qualname in _GROUP_EXITS:
            return False
        if module.startswith(_OURS):
            continue
        if module == "contextlib" and inner and _module(inner) == "pydantic_ai._agent_graph":
            continue  # Pydantic AI calls an agent's tools in the exit of a block.
        if code.co_name in _EXITS and not (is_leaving_a_group and module == "contextlib"):
            return True
        if not code.co_exceptiontable:
            continue
        if frame.f_lineno in (blocks := blocks_of(code)).finally_lines:
            return True
        is_raising = not is_waiting and blocks.must_raise(at)
        if is_raising and not (_is_asleep(frame) and blocks.is_followed_by_raise(at)):
            return True
    return False


def is_recovering(frames: list[FrameType]) -> bool:
    """Whether the user's code is at work in an `except` block.

    The block may be a rollback or a fallback, and nothing tells them apart. Libraries do ordinary
    I/O in theirs, as after `SSLWantReadError`, so those do not count.
    """
    users = [each for each in frames if not _module(each).startswith(_OURS)]
    own = [each for each in users if is_own(each.f_code, _module(each), _module(users[0]))]
    return (
        any(blocks_of(each.f_code).is_in_except(each.f_lasti) for each in own)
        and not is_in_durable_wait(frames)
        and not any(map(_is_asleep, users))
    )


def caught_error() -> BaseException | None:
    """The error whose `except` block is running. A `finally` would have run without it too."""
    if (error := sys.exception()) is None:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame and _module(frame).startswith(_OURS):
        frame = frame.f_back
    is_caught = any(blocks_of(each.f_code).is_in_except(each.f_lasti) for each in stack_of(frame))
    return error if is_caught else None


def is_in_durable_wait(frames: list[FrameType]) -> bool:
    return any(each.f_code.co_qualname in _DURABLE_WAITS for each in frames)


def is_installed(file: str) -> bool:
    return file.startswith(_STDLIB) or "-packages/" in file


def is_own(code: CodeType, module: str, first_module: str) -> bool:
    """Whether code is the application's: it is not installed, or is in `first_module`'s package."""
    is_in_its_package = module.partition(".")[0] == first_module.partition(".")[0]
    return is_in_its_package or not is_installed(code.co_filename)


def is_in_loop() -> bool:
    """Whether the running branch of a handler is inside a `for` or a `while`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _module(frame).startswith(_OURS):
        frame = frame.f_back
    return any(blocks_of(each.f_code).is_in_loop(each.f_lasti) for each in stack_of(frame))


def running_offsets() -> dict[int, int]:
    """Where each running function is, by the id of its code, for a later `position_of`."""
    offsets = {}
    frame: FrameType | None = sys._getframe(1)
    while frame:
        offsets[id(frame.f_code)], frame = frame.f_lasti, frame.f_back
    return offsets


def position_of(coroutine: Any, offsets: dict[int, int]) -> tuple[list[Any], list[Any]]:
    """Which timeout a coroutine began at `offsets`, and the variables of the loops around that.

    The first list has a pair for each function in the stack. It counts the names of timeouts and of
    the stack's functions: those before the offset, and all. Unlike a line number, that survives
    most edits of the code.
    """
    users = [each for each in frames_of(coroutine) if not _module(each).startswith(_OURS)]
    frames = [*takewhile(lambda frame: id(frame.f_code) in offsets, users)]
    names = _TIMEOUTS | {each.f_code.co_name for each in frames}
    mentions, values = [], []
    for frame in frames:
        if not _module(frame).startswith("asyncio."):
            blocks, offset = blocks_of(frame.f_code), offsets[id(frame.f_code)]
            found = [at < offset for at, name in blocks.names_used() if name in names]
            mentions.append((sum(found), len(found)))
            values += [frame.f_locals.get(each) for each in blocks.loop_variables(offset)]
    return mentions, values


def awaited_by(
    task: asyncio.Task[Any],
) -> list[asyncio.Future[Any]] | asyncio.Lock | asyncio.Semaphore | Literal["its_tasks"] | None:
    """What a blocked task waits for. `None` is anything else, such as a socket or a sleep."""
    waiter: asyncio.Future[Any] | None = task._fut_waiter  # type: ignore[attr-defined]
    if waiter is None or waiter.done():
        return None
    frames = frames_of(task.get_coro())
    names = [each.f_code.co_name for each in frames[-2:] if _module(each).startswith("asyncio.")]
    if "_wait_for_one" in names:  # The task is in `as_completed`.
        return "its_tasks"
    local = frames[-1].f_locals if names else {}
    if isinstance(owner := local.get("self"), _LOCKS):
        return owner
    if isinstance(owner, asyncio.TaskGroup):
        return list(owner._tasks)
    if names and waiter is local.get("waiter"):  # In `wait`, or `wait_for` before 3.12.
        return [task for each in local.get("fs") or [local["fut"]] for task in _parts(each)]
    return list(_parts(waiter))


def is_agents_handover(
    task: asyncio.Task[Any], find_parent: Callable[[], asyncio.Task[Any] | None]
) -> bool:
    """Whether a task of a Pydantic AI run waits for an event that only that run's tasks set.

    A task that is nothing but the wait belongs to the code that its parent is in.
    """
    frames = frames_of(task.get_coro())
    if not frames or frames[-1].f_code is not asyncio.Event.wait.__code__:
        return False
    owner = _innermost_caller(frames)
    if owner is None and (parent := find_parent()):
        owner = _innermost_caller(frames_of(parent.get_coro()))
    return owner in _AGENT_RUN


def is_inside(coroutine: Any, lock: object) -> bool:
    """Whether a suspended coroutine is in an `async with` block of this lock or semaphore."""
    held = (each for link, _ in _chain(coroutine) for each in gc.get_referents(link))
    return any(each is lock or (_is_method(each) and each.__self__ is lock) for each in held)


def holds_a_thread(frames: Iterable[FrameType]) -> bool:
    """Whether a local variable is a thread or a pool that may still be at work, or lists one."""
    for frame in frames:
        if not _module(frame).startswith(("sluicegate.", "asgiref.")):
            for value in frame.f_locals.values():
                if any(map(_is_at_work, value if type(value) in (list, set, dict) else [value])):
                    return True
    return False


def is_timeout(callback: Callable[..., object]) -> bool:
    """Whether a timer belongs to `timeout`, `wait_for`, `wait`, `as_completed` or anyio."""
    module = getattr(callback, "__module__", None)
    return module in ("asyncio.timeouts", "asyncio.tasks") or _is_anyio_deadline(callback)


def state_of_timeout(callback: Callable[..., object], args: tuple[Any, ...]) -> list[Any]:
    """What a timeout's callback acts on. The frame that raises its error has some of it too."""
    if isinstance(callback, MethodType):
        return [callback.__self__]
    return [*args, *(each.cell_contents for each in getattr(callback, "__closure__", None) or ())]


def variables_where_raised(error: BaseException) -> list[Any]:
    """Gives none for a frame of the user's, who may hold a timeout and raise for another cause."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_library = frames and _module(frames[-1]).startswith(("asyncio.", "anyio."))
    return [*frames[-1].f_locals.values()] if is_library else []


def firing_early(callback: Callable[..., object]) -> Callable[..., object]:
    """A timer's callback that acts whenever it is called. anyio's own checks the loop's clock."""
    if _is_anyio_deadline(callback):
        return lambda: setattr(callback.__self__, "deadline", 0)  # type: ignore[attr-defined]
    return callback


def is_sleep(callback: Callable[..., object]) -> bool:
    return callback is asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]


def arguments_of(coroutine: Any) -> list[Any]:
    """What a coroutine that has not started was called with, and what its closure holds."""
    frame = getattr(coroutine, "cr_frame", None)
    return list(frame.f_locals.values()) if frame else []


def given_to_as_completed() -> Any:
    """The awaitables that `as_completed` is making tasks of, if it has called the task factory."""
    frame: FrameType | None = sys._getframe(3)
    while frame and _module(frame).startswith("asyncio."):
        if frame.f_code.co_qualname in ("as_completed", "_AsCompletedIterator.__init__"):
            return frame.f_locals["aws" if frame.f_code.co_name == "__init__" else "fs"]
        frame = frame.f_back
    return None


def globals_of_running_module() -> dict[str, Any]:
    """The globals of the module whose top-level code has led to this call, if there is one."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals if frame else {}


def descriptors_of(loop: asyncio.AbstractEventLoop) -> Iterator[int]:
    """Those of a loop's servers, and maybe more. asyncio has a selector, and uvloop a set."""
    if selector := getattr(loop, "_selector", None):
        yield from list(selector.get_map() or ())
        return
    for member in [each for part in gc.get_referents(loop) if type(part) is set for each in part]:
        with suppress(Exception):  # The member is no server, or is closing.
            yield from [each.fileno() for each in member.sockets]


def forget_closed_loop() -> None:
    """After `asyncio.run` or `loop.close`, the next task's `get_event_loop` would be of no use."""
    local = getattr(getattr(asyncio.events, "_event_loop_policy", None), "_local", None)
    if local is not None and (local._loop is None or local._loop.is_closed()):
        vars(local).clear()


def _module(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name


def _is_asleep(frame: FrameType) -> bool:
    """Goes by the names on the frame's line, since `time.sleep` has no frame of its own."""
    return "sleep" in blocks_of(frame.f_code).names_on_line(frame.f_lasti)


def _innermost_caller(frames: list[FrameType]) -> str | None:
    """The module that has called asyncio or anyio."""
    modules = map(_module, reversed(frames))
    return next((each for each in modules if not each.startswith(("asyncio.", "anyio."))), None)


def _is_anyio_deadline(callback: object) -> bool:
    return getattr(callback, "__qualname__", None) == "CancelScope._timeout"


def _is_method(value: object) -> bool:
    return type(value).__name__ == "method"


def _is_at_work(value: Any) -> bool:
    kind = type(value)  # `isinstance` would load a lazy proxy.
    if issubclass(kind, threading.Thread):
        return bool(value.is_alive()) and value is not threading.current_thread()
    if issubclass(kind, concurrent.futures.Future):
        return not value.done()
    return issubclass(kind, concurrent.futures.ThreadPoolExecutor) and not value._shutdown


def _chain(link: Any) -> Iterator[tuple[Any, FrameType]]:
    while link is not None:
        if type(link).__name__ in _WRAPPERS:
            link = gc.get_referents(link)[0]
            continue
        for kind, inner in (("cr", "cr_await"), ("ag", "ag_await"), ("gi", "gi_yieldfrom")):
            if frame := getattr(link, f"{kind}_frame", None):
                yield link, frame
                link = getattr(link, inner)
                break
        else:
            return


def _parts(future: Any) -> Iterator[asyncio.Future[Any]]:
    """The unfinished futures that `gather` and `shield` have made this one from, or else itself."""
    if future.done():
        return
    parts = getattr(future, "_children", None)
    for callback, _ in future._callbacks or ():
        if getattr(callback, "__qualname__", "") == "shield.<locals>._outer_done_callback":
            cells = dict(zip(callback.__code__.co_freevars, callback.__closure__, strict=True))
            parts = [cells["inner"].cell_contents]
    if parts is None:
        yield future
    for part in parts or ():
        yield from _parts(part)
