"""Every view, in light and dark, on a narrow phone, and in a second browser engine."""

from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from sluicegate import Context
from tests.sluicegate.dashboard.scene import Scene
from tests.support.browser import SHARED_LOOP
from tests.support.firefox import firefox

pytestmark = SHARED_LOOP

LONG = "generate_monthly_invoice_" * 3 + "2030-01-01T06:23:00Z"

FAINT_TEXTS = """() => {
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
  return [...document.querySelectorAll("#app *")].filter((each) => {
    if (!each.checkVisibility() || each.children.length || !each.textContent) return false;
    const ratio = light(rgba(getComputedStyle(each).color)) / light(behind(each));
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((each) => each.outerHTML);
}"""
SMALL_TARGETS = """() => [...document.querySelectorAll("a, button, input, select, summary")]
  .filter((each) => {
    const { width, height } = (each.closest(".check") ?? each).getBoundingClientRect();
    return each.checkVisibility() && Math.min(width, height) < 43.5;
  }).map((each) => each.outerHTML)"""
OVERLAPS = """() => {
  const boxes = [...document.querySelectorAll("main :is(a, button)")].filter((each) =>
    each.checkVisibility()).map((each) => [each.outerHTML, each.getBoundingClientRect()]);
  const shared = (a, b, from, to) => Math.min(a[to], b[to]) - Math.max(a[from], b[from]) > 1;
  return boxes.filter(([, a]) => boxes.some(([, b]) =>
    a !== b && shared(a, b, "left", "right") && shared(a, b, "top", "bottom"))
  ).map(([html]) => html);
}"""
CUT_OFF = """() => [...document.querySelectorAll("html, main, .card, .card *, dialog, .body")]
  .filter((each) => each.clientWidth && each.scrollWidth > each.clientWidth + 8)
  .map((each) => each.outerHTML.slice(0, 200))"""


VIEWS = {  # Each has its address, and something that it shows once it has loaded.
    "overview": "Throughput",
    f"tasks?group={LONG}": "Waiting for a signal",
    "failures": "ValueError",
    "kinds": "Paused",
    "groups": "Set limits",
    "schedules": "Run now",
    "nodes": "Alive",
    f"tasks/{LONG}": "Traceback",
    "tasks/tree": "Output",
}


@asynccontextmanager
async def long_names_everywhere(page):
    scene = Scene(page)

    @scene.service.task(name=LONG)
    async def tree(ctx: Context):
        await ctx.add_undo(LONG, "echo")
        await ctx.map("pages", "fails_once", [LONG], return_errors=True)
        await ctx.emit(LONG)
        return await ctx.receive(LONG[1:], bool)

    async with scene.serving():
        await scene.run("fails_once", LONG, id=LONG, group=LONG)
        await scene.service.submit(LONG, id="tree", group=LONG, note=LONG)
        await scene.until("tree", lambda task: task.waiting and task.waiting.reason == "signal")
        await scene.service.set_schedule(LONG, LONG, cron="0 0 29 2 *")
        await scene.service.set_schedule("digest", "echo", every=86_400)
        await scene.service.run_schedule("digest")
        await scene.service.pause(kind="shout")
        yield scene


async def test_every_view_is_legible_and_fits_a_phone(page):
    async def check(view):
        for scheme, background in [("light", "rgb(245, 246, 248)"), ("dark", "rgb(13, 17, 23)")]:
            await page.emulate_media(color_scheme=scheme)
            await expect(page.locator("body")).to_have_css("background-color", background)
            assert (view, await page.evaluate(FAINT_TEXTS)) == (view, [])
        assert (view, await page.evaluate(SMALL_TARGETS)) == (view, [])
        assert (view, await page.evaluate(OVERLAPS)) == (view, [])
        assert (view, await page.evaluate(CUT_OFF)) == (view, [])

    await page.set_viewport_size({"width": 320, "height": 640})
    async with long_names_everywhere(page) as scene:
        for address, words in VIEWS.items():
            await scene.open(address)
            await expect(scene.main).to_contain_text(words)
            await check(address)
        await scene.compose("order")
        await scene.dialog.get_by_text("Scheduling").click()
        await check("the form")

        await page.set_viewport_size({"width": 1130, "height": 640})  # The narrowest with tables.
        for address in ("schedules", "kinds", "groups", "nodes"):
            await scene.open(address)
            assert (address, await page.evaluate(CUT_OFF)) == (address, [])


@pytest.mark.slow
async def test_it_works_in_firefox(tmp_path):
    async def press(*names):
        for name in names:
            await browser.click(f"//button[.='{name}']")

    async def see(words):
        await browser.find(f"//*[@id='app'][contains(., '{words}')]")

    async with long_names_everywhere(None) as scene, firefox(tmp_path) as browser:
        for address, words in VIEWS.items():
            await browser.call("Navigate", url=f"{scene.url}/#/{address}")
            await see(words)
            assert await browser.evaluate(CUT_OFF) == [], address
        await press("Send signal")
        await browser.fill("//textarea", "true")
        await press("Send")
        await see("The signal is stored.")
        assert (await scene.service.wait("tree")).result is True

        await press("New task")
        await browser.fill("//textarea", str(2**53 + 1))
        await press("Submit")
        await browser.find(f"//section[@aria-label='Result']//pre[.='{2**53 + 1}']")
        await press("Copy")
        await see("Copied.")

        await browser.call("Navigate", url=f"{scene.url}/#/tasks?state=Failed")
        await browser.click("//input[@aria-label='Select this page']")
        await press("Retry selected", "Retry 1 task")
        await see("1 task queued again.")
        assert (await scene.service.wait(LONG)).result == "printed"
