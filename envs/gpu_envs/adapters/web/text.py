"""Web tasks for a language model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import EnvError
from ...text.env import TextEnv, Turn
from .actions import admissible, describe
from .worlds import Outcome, World


class WebText(TextEnv):
    def __init__(self, world: World) -> None:
        super().__init__(world.count, world.settings["max_episode_steps"])
        self.world, self.source_file = world, str(world.file) if world.file else None
        if (kind := world.settings["observation"] or "text") not in ("text", "screenshot"):
            world.close()
            raise EnvError(f"For a language model, observation is text or screenshot, not {kind!r}.")
        self.as_text = kind == "text"

    def _begin(self, seeds: Sequence[int]) -> list[Turn]:
        return self._turns(range(len(seeds)), self.world.begin(dict(enumerate(seeds))))

    def _act(self, actions: Mapping[int, str]) -> list[Turn]:
        return self._turns(list(actions), self.world.act(actions))

    def solutions(self) -> list[Sequence[Any]]:
        return [self.world.episodes[row].task.solution for row in range(len(self.episodes))]

    def _turns(self, rows: Sequence[int], outcomes: Sequence[Outcome]) -> list[Turn]:
        shown = [row for row, outcome in zip(rows, outcomes, strict=True) if not (self.as_text or outcome.ended)]
        images = {row: (image,) for row, image in zip(shown, self.world.screenshots(shown), strict=True)}
        return [self._turn(outcome, images.get(row, ())) for row, outcome in zip(rows, outcomes, strict=True)]

    def _turn(self, outcome: Outcome, images: tuple[np.ndarray, ...]) -> Turn:
        """The forms of an action come first, since every prompt then shares them."""
        text = f"Reply with one action: {self.world.forms}.\n{describe(outcome.page, self.as_text)}"
        text += f"\n{outcome.problem}" if outcome.problem else ""
        actions = tuple(dict.fromkeys(map(str, admissible(outcome.page)))) or ("scroll down",)
        return Turn(text, images, actions, None, outcome.reward, outcome.ended, success=float(outcome.score >= 1))

    def close(self) -> None:
        self.world.close()
