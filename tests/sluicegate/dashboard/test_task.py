"""One task: its values, its moments, its tree, and what can be done to it."""

import json
import logging
import os
import re
from dataclasses import dataclass
from typing import Literal

import pytest
from playwright.async_api import Error, expect

from sluicegate import Access, Context, step
from tests.sluicegate.dashboard.scene import MARKUP, Scene, serving
from tests.support.browser import SHARED_LOOP, by_name

pytestmark = SHARED_LOOP


def die():
    os._exit(3)


async def test_users_text_stays_text(page):
    async with serving(page) as scene:
        texts = {"note": MARKUP, "key": MARKUP, "group": MARKUP, "meta": {MARKUP: MARKUP}}
        await scene.run("fails_once", MARKUP, id=MARKUP, **texts)
        await scene.open("failures")
        await expect(scene.row("ValueError")).to_contain_text(MARKUP)
        await scene.open("tasks")
        await scene.ids.click()
        await expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        for title in ("Summary", "Details", "Input", "Attempts"):
            await expect(scene.card(title)).to_contain_text(MARKUP)
        await expect(page.locator("main img")).to_have_count(0)
        with pytest.raises(Error, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>markup</b>'")


async def test_values_are_shown_as_they_were_written(page):
    scene = Scene(page)

    @scene.service.task
    async def tally(text: str):
        return {"the": 3, "2024": [2**53 + 1, 1.0, {}, []], '",:{': "C:\\one\ntwo"}

    async with scene.serving():
        await scene.run(tally, 'a "line"\n  another', id="job")
        await scene.open("tasks/job")
        assert await scene.card("Input").locator("pre").inner_text() == 'a "line"\n  another'
        assert (await scene.card("Result").locator("pre").inner_text()).splitlines() == [
            "{",
            '  "the": 3,',
            '  "2024": [',
            "    9007199254740993,",
            "    1.0,",
            "    {},",
            "    []",
            "  ],",
            '  "",:{": "C:\\one',
            '    two"',
            "}",
        ]


async def test_only_the_start_of_a_large_result_is_drawn_and_all_of_it_can_be_taken(page):
    rows = [{"city": "東京", "name": f"клиент {number}"} for number in range(8000)]
    async with serving(page, authorize=lambda request: Access()) as scene:
        await scene.run("echo", rows, id="job")
        scene.url = by_name(scene.url)  # There is no `navigator.clipboard` here.
        await scene.open("tasks/job")
        result = scene.card("Result")
        assert len(await result.locator("pre").inner_text()) == 6000
        await scene.press("Show more", result)
        assert len(await result.locator("pre").inner_text()) == 12_000

        async with page.expect_download() as download:
            await scene.press("Download", result)
        assert json.loads((await (await download.value).path()).read_text("utf-8")) == rows

        await scene.press("Copy", result)
        await page.evaluate("""() => addEventListener("paste", (event) => {
          window.pasted = event.clipboardData.getData("text/plain");
        })""")
        await page.keyboard.press("ControlOrMeta+v")
        assert json.loads(await page.evaluate("pasted")) == rows


async def test_an_update_takes_neither_focus_nor_selection(page):
    async with serving(page) as scene:
        await scene.service.submit("shout", "copy me", id="job", delay=3600)
        await scene.open("tasks/job")
        value = scene.card("Input").locator("pre")
        await value.focus()
        await value.select_text()
        await scene.service.cancel("job")
        await scene.come_back()
        await expect(scene.moment("Taken")).to_have_text("Never")
        await expect(value).to_be_focused()
        assert await page.evaluate("String(getSelection())") == "copy me"


@pytest.mark.parametrize(
    "on_cancel, words",
    [
        ("raise", "Cleanup finished"),
        ("fail", "OSError: the disk is gone"),
        ("return", "The cancel came too late: it is Succeeded."),
    ],
)
async def test_a_cancel_is_not_reported_as_done_until_the_cleanup_is(page, on_cancel, words):
    async with serving(page) as scene:
        await scene.service.submit("held", on_cancel, id="job")
        await scene.until("job", lambda task: task.progress)
        await scene.open("tasks/job")
        await scene.press("Cancel")
        await scene.confirm("Cancel the task")
        await expect(scene.state).to_have_text("Cancelling")
        await expect(scene.moment("Ended")).to_have_text("Not yet")
        await expect(scene.moment("Cleanup")).to_have_text("Not yet")
        await expect(page.locator(".heading button")).to_have_count(0)

        scene.cleanup.set()
        await scene.service.wait("job")
        await scene.come_back()
        await expect(scene.card("Summary").get_by_text(words)).to_have_count(1)
        await expect(scene.moment("Cleanup")).to_have_text("Finished")


async def test_a_process_that_died_gives_its_true_cause_once(page):
    scene = Scene(page)
    scene.service.task(process=True)(die)
    async with scene.serving():
        await scene.run("die", id="job")
        await scene.open("tasks/job")
        await expect(scene.card("Summary").get_by_text("ProcessDied")).to_contain_text("3")
        await expect(scene.moment("Cleanup")).to_have_text("Unknown")
        await expect(scene.main).not_to_contain_text("lost")


async def test_a_retry_keeps_the_traceback_and_a_delete_returns_to_the_list(page):
    async with serving(page) as scene:
        await scene.run("fails_once", id="job")
        await scene.open("tasks?kind=fails_once")
        await scene.ids.click()
        await scene.press("Retry")
        await expect(page.locator(".attempt b")).to_have_text(
            ["Attempt 2: succeeded", "Attempt 1: failed"]
        )
        await expect(scene.card("Attempts")).to_contain_text("ValueError: out of paper")
        await scene.press("Delete")
        await scene.confirm("Delete 1 task")
        await expect(scene.main).to_contain_text("No roots match.")
        assert page.url.endswith("#/tasks?kind=fails_once")


async def test_a_large_map_is_folded_into_counts_with_its_failures_first(page, address):
    scene = Scene(page, address)

    @scene.service.task
    async def read(ctx: Context, number: int):
        if number == 7:
            await ctx.step("scan", int, "a smudge")

    @scene.service.task
    async def book(ctx: Context):
        await ctx.step("count", int, 2**53 + 1)
        await ctx.map("pages", read, range(300), return_errors=True)
        await (await ctx.spawn("index", "shout", "a")).result()

    async with scene.serving():
        await scene.run(book, id="root")
        await scene.open("tasks/root")
        types = page.locator(".timeline .type")
        await expect(types).to_have_text(["attempt", "step", "map", "child", "spawn"])
        await expect(scene.row("count")).to_contain_text("9007199254740993")
        await expect(scene.row("pages").get_by_role("link")).to_have_text(
            ["1 Failed", "299 Succeeded"]
        )
        await scene.row("read").get_by_role("button").click()
        await expect(scene.row("scan")).to_contain_text("a smudge")

        await scene.follow("1 Failed")
        await expect(scene.ids).to_have_count(1)
        await expect(scene.main.get_by_role("checkbox")).to_have_count(0)
        await expect(scene.button("Retry all")).to_have_count(0)
        await scene.ids.click()
        await expect(scene.main).to_contain_text("A child runs again when its root is retried.")
        await expect(page.locator(".heading button")).to_have_count(0)


async def test_cancelling_a_child_says_that_its_tree_goes_too(page):
    scene = Scene(page)

    @scene.service.task
    async def book(ctx: Context):
        await ctx.map("pages", "echo", [1, 2])

    async with scene.serving():
        await scene.service.pause(kind="echo")
        await scene.service.submit(book, id="root")
        await scene.until("root", lambda task: task.progress)
        await scene.open("tasks?parent=root")
        await scene.ids.first.click()
        await scene.press("Cancel")
        await expect(scene.dialog).to_contain_text("siblings are cancelled too, and the root fails")
        await scene.confirm("Cancel the task")
        assert (await scene.service.wait("root")).state == "Failed"
        assert await scene.service.count(parent="root", state="Cancelled") == 2


async def test_a_failed_undo_is_offered_for_a_retry_before_its_root_is(page):
    scene = Scene(page)

    @scene.service.task
    async def book(ctx: Context):
        await ctx.add_undo("refund", "fails_once")
        raise OSError("no seats")

    async with scene.serving():
        await scene.run(book, id="root")
        await scene.open("tasks/root")
        await expect(scene.main).to_contain_text("Retry that undo first.")
        await expect(scene.button("Retry")).to_have_count(0)
        await scene.press("Delete")
        await expect(page.get_by_role("dialog")).to_contain_text("An undo failed in 1 tree.")
        await page.keyboard.press("Escape")
        await scene.follow("fails_once")
        await scene.press("Retry")
        await expect(scene.state).to_have_text("Succeeded")
        await scene.follow("root")
        await expect(scene.button("Retry")).to_be_visible()


async def test_of_many_undos_the_failed_one_comes_first_and_the_rest_are_counted(page):
    scene = Scene(page)

    @scene.service.task
    async def book(ctx: Context):
        for seat in range(80):
            await ctx.add_undo(f"seat-{seat}", "fails_once" if seat == 70 else "echo")
        await ctx.map("pages", "fails_once", ["a"])

    async with scene.serving():
        await scene.run(book, id="root")
        await scene.open("tasks/root")
        rows = ["fails_once", "1: failed", "pages", "fails_once", "80 registered", "79 succeeded"]
        await expect(page.locator(".timeline .label")).to_contain_text(rows)
        await expect(page.locator(".timeline > li")).to_have_count(len(rows))
        await expect(scene.card("Details")).to_contain_text("0 of 1 children succeeded")
        await expect(scene.main).not_to_contain_text("100%")


async def test_a_handlers_own_progress_is_not_taken_for_a_count_of_children(page):
    scene = Scene(page)

    @scene.service.task
    async def book(ctx: Context):
        ctx.progress(0.3, "3 of 10")
        await ctx.map("pages", "held", ["raise"])
        raise ValueError("torn")

    async with scene.serving():
        await scene.service.submit(book, id="root")
        await scene.until("root", lambda task: task.waiting and task.progress.fraction == 0.3)
        await scene.open("tasks/root")
        await expect(page.locator(".summary .standing")).to_have_text(re.compile("3 of 10$"))
        scene.work.set()
        await expect(scene.card("Details")).to_contain_text("last reported 30% · 3 of 10")


async def test_a_failure_shows_its_tries_and_logs_and_is_retried_from_a_step_with_a_new_input(page):
    scene, fetched = Scene(page), []

    @step(retries=2, backoff=0)
    async def charge(card: str):
        logging.getLogger("shop").warning("charging %s", card)
        return int(card)

    @scene.service.task
    async def pay(ctx: Context, card: str, cents: int):
        await ctx.step("fetch", fetched.append, "a price")
        return [await ctx.step("charge", charge, card), cents]

    async with scene.serving():
        await scene.run(pay, {"card": "<4x>", "cents": 2**53 + 1}, id="job")
        await scene.open("tasks/job")
        await expect(scene.row("charge")).to_contain_text("3 tries · ValueError")
        await expect(page.locator(".logs")).to_contain_text("WARNING shop: charging <4x>")
        await scene.press("Retry with changes")
        await scene.field("From step").select_option("fetch")
        await scene.field("Input").fill(
            (await scene.field("Input").input_value()).replace("<4x>", "42")
        )
        await scene.confirm("Retry")
        assert ((await scene.service.wait("job")).result, len(fetched)) == ([42, 2**53 + 1], 2)
        await expect(scene.card("Attempts")).to_contain_text(
            "retried by hand from fetch with a new input"
        )


async def test_a_held_task_shows_its_cause_and_is_freed_by_a_retry(page):
    scene, prices = Scene(page), [1]

    @scene.service.task
    async def quote(ctx: Context):
        await ctx.step("price", abs, prices[-1])
        await ctx.delay("rest", 0.01)
        await ctx.receive("go")

    async with scene.serving():
        await scene.service.submit(quote, id="job")
        await scene.service.poll(until_idle=True)
        prices.append(2)
        await scene.service.signal("job", "go")
        held = await scene.until("job", lambda task: task.waiting and task.waiting.reason == "code")
        await scene.open()
        await page.get_by_role("link", name="1 task of quote is held").click()
        await scene.ids.click()
        await expect(scene.state).to_have_text("Held")
        await expect(scene.card("Summary")).to_contain_text(held.waiting.detail)
        await scene.press("Retry with changes")
        await scene.field("From step").select_option("price")
        await scene.confirm("Retry")
        await expect(scene.state).to_have_text("Succeeded")


async def test_a_declared_signal_is_a_form_and_a_request_shows_its_reply(page):
    scene = Scene(page)

    @dataclass
    class Verdict:
        approved: bool
        cents: int
        level: Literal["low", "high"] = "low"

    @scene.service.task(signals={"verdict": Verdict})
    async def review(ctx: Context):
        request = await ctx.request("verdict", Verdict)
        await request.reply(request.value)
        await ctx.restart()

    async with scene.serving():
        await scene.service.submit(review, id="job")
        await scene.open("tasks/job")
        await scene.press("Send signal")
        await scene.field("cents").fill(str(2**53 + 1))
        await scene.field("Send as").select_option("requests")
        await scene.press("Send")
        await expect(scene.dialog.get_by_role("alert")).to_have_text("approved is needed.")
        await scene.field("approved").select_option("No")
        await scene.field("level").select_option("high")
        await scene.confirm("Send")
        reply = await scene.card("Reply to verdict").locator("pre").inner_text()
        assert json.loads(reply) == {"approved": False, "cents": 2**53 + 1, "level": "high"}
        await expect(scene.card("Summary")).to_contain_text("1 restart")


async def test_output_is_live_and_a_waiting_task_is_sent_its_signal_once(page, address):
    scene = Scene(page, address)
    name = "sign/off? #1"

    @scene.service.task
    async def review(ctx: Context):
        await ctx.emit("one\u2028line")
        await ctx.emit({"got": await ctx.receive(name, int)})
        await ctx.emit({"got": await ctx.receive(name, int)})

    async with scene.serving():
        await scene.service.submit(review, id="job")
        await scene.until("job", lambda task: task.waiting)
        await scene.open("tasks/job")
        lines = scene.card("Output").locator("bdi")
        await expect(lines).to_have_text(["one\u2028line"])
        await expect(scene.main).to_contain_text(f"It is waiting for the signal {name}.")
        await scene.press("Send signal")
        await scene.field("Value").fill("yes")
        await scene.press("Send")
        await expect(scene.dialog.get_by_role("alert")).to_contain_text("The value is not JSON")

        await scene.field("Value").fill(str(2**53 + 1))
        await scene.lose_next_answer("**/signals/**")
        await scene.press("Send")
        await expect(scene.dialog.get_by_role("alert")).to_contain_text("may have been stored")
        await scene.confirm("Send")
        await expect(scene.notice).to_contain_text("already stored")
        await scene.come_back()  # The stream is dropped, and resumed.
        await scene.service.signal("job", name, 2)
        await expect(lines).to_have_text(["one\u2028line", '{"got":9007199254740993}', '{"got":2}'])
        await expect(scene.button("Send signal")).to_have_count(0)


async def test_a_browsers_event_source_reads_all_output_and_then_stops(page):
    scene = Scene(page)

    @scene.service.task
    async def talk(ctx: Context):
        await ctx.emit("one")
        await ctx.emit("two")

    async with scene.serving():
        await scene.open()
        await scene.service.submit(talk, id="x")
        heard = await page.evaluate("""() => new Promise((resolve) => {
          const source = new EventSource("tasks/x/output"), heard = [];
          source.onmessage = ({ data }) => heard.push(JSON.parse(data).value);
          source.addEventListener("end", () => heard.push("end"));
          source.onerror = () => source.readyState === EventSource.CLOSED && resolve(heard);
        })""")
    assert heard == ["one", "two", "end"]


async def test_a_wait_of_days_does_not_squeeze_the_work_off_the_timeline(page):
    day = 86_400_000
    async with serving(page) as scene:
        await scene.open()
        places = """async (times) => {
          const { axisOver } = await import("./dashboard/axis.js");
          return times.map(axisOver(times).place);
        }"""
        assert await page.evaluate(places, [0, 1000, 10_000]) == [0, 0.1, 1]
        assert await page.evaluate(places, [0, 2000, day + 2000, day + 4000]) == [0, 0.4, 0.6, 1]
        assert await page.evaluate(places, [5, 5]) == [0, 0]


async def test_each_map_has_its_own_failures_below_it(page):
    scene = Scene(page)

    @scene.service.task
    async def album(ctx: Context):
        await ctx.map("resize", "fails_once", ["small", "small"], return_errors=True)
        await ctx.delay("rest", 0.01)
        await ctx.map("upload", "fails_once", ["full", "full"], return_errors=True)

    async with scene.serving():
        await scene.run(album, id="root")
        await scene.open("tasks/root")
        words = ["attempt", "resize", "small", "small", "rest", "upload", "full", "full"]
        await expect(page.locator(".timeline > li")).to_contain_text(words)
        await expect(scene.main).not_to_contain_text("Children of the maps")
