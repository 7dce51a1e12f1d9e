"""Reaching the service: prefixes, proxies, the token, outages, and when nothing is asked."""

import re

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse
from starlette.routing import Mount

from sluicegate import Access, Context, Service
from tests.sluicegate.dashboard.scene import Scene, SlowLink, serving
from tests.support.browser import SHARED_LOOP, by_name
from tests.support.outages import Outage
from tests.support.servers import listening

pytestmark = SHARED_LOOP

COUNT_REQUESTS = """() => {
  const real = fetch;
  window.requests = [];
  window.fetch = (url, options) => (requests.push({ url, ...options }), real(url, options));
}"""
SET_HIDDEN = "(value) => Object.defineProperty(document, 'hidden', { value, configurable: true })"


def mounted(app):
    return Starlette(routes=[Mount("/ops/my jobs", app)])


def behind_a_proxy_that_strips_the_prefix(app):
    async def proxy(scope, receive, send):
        if not scope["path"].startswith("/ops/my jobs"):
            return await HTMLResponse("", 404)(scope, receive, send)
        await app(scope | {"path": scope["path"][len("/ops/my jobs") :] or "/"}, receive, send)

    return proxy


@pytest.mark.parametrize("host", [mounted, behind_a_proxy_that_strips_the_prefix])
async def test_it_works_over_plain_http_under_a_prefix_typed_without_its_slash(page, host):
    scene = Scene(page, authorize=lambda request: Access())
    async with scene.serving(host(scene.service.app)):
        await scene.run("fails_once", id="job")
        url = by_name(scene.url)
        await page.goto(f"{url}/ops/my jobs#?task=job", wait_until="commit")
        await scene.press("Retry")
        await expect(scene.card("Result")).to_contain_text("printed")
        assert page.url == f"{url}/ops/my%20jobs/#?task=job"
        await scene.compose("shout", "hi")
        await scene.confirm("Submit")
        await expect(scene.card("Result")).to_contain_text("HI")


async def test_the_token_is_kept_for_the_tab_until_signing_out_forgets_it_and_the_data(page):
    scene = Scene(page, token="s3cret")

    @scene.service.task
    async def talk(ctx: Context):
        await ctx.emit("confidential")

    async with scene.serving():
        await scene.run(talk, id="job")
        await scene.open("tasks/job")
        field = page.get_by_label("Token")
        await expect(field).to_be_focused()
        for typed, problem in [
            (" ", "Enter the token"),
            ("“s3cret”", "only printable ASCII"),
            ("guess", "did not accept"),
        ]:
            await field.fill(typed)
            await field.press("Enter")
            await expect(page.get_by_role("alert")).to_contain_text(problem)
        await field.fill(" s3cret ")
        await field.press("Enter")
        await expect(scene.state).to_have_text("Succeeded")
        await page.reload()
        await expect(scene.card("Output")).to_contain_text("confidential")

        await scene.press("Sign out")
        await expect(field).to_have_value("")
        assert await page.evaluate("sessionStorage.length + localStorage.length") == 0
        assert not re.search("confidential|talk|s3cret", await page.content() + page.url)


async def test_a_hosts_own_refusal_is_shown_and_no_token_is_asked_for(page):
    async def guard(scope, receive, send):
        problem = {"type": "urn:sluicegate:problem:access-denied", "title": "No", "detail": "staff"}
        refusal = JSONResponse(problem, 403, media_type="application/problem+json")
        is_file = scope["path"] == "/" or scope["path"].startswith("/dashboard/")
        await (scene.service.app if is_file else refusal)(scope, receive, send)

    scene = Scene(page)
    async with scene.serving(guard):
        await page.goto(scene.url)
        await expect(page.get_by_role("alert")).to_contain_text("No: staff.")
        await expect(page.get_by_label("Token")).to_have_count(0)


async def test_it_says_why_a_caller_is_refused(page):
    scene, alert = Scene(page), page.get_by_role("alert")
    async with scene.serving():
        await page.goto(by_name(scene.url))
        await expect(alert).to_contain_text("set Service(token=...)")
        await expect(alert).not_to_contain_text("Trying again")

    answers = [None]
    scene = Scene(page, authorize=lambda request: answers[-1])
    async with scene.serving():
        await page.goto(scene.url)
        await expect(alert).to_contain_text("sign in to the app")
        answers.append(Access(can={"submit"}))
        await page.reload()
        await expect(alert).to_contain_text("needs the 'read' permission")
        await expect(page.get_by_role("status")).to_have_text("Denied")


@pytest.mark.parametrize(
    "access, offered",
    [
        (Access(can={"read"}), []),
        (Access(group="acme", can={"read", "signal", "cancel"}), ["Cancel", "Send signal"]),
        (Access(group="acme"), ["New task", "Cancel", "Send signal"]),
    ],
)
async def test_it_offers_only_what_its_user_may_do(page, access, offered):
    scene, refused = Scene(page, authorize=lambda request: access), []
    page.on("response", lambda answer: answer.status == 403 and refused.append(answer.url))
    buttons = page.get_by_role("button").filter(has_not_text=re.compile("Freeze|Copy|More"))

    @scene.service.task
    async def asks(ctx: Context):
        await ctx.receive("go")

    async with scene.serving():
        await scene.run("fails_once", id="broken", group="acme")
        await scene.service.submit(asks, id="job", group="acme")
        await scene.until("job", lambda task: task.waiting and task.waiting.reason == "signal")
        await scene.open()
        await expect(scene.ids).to_have_text(["job", "broken"])
        await expect(page.get_by_label("Sections").get_by_role("link")).to_have_text(["Tasks"])
        may_steer = int("steer" in access.can)
        await expect(page.get_by_label("Select")).to_have_count(3 * may_steer)
        await scene.follow("Failed 1")
        await expect(scene.ids).to_have_text(["broken"])
        await expect(scene.button("Retry all")).to_have_count(may_steer)
        await scene.ids.click()
        await expect(scene.state).to_have_text("Failed")
        await expect(page.locator(".heading button")).to_have_count(3 * may_steer)
        await scene.open("tasks/job")
        await expect(buttons).to_have_text(offered)
        await scene.open("nodes")
        await expect(scene.main).to_contain_text("You have access only to the pages of tasks.")
        assert refused == []


async def test_old_data_shows_its_age_on_every_page(page):
    await page.clock.install()
    async with serving(page) as scene:
        await scene.open()
        await expect(scene.main).to_contain_text("are in order")
        async with Outage(page, "**/*", None):
            await scene.come_back()
            await expect(scene.main).not_to_contain_text("in order")
            await page.clock.fast_forward(600_000)
            await scene.follow("Nodes")
            await expect(page.get_by_role("alert")).to_contain_text("10 min ago")
            await expect(page.locator("tbody")).to_contain_text(re.compile("Was alive.*10 min ago"))


async def test_a_slow_service_is_shown_as_slow_and_an_action_as_busy(page):
    await page.clock.install()
    async with serving(page) as scene:
        await scene.open("kinds")
        async with SlowLink(page, re.compile("/(pause|overview)$")):
            await scene.press("Pause", scene.row("echo"))
            await expect(scene.button("Working…", scene.row("echo"))).to_be_disabled()
            await page.clock.fast_forward(9000)
            await expect(page.locator(".status")).to_have_text("Slow")
        await expect(scene.button("Resume", scene.row("echo"))).to_be_enabled()
        await expect(page.locator(".status")).to_have_text("Live")


async def test_it_says_when_the_service_has_not_started_or_does_not_answer(page):
    service = Service(":memory:")
    alert = page.get_by_role("alert")
    async with listening(service.app) as http:
        await page.goto(f"{http.base_url}/#/tasks")
        await expect(alert).to_contain_text("pass lifespan=service.lifespan")
        async with service:
            await expect(page.get_by_text("No tasks yet.")).to_be_visible()
            await expect(alert).to_have_count(0)
    await expect(alert).to_contain_text("The service did not answer. What you see is from")


async def test_the_report_of_an_action_that_met_an_outage_clears_with_it(page):
    await page.clock.install()
    async with serving(page) as scene:
        await scene.run("fails_once", id="job")
        await scene.open("tasks/job")
        async with Outage(page, "**/*", 502):
            await scene.press("Retry")
            await expect(scene.notice).to_contain_text("HTTP 502. The change may or may not")
            await expect(page.locator(".status")).to_have_text("Offline")
            await page.clock.fast_forward(6000)
            await expect(scene.notice).to_be_visible()
        await scene.come_back()
        await expect(scene.notice).to_have_count(0)
        await expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize("way", ["hidden", "frozen"])
async def test_a_hidden_or_frozen_view_asks_for_nothing(page, way):
    async def set_away(is_away):
        if way == "frozen":
            return await scene.press("Freeze view" if is_away else "Unfreeze view")
        await page.evaluate(SET_HIDDEN, is_away)
        await scene.come_back()

    await page.clock.install()
    await page.add_init_script(f"({COUNT_REQUESTS})()")
    async with serving(page) as scene:
        await scene.service.submit("held", id="job")
        await scene.until("job", lambda task: task.progress)
        await scene.open("tasks/job")
        await set_away(True)
        streams = "requests.filter(({ url }) => url.pathname.endsWith('/output'))"
        assert await page.evaluate(f"{streams}.map(({{ signal }}) => signal.aborted)") == [True]
        sent = await page.evaluate("requests.length")
        scene.work.set()
        await scene.service.wait("job")
        await page.clock.run_for(60_000)
        assert await page.evaluate("requests.length") == sent
        await set_away(False)
        await expect(scene.state).to_have_text("Succeeded")


async def test_no_page_may_frame_it(browser):
    scene = Scene(page := await browser.new_page())
    framing = HTMLResponse("<iframe src='/jobs/'></iframe>")
    host = Starlette(routes=[Mount("/jobs", scene.service.app), Mount("/", framing)])
    async with page, scene.serving(host):
        async with page.expect_console_message(lambda said: "frame-ancestors" in said.text):
            await page.goto(scene.url)
        await expect(page.frame_locator("iframe").locator("#app")).to_have_count(0)
