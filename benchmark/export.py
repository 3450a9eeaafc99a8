"""`gatherrl export`: a run's policy as policy.pt2, and as ONNX."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gpu_buffers.run import RunError, folder
from gpu_buffers.run.export import save_policy
from gpu_envs.errors import import_extra
from gpu_envs.player import extra_inputs

from .trained import rebuild

TOLERANCE = 1e-5


def export(run: Path, /, onnx: Path | None = None) -> None:
    """Rebuild a run's policy.pt2 from its last checkpoint, for a killed run or a newer torch.

    Args:
        run: a run folder; opening one runs its script.py
        onnx: also write the policy to this .onnx file, after checking it in onnxruntime
    """
    if onnx:
        if onnx.suffix.lower() != ".onnx":
            raise RunError(f"--onnx must name a .onnx file, not {onnx}.")
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx onnxscript onnxruntime", "--onnx")
    rebuilt = rebuild(run)
    if onnx:  # first, so that it works on a run folder that cannot be written to
        model = to_onnx(rebuilt.program)
        difference = require_same_actions(model, rebuilt.program, rebuilt.obs)
        with folder.replacing(onnx) as file:
            file.write(model)
        print(f"Wrote {onnx}. In onnxruntime its actions are within {difference:.1g} of torch's.")
    save_policy(run / folder.POLICY, rebuilt.program)
    print(f"Wrote {run / folder.POLICY}, from step {rebuilt.step:,}.")


def to_onnx(program: Any) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it lacks
    extra = list(extra_inputs(program.module()))
    names: dict[str, Any] = {
        "input_names": ["obs", *extra],
        "output_names": ["action", *(["next_hidden"] if "hidden" in extra else [])],
    }
    with warnings.catch_warnings(action="ignore"):  # of torch's own deprecations; the result is checked
        converted = torch.onnx.export(
            program, dynamic_shapes=({0: "batch"},) * (1 + len(extra)), verbose=False, **names
        )
    assert converted is not None
    model: Any = converted.model_proto
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # the author's paths and source lines
    return model.SerializeToString()


def require_same_actions(model: bytes, program: Any, obs: Tensor) -> float:
    """The largest difference, on observations from training and on mixtures of them, at several batch sizes."""
    import onnxruntime

    runtime, policy = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]), program.module()
    generator, largest = torch.Generator().manual_seed(0), 0.0
    for batch in (obs[:1], obs, obs.gather(0, torch.randint(len(obs), (257, *obs.shape[1:]), generator=generator))):
        inputs = {"obs": batch}
        for name, row in extra_inputs(policy).items():
            noise = 2 * torch.rand(len(batch), *row.shape, generator=generator) - 1
            inputs[name] = noise.to(row.dtype) if row.is_floating_point() else noise > -0.5
        outputs = runtime.run(None, {name: value.numpy() for name, value in inputs.items()})
        for ours, theirs in zip(tree_leaves(policy(*inputs.values())), outputs, strict=True):
            if ours.shape != theirs.shape or not np.allclose(theirs, ours.numpy(), rtol=TOLERANCE, atol=TOLERANCE):
                raise RunError(f"onnxruntime's actions differ from torch's by over {TOLERANCE:g}: nothing was written.")
            largest = max(largest, float(np.abs(theirs - ours.numpy()).max()))
    return largest
