from types import SimpleNamespace

from verification.campaign.ledger import Reader, Writer


async def test_an_attempt_that_dies_has_lasted_until_its_last_fact(tmp_path):
    attempts, facts = [], []
    with Reader(tmp_path / "ledger", attempts, facts) as reader:
        writer, ctx = Writer(reader.path, "a1"), SimpleNamespace(id="t", attempt=1, kind="tree")
        writer.write(ctx, "started")
        writer.write(ctx, "step ran", "value")
    assert [(each.last, each.ending) for each in attempts] == [(facts[0].at, None)]
