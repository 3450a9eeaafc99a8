"""A pool of the learner's earlier policies, drawn by prioritised fictitious self-play (Vinyals et al., 2019)."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

from gpu_envs.player import extra_inputs

from ..messages.errors import RunError, first_line
from ..networks.distributions import sampling

MOST_SLOTS, SNAPSHOTS, DRAWS = 16, 64, 1024
# Of the slots: those that have the newest policy.
CURRENT_SHARE = 0.25


def slots_of(num_envs: int, sides: int) -> tuple[Tensor, Tensor]:
    """Each environment's slot, and the side that learns in each slot. It is -1 in those of the newest policy."""
    count = min(max(MOST_SLOTS, 2 * sides), num_envs)
    past = max(count - int(CURRENT_SHARE * count), min(sides, count))
    return torch.arange(num_envs) % count, torch.where(torch.arange(count) < past, torch.arange(count) % sides, -1)


def priorities(returns: Tensor) -> Tensor:
    """w(1 − w) from the learner's mean return against each snapshot. One that it has not met has NaN, and the most.

    A task need not have a winner, so in place of a win rate w is the rank of that return, as a share.
    """
    rank = ((returns[:, None] > returns).double().sum(1) + 0.5) / len(returns)
    return torch.where(returns.isnan(), 0.25, rank * (1 - rank))


class StackedPolicy:
    """Several sets of a policy's weights, run as one product for each layer. Row r is played by set r mod `count`."""

    def __init__(self, policy: nn.Module, count: int, obs: Tensor) -> None:
        model, self.extra_inputs = copy.deepcopy(policy).eval().requires_grad_(False), extra_inputs(policy)
        self.weights = {
            name: torch.stack([x] * count) for name, x in model.state_dict().items() if x.is_floating_point()
        }
        rows = torch.arange(-(-len(obs) // count) * count, device=obs.device).clamp(max=len(obs) - 1)

        def one(weights: dict[str, Tensor], inputs: list[Tensor]) -> Any:
            return torch.func.functional_call(model, weights, tuple(inputs), tie_weights=False)

        def every(weights: list[Tensor], inputs: list[Tensor]) -> Any:
            dealt = [x.index_select(0, rows).unflatten(0, (-1, count)).transpose(0, 1).contiguous() for x in inputs]
            outputs = torch.vmap(one, randomness="different")(dict(zip(self.weights, weights, strict=True)), dealt)
            return tree_map(lambda x: x.transpose(0, 1).flatten(0, 1)[: len(obs)], outputs)

        example = [obs, *(x.to(obs.device).expand(len(obs), *x.shape).clone() for x in self.extra_inputs.values())]
        try:
            with sampling(), torch.no_grad():
                self.program = make_fx(every)([*self.weights.values()], example)
        except RuntimeError as error:
            raise RunError(f"A pool runs the policy under torch.vmap, which fails: {first_line(error)}") from None

    def __call__(self, *inputs: Tensor) -> Any:
        return self.program([*self.weights.values()], [*inputs])


class Pool:
    """It holds `SNAPSHOTS` policies from equal stretches of the budget, and deals them to the slots of `stacked`."""

    def __init__(self, policy: nn.Module, obs: Tensor, results: Tensor, sides: int) -> None:
        """`results` is that of an `Opposed`."""
        self.policy, self.results = policy, results
        self.slot, self.side = slots_of(len(obs), sides)
        self.stacked = StackedPolicy(policy, len(self.side), obs)
        self.snapshots = {name: x.new_zeros(SNAPSHOTS, *x.shape[1:]) for name, x in self.stacked.weights.items()}
        self.taken, self.playing = torch.zeros((), dtype=torch.int64), torch.zeros_like(self.side)
        self.totals = torch.zeros(sides, SNAPSHOTS, 2, dtype=torch.float64)  # rewards and episodes, which fade

    def take_snapshot(self) -> None:
        place, now = int(self.taken) % SNAPSHOTS, self.policy.state_dict()
        for name, kept in self.snapshots.items():
            kept[place] = now[name]
        self.totals[:, place] = 0
        self.taken += 1

    def deal(self) -> None:
        """New opponents, once the environments have played two episodes each against the last."""
        results, past = self.results.cpu(), self.side >= 0
        if results[:, 1].mean() >= 2:
            where, by_slot = (self.side[past], self.playing[past]), results.new_zeros(len(past), 2)
            self.totals[where] /= 2  # the learner has changed since
            self.totals.index_put_(where, by_slot.index_add(0, self.slot, results)[past], accumulate=True)
            self.results.zero_()
            rewards, episodes = self.totals[:, : int(self.taken)].unbind(2)
            chances = torch.stack(
                [priorities(each) for each in (rewards / episodes).masked_fill(episodes == 0, torch.nan)]
            )
            self.playing.copy_(torch.multinomial(chances[self.side], 1)[:, 0])
        now = self.policy.state_dict()
        for name, weights in self.stacked.weights.items():
            weights.copy_(self.snapshots[name][self.playing])
            weights[int(past.sum()) :] = now[name]

    def tensors(self) -> dict[str, Tensor]:
        counts = {"taken": self.taken, "playing": self.playing, "totals": self.totals}
        weights = {"snapshots": self.snapshots, "stacked": self.stacked.weights}
        return counts | {f"{group}.{name}": x for group, each in weights.items() for name, x in each.items()}
