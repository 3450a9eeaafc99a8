"""Web tasks for a small network: each admissible action is a row of numbers, and the policy picks a row."""

import re
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from ...errors import EnvError, require_count
from ..host.env import Arrays, Description, Simulators
from .actions import VERBS, Action, Page, admissible, index_of
from .page_features import FEATURES, WORD_BUCKETS, bag_of_words, encode, mentions, require_rows, words_of
from .worlds import Outcome, World

WIDTH = FEATURES + len(VERBS) + 8 + WORD_BUCKETS
WORDS_BEFORE = 2
TASKS_TRIED, AT_ONCE = 64, 16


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
    for first in range(0, len(tasks), AT_ONCE):
        batch = dict(enumerate(tasks[first : first + AT_ONCE]))
        rows, outcomes = list(batch), world.begin_tasks({row: (task, task.line) for row, task in batch.items()})
        for step in range(world.settings["max_episode_steps"]):
            pages = {row: x.page for row, x in zip(rows, outcomes, strict=True) if not x.ended}
            most = max([most, *(len(admissible(page)) for page in pages.values())])
            if not (rows := [row for row in pages if batch[row].solution[step + 1 :]]):
                break
            outcomes = world.act({row: batch[row].solution[step] for row in rows})
    return most


class WebRows(Simulators):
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
        observations = spaces.Box(-np.inf, np.inf, (self.rows, WIDTH)) if self.as_rows else pixels
        self.description = Description(observations, spaces.Discrete(self.rows), self.limit)
        self.randoms = [np.random.default_rng() for _ in range(world.count)]
        self.actions: dict[int, list[Action]] = {}

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        self.randoms = [np.random.default_rng(seed) for seed in seeds] if seeds else self.randoms
        self.steps = np.zeros(len(self.randoms), dtype=np.int64)
        return {**self._begin(range(len(self.steps))), "score_success": np.zeros(len(self.steps), dtype=np.float32)}

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        """A masked action does nothing."""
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

    def originals(self) -> list["WebRows"]:
        return [self]

    def render(self) -> np.ndarray:
        return self.world.screenshot(0)

    def close(self) -> None:
        self.world.close()

    def _begin(self, rows: Sequence[int]) -> Arrays:
        return self._see(rows, self.world.begin({row: int(self.randoms[row].integers(2**32)) for row in rows}))

    def _see(self, rows: Sequence[int], outcomes: Sequence[Outcome]) -> Arrays:
        pages = {row: outcome.page for row, outcome in zip(rows, outcomes, strict=True)}
        self.actions |= {row: admissible(page) for row, page in pages.items()}
        counts = np.array([len(self.actions[row]) for row in rows])
        require_rows(
            max(count * (not x.ended) for count, x in zip(counts, outcomes, strict=True)), self.rows, "actions"
        )
        obs = [
            encode_actions(page, self.actions[row], self.world.size, self.rows)
            if self.as_rows
            else self.world.screenshot(row)
            for row, page in pages.items()
        ]
        return {"obs": np.stack(obs), "action_mask": np.arange(self.rows) < counts.clip(min=1)[:, None]}
