"""What a script can train, and the refusal of every other environment."""

from dataclasses import dataclass
from typing import Any, Literal

from ..messages.errors import RunError, notify
from ..networks.images import SMALLEST_SIDE, image_spaces, label, other_pictures
from ..stopping.simulator_faults import close_or_warn


@dataclass(frozen=True, kw_only=True)
class Supports:
    """What a script can train. `check` refuses any other environment, and names a script that takes it."""

    actions: tuple[type, ...]
    """Classes of Gymnasium spaces. Several agents' discrete actions are a MultiDiscrete."""
    unbounded: bool = False
    """Whether a Box may lack a bound."""
    masks: bool = False
    """Whether the script obeys `info["action_mask"]`."""
    agents: Literal["one agent", "one team", "teams", "players"] = "one agent"
    """`players` take turns."""
    images: bool = False
    """Whether observations must hold an image: a stack of frames and nothing else, unless `any_layout`."""
    any_layout: bool = False
    """Whether the script finds its images with an `ImageReader`."""
    several_choices: bool = False
    """Whether each of several agents may have a row of a MultiDiscrete, rather than one entry."""
    optional_images: bool = False
    """Whether the script has encoders for images, and takes observations without any too."""
    state: Literal["unused", "privileged", "any"] = "privileged"
    """Which `state` its stream carries: none, one that the environment offers to critics, or any that there is."""
    offline: bool = False
    """Whether the script never steps its stream. The environment then only scores it, and may be a log."""

    def check(self, env: Any, env_id: str, lacks_encoder: bool = False) -> None:
        """Close and refuse an environment that the script would get wrong. It has been reset."""
        if mismatch := self.mismatch(env):
            close_or_warn(env)
            raise RunError(f"{env_id} {mismatch}")
        convolves = (self.images or self.optional_images) and not lacks_encoder
        if not (convolves or env.agents) and (images := image_spaces(env)):
            remedy = "--encoder nature gives it" if lacks_encoder else "ppo_pixels_gpu and drqv2_gpu have"
            notify(f"This script flattens {label(*images[0][:2])}. {remedy} convolutions.")
        for name, picture in other_pictures(env) if convolves else ():
            notify(f"This script flattens {label(name, picture.shape)}, which is {picture.dtype} rather than uint8.")

    def mismatch(self, env: Any) -> str | None:
        """Why the script cannot train it, as the rest of a sentence that starts with its name."""
        if not (self.offline or getattr(env, "simulates", True)):
            return "is a log, and this script needs a simulator: use iql_gpu, or give the log as --demonstrations."
        other = "mappo_gpu" if env.agents else "ppo_pixels_gpu" if image_spaces(env) else "ppo_gpu"
        space, teams = env.single_action_space, len(set(env.agents.teams)) if env.agents else 0
        if (in_turns := bool(env.turn_players)) and self.agents != "players":
            seat = "add --opponent pool" if self.agents == "one agent" else "give a parallel_env if they act at once"
            return f"has players that take turns: use selfplay_gpu, or {seat}."
        if self.agents == "players" and not in_turns:
            aec = ", or name its AEC form, as in --env-id MODULE:env" * bool(teams and env.own_spaces)
            return f"is no turn-based game: use {other}{' --opponent pool' * (teams > 1)}{aec}."
        if bool(teams) != ("team" in self.agents) or (teams > 1 and self.agents == "one team"):
            has = f"{len(env.agents)} agents in {teams} team{'s' * (teams > 1)}" if teams else "one agent"
            side = ", or train one side with --team and --opponent" * (teams > 1)
            return f"has {has}, and this script trains {self.agents}: use {other}{side}."
        other += " --opponent pool" * in_turns
        numbers = hasattr(space, "low")
        if numbers and space.dtype.kind != "f":
            return f"has {space}, and a Box of actions must be floating-point: make it a MultiDiscrete."
        needs = f"has {space}, and this script needs {self.actions_in_words()} actions"
        if not isinstance(space, self.actions):
            if teams and ("continuous_actions" in env.kwargs or type(env).__name__ == "Vmas"):
                return f"{needs}: add --env-kwargs continuous_actions={not numbers}, or use {other}."
            return f"{needs}: use {other}."
        if teams and not numbers and len(env.single_action_space.shape) > 1 and not self.several_choices:
            return "has several choices for each agent, and this script needs one: use mappo_gpu."
        if not (self.unbounded or env.actions_are_bounded):
            return f"{needs}. A huge bound counts as none: give every action the bounds that it needs, or use {other}."
        if "action_mask" in env.info_shapes and not self.masks:
            return f"has action masks, which this script would ignore: use {other}, or --env-kwargs action_masks=False."
        if (mask := env.info_shapes.get("action_mask")) and (numbers or mask != mask_shape(space)):
            return f"has action masks of shape {mask}, which is not a row of choices for each entry of {space}."
        return self._image_mismatch(env) if self.images else None

    def _image_mismatch(self, env: Any) -> str | None:
        seen = env.single_observation_space
        if not image_spaces(env):
            for name, picture in other_pictures(env):
                return (
                    f"gives {label(name, picture.shape)} as {picture.dtype}, and this script needs bytes: scale "
                    "it to 0 to 255, and declare it a Box of uint8. ppo_gpu takes it as it is, but flattens it."
                )
            return (
                f"gives no image, and this script needs bytes of shape (height, width), at least {SMALLEST_SIDE} a "
                "side, with any frames and colours: use ppo_gpu. CartPole-v1 and Pendulum-v1 take --env-kwargs "
                "pixels=True."
            )
        if not self.any_layout and (len(seen.shape) not in (3, 4) or min(seen.shape[1:3]) < SMALLEST_SIDE):
            return (
                f"gives {seen}, and this script needs bytes of shape (frames, height, width) or (frames, height, "
                "width, colours). A new copy of ppo_pixels_gpu or drqv2_gpu takes it as it is."
            )
        return None

    def actions_in_words(self) -> str:
        words = {"Box": "Box" if self.unbounded else "bounded Box"}
        words |= {"MultiDiscrete": "discrete"} if "team" in self.agents else {}
        names = [words.get(kind.__name__, kind.__name__) for kind in self.actions]
        return " or ".join(", ".join(names).rsplit(", ", 1))


def mask_shape(space: Any) -> tuple[int, ...]:
    return (*space.shape, int(space.nvec.max() if hasattr(space, "nvec") else space.n))
