"""A run or a controller as a teacher: its task, and its distribution over actions."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.networks import Categorical, Normal
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.entry_order import require_same_order
from gpu_buffers.run.store.settings import with_secrets
from gpu_buffers.run.store.upgrade import SAME_FOR_CRITICS, stored_env_kwargs
from gpu_envs.controllers import Controller, is_controller
from gpu_envs.interface.on_host import on_host
from gpu_envs.interface.spaces import unpack_parts

from ..stored.policy import stored_policy
from ..stored.trust import require_own

# What stands in for the distribution of a teacher that only gives its best action.
DEVIATION, LOGIT = 0.1, 5.0


def fitting_policy(run: str, env: gpu_envs.Env, env_id: str) -> nn.Module:
    """A run's, to act in this environment as it is."""
    policy, saved = stored_policy(Path(run))
    require_spaces(folder.read_config(Path(run))["spaces"], env.outline(), env_id, run)
    require_same_order(saved["interface"], env.interface(), env_id, run)
    return policy.to(env.device)


def require_spaces(there: Mapping[str, str], here: Mapping[str, str], env_id: str, source: str) -> None:
    for name in here:
        if there[name] != here[name]:
            raise RunError(f"{source} was trained for {name} of {there[name]}, and {env_id} has {here[name]}.")


class Teacher(nn.Module):
    """A run, whose script must be the user's own, or a controller as my_file.py:act. Call `fit` before calling it."""

    def __init__(self, run: str | Path) -> None:
        super().__init__()
        self.run, self.is_controller, self.has_distribution = run, is_controller(str(run)), False
        self.columns: Tensor | None
        self.register_buffer("columns", None)
        if self.is_controller:
            return
        self.config = folder.read_config(Path(run))
        policy, saved = stored_policy(Path(run))
        self.policy, self.interface = policy.requires_grad_(False).eval(), saved["interface"]
        self.sample = saved["obs_sample"].clone()
        self.takes = list(getattr(policy, "extra_inputs", {}))
        if self.interface["agents"] or "hidden" in self.takes:
            raise RunError(f"The teacher {run} has a memory or several agents, and must have neither.")
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # the PPO scripts' policies have this form
            best = policy.actions(policy.distribution(policy.features(self.sample)).mode)
            self.has_distribution = torch.equal(best, policy(self.sample))

    def task(self, env_id: str, kwargs: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Its own, or another id, with privileged entries hidden from the actor again and then these arguments."""
        if self.is_controller:
            if not env_id:
                raise RunError(f"The controller {self.run} has no task of its own: name one with --env-id.")
            return env_id, dict(kwargs)
        trained_on, given = self.config["args"]["env_id"], self.config["args"]["env_kwargs"]
        own = (
            {name: x for name, x in stored_env_kwargs(self.config).items() if name in given}
            if env_id in ("", trained_on)
            else {}
        )
        hidden = {name: x for name, x in own.items() if (name, x) not in SAME_FOR_CRITICS.items()}
        if not env_id:
            require_own(Path(self.run))
        return env_id or trained_on, with_secrets(hidden | dict(kwargs))

    def fit(self, env: gpu_envs.Env, env_id: str) -> None:
        """Find the teacher's inputs among the observations and the state of this environment, which has been reset."""
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        if self.is_controller:
            controller = Controller(str(self.run), env, seed=0)
            if controller.has_state:
                raise RunError(
                    f"The teacher {self.run} is a class, and a student cannot see its state: give a function."
                )
            self.policy, self.takes = on_host(controller.__call__), list(controller.extra_inputs)
            return
        there, here = self.config["spaces"], env.outline()
        shown, state = math.prod(env.single_observation_space.shape or ()), math.prod(env.info_shapes.get("state", [0]))
        if there["observations"] != here["observations"] and state:
            # An entry is where the observation has it, or else next in the state.
            places, used = {tuple(map(str, x.path)): x.columns for x in env.observation_parts}, shown
            columns: list[int] = []
            for part in unpack_parts(self.interface.get("observation_parts", [])):
                size, place = part.columns.stop - part.columns.start, places.pop(tuple(part.path), None)
                columns += range(place.start, place.stop) if place else range(used, used := used + size)
            if columns and not places and used <= shown + state and len(columns) == self.sample[0].numel():
                self.columns, here["observations"] = torch.tensor(columns), there["observations"]
        require_spaces(there, here, env_id, f"The teacher {self.run}")
        found = env.interface()
        if self.columns is not None:  # those go by name
            found["observation_parts"] = []
        require_same_order(self.interface, found, env_id, f"The teacher {self.run}")
        if "action_mask" in self.takes and "action_mask" not in env.info_shapes:
            raise RunError(f"The teacher {self.run} takes action masks, which {env_id} does not give.")
        if not self.has_distribution:
            spread = f"a logit of {LOGIT:g}" if self.actions.discrete else f"a deviation of {DEVIATION:g}"
            notify(f"The teacher {self.run} gives only its best action, which gets {spread}.")

    def forward(
        self, obs: Tensor, state: Tensor | None = None, action_mask: Tensor | None = None
    ) -> Categorical | Normal:
        """Over actions [batch, entries], in the units of an `ActionMap`."""
        if self.columns is not None and state is not None:
            both = torch.cat([obs.flatten(1).float(), state.reshape(len(obs), -1).float()], dim=1)
            obs = both.index_select(1, self.columns).to(self.sample.dtype)
        masks = [action_mask] * ("action_mask" in self.takes)
        if self.has_distribution:
            return self.policy.distribution(self.policy.features(obs), *masks)
        best, actions = self.policy(obs, *masks), self.actions
        if not actions.discrete:
            mean = actions.invert(best)
            return Normal(mean, torch.full_like(mean[0], DEVIATION))
        chosen = actions.invert(best).reshape(len(obs), -1, 1) == torch.arange(
            actions.padding.shape[1], device=obs.device
        )
        return Categorical(actions.logits(LOGIT * chosen.flatten(1), action_mask))
