"""simple_spread: N agents cover N landmarks without bumping into each other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import require_bool, require_count, require_number
from ...interface import Agents, State, Surroundings
from ..drawing import BLUE, DARK
from .sight import SightedEnv, smallest
from .world import ACCELERATION, MOVES, contact_force, integrate, squared_distances, thrust

AGENT_RADIUS = 0.15
COVERED_WITHIN = 0.1


@dataclass(eq=False, kw_only=True)
class SimpleSpread(SightedEnv):
    """Observation: velocity, position, landmarks, other agents, and their messages (always zero)."""

    N: int = 3
    local_ratio: float = 0.5
    terminate_on_success: bool = False

    def __post_init__(self) -> None:
        require_count("N", N := self.N)
        require_number("local_ratio", self.local_ratio, 0, 1)
        require_bool("terminate_on_success", self.terminate_on_success)
        self.set_up_sight(N, N)
        obs_size = 4 + 2 * self.landmark_sight.slots + 4 * self.agent_sight.slots
        agents = Agents(tuple(f"agent_{i}" for i in range(N)), ("agent",) * N, (obs_size,) * N, (MOVES,) * N)
        self.set_up(agents)
        if self.agent_sight.slots:
            start = 4 + 2 * self.landmark_sight.slots
            self.surroundings = Surroundings((start, start + 2 * self.agent_sight.slots), (4, start), 2 * AGENT_RADIUS)

    def initial_state(self) -> State:
        return self.scatter(num_landmarks=self.num_agents)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        position = state["position"]
        force = ACCELERATION * thrust(self.intensities(action)) + contact_force(position, position, 2 * AGENT_RADIUS)
        state = integrate(state, force)

        position = state["position"]
        gaps = squared_distances(position, state["landmarks"]).amin(1).sqrt()
        reward = (self.local_ratio - 1) * gaps.sum(1, keepdim=True) - self.local_ratio * self.collisions(position)
        terminated = (gaps < COVERED_WITHIN).all(1) if self.terminate_on_success else self.never()
        return state, reward, terminated

    def training_rewards(self, state: State) -> dict[str, Tensor]:
        if self.num_agents == 1:
            return {}
        position = state["position"]
        distance, collisions = squared_distances(position, state["landmarks"]), self.collisions(position)
        gaps, nearest = smallest(distance, 2)
        first, second = gaps.sqrt().unbind(2)
        covering = torch.zeros_like(second).scatter_add(1, nearest[..., 0], second - first)
        # The team's reward is the mean over agents, and each collision costs two of them.
        difference = (1 - self.local_ratio) * covering - self.local_ratio * 2 / self.num_agents * collisions
        # That alone tells an agent that covers nothing no way to go, and misses how its bumps scatter the others later.
        to_landmark = squared_distances(state["landmarks"], position).amin(1).sqrt()
        shaping = 0.3 * to_landmark + 0.05 * state["velocity"].square().sum(2) + 0.3 * collisions
        return {"difference_reward": difference, "shaped_reward": difference - shaping}

    def collisions(self, position: Tensor) -> Tensor:
        return (squared_distances(position, position) < (2 * AGENT_RADIUS) ** 2).sum(1, dtype=self.dtype) - 1

    def observe(self, state: State) -> Tensor:
        position = state["position"]
        landmarks = self.landmark_sight.positions(position, state["landmarks"])
        others = self.agent_sight.positions(position, position)
        return torch.cat([state["velocity"], position, landmarks, others, torch.zeros_like(others)], dim=2)

    def looks(self) -> list[tuple[float, str]]:
        return [(0.05, DARK)] * self.num_agents + [(AGENT_RADIUS, BLUE)] * self.num_agents
