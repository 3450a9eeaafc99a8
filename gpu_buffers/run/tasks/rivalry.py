"""Who plays against whom, read from the rewards of random play. Agents' names do not tell."""

import torch
from torch import Tensor

# The correlation of two teams' rewards, from step to step, below which they are rivals.
OPPOSED = -0.2
FEWEST_EVENTS = 8


def split_by_rewards(reward: Tensor, names: tuple[str, ...], teams: tuple[str, ...]) -> tuple[str, ...]:
    """From [steps, agents]. If a team's rewards vary and their sum never does, only agents paid alike stay together."""
    labels = list(teams)
    for team in dict.fromkeys(teams):
        members = [agent for agent, own in enumerate(teams) if own == team]
        change = reward[:, members] - reward[0, members]
        varies = (change.diff(dim=0) != 0).any(1).sum() >= FEWEST_EVENTS
        if varies and change.sum(1).abs().max() <= 1e-5 * change.abs().max():
            for agent in members:
                labels[agent] = next(names[x] for x in members if torch.equal(reward[:, x], reward[:, agent]))
    return tuple(labels)


def pull_apart(reward: Tensor, teams: tuple[str, ...]) -> bool:
    """From [steps, copies, agents]. Changes from step to step leave out slow drifts, such as a penalty for straying."""
    means = [reward[..., [own == team for own in teams]].mean(2) for team in dict.fromkeys(teams)]
    changes = torch.stack(means).diff(dim=1).flatten(1)
    return len(means) > 1 and bool((torch.corrcoef(changes) < OPPOSED).any())
