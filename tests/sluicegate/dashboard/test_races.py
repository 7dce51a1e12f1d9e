"""What an operator does while the page, or the service, changes under their hands."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from sluicegate import Context, Waiting
from sluicegate.api import overview
from tests.sluicegate.dashboard.scene import Scene, SlowLink, numbered, serving
from tests.support.browser import SHARED_LOOP
from tests.support.outages import Outage

pytestmark = SHARED_LOOP


async def test_a_double_click_or_a_held_key_does_not_undo_a_pause(page):
    async with serving(page) as scene:
        writes = []
        page.on("request", lambda sent: sent.method == "POST" and writes.append(sent.url))
        await scene.open("kinds")
        await scene.press("Pause", scene.row("echo"))
        await expect(scene.button("Resume", scene.row("echo"))).to_be_visible()
        await scene.button("Resume", scene.row("echo")).hover()
        await page.mouse.down(click_count=2)
        await page.mouse.up(click_count=2)

        await scene.button("Pause", scene.row("shout")).focus()
        await page.keyboard.down("Enter")
        await expect(scene.button("Resume", scene.row("shout"))).to_be_focused()
        await page.keyboard.down("Enter")
        await page.keyboard.up("Enter")

        await scene.press("Pause", scene.row("order"))
        await expect(scene.row("order")).to_contain_text("Paused")
        assert writes == [f"{scene.url}/pause"] * 3


@pytest.mark.parametrize("aim", ["hover", "focus"])
async def test_rows_keep_their_places_under_the_pointer_and_the_focus(page, aim):
    async with serving(page) as scene:
        for group in "bcd":
            await scene.service.submit("echo", id=group, group=group, delay=3600)
        await scene.open("groups")
        await page.keyboard.press("Tab")
        await getattr(pause := scene.button("Pause", scene.row("c")), aim)()
        place = await pause.bounding_box()
        await scene.service.cancel("b")
        for group in ("a1", "a2"):
            await scene.service.submit("echo", group=group, delay=3600)
        await scene.come_back()
        await expect(page.locator("td.title")).to_have_text(["b", "c", "d", "a1", "a2"])
        assert await pause.bounding_box() == pytest.approx(place, abs=1)
        async with Outage(page, "**/*", None):  # Its banner comes in above the rows.
            await scene.come_back()
            await expect(page.get_by_role("alert")).to_be_visible()
            assert await pause.bounding_box() == pytest.approx(place, abs=1)

        await page.get_by_role("heading", level=1).click()
        await scene.come_back()
        await expect(page.locator("td.title")).to_have_text(["a1", "a2", "c", "d"])


async def test_on_a_touch_screen_rows_with_buttons_always_keep_their_places(browser):
    async with await browser.new_context(has_touch=True, is_mobile=True) as phone:
        page = await phone.new_page()
        async with serving(page) as scene:
            await scene.service.pause(group="b")
            await scene.open("groups")
            await scene.service.pause(group="a")
            await scene.come_back()
            await expect(page.locator("td.title a")).to_have_text(["b", "a"])


async def test_a_click_is_dropped_if_its_button_has_just_changed_under_the_pointer(page):
    async with serving(page) as scene:
        await scene.open("kinds")
        await scene.button("Pause", scene.row("echo")).hover()
        await page.evaluate("(now => (performance.now = () => now))(performance.now()), null")
        await scene.service.pause(kind="echo")
        await scene.come_back()
        await expect(scene.button("Resume")).to_be_visible()
        await page.mouse.down()
        await page.mouse.up()
        await scene.press("Pause", scene.row("shout"))
        await expect(scene.row("shout")).to_contain_text("Paused")
        assert [each.paused for each in (await scene.service.limits()).limits] == [True, True]


async def test_a_selected_task_that_has_changed_is_left_alone_and_the_dialog_says_so(page):
    async with serving(page) as scene:
        await scene.run_many("fails_once", ["same", "retried"])
        await scene.run("echo", id="fine")
        await scene.service.submit("echo", id="ended", delay=3600)
        await scene.open("tasks")
        await page.get_by_label("Select this page").check()
        await scene.service.cancel("ended")
        await scene.service.retry("retried")
        await scene.service.wait("retried")
        await scene.press("Delete selected")
        await expect(scene.dialog).to_contain_text("Left alone: 1 task that has changed")
        await scene.confirm("Delete 2 tasks")
        assert [task.id for task in (await scene.service.list()).tasks] == ["ended", "retried"]


async def test_saving_one_limit_keeps_another_that_was_set_meanwhile(page):
    async with serving(page) as scene:
        await scene.open("kinds")
        await scene.press("Set limits", scene.row("echo"))
        await scene.confirm("Save")
        await scene.press("Set limits", scene.row("echo"))
        await scene.service.set_limits(kind="echo", limit=2)
        await scene.field("Rate").fill("5")
        await scene.confirm("Save")
        [stored] = (await scene.service.limits()).limits
        assert (stored.limit, stored.rate) == (2, (5, 60))


async def test_a_row_selected_during_an_update_stays_in_the_list(page):
    async with serving(page) as scene:
        await scene.run_many("echo", ["chosen", "other"], delay=3600)
        await scene.open("tasks?state=Queued")
        await expect(no_cancels := page.get_by_role("link", name="Cancelled 0")).to_be_visible()
        await scene.press("Freeze view")
        await scene.service.cancel("chosen")
        async with SlowLink(page, "**/overview") as link:
            async with page.expect_request_finished(lambda sent: "/tasks?" in sent.url):
                await scene.press("Unfreeze view")
            await link.asked.wait()
            await page.get_by_label("Select chosen").check()
        await expect(no_cancels).to_have_count(0)
        await expect(scene.ids).to_have_text(["other", "chosen"])


async def test_an_action_that_takes_fewer_than_it_counted_says_why(page):
    async with serving(page) as scene:
        await scene.run_many("echo", numbered("t", 3), delay=3600)
        await scene.open("tasks?state=Queued")
        await scene.press("Cancel all")
        await expect(scene.button("Cancel 3 tasks")).to_be_visible()
        await scene.service.cancel("t0")
        await scene.confirm("Cancel 3 tasks")
        await expect(scene.notice).to_have_text(
            "2 tasks asked to stop. The other 1 had changed since the count."
        )

        await scene.follow("Cancelled 3")
        await scene.press("Delete all")
        await expect(scene.button("Delete 3 tasks")).to_be_visible()
        await scene.lose_next_answer("**/bulk/delete")
        await scene.press("Delete 3 tasks")
        await expect(scene.dialog.get_by_role("alert")).to_contain_text("may or may not")
        await scene.confirm("Delete 3 tasks")
        await expect(scene.notice).to_contain_text("The other 3 may have been taken by the try")


async def test_escape_closes_only_the_dialog_when_nothing_in_it_has_focus(page):
    async with serving(page) as scene:
        await scene.service.submit("echo", id="job", delay=3600)
        await scene.open("tasks/job")
        await scene.press("Cancel")
        await page.evaluate("document.activeElement.blur()")
        await page.keyboard.press("Escape")
        await expect(scene.dialog).to_have_count(0)
        await expect(page.get_by_role("heading", level=1)).to_have_text("job")


async def test_an_answer_that_viewers_share_does_not_hide_an_earlier_action(page, monkeypatch):
    monkeypatch.setattr(overview, "CACHE_TIME_RATIO", 1e12)
    monkeypatch.setattr(overview, "MAX_CACHE_TIME", 3600)  # Only the browser's clock decides here.
    async with serving(page) as scene:
        await scene.run("fails_once", id="job")
        await page.clock.set_fixed_time(began := datetime.now(UTC))
        await scene.open("failures")
        await expect(scene.row("ValueError")).to_be_visible()
        await scene.open("tasks/job")
        await scene.press("Retry")
        await expect(scene.state).to_have_text("Succeeded")
        await page.clock.set_fixed_time(began + timedelta(seconds=29))
        await scene.open("failures")
        await expect(scene.main).to_contain_text("No stored task has failed.")


async def test_the_shared_steps_do_not_hide_a_signal_that_was_just_sent(page, monkeypatch):
    monkeypatch.setattr(overview, "CACHE_TIME_RATIO", 1e12)
    monkeypatch.setattr(overview, "MAX_CACHE_TIME", 3600)
    scene = Scene(page)

    @scene.service.task
    async def asks(ctx: Context):
        await ctx.receive("first")
        await ctx.receive("second")

    async with scene.serving():
        await scene.service.submit(asks, id="job")
        await scene.until("job", lambda task: task.waiting == Waiting("signal", "first"))
        await scene.open("tasks/job")
        await scene.press("Send signal")
        await scene.confirm("Send")
        await expect(scene.row("second")).to_be_visible()
        await expect(scene.button("Send signal")).to_have_count(1)
