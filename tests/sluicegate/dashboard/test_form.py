"""The form that submits a task."""

from datetime import timedelta

from playwright.async_api import expect

from tests.sluicegate.dashboard.scene import serving
from tests.support.browser import SHARED_LOOP

pytestmark = SHARED_LOOP


async def test_it_starts_from_an_example_that_works_and_is_clean_each_time(page):
    async with serving(page) as scene:
        await scene.open()
        first = await scene.compose("order")
        await expect(scene.dialog).to_contain_text("Orders an item.")
        await expect(scene.dialog).to_contain_text("integer · default 2 · at least 1 · at most 9")
        example = await scene.field("Input").input_value()
        await scene.field("Input").fill(example.replace("text", "tea"))
        await scene.field("Note").fill("urgent")
        await scene.confirm("Submit")
        await expect(scene.card("Details")).to_contain_text("urgent")
        assert (await scene.service.wait(first)).input == {"item": "tea", "amount": 2}

        assert await scene.compose("order") != first
        await expect(scene.field("Input")).to_have_value(example)
        await expect(scene.field("Note")).to_have_value("")


async def test_what_is_typed_is_what_is_stored(page):
    async with serving(page) as scene:
        await scene.open()
        for kind, typed, stored in [
            ("echo", f"\ufeff [{2**53 + 1}, {-(10**30) - 1}]\n", [2**53 + 1, -(10**30) - 1]),
            ("shout", ' say "hi"\n\\ twice', ' say "hi"\n\\ twice'),
        ]:
            task_id = await scene.compose(kind, typed)
            await scene.confirm("Submit")
            assert (await scene.service.get(task_id)).input == stored


async def test_what_is_typed_outlasts_another_kind_and_escape(page):
    async with serving(page) as scene:
        await scene.open()
        task_id = await scene.compose("echo", "21")
        await scene.field("Note").fill("urgent")
        await scene.field("Kind").select_option("double")
        await expect(scene.field("Input")).to_have_value("21")
        await page.keyboard.press("Escape")
        await expect(scene.dialog).to_have_count(0)
        await scene.press("New task")
        await scene.confirm("Submit")
        task = await scene.service.wait(task_id)
        assert (task.result, task.note) == (42, "urgent")


async def test_it_has_the_scheduling_options(page):
    async with serving(page) as scene:
        await scene.open()
        task_id = await scene.compose("echo")
        await scene.dialog.get_by_text("Scheduling").click()
        typed = {"Delay": "1,5", "Priority": "−3", "Expires": "60", "Group": " acme ", "Key": "k"}
        for label, text in typed.items():
            await scene.field(label).fill(text)
        await scene.field("Unique").select_option("Yes")
        await scene.press("Submit")
        await expect(scene.dialog.get_by_role("alert")).to_contain_text("Delay must be a number")
        await scene.field("Delay").fill("3,600")
        await scene.confirm("Submit")
        task = await scene.service.get(task_id)
        assert (task.priority, task.group, task.key) == (-3, "acme", "k")
        assert task.run_at - task.accepted_at == timedelta(hours=1)


async def test_a_refusal_is_visible_and_true_on_a_small_screen(page):
    await page.set_viewport_size({"width": 740, "height": 360})
    async with serving(page, capacity=1) as scene:
        await scene.service.submit("echo", id="taken", delay=3600)
        await scene.open()
        await scene.compose("double")
        await expect(scene.dialog).to_contain_text("The queue is full")
        problem = scene.dialog.get_by_role("alert")
        for typed, task_id, words in [
            ("seven", "new", "This kind takes a value like 1"),
            ('7, "priority": 9', "new", "The input is not JSON"),
            ('"7"', "new", "Expected a whole number, got text"),
            ("7", "taken", "The id belongs to other work"),
            ("7", "new", "queue is full"),
        ]:
            await scene.field("Input").fill(typed)
            await scene.field("Id").fill(task_id)
            await scene.press("Submit")
            await expect(problem).to_contain_text(words)
            await expect(problem).to_be_in_viewport(ratio=1)
            await expect(scene.field("Input")).to_have_value(typed)
        assert await scene.service.count() == 1


async def test_submitting_again_after_a_lost_answer_makes_one_task_and_says_so(page):
    async with serving(page) as scene:
        await scene.open()
        task_id = await scene.compose("echo", "1")
        await scene.lose_next_answer("**/tasks")
        await scene.press("Submit")
        await expect(scene.dialog.get_by_role("alert")).to_contain_text("may have been stored")
        await scene.field("Note").fill("a second thought")
        await scene.confirm("Submit")
        await expect(scene.notice).to_contain_text("already there")
        await expect(scene.notice).to_contain_text("ignored: note")
        assert [task.id for task in (await scene.service.list()).tasks] == [task_id]


async def test_back_closes_it_and_closing_it_leaves_no_trace_in_the_history(page):
    async with serving(page) as scene:
        await scene.open("nodes")
        await scene.follow("Tasks")
        await scene.compose("echo")
        await page.go_back()
        await expect(scene.dialog).to_have_count(0)
        await scene.compose("echo")
        await scene.confirm("Go back")
        await scene.compose("echo")
        await scene.confirm("Submit")
        for title in ("Tasks", "Nodes"):
            await page.go_back()
            await expect(page.get_by_role("heading", level=1)).to_have_text(title)
