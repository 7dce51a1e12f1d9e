"""Real Chromium, as fixtures. A module that uses them sets `pytestmark = SHARED_LOOP`.

This is Playwright's async API: the sync one runs a loop of its own, which breaks async tests.
"""

import shutil
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

SHARED_LOOP = pytest.mark.asyncio(loop_scope="session")
PATIENCE_MS = 30_000
HOST = "shop.test"

_COMMANDS = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_NAMED = [f"--host-resolver-rules=MAP {HOST} 127.0.0.1", "--no-proxy-server"]
# Each new window would draw the address bar's popups, which costs more than the test itself. This
# switch replaces Playwright's own, so it repeats the features of that list that matter here.
_UNUSED = [
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,AimEnabled"
    ",DestroyProfileOnBrowserClose,HttpsUpgrades,HttpsFirstBalancedModeAutoEnable,LensOverlay"
    ",MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PaintHolding,PreconnectToSearch"
    ",AvoidUnnecessaryBeforeUnloadCheckSync,AvoidCorsURLLoaderRestartOnRedirect"
    ",ThirdPartyStoragePartitioning"
]


def by_name(url):
    """A browser treats this as another machine: over plain HTTP, it is no secure context."""
    return str(url).replace("127.0.0.1", HOST)


@asynccontextmanager
async def chromium():
    path = next(filter(None, map(shutil.which, _COMMANDS)), None)
    if path is None:
        pytest.skip(f"none of {', '.join(_COMMANDS)} is on PATH")
    arguments = _OFFLINE + _NAMED + _UNUSED
    expect.set_options(timeout=PATIENCE_MS)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path, args=arguments) as browser,
    ):
        yield browser


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    """A fresh tab. An uncaught error or a breach of the page's policy fails the test."""
    faults = []

    def note_breach(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    async with await browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", note_breach)
        yield page
    assert faults == []
