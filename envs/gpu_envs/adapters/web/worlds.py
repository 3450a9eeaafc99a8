"""Episodes of web tasks, each copy in a tab of its own, all stepped at once."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import EnvError, require_bool, require_count, require_number
from .actions import ALL_FORMS, FORMS, Page, describe, index_of, parse
from .browser.gateway import BLANK, FOLDER_ORIGIN, Gateway
from .browser.process import Browser, together
from .browser.tab import Tab
from .hooks import COPY, score_in
from .served import App
from .tasks import WebTask, find_folder, miniwob_page, of_split, open_pages, read_tasks, tasks_file

MINIWOB_SIZE, LONGEST_SIDE = (160, 210), 4096
TRIED_AT_ONCE, MOST_HOOKS_AT_ONCE, STEP_SECONDS = 4, 64, 240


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


@dataclass
class Episode:
    task: WebTask
    seed: int
    copy: str = ""
    replies: list[str] = field(default_factory=list)
    paid: float = 0.0
    page: Page = field(default_factory=dict)


class World:
    def __init__(
        self,
        tasks: Sequence[WebTask],
        count: int,
        size: tuple[int, int],
        settings: Mapping[str, Any],
        folder: Path,
        file: Path | None,
    ) -> None:
        """`file` holds the tasks. MiniWoB++ has none."""
        require_count("max_episode_steps", settings["max_episode_steps"])
        require_number("settle_ms", settle_ms := settings.get("settle_ms", 0), 0, 60_000)
        require_bool("all_forms", all_forms := settings.get("all_forms", False))
        self.app = App(tasks, settings, file)
        self.tasks, self.count, self.size, self.settings, self.file = self.app.tasks, count, size, settings, file
        self.settle_ms, self.forms = settle_ms, ALL_FORMS if all_forms else FORMS
        self.at_once = min(TRIED_AT_ONCE, self.app.capacity or TRIED_AT_ONCE)
        """For whoever goes through all the tasks."""
        self.episodes: dict[int, Episode] = {}
        self.tabs: dict[int, Tab] = {}
        # Files are often sorted by kind of task, and an evaluation may have fewer episodes than there are tasks.
        self.shuffled = [self.tasks[index] for index in np.random.default_rng(0).permutation(len(tasks))]
        self.gateway, self.threads = Gateway(folder), ThreadPoolExecutor(MOST_HOOKS_AT_ONCE)
        self.browser, self.is_open = Browser.acquire(), True
        try:
            self.browser.run(self._prepare())
        except BaseException:
            self.close()
            raise

    def begin(self, seeds: Mapping[int, int]) -> list[Outcome]:
        """By row. Consecutive seeds give each task once before any twice, so an evaluation's cover them evenly."""
        outcomes = self.begin_tasks({row: (self.shuffled[seed % len(self.tasks)], seed) for row, seed in seeds.items()})
        for row, outcome in zip(seeds, outcomes, strict=True):
            if outcome.ended and self.file:
                cause = f"its {self.episodes[row].task.judge} passes before any action"
                raise EnvError(f"{self._place(row)}: {cause}. gatherrl check-env finds all such tasks.")
        return outcomes

    def begin_tasks(self, tasks: Mapping[int, tuple[WebTask, int]]) -> list[Outcome]:
        for row, (task, seed) in tasks.items():
            self.episodes[row] = Episode(task, seed % 2**32)
        return self._in_turns(list(tasks), self._begin)

    def act(self, replies: Mapping[int, str]) -> list[Outcome]:
        """An answer ends the episode. A reply that is no action, or names no element, changes nothing."""
        return self._in_turns(list(replies), lambda row: self._act(row, replies[row]))

    def click_all(self, orders: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """MiniWoB++'s own clicks, with every copy in a frame of one tab."""

        async def click(row: int) -> str:
            if not (tab := await self._tab(row, [])).seeding:
                await tab.load(BLANK, 0)
            return await tab.call("clickAll", orders, self.tasks[0].url)

        return json.loads(self._each([0], click)[0])

    def screenshots(self, rows: Sequence[int]) -> list[np.ndarray]:
        """RGB bytes, each [height, width, 3]."""
        return self._each(rows, lambda row: self.tabs[row].screenshot())

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            try:
                self.browser.run(self._close())
            finally:
                self.threads.shutdown(wait=False)
                for row in list(self.app.held):
                    self.app.release(row)
                self.browser.release()

    def _in_turns(self, rows: Sequence[int], work: Callable[[int], Awaitable[Outcome]]) -> list[Outcome]:
        """As many rows at once as the app has copies. An episode that has lost its copy is first played again."""
        outcomes, size = [], self.app.capacity or len(rows) or 1
        rows_by_turn = [rows[first : first + size] for first in range(0, len(rows), size)]
        with App.turns if self.app.capacity else contextlib.nullcontext():
            for turn in rows_by_turn:
                starting = [row for row in turn if not self.episodes[row].page]
                for row in starting:
                    self.app.release(row)
                lost = [row for row in turn if row not in starting and self.app.has_lost(row, self.episodes[row].task)]
                for row in (*starting, *lost):
                    self.episodes[row].copy = self.app.lease(row, self.episodes[row].task, spared=turn)
                self._each(lost, self._replay)
                outcomes += self._each(turn, work)
        return outcomes

    def _each(self, rows: Sequence[int], work: Callable[[int], Awaitable[Any]]) -> list[Any]:
        async def in_time(row: int) -> Any:
            seconds = STEP_SECONDS + 2 * self.app.seconds
            try:
                return await asyncio.wait_for(work(row), seconds)
            except TimeoutError:
                raise EnvError(f"{self._place(row)}: its page has not answered for {seconds:g} seconds.") from None

        return self.browser.run(together(in_time(row) for row in rows)) if rows else []

    def _place(self, row: int) -> str:
        return f"{self.file}, line {self.episodes[row].task.line}" if self.file else "MiniWoB++"

    async def _prepare(self) -> None:
        await self.gateway.open()
        if tasks := [task for task in self.tasks if task.check]:
            errors = await (await self._tab(0, [])).call("syntaxErrors", [task.check for task in tasks])
            for task, error in zip(tasks, errors, strict=True):
                if error:
                    raise EnvError(f"{self.file}, line {task.line}: its check is no JavaScript expression ({error}).")

    async def _close(self) -> None:
        self.gateway.close()
        if self.browser.users > 1:
            await together(tab.close() for tab in self.tabs.values())

    async def _tab(self, row: int, origins: Sequence[str]) -> Tab:
        """One that has been on a served app is never used again: only a new context is sure to hold nothing of it."""
        if row in self.tabs and (origins or self.tabs[row].origins):
            await self.tabs.pop(row).close()
        if row not in self.tabs:
            self.tabs[row] = Tab(self.browser, self.size, origins)
            await self.tabs[row].open(self.gateway, with_miniwob=not self.file)
        return self.tabs[row]

    async def _begin(self, row: int) -> Outcome:
        episode = self.episodes[row]
        tab = await self._tab(row, self.app.origins(episode.copy))
        if episode.task.reset:
            await self._hook(row, "reset", None)
        if self.file or tab.page.url.partition("#")[0] != episode.task.url:  # MiniWoB++ makes a new task in place
            try:
                await tab.load(
                    episode.task.url.replace(COPY, episode.copy) if episode.task.served else episode.task.url,
                    episode.seed,
                )
            except EnvError as error:
                raise EnvError(f"{self._place(row)}: {error}") from None
        if not self.file:
            await tab.begin_miniwob(episode.seed)
        return await self._outcome(row)

    async def _replay(self, row: int) -> None:
        was = self.episodes[row]
        now = self.episodes[row] = Episode(was.task, was.seed, was.copy)
        await self._begin(row)
        for reply in was.replies:
            await self._act(row, reply)
        if (describe(now.page), now.paid) != (describe(was.page), was.paid):
            raise EnvError(
                f"{self._place(row)}: an episode that had to give up its copy of the app came to another page when it "
                "was played again. Serve a copy for each episode of training and of evaluation."
            )

    async def _act(self, row: int, reply: str) -> Outcome:
        episode, action = self.episodes[row], parse(reply)
        episode.replies.append(reply)
        if not action:
            return await self._outcome(row, f"That was no action. Use {self.forms}.")
        if action.verb == "answer":
            return await self._outcome(row, answer=action.text)
        index = None if action.target is None else index_of(action, episode.page["elements"])
        if action.target is not None and index is None:
            return await self._outcome(row, "There is no such element in view.")
        element = None if index is None else episode.page["elements"][index]
        return await self._outcome(row, await self.tabs[row].act(action.verb, element, action.text))

    async def _outcome(self, row: int, problem: str | None = None, answer: str | None = None) -> Outcome:
        task = (episode := self.episodes[row]).task
        how = {"quietMs": self.settle_ms, "root": "body" if self.file else "#area", "treeFirst": task.served}
        seen = await self.tabs[row].observe(**how, check=task.check, answer=answer)
        if "fault" in seen:
            raise EnvError(f"{self._place(row)}: its check cannot be used, as {seen['fault']}.")
        score = await self._hook(row, "verify", answer) if task.verify else float(seen.get("score", 0))
        judged = bool(seen.get("ended")) or score == 1
        ended, out_of_time = judged or answer is not None, len(episode.replies) >= self.settings["max_episode_steps"]
        if not (self.file or judged) and (ended or out_of_time):  # as MiniWoB++ judges it
            ended, score = True, -1.0
        if ended or out_of_time:
            self.app.release(row)
        paid = score if episode.replies else 0.0
        reward, episode.paid = paid - episode.paid, paid
        episode.page = seen | {"instruction": seen.get("instruction") or task.instruction, "asks": task.asks}
        return Outcome(episode.page, score, reward, ended, problem, seen.get("error"))

    async def _hook(self, row: int, key: str, answer: str | None) -> float:
        """A failure stops the run. Counted as 0, it would pass for the policy's."""
        task = (episode := self.episodes[row]).task
        fields = {"copy": episode.copy, "instruction": task.instruction, "data": json.loads(task.data)}
        fields |= {"seed": episode.seed, "url": self.tabs[row].page.url if key == "verify" else None, "answer": answer}
        hook = getattr(task, key)
        try:
            reply = await self.browser.loop.run_in_executor(self.threads, hook, fields, self.app.seconds)
            return score_in(hook, reply) if key == "verify" else 0.0
        except EnvError as error:
            end = "" if str(error).endswith(("?", ".")) else "."
            raise EnvError(f"{self._place(row)}: its {key}, {hook}, {error}{end}") from None


def is_web(env_id: str) -> bool:
    return env_id.startswith(("web:", "miniwob:"))


def open_world(env_id: str, count: int, settings: Mapping[str, Any]) -> World:
    """`settings` are all of the id's arguments."""
    prefix, _, name = env_id.partition(":")
    if prefix == "miniwob":
        page = miniwob_page(name)
        task = WebTask(f"{FOLDER_ORIGIN}/{page.parent.name}/{page.name}")
        return World([task], count, MINIWOB_SIZE, settings, page.parents[1], None)
    for side in ("width", "height"):
        require_count(side, settings[side])
        require_number(side, settings[side], 1, LONGEST_SIDE)
    file = tasks_file(folder := find_folder(name), settings["tasks"])
    open_pages(folder, tasks := read_tasks(folder, file))
    App(tasks, settings, file)  # a fault of a test task is refused now, and not after training
    tasks = of_split(tasks, settings["split"], file)
    return World(tasks, count, (settings["width"], settings["height"]), settings, folder, file)
