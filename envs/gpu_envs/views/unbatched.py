"""What the Gymnasium and PettingZoo views share."""

from typing import Any

import gymnasium
import numpy as np
import torch

from ..errors import EnvError
from ..interface import BatchedEnv
from ..randomness import RandomStream
from ..registry import make


class UnbatchedEnv:
    """A batch of one, with NumPy arrays, no automatic reset, and a random stream apart from the caller's."""

    def __init__(self, env_id: str, render_mode: str | None, kwargs: dict[str, Any]) -> None:
        if render_mode not in (None, "rgb_array"):
            raise EnvError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
        self.env, self.render_mode = make(env_id, 1, "cpu", **kwargs), render_mode
        if not isinstance(self.env, BatchedEnv):
            self.env.close()
            raise EnvError(f"{env_id} is an outside simulator: use it directly.")
        self._stream = RandomStream(torch.get_rng_state, torch.set_rng_state)
        self._playing = False
        self.info: dict[str, torch.Tensor] = {}

    def reset(self, random: np.random.Generator) -> np.ndarray:
        self._playing = True
        with self._stream:
            torch.default_generator.manual_seed(int(random.integers(2**63)))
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
        with self._stream:
            _, reward, terminated, truncated, self.info = self.env.step(torch.tensor(np.asarray(action))[None])
        self._playing = not (terminated or truncated)
        return self.info["final_obs"][0].numpy(), reward[0].numpy(), bool(terminated), bool(truncated)

    def render(self) -> Any:
        return self.env.render() if self.render_mode else None
