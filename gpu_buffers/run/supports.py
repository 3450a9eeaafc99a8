"""What a script can train, and the refusal of every other environment."""

from dataclasses import dataclass
from typing import Any, Literal

from .errors import RunError

# Some simulators write "no bound" as the largest float.
WIDEST_BOUNDS = 1e9


@dataclass(frozen=True, kw_only=True)
class Supports:
    actions: tuple[type, ...]
    """Classes of Gymnasium spaces. Several agents' discrete actions are a MultiDiscrete."""
    unbounded: bool = False
    """Whether a Box may lack a bound."""
    masks: bool = False
    """Whether the script obeys `info["action_mask"]`."""
    agents: Literal["one agent", "one team", "teams"] = "one agent"
    images: bool = False
    """Whether observations must be stacks of frames."""

    def check(self, env: Any, env_id: str) -> None:
        """Close and refuse an environment that the script would get wrong. It has been reset."""
        if mismatch := self._mismatch(env):
            env.close()
            raise RunError(f"{env_id} {mismatch}")

    def _mismatch(self, env: Any) -> str | None:
        other = "mappo_gpu" if env.agents else "ppo_pixels_gpu" if self.images else "ppo_gpu"
        space, teams = env.single_action_space, len(set(env.agents.teams)) if env.agents else 0
        if bool(teams) != (self.agents != "one agent") or (teams > 1 and self.agents == "one team"):
            has = f"{len(env.agents)} agents in {teams} team{'s' * (teams > 1)}" if teams else "one agent"
            return f"has {has}, and this script trains {self.agents}: use {other}."
        numbers = hasattr(space, "low")
        if numbers and space.dtype.kind != "f":
            return f"has {space}, and a Box of actions must be floating-point: make it a MultiDiscrete."
        bounded = not numbers or (space.high / 2 - space.low / 2 < WIDEST_BOUNDS / 2).all()
        if not (isinstance(space, self.actions) and (bounded or self.unbounded)):
            remedy = "give every action bounds" if teams and not bounded else f"use {other}"
            return f"has {space}, and this script needs {self.actions_in_words()} actions: {remedy}."
        if "action_mask" in env.info_shapes and not self.masks:
            return f"has action masks, which this script would ignore: use {other}, or --env-kwargs action_masks=False."
        if (mask := env.info_shapes.get("action_mask")) and (numbers or mask != mask_shape(space)):
            return f"has action masks of shape {mask}, which is not a row of choices for each entry of {space}."
        seen = env.single_observation_space
        if self.images and (seen.dtype != "uint8" or len(seen.shape) not in (3, 4) or min(seen.shape[1:3]) < 16):
            return (
                f"gives {seen}, and this script needs bytes of shape (frames, height, width) or (frames, height, "
                "width, colours), at least 16 pixels a side. CartPole-v1 and Pendulum-v1 take --env-kwargs "
                "pixels=True, and Gymnasium has FrameStackObservation."
            )
        return None

    def actions_in_words(self) -> str:
        words = {"Box": "Box" if self.unbounded else "bounded Box"}
        words |= {} if self.agents == "one agent" else {"MultiDiscrete": "discrete"}
        names = [words.get(kind.__name__, kind.__name__) for kind in self.actions]
        return " or ".join(", ".join(names).rsplit(", ", 1))


def mask_shape(space: Any) -> tuple[int, ...]:
    return (*space.shape, int(space.nvec.max() if hasattr(space, "nvec") else space.n))
