"""simple_world_comm: tag with food to eat, forests to hide in, and a leader who sees all and tells its team."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import require_count
from ...interface import Agents, State
from ..drawing import BLUE, DARK, GREEN, GREY, RED
from .sight import GoodSlots, SightedEnv, look_up, read
from .tag import ADVERSARY_RADIUS, OBSTACLE_RADIUS, out_of_bounds
from .world import MOVES, contact_force, integrate, squared_distances, thrust

WORDS = 4
GOOD_RADIUS, FOOD_RADIUS, FOREST_RADIUS = 0.045, 0.03, 0.3
LANDMARK_COLOURS = ([0.25, 0.25, 0.25], [0.15, 0.15, 0.65], [0.6, 0.9, 0.6])


@dataclass(eq=False, kw_only=True)
class SimpleWorldComm(SightedEnv):
    """The leader comes first, then the other adversaries. Landmarks are obstacles, then food, then forests."""

    agents_talk = True

    num_good: int = 2
    num_adversaries: int = 4
    num_obstacles: int = 1
    num_food: int = 2
    num_forests: int = 2

    def __post_init__(self) -> None:
        require_count("num_good", num_good := self.num_good)
        require_count("num_adversaries", num_adversaries := self.num_adversaries)
        require_count("num_food", self.num_food)
        require_count("num_obstacles", self.num_obstacles, minimum=0)
        require_count("num_forests", self.num_forests, minimum=0)
        self.team_sizes = [num_adversaries, num_good]
        self.landmark_counts = [self.num_obstacles, self.num_food, self.num_forests]
        self.set_up_sight(sum(self.team_sizes), sum(self.landmark_counts))
        self.good_slots = GoodSlots(self.agent_sight, num_adversaries, num_good)

        def by_team(adversary: Any, good: Any) -> list[Any]:
            return [adversary] * num_adversaries + [good] * num_good

        slots = [(5 if each.compact else 2) * each.slots for each in (self.landmark_sight, self.agent_sight)]
        velocities = zip(self.good_slots.counts, by_team(WORDS, 0), strict=True)
        followers = (f"adversary_{i}" for i in range(num_adversaries - 1))
        agents = Agents(
            names=("leadadversary_0", *followers, *(f"agent_{i}" for i in range(num_good))),
            teams=tuple(by_team("adversary", "agent")),
            obs_sizes=tuple(4 + sum(slots) + self.num_forests + 2 * count + words for count, words in velocities),
            action_sizes=(MOVES + WORDS if self.continuous_actions else MOVES * WORDS, *by_team(MOVES, MOVES)[1:]),
        )
        self.set_up(agents)
        self.acceleration, self.max_speed = self.constant(by_team([3.0], [4.0])), self.constant(by_team([1.0], [1.3]))
        self.radii = self.constant(by_team([ADVERSARY_RADIUS], [GOOD_RADIUS]))
        self.reach = self.radii + torch.cat([self.radii[:, 0], self.constant([OBSTACLE_RADIUS] * self.num_obstacles)])
        kinds = zip(LANDMARK_COLOURS, self.landmark_counts, strict=True)
        self.colours = self.constant([colour for colour, count in kinds for _ in range(count)])
        self.roles = self.constant([[0, 0, 1], *by_team([0, 1, 0], [1, 0, 0])[1:]])
        self.is_leader = self.roles[:, 2:] > 0

    def initial_state(self) -> State:
        silence = torch.zeros(self.num_envs, WORDS, dtype=self.dtype, device=self.device)
        return {**self.scatter(sum(self.landmark_counts), landmark_range=0.9), "message": silence}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        moves, words = self.moves_and_words(action, WORDS)
        obstacles, food, _ = state["landmarks"].split(self.landmark_counts, dim=1)
        contact = contact_force(state["position"], torch.cat([state["position"], obstacles], dim=1), self.reach)
        force = self.acceleration * thrust(moves) + contact
        state = {**integrate(state, force, self.max_speed), "message": words[:, 0]}

        adversaries, good = state["position"].split(self.team_sizes, dim=1)
        to_adversaries, to_food = squared_distances(good, adversaries).sqrt(), squared_distances(good, food).sqrt()
        catches = (to_adversaries < ADVERSARY_RADIUS + GOOD_RADIUS).sum(2, dtype=self.dtype)
        meals = (to_food < GOOD_RADIUS + FOOD_RADIUS).sum(2, dtype=self.dtype)
        adversary_reward = 5 * catches.sum(1, keepdim=True) - 0.1 * to_adversaries.amin(1)
        good_reward = 2 * meals - 5 * catches - 2 * out_of_bounds(good) - 0.05 * to_food.amin(2)
        return state, torch.cat([adversary_reward, good_reward], dim=1), self.never()

    def observe(self, state: State) -> Tensor:
        position, velocity, landmarks = state["position"], state["velocity"], state["landmarks"]
        forests = landmarks.split(self.landmark_counts, dim=1)[2]
        inside = squared_distances(position, forests) < (self.radii + FOREST_RADIUS).square()
        outside = ~inside.any(2)
        together = (inside[:, :, None] & inside[:, None]).any(3) | (outside[:, :, None] & outside[:, None])
        others = self.agent_sight.look(position, position, eligible=together | self.is_leader)
        near = self.landmark_sight.look(position, landmarks)

        common = [velocity, position, read(near, landmarks, position)]
        common += [look_up(near, self.colours)] if self.landmark_sight.compact else []
        common += [read(others, position, position)]
        common += [look_up(others, self.roles)] if self.agent_sight.compact else []
        velocities, hidden = read(self.good_slots(others), velocity), 2 * inside.to(self.dtype) - 1
        message = state["message"][:, None].expand(-1, self.num_agents, -1)
        # The teams have the same entries in a different order, and good agents do not hear the leader.
        adversaries = torch.cat([*common, velocities, hidden, message], dim=2)[:, : self.team_sizes[0]]
        good = torch.cat([*common, hidden, velocities, torch.zeros_like(message)], dim=2)[:, self.team_sizes[0] :]
        return torch.cat([adversaries, good], dim=1)

    def state_from(self, original: Any) -> dict[str, Any]:
        return {**super().state_from(original), "message": original.world.agents[0].state.c}

    def looks(self) -> list[tuple[float, str]]:
        kinds = [(OBSTACLE_RADIUS, GREY), (FOOD_RADIUS, BLUE), (FOREST_RADIUS, "#cdeccd"), (ADVERSARY_RADIUS, DARK)]
        kinds += [(ADVERSARY_RADIUS, RED), (GOOD_RADIUS, GREEN)]
        counts = [*self.landmark_counts, 1, self.team_sizes[0] - 1, self.team_sizes[1]]
        return [kind for kind, count in zip(kinds, counts, strict=True) for _ in range(count)]
