"""Where tasks come from: a folder with its tasks.jsonl, or MiniWoB++."""

import importlib.util
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ...errors import EnvError, suggest
from ...json_lines import read_json_lines, text_in, texts_in
from .actions import ALL_FORMS, parse
from .browser.gateway import FOLDER_ORIGIN
from .hooks import SCRIPTS, Hook, is_url

TASKS = "tasks.jsonl"
SHIPPED = Path(__file__).parents[2] / "builtin" / "web"
KEYS = ("page", "url", "check", "reset", "verify", "data", "solution", "split")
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
    reset: Hook | None = None
    verify: Hook | None = None
    data: str = "null"
    """JSON for the two hooks."""

    @property
    def served(self) -> bool:
        return not self.url.startswith(FOLDER_ORIGIN)

    @property
    def judge(self) -> str:
        return "verify" if self.verify else "check"

    @property
    def asks(self) -> bool:
        """Whether the check reads the final answer. What a verifier reads shows only in the solution."""
        if self.verify:
            return any((action := parse(reply)) and action.verb == "answer" for reply in self.solution)
        return bool(re.search(r"(?<![\w.#$'\"-])answer\b", self.check))


def find_folder(name: str) -> Path:
    """The user's, or else the app of that name that ships with GatherRL."""
    folder = Path(name).expanduser()
    if not folder.is_dir() and name.isidentifier() and (SHIPPED / name / TASKS).exists():
        return SHIPPED / name
    if not (name and folder.is_dir()):
        raise EnvError(f"There is no folder {folder.absolute()}. web:FOLDER takes one with pages and a {TASKS}.")
    return folder.resolve()


def tasks_file(folder: Path, given: object) -> Path:
    return folder / TASKS if given is None else Path(str(given)).expanduser()


def read_tasks(folder: Path, file: Path) -> list[WebTask]:
    def task(line: int, entry: dict[str, Any]) -> WebTask:
        start = on_page(folder, entry) if "page" in entry else on_app(folder, entry)
        if (split := text_in(entry, "split").lower() if "split" in entry else "train") not in SPLITS:
            raise EnvError(f"split must be train or test, not {split!r}.")
        for action in (solution := texts_in(entry, "solution")):
            if not parse(action):
                raise EnvError(f"its solution has {action!r}, which is none of {ALL_FORMS}.")
        check = text_in(entry, "check").rstrip("; ") if "check" in entry else ""
        instruction = text_in(entry, "instruction")
        return replace(start, instruction=instruction, check=check, solution=tuple(solution), split=split, line=line)

    def essence(task: WebTask) -> WebTask:
        return replace(task, solution=(), split="", line=0)

    tasks = read_json_lines(file, ("instruction",), KEYS, task)
    trained = {essence(each): each.line for each in tasks if each.split == "train"}
    for each in tasks:
        if each.split == "test" and (line := trained.get(essence(each))):
            raise EnvError(
                f"{file}, line {each.line}: this test task is trained on in line {line}. Delete one of them."
            )
    return tasks


def on_page(folder: Path, entry: dict[str, Any]) -> WebTask:
    name, rest = re.match(r"([^?#]*)(.*)", text_in(entry, "page"), re.DOTALL).groups()  # type: ignore[union-attr]
    page = (folder / unquote(name).replace("\\", "/")).resolve()
    if not (page.is_relative_to(folder.resolve()) and page.is_file()):
        remedy = " For a served app, write url in place of page." * is_url(name)
        raise EnvError(f"page must be a file inside {folder}, which {name!r} is not.{remedy}")
    if "check" not in entry:
        raise EnvError("it has no 'check'.")
    if hooks := [key for key in ("reset", "verify") if key in entry]:
        raise EnvError(f"{hooks[0]} is for a task with a url, and this one has a page.")
    return WebTask(f"{FOLDER_ORIGIN}/{quote(page.relative_to(folder.resolve()).as_posix())}{rest}")


def on_app(folder: Path, entry: dict[str, Any]) -> WebTask:
    if "url" not in entry:
        raise EnvError("it has no 'page', nor the 'url' of a served app.")
    if not is_url(url := text_in(entry, "url")):
        raise EnvError(f"url must begin with http://, https:// or /, unlike {url!r}.")
    if ("check" in entry) == ("verify" in entry):
        raise EnvError("it needs either 'verify' or 'check', and not both.")
    if "reset" not in entry:
        raise EnvError("it has no 'reset'. If no episode can change the app, say so with \"reset\": false.")
    reset = None if entry["reset"] is False else Hook.read("reset", entry["reset"], folder)
    verify = Hook.read("verify", entry["verify"], folder) if "verify" in entry else None
    return WebTask(url, reset=reset, verify=verify, data=json.dumps(entry.get("data"), sort_keys=True))


def open_pages(folder: Path, tasks: Sequence[WebTask]) -> None:
    """And every file in the folder that they name, so that a run records them before any episode has come to one."""
    found = {folder / unquote(urlsplit(task.url).path[1:]) for task in tasks if not task.served}
    waiting = sorted(found)
    while waiting:
        with (page := waiting.pop()).open("rb") as file:
            names = FILE_NAME.findall(file.read()) if page.suffix.lower() in LINKING else []
        for name in sorted(set(names)):
            path = unquote(name.decode(errors="replace"))
            linked = Path(os.path.normpath(folder / path[1:] if path.startswith("/") else page.parent / path))
            if linked not in found and linked.is_relative_to(folder) and os.path.isfile(linked):
                found.add(linked)
                waiting.append(linked)


def code_files(name: str, given: object) -> tuple[list[Path], list[Path]]:
    """Those that the tasks of `web:name` run, and the folder's other code, which those may run. None is run here."""
    try:
        tasks = read_tasks(folder := find_folder(name), tasks_file(folder, given))
    except EnvError:
        return [], []  # opening it says why
    hooks = dict.fromkeys(hook for task in tasks for hook in (task.reset, task.verify) if hook and not hook.url)
    beside = [file for file in folder.rglob("*") if file.suffix in SCRIPTS] if hooks else []
    return [file for hook in hooks for file in hook.files()], beside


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
        raise EnvError(f"miniwob:{task} needs miniwob, which is not installed: pip install miniwob playwright")
    pages = {page.stem: page for page in Path(found.origin).with_name("html").glob("miniwob/*.html")}
    if task not in pages:
        raise EnvError(f"MiniWoB++ has no task {task!r}. {suggest(task, pages)}")
    return pages[task]
