"""Tasks as frames of the browser's one page, so that one message steps them all."""

import base64
import io
import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import EnvError, import_extra, require_count, require_number
from .actions import FORMS, Page, index_of, parse
from .browser import Browser
from .tasks import TASKS, WebTask, find_folder, miniwob_page, of_split, open_pages, read_tasks

MINIWOB_SIZE, LONGEST_SIDE = (160, 210), 4096
SET = "gatherrl.sets[arguments[0]]"


class Outcome(NamedTuple):
    page: Page
    """Its `instruction`, `elements`, the directions in which it `scrolls`, and whether it `asks` for an answer."""
    score: float
    """The page's verdict, where 1 is success."""
    reward: float
    """The change of the score, so that an episode's return is its last score."""
    ended: bool
    problem: str | None = None
    """Why the action did nothing."""
    check_error: str | None = None


class World:
    def __init__(
        self,
        tasks: Sequence[WebTask],
        count: int,
        size: tuple[int, int],
        settings: Mapping[str, Any],
        file: Path | None,
    ) -> None:
        require_count("max_episode_steps", settings["max_episode_steps"])
        require_number("settle_ms", settle_ms := settings.get("settle_ms", 0), 0, 60_000)
        self.tasks, self.count, self.size, self.settings, self.file = tasks, count, size, settings, file
        self.settle_ms, self.name = settle_ms, secrets.token_hex(4)
        self.playing: dict[int, WebTask] = {}
        self.steps: dict[int, int] = {}
        self.pages: dict[int, Page] = {}
        self.paid: dict[int, float] = {}
        # Files are often sorted by kind of task, and an evaluation may have fewer episodes than there are tasks.
        self.shuffled = [tasks[index] for index in np.random.default_rng(0).permutation(len(tasks))]
        self.browser, self.is_open = Browser.acquire(), True
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def begin(self, seeds: Mapping[int, int]) -> list[Outcome]:
        """By row. Consecutive seeds give each task once before any twice, so an evaluation's cover them evenly."""
        outcomes = self.begin_tasks({row: (self.shuffled[seed % len(self.tasks)], seed) for row, seed in seeds.items()})
        for row, outcome in zip(seeds, outcomes, strict=True):
            if outcome.ended and self.file:
                place = f"{self.file}, line {self.playing[row].line}"
                raise EnvError(f"{place}: its check passes before any action. gatherrl check-env finds all such tasks.")
        return outcomes

    def begin_tasks(self, tasks: Mapping[int, tuple[WebTask, int]]) -> list[Outcome]:
        self.playing |= {row: task for row, (task, _) in tasks.items()}
        self.steps |= dict.fromkeys(tasks, 0)
        self.paid |= dict.fromkeys(tasks, 0.0)
        starts = {row: {"url": x.url, "check": x.check, "seed": seed % 2**32} for row, (x, seed) in tasks.items()}
        return self._play([{"row": row, "start": start} for row, start in starts.items()])

    def act(self, replies: Mapping[int, str]) -> list[Outcome]:
        """An answer ends the episode. A reply that is no action, or names no element, changes nothing."""
        orders: list[dict[str, Any]] = []
        for row, reply in replies.items():
            action, self.steps[row] = parse(reply), self.steps[row] + 1
            index = index_of(action, self.pages[row]["elements"]) if action and action.target is not None else None
            if not action:
                orders.append({"row": row, "problem": f"That was no action. Use {FORMS}."})
            elif action.verb == "answer":
                orders.append({"row": row, "answer": action.text})
            elif action.target is not None and index is None:
                orders.append({"row": row, "problem": "There is no such element in view."})
            else:
                orders.append({"row": row, "action": {"verb": action.verb, "index": index, "text": action.text}})
        return self._play(orders)

    def send(self, function: str, orders: Sequence[Mapping[str, Any]], argument: Any) -> list[dict[str, Any]]:
        """One message to that function of pages.js, which gives a result for each order."""
        script = f"return gatherrl.{function}({SET}, JSON.parse(arguments[1]), arguments[2])"
        return json.loads(self.browser.run(script, self.name, json.dumps(orders), argument))

    def screenshot(self, row: int) -> np.ndarray:
        """RGB bytes, [height, width, 3]."""
        (width, height), move = self.size, f"{SET}.frames[arguments[1]].style.left = arguments[2]"
        with self.browser.lock:
            view = {"width": width, "height": height}
            self.browser.devtools("Emulation.setDeviceMetricsOverride", **view, deviceScaleFactor=1, mobile=False)
            self.browser.run(move, self.name, row, "0")
            data = self.browser.devtools("Page.captureScreenshot", optimizeForSpeed=True)["data"]
            self.browser.run(move, self.name, row, "-9999px")
            self.browser.devtools("Emulation.clearDeviceMetricsOverride")
        image = import_extra("PIL.Image", "pillow", "A screenshot").open(io.BytesIO(base64.b64decode(data)))
        return np.array(image.convert("RGB"))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            if self.browser.users > 1:
                self.browser.run(f"{SET}?.frames.forEach(frame => frame.remove())", self.name)
            self.browser.release()

    def _prepare(self) -> None:
        if not self.browser.run("return 'gatherrl' in window"):
            frame, pages = (Path(__file__).with_name(name).read_text("utf-8") for name in ("frame.js", "pages.js"))
            self.browser.devtools("Page.addScriptToEvaluateOnNewDocument", source=frame)
            self.browser.devtools("Page.setBypassCSP", enabled=True)  # a page's policy could forbid its check
            self.browser.run(pages)
        size = "width: {}px; height: {}px".format(*self.size)
        self.browser.run(f"{SET} = {{frames: [], size: arguments[1]}}", self.name, size)
        checks = [task.check or "0" for task in self.tasks]
        for task, error in zip(
            self.tasks, self.browser.run("return gatherrl.syntaxErrors(arguments[0])", checks), strict=True
        ):
            if error:
                raise EnvError(f"{self.file}, line {task.line}: its check is no JavaScript expression ({error}).")

    def _play(self, orders: Sequence[Mapping[str, Any]]) -> list[Outcome]:
        outcomes = []
        for order, seen in zip(orders, self.send("play", orders, self.settle_ms), strict=True):
            task = self.playing[order["row"]]
            if "fault" in seen:
                raise EnvError(f"{self.file}, line {task.line}: its check cannot be used, as {seen['fault']}.")
            page = self.pages[order["row"]] = seen | {
                "instruction": seen["instruction"] or task.instruction,
                "asks": task.asks,
            }
            ended = bool(seen["ended"]) or "answer" in order
            out_of_time = self.steps[order["row"]] >= self.settings["max_episode_steps"]
            if not (self.file or seen["ended"]) and (ended or out_of_time):  # as MiniWoB++ judges it
                ended, seen["score"] = True, -1
            score = float(seen["score"])
            paid = 0.0 if "start" in order else score
            reward, self.paid[order["row"]] = paid - self.paid[order["row"]], paid
            outcomes.append(Outcome(page, score, reward, ended, order.get("problem"), seen.get("error")))
        return outcomes


def is_web(env_id: str) -> bool:
    return env_id.startswith(("web:", "miniwob:"))


def open_world(env_id: str, count: int, settings: Mapping[str, Any]) -> World:
    """`settings` are all of the id's arguments."""
    prefix, _, name = env_id.partition(":")
    if prefix == "miniwob":
        return World([WebTask(miniwob_page(name).as_uri())], count, MINIWOB_SIZE, settings, None)
    for side in ("width", "height"):
        require_count(side, settings[side])
        require_number(side, settings[side], 1, LONGEST_SIDE)
    file = tasks_file(folder := find_folder(name), settings["tasks"])
    open_pages(folder, tasks := read_tasks(folder, file))
    tasks = of_split(tasks, settings["split"], file)
    return World(tasks, count, (settings["width"], settings["height"]), settings, file)


def tasks_file(folder: Path, given: object) -> Path:
    return folder / TASKS if given is None else Path(str(given)).expanduser()
