"""What `gatherrl check-env` says of how a simulator is read, and of what some scripts cannot take as it is."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

import gpu_envs
from gpu_envs.checking.checks import Make, opened, play
from gpu_envs.interface import Part
from gpu_envs.interface.reading import TAKEN_NAMES
from gpu_envs.interface.statistics import score_name

LARGEST_HALF = float(torch.finfo(torch.float16).max)


def describe_reading(make: Make, steps: int) -> Iterator[str]:
    """Sentences, each after its topic."""
    with opened(make) as env:
        largest, finite = 0.0, dict[str, list[bool]]()
        for outputs in play(env, steps):
            largest = max(largest, outputs["final_obs"].double().abs().max().item())
            if "reward" in outputs:
                ended = outputs["terminated"] | outputs["truncated"]
                for key, value in env._scores_in(outputs).items():
                    finite.setdefault(key, []).extend(value[ended].isfinite().tolist())
    if env.observation_parts:
        yield f"observations: the policy's input has {columns(env.observation_parts)}."
    if state := gpu_envs.state_size(env):
        yield f"state: critics also get {state:,} privileged number{'s' * (state > 1)}, which the actor never sees."
    if largest > LARGEST_HALF:
        yield f"scale: readings reach {largest:.3g}, past float16's {LARGEST_HALF:,.0f}: leave --buffer-in-half off."
    yield from describe_actions(env)
    for key, known in finite.items():
        if any(known) or key in env.info_shapes:
            name, share = score_name(key), f", from the {np.mean(known or [False]):.0%} of episodes that have it"
            renamed = name.startswith("simulator_") and name.removeprefix("simulator_") in TAKEN_NAMES
            reason = f" A result has its own eval_{name.removeprefix('simulator_')}." * renamed
            yield f"scores: results get eval_{name}{share * (not all(known))}.{reason}"


def describe_actions(env: gpu_envs.Env) -> Iterator[str]:
    if env.action_parts:
        yield f"actions: the policy's output is {env.single_action_space}, with {columns(env.action_parts)}."
    if not env.actions_are_bounded:
        other = "mappo_gpu" if env.agents else "ppo_gpu"
        yield f"actions: some have no bound, or a huge one that counts as none. Give them bounds, or use {other}."
    if "action_mask" in env.info_shapes:
        yield "actions: it gives masks, which these tests obeyed, as scripts do."


def columns(parts: Sequence[Part]) -> str:
    return ", ".join(f"{part.name or part.space} in {part.columns.start}:{part.columns.stop}" for part in parts)
