"""policy.pt2: the deterministic policy as a file that torch alone can run."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..sources import trusted_code
from . import folder


def export_policy(policy: nn.Module, obs: Tensor) -> Any:
    """A CPU program for any batch size, from observations shaped like a row of `obs`.

    `policy.extra_inputs`, if there is one, has a row of each further argument of `forward`.
    """
    # Batch 1 would be taken as fixed, and a slice of `obs` would drag its whole base into the file.
    rows = [obs[0], *getattr(policy, "extra_inputs", {}).values()]
    example = tuple(torch.zeros(2, *row.shape, dtype=row.dtype) for row in rows)
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    name_inputs(policy)
    program = torch.export.export(policy, example, dynamic_shapes=({0: torch.export.Dim("batch")},) * len(rows))
    for node in list(program.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)  # a cast's input may be of any dtype, and on any device
        node.meta.pop("stack_trace", None)  # the author's paths and source lines
    program.graph_module.recompile()
    return program


def name_inputs(policy: nn.Module) -> None:
    """A program's inputs are named as `forward`'s are. Those of a `forward(obs, *further)` get their own names."""
    forward, kinds = policy.forward, inspect.Parameter
    if any(each.kind == kinds.VAR_POSITIONAL for each in inspect.signature(forward).parameters.values()):
        named: Any = lambda *inputs: forward(*inputs)  # noqa: E731
        names = "obs", *getattr(policy, "extra_inputs", {})
        named.__signature__ = inspect.Signature([kinds(name, kinds.POSITIONAL_OR_KEYWORD) for name in names])
        policy.forward = named


def save_policy(path: Path, program: Any) -> None:
    with folder.replacing(path) as file:
        torch.export.save(program, file)
    trusted_code.remember(path.read_bytes())
