"""Score a language policy on episodes that training never plays."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..errors import closing, require_count, warn
from ..evaluation import EVALUATION_SEED, Evaluation
from ..randomness import separate_randomness
from ..registry import for_evaluation
from .chat import Action
from .env import TextEnv, Turn
from .registry import make_text
from .transcripts import scores_of, transcript

MOST_COPIES = 50
Episodes = list[list[Turn]]
Policy = Callable[[Episodes], Sequence[Action]]


def evaluate_text(
    policy: Policy,
    env_id: str,
    episodes: int | None,
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int = EVALUATION_SEED,
    multiple_choice: bool = False,
) -> Evaluation:
    """`policy` answers each episode so far. Seeds count up from `seed`, in the held-out split if there is one.

    No prompt of a file is played twice, and None plays each once, or else 100 episodes. Set `multiple_choice` for a
    policy that chooses among admissible actions: it is then scored without the lists, and once more with them for
    `multiple_choice_return` and its success.
    """
    require_count("episodes", copies := MOST_COPIES if episodes is None else episodes)
    kwargs = for_evaluation(env_id, env_kwargs or {})

    def unaided(playing: Episodes) -> Sequence[Action]:
        return policy([[replace(turn, admissible=()) for turn in episode] for episode in playing])

    with separate_randomness(), closing(make_text(env_id, min(copies, MOST_COPIES), **kwargs)) as env:
        seeds = range(seed, seed + min(filter(None, (episodes, env.task_count)), default=env.held_out_count))
        played = play(unaided if multiple_choice else policy, env, seeds)
        scores = columns_of(played)
        if multiple_choice and any(turn.admissible for episode in played for turn in episode):
            chosen = columns_of(play(policy, env, seeds))
            scores |= {f"multiple_choice_{name}": values for name, values in chosen.items()}
    if failures := int(scores.get("reward_failures", torch.zeros(1)).nansum()):
        warn("A reward failed in %d of %d evaluation episodes, which count as its lowest.", failures, len(played))
    lengths = torch.tensor([len(episode) - 1 for episode in played])
    return Evaluation(scores.pop("return"), lengths, None, scores, transcripts=[*map(transcript, played)])


def play(policy: Policy, env: TextEnv, seeds: Sequence[int]) -> Episodes:
    played: Episodes = []
    for first in range(0, len(seeds), env.num_envs):
        played += env.reset(seeds[first : first + env.num_envs])
        while playing := env.playing:
            env.step(policy(playing))
    return played


def columns_of(episodes: Episodes) -> dict[str, torch.Tensor]:
    """`return`, and each score that any episode has."""
    rows = [{"return": sum(turn.reward for turn in episode), **scores_of(episode)} for episode in episodes]
    names = dict.fromkeys(name for row in rows for name, value in row.items() if not math.isnan(value))
    return {name: torch.tensor([row.get(name, math.nan) for row in rows], dtype=torch.float64) for name in names}
