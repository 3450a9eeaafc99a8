"""simple_reference: each of two agents knows where the other should go, and must tell it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import require_number
from ...interface import Agents, State
from ..drawing import BLUE, GREEN, RED
from .world import ACCELERATION, MOVES, ParticleEnv, integrate, thrust

WORDS = 10
LANDMARK_COLOURS = [[0.75, 0.25, 0.25], [0.25, 0.75, 0.25], [0.25, 0.25, 0.75]]


@dataclass(eq=False, kw_only=True)
class SimpleReference(ParticleEnv):
    """Observation: velocity, the landmarks, the colour of the other's goal, and the other's message."""

    agents_talk = True

    local_ratio: float = 0.5

    def __post_init__(self) -> None:
        require_number("local_ratio", self.local_ratio, 0, 1)
        size = MOVES + WORDS if self.continuous_actions else MOVES * WORDS
        agents = Agents(("agent_0", "agent_1"), ("agent", "agent"), (11 + WORDS,) * 2, (size, size))
        self.set_up(agents)
        self.colours = self.constant(LANDMARK_COLOURS)

    def initial_state(self) -> State:
        """`goal` holds the landmark that each agent wants the other on."""
        goal = torch.randint(3, (self.num_envs, 2), device=self.device)
        silence = torch.zeros(self.num_envs, 2, WORDS, dtype=self.dtype, device=self.device)
        return {**self.scatter(num_landmarks=3), "goal": goal, "message": silence}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        moves, message = self.moves_and_words(action, WORDS)
        state = {**integrate(state, ACCELERATION * thrust(moves)), "message": message}
        goals = state["landmarks"].gather(1, state["goal"][..., None].expand(-1, -1, 2))
        miss = (state["position"].flip(1) - goals).square().sum(2).sqrt()
        return state, -self.local_ratio * miss - (1 - self.local_ratio) * miss.mean(1, keepdim=True), self.never()

    def observe(self, state: State) -> Tensor:
        landmarks = (state["landmarks"][:, None] - state["position"][:, :, None]).flatten(2)
        return torch.cat([state["velocity"], landmarks, self.colours[state["goal"]], state["message"].flip(1)], dim=2)

    def state_from(self, original: Any) -> dict[str, Any]:
        world = original.world
        goal = [world.landmarks.index(agent.goal_b) for agent in world.agents]
        return {**super().state_from(original), "goal": goal, "message": [agent.state.c for agent in world.agents]}

    def looks(self) -> list[tuple[float, str]]:
        """An agent has the colour of the landmark that it should reach."""
        colours = [RED, GREEN, BLUE]
        agents = [(0.07, colours[goal]) for goal in self.state["goal"][0].flip(0)]
        return [(0.04, colour) for colour in colours] + agents
