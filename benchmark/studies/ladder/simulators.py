"""A small, a medium and a large simulator as a `CompiledEnv`, and the forms of them that are not built in."""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gpu_envs import BatchedEnv, CompiledEnv, State

DAYS, LEAD, LOT, LOTS, SHELF = 364, 3, 5.0, 5, 60.0


class CartPole(CompiledEnv):
    max_episode_steps = 500

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2)

    def reset(self) -> None:
        self.state = np.zeros(4)
        for index in range(4):
            self.state[index] = self.np_random.uniform(-0.05, 0.05)

    def step(self, action: int) -> tuple[float, bool]:
        x, speed, angle, spin = self.state
        sin, cos = math.sin(angle), math.cos(angle)
        push = ((10.0 if action == 1 else -10.0) + 0.05 * spin * spin * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        x, speed = x + 0.02 * speed, speed + 0.02 * (push - 0.05 * turn * cos / 1.1)
        angle, spin = angle + 0.02 * spin, spin + 0.02 * turn
        self.state = np.array([x, speed, angle, spin])
        return 1.0, bool(abs(x) > 2.4 or abs(angle) > math.pi / 15)

    def observe(self, obs: np.ndarray) -> None:
        for index in range(4):
            obs[index] = self.state[index]


class NumpyCartPoles(gymnasium.vector.VectorEnv):
    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
        self.single_observation_space, self.single_action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2)
        self.state, self.time = np.zeros((4, num_envs), np.float32), np.zeros(num_envs, int)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        rows = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        self.state[:, rows], self.time[rows] = self.np_random.uniform(-0.05, 0.05, (4, len(rows))), 0
        return self.state.T, {}

    def step(self, actions: Any) -> Any:
        x, speed, angle, spin = self.state
        sin, cos = np.sin(angle), np.cos(angle)
        push = (20 * actions.astype(np.float32) - 10 + 0.05 * spin * spin * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        self.state += 0.02 * np.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn])
        self.time += 1
        return self.state.T, np.ones(self.num_envs), (abs(x) > 2.4) | (abs(angle) > math.pi / 15), self.time >= 500, {}


def mean_demand(products: int) -> np.ndarray:
    day, product = np.ogrid[:DAYS, :products]
    return (6 + 3 * np.sin(2 * np.pi * (day / DAYS + product / products))) * (1 + 0.4 * (day % 7 > 4))


def shop_spaces(products: int) -> tuple[spaces.Box, spaces.MultiDiscrete]:
    return spaces.Box(0, np.inf, (products, LEAD + 2)), spaces.MultiDiscrete([LOTS] * products)


class Shop(CompiledEnv):
    """Order lots of each product, which take days to arrive. Demand follows a table, and shelves are limited."""

    max_episode_steps = 90

    def __init__(self, products: int = 16, noise: float = 0.3) -> None:
        self.observation_space, self.action_space = shop_spaces(products)
        self.products, self.noise, self.demand = products, noise, mean_demand(products)

    def reset(self) -> None:
        self.day = self.np_random.integers(DAYS)
        self.stock = np.full(self.products, 20.0)
        self.ordered = np.zeros((self.products, LEAD))

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        profit = 0.0
        for product in range(self.products):
            stock = min(self.stock[product] + self.ordered[product, 0], SHELF)
            for day in range(LEAD - 1):
                self.ordered[product, day] = self.ordered[product, day + 1]
            self.ordered[product, LEAD - 1] = LOT * action[product]
            wanted = self.demand[self.day, product] * (1 + self.noise * self.np_random.uniform(-1, 1))
            sold = min(stock, wanted)
            self.stock[product] = stock - sold
            profit += 3 * sold - 0.1 * self.stock[product]
            if action[product] > 0:
                profit -= 2 + LOT * action[product]
        self.day = (self.day + 1) % DAYS
        return profit, False

    def observe(self, obs: np.ndarray) -> None:
        for product in range(self.products):
            obs[product, 0], obs[product, 1] = self.stock[product], self.demand[self.day, product]
            for day in range(LEAD):
                obs[product, 2 + day] = self.ordered[product, day]

    def action_mask(self, allowed: np.ndarray) -> None:
        for product in range(self.products):
            for lots in range(1, LOTS):
                allowed[product, lots] = self.stock[product] + LOT * lots <= SHELF


class Shops(BatchedEnv):
    def __init__(self, num_envs: int, device: Any = "cpu", products: int = 16, noise: float = 0.3) -> None:
        super().__init__(num_envs, device, *shop_spaces(products), max_episode_steps=90)
        self.noise, self.demand = noise, torch.tensor(mean_demand(products), dtype=torch.float32, device=device)
        self.room = SHELF - LOT * torch.arange(LOTS, device=device)

    def initial_state(self) -> State:
        stock = self.demand.new_full((self.num_envs, self.demand.shape[1]), 20.0)
        day = torch.randint(DAYS, (self.num_envs,), device=self.device)
        return {"day": day, "stock": stock, "ordered": stock.new_zeros(*stock.shape, LEAD)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        stock, order = (state["stock"] + state["ordered"][..., 0]).clamp(max=SHELF), LOT * action
        sold = torch.minimum(stock, self.demand[state["day"]] * (1 + self.noise * (2 * torch.rand_like(stock) - 1)))
        profit = (3 * sold - 0.1 * (stock - sold) - 2 * (action > 0) - order).sum(1)
        ordered = torch.cat([state["ordered"][..., 1:], order[..., None]], 2)
        return {"day": (state["day"] + 1) % DAYS, "stock": stock - sold, "ordered": ordered}, profit, state["day"] < 0

    def observe(self, state: State) -> Tensor:
        return torch.cat([state["stock"][..., None], self.demand[state["day"]][..., None], state["ordered"]], 2)

    def info(self, state: State) -> dict[str, Tensor]:
        return {"action_mask": state["stock"][..., None] <= self.room}


class Spread(CompiledEnv):
    """mpe2's simple_spread."""

    max_episode_steps = 25

    def __init__(self, N: int = 24) -> None:
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (6 * N,)), spaces.Discrete(5)
        self.agents, self.N = [f"agent_{i}" for i in range(N)], N

    def reset(self) -> None:
        self.position = np.zeros((self.N, 2))
        self.velocity = np.zeros((self.N, 2))
        self.landmarks = np.zeros((self.N, 2))
        for i in range(self.N):
            for axis in range(2):
                self.position[i, axis] = self.np_random.uniform(-1, 1)
                self.landmarks[i, axis] = self.np_random.uniform(-1, 1)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, bool]:
        force = np.zeros((self.N, 2))
        reward = np.zeros(self.N)
        for i in range(self.N):
            push_x, push_y = 5.0 * (0, -1, 1, 0, 0)[action[i]], 5.0 * (0, 0, 0, -1, 1)[action[i]]
            for j in range(self.N):
                x, y = self.position[i, 0] - self.position[j, 0], self.position[i, 1] - self.position[j, 1]
                if i != j and x * x + y * y < 0.34**2:
                    distance = math.sqrt(x * x + y * y)
                    overlap = (0.3 - distance) / 1e-3
                    push = 0.1 * (overlap if overlap > 30 else math.log1p(math.exp(overlap)))
                    push_x, push_y = push_x + push * x / distance, push_y + push * y / distance
            force[i, 0], force[i, 1] = push_x, push_y
        for i in range(self.N):
            for axis in range(2):
                self.position[i, axis] += 0.1 * self.velocity[i, axis]
                self.velocity[i, axis] = 0.75 * self.velocity[i, axis] + 0.1 * force[i, axis]
        gaps = 0.0
        for i in range(self.N):
            nearest = math.inf
            for j in range(self.N):
                nearest = min(nearest, squared_distance(self.landmarks, i, self.position, j))
                if i != j and squared_distance(self.position, i, self.position, j) < 0.3**2:
                    reward[i] -= 0.5
            gaps += math.sqrt(nearest)
        for i in range(self.N):
            reward[i] -= 0.5 * gaps
        return reward, False

    def observe(self, obs: np.ndarray) -> None:
        for i in range(self.N):
            for axis in range(2):
                own = self.position[i, axis]
                obs[i, axis], obs[i, 2 + axis] = self.velocity[i, axis], own
                for j in range(self.N):
                    obs[i, 4 + 2 * j + axis] = self.landmarks[j, axis] - own
                    if i != j:
                        obs[i, 4 + 2 * (self.N + j - (j > i)) + axis] = self.position[j, axis] - own

    def copy_from(self, original: Any) -> None:
        agents, landmarks = original.world.agents, original.world.landmarks
        self.position, self.landmarks = (np.array([each.state.p_pos for each in x]) for x in (agents, landmarks))
        self.velocity = np.array([agent.state.p_vel for agent in agents])


def squared_distance(a: np.ndarray, i: int, b: np.ndarray, j: int) -> float:
    return (a[i, 0] - b[j, 0]) ** 2 + (a[i, 1] - b[j, 1]) ** 2
