"""The `gatherrl cross-play` command."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.opponents.loading import load_opponent, others_than, run_and_checkpoint
from gpu_buffers.run.startup.parsing import parse_env_kwargs
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.settings import with_secrets
from gpu_envs.errors import closing
from gpu_envs.evaluation import EVALUATION_SEED
from gpu_envs.opponents.seats import Match, all_seats, sides_of
from gpu_envs.opponents.teams import how_to_state_teams

from ..evaluate.command import carried_kwargs, runs_under
from ..evaluate.printing import outcomes
from ..evaluate.repeats import Repeats
from ..evaluate.tasks import Task
from ..hub import local_run
from .ratings import CROSS_PLAY, Tournament

MOST_ENTRANTS = 64


def cross_play(
    entrants: tuple[str, ...],
    /,
    env_id: str | None = None,
    env_kwargs: tuple[str, ...] = (),
    checkpoints: bool = False,
    episodes: int = 500,
    seed: int = EVALUATION_SEED + 1,
    trust: bool = False,
) -> None:
    """Play every policy against every other on the CPU, from each side. Print their ratings, and store all for reports.

    Args:
        entrants: runs, folders of them, RUN@best, RUN@STEP, my_file.py:act, random, or a game's own, such as minimax
        env_id: the game; by default that of the first run
        env_kwargs: arguments for the game, on top of the first run's
        checkpoints: also enter every policy that --keep-checkpoints kept
        episodes: of each match
        seed: of the episodes
        trust: run the code of someone else's run, now and from now on
    """
    if episodes < 1 or not 0 <= seed < 2**32:
        raise RunError("--episodes must be 1 or more, and --seed from 0 to 4294967295.")
    names = list(dict.fromkeys(each for name in entrants for each in entered(name, checkpoints)))
    if not 2 <= len(names) <= MOST_ENTRANTS:
        raise RunError(f"Cross-play takes from 2 to {MOST_ENTRANTS} policies, not {len(names)}.")
    runs = {name: run for name in names if Path(run := run_and_checkpoint(name)[0]).is_dir()}
    configs = {name: folder.read_config(local_run(run, trust, simulator=not env_id)) for name, run in runs.items()}
    if not ((first := next(iter(configs.values()), None)) or env_id):
        raise RunError("Name a run, or the game as --env-id.")
    where = env_id or (first or {})["args"]["env_id"]
    task = Task(
        where, with_secrets((carried_kwargs(first, where) if first else {}) | parse_env_kwargs(env_kwargs)), episodes
    )
    if len(sides_of(task.game)) < 2:
        raise RunError(f"{where} has no opposing sides. {how_to_state_teams(task.game)}".strip())
    with closing(gpu_envs.make(where, **task.kwargs)) as game:
        game.reset(seed=seed)
        policies = [load_opponent(name, game, where, ()) for name in names]
    seats = [set(configs.get(name, {}).get("seats") or all_seats(game)) for name in names]
    record = {"format": folder.FORMAT, **task.record, "seed": seed, "entrants": names}
    record["matches"] = list(play_all(policies, seats, task, seed))
    if idle := set(range(len(names))) - {each["policy"] for each in record["matches"]}:
        raise RunError(f"No entrant can play the other side from {names[min(idle)]}: add one, such as random.")
    print(Tournament(record).as_text())

    place = Path(
        next((name for name in entrants if Path(name).is_dir()), next(iter(runs.values()), "runs")), CROSS_PLAY
    )
    identity = json.dumps([task.record, seed, sorted(names)], sort_keys=True)
    try:
        place.mkdir(parents=True, exist_ok=True)
        folder.write_json(place / f"{hashlib.sha256(identity.encode()).hexdigest()[:12]}.json", record)
    except (OSError, RunError):
        notify(f"Cannot write in {place.parent}, so these scores are not stored.")
    else:
        print(f"\nTo draw every match: gatherrl report {place.parent}")


def entered(name: str, checkpoints: bool) -> Iterator[str]:
    for run in runs_under(name) if Path(name).is_dir() else [name]:
        kept = Path(run, folder.KEPT).glob("*.pt") if checkpoints else ()
        yield from (f"{run}@{step}" for step in sorted(int(path.stem) for path in kept if path.stem.isdecimal())[:-1])
        yield run


def play_all(policies: Sequence[Any], seats: Sequence[set[str]], task: Task, seed: int) -> Iterator[dict[str, Any]]:
    """With two sides, one match gives a row for each."""
    sides, everyone = list(sides_of(task.game).items()), all_seats(task.game)
    for team, own in sides[: 1 if len(sides) == 2 else None]:
        for one, other in itertools.product(range(len(policies)), repeat=2):
            if not (set(own) <= seats[one] and set(others_than(task.game, own)) <= seats[other]):
                continue
            match, repeats = Match(policies[one], policies[other], task.game, own), Repeats()
            scores = task.play(match, seed, repeats)
            if not scores.returns.isfinite().all():
                raise RunError(f"A return in {task.env_id} is not finite. `gatherrl check-env` looks for the fault.")
            rows = [(team, own, one, other), *([(*sides[1], other, one)] if len(sides) == 2 else [])]
            for side, members, policy, opponent in rows:
                marks = [name in members for name in everyone]
                returns = scores.returns[:, marks].mean(1)
                has_stakes = len(torch.unique(returns[returns != 0].abs())) > 1 or returns.abs().max() not in (0, 1)
                yield {
                    "team": side,
                    "policy": policy,
                    "opponent": opponent,
                    "return": float(returns.mean()),
                    "error": None
                    if repeats.are_one_episode or len(returns) < 2
                    else float(returns.std() / len(returns) ** 0.5),
                    "outcomes": {} if has_stakes else outcomes(scores, marks),
                }
