"""Ways to plant a bug in a store, for the tests that prove that a checker can fail.

A bug is a class whose methods come before those of a real `Store`. So it alters, drops or lies
about commands and results, and depends on nothing but the store's interface.
"""

from msgspec.structs import replace

from sluicegate.store.commands import Claim, Record


def with_bug(store, bug):
    planted = object.__new__(type(bug.__name__, (bug, type(store)), {}))
    planted.__dict__ = store.__dict__
    return planted


class AltersCommands:
    """The store gets what `alter` makes of each command. The sender gets what `answer` says."""

    def alter(self, command):
        return command

    def answer(self, command, result):
        return result

    async def commit(self, commands):
        receipt = await super().commit([self.alter(each) for each in commands])
        return replace(receipt, results=[*map(self.answer, commands, receipt.results)])


def altering(command_type, **changes):
    """Each change takes a field of such commands, and returns what the store gets in its place."""

    class Bug(AltersCommands):
        def alter(self, command):
            if not isinstance(command, command_type):
                return command
            fields = {name: change(getattr(command, name)) for name, change in changes.items()}
            return replace(command, **fields)

    return Bug


def each_with(**fields):
    """A change for `altering`, of a field that is a list."""
    return lambda items: [replace(item, **fields) for item in items]


def dropping_records(is_dropped):
    """Says that these records are stored, and never writes them."""

    class Bug(altering(Record, records=lambda new: [each for each in new if not is_dropped(each)])):
        def answer(self, command, result):
            if not isinstance(command, Record):
                return result
            answers = iter(result)
            return [is_dropped(each) or next(answers) for each in command.records]

    return Bug


def hiding_records(is_hidden):
    """Loads a journal without these records. A run still sees those that it writes itself."""

    class Bug(AltersCommands):
        written = frozenset()

        def alter(self, command):
            if isinstance(command, Record):
                self.written |= {(new.seq, new.name, new.number) for new in command.records}
            return command

        def answer(self, command, result):
            if isinstance(command, Claim):
                seqs = {task.seq for task in result.tasks}
                self.written = frozenset(each for each in self.written if each[0] not in seqs)
            return result

        async def records(self, seq, after):
            change, records = await super().records(seq, after)
            return change, [
                each
                for each in records
                if (seq, each.name, each.number) in self.written or not is_hidden(each)
            ]

    return Bug
