"""Stands between a page and its server, as a proxy or a network that fails."""

from tests.support.browser import HOST


async def hurry(page):
    """The page waits a second before it tries again. This cuts each such wait to 50 ms."""
    await page.add_init_script(
        """const later = setTimeout;
        setTimeout = (call, wait, ...rest) => later(call, wait === 1000 ? 50 : wait, ...rest);"""
    )


class Outage:
    """Matching requests get this status and a proxy's page, or with None no answer at all."""

    def __init__(self, page, pattern, status, *, is_delivered=False):
        self._page, self._pattern, self._status = page, pattern, status
        self._is_delivered = is_delivered
        self._is_over = False

    async def __aenter__(self):
        await self._page.route(self._pattern, self._answer)

    async def __aexit__(self, *_):
        self._is_over = True

    async def _answer(self, route):
        if self._is_over:
            return await route.fallback()
        if self._is_delivered:  # Only the browser knows the host's name.
            url = route.request.url.replace(HOST, "127.0.0.1")
            assert (await route.fetch(url=url, headers={"origin": url.split("/jobs")[0]})).ok
        if self._status is None:
            return await route.abort()
        await route.fulfill(status=self._status, content_type="text/html", body="<h1>Sorry</h1>")
