"""The app's own work, which knows nothing of tasks: files, and a reader that often fails."""

import asyncio
import math
import random
import shutil
import uuid
from pathlib import Path

UPLOADS, PAGES, PUBLISHED = Path("uploads"), Path("pages"), Path("published")
MAX_PAGES = 1000


def path_in(folder: Path, *names: str | None) -> Path:
    """The names come from a browser, so they are never used as a path."""
    folder.mkdir(exist_ok=True)
    return folder / uuid.uuid5(uuid.NAMESPACE_URL, repr(names)).hex


def save_upload(customer: str, text: str) -> str:
    upload = uuid.uuid4().hex
    path_in(UPLOADS, customer, upload).write_bytes(text.encode())
    return upload


def split(document: str, customer: str | None, upload: str) -> list[int]:
    """Writes each paragraph as a page, or several if there are many. Returns the pages' numbers."""
    text = path_in(UPLOADS, customer, upload).read_text(encoding="utf-8")
    paragraphs = [each for each in text.split("\n\n") if each.strip()]
    size = math.ceil(len(paragraphs) / MAX_PAGES) or 1
    pages = ["\n\n".join(paragraphs[n : n + size]) for n in range(0, len(paragraphs), size)]
    (folder := path_in(PAGES, document)).mkdir(exist_ok=True)
    for number, page in enumerate(pages, start=1):
        (folder / f"{number}.txt").write_text(page, encoding="utf-8")
    return list(range(1, len(pages) + 1))


async def recognise(document: str, number: int) -> int:
    """Stands for a slow service that answers 503 to one request in four. Counts the words."""
    await asyncio.sleep(random.uniform(0.3, 1.5))
    if random.random() < 0.25:
        raise ConnectionError("the reader answered 503")
    page = path_in(PAGES, document) / f"{number}.txt"
    paragraphs = page.read_text(encoding="utf-8").split("\n\n")
    text = "\n\n".join(" ".join(each.split()) for each in paragraphs)
    page.with_suffix(".read").write_text(text, encoding="utf-8")
    return len(text.split())


def publish(document: str, numbers: list[int], customer: str | None, upload: str) -> None:
    folder = path_in(PAGES, document)
    pages = [(folder / f"{number}.read").read_bytes() for number in numbers]
    path_in(PUBLISHED, customer, upload).write_bytes(b"\n\n".join(pages))


def delete_pages(document: str) -> None:
    """Like any undo, it is safe to repeat, and to run before there is anything to undo."""
    if (folder := path_in(PAGES, document)).exists():
        shutil.rmtree(folder)
