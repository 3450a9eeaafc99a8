"""The numbers of `torch.distributions`' two usual policies, in a form that replays without Python.

torch's own read the device to check their arguments, stop at a NaN before the run can name its source, and sample with
operations that interrupt a compiled loop. As with torch's, each entry has its own log-probability and entropy.
"""

import math

import torch
from torch import Tensor

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def gumbel_noise(like: Tensor) -> Tensor:
    """The largest of logits plus this noise is a sample of their softmax."""
    return -(-torch.rand_like(like).clamp(min=1e-20).log()).log()


class Categorical:
    """A choice along the last axis of `logits`."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        # [choices, rows]: a softmax over a short last axis cannot be vectorised.
        self._log_probs = logits.flatten(0, -2).T.log_softmax(0)

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self) -> Tensor:
        return (self.logits + gumbel_noise(self.logits)).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        chosen = action.flatten() == torch.arange(len(self._log_probs), device=action.device)[:, None]
        return self._sum(self._log_probs * chosen)

    def entropy(self) -> Tensor:
        return -self._sum(self._log_probs.exp() * self._log_probs)

    def kl_divergence(self, other: "Categorical") -> Tensor:
        return self._sum(self._log_probs.exp() * (self._log_probs - other._log_probs))

    def _sum(self, terms: Tensor) -> Tensor:
        return terms.sum(0).view(self.logits.shape[:-1])


class Normal:
    """`scale` broadcasts over `loc`. Gradients pass through a sample."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc, self.scale = loc, scale

    @property
    def mode(self) -> Tensor:
        return self.loc

    def sample(self) -> Tensor:
        return self.loc + self.scale * torch.randn_like(self.loc)

    def log_prob(self, action: Tensor) -> Tensor:
        return -0.5 * ((action - self.loc) / self.scale).square() - self.scale.log() - LOG_SQRT_2PI

    def entropy(self) -> Tensor:
        return (self.scale.log() + LOG_SQRT_2PI + 0.5).expand_as(self.loc)

    def kl_divergence(self, other: "Normal") -> Tensor:
        ratio = (self.scale / other.scale).square()
        return 0.5 * (ratio + ((self.loc - other.loc) / other.scale).square() - 1 - ratio.log())
