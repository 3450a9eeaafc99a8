"""The class behind `to_gymnasium`."""

from typing import Any

import gymnasium

from ..errors import EnvError
from .unbatched import UnbatchedEnv


class AsGymnasium(gymnasium.Env[Any, Any]):
    def __init__(self, single: UnbatchedEnv) -> None:
        if single.env.turn_players:
            raise EnvError("This is a turn-based game, which has no Gymnasium form.")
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
