"""simple_adversary: N good agents reach a goal landmark while hiding which it is from one adversary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import require_count
from ...interface import Agents, State
from ..drawing import BLUE, DARK, GREEN, RED
from .sight import SightedEnv
from .world import ACCELERATION, MOVES, integrate, pick, squared_distances, thrust


@dataclass(eq=False, kw_only=True)
class SimpleAdversary(SightedEnv):
    """The adversary comes first. Observation: the goal (good agents only), landmarks, other agents."""

    N: int = 2

    def __post_init__(self) -> None:
        require_count("N", self.N)
        self.set_up_sight(self.N + 1, self.N)
        seen = 2 * self.landmark_sight.slots + 2 * self.agent_sight.slots
        agents = Agents(
            names=("adversary_0", *(f"agent_{i}" for i in range(self.N))),
            teams=("adversary",) + ("agent",) * self.N,
            obs_sizes=(seen,) + (2 + seen,) * self.N,
            action_sizes=(MOVES,) * (self.N + 1),
        )
        self.set_up(agents)

    def initial_state(self) -> State:
        goal = torch.randint(self.N, (self.num_envs,), device=self.device)
        return {**self.scatter(num_landmarks=self.N), "goal": goal}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        state = integrate(state, ACCELERATION * thrust(self.intensities(action)))
        distance = squared_distances(pick(state["landmarks"], state["goal"]), state["position"])[:, 0].sqrt()
        adversary, nearest_good = distance[:, :1], distance[:, 1:].amin(1, keepdim=True)
        reward = torch.cat([-adversary, (adversary - nearest_good).expand(-1, self.N)], dim=1)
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
        landmarks = [(0.08, GREEN if index == self.state["goal"][0] else DARK) for index in range(self.N)]
        return [*landmarks, (0.15, RED), *[(0.15, BLUE)] * self.N]
