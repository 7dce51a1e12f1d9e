"""Sends a world's commits to PostgreSQL, at the same times, and holds that store to the model too.

The stores number tasks and name undos differently, so commands are translated on the way.
"""

import asyncio
import os
from contextlib import ExitStack, contextmanager

from msgspec import Struct, structs

from sluicegate.store import commands as c
from tests.support.clock import Clock
from tests.support.postgres import ADDRESS_VARIABLE, ThrowawayPostgres, fresh_database
from verification.model.check import in_order
from verification.model.reads import Model
from verification.model.tree_check import TreeCheck

from .checker import without_changes
from .history import Commit

SET_LEASE = "UPDATE sluicegate.nodes SET expires_at = $2 WHERE id = $1"
# A commit that follows a silence gives every node a fresh lease, which must not revive the dead.
KEEP_DEAD = """
    CREATE FUNCTION public.keep_dead() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN NEW.expires_at := 0; RETURN NEW; END $$;
    CREATE TRIGGER keep_dead BEFORE UPDATE ON sluicegate.node_rows FOR EACH ROW
    WHEN (OLD.expires_at = 0 AND current_setting('sluicegate.marks', true) <> '')
    EXECUTE FUNCTION public.keep_dead()"""


@contextmanager
def replayer():
    """It uses the server in SLUICEGATE_TEST_POSTGRES, or starts one."""
    with ExitStack() as stack:
        if not (server := os.environ.get(ADDRESS_VARIABLE)):
            server = stack.enter_context(ThrowawayPostgres(fsync="off")).address

        def find_violation(outcome):
            with fresh_database(server) as address:
                try:
                    asyncio.run(replay(address, outcome.events))
                except AssertionError as error:
                    return f"on PostgreSQL, {error}"
            return None

        yield find_violation


async def replay(address, events):
    """Raises `Disagreement` or `BrokenInvariant`."""
    clock = await Clock(address).install()
    async with Replay(address, clock, Model(clock.now), None) as run:
        await run.send([what for _, _, what in events if isinstance(what, Commit)])


class Replay(TreeCheck):
    async def send(self, commits):
        self._store = self._stores[await self._start_node()]
        await self._inspector.execute(KEEP_DEAD)
        self._seqs, self._ids = {}, {}  # By SQLite's: PostgreSQL's.
        for commit in commits:
            self._model.now = self._clock.now = commit.now
            await self._inspector.execute(f"UPDATE public.clock SET now = {commit.now}")
            self._new, self._undos, results = {}, [], []
            commands, types = self._translated(commit.commands), [*map(type, commit.commands)]
            if commit.found_dead and c.Renew in types:
                results = await self._find_dead(commit, commands[: types.index(c.Renew) + 1])
            if rest := commands[len(results) :]:
                results += await self._send_one(commit.node, rest)
            self._follow_claims(commit, results)
        self._invariants.check_all_pruned()

    async def _find_dead(self, commit, commands):
        """PostgreSQL has no file locks to show it a death, so those leases end for one `Renew`."""
        for id in commit.found_dead:
            self._model.nodes[id].is_known_dead = True
            await self._inspector.execute(SET_LEASE, id, 0)
        results = await self._send_one(commit.node, commands)
        for id in self._model.nodes.keys() & commit.found_dead:  # Each is recovered only in part.
            await self._inspector.execute(SET_LEASE, id, self._model.nodes[id].expires_at)
        return results

    async def _send_one(self, node, commands):
        self._recent.append((node, self._model.now, commands))
        self._store._node = node
        results = (await self._store.commit(commands)).results
        seqs, undos = await self._look_at_commit(self._store, commands, results)
        self._new |= seqs
        self._undos += undos
        claims = [each for each in results if type(each) is c.Claimed]
        expected = self._model.commit(node, commands, seqs, undos, claims)
        for command, got, wanted in zip(commands, results, expected, strict=True):
            self._compare(type(command).__name__, in_order(without_changes(got)), in_order(wanted))
        return results

    def _follow_claims(self, commit, results):
        """The commands that come later make sense only if both stores gave the same tasks."""
        undos = [id for _, id, is_undo in commit.new_tasks if is_undo]
        self._compare("the undos that start", len(self._undos), len(undos))
        self._ids |= zip(undos, self._undos, strict=True)
        self._seqs |= {seq: self._new[self._ids.get(id, id)] for seq, id, _ in commit.new_tasks}
        for theirs, ours in zip(commit.results, results, strict=True):
            if type(ours) is c.Claimed:
                wanted = [self._ids.get(each.id, each.id) for each in theirs.tasks]
                self._compare(
                    "the tasks that SQLite gave", [each.id for each in ours.tasks], wanted
                )

    def _translated(self, value):
        seqs = self._seqs
        match value:
            case c.Succeed(items) | c.Report(items):
                return type(value)([(seqs[seq], *rest) for seq, *rest in items])
            case c.Poll(lists_claims, journals):
                return c.Poll(lists_claims, [(seqs[seq], seen) for seq, seen in journals])
            case c.Bulk(filter, found):
                return c.Bulk(filter, [seqs[seq] for seq in found])
            case Struct(seq=seq):
                return structs.replace(value, seq=seqs[seq])
            case Struct():
                fields = structs.asdict(value).items()
                return structs.replace(value, **{k: self._translated(v) for k, v in fields})
            case list():
                return [self._translated(each) for each in value]
            case str():
                return self._ids.get(value, value)
        return value
