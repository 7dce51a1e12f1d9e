"""What an agent's model calls take of their quotas: an estimate first, and then the real usage."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic_ai import ModelMessage, ModelResponse, RequestUsage, TextContent
from pydantic_ai.exceptions import UserError

from sluicegate import Context, DoNotRetry, step

CHARACTERS_PER_TOKEN = 4

Used = Mapping[str, float | Callable[[RequestUsage], float]]


class Quotas:
    def __init__(self, uses: Any, used: Used | None) -> None:
        step(uses=uses)  # A bad option is refused here, and not at the first call.
        names = [uses] if isinstance(uses, str) else uses or ()
        self._uses = dict(uses) if isinstance(uses, Mapping) else dict.fromkeys(names, _estimate)
        self._used = dict(used or {})
        if unknown := self._used.keys() - self._uses.keys():
            raise ValueError(f"`used` names the quota {min(unknown)!r}, which is not in `uses`")
        step(uses=self._used)  # It has the same form.

    @property
    def first(self) -> str | None:
        """Every model call takes all of the quotas, so holding this one holds them all back."""
        return next(iter(self._uses), None)

    def uses(self, messages: list[ModelMessage]) -> dict[str, Any]:
        """The `uses` of one call's step. A replay estimates nothing."""
        return {
            quota: partial(_ignoring_arguments, each, messages) if callable(each) else each
            for quota, each in self._uses.items()
        }

    def correct(self, ctx: Context, response: ModelResponse) -> None:
        """Replaces each estimate by the real usage. If the provider reports none, it stands.

        A suspended response counts as it is, since its usage comes with the last poll.
        """
        for quota in self._uses:
            if (used := self._used.get(quota)) is not None:
                ctx.used(quota, used(response.usage) if callable(used) else used)
            elif response.usage.total_tokens or response.state == "suspended":
                ctx.used(quota, response.usage.total_tokens)

    def check_step(self) -> None:
        """An agent inside a step cannot wait, so that step must have taken the quotas for it."""
        try:
            step(lambda: None, uses=list(self._uses))()
        except DoNotRetry as error:
            raise UserError(
                f"an agent that runs inside a step would not wait for the quota {self.first!r}:"
                " run it in the handler or in a tool that has durable=False, or give that step"
                " the same quotas in `uses`"
            ) from error


def _ignoring_arguments(estimate: Any, messages: list[ModelMessage], *_: object) -> Any:
    return estimate(messages)


def _estimate(messages: list[ModelMessage]) -> float:
    """Goes by the text alone, since the size of an image says little about its tokens."""
    texts = [getattr(messages[-1], "instructions", None)] if messages else []
    for part in (part for message in messages for part in message.parts):
        texts.append(getattr(part, "content", None) or getattr(part, "args", None))
    return max(1, _length(texts) / CHARACTERS_PER_TOKEN)


def _length(value: object) -> int:
    match value:
        case str(text) | TextContent(content=text):
            return len(text)
        case dict():
            return _length([*value, *value.values()])
        case list() | tuple():
            return sum(map(_length, value))
    return 0
