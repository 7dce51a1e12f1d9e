"""The dashboard, for a caller who has only some tasks."""

from playwright.async_api import expect

from sluicegate import Access, TaskRequest
from tests.sluicegate.dashboard.scene import Scene
from tests.support.browser import SHARED_LOOP

pytestmark = SHARED_LOOP


async def test_a_scoped_viewer_has_the_pages_of_its_own_tasks(page):
    access = Access(group="acme", kinds={"shout"}, can={"read", "submit"})
    scene, main = Scene(page, authorize=lambda request: access), page.get_by_role("main")
    async with scene.serving():
        await scene.service.submit_many(
            [TaskRequest("shout", "hi", id=f"own-{n}", group="acme", delay=60) for n in range(52)]
        )
        await scene.service.submit("shout", "hi", id="private", group="bolt", delay=60)
        await page.goto(f"{scene.url}#/tasks")
        await expect(page.locator("[href='#/tasks?state=Queued']")).to_contain_text("52")
        await expect(main).not_to_contain_text("private")
        sections = page.get_by_role("navigation", name="Sections").get_by_role("link")
        await expect(sections).to_have_text(["Tasks"])

        await page.get_by_role("link", name="own-51").click()
        await expect(page.get_by_role("heading", level=1)).to_contain_text("own-51")
        await page.get_by_role("button", name="New task").click()
        await expect(page.get_by_role("dialog").get_by_label("Kind")).to_have_text("shout")

        await page.goto(f"{scene.url}#/nodes")
        await expect(main).to_contain_text("You have access only to the pages of tasks.")
