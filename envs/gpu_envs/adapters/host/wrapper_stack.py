"""What the wrappers around a simulator mean for a run: time limits, and normalisers that a policy cannot take along."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ...errors import EnvError

INNER = ("env", "venv", "aec_env", "par_env", "simulator")
OBSERVATION_MOMENTS, REWARD_MOMENTS = ("obs_rms", "ob_rms"), ("return_rms", "ret_rms", "reward_rms", "rew_rms")
NORMALISER_NAME = re.compile("norm|standardi[sz]|whiten|scal|running", re.IGNORECASE)


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the simulator. Of a `SyncVectorEnv`, those of its first."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = env.envs if isinstance(env, SyncVectorEnv) else map(getattr(env, "__dict__", {}).get, INNER)
        env = next((each for each in inner if hasattr(each, "step")), None)


def time_limit_of(env: Any) -> int | None:
    """The shortest of its `TimeLimit` wrappers', or else the one that it declares."""
    limits = [layer._max_episode_steps for layer in layers(env) if type(layer).__name__ == "TimeLimit"]
    declared = getattr(getattr(env, "spec", None), "max_episode_steps", None)
    return min(filter(None, limits), default=None) or declared or getattr(env, "_max_episode_steps", None)


def are_running_moments(value: Any) -> bool:
    if isinstance(value, Mapping):  # one for each agent or entry
        return any(map(are_running_moments, value.values()))
    names = [name.strip("_").lower() for name in getattr(value, "__dict__", ())]
    return all(any(re.search(kind, name) for name in names) for kind in ("mean|var|m2", "count|^n$"))


def normalises(layer: Any, is_wrapper: bool) -> bool:
    own = getattr(layer, "__dict__", {})
    if any(own.get(name) is not None for name in REWARD_MOMENTS) and own.get("norm_reward", True):
        return True
    # Moments that are frozen, as Gymnasium and Stable-Baselines3 spell it, are a fixed part of the observation.
    if not (own.get("_update_running_mean", True) and own.get("training", True) and own.get("norm_obs", True)):
        return False
    if any(own.get(name) is not None for name in OBSERVATION_MOMENTS):
        return True
    is_named_so = is_wrapper and NORMALISER_NAME.search(type(layer).__name__)
    return bool(is_named_so) and any(map(are_running_moments, (layer, *own.values())))


def refuse_normalisers(env: Any) -> None:
    stack = list(layers(env))
    found = [type(layer).__name__ for layer in stack if normalises(layer, layer is not stack[-1])]
    if isinstance(inner := stack[-1], AsyncVectorEnv):
        found += ["NormalizeReward"] * any(inner.call("has_wrapper_attr", "return_rms"))
        if all(all(inner.call("has_wrapper_attr", name)) for name in ("obs_rms", "update_running_mean")):
            found += ["NormalizeObservation"] * any(inner.get_attr("update_running_mean"))
    if found:
        raise EnvError(
            f"The simulator is behind {' and '.join(found)}, whose running moments no checkpoint or exported policy "
            "holds, and which every evaluation would start afresh: its scores would be of other observations or "
            "rewards. Return the simulator without that, and without any clipping of the normalised values. "
            "Scripts such as ppo_gpu normalise by themselves, and ship the moments with the policy."
        )
