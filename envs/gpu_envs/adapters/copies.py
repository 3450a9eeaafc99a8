"""Separate copies of a simulator, stepped one after another."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..errors import EnvError, close_all
from .host import Arrays, Description, Simulators

Outcome = tuple[Arrays, Arrays, Any, bool, bool]
"""What is seen if the episode goes on, what is seen as the step's result, reward, terminated, truncated."""


class Copy(Protocol):
    env: Any
    description: Description

    def reset(self, seed: int | None) -> Arrays: ...

    def step(self, action: np.ndarray) -> Outcome: ...


class Copies(Simulators):
    def __init__(self, copies: Sequence[Copy]) -> None:
        if len({id(copy.env.unwrapped) for copy in copies}) < len(copies):
            raise EnvError("The factory gave the same simulator twice: make a new one in each call.")
        self.copies, self.description = copies, copies[0].description
        self.goals = getattr(copies[0], "goals", None)

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        return stack([copy.reset(seeds[index] if seeds else None) for index, copy in enumerate(self.copies)])

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        seen, final, rewards, ends = [], [], [], []
        for index, (copy, cut_here) in enumerate(zip(self.copies, cut.tolist(), strict=True)):
            following, result, reward, terminated, truncated = copy.step(actions[index, ...])
            truncated = truncated or cut_here
            seen.append(copy.reset(None) if terminated or truncated else following)
            final.append(result)
            rewards.append(reward)
            ends.append((terminated, truncated))
        flags = np.array(ends, dtype=bool).T.copy()
        outcome = {"reward": np.array(rewards, dtype=np.float32), "terminated": flags[0], "truncated": flags[1]}
        return {**outcome, **stack(seen), **stack(final, prefix="final_")}

    def close(self) -> None:
        close_all(copy.env for copy in self.copies)

    def originals(self) -> list[Any]:
        return [copy.env.unwrapped for copy in self.copies]


def stack(rows: Sequence[Arrays], prefix: str = "") -> Arrays:
    return {prefix + name: np.array([row[name] for row in rows]) for name in rows[0]}


def unpack(result: Any, method: str, names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise EnvError(f"The simulator's {method}() must return ({names}), as in Gymnasium 1.0 and PettingZoo 1.24.")
    return result


def one_number(reward: Any) -> float:
    if isinstance(reward, float | int):
        return reward
    if reward is None or np.size(reward) != 1:
        raise EnvError(f"A reward must be one number, not {reward!r}.")
    return float(np.asarray(reward).item())
