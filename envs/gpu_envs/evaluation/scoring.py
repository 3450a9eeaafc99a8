"""Which environments an evaluation makes, and which of them it keeps for the next."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import registry
from ..building import make_from
from ..errors import EnvError, closing
from ..interface import Env
from ..interface.own_state import KEPT, LOST
from ..objects import id_of
from ..randomness import separate_randomness
from .episodes import Episodes, Evaluation
from .recording import Recording
from .scenarios import moves_on
from .sizing import copies_for, require_room, try_copies_early

EVALUATION_SEED = 2**31 - 1
Accelerate = Callable[[Callable[[], None]], Callable[[], None]]


def evaluate(
    policy: Callable[..., Any],
    env_id: Any,
    episodes: int,
    device: torch.device | str = "cpu",
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int = EVALUATION_SEED,
    make: Callable[..., Env] = registry.make,
    recording: Recording | None = None,
    accelerate: Accelerate = lambda step: step,
    worker_copies: int = 0,
) -> Evaluation:
    """Play `episodes` episodes in new environments, each to its end, so that short episodes count no more often.

    `make` is called like `gpu_envs.make`. An episode whose worker is restarted is played anew, until it has
    been lost `max_failures` times. A `recording` keeps their steps, and `accelerate` wraps a batched environment's.
    With `worker_processes`, at most `worker_copies` play at once, and by default one in each process.
    """
    kwargs = registry.for_evaluation(env_id := id_of(env_id), env_kwargs or {})
    count = copies_for(env_id, episodes, kwargs, worker_copies)
    with separate_randomness():
        make_some = lambda count: make(env_id, num_envs=count, device=device, **kwargs)  # noqa: E731
        return play_once(policy, make_some(count), make_some, env_id, seed, episodes, recording, accelerate)


def play_once(
    policy: Callable[..., Any],
    env: Env,
    make: Callable[[int], Env],
    env_id: str,
    seed: int,
    episodes: int,
    recording: Recording | None = None,
    accelerate: Accelerate = lambda step: step,
) -> Evaluation:
    """Closes the environment. A simulator that goes through scenarios plays them in their order, in one new copy."""
    with closing(env):
        if episodes == 1 or not moves_on(env, seed):
            speed_up = accelerate if env.capturable else lambda step: step
            return Episodes(policy, env, env_id, seed, speed_up, recording).play(episodes)
    with closing(make(1)) as one:
        return Episodes(policy, one, env_id, seed, recording=recording).play(episodes, in_a_row=True)


def without_training_defaults(env_id: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A run's arguments for its evaluations. To repeat a default, such as the training split, is not to choose it."""
    with contextlib.suppress(EnvError):
        factory = registry.factory_of(env_id)
        defaults = {
            name: each.default for name, each in factory.parameters.items() if name in factory.evaluation_kwargs
        }
        return {name: value for name, value in kwargs.items() if name not in defaults or value != defaults[name]}
    return dict(kwargs)


def evaluator(
    policy: Callable[..., Any],
    env_id: str,
    episodes: int,
    device: torch.device | str,
    env_kwargs: Mapping[str, Any] | None,
    accelerate: Accelerate,
    worker_copies: int = 0,
) -> Callable[[], Evaluation]:
    """A function that evaluates the policy as it then is. A batched environment is kept, and its step accelerated."""
    kept: list[Episodes] = []
    kwargs = registry.for_evaluation(env_id, without_training_defaults(env_id, env_kwargs or {}))
    # Now, rather than after training.
    count = copies_for(env_id, episodes, kwargs, worker_copies)
    factory = try_copies_early(env_id, episodes, kwargs)
    require_room(env_id, episodes, kwargs)

    def make_some(count: int) -> Env:
        return make_from(factory, count, device, kwargs)

    def evaluate_again() -> Evaluation:
        with separate_randomness():
            if not kept:
                if not (env := make_some(count)).capturable:
                    return play_once(policy, env, make_some, env_id, EVALUATION_SEED, episodes)
                kept.append(Episodes(policy, env, env_id, EVALUATION_SEED, accelerate))
            played = kept[0].play(episodes)
            if has_moved(kept[0].env):  # every evaluation plays the same episodes, as `gatherrl eval` does
                kept.pop().env.close()
            return played

    return evaluate_again


def has_moved(env: Env) -> bool:
    """Whether a batched simulator has changed anything on `self`."""
    return any(f".{KEPT}" in f".{key}" or f".{LOST}" in f".{key}" for key in getattr(env, "state_dict", dict)())
