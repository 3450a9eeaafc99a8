"""A policy's evaluation in a game: each of its sides against a fixed opponent."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from gpu_envs import Env, Evaluation
from gpu_envs.opponents.seats import Seats, all_seats

AGAINST = "against"


def own_returns(played: Evaluation, game: Env, seats: Seats) -> torch.Tensor:
    return played.returns[:, [name in seats for name in all_seats(game)]].mean(1)


def against_figures(
    matches: Mapping[str, Evaluation], game: Env, sides: Mapping[str, Seats], name: str
) -> dict[str, float]:
    return {f"{name}/{team}": float(own_returns(matches[team], game, seats).mean()) for team, seats in sides.items()}


def beside_self_play(
    self_play: Evaluation, matches: Mapping[str, Evaluation], game: Env, sides: Mapping[str, Seats]
) -> Evaluation:
    """For a policy that plays all teams at once."""
    figures = against_figures(matches, game, sides, AGAINST)
    return replace(self_play, figures={AGAINST: sum(figures.values()) / len(figures), **figures})


def as_learner(matches: Mapping[str, Evaluation], game: Env, sides: Mapping[str, Seats]) -> Evaluation:
    """All the matches as episodes of one task, whose return is that of the policy's side."""
    each = list(matches.values())
    returns = torch.cat([own_returns(matches[team], game, seats) for team, seats in sides.items()])
    figures = against_figures(matches, game, sides, "episodic_return") if len(sides) > 1 else {}
    if len(game.turn_players) == 2:
        lead = 2 * returns - torch.cat([x.returns for x in each]).sum(1)
        figures |= {"win_rate": float((lead > 0).double().mean()), "loss_rate": float((lead < 0).double().mean())}
    scores = {
        name: torch.cat([x.scores[name] for x in each])
        for name in each[0].scores
        if all(name in x.scores for x in each)
    }
    return Evaluation(
        returns, torch.cat([x.lengths for x in each]), None, scores, sum(x.cut_episodes for x in each), figures
    )
