"""simple_tag: slow adversaries chase fast good agents around obstacles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import require_bool, require_count
from ...interface import Agents, State
from ..drawing import GREEN, GREY, RED
from .sight import GoodSlots, SightedEnv, read
from .world import MOVES, contact_force, integrate, squared_distances, thrust

ADVERSARY_RADIUS, GOOD_RADIUS, OBSTACLE_RADIUS = 0.075, 0.05, 0.2
CATCH_REWARD = 10.0


def out_of_bounds(position: Tensor) -> Tensor:
    """The penalty that keeps good agents from simply running away, [envs, agents]."""
    x = position.abs()
    return torch.where(x < 1, (x - 0.9).relu() * 10, (2 * x - 2).exp().clamp(max=10)).sum(2)


@dataclass(eq=False, kw_only=True)
class SimpleTag(SightedEnv):
    """Adversaries come first. Observation: velocity, position, obstacles, other agents, good agents' velocities."""

    num_good: int = 1
    num_adversaries: int = 3
    num_obstacles: int = 2
    terminate_on_success: bool = False

    def __post_init__(self) -> None:
        require_count("num_good", num_good := self.num_good)
        require_count("num_adversaries", num_adversaries := self.num_adversaries)
        require_count("num_obstacles", self.num_obstacles, minimum=0)
        require_bool("terminate_on_success", self.terminate_on_success)
        self.set_up_sight(count := num_adversaries + num_good, self.num_obstacles)

        def by_team(adversary: float, good: float) -> list[float]:
            return [adversary] * num_adversaries + [good] * num_good

        common = 4 + 2 * self.landmark_sight.slots + 2 * self.agent_sight.slots
        self.good_slots = GoodSlots(self.agent_sight, num_adversaries, num_good)
        agents = Agents(
            names=(*(f"adversary_{i}" for i in range(num_adversaries)), *(f"agent_{i}" for i in range(num_good))),
            teams=("adversary",) * num_adversaries + ("agent",) * num_good,
            obs_sizes=tuple(common + 2 * slots for slots in self.good_slots.counts),
            action_sizes=(MOVES,) * count,
        )
        self.set_up(agents)
        self.acceleration = self.constant(by_team(3.0, 4.0))[:, None]
        self.max_speed = self.constant(by_team(1.0, 1.3))[:, None]
        radii = self.constant(by_team(ADVERSARY_RADIUS, GOOD_RADIUS) + [OBSTACLE_RADIUS] * self.num_obstacles)
        self.reach = radii[:count, None] + radii

    def initial_state(self) -> State:
        return self.scatter(self.num_obstacles, landmark_range=0.9)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        bodies = torch.cat([state["position"], state["landmarks"]], dim=1)
        force = self.acceleration * thrust(self.intensities(action))
        state = integrate(state, force + contact_force(state["position"], bodies, self.reach), self.max_speed)

        adversaries, good = state["position"].tensor_split([self.num_adversaries], dim=1)
        touching = squared_distances(good, adversaries) < (ADVERSARY_RADIUS + GOOD_RADIUS) ** 2
        catches = touching.sum(2, dtype=self.dtype)
        adversary_reward = CATCH_REWARD * catches.sum(1, keepdim=True).expand(-1, self.num_adversaries)
        reward = torch.cat([adversary_reward, -CATCH_REWARD * catches - out_of_bounds(good)], dim=1)
        return state, reward, (catches > 0).all(1) if self.terminate_on_success else self.never()

    def observe(self, state: State) -> Tensor:
        position, velocity = state["position"], state["velocity"]
        obstacles = self.landmark_sight.positions(position, state["landmarks"])
        others = self.agent_sight.look(position, position)
        offsets, velocities = read(others, position, position), read(self.good_slots(others), velocity)
        return torch.cat([velocity, position, obstacles, offsets, velocities], dim=2)

    def scripted_policies(self) -> dict[str, Callable[[], Any]]:
        return {"scripted": lambda: self.steer} if self.agent_sight.full else {}

    def steer(self, obs: Tensor) -> Tensor:
        """Adversaries head for the nearest good agent. Those flee from all of them, and turn back near the edge."""
        start, chasers = 4 + 2 * self.landmark_sight.slots, self.num_adversaries
        others = obs[..., start : start + 2 * self.agent_sight.slots].unflatten(2, (-1, 2))
        targets, threats = others[:, :chasers, chasers - 1 :], others[:, chasers:, :chasers]
        nearest = targets.square().sum(3, keepdim=True).argmin(2, keepdim=True)
        chase = targets.gather(2, nearest.expand(-1, -1, -1, 2))[:, :, 0]
        flight = -(threats / (threats.square().sum(3, keepdim=True) + 1e-6)).sum(2)
        position = obs[:, chasers:, 2:4]
        push = torch.cat([chase, flight - 50 * position.sign() * (position.abs() - 0.7).relu()], dim=1)
        x, y = (push / push.abs().amax(2, keepdim=True).clamp(min=1e-6)).unbind(2)
        moves = torch.stack([0 * x, -x, x, -y, y], dim=2)
        return moves.relu() if self.continuous_actions else moves.argmax(2)

    def looks(self) -> list[tuple[float, str]]:
        obstacles = [(OBSTACLE_RADIUS, GREY)] * self.num_obstacles
        adversaries = [(ADVERSARY_RADIUS, RED)] * self.num_adversaries
        return obstacles + adversaries + [(GOOD_RADIUS, GREEN)] * (self.num_agents - self.num_adversaries)
