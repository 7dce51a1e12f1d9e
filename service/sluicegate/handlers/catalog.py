"""The handlers that a service knows, and the one place where a request is checked against them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import msgspec
from msgspec import UNSET, Raw, structs

from sluicegate.errors import InvalidRequest, SluicegateError, caught
from sluicegate.handlers import foreign
from sluicegate.handlers.handler import Handler
from sluicegate.handlers.hook_list import HookList
from sluicegate.handlers.submits import Submits
from sluicegate.models.handlers import DEFAULT_QUEUE
from sluicegate.models.names import clean_name, invalid
from sluicegate.models.quotas import MAX_QUOTAS, Quota
from sluicegate.models.submits import NewTask, TaskRequest, check_requests, new_task
from sluicegate.models.tasks import Call, TaskDraft, Work
from sluicegate.models.text import shown
from sluicegate.values.payloads import Unencodable
from sluicegate.values.results import Inexact

process_functions: dict[tuple[str, str, str], Callable[..., Any]] = {}
"""Each process handler's function, by its module, its name and its kind, for a worker to find."""


class Catalog:
    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}
        self.default: Handler | None = None
        self.quotas: dict[str, Quota] = {}
        self.hooks = HookList()
        self.adapter: foreign.Adapter | None = None
        self.declares_signals = False

    def add(self, handler: Handler) -> None:
        if handler.kind in self.handlers:
            raise ValueError(f"there is already a handler named {handler.kind!r}; see name=")
        if handler.default:
            if self.default is not None:
                raise ValueError(f"{self.default.kind!r} is already the default handler")
            self.default = handler
        self.handlers[handler.kind] = handler
        if handler.process and hasattr(function := handler.signature.function, "__qualname__"):
            process_functions[function.__module__, function.__qualname__, handler.kind] = function
        self.declares_signals |= handler.signals is not None

    def add_quota(self, quota: Quota) -> None:
        if self.quotas.get(quota.name, quota) != quota:
            raise ValueError(f"there is already a quota named {quota.name!r}, with other limits")
        if len(self.quotas.keys() | {quota.name}) > MAX_QUOTAS:
            raise ValueError(f"a service has at most {MAX_QUOTAS} quotas; limit tenants by group")
        self.quotas[quota.name] = quota

    def find(self, kind: str | Callable[..., Any] | None) -> Handler:
        if type(kind) is str and (handler := self.handlers.get(kind)):
            return handler
        if kind is None:
            if self.default is None:
                raise invalid("kind", f"is required, as no handler is the default; {self._kinds()}")
            return self.default
        if callable(kind):
            matches = self.declared_as(kind)
            if len(matches) != 1:
                cause = "has several names here" if matches else "is not a handler of this service"
                raise invalid("kind", f"{kind!r} {cause}; {self._kinds()}")
            return matches[0]
        if (handler := self.handlers.get(clean_name("kind", kind))) is None:
            raise invalid("kind", f"{kind!r} is unknown; {self._kinds()}")
        return handler

    def declared_as(self, function: Callable[..., Any]) -> list[Handler]:
        """A decorator above the declaration leaves its wrapper under the function's name."""
        if self.adapter and (own := self.adapter(function, UNSET)):
            return [self.find(cast(str, own.kind))]
        found = [each for each in self.handlers.values() if each.signature.function == function]
        if found or not hasattr(function, "__wrapped__"):
            return found
        return self.declared_as(function.__wrapped__)

    def in_queues(self, queues: frozenset[str] | None) -> list[Handler]:
        """The handlers that a node of these queues runs. A misspelt queue must not look idle."""
        known = {handler.queue for handler in self.handlers.values()} | {DEFAULT_QUEUE}
        for unknown in sorted((queues or known) - known):
            raise ValueError(
                f"no handler has the queue {unknown!r}; the queues are: {', '.join(sorted(known))}"
            )
        return [each for each in self.handlers.values() if each.queue in (queues or known)]

    def draft(
        self, work: Work | None, input: Any = UNSET, allowed: Collection[str] = ("priority",)
    ) -> TaskDraft:
        """Binds a `call`, or a handler and its input. A `Raw` input is JSON that is yet unread.

        `allowed` names the options that a foreign task may carry here.
        """
        if self.adapter and (own := self.adapter(work, input)):
            foreign.refuse_other_options(own, allowed)
            work, input = own.kind, own.input
        if type(work) is Call:
            if input is not UNSET:
                raise invalid("input", "give either a call or an input, not both")
            handler = self.find(work.handler)
            return TaskDraft(handler.kind, *handler.signature.write_call(work.args, work.kwargs))
        handler = self.find(work)  # type: ignore[arg-type]
        if type(input) is Raw:
            return TaskDraft(handler.kind, *handler.signature.accept_input(input))
        return TaskDraft(handler.kind, *handler.signature.write_input(input))

    def adapted(self, request: TaskRequest) -> TaskRequest:
        """The request, with any foreign task replaced by its kind, its input and its options."""
        own = self.adapter and self.adapter(request.kind, request.input)
        return foreign.merged(own, request) if own else request

    def for_schedule(self, work: Work | None, input: Any) -> tuple[TaskDraft, int]:
        """The draft and the priority of a schedule's runs. Only a foreign task has a priority.

        The draft has nothing from default factories, which each run calls for itself.
        """
        draft = self.draft(work, input)
        kept = self.handlers[draft.kind].signature.without_generated(draft.input, draft.is_named)
        priority = self.adapted(TaskRequest(work, input)).priority or 0
        return structs.replace(draft, input=kept), priority

    def for_run(self, draft: TaskDraft) -> TaskDraft:
        """A schedule's draft for one of its runs. Without the handler here, it stays as it is."""
        if (handler := self.handlers.get(draft.kind)) is None:
            return draft
        text = caught(Unencodable, handler.signature.with_generated, draft.input, draft.is_named)
        return structs.replace(draft, input=text) if isinstance(text, str) else draft

    def check(self, request: TaskRequest) -> NewTask:
        """What to store for a request, or `InvalidRequest` naming the field at fault."""
        request = self.adapted(request)
        return new_task(request, self.draft(request.kind, request.input))

    def prepare(self, request: TaskRequest, submits: Submits) -> NewTask:
        """`check`, for a request that is being submitted, so the hooks are called."""
        if self.adapter:
            request = self.adapted(request)
        new = new_task(request, self.draft(request.kind, request.input))
        return submits.begin(request, new) if submits.hooks else new

    def prepare_many(
        self, requests: Sequence[TaskRequest], submits: Submits
    ) -> list[NewTask | InvalidRequest]:
        check_requests(requests)
        return [caught(InvalidRequest, self.prepare, request, submits) for request in requests]

    def same_work(self, new: NewTask, stored: TaskDraft) -> bool:
        """Whether a submission repeats the task that is stored under its id.

        The texts may differ, as another version of the handler or of this code wrote the first.
        """
        draft = new.draft
        handler = self.handlers.get(stored.kind)
        if draft == stored or draft.kind != stored.kind or handler is None:
            return draft == stored
        return handler.signature.repeats(
            (draft.input, draft.is_named), (stored.input, stored.is_named)
        )

    def read_result(self, kind: str, stored: Raw | str) -> Any:
        """What a handler returned, or its plain JSON if the handler is not here.

        Raises `SluicegateError`. Its cause is an `Inexact` if no other code could read it either.
        """
        text = stored if isinstance(stored, str) else str(stored, "utf-8")
        if (handler := self.handlers.get(kind)) is None:
            return msgspec.json.decode(shown(text))
        try:
            return handler.signature.result.read(text)
        except Inexact as error:
            raise SluicegateError(
                f"the result does not fit the return type of {kind!r}, or could not be stored as"
                f" it was: result{error.path}: {error}; task.result has its JSON"
            ) from error
        except Unencodable as error:
            raise SluicegateError(
                f"the result does not fit the return type of {kind!r}: result{error.path}: {error}"
            ) from error

    def _kinds(self) -> str:
        return f"the kinds are: {', '.join(self.handlers) or '(none)'}"
