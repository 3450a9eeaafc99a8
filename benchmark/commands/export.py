"""`gatherrl export`: a run's policy as policy.pt2, and as ONNX."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gpu_buffers.run import RunError
from gpu_buffers.run.sources import trusted_code
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.export import save_policy
from gpu_buffers.run.store.kept_policies import file_of
from gpu_envs.errors import import_extra
from gpu_envs.player import extra_inputs

from .hub import is_remote, local_run
from .trained import is_language_run, language_policy, rebuild

TOLERANCE = 1e-5


def export(
    run: str,
    /,
    onnx: Path | None = None,
    to: Path | None = None,
    trust: bool = False,
    checkpoint: str = "last",
    sample: bool = False,
    probabilities: bool = False,
) -> None:
    """Rebuild a run's policy.pt2 from a checkpoint, or a language model's adapter, for a killed run or a newer torch.

    Args:
        run: a run folder, or hf://user/repo
        onnx: also write the policy to this .onnx file, after checking it in onnxruntime
        to: the .pt2 file to write; by default the run's own, or for a run from the Hub policy.pt2 in this folder
        trust: run the code of someone else's run, now and from now on
        checkpoint: last, best, best-TEAM, or a step that --keep-checkpoints kept; best goes to policy-best.pt2
        sample: draw each action from the policy's distribution; it goes to policy-sampled.pt2
        probabilities: give each move's probability in a turn-based game; it goes to policy-probabilities.pt2
    """
    name = folder.POLICY if checkpoint == "last" else f"policy-{Path(file_of(checkpoint)).stem}.pt2"
    name = name.replace(".pt2", "-sampled.pt2") if sample else name
    name = name.replace(".pt2", "-probabilities.pt2") if probabilities else name
    if sample and probabilities:
        raise RunError("A policy gives either --sample or --probabilities: keep one.")
    if sample and onnx:
        raise RunError("Random actions cannot be checked in onnxruntime: leave out --onnx or --sample.")
    target = to or Path("" if is_remote(run) else run, name)
    if is_remote(run) and not to and target.exists():
        raise RunError(f"{target} exists, and was left as it is: name the file to write with --to.")
    if is_language_run(folder.read_config(local_run(run, trust, checkpoint=False, simulator=False))):
        if sample or probabilities:
            raise RunError(f"{run} is a language policy, whose adapter is the same however it is sampled.")
        return export_adapter(run, onnx, to, trust, checkpoint)
    if to and to.suffix != ".pt2":
        raise RunError(f"--to must name a .pt2 file, not {to}.")
    if onnx:
        if onnx.suffix.lower() != ".onnx":
            raise RunError(f"--onnx must name a .onnx file, not {onnx}.")
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx onnxscript onnxruntime", "--onnx")
    for flag, path in (("--to", to), ("--onnx", onnx)):
        is_own = path and not is_remote(run) and path.resolve() == Path(run, name).resolve()
        if path and path.is_file() and not (is_own or trusted_code.is_known(path.read_bytes())):
            raise RunError(f"{path} is no earlier export, and was left as it is: give {flag} another name.")
    rebuilt = rebuild(local_run(run, trust, checkpoint, simulator=False), checkpoint, None, sample, probabilities)
    if onnx:  # first, so that it works on a run folder that cannot be written to
        if any(x.name.startswith("rand") for x in rebuilt.program.graph.nodes):
            raise RunError("This policy draws its moves, which onnxruntime cannot be checked on: add --probabilities.")
        model = to_onnx(rebuilt.program, "probabilities" if probabilities else "action")
        difference = require_same_actions(model, rebuilt.program, rebuilt.obs)
        with folder.replacing(onnx) as file:
            file.write(model)
        trusted_code.remember(model)
        print(f"Wrote {onnx}. In onnxruntime its actions are within {difference:.1g} of torch's.")
    save_policy(target, rebuilt.program)
    print(f"Wrote {target}, from step {rebuilt.step:,}.")


def export_adapter(run: str, onnx: Path | None, to: Path | None, trust: bool, checkpoint: str) -> None:
    if onnx:
        raise RunError(f"{run} is a language policy, which is exported as a PEFT adapter and not as ONNX.")
    name = folder.ADAPTER if checkpoint == "last" else f"{folder.ADAPTER}-{Path(file_of(checkpoint)).stem}"
    if (target := to or Path("" if is_remote(run) else run, name)).exists() and (to or is_remote(run)):
        raise RunError(f"{target} exists, and was left as it is: name a new folder with --to.")
    language_policy(run, trust, checkpoint).save_adapter(target)
    print(f"Wrote {target}.")


def to_onnx(program: Any, output: str = "action") -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it lacks
    extra = list(extra_inputs(program.module()))
    names: dict[str, Any] = {
        "input_names": ["obs", *extra],
        "output_names": [output, *(["next_hidden"] if "hidden" in extra else [])],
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
            inputs[name] = noise.to(row.dtype) if row.is_floating_point() else (noise > -0.5).to(row.dtype)
        outputs = runtime.run(None, {name: value.numpy() for name, value in inputs.items()})
        for ours, theirs in zip(tree_leaves(policy(*inputs.values())), outputs, strict=True):
            if ours.shape != theirs.shape or not np.allclose(theirs, ours.numpy(), rtol=TOLERANCE, atol=TOLERANCE):
                raise RunError(f"onnxruntime's actions differ from torch's by over {TOLERANCE:g}: nothing was written.")
            largest = max(largest, float(np.abs(theirs - ours.numpy()).max()))
    return largest
