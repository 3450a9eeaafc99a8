"""Score a policy without touching training's environments or random stream."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import registry
from .base import Env
from .player import Player
from .statistics import summarise_returns

EVALUATION_SEED = 2**31 - 1
LONGEST_UNLIMITED_EPISODE = 30_000


@dataclass(frozen=True)
class Evaluation:
    returns: Tensor
    """[episodes], or [episodes, agents]."""
    lengths: Tensor
    """[episodes]."""
    teams: tuple[str, ...] | None = None
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    """The environment's own figures, such as `success`, each [episodes]."""

    def summary(self) -> dict[str, float]:
        """`episodic_return` (the mean over episodes and agents, and for each opposing team), length, scores, count."""
        returns = summarise_returns(self.returns.mean(0), self.teams)
        means = {"episodic_length": self.lengths, **self.scores}
        return {
            **returns,
            **{n: value.double().mean().item() for n, value in means.items()},
            "episodes": len(self.lengths),
        }


@contextlib.contextmanager
def separate_randomness() -> Iterator[None]:
    """Puts back every global generator: torch's on all devices, NumPy's and Python's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@torch.no_grad()
def evaluate(
    policy: Callable[..., Any],
    env_id: str,
    episodes: int,
    device: torch.device | str = "cpu",
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int = EVALUATION_SEED,
    make: Callable[..., Env] = registry.make,
) -> Evaluation:
    """Play exactly one episode in each of `episodes` new environments, so that short episodes count no more often.

    `make` is called like `gpu_envs.make`. If it gives a pool, an episode whose worker is restarted is played anew.
    """
    with separate_randomness():
        env = make(env_id, num_envs=episodes, device=device, **(env_kwargs or {}))
        env.evaluating = True
        try:
            (obs, info), player = env.reset(seed=seed), Player(policy)
            playing = torch.ones(episodes, dtype=torch.bool, device=device)
            returns = torch.zeros(episodes, len(env.agents or [None]), dtype=torch.float64, device=device)
            lengths = torch.zeros(episodes, dtype=torch.int64, device=device)
            scores = {name: torch.zeros_like(returns[:, 0]) for name in info if name.startswith("score_")}
            steps = 0
            while playing.any():
                if (steps := steps + 1) > LONGEST_UNLIMITED_EPISODE and env.max_episode_steps is None:
                    warnings.warn(
                        f"Evaluation cut {int(playing.sum())} episodes of {env_id} at {steps - 1:,} steps. "
                        "Give it a time limit of its own with max_episode_steps.",
                        stacklevel=3,
                    )
                    break
                obs, reward, terminated, truncated, info = env.step(player(obs, info))
                returns += torch.where(playing[:, None], reward.reshape(episodes, -1), 0.0)
                lengths += playing
                if "restarted" in info:
                    anew = playing & info["restarted"]
                    returns[anew], lengths[anew] = 0.0, 0
                    player.forget(anew)
                scores = {name: torch.where(playing, info[name], value) for name, value in scores.items()}
                playing &= ~(terminated | truncated)
        finally:
            env.close()
    scores = {name.removeprefix("score_"): value.cpu() for name, value in scores.items()}
    if env.agents is None:
        return Evaluation(returns[:, 0].cpu(), lengths.cpu(), None, scores)
    return Evaluation(returns.cpu(), lengths.cpu(), env.agents.teams, scores)
