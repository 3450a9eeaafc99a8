"""Mistakes in the functions of a `BatchedEnv` that would otherwise give wrong results without a word."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..errors import EnvError
from .tensor_reader import in_words

SEED_BYTES = 8  # with which the state of torch's generator begins


@contextlib.contextmanager
def refusing_seeds(simulator: str) -> Iterator[None]:
    """A marked seed shows whether the simulator seeds torch, even with the run's own number. No draw changes."""
    flip_seed()
    marked = torch.initial_seed()
    yield
    if torch.initial_seed() != marked:
        raise EnvError(
            f"{simulator} seeds torch at each episode, which would repeat the learner's exploration too. "
            "Put the seeding and its draws inside `with torch.random.fork_rng():`."
        )
    flip_seed()


def flip_seed() -> None:
    """Changes only the number that `torch.initial_seed` reports. Twice leaves it as it was."""
    state = torch.get_rng_state()
    state[:SEED_BYTES].bitwise_not_()
    torch.set_rng_state(state)


def check_first_state(state: Mapping[str, object], num_envs: int) -> None:
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.shape[:1] != (num_envs,):
            raise EnvError(
                f"initial_state() must give tensors with a row for each of the {num_envs} environments, "
                f"but state[{name!r}] is {in_words(value)}. Keep constants on self."
            )


def check_scores(scores: Mapping[str, object], num_envs: int) -> None:
    for name, value in scores.items():
        if not isinstance(value, Tensor) or value.shape != (num_envs,):
            raise EnvError(f"scores() must give {name!r} the shape {(num_envs,)}, not {in_words(value)}.")


def check_player(player: object, num_envs: int) -> None:
    if not isinstance(player, Tensor) or (player.shape, player.dtype) != ((num_envs,), torch.int64):
        raise EnvError(
            f"A game's info() must give 'player', the index of the one to move, as int64 of shape {(num_envs,)}, "
            f"not {in_words(player)}."
        )


def check_outcome(reward: object, terminated: object, num_envs: int, agents: int) -> None:
    """A wrong shape would broadcast."""
    reward_shape = (num_envs, agents) if agents else (num_envs,)
    if not isinstance(reward, Tensor) or reward.shape != reward_shape:
        raise EnvError(f"transition() must return a reward of shape {reward_shape}, not {in_words(reward)}.")
    if not isinstance(terminated, Tensor) or (terminated.shape, terminated.dtype) != ((num_envs,), torch.bool):
        raise EnvError(
            f"transition() must give `terminated` as bool of shape {(num_envs,)}, not {in_words(terminated)}."
        )


def check_next_state(state: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> None:
    """A wrong dtype would be rounded."""
    if state.keys() != before.keys():
        raise EnvError(f"transition() must return a state with the keys {list(before)}, not {list(state)}.")
    for name, own in before.items():
        if state[name].shape != own.shape or state[name].dtype != own.dtype:
            raise EnvError(
                f"transition() made state[{name!r}] {in_words(state[name])}, "
                f"but initial_state() makes it {in_words(own)}: the two must agree."
            )
