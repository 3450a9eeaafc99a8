"""The batched physics of a user's particle scenario, with every number taken from the world that it makes."""

import copy
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...adapters.pettingzoo import team_of
from ...adapters.scenario import ScenarioEnv, defines, is_scenario
from ...errors import EnvError
from ...interface import Agents, State
from ..drawing import BLUE, DARK, RED
from .sight import Seen, read, smallest
from .world import ACCELERATION, MOVES, PAIR_BYTES, ParticleEnv, contact_force, squared_distances, thrust


class ParticlePort(ParticleEnv):
    """Name a `scenario` of mpe2 or of 2017, and write its `reward`, `observe` and any `initial_state` for all copies.

    A state holds `position` and `velocity` [envs, agents, 2], and `landmarks` [envs, landmarks, 2]. If any landmark is
    movable it has `landmark_velocity` too, and if any agent speaks, `words` [envs, agents, dim_c].
    """

    scenario: ClassVar[type]
    """The original class. Arguments go to it, and its world gives the sizes, masses and speeds."""

    def __init__(self, num_envs: int, device: torch.device | str = "cpu", **kwargs: Any) -> None:
        if not is_scenario(getattr(self, "scenario", None)):
            raise EnvError(f"{type(self).__name__} needs `scenario = Scenario`, the class that it is a port of.")
        self.original = original = ScenarioEnv(self.scenario, **kwargs)
        self.world: Any = original.world
        """As `make_world` gave it."""
        super().__init__(num_envs, device, torch.float32, original.max_cycles, original.continuous_actions)

    def __post_init__(self) -> None:
        original, world = self.original, self.world
        names, bodies = tuple(original.possible_agents), world.entities
        if world.dim_p != 2 or world.scripted_agents or any(agent.u_noise or agent.c_noise for agent in world.agents):
            raise EnvError("A port moves in a plane, with no scripted agents and no noise: use the scenario as it is.")
        self._require_ported()
        self._require_memory(self.num_envs, PAIR_BYTES * len(bodies) ** 2, self.device)
        self.moving = len(bodies) if any(each.movable for each in world.landmarks) else len(names)
        self.speaks, self.moves_first = not all(agent.silent for agent in world.agents), moves_first(world)
        self.num_landmarks, self.dim_c, self.sum_paid = len(world.landmarks), world.dim_c, original.pays_the_sum
        self.numbers = world.dt, world.damping, world.contact_force, world.contact_margin, original.local_ratio
        moving, accelerations = (
            bodies[: self.moving],
            [ACCELERATION if x.accel is None else x.accel for x in world.agents],
        )
        self.acceleration = self.constant([[original.sign * x] for x in accelerations])
        self.mobility = self.constant([[each.movable / each.mass] for each in moving])
        limits = [[torch.inf if each.max_speed is None else each.max_speed] for each in moving]
        self.max_speed = self.constant(limits) if np.isfinite(limits).any() else None
        # Bodies that do not collide have a reach that no distance is within.
        self.reach = self.constant(
            [[a.size + b.size if a.collide and b.collide else -1 for b in bodies] for a in moving]
        )
        self.choices = self.constant([[x.movable, not x.silent] for x in world.agents]).long()
        self.others = ~torch.eye(len(names), dtype=torch.bool, device=self.device)
        sizes = tuple(original.sizes.values()), tuple(map(original.action_size, names))
        self.set_up(Agents(names, tuple(map(team_of, names)), *sizes))

    def _require_ported(self) -> None:
        """Random actions may never show that one of these is missing."""
        physics = ("step", "apply_action_force", "apply_environment_force", "get_collision_force")
        own = {name: "transition" for name in physics if not getattr(self.world, name).__module__.endswith(".core")}
        hooks = {
            "global_reward": "global_reward",
            "is_terminal": "is_terminal",
            "done": "is_terminal",
            "post_step": "transition",
        }
        for theirs, ours in (own | {name: x for name, x in hooks.items() if defines(self.scenario, name)}).items():
            if getattr(type(self), ours) is getattr(ParticlePort, ours):
                raise EnvError(
                    f"The scenario or its world has its own {theirs}(), so {type(self).__name__} needs {ours}()."
                )

    @abstractmethod
    def reward(self, state: State) -> Tensor:
        """The scenario's `reward` for every agent, [envs, agents]."""

    def global_reward(self, state: State) -> Tensor:
        """The scenario's own, [envs], if it has one."""
        raise NotImplementedError

    def is_terminal(self, state: State) -> Tensor:
        """Whether the task has ended, [envs], if the scenario has this or `done`."""
        return self.never()

    def initial_state(self) -> State:
        """At rest and silent, anywhere from −1 to 1. A port may change this dict, and add entries such as a goal."""
        state = self.scatter(self.num_landmarks)
        state |= {"landmark_velocity": torch.zeros_like(state["landmarks"])} if self.moving > self.num_agents else {}
        return state | (
            {"words": self.reach.new_zeros(self.num_envs, self.num_agents, self.dim_c)} if self.speaks else {}
        )

    def distances(self, a: Tensor, b: Tensor) -> Tensor:
        """From [envs, i, 2] and [envs, j, 2] to [envs, i, j]."""
        return squared_distances(a, b).sqrt()

    def nearest(self, position: Tensor, count: int, things: Tensor | None = None) -> Tensor:
        """From each agent to that many `things`, or else other agents, nearest first: [envs, agents, 2 · count]."""
        seen, allowed = (position, self.others) if things is None else (things, None)
        if not 0 < count <= (most := seen.shape[1] - (things is None)):
            raise EnvError(f"nearest() was asked for {count}, and an agent has {most} to choose from.")
        return read(Seen(smallest(squared_distances(seen, position), count, allowed)[1], None), seen, position)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        time_step, damping, stiffness, margin, local_ratio = self.numbers
        moves, words = self._split(action)
        bodies, position = torch.cat([state["position"], state["landmarks"]], 1), state["position"]
        force, velocity = self.acceleration * thrust(moves), state["velocity"]
        if "landmark_velocity" in state:
            position, velocity = bodies, torch.cat([velocity, state["landmark_velocity"]], 1)
            force = torch.cat([force, torch.zeros_like(state["landmarks"])], 1)
        force = force + contact_force(position, bodies, self.reach, stiffness, margin)
        faster = velocity * (1 - damping) + force * self.mobility * time_step
        if self.max_speed is not None:
            faster = faster / (faster.square().sum(2, keepdim=True).sqrt() / self.max_speed).clamp(min=1)
        position = position + (velocity if self.moves_first else faster) * time_step

        count = self.num_agents
        state = state | {"position": position[:, :count], "velocity": faster[:, :count]}
        if "landmark_velocity" in state:
            state |= {"landmarks": position[:, count:], "landmark_velocity": faster[:, count:]}
        state |= {"words": words} if self.speaks else {}
        reward = self.reward(state)
        if local_ratio is not None:
            reward = local_ratio * reward + (1 - local_ratio) * self.global_reward(state)[:, None]
        reward = reward.sum(1, keepdim=True).expand_as(reward) if self.sum_paid else reward
        return state, reward, self.is_terminal(state)

    def _split(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each agent's five moves and its words, from 0 to 1. An agent that cannot move has only words."""
        moves, speaks = self.choices[:, :1], self.choices[:, 1:]
        if self.continuous_actions:
            action = torch.nn.functional.pad(action.to(self.dtype).clamp(0, 1), (0, MOVES + self.dim_c))
            words = torch.where(moves > 0, action[..., MOVES : MOVES + self.dim_c], action[..., : self.dim_c])
            return action[..., :MOVES], words * speaks
        action, options = action[..., None], torch.arange(max(MOVES, self.dim_c), device=self.device)
        word = torch.where(moves > 0, action // MOVES, action) == options[: self.dim_c]
        return (action % MOVES == options[:MOVES]).to(self.dtype), (word * speaks).to(self.dtype)

    def state_from(self, original: Any) -> dict[str, Any]:
        """A port whose state has further entries adds them to this dict."""
        world, state = original.world, super().state_from(original)
        state |= {"words": [agent.state.c for agent in world.agents]} if self.speaks else {}
        moving = {"landmark_velocity": [each.state.p_vel for each in world.landmarks]}
        return state | (moving if self.moving > self.num_agents else {})

    def looks(self) -> list[tuple[float, str]]:
        agents = [(agent.size, RED if getattr(agent, "adversary", False) else BLUE) for agent in self.world.agents]
        return [(landmark.size, DARK) for landmark in self.world.landmarks] + agents


def moves_first(world: Any) -> bool:
    """Whether a step moves a body by its velocity from before the force, as mpe2's does. That of 2017 does not."""
    world = copy.deepcopy(world)
    for each in world.entities:
        each.state.p_pos, each.state.p_vel = np.zeros(2), np.zeros(2)
    world.integrate_state([np.ones(2)] * len(world.entities))
    return not any(each.state.p_pos.any() for each in world.entities)
