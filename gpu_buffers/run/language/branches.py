"""Attention for generation: replies share their prompts' keys, and each branch keeps its own later ones.

A mask over one cache for the whole tree would make every reply attend to all the others' tokens, and copy the cache
in each step. Here the work grows with a reply's own length.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .loading import import_extra

NAME = "gatherrl_branches"
_current: contextvars.ContextVar["Branches"] = contextvars.ContextVar(NAME)


class Branches:
    """`cache` is transformers', after a pass over the prompts. `hidden` is [ends of prompts, their nodes]."""

    def __init__(self, cache: Any, hidden: Tensor, most_branches: int, most_tokens: int) -> None:
        self.shared = [(layer.keys[0], layer.values[0]) for layer in cache.layers]  # [heads, nodes, width]
        self.own = [[x.new_empty(len(x), most_branches, most_tokens, x.shape[2]) for x in kv] for kv in self.shared]
        self.hidden, self.length = hidden, 0

    def follow(self, parents: Sequence[int]) -> None:
        """Branch i goes on from branch `parents[i]`, and gains a token. Only those that change place are copied."""
        self.hidden = self.hidden[list(parents)]
        if self.length and (moved := [(i, parent) for i, parent in enumerate(parents) if i != parent]):
            targets, sources = torch.tensor(moved, device=self.hidden.device).T
            for kept in (x[:, :, : self.length] for kv in self.own for x in kv):
                kept[:, targets] = kept[:, sources]
        self.length += 1

    @contextlib.contextmanager
    def attending(self, config: Any) -> Iterator[None]:
        """Inside it, the model takes one token for each branch, as one sequence."""
        import_extra("transformers").AttentionInterface.register(NAME, attend)
        usual, config._attn_implementation = config._attn_implementation, NAME
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            config._attn_implementation = usual


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float | None = None, **__: Any
) -> tuple[Tensor, None]:
    """Each is [1, heads, branches, width]. Several heads of queries may share one of keys."""
    branches, (_, heads, count, width) = _current.get(), key.shape  # type: ignore[assignment]
    shared_keys, shared_values = branches.shared[module.layer_idx]
    keys, values = (x[:, :count, : branches.length] for x in branches.own[module.layer_idx])
    keys[:, :, -1], values[:, :, -1] = key[0], value[0]
    query = (query[0] * (scaling or width**-0.5)).view(heads, -1, count, width).transpose(1, 2).to(keys.dtype)
    to_prompts = (query.flatten(1, 2) @ shared_keys.mT).unflatten(1, (count, -1))
    to_own = torch.stack([each @ own.mT for each, own in zip(query, keys, strict=True)])  # a batch would be copied
    scores = torch.cat([to_prompts.masked_fill_(branches.hidden[:, None], -torch.inf), to_own], 3)
    of_prompts, of_own = (
        scores.softmax(3, torch.float32).to(keys.dtype).split([len(shared_keys[0]), branches.length], 3)
    )
    mixed = (of_prompts.flatten(1, 2) @ shared_values).unflatten(1, (count, -1))
    mixed += torch.stack([each @ own for each, own in zip(of_own, values, strict=True)])
    return mixed.transpose(0, 1).flatten(1, 2)[None], None


def places_for(parents: Sequence[int]) -> list[int]:
    """For new branches with those parents. One child of each stays in its parent's place, if that is still in use."""
    heirs = {parent: child for child, parent in enumerate(parents) if parent < len(parents)}
    free = (place for place in range(len(parents)) if place not in heirs)
    return [parent if heirs.get(parent) == child else next(free) for child, parent in enumerate(parents)]
