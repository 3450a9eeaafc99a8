"""The simple policies that a learner must beat on epidemic_economy, each tuned by trying all its settings."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import gpu_envs
from gpu_buffers.run.startup.randomness import keeping_random_state
from gpu_envs.builtin.science.epidemic_economy import LEVELS
from gpu_envs.evaluation import EVALUATION_SEED

Rule = tuple[float, int, int, int]
"""An infected share; every region's action above it and below it; the planner's action."""
THRESHOLDS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 2e-3, 3e-3, 5e-3, 1e-2, 2e-2, 3e-2, 5e-2)
FINALISTS = 8


def returns_of(rules: Sequence[Rule], kwargs: Mapping[str, Any], episodes: int) -> list[float]:
    """Each rule's mean return, with all of them side by side in one batch."""
    with keeping_random_state(torch.device("cpu")):
        env = gpu_envs.make("epidemic_economy", len(rules) * episodes, **kwargs)
        assert isinstance(env, gpu_envs.BatchedEnv) and env.max_episode_steps
        env.reset(seed=EVALUATION_SEED)
    state = {name: value[:episodes].repeat(len(rules), 1) for name, value in env.state.items()}
    threshold, above, below, subsidy = torch.tensor(rules).repeat_interleave(episodes, dim=0).split(1, dim=1)
    total = torch.zeros(env.num_envs, dtype=torch.float64)
    for _ in range(env.max_episode_steps):
        action = torch.cat([torch.where(state["infected"] > threshold, above, below), subsidy], dim=1)
        state, reward, _ = env.transition(state, action)
        total += reward.mean(1)
    return total.view(len(rules), episodes).mean(1).tolist()


def best_of(rules: Sequence[Rule], kwargs: Mapping[str, Any], episodes: int) -> tuple[float, Rule]:
    """One episode picks the finalists."""
    ranked = sorted(zip(returns_of(rules, kwargs, 1), rules, strict=True), reverse=True)
    finalists = [rule for _, rule in ranked[:FINALISTS]]
    return max(zip(returns_of(finalists, kwargs, episodes), finalists, strict=True))


def best_rules(kwargs: Mapping[str, Any], episodes: int) -> dict[str, tuple[float, Rule]]:
    """The rules look at the infections every day, however long the learner's steps are."""
    daily, levels = {**kwargs, "days_per_step": 1}, range(LEVELS)
    constant = [(0.0, level, level, subsidy) for level in levels for subsidy in levels]
    lockdowns = [rule for rule in itertools.product(THRESHOLDS, levels, levels, levels) if rule[1] > rule[2]]
    return {"constant": best_of(constant, daily, episodes), "threshold": best_of(lockdowns, daily, episodes)}
