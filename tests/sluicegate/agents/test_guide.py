"""The examples of docs/agents.md run as they are written, on a scripted model."""

import sqlalchemy

from sluicegate.testing import Harness
from tests.support.agents import Script, asked, tool
from tests.support.manual import blocks, run


async def test_the_agent_refunds_once_it_is_approved(tmp_path):
    model = Script([tool("find_order", number=7)], [tool("refund", number=7)])
    source = "\n".join(blocks("docs/agents.md")).replace('"openai:gpt-5"', "model")
    page = run(source, model=model)
    database = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/shop.db")
    page.Session.configure(bind=database)
    with database.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE refunds (number integer)")
    async with Harness(page.service, replay=True) as harness:
        task = await harness.start(page.answer, "Where is my money?")
        [approval] = await asked(page.service, task.id, 1)
        await page.approve(task.id, approval["id"])
        result = (await harness.finish(task)).result
        assert result == await page.read(task.id) == "Order 7 arrived broken. Refunded."
    with database.connect() as connection:
        assert connection.exec_driver_sql("SELECT * FROM refunds").all() == [(7,)]
    database.dispose()
