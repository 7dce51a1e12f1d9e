"""What the commands that call a running service share: flags, errors, and following a task."""

import functools
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Queue
from threading import Thread
from typing import TYPE_CHECKING, Any, TypeVar

import click
from msgspec import to_builtins

from sluicegate.cli import display
from sluicegate.cli.exits import Exit, Failure, failure_for
from sluicegate.cli.flags import flag
from sluicegate.errors import OutcomeUnknown, SluicegateError
from sluicegate.models.tasks import Chunk, Step, Task, TaskId, TaskState

if TYPE_CHECKING:
    from sluicegate.client import Client

T = TypeVar("T")

LOCAL_URL = "http://127.0.0.1:8000"
PATIENCE = 2  # Seconds. A failure usually means a wrong address, or a service that is not up.
FOLLOWING_PATIENCE = 60  # A minute outlasts a restart.

ENDINGS = {TaskState.FAILED: Exit.FAILED, TaskState.CANCELLED: Exit.CANCELLED}


@dataclass(frozen=True)
class Remote:
    """The service that a command calls, and how its answers are printed."""

    url: str
    token: str | None
    patience: float | None
    as_json: bool

    def connect(self, default_patience: float = PATIENCE) -> "Client":
        from sluicegate.client import Client  # `serve` never needs to import the client.

        patience = default_patience if self.patience is None else self.patience
        try:
            client = Client(self.url, token=self.token, patience=patience)
        except ValueError as error:
            raise Failure(f"--{error}") from None
        return click.get_current_context().with_resource(client)

    def connect_to_follow(self, task_id: TaskId) -> "Client":
        """A patient client, once a first request has shown that the address is right."""
        self.connect().get(task_id)
        return self.connect(FOLLOWING_PATIENCE)

    def print(self, task: Task, **extra: object) -> None:
        if self.as_json:
            click.echo(display.json_line(to_builtins(task) | extra))
            return
        steps: Sequence[Step] = ()
        if display.may_count_children(task):
            with suppress(SluicegateError):  # A caller that may cancel need not be allowed to read.
                steps = self.connect().steps(task.id)
        click.echo(display.details(task, steps))

    def print_all(
        self, found: Sequence[T], row: Callable[[T], dict[str, str]], if_none: str = ""
    ) -> None:
        if self.as_json:
            for each in found:
                click.echo(display.json_line(each))
        elif found:
            click.echo(display.table([row(each) for each in found]))
        else:
            click.echo(if_none, err=True)

    def print_submitted(self, task: Task, *, accepted: bool, watch: bool) -> Exit:
        if watch:
            return self.follow(task.id, accepted=accepted)
        if self.as_json:
            self.print(task, accepted=accepted)
        else:
            click.echo(display.printable(task.id))
        return Exit.OK

    def follow(self, task_id: TaskId, *, each_as_json: bool = False, **extra: object) -> Exit:
        client = self.connect(FOLLOWING_PATIENCE)
        # With --json every line is a task, as scripts expect.
        output = () if self.as_json else client.output(task_id)
        with following("watch", task_id), display.progress_bar() as draw:
            for item in _merged(client.watch(task_id), output):
                if isinstance(item, Chunk):
                    draw(item)
                elif not (task := item).done and (each_as_json or not self.as_json):
                    (self.print if each_as_json else draw)(task)
        self.print(task, **extra)
        return ENDINGS.get(task.state, Exit.OK)


@contextmanager
def if_in_doubt(advice: str) -> Iterator[None]:
    """Says how to repeat a write harmlessly, when its answer is lost or is not waited for."""
    try:
        yield
    except OutcomeUnknown as error:
        raise Failure(f"{advice} ({error})", Exit.OUTCOME_UNKNOWN) from None
    except KeyboardInterrupt:
        raise Failure(f"{advice} (interrupted)", Exit.INTERRUPTED) from None


@contextmanager
def following(name: str, task_id: TaskId) -> Iterator[None]:
    try:
        yield
    except SluicegateError as error:  # Its own exit code would invite a second submit.
        raise Failure(
            f"lost sight of the task; see `sluicegate {name} {shlex.quote(task_id)}` ({error})",
            Exit.END_NOT_SEEN,
        ) from None


def _merged(*sources: Iterable[Task | Chunk]) -> Iterator[Task | Chunk]:
    """The items of all sources, as they come. Each source is read in a daemon thread."""
    arrivals: Queue[Task | Chunk | Exception | None] = Queue(len(sources))

    def read(source: Iterable[Task | Chunk]) -> None:
        try:
            for item in source:
                arrivals.put(item)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    for source in sources:
        Thread(target=read, args=[source], daemon=True).start()
    for _ in sources:
        while (item := arrivals.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item


_SHARED_FLAGS = (
    flag(
        "url",
        "The service, with its prefix.",
        has_variable=True,
        default=LOCAL_URL,
        show_default=True,
    ),
    flag("token", "The service's bearer token.", has_variable=True),
    flag(
        "patience",
        f"Keep trying this long: {PATIENCE}, or {FOLLOWING_PATIENCE} while following.",
        has_variable=True,
        type=float,
        metavar="SECONDS",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print each item as a line of JSON."),
)


def command(name: str) -> Callable[[Callable[..., Exit | None]], click.Command]:
    """Declares a command whose function takes a `Remote` first, and may return an exit code."""

    def declare(function: Callable[..., Exit | None]) -> click.Command:
        @functools.wraps(function)
        def run(
            url: str, token: str | None, patience: float | None, as_json: bool, **rest: Any
        ) -> None:
            try:
                sys.exit(int(function(Remote(url, token, patience, as_json), **rest) or Exit.OK))
            except SluicegateError as error:
                raise failure_for(error) from None
            except KeyboardInterrupt:
                raise Failure("interrupted; that cancels no task", Exit.INTERRUPTED) from None

        declared = click.command(name)(run)
        for add_to in _SHARED_FLAGS:  # Added last, they come after the command's own in its help.
            add_to(declared)
        return declared

    return declare


id_argument = click.argument("task_id", metavar="ID")
watch_option = click.option(
    "--watch", is_flag=True, help="Then follow it to its end, as watch does."
)
