"""Finding tasks, and acting on many of them."""

import re

from playwright.async_api import expect

from sluicegate import Context
from tests.sluicegate.dashboard.scene import MARKUP, Scene, SlowLink, numbered, serving
from tests.support.browser import SHARED_LOOP
from tests.support.outages import Outage

pytestmark = SHARED_LOOP


async def test_each_row_says_where_its_task_stands_and_follows_it(page):
    async with serving(page) as scene:
        await scene.service.submit("held", id="first", key="k")
        await scene.until("first", lambda task: task.progress)
        await scene.service.submit("held", id="limited")
        await scene.service.submit("echo", id="keyed", key="k")
        await scene.service.submit("echo", id="later", delay=5 * 3600)
        await scene.open("tasks")
        await expect(scene.row("first")).to_contain_text(f"25% · {MARKUP}")
        await expect(scene.row("limited")).to_contain_text("Waiting for its kind's limit")
        await expect(scene.row("keyed")).to_contain_text("an earlier task with its key (first)")
        await expect(scene.row("later")).to_contain_text("Waiting for its time · due in 5 h")
        scene.work.set()
        await expect(scene.row("keyed")).to_contain_text("Succeeded")


async def test_counts_filters_and_rows_agree(page, address):
    scene = Scene(page, address)

    @scene.service.task
    async def parent(ctx: Context):
        await ctx.map("copies", "fails_once", ["a", "b"], return_errors=True)

    async with scene.serving():
        await scene.run_many("fails_once", numbered("f", 52))
        await scene.run("shout", "a", id="fine")
        await scene.run(parent, id="root")
        await scene.open()
        await scene.follow("Failed 54")
        await expect(page.get_by_role("link", name="All 56")).to_be_visible()
        await page.get_by_label("Include children").uncheck()
        await expect(page.get_by_role("link", name="Failed 52")).to_be_visible()
        await expect(scene.ids.first).to_have_text("f51")

        await page.get_by_label("Kind").select_option("shout")
        await expect(page.get_by_role("link", name="Failed 0")).to_be_visible()
        await scene.follow("Succeeded 1")
        await expect(scene.ids).to_have_text(["fine"])

        await page.goto(f"{scene.url}/#?state=failed")
        await expect(page.locator(".tabs [aria-current]")).to_have_text("Failed 52")


async def test_every_filter_lives_in_the_address(page, address):
    async with serving(page, address) as scene:
        await scene.run("fails_once", "key", id="broken")
        await scene.run("echo", id="keyed", key="a&b=c")
        await scene.run("echo", id="grouped", group="東京 #1")
        await scene.service.submit("echo", id="later", delay=3600)
        await scene.open("tasks")
        await scene.press("More filters")
        everything = ["later", "grouped", "keyed", "broken"]
        for label, typed, found in [
            ("Id starts with", " bro ", ["broken"]),
            ("Error type", "KeyError", ["broken"]),
            ("Key", "a&b=c", ["keyed"]),
            ("Group", "東京 #1", ["grouped"]),
            ("Parent", "keyed", []),
            ("Since", "2999-01-01T00:00", []),
            ("Until", "2001-01-01T00:00", []),
        ]:
            for text, rows in [(typed, found), ("", everything)]:
                await page.get_by_label(label, exact=True).fill(text)
                await page.keyboard.press("Enter")
                await expect(scene.card("Tasks")).to_be_visible()
                await expect(scene.ids).to_have_text(rows)
        await page.get_by_label("Waiting for").select_option("time")
        await page.reload()
        await expect(scene.ids).to_have_text(["later"])
        await page.get_by_title("Remove this filter").click()
        await expect(scene.ids).to_have_text(everything)


async def test_no_list_or_action_ignores_a_filter_that_is_on_screen(page):
    async with serving(page) as scene:
        await scene.run("echo", id="new")
        await scene.open("tasks?state=Succeeded")
        await scene.press("More filters")
        await page.get_by_label("Id starts with").press_sequentially("old")
        await expect(scene.button("Delete all")).to_be_disabled()
        await page.get_by_label("Id starts with").clear()
        await expect(scene.button("Delete all")).to_be_enabled()

        await page.get_by_label("Until").press_sequentially("01012001")
        for kind in ("echo", "shout"):
            await expect(page.get_by_role("alert")).to_contain_text("Until needs a date and a time")
            await expect(scene.card("Tasks")).to_have_count(0)
            await page.get_by_label("Kind", exact=True).select_option(kind)
        await page.go_back()
        await expect(page.get_by_label("Kind")).to_have_value("echo")
        await expect(scene.ids).to_have_text(["new"])
        await expect(page.locator(".filters :invalid")).to_have_count(0)


async def test_an_action_on_all_from_a_later_page_ends_on_the_first(page):
    async with serving(page) as scene:
        await scene.run_many("fails_once", numbered("f", 51))
        await scene.open("tasks?state=Failed")
        await scene.follow("Older")
        await expect(scene.ids).to_have_text(["f0"])
        await scene.press("Retry all")
        await expect(scene.button("Retry 51 tasks")).to_be_visible()
        await scene.run("fails_once", id="later")
        await scene.confirm("Retry 51 tasks")
        await expect(scene.ids).to_have_text(["later"])


async def test_a_wrong_address_says_what_is_wrong_with_it(page):
    async with serving(page) as scene:
        for address, words in [
            ("tasks?state=Asleep", "state: must be one of Queued"),
            ("tasks?knid=echo", "knid: is not one of the parameters"),
            ("tasks/100%", "There is no such task"),
            ("tasks/..", "There is no such task"),
            ("tasks/a%2Fevents", "There is no such task"),
            ("constructor", "No such page"),
        ]:
            await scene.open(address)
            await expect(scene.main).to_contain_text(words)
            await expect(page.locator(".status")).to_have_text("Live")


async def test_a_cursor_and_an_answer_belong_to_their_view(page):
    async with serving(page) as scene:
        await scene.run_many("echo", numbered("t", 110), delay=3600)
        await scene.run("shout", "a", id="other")
        await scene.open("tasks?kind=echo")
        await scene.follow("Older")
        await expect(scene.ids.first).to_have_text("t59")
        await scene.come_back()  # For a moment, the first page's own answer would be used again.

        async with SlowLink(page, re.compile(r"/tasks\?kind=echo")) as slow:
            await scene.follow("Newer")
            await slow.asked.wait()
            await expect(scene.ids).to_have_count(0)
            await expect(page.get_by_role("link", name="Older")).to_have_count(0)
            await page.get_by_label("Kind").select_option("shout")
            await expect(scene.ids).to_have_text(["other"])
        await expect(scene.ids).to_have_text(["other"])
        assert "cursors" not in page.url


async def test_a_new_page_opens_at_its_top_with_its_own_rows(page):
    async with serving(page) as scene:
        await scene.run_many("echo", numbered("t", 100), delay=3600)
        await scene.open("tasks")
        await page.get_by_label("Select t50").check()
        await page.get_by_role("link", name="Older").last.click()
        await expect(scene.ids).to_have_text(numbered("t", 50)[::-1])
        await expect(scene.ids.first).to_be_in_viewport()
        await expect(scene.button("Cancel selected")).to_have_count(0)


async def test_a_filter_chosen_offline_shows_no_rows_of_another(page):
    async with serving(page) as scene:
        await scene.run("echo", id="fine")
        await scene.open("tasks")
        async with Outage(page, "**/*", None):
            await scene.follow("Failed 0")
            await expect(page.locator(".status")).to_have_text("Offline")
            await expect(scene.ids).to_have_count(0)
        await scene.come_back()
        await expect(scene.main).to_contain_text("No roots match.")


async def test_a_selection_holds_the_list_still_and_is_all_that_is_acted_on(page, address):
    async with serving(page, address) as scene:
        await scene.run_many("echo", ["a", "b", "c"], delay=3600)
        await scene.open("tasks")
        await page.get_by_label("Select a").check()
        await page.get_by_label("Select c").check()
        await scene.service.submit("echo", id="d", delay=3600)
        async with page.expect_response("**/overview"):
            await scene.come_back()
        await expect(scene.button("Retry selected")).to_have_count(0)
        await scene.press("Cancel selected")
        await expect(scene.button("Cancel 2 tasks")).to_be_visible()
        await expect(scene.ids).to_have_text(["c", "b", "a"])
        await scene.confirm("Cancel 2 tasks")
        await expect(scene.notice).to_have_text("2 tasks asked to stop.")
        await expect(page.locator(".list .badge")).to_have_text(["Queued", "Cancelled"] * 2)


async def test_an_action_on_a_filter_takes_no_more_than_was_confirmed(page, address):
    async with serving(page, address) as scene:
        for prefix in "ab":
            await scene.run_many("echo", numbered(prefix, 600), delay=3600)
        await scene.open("tasks?state=Queued")
        await scene.press("Cancel all")
        await expect(scene.button("Cancel 1,200 tasks")).to_be_visible()
        await scene.press("Go back")
        assert await scene.service.count(state="Queued") == 1200

        await scene.press("Cancel all")
        await expect(scene.button("Cancel 1,200 tasks")).to_be_visible()
        await scene.service.submit("echo", id="since", delay=3600)
        await scene.confirm("Cancel 1,200 tasks")
        await expect(scene.ids).to_have_text(["since"])

        await scene.follow("Cancelled 1,200")
        await scene.press("Delete all")
        await expect(scene.button("Delete 1,200 tasks")).to_be_visible()
        await scene.service.cancel("since")
        await scene.confirm("Delete 1,200 tasks")
        assert await scene.service.count() == 1


async def test_the_keyboard_reaches_everything_by_short_paths(page):
    async def press(*keys):
        for key in keys:
            await page.keyboard.press(key)

    async with serving(page) as scene:
        await scene.run_many("echo", numbered("t", 60), delay=3600)
        await scene.open("tasks")
        entries = await page.evaluate("history.length")
        await page.get_by_label("Kind").focus()
        await press("ArrowDown", "ArrowDown", "ArrowUp")
        assert await page.evaluate("history.length") == entries + 1
        await page.get_by_label("Kind").select_option("")

        older = page.get_by_role("link", name="Older")
        await older.first.focus()
        await press("Tab", "Tab")
        await expect(older.last).to_be_focused()
        await press("Shift+Tab", "ArrowDown", "Space")
        await expect(page.get_by_label("Select t58")).to_be_checked()
        await press("Enter")
        await expect(scene.state).to_have_text("Queued")
        await press("Tab", "Enter")
        await expect(scene.dialog).to_be_visible()
        await press("Escape")
        await expect(scene.button("Cancel")).to_be_focused()
        await press("Escape")
        await expect(scene.row("t58").get_by_role("link")).to_be_focused()


async def test_a_great_many_roots_are_not_counted_and_their_bound_is_marked(page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    async with serving(page, capacity=20_000) as scene:
        for prefix in "abcdefghijk":
            await scene.run_many("echo", numbered(prefix, 1000), delay=3600)
        await scene.run("echo", id="fine")
        await scene.open("tasks")
        await expect(page.locator(".states b")).to_have_text(
            ["≤11,001", "≤11,000", "0", "0", "1", "0", "0"]
        )
        assert {url.partition("/count?")[2] for url in asked} == {"", "state=Succeeded&roots=true"}
