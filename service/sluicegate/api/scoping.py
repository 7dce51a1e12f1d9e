"""Applies a caller's scope to an operation's arguments, to its answer, and to its grants."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from msgspec import UNSET
from starlette.requests import Request

from sluicegate.api import access
from sluicegate.api.operations import Arguments, Operation
from sluicegate.errors import InvalidRequest, SluicegateError
from sluicegate.models.access import (
    ACCESS_OPTIONS,
    EXPIRES,
    GRANT_LIFETIME,
    Access,
    OutOfScope,
    bounds_of,
)
from sluicegate.models.protocol import BulkOutcome, Count, IssuedGrant
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import Submission, Task, TaskPage
from sluicegate.ownership.frontend import Frontend
from sluicegate.ownership.scopes import TaskScope, issue_grant

T = TypeVar("T")


async def confined(scope: TaskScope, operation: Operation[Any], given: Arguments) -> Arguments:
    """Resolves `id` in the scope, and unseals `cursor`. Raises `TaskNotFound` for another's id."""
    if "id" in operation.parameters:
        given = given.changed(id=(await scope.find(given.id)).name)
    if (cursor := given.among(["cursor"]).get("cursor")) is not None:
        given = given.changed(cursor=await scope.unseal(cursor))
    return given


async def shown(scope: TaskScope | None, answer: T) -> T:
    """The answer as this caller may see it. Cursors are sealed, as they count others' tasks too."""
    if scope is None:
        return answer
    own: Any = answer
    match answer:
        case Task():
            [own] = await scope.shown([answer])
        case TaskPage(tasks, cursor):
            own = TaskPage(await scope.shown(tasks), cursor and await scope.seal(cursor))
        case Count(count, cursor):
            own = Count(count, cursor and await scope.seal(cursor))
        case BulkOutcome(count, cursor, first):
            own = BulkOutcome(count, cursor and await scope.seal(cursor), await scope.seal(first))
    return cast(T, own)


async def submit(
    scope: TaskScope,
    node: Frontend,
    batch: Sequence[NewTask | InvalidRequest],
    *,
    is_backfill: bool = False,
) -> list[Submission | SluicegateError]:
    answers = await node.operations.submit_many(batch, is_backfill=is_backfill)
    answers = [scope.own(each) if isinstance(each, Submission) else each for each in answers]
    tasks = iter(await scope.shown([each.task for each in answers if isinstance(each, Submission)]))
    return [
        Submission(each.accepted, next(tasks)) if isinstance(each, Submission) else each
        for each in answers
    ]


async def grant(node: Frontend, request: Request, given: Arguments) -> IssuedGrant:
    """Raises `OutOfScope` for a grant that would be wider than its granter, or outlast it."""
    own, scope = access.access_of(request), access.scope_of(request)
    granter = access.grant_of(request)
    asked = {
        name: ACCESS_OPTIONS[name].check_field(name, value)
        for name, value in given.among(ACCESS_OPTIONS).items()
    }
    for name, bound in bounds_of(own).items():
        wanted = asked.setdefault(name, bound)
        if name != "task" and not (wanted == bound if name == "group" else {*wanted} <= {*bound}):
            raise OutOfScope(f"{name}: a grant cannot be wider than the caller's own access", name)
    longest = access.longest_grant(request)
    seconds = EXPIRES.check_field("expires", given.expires) or min(GRANT_LIFETIME, longest)
    if seconds > longest:
        cause = f"a grant from this caller can last for {int(longest):,} seconds at most"
        raise OutOfScope(f"expires: {cause}", "expires")
    if scope is None:
        return await issue_grant(node.store, node.grants, Access(**asked), seconds, granter)
    tree = scope.tree
    if asked.get("task", UNSET) != own.task:
        stored = (await scope.find(asked["task"])).stored
        asked["task"], tree = stored.task.id, stored.seq
    return await node.grants.issue(Access(**asked), seconds, tree, granter)
