"""Web tasks for a small network: each thing that it can do is a row of numbers, and the policy picks a row."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import EnvError, require_count
from ...interface.env import final_twins
from ..host.env import Arrays, Description, Simulators
from .actions import VERBS, Action, Page, admissible, index_of
from .page_features import FEATURES, WORD_BUCKETS, bag_of_words, encode, mentions, require_rows, words_of
from .worlds import Outcome, World

WIDTH = FEATURES + len(VERBS) + 8 + WORD_BUCKETS
WORDS_BEFORE = 2
TASKS_TRIED = 64


def encode_actions(page: Page, actions: Sequence[Action], size: tuple[int, int], rows: int) -> np.ndarray:
    """[rows, WIDTH]: the element, the verb, the action's text, and the words that the instruction has before that."""
    table, instruction = np.zeros((rows, WIDTH), dtype=np.float32), page["instruction"]
    for row, action in zip(table, actions, strict=False):
        index, text = None if action.target is None else index_of(action, page["elements"]), action.text or ""
        element: Page = {"label": "", "value": None} if index is None else page["elements"][index]
        if index is not None:
            state = [bool(element["value"] or element["checked"]), False, False]
            described = {**element, "text": element["label"], "filled_focused_clicked": state}
            row[:FEATURES] = encode(instruction, [described], 1, size)[0]
        found = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", instruction) if text else None
        before = words_of(instruction[: found.start()])[-WORDS_BEFORE:] if found else []
        row[FEATURES + VERBS.index(action.verb)] = 1
        row[FEATURES + len(VERBS) :] = [
            *mentions(text, instruction),
            text == element["value"],
            not set(before).isdisjoint(words_of(element["label"])),
            action.verb == "scroll" and text == "down",
            any(character.isdigit() for character in text),
            *bag_of_words(" ".join(before)),
        ]
    return table


def most_actions(world: World) -> int:
    """On the start pages of some of its tasks, as many different ones as can be, and along their solutions."""
    on_own_pages = {task.url: task for task in world.shuffled}.values()
    tasks, most = list(dict.fromkeys([*on_own_pages, *world.shuffled]))[:TASKS_TRIED], 0
    for first in range(0, len(tasks), world.at_once):
        batch = dict(enumerate(tasks[first : first + world.at_once]))
        rows, outcomes = list(batch), world.begin_tasks({row: (task, task.line) for row, task in batch.items()})
        for step in range(world.settings["max_episode_steps"]):
            pages = {row: x.page for row, x in zip(rows, outcomes, strict=True) if not x.ended}
            most = max([most, *(len(admissible(page)) for page in pages.values())])
            if not (rows := [row for row in pages if batch[row].solution[step + 1 :]]):
                break
            outcomes = world.act({row: batch[row].solution[step] for row in rows})
    return most


class WebRows(Simulators):
    """Action i takes row i of `width` numbers. The rows past a page's last are masked, and taking one does nothing."""

    width: int

    def __init__(self, world: World) -> None:
        self.world, self.rows, self.limit = world, world.settings["max_elements"], world.settings["max_episode_steps"]
        try:
            require_count("max_elements", self.rows)
            if (kind := world.settings["observation"] or "rows") not in ("rows", "screenshot"):
                raise EnvError(f"observation is rows or screenshot, not {kind!r}. Text is for grpo_lm_gpu.")
        except EnvError:
            world.close()
            raise
        self.as_rows, pixels = kind == "rows", spaces.Box(0, 255, (*world.size[::-1], 3), np.uint8)
        observations = spaces.Box(-np.inf, np.inf, (self.rows, self.width)) if self.as_rows else pixels
        self.description = Description(observations, spaces.Discrete(self.rows), self.limit)
        self.randoms = [np.random.default_rng() for _ in range(world.count)]

    @abstractmethod
    def start(self) -> Arrays:
        """New episodes in every copy."""

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        self.randoms = [np.random.default_rng(seed) for seed in seeds] if seeds else self.randoms
        self.steps = np.zeros(self.world.count, dtype=np.int64)
        return self.start() | {"score_success": np.zeros(self.world.count, dtype=np.float32)}

    def originals(self) -> list["WebRows"]:
        return [self]

    def render(self) -> np.ndarray:
        return self.world.screenshots([0])[0]

    def close(self) -> None:
        self.world.close()

    def masked(self, obs: Sequence[np.ndarray], counts: Sequence[int]) -> Arrays:
        return {"obs": np.stack(obs), "action_mask": np.arange(self.rows) < np.maximum(counts, 1)[:, None]}


class ActionRows(WebRows):
    """A row for each admissible action."""

    width = WIDTH

    def start(self) -> Arrays:
        self.actions: dict[int, list[Action]] = {}
        return self._begin(range(self.world.count))

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        self.steps += 1
        choices = [(self.actions[row], number) for row, number in enumerate(actions.tolist())]
        outcomes = self.world.act(
            {row: str(own[n]) if 0 <= n < len(own) else "" for row, (own, n) in enumerate(choices)}
        )
        terminated, truncated = np.array([outcome.ended for outcome in outcomes]), cut | (self.steps >= self.limit)
        reward = np.array([outcome.reward for outcome in outcomes], dtype=np.float32)
        seen = self._see(range(len(outcomes)), outcomes)
        final = {f"final_{name}": value.copy() for name, value in seen.items()}
        if rows := np.flatnonzero(terminated | truncated).tolist():
            self.steps[rows] = 0
            for name, value in self._begin(rows).items():
                seen[name][rows] = value
        success = np.array([outcome.score >= 1 for outcome in outcomes], dtype=np.float32)
        ends = {"terminated": terminated, "truncated": truncated, "score_success": success}
        return {**seen, **final, "reward": reward, **ends}

    def _begin(self, rows: Sequence[int]) -> Arrays:
        return self._see(rows, self.world.begin({row: int(self.randoms[row].integers(2**32)) for row in rows}))

    def _see(self, rows: Sequence[int], outcomes: Sequence[Outcome]) -> Arrays:
        pages = {row: outcome.page for row, outcome in zip(rows, outcomes, strict=True)}
        self.actions |= {row: admissible(page) for row, page in pages.items()}
        counts = [len(self.actions[row]) for row in rows]
        require_rows(max(n * (not x.ended) for n, x in zip(counts, outcomes, strict=True)), self.rows, "actions")
        if not self.as_rows:
            return self.masked(self.world.screenshots(rows), counts)
        obs = [encode_actions(page, self.actions[row], self.world.size, self.rows) for row, page in pages.items()]
        return self.masked(obs, counts)


class ClickRows(WebRows):
    """MiniWoB++ with a row for each element, which the action clicks. Running out of steps costs nothing."""

    width = FEATURES

    def start(self) -> Arrays:
        self._click([None] * self.world.count, last=self.steps > 0)
        return self._see(self.pages)

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        self.steps += 1
        choices = zip((page["elements"] for page in self.pages), actions.tolist(), strict=True)
        truncated = cut | (self.steps >= self.limit)
        outcomes = self._click([own[n]["ref"] if 0 <= n < len(own) else 0 for own, n in choices], truncated)
        terminated = np.array([outcome["ended"] for outcome in outcomes], dtype=bool)
        reward = np.array([outcome["score"] for outcome in outcomes], dtype=np.float32)
        self.steps[terminated | truncated] = 0
        final = final_twins(self._see([outcome["final"] for outcome in outcomes]))
        ends = {"terminated": terminated, "truncated": truncated, "score_success": (reward >= 1).astype(np.float32)}
        return {**self._see(self.pages), **final, "reward": reward, **ends}

    def _click(self, refs: Sequence[int | None], last: np.ndarray) -> list[dict[str, Any]]:
        """None begins an episode. Each order brings a seed, in case one must."""
        orders = [
            {"ref": ref, "last": is_last, "seed": str(random.integers(2**63))}
            for ref, is_last, random in zip(refs, last.tolist(), self.randoms, strict=True)
        ]
        outcomes = self.world.click_all(orders)
        self.pages: list[Page] = [outcome.get("next") or outcome["final"] for outcome in outcomes]
        require_rows(max(len(page["elements"]) for page in self.pages), self.rows, "elements")
        return outcomes

    def _see(self, pages: Sequence[Page]) -> Arrays:
        obs = [encode(page["instruction"], page["elements"], self.rows, self.world.size) for page in pages]
        return self.masked(obs, [len(page["elements"]) for page in pages])
