"""Several tasks with the same spaces as one environment, of which each has an equal stretch."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..adapters.factory import Factory, parameters_of
from ..errors import EnvError, close_all
from ..interface import Env, Start, Step
from ..interface.statistics import score_name

Tasks = Sequence[tuple[str, Mapping[str, Any]]]


def mixture_factory(make: Callable[..., Env]) -> Factory:
    def build(num_envs: int, device: torch.device | str, tasks: Tasks) -> Env:
        is_pair = [
            isinstance(x, list | tuple) and [*map(type, x)] == [str, dict]
            for x in tasks
            if isinstance(tasks, list | tuple)
        ]
        if not (is_pair and all(is_pair)):
            raise EnvError(
                f'tasks must list ids with their arguments, as in [["quadrotor", {{"mass": 1}}]], not {tasks!r}.'
            )
        with contextlib.ExitStack() as opened:
            envs = []
            for (env_id, kwargs), count in zip(tasks, shares(num_envs, len(tasks)), strict=True):
                if count:
                    envs.append(make(env_id, count, device, **kwargs))
                    opened.callback(close_all, envs[-1:])
                    require_same_spaces(envs[0], envs[-1], tasks[0][0], env_id)
            opened.pop_all()
        return (SavedMixture if all(hasattr(env, "state_dict") for env in envs) else Mixture)(envs)

    return Factory("mixture", build, parameters_of(build), is_batched=True)


def shares(num_envs: int, tasks: int) -> list[int]:
    return [num_envs // tasks + (task < num_envs % tasks) for task in range(tasks)]


def require_same_spaces(first: Env, other: Env, first_id: str, other_id: str) -> None:
    for name, own in first.outline().items():
        if own != (theirs := other.outline()[name]):
            raise EnvError(
                f"A mixture's tasks must have the same {name}: {first_id} has {own}, and {other_id} {theirs}."
            )
    if (first.agents, first.turn_players) != (other.agents, other.turn_players):
        raise EnvError(f"A mixture's tasks must have the same agents, unlike {first_id} and {other_id}.")


class Mixture(Env):
    """A `state` is padded with zeros to the longest. A score is also given for each task, as in `success_task0`."""

    def __init__(self, envs: Sequence[Env]) -> None:
        self.envs, self.counts, first = envs, [env.num_envs for env in envs], envs[0]
        limits = [env.max_episode_steps or 0 for env in envs]
        spaces = first.single_observation_space, first.single_action_space
        super().__init__(
            sum(self.counts),
            first.device,
            *spaces,
            max(limits) if all(limits) else None,
            first.agents,
            first.turn_players,
        )
        self.capturable = all(env.capturable for env in envs)
        self.observation_parts, self.action_parts = first.observation_parts, first.action_parts
        self.own_spaces = first.own_spaces
        self.source_file = next((env.source_file for env in envs if env.source_file), None)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        stagger, starts = self._wants_stagger(options), []
        for number, env in enumerate(self.envs):
            env.evaluating = self.evaluating
            own = None if seed is None else (seed + 1_000_003 * number) % 2**32
            starts.append(env.reset(seed=own, options={**(options or {}), "stagger": stagger}))
        self._statistics.reset(count_first_episodes=not stagger)
        self._note_info(info := self._joined([info for _, info in starts]))
        return torch.cat([obs for obs, _ in starts]), info

    def step(self, action: Tensor) -> Step:
        self._check_action(action)
        *results, infos = zip(
            *(env.step(own) for env, own in zip(self.envs, action.split(self.counts), strict=True)), strict=True
        )
        (obs, reward, terminated, truncated), info = map(torch.cat, results), self._joined(infos)
        self._statistics.record_scores(terminated | truncated, info)
        self._statistics.record(reward, terminated | truncated)
        return obs, reward, terminated, truncated, info

    def _joined(self, infos: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        scores = [
            {f"score_{score_name(key)}": x.float() for key, x in env._scores_in(info).items()}
            for env, info in zip(self.envs, infos, strict=True)
        ]
        scores = [own | {f"{key}_task{task}": x for key, x in own.items()} for task, own in enumerate(scores)]
        entries = [
            {key: x for key, x in info.items() if not key.startswith("score_")} | own
            for info, own in zip(infos, scores, strict=True)
        ]
        keys = dict.fromkeys(key for own in entries for key in own)
        return {key: self._filled(key, [own.get(key) for own in entries]) for key in keys}

    def _filled(self, key: str, given: list[Tensor | None]) -> Tensor:
        """A task without the entry has no score, every action and agent, and otherwise zeros."""
        if key.endswith("state") and not key.startswith("score_"):
            given = [x if x is None else x.reshape(len(x), -1).float() for x in given]
            width = max(x.shape[1] for x in given if x is not None)
            given = [x if x is None else torch.nn.functional.pad(x, (0, width - x.shape[1])) for x in given]
        like = next(x for x in given if x is not None)
        blank = math.nan if key.startswith("score_") else key.endswith(("action_mask", "alive"))
        rows = zip(given, self.counts, strict=True)
        return torch.cat([like.new_full((count, *like.shape[1:]), blank) if x is None else x for x, count in rows])

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        if verb == "set":
            return [env.set_attr(name, *given) for env in self.envs]  # type: ignore[func-returns-value]
        return [result for env in self.envs for result in env._each(verb, name, *given)]

    def _end_next_step(self, row: int) -> None:
        for env in self.envs:
            if 0 <= row < env.num_envs:
                env._end_next_step(row)
            row -= env.num_envs

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        close_all(self.envs)


class SavedMixture(Mixture):
    """Of tasks that can all be saved."""

    envs: Any

    def state_dict(self) -> dict[str, Tensor]:
        tasks = (env.state_dict() for env in self.envs)
        state = {f"task{task}.{name}": value for task, own in enumerate(tasks) for name, value in own.items()}
        return state | self._statistics.state_dict()

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for task, env in enumerate(self.envs):
            env.load_state_dict(
                {key.partition(".")[2]: x for key, x in saved.items() if key.startswith(f"task{task}.")}
            )
        self._statistics.load_state_dict(saved)
