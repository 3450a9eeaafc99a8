"""Adam as a plain function of gradients, so that a whole update compiles to one graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Adam:
    """The numbers of `torch.optim.Adam`, whose `step` breaks a compiled graph and whose import takes seconds.

    `learning_rate` is a tensor: change it in place, and a captured graph sees the change. Given as a tensor, it
    broadcasts over every parameter, so that stacked networks can each have their own.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        self.parameters = list(parameters)
        self.betas, self.eps = betas, eps
        self.learning_rate = torch.as_tensor(
            learning_rate, dtype=torch.float32, device=self.parameters[0].device
        ).clone()
        self._steps = self.learning_rate.new_zeros((), dtype=torch.int64)
        self._means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self.parameters]

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """The gradient for each of this optimiser's parameters. No `.grad` is touched, here or elsewhere."""
        return list(torch.autograd.grad(loss, self.parameters))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        """Update the parameters, given a gradient for each."""
        beta1, beta2 = self.betas
        steps = self._steps.add_(1).float()
        if torch.compiler.is_compiling() or steps.is_meta or self.learning_rate.dim():
            step_size, correction = self.learning_rate / (1 - beta1**steps), (1 - beta2**steps).rsqrt()
            for parameter, gradient, mean, square in zip(
                self.parameters, gradients, self._means, self._squares, strict=True
            ):
                mean.lerp_(gradient, 1 - beta1)
                square.lerp_(gradient * gradient, 1 - beta2)
                parameter.sub_(step_size * mean / (square.sqrt() * correction + self.eps))
        else:
            # The kernel behind torch.optim.Adam(fused=True).
            torch._fused_adam_(
                self.parameters,
                [gradient.contiguous() for gradient in gradients],
                self._means,
                self._squares,
                [],
                [steps] * len(self.parameters),
                lr=self.learning_rate,
                beta1=beta1,
                beta2=beta2,
                weight_decay=0.0,
                eps=self.eps,
                amsgrad=False,
                maximize=False,
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "learning_rate": self.learning_rate,
            "steps": self._steps,
            "means": self._means,
            "squares": self._squares,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.learning_rate.copy_(state["learning_rate"])
        self._steps.copy_(state["steps"])
        for own, saved in zip(self._means + self._squares, state["means"] + state["squares"], strict=True):
            own.copy_(saved)
