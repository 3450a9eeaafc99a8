"""simple_push: an agent goes to its goal landmark, and an adversary that is not told which shoves it away."""

from typing import Any

import torch
from torch import Tensor

from ...interface import Agents, State
from ..drawing import BLUE, DARK, GREEN, RED
from .sight import SightedEnv, look_up, read
from .world import ACCELERATION, MOVES, contact_force, integrate, pick, squared_distances, thrust

RADIUS = 0.05
LANDMARK_COLOURS = [[0.1, 0.9, 0.1], [0.1, 0.1, 0.9]]
AGENT_COLOURS = [[0.25, 0.75, 0.25], [0.25, 0.25, 0.75]]


class SimplePush(SightedEnv):
    """The adversary comes first, and sees its velocity, the landmarks and the agent. The agent also sees its goal."""

    def __post_init__(self) -> None:
        self.set_up_sight(2, 2)
        size = 2 + 2 * self.landmark_sight.slots + 2 * self.agent_sight.slots
        sizes = (size, size + 5 + 3 * self.landmark_sight.slots)
        agents = Agents(("adversary_0", "agent_0"), ("adversary", "agent"), sizes, (MOVES, MOVES))
        self.set_up(agents)
        self.landmark_colours, self.agent_colours = self.constant(LANDMARK_COLOURS), self.constant(AGENT_COLOURS)

    def initial_state(self) -> State:
        return {**self.scatter(num_landmarks=2), "goal": torch.randint(2, (self.num_envs,), device=self.device)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        shove = contact_force(state["position"], state["position"], 2 * RADIUS)
        state = integrate(state, ACCELERATION * thrust(self.intensities(action)) + shove)
        goal = pick(state["landmarks"], state["goal"])
        adversary, agent = squared_distances(goal, state["position"])[:, 0].sqrt().unbind(1)
        return state, torch.stack([agent - adversary, -agent], dim=1), self.never()

    def observe(self, state: State) -> Tensor:
        position, velocity = state["position"], state["velocity"]
        seen = self.landmark_sight.look(position, state["landmarks"])
        landmarks, other = read(seen, state["landmarks"], position), self.agent_sight.positions(position, position)
        colours = look_up(seen, self.landmark_colours).expand(self.num_envs, -1, -1)
        goal = [pick(state["landmarks"], state["goal"])[:, 0] - position[:, 1], self.agent_colours[state["goal"]]]
        adversary = [velocity[:, 0], landmarks[:, 0], other[:, 0]]
        return self.padded([adversary, [velocity[:, 1], *goal, landmarks[:, 1], colours[:, 1], other[:, 1]]])

    def state_from(self, original: Any) -> dict[str, Any]:
        return {**super().state_from(original), "goal": original.world.agents[0].goal_a.index}

    def looks(self) -> list[tuple[float, str]]:
        landmarks = [(RADIUS, GREEN if index == self.state["goal"][0] else DARK) for index in range(2)]
        return [*landmarks, (RADIUS, RED), (RADIUS, BLUE)]
