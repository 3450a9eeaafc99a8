"""The numbers of `torch.distributions`' two usual policies, in a form that replays without Python.

torch's own read the device to check their arguments, stop at a NaN before the run can name its source, and sample with
operations that interrupt a compiled loop. As with torch's, each entry has its own log-probability and entropy.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_sampling: list[list[bool]] = []


def gumbel_noise(like: Tensor) -> Tensor:
    """The largest of logits plus this noise is a sample of their softmax."""
    return -(-torch.rand_like(like).clamp(min=1e-20).log()).log()


@contextlib.contextmanager
def sampling() -> Iterator[list[bool]]:
    """Inside it a distribution's `mode` is a sample, so a policy draws its actions. The list says whether one has."""
    _sampling.append([])
    try:
        yield _sampling[-1]
    finally:
        _sampling.pop()


def drawn(distribution: "Categorical | Normal") -> Tensor:
    _sampling[-1][:] = [True]
    return distribution.sample()


class Categorical:
    """A choice along the last axis of `logits`."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self._log_probs = logits.movedim(-1, 0).log_softmax(0)  # a softmax over a short last axis is not vectorised

    @property
    def mode(self) -> Tensor:
        """The most likely action."""
        return drawn(self) if _sampling else self.logits.argmax(-1)

    def sample(self) -> Tensor:
        """One action, drawn with torch's default generator."""
        return (self.logits + gumbel_noise(self.logits)).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        """One for each entry of the action."""
        choices = torch.arange(len(self._log_probs), device=action.device).view(-1, *[1] * action.dim())
        return (self._log_probs * (action == choices)).sum(0)

    def entropy(self) -> Tensor:
        """One for each entry of an action."""
        return -(self._log_probs.exp() * self._log_probs).sum(0)

    def kl_divergence(self, other: Self) -> Tensor:
        """KL(self ‖ other), for each entry."""
        return (self._log_probs.exp() * (self._log_probs - other._log_probs)).sum(0)

    def detach(self) -> "Categorical":
        """The same distribution, with no gradient."""
        return Categorical(self.logits.detach())


class Normal:
    """`scale` broadcasts over `loc`. Gradients pass through a sample."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc, self.scale = loc, scale

    @property
    def mode(self) -> Tensor:
        """The most likely action."""
        return drawn(self) if _sampling else self.loc

    def sample(self) -> Tensor:
        """One action, drawn with torch's default generator."""
        return self.loc + self.scale * torch.randn_like(self.loc)

    def log_prob(self, action: Tensor) -> Tensor:
        """One for each entry of the action."""
        return -0.5 * ((action - self.loc) / self.scale).square() - self.scale.log() - LOG_SQRT_2PI

    def entropy(self) -> Tensor:
        """One for each entry of an action."""
        return (self.scale.log() + LOG_SQRT_2PI + 0.5).expand_as(self.loc)

    def kl_divergence(self, other: Self) -> Tensor:
        """KL(self ‖ other), for each entry."""
        ratio = (self.scale / other.scale).square()
        return 0.5 * (ratio + ((self.loc - other.loc) / other.scale).square() - 1 - ratio.log())

    def detach(self) -> "Normal":
        """The same distribution, with no gradient."""
        return Normal(self.loc.detach(), self.scale.detach())
