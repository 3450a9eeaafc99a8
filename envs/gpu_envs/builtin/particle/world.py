"""What the particle scenarios share: spaces, the meaning of actions, and the physics of discs."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import require_bool, require_count
from ...interface import Agents, BatchedEnv, State, Step
from ..drawing import Canvas

TIME_STEP = 0.1
DAMPING = 0.25
CONTACT_FORCE = 100.0
CONTACT_MARGIN = 1e-3
MOVES = 5  # stay, left, right, down, up
ACCELERATION = 5.0
PAIR_BYTES = 16  # for each agent and each thing that it might see: two offsets and their squares


@dataclass(eq=False)
class ParticleEnv(BatchedEnv):
    """States hold `position` and `velocity` [envs, agents, 2], and `landmarks` [envs, landmarks, 2].

    The fields are the arguments that every scenario of mpe2 has, and a subclass adds its own.
    """

    num_envs: int
    device: Any = "cpu"
    dtype: torch.dtype = torch.float32
    max_cycles: int = 25
    continuous_actions: bool = False

    refused_arguments: ClassVar[dict[str, str]] = {
        "render_mode": "batched environments open no window",
        "dynamic_rescaling": "it only changes how mpe2 draws",
        "benchmark_data": "per-agent diagnostics are not collected; compute them from env.state",
        "curriculum": "its stages are not ported",
    }

    render_fps = 10

    @abstractmethod
    def __post_init__(self) -> None:
        """Check the scenario's own arguments, and call `set_up`."""

    def set_up(self, agents: Agents) -> None:
        require_count("max_cycles", self.max_cycles)
        require_bool("continuous_actions", self.continuous_actions)
        self._require_observations(self.num_envs, len(agents) * max(agents.obs_sizes), self.device)
        float_type = np.float64 if self.dtype == torch.float64 else np.float32
        observation_space = spaces.Box(-np.inf, np.inf, (len(agents), max(agents.obs_sizes)), float_type)
        action_space: spaces.Space[Any] = spaces.MultiDiscrete(list(agents.action_sizes))
        if self.continuous_actions:
            action_space = spaces.Box(0.0, 1.0, (len(agents), max(agents.action_sizes)), float_type)
        super().__init__(self.num_envs, self.device, observation_space, action_space, self.max_cycles, agents)
        self.num_agents = len(agents)
        self._one_hot = torch.eye(max(agents.action_sizes), dtype=self.dtype, device=self.device)

    def step(self, action: Tensor) -> Step:
        obs, reward, terminated, truncated, info = super().step(action)
        # mpe2 reports success on the last cycle as termination alone.
        return obs, reward, terminated, truncated & ~terminated, info

    def state_from(self, original: Any) -> dict[str, Any]:
        world = original.world
        return {
            "position": np.array([agent.state.p_pos for agent in world.agents]),
            "velocity": np.array([agent.state.p_vel for agent in world.agents]),
            "landmarks": np.array([landmark.state.p_pos for landmark in world.landmarks]).reshape(-1, 2),
        }

    def render(self) -> np.ndarray:
        points = torch.cat([self.state["landmarks"][0], self.state["position"][0]])
        canvas = Canvas(max(1.3, points.abs().max().item() + 0.2))
        discs = zip(points.tolist(), self.looks(), strict=True)
        for point, (radius, colour) in sorted(discs, key=lambda disc: -disc[1][0]):  # small ones stay visible
            canvas.disc(point, radius, colour)
        return canvas.frame()

    def looks(self) -> list[tuple[float, str]]:
        """The radius and colour of each landmark, then of each agent, in the first environment."""
        raise NotImplementedError

    def constant(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def never(self) -> Tensor:
        return torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)

    def scatter(self, num_landmarks: int, landmark_range: float = 1.0) -> State:
        """Agents at rest and landmarks, uniform in a square."""
        shape = (self.num_envs, self.num_agents + num_landmarks, 2)
        points = torch.rand(shape, dtype=self.dtype, device=self.device) * 2 - 1
        position, landmarks = points.split([self.num_agents, num_landmarks], dim=1)
        return {"position": position, "velocity": torch.zeros_like(position), "landmarks": landmarks * landmark_range}

    def intensities(self, action: Tensor) -> Tensor:
        """Either kind of action as [envs, agents, size] between 0 and 1."""
        if self.continuous_actions:
            return action.to(self.dtype).clamp(0, 1)
        return torch.nn.functional.embedding(action.long(), self._one_hot)

    def moves_and_words(self, action: Tensor, words: int) -> tuple[Tensor, Tensor]:
        """For agents that do both. A discrete action is move + 5 · word."""
        if self.continuous_actions:
            return self.intensities(action)[..., :MOVES], self.intensities(action)[..., MOVES:]
        return self.intensities(action % MOVES)[..., :MOVES], self.intensities(action // MOVES)[..., :words]

    def padded(self, parts_by_agent: Sequence[Sequence[Tensor]]) -> Tensor:
        """Observations of a few unlike agents, each from its own parts [envs, n]."""
        rows = [torch.cat(list(parts), dim=1) for parts in parts_by_agent]
        width = max(row.shape[1] for row in rows)
        return torch.stack([torch.nn.functional.pad(row, (0, width - row.shape[1])) for row in rows], dim=1)


def thrust(intensities: Tensor) -> Tensor:
    """Right minus left, up minus down: [..., 5] to [..., 2]."""
    return intensities[..., 2:MOVES:2] - intensities[..., 1:MOVES:2]


def offsets(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """x and y of a[i] − b[j], each [envs, i, j]. Kept apart, because a last axis of 2 defeats vectorisation."""
    return a[:, :, None, 0] - b[:, None, :, 0], a[:, :, None, 1] - b[:, None, :, 1]


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """[envs, i, 2] and [envs, j, 2] to [envs, i, j]."""
    x, y = offsets(a, b)
    return x * x + y * y


def contact_force(
    position: Tensor,
    bodies: Tensor,
    reach: Tensor | float,
    stiffness: float = CONTACT_FORCE,
    margin: float = CONTACT_MARGIN,
) -> Tensor:
    """The push on each agent from every body nearer than `reach`, the sum of their radii. [envs, agents, 2]."""
    x, y = offsets(position, bodies)
    # An agent's offset from itself is zero, so it needs no mask: only a divisor that is not.
    distance = (x * x + y * y).sqrt().clamp(min=1e-12)
    overlap = (reach - distance) / margin
    # Softplus. Past ±40 its curved part is below 1e-17, and exp would only make slow subnormal numbers.
    penetration = overlap.relu() + (-overlap.abs().clamp(max=40)).exp().log1p()
    push = (stiffness * margin) * penetration / distance
    return torch.stack([(x * push).sum(2), (y * push).sum(2)], dim=2)


def integrate(state: State, force: Tensor, max_speed: Tensor | None = None) -> State:
    """One step of unit masses. As in mpe2, positions move by the velocity from before the force."""
    velocity = state["velocity"] * (1 - DAMPING) + force * TIME_STEP
    if max_speed is not None:
        speed = velocity.square().sum(2, keepdim=True).sqrt()
        velocity = velocity * (max_speed / torch.maximum(speed, max_speed))
    return {**state, "position": state["position"] + state["velocity"] * TIME_STEP, "velocity": velocity}


def pick(points: Tensor, index: Tensor) -> Tensor:
    """One of [envs, n, 2] for each environment, as [envs, 1, 2]."""
    return points.gather(1, index.view(-1, 1, 1).expand(-1, 1, 2))
