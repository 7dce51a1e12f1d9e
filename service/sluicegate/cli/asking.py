"""What the commands that ask a running service share: options, errors, and following a task."""

import functools
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import Queue
from threading import Thread
from typing import TYPE_CHECKING, Any, TypeVar

import click
from msgspec import to_builtins

from sluicegate.cli import display
from sluicegate.cli.exits import Exit, Failure, failure_for
from sluicegate.errors import OutcomeUnknown, SluicegateError
from sluicegate.models.tasks import Chunk, Task, TaskId, TaskState

if TYPE_CHECKING:
    from sluicegate.client import Client

T = TypeVar("T")

LOCAL_URL = "http://127.0.0.1:8000"
PATIENCE = 2  # short, as the usual cause is a wrong address or a service that was never started
FOLLOWING_PATIENCE = 60  # long enough for a restart

ENDINGS = {TaskState.FAILED: Exit.FAILED, TaskState.CANCELLED: Exit.CANCELLED}


@dataclass(frozen=True)
class Call:
    """The options that these commands share."""

    url: str
    token: str | None
    patience: float | None
    as_json: bool

    def connect(self, default_patience: float = PATIENCE) -> "Client":
        from sluicegate.client import Client  # here, so that `serve` never imports it

        patience = default_patience if self.patience is None else self.patience
        try:
            client = Client(self.url, token=self.token, patience=patience)
        except ValueError as error:
            raise Failure(f"--{error}") from None
        return click.get_current_context().with_resource(client)

    def print(self, task: Task, **extra: object) -> None:
        text = (
            display.json_line(to_builtins(task) | extra) if self.as_json else display.details(task)
        )
        click.echo(text)

    def print_all(
        self, found: Sequence[T], row: Callable[[T], dict[str, str]], if_none: str = ""
    ) -> None:
        if self.as_json:
            for each in found:
                click.echo(display.json_line(each))
        elif found:
            rows = [row(each) for each in found]
            cells = {name: [display.printable(each[name]) for each in rows] for name in rows[0]}
            click.echo(display.columns(**cells))
        else:
            click.echo(if_none, err=True)

    def follow(self, task_id: TaskId, *, each_as_json: bool = False, **extra: object) -> Exit:
        client = self.connect(FOLLOWING_PATIENCE)
        # With --json every line is a task, as scripts expect.
        output = () if self.as_json else _output(client, task_id)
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
    except SluicegateError as error:  # As a refusal, it would invite a second submit.
        raise Failure(
            f"lost sight of the task; see `sluicegate {name} {shlex.quote(task_id)}` ({error})",
            Exit.END_NOT_SEEN,
        ) from None


@contextmanager
def if_service_has_trees() -> Iterator[None]:
    """An older service lacks their routes, and the client has no named error for that."""
    try:
        yield
    except SluicegateError as error:
        if type(error) is not SluicegateError:
            raise


def _output(client: "Client", task_id: TaskId) -> Iterator[Chunk]:
    with if_service_has_trees():
        yield from client.output(task_id)


def _merged(*sources: Iterable[Task | Chunk]) -> Iterator[Task | Chunk]:
    """The items of all, as they come. Each is read in a thread that does not hold up an exit."""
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


def command(name: str) -> Callable[[Callable[..., Exit | None]], click.Command]:
    def declare(function: Callable[..., Exit | None]) -> click.Command:
        @functools.wraps(function)
        def run(
            url: str, token: str | None, patience: float | None, as_json: bool, **rest: Any
        ) -> None:
            try:
                sys.exit(int(function(Call(url, token, patience, as_json), **rest) or Exit.OK))
            except SluicegateError as error:
                raise failure_for(error) from None
            except KeyboardInterrupt:
                raise Failure("interrupted; that cancels no task", Exit.INTERRUPTED) from None

        declared = click.command(name)(run)
        declared.params += [
            _setting("url", "The service, with its prefix.", default=LOCAL_URL, show_default=True),
            _setting("token", "The service's bearer token."),
            _setting(
                "patience",
                f"Keep trying this long: {PATIENCE}, or {FOLLOWING_PATIENCE} while following.",
                type=float,
                metavar="SECONDS",
            ),
            click.Option(
                ["--json", "as_json"], is_flag=True, help="Print each item as a line of JSON."
            ),
        ]
        return declared

    return declare


def _setting(name: str, help: str, **details: Any) -> click.Option:
    variable = f"SLUICEGATE_{name.upper()}"
    return click.Option([f"--{name}"], envvar=variable, show_envvar=True, help=help, **details)


id_argument = click.argument("task_id", metavar="ID")
watch_option = click.option(
    "--watch", is_flag=True, help="Then follow it to its end, as watch does."
)
