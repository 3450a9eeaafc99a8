"""A uniformly random policy, and what a little of it shows of a task."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..stopping.simulator_faults import close_or_warn
from .rivalry import pull_apart, split_by_rewards

FEWEST_STEPS, MOST_STEPS = 64, 1000
STEPS_FOR_TEAMS = 256  # a catch is rare under random play
NoteStep = Callable[[Any, float], None]
"""Gets the environment, and the seconds that one of its steps took."""


def random_action(env: Any, count: int, mask: Tensor | None, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """As the environment takes it, and as numbers with a mean of 0. An entry without bounds is from -1 to 1."""
    space = env.single_action_space
    if hasattr(space, "low"):
        low, high = torch.tensor(space.low).float(), torch.tensor(space.high).float()
        share = torch.rand(count, *space.shape, generator=generator)
        unbounded = (high - low >= 1e9) & (low < 0) & (high > 0) | (high - low >= 1e30)
        return torch.where(unbounded, (2 * share - 1).clamp(low, high), low + share * (high - low)), share - 0.5
    sizes = torch.tensor(space.nvec if hasattr(space, "nvec") else space.n)
    allowed = (torch.arange(int(sizes.max())) < sizes[..., None]).expand(count, *space.shape, -1)
    allowed = allowed if mask is None else allowed & mask.cpu()
    choice = (allowed * (1 + torch.rand(allowed.shape, generator=generator))).argmax(-1)
    one_hot = nn.functional.one_hot(choice, allowed.shape[-1])
    return choice + torch.tensor(space.start), allowed * (one_hot - 1 / allowed.sum(-1, keepdim=True).clamp(min=1))


class RandomPolicy(nn.Module):
    """It obeys the environment's masks."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        self.env, self.generator = env, torch.Generator().manual_seed(0)
        shape = env.info_shapes.get("action_mask")
        self.extra_inputs = {"action_mask": torch.ones(shape, dtype=torch.bool)} if shape else {}

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return random_action(self.env, len(obs), action_mask, self.generator)[0].to(obs.device)


class Task(NamedTuple):
    kind: str
    """`outside` if its copies step one by one, `batched` if they step as tensors, and `gpu` if they do so on one."""
    time_limit: int | None
    opposing_teams: bool = False
    pays_late: bool = False
    """Under random play, rewards vary mostly in the last step of an episode, or not at all."""
    pays: bool = False
    """Some rewards are positive, so it is no task of costs alone."""
    reward_offset: float = 0.0
    """A part of every reward that no action changes, if it outweighs the rest and no episode terminates."""
    observation_size: int = 1
    true_teams: tuple[str, ...] = ()
    """Each agent's, if the rewards of some that are named as a team always cancel."""
    has_rivals: bool = False
    """Whether one team's reward falls as another's rises."""

    def __str__(self) -> str:
        kind = {"outside": "an outside simulator", "batched": "batched", "gpu": "batched on a GPU"}[self.kind]
        limit = f"a time limit of {self.time_limit:,}" if self.time_limit else "no known time limit"
        return ", ".join([kind, limit, *["late or constant rewards"] * self.pays_late])


@torch.no_grad()
def examine(env: Any, most_steps: float, note_step: NoteStep = lambda env, seconds: None) -> Task:
    """Play until every copy has ended an episode. Fewer than `FEWEST_STEPS` would say too little of the rewards."""
    inner = getattr(env, "env", env)  # behind action chunks
    kind = "outside" if hasattr(inner, "simulators") else "gpu" if env.device.type == "cuda" else "batched"
    task = Task(kind, env.max_episode_steps, len(set(env.reward_teams)) > 1 or getattr(env, "opponent_changes", False))
    task = task._replace(observation_size=math.prod(env.single_observation_space.shape or ()))
    fewest = min(most_steps, STEPS_FOR_TEAMS) if env.agents and task.opposing_teams else FEWEST_STEPS
    if most_steps < FEWEST_STEPS or not env.simulates:
        return task
    obs, info = env.reset(seed=0)
    policy, ended, steps = RandomPolicy(env), torch.zeros(env.num_envs, dtype=torch.bool), list[list[Tensor]]()
    while len(steps) < (fewest if ended.all() else min(most_steps, MOST_STEPS)):
        action, began = policy(obs, info.get("action_mask")), time.perf_counter()
        obs, reward, terminated, truncated, info = env.step(action)
        note_step(env, time.perf_counter() - began)
        real = ~info["restarted"] if "restarted" in info else slice(None)
        steps.append([x[real].to("cpu", copy=True) for x in (reward.double(), terminated, terminated | truncated)])
        ended |= (terminated | truncated).cpu()
    reward, terminated, done = map(torch.cat, zip(*steps, strict=True))
    if not (reward.numel() and reward.isfinite().all()):  # training names the fault
        return task
    variation, low, high = (reward - reward.median(0).values).square(), float(reward.min()), float(reward.max())
    far_from_zero = 0 < high - low < max(low, -high)
    shifts = far_from_zero and not terminated.any() and inner is env and not env.goals
    if env.agents and inner is env:
        teams = split_by_rewards(reward, env.agents.names, env.agents.teams)
        task = task._replace(true_teams=teams if teams != env.agents.teams else ())
        by_step = torch.stack([step[0] for step in steps if len(step[0]) == env.num_envs])
        task = task._replace(has_rivals=pull_apart(by_step, teams), opposing_teams=len(set(teams)) > 1)
    return task._replace(
        pays=high > 0, pays_late=bool(variation[done].sum() >= variation.sum() / 2), reward_offset=high * shifts or 0.0
    )


@torch.no_grad()
def players_see_the_same(make: Callable[[int], Any]) -> bool:
    """Whether random play of a turn-based game gives two players one observation."""
    env, seen = make(8), dict[bytes, int]()
    try:
        obs, info = env.reset(seed=0)
        policy = RandomPolicy(env)
        for _ in range(STEPS_FOR_TEAMS):
            for row, player in zip(obs.numpy(), info["player"].tolist(), strict=True):
                if seen.setdefault(row.tobytes(), player) != player:
                    return True
            obs, *_, info = env.step(policy(obs, info.get("action_mask")))
        return False
    finally:
        close_or_warn(env)
