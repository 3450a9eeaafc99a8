"""simple_adversary: N good agents reach a goal landmark while hiding which it is from one adversary."""

from typing import Any

import torch
from torch import Tensor

from ...errors import require_count
from ...interface import Agents, State
from ..drawing import BLUE, DARK, GREEN, RED
from .sight import sights
from .world import ACCELERATION, MOVES, PAIR_BYTES, ParticleEnv, integrate, pick, squared_distances, thrust


class SimpleAdversary(ParticleEnv):
    """The adversary comes first. Observation: the goal (good agents only), landmarks, other agents."""

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        N: int = 2,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        num_agent_neighbors: int | None = None,
        num_landmark_neighbors: int | None = None,
        radius: float | None = None,
        knn_mode: str = "compact",
    ) -> None:
        require_count("N", N)
        self.num_good = N
        self._require_memory(num_envs, PAIR_BYTES * N * N, device)
        self.landmark_sight, self.agent_sight = sights(
            N + 1, N, num_agent_neighbors, num_landmark_neighbors, radius, knn_mode, device
        )
        seen = 2 * self.landmark_sight.slots + 2 * self.agent_sight.slots
        agents = Agents(
            names=("adversary_0", *(f"agent_{i}" for i in range(N))),
            teams=("adversary",) + ("agent",) * N,
            obs_sizes=(seen,) + (2 + seen,) * N,
            action_sizes=(MOVES,) * (N + 1),
        )
        super().__init__(num_envs, device, dtype, agents, max_cycles, continuous_actions)

    def initial_state(self) -> State:
        goal = torch.randint(self.num_good, (self.num_envs,), device=self.device)
        return {**self.scatter(num_landmarks=self.num_good), "goal": goal}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        state = integrate(state, ACCELERATION * thrust(self.intensities(action)))
        distance = squared_distances(pick(state["landmarks"], state["goal"]), state["position"])[:, 0].sqrt()
        adversary, nearest_good = distance[:, :1], distance[:, 1:].amin(1, keepdim=True)
        reward = torch.cat([-adversary, (adversary - nearest_good).expand(-1, self.num_good)], dim=1)
        return state, reward, self.never()

    def observe(self, state: State) -> Tensor:
        position = state["position"]
        landmarks = self.landmark_sight.positions(position, state["landmarks"])
        seen = torch.cat([landmarks, self.agent_sight.positions(position, position)], dim=2)
        goal = pick(state["landmarks"], state["goal"]) - position[:, 1:]
        adversary = torch.nn.functional.pad(seen[:, :1], (0, 2))
        return torch.cat([adversary, torch.cat([goal, seen[:, 1:]], dim=2)], dim=1)

    def state_from(self, original: Any) -> dict[str, Any]:
        world = original.world
        return {**super().state_from(original), "goal": world.landmarks.index(world.agents[0]._goal_a)}

    def looks(self) -> list[tuple[float, str]]:
        landmarks = [(0.08, GREEN if index == self.state["goal"][0] else DARK) for index in range(self.num_good)]
        return [*landmarks, (0.15, RED), *[(0.15, BLUE)] * self.num_good]
