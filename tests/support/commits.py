"""Stands between a node and its store, so that a test can hold a chosen commit."""

from tests.support.gates import Gate


class Commits:
    """`kinds` lists the types of the commands in each commit that was made."""

    def __init__(self, service):
        self.kinds = []
        self._store = service._node.store
        self._commit, self._store.commit = self._store.commit, self._watched
        self._holds = []

    def hold(self, kind):
        """The next commit with a command of this type waits at the gate before it is made."""
        self._holds.append((kind, gate := Gate()))
        return gate

    def had_together(self, *kinds):
        return any(each >= set(kinds) for each in self.kinds)

    async def _watched(self, commands):
        kinds = set(map(type, commands))
        for hold in [each for each in self._holds if each[0] in kinds]:
            self._holds.remove(hold)
            await hold[1].hold()
        receipt = await self._commit(commands)
        self.kinds.append(kinds)
        return receipt
