"""Running means and variances. They are kept in float64, since a count passes float32's 2**24 in minutes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

LARGEST, TINY = 10, 1e-60


class RunningMoments(nn.Module):
    """The `mean` and `variance` of every row seen so far. `shape` is a row's."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance = nn.Buffer(torch.ones(shape, dtype=torch.float64))
        self.floor = nn.Buffer(torch.tensor(TINY, dtype=torch.float64))
        """Added to the variance. Anything larger would be a unit, and would drown readings in smaller ones."""

    def update(self, rows: Tensor) -> None:
        """Take in [batch, *shape]."""
        self._merge(rows, dim=0, keepdim=False)

    def scale(self, x: Tensor) -> Tensor:
        """Divided by the standard deviation, and clipped to ±10. An infinity stays, to be reported."""
        x = (x * (self.variance + self.floor).rsqrt()).float()
        return torch.where(x.isinf(), x, x.clamp(-LARGEST, LARGEST))

    def standardise(self, rows: Tensor, learn: bool = False) -> Tensor:
        """[batch, *shape], less the mean and then scaled. With `learn`, the moments take these rows in first."""
        rows = self._arranged(rows)
        if learn:
            self.update(rows)
        return self.scale(rows.double() - self.mean)

    def or_mean(self, obs: Tensor, alive: Tensor | None) -> Tensor:
        """[batch, agents, obs], with the mean in place of whatever the agents that are out read."""
        if alive is None:
            return obs
        return torch.where(alive[..., None], obs, self.mean.view(-1, obs.shape[-1]).to(obs.dtype))

    def _arranged(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, *self.mean.shape)

    def _merge(self, x: Tensor, dim: int, keepdim: bool) -> None:
        share = x.shape[dim] / self.count.add_(x.shape[dim])
        mean = x.double().mean(dim, keepdim)
        variance = (x.double() - mean).square().mean(dim, keepdim)
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)


class RewardScale(RunningMoments):
    """Takes the units out of rewards, as SimbaV2 does (arXiv:2502.15280). `like` is a step's, [environments, ...].

    The scale is the deviation of the discounted return, or a fifth of the largest so far if that is more. Values then
    stay within about ±5. Unless it is `on`, rewards stay as they are.
    """

    def __init__(self, like: Tensor, gamma: float, on: bool = True) -> None:
        super().__init__(*like.shape[1:])
        self.gamma, self.on, self.largest = gamma, on, nn.Buffer(torch.zeros_like(self.mean))
        self.returns = nn.Buffer(torch.zeros_like(like), persistent=False)
        """Of each episode so far. `run.restore` saves them with the episodes."""
        self.to(like.device)

    def observe(self, reward: Tensor, done: Tensor) -> None:
        """Take in a step of every environment."""
        if self.on:
            self.update(self.returns.mul_(self.gamma).add_(reward))
            self.largest.copy_(torch.maximum(self.largest, self.returns.abs().amax(0)))
            self.returns.masked_fill_(done.view(-1, *[1] * self.mean.dim()), 0.0)

    def observe_episodes(self, reward: Tensor, done: Tensor) -> None:
        """Take in whole episodes, end to end. Each round doubles the steps that a return has summed."""
        returns, weight = reward.double(), self.gamma * (~done).roll(1).double()
        for reach in (2**power for power in range(len(reward).bit_length() if self.on else 0)):
            returns, weight = returns + weight * returns.roll(reach), weight * weight.roll(reach)
        if self.on:
            self.update(returns)
            self.largest.copy_(torch.maximum(self.largest, returns.abs().max()))

    def forward(self, reward: Tensor) -> Tensor:
        """Raw rewards, [batch, ...], in today's scale."""
        variance = torch.maximum(self.variance, (self.largest / 5).square())
        return reward * (variance + self.floor).rsqrt().float() if self.on else reward


class StackedMoments(RunningMoments):
    """Separate moments for each of `count` stacked networks, whose inputs are [count, size, batch].

    `standardise` gives that from rows, of which each network has an equal stretch.
    """

    def __init__(self, count: int, size: int) -> None:
        super().__init__(count, size, 1)
        self.count = nn.Buffer(torch.zeros(count, 1, 1, dtype=torch.float64))
        self.floor = nn.Buffer(torch.full_like(self.count, TINY))

    def update(self, rows: Tensor) -> None:
        """Take in [count, size, batch]."""
        self._merge(rows, dim=2, keepdim=True)

    def _arranged(self, rows: Tensor) -> Tensor:
        return rows.reshape(len(self.mean), -1, self.mean.shape[1]).mT


class AgentMoments(RunningMoments):
    """For a row from every agent. Those are many, so they stay in float32."""

    def update(self, rows: Tensor, alive: Tensor | None = None) -> None:
        """Take in [rows, size]. Only those of living agents count."""
        count = rows.shape[0] if alive is None else alive.sum().clamp(min=1)

        def average(x: Tensor) -> Tensor:
            return x.mean(0) if alive is None else torch.where(alive.flatten()[:, None], x, 0.0).sum(0) / count

        share, mean = count / self.count.add_(count), average(rows)
        self.variance.lerp_(average((rows - mean).square()) + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean.double(), share)

    def scale(self, x: Tensor) -> Tensor:
        """By the deviation. Once that is under a tenth of the mean, the mean takes over: a constant becomes 1."""
        deviation, size = self.variance.sqrt(), self.mean.abs()
        variance = torch.maximum(self.variance, (size - 9 * deviation).clamp(min=0).square())
        return x * (variance + self._padding(variance)).rsqrt().float()

    def standardise(self, rows: Tensor, learn: bool = False) -> Tensor:
        """[..., size], less the mean, divided by the deviation and clipped to ±10."""
        if learn:
            self.update(self._arranged(rows.float()))
        variance = self.variance + self._padding(self.variance + self.mean.square())
        return ((rows.float() - self.mean.float()) * variance.rsqrt().float()).clamp(-LARGEST, LARGEST)

    def _padding(self, square: Tensor) -> Tensor:
        """For a variance, so that its root's inverse fits float32."""
        return square.clamp(max=100 * self.floor).clamp(min=1e-30)


class TeamMoments:
    """Of a number that each agent has, over its team. `teams` is one-hot, [agents, teams]."""

    def __init__(self, teams: Tensor, average: Callable[[list[Tensor]], list[Tensor]] = list) -> None:
        self.teams, self.average = teams, average
        self.sums = teams.new_zeros(3, len(teams), dtype=torch.float64)
        """Each agent's count, sum and sum of squares: what a checkpoint holds. `average` joins those of the ranks."""

    def update(self, x: Tensor) -> None:
        """Take in [rows, agents]."""
        self.sums.add_(torch.stack([torch.ones_like(x := x.double()), x, x * x]).sum(1))

    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        """Those of each agent's team, [agents]."""
        count, total, squares = self.average([self.sums])[0] @ self.teams.double() @ self.teams.double().T
        mean = total / count.clamp(min=1)
        return mean.float(), (squares / count.clamp(min=1) - mean.square()).clamp(min=1e-30).float()
