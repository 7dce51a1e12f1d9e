"""Makes ids, and checks the names that callers choose: ids, keys, groups, signals and steps."""

import re
from uuid import UUID

from sluicegate.errors import InvalidRequest
from sluicegate.models import machine
from sluicegate.models.numbers import whole_number
from sluicegate.models.tasks import TaskId

MAX_NAME = 200

# Unicode's spaces, and the zero-width ones that come along with pasted text.
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_IS_ORDINARY = re.compile(f"[!-~]{{1,{MAX_NAME}}}").fullmatch  # The fast path, for plain ASCII.


def new_id() -> str:
    return machine.current.new_id()


def invalid(field: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{field}: {cause}", field)


def trimmed(field: str, text: object) -> str:
    if not isinstance(text, str):
        raise invalid(field, f"must be a string, not {type(text).__name__}")
    if not (text := text.strip(_BLANKS)):
        raise invalid(field, "must not be blank")
    return text


def clean_name(field: str, text: object) -> str:
    if type(text) is str and _IS_ORDINARY(text):
        return text
    text = trimmed(field, str(text) if isinstance(text, UUID) else text)
    if len(text) > MAX_NAME:
        raise invalid(field, f"has {len(text):,} characters, over the limit of {MAX_NAME}")
    if found := _UNPRINTABLE.search(text):
        raise invalid(field, f"must not contain the control character U+{ord(found[0]):04X}")
    return text


def clean_label(field: str, label: object) -> str:
    """A key or a group. What it stands for, such as a tenant, is often known by a number."""
    number = None if type(label) is str else whole_number(label)
    return clean_name(field, label if number is None or abs(number) > 2**128 else str(number))


def clean_group(group: object) -> str:
    return clean_label("group", group)


def clean_id(text: object) -> TaskId:
    text = clean_name("id", text)
    if "/" in text:
        raise invalid("id", "must not contain '/'")
    if text in (".", ".."):
        raise invalid("id", "must not be '.' or '..'")
    return text
