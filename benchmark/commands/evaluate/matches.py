"""Who plays whom in `gatherrl eval`: a policy plays a side, and an opponent plays everyone else."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpu_buffers.run import RunError
from gpu_buffers.run.opponents.loading import others_than, require_seats
from gpu_envs.opponents.seats import Match, Seats, seats_named, sides_to_play

from .tasks import Task, player_for


def sides_for(task: Task, own: Sequence[str], team: str | None, name: str) -> dict[str, Seats]:
    """`own` are the seats that the policy was trained in, if not all."""
    if team is not None and task.game.reward_teams:
        require_seats(own, seats := seats_named(task.game, team, task.env_id), name)
        return {team: seats}
    if not own and len(sides := set(task.game.reward_teams)) < 2:
        remedy = " If its agents are rivals, name one with --team." * bool(sides)
        raise RunError(
            f"--against needs opposing teams, and {task.env_id} has one {'team' if sides else 'agent'}.{remedy}"
        )
    return sides_to_play(task.game, own)


def matches(
    policy: Any, sides: dict[str, Seats], against: str, task: Task, seed: int, trust: bool
) -> Iterator[tuple[str, Seats, Match]]:
    """The opponent plays each side's rivals that it was trained as."""
    opponent, theirs = player_for(against, task, seed, trust)
    fitting = {
        team: seats for team, seats in sides.items() if not theirs or {*others_than(task.game, seats)} <= {*theirs}
    }
    if not fitting:
        require_seats(theirs, others_than(task.game, next(iter(sides.values()))), against)
    for team, seats in fitting.items():
        yield team, seats, Match(policy, opponent, task.game, seats)
