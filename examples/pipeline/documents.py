"""The app's own work, which knows nothing of tasks: files, and a reader that often fails."""

import asyncio
import random
import shutil
import uuid
from pathlib import Path

PAGES = Path("pages")
PUBLISHED = Path("published")
PUBLISHED.mkdir(exist_ok=True)


def folder_for(document: str) -> Path:
    """A document's id comes from a browser, so it is never used as a path."""
    return PAGES / uuid.uuid5(uuid.NAMESPACE_URL, document).hex


def split(document: str, text: str) -> list[int]:
    """Writes each paragraph as a page, and returns their numbers."""
    folder = folder_for(document)
    folder.mkdir(parents=True, exist_ok=True)
    pages = [page for page in "\n".join(text.splitlines()).split("\n\n") if page.strip()]
    for number, page in enumerate(pages, start=1):
        (folder / f"{number}.txt").write_text(page, encoding="utf-8")
    return list(range(1, len(pages) + 1))


async def recognise(document: str, number: int) -> str:
    """Stands for a slow service that answers 503 to one request in four."""
    await asyncio.sleep(random.uniform(0.3, 1.5))
    if random.random() < 0.25:
        raise ConnectionError("the reader answered 503")
    return " ".join((folder_for(document) / f"{number}.txt").read_text(encoding="utf-8").split())


def publish(document: str, texts: list[str]) -> str:
    path = PUBLISHED / f"{folder_for(document).name}.txt"
    path.write_text("\n\n".join(texts), encoding="utf-8")
    return path.as_posix()


def delete_pages(document: str) -> None:
    """Like any undo, it is safe to repeat, and to run before there is anything to undo."""
    if (folder := folder_for(document)).exists():
        shutil.rmtree(folder)
