"""What a run needs to know of its task."""

from typing import Protocol

from sluicegate.models.tasks import TaskId


class Work(Protocol):
    """`input` and `meta` are JSON."""

    @property
    def id(self) -> TaskId: ...
    @property
    def input(self) -> str: ...
    @property
    def is_named(self) -> int: ...
    @property
    def meta(self) -> str | None: ...
    @property
    def group(self) -> str | None: ...
    @property
    def attempt(self) -> int: ...
    @property
    def has_journal(self) -> int: ...
