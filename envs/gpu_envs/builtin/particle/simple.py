"""simple: one agent goes to one landmark."""

import torch
from torch import Tensor

from ...interface import Agents, State
from ..drawing import BLUE, RED
from .world import ACCELERATION, MOVES, ParticleEnv, integrate, squared_distances, thrust


class Simple(ParticleEnv):
    """Observation: velocity, and the landmark."""

    def __post_init__(self) -> None:
        self.set_up(Agents(("agent_0",), ("agent",), (4,), (MOVES,)))

    def initial_state(self) -> State:
        return self.scatter(num_landmarks=1)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        state = integrate(state, ACCELERATION * thrust(self.intensities(action)))
        return state, -squared_distances(state["position"], state["landmarks"])[:, 0], self.never()

    def observe(self, state: State) -> Tensor:
        return torch.cat([state["velocity"], state["landmarks"] - state["position"]], dim=2)

    def looks(self) -> list[tuple[float, str]]:
        return [(0.05, RED), (0.05, BLUE)]
