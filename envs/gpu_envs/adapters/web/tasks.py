"""Where tasks come from: a folder of local pages with its tasks.jsonl, or MiniWoB++."""

import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from ...errors import EnvError, suggest
from ...json_lines import read_json_lines, text_in, texts_in
from .actions import FORMS, parse
from .browser import INSTALL

TASKS = "tasks.jsonl"
SHIPPED = Path(__file__).parents[2] / "builtin" / "web"
SPLITS = ("train", "test")
LINKING = (".html", ".htm", ".xhtml", ".js", ".mjs", ".css")
FILE_NAME = re.compile(rb"""["'`(=]([^"'`()<>=?#\x00-\x1f]{1,200}?\.\w{1,5})(?=["'`)?#>\s])""")


@dataclass(frozen=True)
class WebTask:
    url: str
    instruction: str = ""
    check: str = ""
    """A JavaScript expression. MiniWoB++ has none, nor an instruction: its pages make their own."""
    solution: tuple[str, ...] = ()
    split: str = "train"
    line: int = 0

    @property
    def asks(self) -> bool:
        """Whether the check reads the final answer."""
        return bool(re.search(r"(?<![\w.#$'\"-])answer\b", self.check))


def find_folder(name: str) -> Path:
    """The user's, or else the app of that name that ships with GatherRL."""
    folder = Path(name).expanduser()
    if not folder.is_dir() and name.isidentifier() and (SHIPPED / name / TASKS).exists():
        return SHIPPED / name
    if not (name and folder.is_dir()):
        raise EnvError(f"There is no folder {folder.absolute()}. web:FOLDER takes one with pages and a {TASKS}.")
    return folder.resolve()


def read_tasks(folder: Path, file: Path) -> list[WebTask]:
    def task(line: int, entry: dict[str, Any]) -> WebTask:
        name, rest = re.match(r"([^?#]*)(.*)", text_in(entry, "page"), re.DOTALL).groups()  # type: ignore[union-attr]
        page = (folder / unquote(name).replace("\\", "/")).resolve()
        if not (page.is_relative_to(folder.resolve()) and page.is_file()):
            raise EnvError(f"page must be a file inside {folder}, which {name!r} is not.")
        if (split := text_in(entry, "split").lower() if "split" in entry else "train") not in SPLITS:
            raise EnvError(f"split must be train or test, not {split!r}.")
        for action in (solution := texts_in(entry, "solution")):
            if not parse(action):
                raise EnvError(f"its solution has {action!r}, which is none of {FORMS}.")
        check = text_in(entry, "check").rstrip("; ")
        return WebTask(page.as_uri() + rest, text_in(entry, "instruction"), check, tuple(solution), split, line)

    tasks = read_json_lines(file, ("instruction", "page", "check"), ("solution", "split"), task)
    trained = {(each.url, each.instruction, each.check): each.line for each in tasks if each.split == "train"}
    for each in tasks:
        if each.split == "test" and (line := trained.get((each.url, each.instruction, each.check))):
            raise EnvError(
                f"{file}, line {each.line}: this test task is trained on in line {line}. Delete one of them."
            )
    return tasks


def open_pages(folder: Path, tasks: Sequence[WebTask]) -> None:
    """And every file in the folder that they name. A run records what Python opens, but not the browser."""
    found = {Path(url2pathname(urlsplit(task.url).path)) for task in tasks}
    waiting = sorted(found)
    while waiting:
        with (page := waiting.pop()).open("rb") as file:
            names = FILE_NAME.findall(file.read()) if page.suffix.lower() in LINKING else []
        for name in sorted(set(names)):
            linked = Path(os.path.normpath(page.parent / unquote(name.decode(errors="replace"))))
            if linked not in found and linked.is_relative_to(folder) and os.path.isfile(linked):
                found.add(linked)
                waiting.append(linked)


def of_split(tasks: Sequence[WebTask], split: str | None, file: Path) -> list[WebTask]:
    if split not in (None, "all", *SPLITS):
        raise EnvError(f"split must be train, test or all, not {split!r}.")
    if chosen := [task for task in tasks if split == "all" or task.split == (split or "train")]:
        return chosen
    if split != "test":
        raise EnvError(f"{file} has no task for training: all are in the test split.")
    raise EnvError(f'{file} has no task with "split": "test". Give some that, or score the others with split=train.')


def miniwob_page(task: str) -> Path:
    found = importlib.util.find_spec("miniwob")
    if not found or not found.origin:
        raise EnvError(f"miniwob:{task} needs miniwob, which is not installed: pip install {INSTALL}")
    pages = {page.stem: page for page in Path(found.origin).with_name("html").glob("miniwob/*.html")}
    if task not in pages:
        raise EnvError(f"MiniWoB++ has no task {task!r}. {suggest(task, pages)}")
    return pages[task]
