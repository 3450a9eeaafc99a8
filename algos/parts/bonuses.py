"""Bonuses for novelty.

Each is made as `Bonus(obs_size, choices, num_envs, hidden)`, where `choices` is the number of the actor's outputs. It
has two methods, over normalised observations [batch, obs_size] and actions in their space's shape. `reward` gets one
step of every environment, and gives [environments]. `loss` gets a minibatch, and gives a number that trains every
parameter that requires gradients. One that remembers its episode also has `end_episodes`, which a run calls when it
resumes with new episodes.
"""

from typing import Any

import torch
from torch import Tensor, nn

EMBEDDING = 32


def mlp(inputs: int, hidden: int, outputs: int, output_gain: float = 1.0) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def as_vector(action: Tensor, size: int) -> Tensor:
    """[batch, size]: each discrete entry one-hot, and continuous ones clipped as the environment got them."""
    action = action.reshape(len(action), -1)
    if action.is_floating_point():
        return action.clamp(-1, 1)
    return (action[..., None] == torch.arange(size // action.shape[1], device=action.device)).flatten(1).float()


def inverse_loss(guess: Tensor, action: Tensor) -> Tensor:
    """The cross-entropy of discrete actions, or the squared error of continuous ones, summed over entries."""
    target = as_vector(action, guess.shape[1])
    if action.is_floating_point():
        return (guess - target).square().sum(1).mean()
    log_probs = guess.unflatten(1, (action[0].numel(), -1)).log_softmax(2)
    return -(target * log_probs.flatten(1)).sum(1).mean()


class RND(nn.Module):
    """How badly one network predicts another, random one.

    Burda et al., "Exploration by Random Network Distillation" (2018), arXiv:1810.12894.
    """

    def __init__(self, obs_size: int, choices: int, num_envs: int, hidden: int) -> None:
        super().__init__()
        self.target = mlp(obs_size, hidden, EMBEDDING).requires_grad_(False)
        self.predictor = mlp(obs_size, hidden, EMBEDDING)

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor) -> Tensor:
        return (self.predictor(next_obs) - self.target(next_obs)).square().mean(1)

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return (self.predictor(next_obs) - self.target(next_obs)).square().mean()


class ICM(nn.Module):
    """How badly the next embedding is predicted, in an embedding that learns to tell the action.

    Pathak et al., "Curiosity-driven Exploration by Self-supervised Prediction" (2017), arXiv:1705.05363.
    """

    def __init__(self, obs_size: int, choices: int, num_envs: int, hidden: int) -> None:
        super().__init__()
        self.choices, self.encoder = choices, mlp(obs_size, hidden, EMBEDDING)
        self.inverse = mlp(2 * EMBEDDING, hidden, choices, output_gain=0.01)
        self.dynamics = mlp(EMBEDDING + choices, hidden, EMBEDDING)

    def error(self, before: Tensor, action: Tensor, after: Tensor) -> Tensor:
        return (self.dynamics(torch.cat([before, as_vector(action, self.choices)], dim=1)) - after).square().mean(1)

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor) -> Tensor:
        return self.error(self.encoder(obs), action, self.encoder(next_obs))

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        before, after = self.encoder(obs), self.encoder(next_obs)
        guess = self.inverse(torch.cat([before, after], dim=1))
        return self.error(before.detach(), action, after.detach()).mean() + inverse_loss(guess, action)


class RE3(nn.Module):
    """The distance to the third nearest of 1,024 recent states, in a random embedding.

    Seo et al., "State Entropy Maximization with Random Encoders for Efficient Exploration" (2021), arXiv:2102.09430.
    """

    def __init__(self, obs_size: int, choices: int, num_envs: int, hidden: int) -> None:
        super().__init__()
        self.encoder = mlp(obs_size, hidden, EMBEDDING).requires_grad_(False)
        self.memory = nn.Buffer(torch.zeros(1024, EMBEDDING))

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor) -> Tensor:
        here = self.encoder(next_obs)
        squares = torch.addmm(self.memory.square().sum(1), here, self.memory.T, alpha=-2)
        third = squares.topk(3, largest=False).values[:, 2] + here.square().sum(1)
        # Only a few enter at each step, so that the memory spans many steps.
        entering = here[torch.randint(len(here), (min(len(here), 8),), device=here.device)]
        self.memory.copy_(torch.cat([self.memory[len(entering) :], entering]))
        return third.clamp(min=0).sqrt().log1p()

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return obs.new_zeros(())


class E3B(nn.Module):
    """How far the embedding lies outside the ellipse of this episode's earlier ones. It learns to tell the action.

    Henaff et al., "Exploration via Elliptical Episodic Bonuses" (2022), arXiv:2210.05805.
    """

    def __init__(self, obs_size: int, choices: int, num_envs: int, hidden: int) -> None:
        super().__init__()
        self.encoder = mlp(obs_size, hidden, EMBEDDING)
        self.inverse = mlp(2 * EMBEDDING, hidden, choices, output_gain=0.01)
        self.empty = nn.Buffer(torch.eye(EMBEDDING) / 0.1)  # the inverse of a ridge of 0.1
        self.precision = nn.Buffer(self.empty.repeat(num_envs, 1, 1))

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor) -> Tensor:
        here = nn.functional.normalize(self.encoder(next_obs), dim=1)
        pull = (self.precision * here[:, None]).sum(2)
        bonus = (pull * here).sum(1)
        updated = self.precision - pull[:, :, None] * (pull / (1 + bonus[:, None]))[:, None]  # Sherman and Morrison
        self.precision.copy_(torch.where(done[:, None, None], self.empty, updated))
        return bonus

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return inverse_loss(self.inverse(torch.cat([self.encoder(obs), self.encoder(next_obs)], dim=1)), action)

    def end_episodes(self) -> None:
        self.precision.copy_(self.empty)


BONUSES: dict[str, Any] = {"rnd": RND, "icm": ICM, "re3": RE3, "e3b": E3B}
