"""The blocks of a function that surround one of its instructions.

They are read from the bytecode, since a deploy may have replaced the source of running code.
"""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Literal

_Block = Literal["finally", "except", "with"]

_RAISES = {"RAISE_VARARGS", "RERAISE"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_PLAIN_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_NAME_LOADS = {"LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF"}


class Blocks:
    """Each method takes a frame's `f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        instructions = list(dis.get_instructions(code))
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self._instructions = {each.offset: each for each in instructions}
        self._next = {each.offset: following.offset for each, following in pairwise(instructions)}
        self._handler_at: dict[int, int] = {
            at: each.target for each in entries for at in range(each.start, each.end, 2)
        }
        # Each handler is known by the one that restores the exception state after it. Every
        # `finally` body has a copy that runs as a handler. Unlike the handlers of `with` and
        # `except`, that copy never tests, drops or passes on its exception.
        kinds: dict[str, _Block] = {"WITH_EXCEPT_START": "with", "POP_TOP": "except"}
        self._kinds: dict[int | None, _Block] = {
            self._handler_at.get(each.offset): kinds.get(following.opname, "finally")
            for each, following in pairwise(instructions)
            if each.opname == "PUSH_EXC_INFO"
        }
        for each in instructions:
            if each.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
                self._kinds[self._handler_at.get(each.offset)] = "except"
        self._loops = [
            range(each.argval, each.offset)
            for before, each in pairwise(instructions)
            if "JUMP_BACKWARD" in each.opname
            and not (each.opname.endswith("NO_INTERRUPT") or before.opname == "CLEANUP_THROW")
        ]
        self.finally_lines = {
            _line(each)
            for each in instructions
            if each.opname != "PUSH_EXC_INFO" and "finally" in self._around(each.offset)
        } - {None}

    def is_in_except(self, offset: int) -> bool:
        return "except" in self._around(offset)

    def must_raise(self, offset: int) -> bool:
        """Whether an `except` block around this instruction can end only by raising."""
        blocks = list(self._around(offset))
        if "except" not in blocks:
            return False
        depth = len(blocks) - blocks[::-1].index("except")
        paths, seen = [(self._start(offset), depth)], set()
        has_raise = False  # A block that loops for ever has none.
        while paths:
            at, depth = paths.pop()
            each = self._instructions[at]
            has_raise |= each.opname in _RAISES
            if at in seen or each.opname in _RAISES:
                continue
            seen.add(at)
            if not (depth := depth - (each.opname == "POP_EXCEPT")):
                return False
            if each.opcode in _JUMPS:
                paths.append((each.argval, depth))
            if each.opname not in _PLAIN_JUMPS and at in self._next:
                paths.append((self._next[at], depth))
        return has_raise

    def is_followed_by_raise(self, offset: int) -> bool:
        """Whether the next statement is a `raise`."""
        line = _line(self._instructions[self._start(offset)])
        later = (_line(each) for at, each in self._instructions.items() if at > offset)
        following = next((each for each in later if each and line and each > line), None)
        return any(each.opname == "RAISE_VARARGS" for each in self._on_line(following))

    def names_on_line(self, offset: int) -> set[str]:
        line = _line(self._instructions[self._start(offset)])
        return {each.argval for each in self._on_line(line) if each.opname in _NAME_LOADS}

    def names_used(self) -> Iterator[tuple[int, str]]:
        """The globals and attributes that the code reads, each with its offset."""
        for at, each in self._instructions.items():
            if each.opname in _NAME_LOADS:
                yield at, each.argval

    def is_in_loop(self, offset: int) -> bool:
        return any(offset in each for each in self._loops)

    def loop_variables(self, offset: int) -> list[str]:
        """The variables that the loops around this instruction have set before it."""
        starts = [each.start for each in self._loops if offset in each]
        names: set[str] = set()
        for at, each in self._instructions.items():
            is_store = each.opname.startswith(("STORE_FAST", "STORE_DEREF"))
            if is_store and min(starts, default=offset) <= at < offset:
                both = each.argval if type(each.argval) is tuple else (each.argval,)
                names.update(both[: each.opname.count("STORE")])
        return sorted(names)

    def _start(self, offset: int) -> int:
        """A running frame's offset may be in the cache that follows its instruction."""
        while offset not in self._instructions:
            offset -= 2
        return offset

    def _on_line(self, line: int | None) -> Iterator[dis.Instruction]:
        return (each for each in self._instructions.values() if _line(each) == line)

    def _around(self, offset: int) -> Iterator[_Block]:
        """The handlers that an instruction is part of, the innermost first."""
        while (target := self._handler_at.get(offset)) is not None:
            offset = target
            if self._instructions[target].opname == "PUSH_EXC_INFO":  # It is in that `try` body.
                offset = self._handler_at[target]
            elif target in self._kinds:
                yield self._kinds[target]


blocks_of = lru_cache(maxsize=1024)(Blocks)


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions and instruction.positions.lineno
