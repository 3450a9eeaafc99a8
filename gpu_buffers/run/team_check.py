"""What a multi-agent method assumes of its task, tested on a little random play before any training."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .messages.errors import RunError, notify
from .run import Run
from .startup.randomness import keeping_random_state
from .stopping.simulator_faults import close_or_warn
from .store.folder import CHECKPOINT
from .stream import Stream
from .tasks.random_play import random_action

# Independent stretches of play. To see a final reward, one goes on to the end of an episode.
STRETCHES, FEWEST_STEPS, MOST_STEPS = 32, 64, 1000
# Only so many agents of a kind, and entries of an observation, are compared.
MOST_AGENTS, MOST_ENTRIES = 16, 64
# Rewards cancel if their sum has less than this share of the variance that independent ones would give it.
CANCELLING = 0.05
# In standard errors. With 32 stretches, chance passes it in one comparison of 10**8.
SIGNIFICANT = 8


class Play(NamedTuple):
    """Each is [steps, stretches, agents, ...]. Only rewards are kept past the first steps."""

    obs: Tensor
    action: Tensor
    """Less its mean under random play."""
    reward: Tensor


class TeamCheck:
    """It plays in new copies, and leaves the stream's as they are. Every seed of a run gets the same answers."""

    def __init__(self, run: Run, stream: Stream) -> None:
        self.run, self.make = run, stream._make
        assert stream.env.agents is not None
        self.env, self.agents = stream.env, stream.env.agents
        kinds = self.agents.kinds
        self.kinds = [[i for i, own in enumerate(kinds) if own == kind][:MOST_AGENTS] for kind in dict.fromkeys(kinds)]

    def require_common_goal(self, remedy: str) -> None:
        """For a script that trains on each team's mean reward: refuse a task whose rewards cancel in that mean."""

        def check() -> None:
            if self.run.device.type == "meta" or (self.run.folder / CHECKPOINT).exists():
                return
            reward = self.play(MOST_STEPS).reward
            for team in dict.fromkeys(self.agents.teams):
                members = [agent for agent, own in enumerate(self.agents.teams) if own == team]
                if len(members) > 1 and (found := rivals(reward[..., members])):
                    close_or_warn(self.env)
                    names = [self.agents.names[members[each]] for each in found[:2]] + ["others"] * (len(found) > 2)
                    raise RunError(
                        f"The rewards of {' and '.join(names)} cancel, and this run would train on their team's mean: "
                        f"{remedy}. If that mean is what they should raise, have the simulator pay it to every agent."
                    )

        self.run._group.on_first_rank(check)

    def needs_ids(self) -> bool:
        """Whether agents that share weights must be told their index."""
        if self.run.device.type == "meta" or all(len(kind) == 1 for kind in self.kinds):
            return False
        play, sizes = self.play(FEWEST_STEPS), [len(kind) for kind in self.kinds]
        for kind, obs, action in zip(self.kinds, play.obs.split(sizes, 2), play.action.split(sizes, 2), strict=True):
            own = Play(obs, action, play.reward[: len(obs), :, kind])
            if len(kind) > 1 and (see_the_same(obs) or have_roles(own)):
                cause = "see the same" if see_the_same(obs) else "are paid for different things"
                notify(f"Agents that share weights {cause}, so each is told its index, as with --agent-ids.")
                return True
        return False

    def play(self, most_steps: int) -> Play:
        count, generator = min(self.env.num_envs, STRETCHES), torch.Generator().manual_seed(0)
        with keeping_random_state(self.run.device), contextlib.ExitStack() as cleanup:
            cleanup.callback(close_or_warn, env := self.make(count))
            compared = [agent for kind in self.kinds for agent in kind]
            seeds = range(math.ceil(STRETCHES / count))
            rounds = [play_randomly(env, seed, most_steps, compared, generator) for seed in seeds]
        return Play(*(pad_and_join(parts) for parts in zip(*rounds, strict=True)))


def pad_and_join(rounds: tuple[Tensor, ...]) -> Tensor:
    steps = max(map(len, rounds))
    return torch.cat([torch.cat([x, x.new_zeros(steps - len(x), *x.shape[1:])]) for x in rounds], dim=1)


@torch.no_grad()
def play_randomly(env: Any, seed: int, most_steps: int, compared: list[int], generator: torch.Generator) -> Play:
    obs, info = env.reset(seed=seed)
    seen, chosen, rewards = list[Tensor](), list[Tensor](), list[Tensor]()
    ended = torch.zeros(env.num_envs, dtype=torch.bool)
    while len(rewards) < (FEWEST_STEPS if ended.all() else most_steps):
        action, centred = random_action(env, env.num_envs, info.get("action_mask"), generator)
        if len(seen) < FEWEST_STEPS:
            seen.append(obs[:, compared].flatten(2)[..., :MOST_ENTRIES].double().cpu())
            chosen.append(centred[:, compared].flatten(2)[..., :MOST_ENTRIES])
        obs, reward, terminated, truncated, info = env.step(action.to(env.device))
        rewards.append(reward.cpu().to(torch.float64, copy=True))
        ended |= (terminated | truncated).cpu()
    return Play(*(torch.stack(x).nan_to_num(0, 0, 0) for x in (seen, chosen, rewards)))


def rivals(reward: Tensor) -> list[int]:
    """Of a team's rewards [steps, stretches, agents]: all its agents, two of them, or none, whose rewards cancel.

    They may do so at once, or over a stretch, as when one wins a point and the other pays for it in its own turn.
    """
    for x, limit in ((reward, CANCELLING), (reward.sum(0, keepdim=True), CANCELLING / 5)):
        # From the mean at the same step, which leaves out whatever only the clock decides.
        x = x - x.mean(1, keepdim=True)
        # A few rare events prove nothing, and rounding is no variation.
        varies = (reward.diff(dim=0).abs().amax(0) > 0).sum(0) >= STRETCHES / 4
        covariance = x.flatten(0, 1).T @ x.flatten(0, 1)
        own = covariance.diag()
        varies &= own > 1e-12 * reward.square().sum((0, 1))
        if varies.any() and covariance.sum() < limit * own.sum():
            return list(range(len(own)))
        apart = own[:, None] + own
        if len(pairs := (varies[:, None] & varies & (apart + 2 * covariance < limit * apart)).nonzero()):
            return pairs[0].tolist()
    return []


def see_the_same(obs: Tensor) -> bool:
    """Whether two agents always start with the same observation, so that one policy starts them off alike."""
    same = (obs[0, :, :, None] == obs[0, :, None]).all(3).all(0)
    return bool(same.triu(1).any())


def have_roles(play: Play) -> bool:
    """Whether rewards go with the agents' own observations and actions in ways that differ by more than chance."""
    obs, reward = (x - x.mean((0, 1, 2)) for x in (play.obs, play.reward))
    seen = torch.cat([torch.ones_like(obs[..., :1]), obs], dim=3)
    action, padded = play.action.double(), torch.cat([reward[:1], reward, reward[-1:]])
    # An action may be paid at once, or move its agent to where the next reward is higher than the last.
    paid = (reward, padded[2:] - padded[:-2])
    moments = [torch.einsum("tsa,tsao,tsac->saoc", each, seen, action).flatten(2) for each in paid]
    moments.append(torch.einsum("tsa,tsao->sao", reward - reward.mean((0, 1)), obs - obs.mean((0, 1))))
    each = torch.cat(moments, dim=2)
    gap = each - each.mean(1, keepdim=True)
    error = gap.std(0) / math.sqrt(len(gap)) + 1e-6 * each.abs().mean((0, 1))
    return bool((gap.mean(0).abs() > SIGNIFICANT * error).any())
