"""Steps of a controller, of a run or from a log, as a replay buffer that never changes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gpu_envs
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import RunError, Stream
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.messages.numbers import digits
from gpu_buffers.run.networks import RewardScale, RunningMoments
from gpu_buffers.run.store.folder import CONFIG
from gpu_envs.controllers import Controller, is_controller
from gpu_envs.data.transitions import EXTRAS, read_transitions
from gpu_envs.errors import closing
from gpu_envs.evaluation.episodes import Episodes
from gpu_envs.evaluation.recording import Recording
from gpu_envs.randomness import separate_randomness

from .teachers import fitting_policy

MOST_EPISODES = 100_000


class Demonstrations:
    """Each source is my_file.py:act, `random`, a run, a Minari dataset, or a CSV or NPZ file.

    The first three play that many `episodes` of the stream's task. Give this to `run.restore`: a resumed run then goes
    on with the steps that it began with.
    """

    def __init__(self, sources: Sequence[str], stream: Stream, episodes: int, seed: int) -> None:
        now, actions = stream.now(), gpu_envs.ActionMap(stream.env.single_action_space)
        extras, self.device = [name for name in EXTRAS if name in now], now["obs"].device
        names = ["obs", "action", "reward", "next_obs", "terminated", "done", *extras, *(f"final_{x}" for x in extras)]
        found = []
        for number, source in enumerate(names_in(sources, seed)):
            steps = (
                played(source, stream, episodes, seed + number)
                if acts(source)
                else read_transitions(source, stream.env, extras)
            )
            mean = digits(float(steps["reward"].double().mean()))
            count, episodes_in, ends = len(steps["done"]), int(steps["done"].sum()), int(steps["terminated"].sum())
            lengths = f"{count:,} steps in {episodes_in:,} episodes"
            notify(f"{source} has {lengths}, of which {ends:,} terminate, and a mean reward of {mean}.")
            found.append({name: steps[name] for name in names})
        steps = {name: torch.cat([each[name] for each in found]) for name in names}
        steps |= {name: steps[name].float() for name in names if name.endswith(("obs", "state"))}
        steps |= {
            "reward": stream.less_offset(steps["reward"], steps["terminated"]),
            "action": actions.invert(steps["action"]),
        }
        self.load_state_dict(steps)

    @staticmethod
    def id_of(sources: Sequence[str], seed: int) -> str:
        """Of an environment with the spaces of the first log, for a script that has no simulator."""
        if acts(source := names_in(sources, seed)[0]):
            raise needs_simulator(source)
        return f"data:{source}"

    def teach_scales(self, obs: RunningMoments | None, state: RunningMoments | None, reward: RewardScale) -> None:
        """Let these normalisers take in every step, as if they had been there."""
        for moments, name in ((obs, "obs"), (state, "state")):
            if moments:
                moments.update(self.steps[name].reshape(len(self.steps[name]), -1).to(self.device))
        reward.observe_episodes(self.steps["reward"].to(self.device), self.steps["done"].to(self.device))

    def sample_n_step(self, batch_size: int, steps: int, gamma: float) -> dict[str, Tensor]:
        """As a `ReplayBuffer`'s. Actions are as `ActionMap` takes them, and a Discrete one is [batch]."""
        return self.buffer.sample_n_step(batch_size, min(steps, self.buffer.capacity), gamma)

    def after(self, online: ReplayBuffer, batch_size: int, steps: int, gamma: float) -> dict[str, Tensor]:
        """A batch whose first half, rounded down, is from that buffer, and whose second is from this one."""
        own = online.sample_n_step(batch_size // 2, steps, gamma)
        given = self.sample_n_step(batch_size - batch_size // 2, steps, gamma)
        return {name: torch.cat([own[name], values]) for name, values in given.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """The steps, on the CPU."""
        return self.steps

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Before any closure has run."""
        self.steps = {name: values.clone() for name, values in state.items()}
        self.buffer = ReplayBuffer.of_one_environment(self.steps, self.device)


def names_in(sources: Any, seed: int) -> list[str]:
    """From Python, one may come by itself, or as a path."""
    each = sources if isinstance(sources, list | tuple) else [sources]
    if not all(isinstance(source, str | Path) for source in each):
        raise RunError("Demonstrations are named by text. Save a controller in a file, and give 'my_file.py:act'.")
    return [str(source).replace("{seed}", str(seed)) for source in each]


def acts(source: str) -> bool:
    return is_controller(source) or Path(source, CONFIG).is_file()


def needs_simulator(source: str) -> RunError:
    return RunError(f"{source} needs a simulator to act in: name one with --env-id.")


def played(source: str, stream: Stream, episodes: int, seed: int) -> dict[str, Tensor]:
    if not stream.env.simulates:
        raise needs_simulator(source)
    if episodes > MOST_EPISODES:
        raise RunError(f"--demonstration-episodes is at most {MOST_EPISODES:,}, since memory holds all their steps.")
    recording, count = Recording(), min(episodes, stream.env.num_envs)
    device = "cpu" if stream.env.device.type == "meta" else stream.env.device
    with separate_randomness(), closing(gpu_envs.make(stream._env_id, count, device, **stream._env_kwargs)) as env:
        env.reset(seed=seed)
        policy: Any = (
            Controller(source, env, seed) if is_controller(source) else fitting_policy(source, env, stream._env_id)
        )
        # With the run's own seed, its first episodes would be these again.
        Episodes(policy, env, source, seed + 2**31, recording=recording).play(episodes)
    steps = recording.transitions()
    if not all(values.isfinite().all() for values in steps.values()):
        raise RunError(
            f"The episodes of {source} have values that are not finite. `gatherrl eval {source}` plays them."
        )
    return steps
