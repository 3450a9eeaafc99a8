"""One of our environments as a plain Gymnasium or PettingZoo environment, for other libraries to use."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
import torch

from .base import BatchedEnv
from .errors import EnvError, import_extra
from .registry import make

if TYPE_CHECKING:
    import pettingzoo


def to_gymnasium(env_id: str, render_mode: str | None = None, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """A single-agent batched environment as a `gymnasium.Env`."""
    return AsGymnasium(Single(env_id, render_mode, kwargs))


def to_pettingzoo(env_id: str, render_mode: str | None = None, **kwargs: Any) -> "pettingzoo.ParallelEnv":
    """A multi-agent batched environment as a `pettingzoo.ParallelEnv`."""
    import_extra("pettingzoo", "pettingzoo", "to_pettingzoo")
    from .single_pettingzoo import AsPettingZoo

    return AsPettingZoo(Single(env_id, render_mode, kwargs))


class Single:
    """A batch of one, with NumPy arrays, no automatic reset, and a random stream apart from the caller's."""

    def __init__(self, env_id: str, render_mode: str | None, kwargs: dict[str, Any]) -> None:
        if render_mode not in (None, "rgb_array"):
            raise EnvError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
        self.env, self.render_mode = make(env_id, 1, "cpu", **kwargs), render_mode
        if not isinstance(self.env, BatchedEnv):
            self.env.close()
            raise EnvError(f"{env_id} is an outside simulator: use it directly.")
        self._generator = torch.Generator()
        self._playing = False
        self.info: dict[str, torch.Tensor] = {}

    def reset(self, random: np.random.Generator) -> np.ndarray:
        self._generator.manual_seed(int(random.integers(2**63)))
        self._playing = True
        with self._own_stream():
            obs, self.info = self.env.reset()
        return obs[0].numpy()

    def step(self, action: Any) -> tuple[np.ndarray, np.ndarray, bool, bool]:
        if not self._playing:
            raise gymnasium.error.ResetNeeded("Call reset() before step(), and again after an episode ends.")
        space = self.env.single_action_space
        if isinstance(space, gymnasium.spaces.Box):
            action = np.asarray(action, dtype=space.dtype)
        elif not space.contains(np.asarray(action)):
            raise EnvError(f"The action {action!r} is not in {space}.")
        with self._own_stream():
            _, reward, terminated, truncated, self.info = self.env.step(torch.tensor(np.asarray(action))[None])
        self._playing = not (terminated or truncated)
        return self.info["final_obs"][0].numpy(), reward[0].numpy(), bool(terminated), bool(truncated)

    def render(self) -> Any:
        return self.env.render() if self.render_mode else None

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._generator.get_state())
            yield
            self._generator.set_state(torch.get_rng_state())


class AsGymnasium(gymnasium.Env[Any, Any]):
    def __init__(self, single: Single) -> None:
        if single.env.agents:
            raise EnvError("This environment has several agents: use to_pettingzoo.")
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": single.env.render_fps}
        self._single, self.render_mode = single, single.render_mode
        self.observation_space, self.action_space = single.env.single_observation_space, single.env.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise EnvError(f"This environment has no reset options, and was given {sorted(options)}.")
        super().reset(seed=seed)
        return self._single.reset(self.np_random), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated = self._single.step(action)
        return obs, float(reward), terminated, truncated, {}

    def render(self) -> Any:
        return self._single.render()
