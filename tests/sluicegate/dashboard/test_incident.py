"""Seeing what is wrong with the whole service, and steering it."""

import asyncio
import re
import signal

import pytest
from playwright.async_api import expect

from sluicegate import Context, Service, TaskRequest, step
from tests.sluicegate.dashboard.scene import Scene, numbered, serving
from tests.support.browser import SHARED_LOOP
from tests.support.clock import Clock
from tests.support.servers import Process

pytestmark = SHARED_LOOP

WORKER = """
import asyncio, sys
from sluicegate import Service

service = Service(sys.argv[1], node_timeout=4, hang_timeout=0)

@service.schedule("0 0 29 2 *", timezone="Europe/Berlin", name="leap-day")
@service.task
async def elsewhere(): ...

async def main():
    async with service:
        print("started")
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_a_phones_first_screen_leads_with_what_is_worst(page):
    await page.set_viewport_size({"width": 360, "height": 640})
    async with serving(page) as scene:
        await scene.open()
        await expect(scene.main).to_contain_text("are in order")
        await scene.service.pause(kind="echo")
        await scene.run_many("fails_once", numbered("paper", 30))
        await scene.come_back()
        worst = scene.card("Needs attention").get_by_role("link").first
        await expect(worst).to_contain_text(re.compile(r"30 tasks of fails_once failed.*since \d"))
        await expect(worst).to_be_in_viewport(ratio=1)
        await expect(scene.main).not_to_contain_text("in order")
        await worst.click()
        await expect(page.locator(".failures .number")).to_have_text(["30"])


async def test_the_concern_about_retries_says_what_its_link_lists(page):
    scene = Scene(page)

    @scene.service.task(retries=1, backoff=3600, max_backoff=3600)
    async def sync():
        raise ConnectionError

    async with scene.serving():
        await scene.service.submit(sync, id="retried")
        await scene.service.submit(sync, id="delayed", delay=3600)
        await scene.until("retried", lambda task: task.error)
        await scene.open()
        concern = page.get_by_role("link", name="1 task of sync is being retried")
        await expect(concern).to_contain_text("all of this kind that wait for their time")
        await concern.click()
        await expect(scene.ids).to_have_text(["delayed", "retried"])


async def test_failures_are_grouped_charted_and_retried_together(page, address):
    async with serving(page, address) as scene:
        await scene.run_many("fails_once", numbered("paper", 3))
        await scene.run("fails_once", "key", id="key")
        await scene.run("echo", id="fine")
        await scene.open()
        legend = scene.card("Throughput").get_by_role("listitem")
        while await legend.all_text_contents() != ["Accepted 5", "Succeeded 1", "Failed 4"]:
            async with page.expect_response("**/history*"):  # The next heartbeat rolls them up.
                await scene.come_back()
        await scene.card("Backlog").get_by_role("img").press("Home")
        await expect(legend).to_have_text(["Accepted 0", "Succeeded 0", "Failed 0"])
        await page.get_by_label("Kind").select_option("echo")
        await scene.follow("Last day")
        await expect(legend).to_have_text(["Accepted 1", "Succeeded 1", "Failed 0"])

        await scene.open("failures")
        await expect(page.locator(".failures .number")).to_have_text(["3", "1"])
        group = scene.row("ValueError")
        await group.get_by_text("Sample").click()
        await expect(group.locator("pre")).to_contain_text("in fails_once")
        await scene.press("Retry all", group)
        await scene.confirm("Retry 3 tasks")
        await expect(page.locator(".failures .number")).to_have_text(["1"])
        assert (await scene.service.wait("paper0")).result == "printed"


@pytest.mark.parametrize("scope, name", [("kind", "echo"), ("group", "a/b & c")])
async def test_a_kind_or_a_group_is_paused_limited_and_resumed(page, address, scope, name):
    async with serving(page, address) as scene:
        await scene.service.submit("echo", id="later", group="a/b & c", delay=3600)
        await scene.open(f"{scope}s")
        await scene.press("Pause", scene.row(name))
        await expect(scene.row(name)).to_contain_text("Paused")
        await scene.service.submit("echo", id="job", group="a/b & c")
        assert (await scene.service.get("job")).waiting.reason == "paused"

        await scene.press("Set limits", scene.row(name))
        await scene.field("Limit").fill("1.5")
        await scene.press("Save")
        await expect(scene.dialog.get_by_role("alert")).to_have_text(
            "Limit must be a whole number, 1 or more."
        )
        await scene.field("Limit").fill("")
        await scene.field("Period").fill("10")
        await scene.press("Save")
        await expect(scene.dialog.get_by_role("alert")).to_have_text(
            "Rate is needed with a period."
        )
        await scene.field("Period").fill("60")
        await scene.field("Limit").fill("1,000")
        await scene.field("Rate").fill("5")
        await scene.confirm("Save")
        await expect(scene.row(name)).to_contain_text("limit 1,000 · rate 5 in 1 min")
        await scene.press("Set limits", scene.row(name))
        await scene.field("Limit").fill("")
        await scene.confirm("Save")
        [stored] = (await scene.service.limits()).limits
        assert (stored.limit, stored.rate) == (None, (5, 60))

        await scene.follow("Overview")
        await page.get_by_role("link", name=f"{scope} {name} is paused").click()
        await scene.press("Resume", scene.row(name))
        assert (await scene.service.wait("job")).state == "Succeeded"


async def test_a_quota_that_is_used_up_stands_out_and_is_raised(page):
    scene = Scene(page)
    scene.service.quota("model", rate=(10, 3600))

    @step(uses={"model": 10})
    async def think(): ...

    @scene.service.task
    async def ask(ctx: Context):
        await ctx.step("think", think)

    async with scene.serving():
        await scene.run(ask, id="first")
        await scene.service.submit(ask, id="second")
        await scene.until("second", lambda task: task.waiting and task.waiting.reason == "quota")
        await scene.open()
        await page.get_by_role("link", name="Quota model is used up").click()
        await expect(scene.row("model")).to_contain_text("10 of 10rate 10 in 1 hfrom the code")
        await scene.press("Set limits")
        await scene.field("Rate").fill("500")
        await scene.confirm("Save")
        await scene.service.wait("second")
        await expect(scene.row("model")).to_contain_text("rate 500 in 1 minset at run time")


async def test_a_schedule_is_run_paused_and_shown_as_held_up(page, address):
    async with serving(page, address) as scene:
        await scene.service.set_schedule("digest: 東京?", "echo", cron="0 0 29 2 *")
        await scene.service.set_schedule("busy", "held", every=1)
        await scene.open("schedules")
        digest, busy = scene.row("digest: 東京?"), scene.row("busy")
        await expect(digest).to_contain_text(re.compile(r"On time.*-02-2\d \d\d:\d\d:00"))
        await scene.press("Run now", digest)
        await expect(digest).to_contain_text("Succeeded")
        await scene.press("Pause", digest)
        await expect(digest).to_contain_text("Paused")

        await expect(busy).to_contain_text("Held upIts last run has not ended")
        await expect(scene.button("Run now", busy)).to_be_disabled()
        await scene.follow("Overview")
        await scene.come_back()
        await expect(scene.card("Needs attention").locator("b")).to_have_text(
            ["Schedule busy is held up", "Schedule digest: 東京? is paused"]
        )


async def test_a_schedule_that_the_code_no_longer_has_is_removed(page, address):
    old = Service(address)

    @old.schedule("0 0 29 2 *", name="old")
    @old.task
    async def dropped(): ...

    async with old:
        await old.poll()
    async with serving(page, address) as scene:
        await scene.service.set_schedule("kept", "echo", cron="0 0 29 2 *")
        await scene.open("schedules")
        await expect(scene.row("old")).to_contain_text("remove it")
        await expect(scene.button("Remove")).to_have_count(1)
        await scene.press("Remove", scene.row("old"))
        await scene.confirm("Remove the schedule")
        await expect(page.locator("tbody tr")).to_have_text([re.compile("^kept")])
        await scene.follow("Overview")
        await expect(scene.main).to_contain_text("are in order")


async def test_a_frozen_node_is_late_and_then_lost_and_so_is_its_schedule(page, postgres_address):
    clock = await Clock(postgres_address).install()
    async with serving(page, postgres_address) as scene:
        with Process("-c", WORKER, postgres_address) as worker:
            await asyncio.to_thread(worker.expect, "started")
            await scene.open("schedules")
            await expect(scene.row("leap-day")).to_contain_text("0 0 29 2 * (Europe/Berlin)")
            await scene.follow("Overview")
            worker.signal(signal.SIGSTOP)
            clock.advance(2.5)
            await expect(scene.card("Needs attention")).to_contain_text(f"{worker.pid} is late")
        clock.advance(2.5)
        await expect(scene.card("Needs attention")).to_contain_text(f"{worker.pid} was lost")
        await scene.come_back()
        await expect(scene.card("Needs attention")).to_contain_text("No live node declares it")
        await page.get_by_role("link", name="was lost").click()
        await expect(page.locator("tbody .badge")).to_have_text(["Lost", "Alive"])


async def test_a_full_queue_that_no_node_runs_stands_out_and_can_be_emptied(page, address):
    async with serving(page, address, capacity=2, concurrency=0) as scene:
        await scene.service.submit_many([TaskRequest("echo"), TaskRequest("echo")])
        await scene.open()
        concerns = scene.card("Needs attention").locator("b")
        await expect(concerns).to_have_text(
            ["The queue is full", "No node runs echo", "No node runs tasks"]
        )
        await concerns.first.click()
        await scene.press("Cancel all")
        await scene.confirm("Cancel 2 tasks")
        await scene.follow("Overview")
        await expect(concerns).to_have_text(["No node runs tasks"])


async def test_pages_of_groups_miss_no_group_and_no_pause(page, address):
    names = [f"a/{number:03}" for number in range(260)]
    async with serving(page, address) as scene:
        await scene.service.submit_many(
            [TaskRequest("echo", group=name, delay=3600) for name in names[::4]]
        )
        await asyncio.gather(*(scene.service.pause(group=name) for name in names[1:]))
        await scene.open("groups")
        titles = page.locator("td.title")
        await expect(titles).to_have_text([names[0], *(f"{name}Paused" for name in names[1:197])])
        await scene.follow("Next")
        await expect(titles).to_have_text([f"{name}Paused" for name in names[197:]])


async def test_a_group_is_found_among_many_or_with_no_task_and_shows_the_limits_in_force(
    page, address
):
    groups = [*numbered("tenant", 60), "Zeta Ltd", "Zeta Ltd"]
    async with serving(page, address, group_limit=4, group_capacity=9) as scene:
        await scene.service.submit_many(
            [TaskRequest("echo", group=name, delay=60) for name in groups]
        )
        await scene.service.set_limits(group="Zeta Ltd", limit=2)
        await scene.open("groups?order=size")
        await expect(page.locator("td.wide").first).to_have_text(
            "limit 2set at run time, over the code's limit 4capacity 9from the code"
        )
        await page.get_by_label("Find a group").fill("zeta")
        await page.keyboard.press("Enter")
        await expect(page.locator("td.title a")).to_have_text(["Zeta Ltd", "zeta"])
        await scene.press("Pause", scene.row("zeta"))
        await expect(scene.row("zeta")).to_contain_text("Paused")


async def test_a_stuck_schedule_and_a_paused_group_stand_out_among_hundreds(page, address):
    async with serving(page, address) as scene:
        service, names = scene.service, numbered("a", 201)
        await asyncio.gather(
            *(service.set_schedule(name, "echo", cron="0 0 29 2 *") for name in names),
            *(service.set_limits(group=name, limit=1) for name in names),
        )
        await service.pause(group="zebra")
        await service.set_schedule("zulu", "held", every=1)
        await scene.open()
        await expect(scene.card("Needs attention").locator("b")).to_have_text(
            ["Schedule zulu is held up", "Group zebra is paused"]
        )
        await page.get_by_role("link", name="zulu is held up").click()
        await scene.press("Pause", scene.row("zulu"))
        await expect(page.locator("tbody tr").first).to_contain_text(re.compile("zulu.*Paused"))


async def test_the_concerns_that_are_folded_away_say_how_many_are_critical(page):
    async with serving(page, ":memory:") as scene:
        await scene.service.pause(kind="shout")
        for group in numbered("a", 8):
            await scene.service.set_limits(group=group, capacity=1)
            await scene.service.submit("echo", group=group, delay=3600)
        await scene.open()
        await expect(scene.card("Needs attention")).to_contain_text("3 more, 2 critical")


async def test_a_long_wait_is_a_concern_only_if_no_pause_explains_it(page, postgres_address):
    clock = await Clock(postgres_address).install()
    async with serving(page, postgres_address, node_timeout=3600) as scene:
        await scene.service.pause(kind="echo")
        await scene.service.submit("echo")
        clock.advance(400)
        await scene.open()
        concerns = scene.card("Needs attention")
        await expect(concerns.locator("b")).to_have_text(["Kind echo is paused"])
        await scene.service.submit_many([TaskRequest("held"), TaskRequest("held")])
        clock.advance(400)
        await scene.come_back()
        await expect(concerns).to_contain_text("Tasks of held are waiting long")
