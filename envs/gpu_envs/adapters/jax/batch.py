"""Many copies of a simulator that is a pair of pure JAX functions, behind one compiled step."""

import functools
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import EnvError, import_extra
from ...interface import Agents, Env, Start
from ...interface.env import NOT_RESET, as_step, final_twins, require_same_shapes
from ...interface.on_host import on_host
from ...interface.reading import USUAL, Reading
from ...randomness import separate_randomness
from ..factory import Factory
from ..on_device.env import OnDeviceEnv

Arrays = dict[str, Any]


def import_beside_jax(module: str, extra: str, purpose: str) -> Any:
    """Left alone, JAX takes three quarters of a GPU's memory as it starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    imported = import_extra(module, extra, purpose)
    keep_compiled_steps()
    return imported


def keep_compiled_steps() -> None:
    """A run compiles for several numbers of copies, seconds each. Unlike processors may share one home folder."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
        processor = hashlib.sha256(repr(features).encode()).hexdigest()[:16]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gatherrl", "jax", processor)
        jax.config.update("jax_compilation_cache_dir", str(cache.absolute()))


def shared(array: Any) -> Tensor:
    """On a CPU. JAX's own DLPack takes longer than a small simulator's step, and NumPy's does not."""
    return torch.from_dlpack(np.asarray(array))


class Simulator(ABC):
    """One copy. What it sees is a dict of `obs` and any `state`, `alive` and `action_mask`."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    max_episode_steps: int | None = None
    agents: Agents | None = None

    @abstractmethod
    def start(self, key: Any) -> tuple[Any, Arrays]:
        """A first state, and what is seen of it."""

    @abstractmethod
    def advance(self, key: Any, state: Any, action: Any) -> tuple[Any, Arrays, Arrays]:
        """With no reset: the next state, what is seen of it, and the outcome.

        That has `reward`, `terminated`, `truncated`, and any scores and training rewards under their keys in `info`.
        """

    @functools.cached_property
    def compiled(self) -> tuple[Any, Any]:
        """A reset and a step of a batch, whose carry is each copy's key, state, and steps until it is cut short."""
        import jax
        import jax.numpy as jnp

        def reset(key: Any, left: Any) -> tuple[Any, Arrays]:
            key, own = jax.random.split(key)
            state, seen = self.start(own)
            action = jnp.zeros(self.action_space.shape, self.action_space.dtype.kind + "4")  # type: ignore[union-attr]
            following, _, outcome = jax.eval_shape(self.advance, own, state, action)
            # With the dtypes that steps give, so that the step is compiled once.
            state = jax.tree.map(lambda x, like: jnp.asarray(x).astype(like.dtype), state, following)
            blank = {name: jnp.zeros(like.shape, like.dtype) for name, like in outcome.items()}
            return (key, state, left), seen | final_twins(seen) | blank

        def restart(key: Any, done: Any, old: Any) -> Any:
            return jax.tree.map(lambda new, old: jnp.where(done, new, old).astype(old.dtype), self.start(key), old)

        def step(carry: Any, action: Any) -> tuple[Any, Arrays]:
            keys = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(carry[0])
            state, final, outcome = jax.vmap(self.advance)(keys[1], carry[1], action)
            truncated = outcome["truncated"] | (carry[2] == 1)
            done = outcome["terminated"] | truncated
            # A robot's reset costs as much as its step, and most steps end no episode.
            state, seen = jax.lax.cond(
                done.any(), jax.vmap(restart), lambda *given: given[2], keys[2], done, (state, final)
            )
            left = jnp.where(done, 0, jnp.maximum(carry[2] - 1, 0))
            return (keys[0], state, left), seen | final_twins(final) | outcome | {"truncated": truncated}

        return jax.jit(jax.vmap(reset)), jax.jit(step)


SIMULATORS: dict[str, Simulator] = {}
"""Kept with their compiled steps, which every evaluation would otherwise compile again."""


def jax_factory(
    env_id: str,
    simulator: Callable[[Mapping[str, Any], Reading], Simulator],
    parameters: Mapping[str, Any],
    refused: Mapping[str, str] | None = None,
) -> Factory:
    def build(num_envs: int, device: torch.device | str, reading: Reading = USUAL, **kwargs: Any) -> Env:
        plain = all(isinstance(value, bool | int | float | str | None) for value in kwargs.values())
        if (key := repr((env_id, reading, sorted(kwargs.items())))) not in SIMULATORS or not plain:
            with separate_randomness():  # its steps are pure, but a constructor may seed NumPy or draw from it
                SIMULATORS[key] = simulator(kwargs, reading)
        return JaxEnv(SIMULATORS[key], num_envs, device)

    return Factory(env_id, build, parameters, is_batched=True, refused=refused or {}, reads=True)


class JaxEnv(OnDeviceEnv):
    """JAX runs its own kernels, so a step cannot be captured. Its state can be saved."""

    takes_groups = True

    def __init__(self, simulator: Simulator, num_envs: int, device: torch.device | str) -> None:
        import jax

        spaces_ = simulator.observation_space, simulator.action_space
        super().__init__(num_envs, device, *spaces_, simulator.max_episode_steps, simulator.agents)
        try:
            self._place = jax.devices(self.device.type)[self.device.index or 0]
        except (RuntimeError, IndexError):
            remedy = "pip install 'jax[cuda12]', or train with --device cpu"
            raise EnvError(f"JAX has no device {self.device}: {remedy}.") from None
        self.simulator = simulator
        self._jax: Any = jax
        self._carry: Any = None

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        stagger, jax = self._wants_stagger(options), self._jax
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        size = self._group_size(options)
        keys = (
            torch.randint(2**32, (self.num_envs // size, 2), generator=generator)
            .numpy()
            .astype("uint32")
            .repeat(size, 0)
        )
        left = torch.randint(self.max_episode_steps or 1, (self.num_envs,), generator=generator).add(1).int() * stagger
        self._carry, arrays = self.simulator.compiled[0](*jax.device_put((keys, left.numpy()), self._place))
        self._statistics.reset(count_first_episodes=not stagger)
        self._hidden = () if options and options.get("training_rewards") else ("shaped_reward",)
        # Copies, since a script writes into these.
        obs, *_, info = as_step({name: value.clone() for name, value in self._tensors(arrays).items()})
        self._note_info(info)
        return obs, info

    @on_host
    def _simulate(self, action: Tensor) -> dict[str, Tensor]:
        if self._carry is None:  # here, since a recording of `step` would be guarded against a change to it
            raise EnvError(NOT_RESET)
        own = action.to(torch.float32 if isinstance(self.single_action_space, spaces.Box) else torch.int32, copy=True)
        given = own.numpy() if own.is_cpu else self._jax.dlpack.from_dlpack(own.contiguous())
        self._carry, arrays = self.simulator.compiled[1](self._carry, given)
        return self._tensors(arrays)

    def _tensors(self, arrays: Arrays) -> dict[str, Tensor]:
        if self.device.type != "cpu":
            return {name: torch.from_dlpack(x) for name, x in arrays.items() if name not in self._hidden}
        return {name: shared(x) for name, x in arrays.items() if name not in self._hidden}

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        raise EnvError(f"A JAX simulator is compiled with its attributes, so {name} must be given in --env-kwargs.")

    def _end_next_step(self, row: int) -> None:
        self._carry = *self._carry[:2], self._carry[2].at[row].set(1)

    def state_dict(self) -> dict[str, Tensor]:
        """The carry's arrays as bytes, since torch cannot do much with some of their dtypes."""
        arrays = self._jax.device_get(self._jax.tree.leaves(self._carry))
        leaves = (torch.from_numpy(x.copy().view("uint8")) for x in arrays)
        return {f"carry.{number}": leaf for number, leaf in enumerate(leaves)} | self._statistics.state_dict()

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        if self._carry is None:
            with separate_randomness():
                self.reset()
        require_same_shapes(saved, self.state_dict())
        leaves, structure = self._jax.tree.flatten(self._carry)
        arrays = [saved[f"carry.{number}"].numpy().view(x.dtype).copy() for number, x in enumerate(leaves)]
        self._carry = self._jax.device_put(structure.unflatten(arrays), self._place)
        self._statistics.load_state_dict(saved)
