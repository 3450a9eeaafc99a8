"""Goals for hindsight replay, from a Gymnasium simulator."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from ...errors import EnvError
from ...interface import Goals, Part
from ...interface.on_host import on_host
from .wrapper_stack import layers

LARGEST_INFO_ENTRY = 256  # numbers
ENOUGH_GOALS = 8


def judge_of(env: Any, parts: Sequence[Part]) -> "Judge | None":
    """By Gymnasium-Robotics' convention: `achieved_goal` and `desired_goal` in a Dict, and `compute_reward`."""
    places = {part.name: part for part in parts}
    if not ({"achieved_goal", "desired_goal"} <= places.keys() and env.has_wrapper_attr("compute_reward")):
        return None
    return Judge(env, places["achieved_goal"], places["desired_goal"])


class StepInfo:
    """The numbers in a step's info as one row for replay. Before each entry is a 1, or a 0 if it is absent."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[int, np.ndarray]] = {}
        self.size = 0
        self._last = np.zeros((0, 0)), np.array([])

    def learn(self, info: Mapping[str, Any]) -> None:
        for name, value in info.items():
            example = np.asarray(value if isinstance(value, float | int | np.generic | np.ndarray) else None)
            if example.dtype.kind in "biuf" and example.size <= LARGEST_INFO_ENTRY:
                self.entries[name], self.size = (self.size, example), self.size + 1 + example.size

    def pack(self, infos: Sequence[Mapping[str, Any]]) -> np.ndarray:
        row = np.zeros(self.size, np.float32)
        for name, (start, example) in self.entries.items() if infos else ():
            if (value := infos[0].get(name)) is not None and np.shape(value) == example.shape:
                row[start], row[start + 1 : start + 1 + example.size] = 1, np.ravel(value)
        return np.nan_to_num(row, posinf=np.inf, neginf=-np.inf)  # a NaN in replay is taken for divergence

    def unpack(self, rows: np.ndarray) -> np.ndarray:
        if np.array_equal(rows, self._last[0]):  # a batch is judged under its real goals and under new ones
            return self._last[1]
        infos: list[dict[str, Any]] = [{} for _ in rows]
        for name, (start, example) in self.entries.items() if rows.size else ():
            values = rows[:, start + 1 : start + 1 + example.size].reshape(len(rows), *example.shape)
            # An entry that began as the whole number 0 may hold fractions later.
            values = values.astype(example.dtype) if (values == values.astype(example.dtype)).all() else values
            for index in np.flatnonzero(rows[:, start]):
                infos[index][name] = values[index]
        self._last = rows.copy(), np.array(infos)
        return self._last[1]


class Remainders:
    """What steps pay beyond `compute_reward`. A relabelled step keeps that, so it must not depend on the goal.

    It does if the closest steps to several goals all have a remainder that no distant step has ever had.
    """

    def __init__(self) -> None:
        self.closest: dict[bytes, tuple[float, float]] = {}  # by goal: the computed reward and the remainder
        self.distant_goals: set[bytes] = set()
        self.distant_best, self.low, self.high = -np.inf, np.inf, -np.inf

    def note(self, computed: np.ndarray, remainder: np.ndarray, goals: np.ndarray) -> None:
        distant = np.flatnonzero((computed <= np.median(computed)) & (computed < computed.max()))
        if len(distant):
            self.distant_best = max(self.distant_best, computed[distant].max())
            self.low, self.high = min(self.low, remainder[distant].min()), max(self.high, remainder[distant].max())
        if len(self.distant_goals) < ENOUGH_GOALS:
            self.distant_goals.update(goal.tobytes() for goal in goals[distant])
        least = min(self.closest.values())[0] if len(self.closest) == ENOUGH_GOALS else -np.inf
        for row in np.flatnonzero(computed > least):
            if computed[row] > self.closest.get(goal := goals[row].tobytes(), (-np.inf,))[0]:
                self.closest[goal] = float(computed[row]), float(remainder[row])
        self.closest = dict(sorted(self.closest.items(), key=lambda item: -item[1][0])[:ENOUGH_GOALS])

    def depend_on_goal(self) -> bool:
        if min(len(self.closest), len(self.distant_goals)) < ENOUGH_GOALS:
            return False
        computed, remainder = np.array(list(self.closest.values())).T
        slack = 1e-4 + 1e-3 * max(abs(self.low), abs(self.high))
        is_apart = remainder.min() > self.high + slack or remainder.max() < self.low - slack
        return bool(is_apart and computed.min() > self.distant_best)


def reward_wrapper_around(env: Any) -> str | None:
    """The name of one that changes rewards after `compute_reward` has given them."""
    for layer in layers(env):
        if "compute_reward" in dir(layer):
            break
        if isinstance(layer, gymnasium.RewardWrapper):
            return type(layer).__name__
    return None


class Judge:
    """Without `compute_terminated`, real steps show which rewards end an episode: those that none has gone on from."""

    def __init__(self, env: Any, achieved: Part, desired: Part) -> None:
        self.compute_reward, self.shape = env.get_wrapper_attr("compute_reward"), achieved.space.shape or ()
        knows_ends = env.has_wrapper_attr("compute_terminated")
        self.compute_terminated = env.get_wrapper_attr("compute_terminated") if knows_ends else None
        self.info, self.best_going_on, self.least_ending = StepInfo(), -np.inf, np.inf
        self.remainders, self.reward_wrapper = Remainders(), reward_wrapper_around(env)
        self.context: AbstractContextManager[None] = nullcontext()
        self.goals = Goals(achieved.columns, desired.columns, on_host(self.judge), on_host(self.review))

    def judge(self, achieved: Tensor, desired: Tensor, info: Tensor | None = None) -> tuple[Tensor, Tensor]:
        reward = self._ask(self.compute_reward, *(given := self._arrays(achieved, desired, info)))
        return torch.tensor(reward, device=achieved.device), self._ends(reward, given, achieved.device)

    def review(
        self, reward: Tensor, terminated: Tensor, achieved: Tensor, desired: Tensor, info: Tensor | None = None
    ) -> Tensor:
        computed = self._ask(self.compute_reward, *(given := self._arrays(achieved, desired, info)))
        self._require_paid(reward.cpu().numpy(), computed, *given)
        ended = terminated.cpu().numpy()
        self.best_going_on = max(self.best_going_on, computed[~ended].max(initial=-np.inf))
        endings = np.append(computed[ended], self.least_ending)
        self.least_ending = endings[endings > self.best_going_on].min(initial=np.inf)
        return self._ends(computed, given, achieved.device)

    def _arrays(self, achieved: Tensor, desired: Tensor, info: Tensor | None) -> tuple[np.ndarray, ...]:
        goals = [goal.cpu().numpy().reshape(-1, *self.shape) for goal in (achieved, desired)]
        return *goals, self.info.unpack(np.zeros((len(achieved), 0)) if info is None else info.cpu().numpy())

    def _ends(self, reward: np.ndarray, given: Sequence[np.ndarray], device: torch.device) -> Tensor:
        if self.compute_terminated:
            with self.context:
                ends = np.broadcast_to(np.asarray(self.compute_terminated(*given), bool), reward.shape)
        else:
            known = np.isfinite(self.best_going_on) and np.isfinite(self.least_ending)
            ends = reward > ((float(self.best_going_on) + float(self.least_ending)) / 2 if known else np.inf)
        return torch.tensor(ends, device=device)

    def _ask(self, method: Any, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        try:
            with self.context:
                reward = np.asarray(method(achieved, desired, infos), np.float32)
        except KeyError as error:
            raise EnvError(
                f"compute_reward() reads info[{error}], which replay does not hold. It holds the entries of up to "
                f'{LARGEST_INFO_ENTRY} numbers that the first step gives, if the script stores info["goal_info"].'
            ) from None
        except (IndexError, TypeError, ValueError) as error:
            raise EnvError(
                f"compute_reward() must take batches of goals and an array of info dicts, but raised {error!r}."
            ) from error
        if reward.shape != (len(achieved),):
            raise EnvError(
                f"compute_reward() must give a reward for each of a batch of goals, not shape {reward.shape}."
            )
        return reward

    def _require_paid(
        self, paid: np.ndarray, computed: np.ndarray, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray
    ) -> None:
        if np.allclose(paid, computed, rtol=1e-3, atol=1e-4):
            return
        if not self.reward_wrapper:
            self.remainders.note(computed, paid - computed, desired)
            if self.remainders.depend_on_goal():
                given, rest = max(self.remainders.closest.values())
                raise EnvError(
                    f"compute_reward() disagrees with the step's reward in a way that depends on the goal: beyond its "
                    f"{given:g}, a step at its goal paid {rest:g}, and distant ones {self.remainders.low:g} to "
                    f"{self.remainders.high:g}. Hindsight would learn another task. Put every bonus or factor that "
                    "depends on the goal into compute_reward()."
                )
            return
        # Goals are stored in float32, so one at the very edge may have been rounded across it.
        moved = [desired + (achieved - desired) * share for share in (0.999, 1.001)]
        near = np.array([computed, *(self._ask(self.compute_reward, goal, desired, infos) for goal in moved)])
        if (wrong := ~np.isclose(paid, paid.clip(near.min(0), near.max(0)), rtol=1e-3, atol=1e-4)).any():
            raise EnvError(
                f"compute_reward() disagrees with the step's reward: it gives {computed[wrong][0]:g} for a step that "
                f"paid {paid[wrong][0]:g}, so hindsight would learn another task. {self.reward_wrapper} changes "
                "rewards, so it needs a compute_reward() of its own."
            )
