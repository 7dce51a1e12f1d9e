"""The dashboard as a user meets it: real Chromium, and a real service on a real port."""

import asyncio
from contextlib import asynccontextmanager
from typing import Any

import pytest
from msgspec import Struct
from playwright.async_api import Error, expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from sluicegate import Context, Service, TaskRequest
from tests.support.browser import SHARED_LOOP
from tests.support.servers import listening

pytestmark = SHARED_LOOP

MARKUP = "<img src=x onerror=alert(1)> & \"quotes\" 'too' #?%+ 漢字"


class Order(Struct):
    item: str
    amount: int = 1


class Scene:
    """A service whose `held` tasks stop at two gates: in the work, and in the cleanup."""

    def __init__(self, page, **settings):
        self.page = page
        self.service = service = Service(":memory:", **settings)
        self.work, self.cleanup = asyncio.Event(), asyncio.Event()
        self.contexts = {}

        @service.task(default=True)
        async def echo(value: Any = None) -> Any:
            return value

        @service.task
        async def shout(words: str) -> str:
            return words.upper()

        @service.task
        async def order(order: Order) -> None:
            """Orders an item."""

        @service.schedule("0 0 29 2 *", timezone="Europe/Berlin", name="leap-day")
        @service.task
        async def fails_once(ctx: Context, message: str = "out of paper") -> str:
            if ctx.attempt == 1:
                raise ValueError(message)
            return "printed"

        @service.task(limit=1)
        async def held(ctx: Context, on_cancel: str = "raise") -> str:
            self.contexts[ctx.id] = ctx
            ctx.progress(0.25, MARKUP)
            try:
                await self.work.wait()
            except asyncio.CancelledError:
                await self.cleanup.wait()
                if on_cancel == "fail":
                    raise OSError("the disk is gone") from None
                if on_cancel == "raise":
                    raise
            return "done"

        self.panel = page.get_by_role("region", name="Task", exact=True)
        self.dialog = page.get_by_role("dialog")
        self.ids = page.locator("tbody a")

    @asynccontextmanager
    async def serving(self, app=None):
        async with self.service, listening(app or self.service.app) as http:
            self.url = str(http.base_url).rstrip("/")
            try:
                yield self
            finally:
                self.work.set()
                self.cleanup.set()

    async def open(self, path="/"):
        await self.page.goto(self.url + path)
        await expect(self.page.locator("#connection")).not_to_have_text("Connecting")

    async def come_back(self):
        """Returning to the tab updates it at once, which saves waiting for the next update."""
        await self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    async def run(self, kind, *input, id):
        await self.service.submit(kind, *input, id=id)
        await self.service.wait(id)

    async def press(self, name):
        await self.button(name).click()

    async def compose(self, kind, input):
        await self.press("New task")
        await self.dialog.get_by_label("Kind").select_option(kind)
        await self.dialog.get_by_label("Input").fill(input)
        return await self.dialog.get_by_label("Id", exact=True).input_value()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def row(self, task_id):
        link = self.page.get_by_role("link", name=task_id, exact=True)
        return self.page.get_by_role("row").filter(has=link)

    def slot(self, name):
        return self.panel.locator(f"[data-slot={name}]")

    def moment(self, name):
        return self.panel.locator(".moments li", has_text=name).locator("span")


def serving(page, **settings):
    return Scene(page, **settings).serving()


# Seeing


async def test_it_shows_the_queue_the_counts_and_why_each_task_waits(page):
    async with serving(page, capacity=3) as scene:
        await scene.service.submit("held", id="first", key="k")
        await scene.open()
        await expect(scene.row("first")).to_contain_text("25%")
        await scene.service.submit("held", id="limited")
        await scene.service.submit("echo", id="keyed", key="k")
        await scene.service.submit("echo", id="later", delay=5 * 3600)
        scene.contexts["first"].progress(0.75, "nearly")

        await expect(scene.row("first")).to_contain_text("75% · nearly")
        await expect(scene.row("first").get_by_role("progressbar")).to_have_attribute(
            "value", "0.75"
        )
        await expect(scene.row("limited")).to_contain_text("its kind is at its limit")
        await expect(scene.row("keyed")).to_contain_text("another task with its key")
        await expect(scene.row("later")).to_contain_text("Due in 5 h")
        await expect(page.locator(".count b")).to_have_text(["3", "1", "0", "0", "0", "0"])
        await expect(page.locator(".gauge")).to_contain_text("Full: new tasks are refused")
        await expect(page.locator("#nodes")).to_contain_text("1 of 100 workers busy")
        await expect(page.locator("#schedules")).to_contain_text("0 0 29 2 * (Europe/Berlin)")


async def test_a_waiting_task_says_why_and_its_children_name_it_and_take_no_places(page):
    scene = Scene(page, capacity=3)

    @scene.service.task
    async def parent(ctx: Context):
        await ctx.map("copies", "echo", range(5), delay=3600)

    async with scene.serving():
        await scene.service.submit(parent, id="root")
        await scene.open()
        await expect(scene.row("root")).to_contain_text("Waits for its children: copies")
        await expect(page.locator(".gauge")).to_contain_text("1 of 3 places in use")
        await scene.ids.first.click()
        await expect(scene.slot("parent")).to_have_text("root")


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


async def test_filters_and_pages_live_in_the_address(page):
    async with serving(page, concurrency=0) as scene:
        await scene.service.submit("shout", "a", id="odd-one")
        await scene.service.submit_many([TaskRequest("echo", id=f"t{n}") for n in range(26)])
        await scene.service.cancel("t7")
        await scene.open()
        await expect(scene.ids).to_have_count(25)
        await expect(scene.row("t25")).to_contain_text("Waits for a node that runs its kind")
        await expect(scene.row("t7")).to_contain_text("the handler did not start")

        await scene.press("Older")
        await expect(scene.ids).to_have_text(["t0", "odd-one"])
        await expect(scene.button("Older")).to_be_disabled()
        await scene.press("Newer")
        await expect(scene.ids.first).to_have_text("t25")

        await page.get_by_role("link", name="Cancelled 1").click()
        await expect(scene.ids).to_have_text(["t7"])
        await page.get_by_role("combobox", name="Kind").select_option("shout")
        await expect(page.get_by_text("No tasks match.")).to_be_visible()
        await page.get_by_role("combobox", name="State").select_option("Queued")
        await page.reload()
        await expect(scene.ids).to_have_text(["odd-one"])
        await page.go_back()
        await expect(scene.ids).to_have_count(0)


async def test_a_wrong_address_says_what_is_wrong_with_it(page):
    async with serving(page) as scene:
        await scene.open("/#?state=Asleep&task=nobody")
        await expect(page.locator("#tasks")).to_contain_text("state: must be one of Queued")
        await expect(scene.panel).to_contain_text("There is no such task")
        await expect(page.locator("#connection")).to_have_text("Live")

        await scene.run("echo", id="somebody")
        for another_route in ("..", "somebody/events"):
            await page.goto(f"{scene.url}/#?task={another_route}")
            await expect(scene.panel).to_contain_text(f"{another_route} ✕ There is no such task.")
        await page.get_by_label("Open a task by its id").fill(" somebody ")
        await page.keyboard.press("Enter")
        await expect(scene.slot("state")).to_have_text("Succeeded")


async def test_users_text_stays_text(page):
    async with serving(page) as scene:
        await scene.service.submit("fails_once", MARKUP, id=MARKUP, note=MARKUP, key=MARKUP)
        await scene.service.wait(MARKUP)
        await scene.service.submit("held", id="reporter")
        await scene.open()
        await expect(scene.row("reporter")).to_contain_text(MARKUP)
        await scene.row(MARKUP).click()
        for name in ("id", "note", "key", "detail", "error", "traceback"):
            await expect(scene.slot(name)).to_contain_text(MARKUP)
        await expect(scene.slot("input")).to_contain_text("<img src=x")
        await expect(page.locator("main img")).to_have_count(0)
        with pytest.raises(Error, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>markup</b>'")


# Steering


async def test_cancelling_is_not_cancelled_until_the_cleanup_has_finished(page):
    async with serving(page) as scene:
        await scene.service.submit("held", id="job")
        await scene.open("/#?task=job")
        await expect(scene.slot("detail")).to_contain_text("25%")
        await scene.press("Cancel")

        await expect(scene.slot("state")).to_have_text("Cancelling")
        await expect(scene.moment("Ended")).to_have_text("Not yet")
        await expect(scene.moment("Cleanup")).to_have_text("Not finished")
        await expect(scene.button("Retry")).to_be_disabled()
        await expect(scene.button("Cancel")).to_be_focused()

        scene.cleanup.set()
        await expect(scene.slot("state")).to_have_text("Cancelled")
        await expect(scene.moment("Cleanup")).to_have_text("Finished")
        await expect(scene.slot("title")).to_have_text("Attempt 1 cancelled")


async def test_a_cleanup_that_raised_is_not_shown_as_finished(page):
    async with serving(page) as scene:
        await scene.service.submit("held", "fail", id="job")
        scene.cleanup.set()
        await scene.open("/#?task=job")
        await expect(scene.slot("detail")).to_contain_text("25%")
        await scene.press("Cancel")
        await expect(scene.moment("Cleanup")).to_have_text("Ended with an error")
        await expect(scene.row("job")).to_contain_text("OSError: the disk is gone")


async def test_a_cancel_that_came_too_late_says_so(page):
    async with serving(page) as scene:
        await scene.service.submit("held", "return", id="job")
        scene.cleanup.set()
        await scene.open("/#?task=job")
        await expect(scene.slot("detail")).to_contain_text("25%")
        await scene.press("Cancel")
        await expect(scene.slot("answer")).to_have_text(
            "The cancel came too late: it is Succeeded."
        )
        await expect(scene.slot("result")).to_have_text('"done"')


async def test_a_retry_keeps_the_failed_attempt_and_its_traceback(page):
    async with serving(page) as scene:
        await scene.run("fails_once", id="job")
        await scene.open("/#?task=job")
        await scene.panel.get_by_text("Traceback", exact=True).click()
        await scene.press("Retry")
        await expect(scene.slot("title")).to_have_text(["Attempt 2 succeeded", "Attempt 1 failed"])
        await expect(scene.slot("traceback").last).to_be_visible()
        await expect(scene.slot("traceback").last).to_contain_text("raise ValueError(message)")


async def test_numbers_keep_their_digits_both_ways(page):
    async with serving(page) as scene:
        await scene.open()
        task_id = await scene.compose("echo", f"\ufeff [{2**53 + 1}, {-(10**30) - 1}, 1.0]\n")
        await scene.press("Submit")
        for name in ("input", "result"):
            await expect(scene.slot(name)).to_have_text(f"[ {2**53 + 1}, {-(10**30) - 1}, 1.0 ]")
        assert (await scene.service.get(task_id)).input == [2**53 + 1, -(10**30) - 1, 1.0]


async def test_the_form_says_what_a_kind_takes_and_sends_words_as_text(page):
    async with serving(page) as scene:
        await scene.open()
        await scene.compose("order", 'say "hi"')
        await expect(scene.dialog).to_contain_text("Orders an item.")
        await expect(scene.dialog).to_contain_text('Expected: {"item": string, "amount"?: integer}')
        await scene.dialog.get_by_label("Kind").select_option("shout")
        await expect(scene.dialog.get_by_label("Text")).to_be_checked()
        await scene.press("Submit")
        await expect(scene.slot("result")).to_have_text(r'"SAY \"HI\""')


async def test_a_refused_task_names_the_cause_and_keeps_what_was_typed(page):
    async with serving(page) as scene:
        await scene.run("echo", id="taken")
        await scene.open()
        await scene.compose("order", '{"item": "tea"}, "priority": 9')
        field, problem = scene.dialog.get_by_label("Input"), scene.dialog.get_by_role("alert")
        await scene.press("Submit")
        await expect(problem).to_contain_text("The input is not JSON")

        await field.fill('{"item": 5}')
        await scene.press("Submit")
        await expect(problem).to_contain_text("input.item: Expected `str`")
        await expect(field).to_be_focused()

        await field.fill('{"item": "tea"}')
        await scene.dialog.get_by_label("Id", exact=True).fill("taken")
        await scene.press("Submit")
        await expect(problem).to_contain_text("The id belongs to other work")
        await expect(field).to_have_value('{"item": "tea"}')
        assert len((await scene.service.list()).tasks) == 1


async def test_submitting_again_after_a_lost_answer_makes_one_task(page):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    async with serving(page) as scene:
        await scene.open()
        await page.route("**/tasks", lose_the_answer, times=1)
        task_id = await scene.compose("echo", "1")
        await scene.press("Submit")
        await expect(scene.dialog.get_by_role("alert")).to_contain_text("may have been stored")
        await scene.press("Submit")
        await expect(scene.slot("id")).to_have_text(task_id)
        await expect(scene.slot("answer")).to_contain_text("already there")
        assert [task.id for task in (await scene.service.list()).tasks] == [task_id]
        assert await scene.compose("echo", "1") != task_id


# Keyboard, selection and screens


async def test_a_task_is_opened_cancelled_and_closed_by_keyboard(page):
    async with serving(page, concurrency=0) as scene:
        await scene.service.submit_many([TaskRequest("echo", id=name) for name in ("old", "new")])
        await scene.open()
        await page.get_by_label("Open a task by its id").focus()
        for key in ("Tab", "ArrowDown", "Enter"):
            await page.keyboard.press(key)
        await expect(scene.slot("state")).to_have_text("Queued")
        for key in ("Tab", "Tab", "Enter"):
            await page.keyboard.press(key)
        await expect(scene.row("old")).to_contain_text("Cancelled")
        await expect(scene.moment("Taken")).to_have_text("Never")
        await page.keyboard.press("Escape")
        await expect(scene.panel).to_be_hidden()
        await expect(scene.row("old").get_by_role("link")).to_be_focused()


async def test_updates_take_neither_focus_nor_selection(page):
    async with serving(page, concurrency=0) as scene:
        await scene.service.submit("shout", "copy me", id="job")
        await scene.open("/#?state=Queued&task=job")
        link = scene.row("job").get_by_role("link")
        await link.focus()
        await scene.slot("input").evaluate("pre => getSelection().selectAllChildren(pre)")

        await scene.service.submit("echo", id="newer")
        await scene.come_back()
        await expect(scene.ids).to_have_text(["newer", "job"])
        await scene.service.cancel("job")
        await scene.come_back()
        await expect(scene.slot("state")).to_have_text("Cancelled")
        await expect(scene.row("job")).to_contain_text("No longer in this list")
        await expect(scene.row("job")).not_to_contain_text("Queued")
        await expect(link).to_be_focused()
        assert await page.evaluate("String(getSelection())") == '"copy me"'

        await link.blur()
        await scene.come_back()
        await expect(scene.ids).to_have_text(["newer"])


async def test_pause_stops_the_requests(page):
    await page.clock.install()
    async with serving(page) as scene:
        await scene.open()
        await scene.press("Pause")
        await expect(page.locator("#connection")).to_have_text("Paused")
        await page.evaluate(
            "() => { const real = fetch; window.sent = 0; fetch = (...a) => (sent++, real(...a)) }"
        )
        await scene.run("echo", id="meanwhile")
        await page.clock.run_for(10_000)
        assert await page.evaluate("sent") == 0
        await scene.press("Resume")
        await expect(scene.ids).to_have_text(["meanwhile"])
        assert await page.evaluate("sent") > 0


LOWEST_CONTRAST = """() => {
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const rgba = (colour) => {
    pen.clearRect(0, 0, 1, 1); pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1);
    return [...pen.getImageData(0, 0, 1, 1).data].map((part) => part / 255);
  };
  const light = (colour) => [0.2126, 0.7152, 0.0722].reduce(
    (sum, weight, i) => sum + weight * ((colour[i] + 0.055) / 1.055) ** 2.4, 0.05);
  const behind = (element) => {
    const colour = rgba(getComputedStyle(element).backgroundColor);
    return colour[3] ? colour : behind(element.parentElement);
  };
  const texts = [...document.querySelectorAll("body *")].filter(
    (each) => each.checkVisibility() && !each.children.length && each.textContent);
  return [light(behind(document.body)), Math.min(...texts.map((each) => {
    const ratio = light(rgba(getComputedStyle(each).color)) / light(behind(each));
    return Math.max(ratio, 1 / ratio);
  }))];
}"""


async def test_it_is_legible_in_light_and_dark_and_fits_a_narrow_screen(page):
    long = "W" * 200
    async with serving(page) as scene:
        await scene.run("echo", id="fine")
        await scene.run("fails_once", long, id=long)
        await scene.open(f"/#?task={long}")
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            brightness, contrast = await page.evaluate(LOWEST_CONTRAST)
            assert (brightness > 0.5) == (scheme == "light")
            assert contrast >= 4.5

        await page.set_viewport_size({"width": 320, "height": 640})
        await expect(scene.button("Retry")).to_be_in_viewport()
        assert await page.evaluate("document.documentElement.scrollWidth") == 320
        await scene.press("Close")
        await expect(scene.row(long).get_by_role("link")).to_be_focused()
        assert await page.evaluate("document.documentElement.scrollWidth") == 320


# Reaching the service


def mounted(app):
    return Starlette(routes=[Mount("/ops/my jobs", app)])


def behind_a_proxy_that_strips_the_prefix(app):
    async def proxy(scope, receive, send):
        if not scope["path"].startswith("/ops/my jobs"):
            return await HTMLResponse("", 404)(scope, receive, send)
        await app(scope | {"path": scope["path"][len("/ops/my jobs") :] or "/"}, receive, send)

    return proxy


@pytest.mark.parametrize("host", [mounted, behind_a_proxy_that_strips_the_prefix])
async def test_it_works_under_a_prefix_typed_without_its_slash(page, host):
    scene = Scene(page)
    async with scene.serving(host(scene.service.app)):
        await scene.run("fails_once", id="job")
        await page.goto(f"{scene.url}/ops/my jobs#?task=job", wait_until="commit")
        await scene.press("Retry")
        await expect(scene.slot("title").first).to_contain_text("Attempt 2")
        assert page.url == f"{scene.url}/ops/my%20jobs/#?task=job"


async def test_it_asks_for_the_token_and_keeps_it_for_the_tab(page):
    async with serving(page, token="s3cret") as scene:
        await scene.run("fails_once", id="job")
        await scene.open("/#?task=job")
        field = page.get_by_label("Token")
        await expect(field).to_be_focused()
        for typed, problem in [("“s3cret”", "only printable ASCII"), ("guess", "did not accept")]:
            await field.fill(typed)
            await field.press("Enter")
            await expect(page.get_by_role("alert")).to_contain_text(problem)

        await field.fill(" s3cret ")
        await field.press("Enter")
        await expect(scene.slot("state")).to_have_text("Failed")
        await page.reload()
        await scene.press("Retry")
        await expect(scene.slot("title").first).to_contain_text("Attempt 2")
        assert "s3cret" not in page.url


async def test_it_says_when_the_service_has_not_started_or_cannot_be_reached(page):
    service = Service(":memory:")
    alert = page.get_by_role("alert")
    async with listening(service.app) as http:
        await page.goto(str(http.base_url))
        await expect(alert).to_contain_text("pass lifespan=service.lifespan")
        await service.__aenter__()
        try:
            await expect(page.get_by_text("No tasks yet.")).to_be_visible()
            await expect(alert).to_have_count(0)
        finally:
            await service.__aexit__()
    await expect(alert).to_contain_text("The service cannot be reached. What you see is from")
    await expect(page.locator("#connection")).to_have_text("Offline")


async def test_no_page_may_frame_it(browser):
    scene = Scene(page := await browser.new_page())
    framing = HTMLResponse("<iframe src='/jobs/'></iframe>")
    host = Starlette(routes=[Mount("/jobs", scene.service.app), Mount("/", framing)])
    async with page, scene.serving(host):
        async with page.expect_console_message(lambda said: "frame-ancestors" in said.text):
            await page.goto(scene.url)
        await expect(page.frame_locator("iframe").locator("#compose")).to_have_count(0)
