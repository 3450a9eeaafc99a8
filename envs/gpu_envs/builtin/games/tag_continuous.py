"""tag_continuous: taggers hunt runners in a square, for up to thousands of agents."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import require_count, require_number
from ...interface import Agents, BatchedEnv, State
from ..drawing import BLUE, RED, Canvas
from ..particle.world import PAIR_BYTES, squared_distances

TAG_DISTANCE, TAG_REWARD, SURVIVAL_REWARD = 0.4, 10.0, 1.0
MAX_TURN = math.pi / 4
MAX_ACCELERATION = 0.25  # of the top speed, in each step
OWN_SIZE, NEIGHBOUR_SIZE = 6, 6


class TagContinuous(BatchedEnv):
    """Taggers come first. An action is acceleration and turn, each from −1 to 1.

    An agent sees its position, heading, speed and the time left. Of each of its nearest live neighbours it sees the
    offset and velocity, turned so that x is straight ahead, whether that is a tagger, and a 1 that marks a filled slot.
    """

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        num_taggers: int = 10,
        num_runners: int = 100,
        side: float = 20.0,
        tagger_speed: float = 0.1,
        runner_speed: float = 0.1,
        num_neighbors: int = 10,
        max_episode_steps: int = 500,
    ) -> None:
        counts = {"num_taggers": num_taggers, "num_runners": num_runners, "num_neighbors": num_neighbors}
        for name, count in {**counts, "max_episode_steps": max_episode_steps}.items():
            require_count(name, count)
        for name, length in (("side", side), ("tagger_speed", tagger_speed), ("runner_speed", runner_speed)):
            require_number(name, length, low=1e-6)
        count, size = num_taggers + num_runners, OWN_SIZE + NEIGHBOUR_SIZE * num_neighbors
        self._require_memory(num_envs, PAIR_BYTES * count * count, device)
        self._require_observations(num_envs, count * size, device)
        teams = ("tagger",) * num_taggers + ("runner",) * num_runners
        names = (*(f"tagger_{i}" for i in range(num_taggers)), *(f"runner_{i}" for i in range(num_runners)))
        float_type = np.float64 if dtype == torch.float64 else np.float32
        observation_space = spaces.Box(-np.inf, np.inf, (count, size), float_type)
        action_space = spaces.Box(-1, 1, (count, 2), float_type)
        agents = Agents(names, teams, (size,) * count, (2,) * count)
        super().__init__(num_envs, device, observation_space, action_space, max_episode_steps, agents)
        self.dtype, self.side, self.steps = dtype, side, max_episode_steps
        self.num_taggers, self.num_neighbors = num_taggers, num_neighbors
        self.is_tagger = torch.arange(count, device=self.device) < num_taggers
        speeds = [tagger_speed] * num_taggers + [runner_speed] * num_runners
        self.top_speed, self.fastest = torch.tensor(speeds, dtype=dtype, device=self.device), max(speeds)

    def initial_state(self) -> State:
        uniform = torch.rand(self.num_envs, self.top_speed.shape[0], 3, dtype=self.dtype, device=self.device)
        heading = 2 * math.pi * uniform[..., 2]
        return {
            "position": self.side * uniform[..., :2],
            "heading": heading,
            "speed": torch.zeros_like(heading),
            "alive": torch.ones_like(heading, dtype=torch.bool),
            "time": torch.zeros(self.num_envs, dtype=torch.int64, device=self.device),
        }

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        acceleration, turn = action.to(self.dtype).clamp(-1, 1).unbind(2)
        heading = (state["heading"] + MAX_TURN * turn * state["alive"]) % (2 * math.pi)
        speed = (state["speed"] + MAX_ACCELERATION * self.top_speed * acceleration).relu().minimum(self.top_speed)
        speed = speed * state["alive"]
        step = speed[..., None] * torch.stack([heading.cos(), heading.sin()], dim=2)
        position = (state["position"] + step).clamp(0, self.side)

        taggers, runners = position.tensor_split([self.num_taggers], dim=1)
        gap, nearest = squared_distances(runners, taggers).min(2)
        was_in = state["alive"][:, self.num_taggers :]
        tagged = was_in & (gap < TAG_DISTANCE**2)
        still_in, time = was_in & ~tagged, state["time"] + 1
        stakes = TAG_REWARD * tagged.to(self.dtype)
        tagger_reward = torch.zeros_like(taggers[..., 0]).scatter_add(1, nearest, stakes)
        # The clock is part of the game, so running out of time is a real end, with nothing to bootstrap.
        over = time >= self.steps
        reward = torch.cat([tagger_reward, SURVIVAL_REWARD * (still_in & over[:, None]) - stakes], dim=1)
        alive = torch.cat([state["alive"][:, : self.num_taggers], still_in], dim=1)
        state = {"position": position, "heading": heading, "speed": speed, "alive": alive, "time": time}
        return state, reward, over | ~still_in.any(1)

    def observe(self, state: State) -> Tensor:
        position, alive = state["position"], state["alive"]
        x, y, cos, sin = position[..., 0], position[..., 1], state["heading"].cos(), state["heading"].sin()
        time_left = (1 - state["time"].to(self.dtype) / self.steps)[:, None].expand_as(x)
        pace = state["speed"] / self.fastest
        own = torch.stack([2 * x / self.side - 1, 2 * y / self.side - 1, cos, sin, pace, time_left], dim=2)

        distance = squared_distances(position, position.masked_fill(~alive[..., None], math.inf))
        distance.diagonal(dim1=1, dim2=2).fill_(math.inf)
        distance, index = distance.topk(min(self.num_neighbors, x.shape[1]), largest=False)

        def theirs(values: Tensor) -> Tensor:
            return values.expand_as(x).gather(1, index.flatten(1)).view_as(index)

        def turned(dx: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
            return cos[..., None] * dx + sin[..., None] * dy, cos[..., None] * dy - sin[..., None] * dx

        offset = turned(theirs(x) - x[..., None], theirs(y) - y[..., None])
        velocity = turned(theirs(pace * cos), theirs(pace * sin))
        neighbours = torch.stack([*offset, *velocity, theirs(self.is_tagger), torch.ones_like(distance)], dim=3)
        neighbours = (neighbours * distance.isfinite()[..., None]).flatten(2)
        unfilled = NEIGHBOUR_SIZE * (self.num_neighbors - index.shape[2])
        return torch.nn.functional.pad(torch.cat([own, neighbours], dim=2), (0, unfilled)) * alive[..., None]

    def info(self, state: State) -> dict[str, Tensor]:
        return {"alive": state["alive"]}

    def render(self) -> np.ndarray:
        canvas = Canvas(self.side / 2 + TAG_DISTANCE, centre=(self.side / 2, self.side / 2))
        for index in self.state["alive"][0].nonzero()[:, 0].tolist():
            radius, colour = (0.75 * TAG_DISTANCE, RED) if index < self.num_taggers else (0.4 * TAG_DISTANCE, BLUE)
            canvas.disc(self.state["position"][0, index].tolist(), radius, colour)
        return canvas.frame()
