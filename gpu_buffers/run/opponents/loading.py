"""From an opponent's name to a policy of the whole game."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpu_envs import Env
from gpu_envs.controllers import RANDOM, Controller, is_controller
from gpu_envs.opponents.seats import RandomPlay, Seats, all_seats, seated_as_trained

from ..messages.errors import RunError
from ..store import folder
from ..store.entry_order import require_same_order

POOL = "pool"


def run_and_checkpoint(name: str) -> tuple[str, str]:
    """From a run's folder, which may be followed by @best or @STEP."""
    run, _, checkpoint = name.rpartition("@")
    return (run, checkpoint) if run and not Path(name).exists() and Path(run).is_dir() else (name, "last")


def built_in(name: str, game: Env) -> Any | None:
    """The game has been reset."""
    if name == RANDOM:
        return RandomPlay(game)
    return make() if (make := game.scripted_policies().get(name)) else None


def load_opponent(name: str, game: Env, env_id: str, needed: Seats) -> Any:
    """It can play the `needed` seats."""
    from gpu_algos.stored.policy import stored_policy  # which imports this package

    if not Path(name, folder.CONFIG).exists() and (found := built_in(name, game)):
        return found
    run, checkpoint = run_and_checkpoint(name)
    if ".py:" in name and is_controller(name):
        return Controller(name, game, seed=0)
    if not Path(run).is_dir():
        known = ", ".join([RANDOM, *game.scripted_policies()])
        raise RunError(f"There is no opponent {name!r}. Name a run's folder, my_file.py:act, or one of: {known}.")
    config, (policy, saved) = folder.read_config(Path(run)), stored_policy(Path(run), checkpoint)
    whole = seated(policy.to(game.device).eval().requires_grad_(False), config, game, env_id, name)
    require_seats(config.get("seats"), needed, name)
    if not config.get("seats") or game.turn_players:
        require_same_order(saved["interface"], game.interface(), env_id, name)
    return whole


def seated(policy: Any, config: Mapping[str, Any], game: Env, env_id: str, name: str) -> Any:
    if (whole := seated_as_trained(policy, game, config.get("seats", ()), config["spaces"])) is None:
        trained = " and ".join(f"{what} of {form}" for what, form in config["spaces"].items())
        seats = f" as {', '.join(config['seats'])}" if config.get("seats") else ""
        raise RunError(f"{name} was trained{seats} for {trained}, which does not fit {env_id} with these arguments.")
    return whole


def require_seats(own: Sequence[str] | None, needed: Seats, name: str) -> None:
    if own and (missing := [seat for seat in needed if seat not in own]):
        raise RunError(f"{name} was trained as {', '.join(own)}, so it cannot play {', '.join(missing)}.")


def others_than(game: Env, seats: Seats) -> Seats:
    return tuple(name for name in all_seats(game) if name not in seats)
