"""The policy of a run folder."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gpu_envs
from gpu_algos.stored.policy import stored_policy
from gpu_algos.stored.trust import refusal
from gpu_buffers.run.messages.errors import RunError, first_line, notify
from gpu_buffers.run.networks.distributions import sampling
from gpu_buffers.run.sources import trusted_code
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.export import export_policy
from gpu_envs.player import extra_inputs

from .hub import local_run


@dataclasses.dataclass(frozen=True)
class Rebuilt:
    program: Any
    step: int
    obs: Tensor
    """Some observations from training."""


class Probabilities(torch.nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy, self.extra_inputs = policy, extra_inputs(policy)

    def forward(self, obs: Tensor, *further: Tensor) -> Tensor:
        return self.policy.probabilities(obs, *further)


def rebuild(
    run: Path,
    checkpoint: str = "last",
    team: gpu_envs.Env | None = None,
    sample: bool = False,
    probabilities: bool = False,
) -> Rebuilt:
    """Exported anew. `team` is as for `stored_policy`. With `sample`, the program draws its actions."""
    policy, saved = stored_policy(run, checkpoint, team)
    if probabilities and not hasattr(policy, "probabilities"):
        raise RunError(f"The policy of {run} has no method probabilities, as that of selfplay_gpu has.")
    policy = Probabilities(policy) if probabilities else policy
    obs = saved["obs_sample"]
    obs = obs.new_zeros(2, *(team.single_observation_space.shape or ())) if team else obs
    with sampling() if sample else contextlib.nullcontext([True]) as fits:
        program = export_policy(policy, obs)
    if not (fits or getattr(policy, "samples", False)):
        raise RunError(f"The policy of {run} has no distribution to draw from: leave out --sample.")
    return Rebuilt(program, saved["step"], obs.clone())


def load_program(run: Path, with_checkpoint: Callable[[], Path] | None = None, checkpoint: str = "last") -> Any:
    """policy.pt2 where it is the user's own and this torch opens it, and else the policy of the last checkpoint.

    `with_checkpoint` gives the whole folder, if `run` has only what was fetched of it.
    """
    path = run / folder.POLICY
    if path.exists() and checkpoint == "last":
        try:
            folder.require_intact_archive(file := io.BytesIO(content := path.read_bytes()))
            if trusted_code.is_known(content):
                return torch.export.load(file)
        except Exception as error:
            notify(f"{path} is damaged or from another torch ({first_line(error)}). It was left as it is.")
        else:  # loading it would unpickle it, while a checkpoint holds only numbers
            if not (run / folder.CHECKPOINT).exists():
                raise refusal(run, f"its {folder.POLICY}")
            return rebuild(run).program
    rebuilt = rebuild(with_checkpoint() if with_checkpoint else run, checkpoint)
    notify(f"Using the checkpoint from step {rebuilt.step:,}.")
    return rebuilt.program


def is_language_run(config: Mapping[str, Any]) -> bool:
    return config["spaces"].get("actions") == "text"


def language_policy(run: str, trust: bool, checkpoint: str) -> Any:
    """`base` is the pretrained model with no adapter, under the run's own prompts and flags."""
    kept = "last" if checkpoint == "base" else checkpoint
    policy, _ = stored_policy(local_run(run, trust, kept, simulator=False), kept)
    for weights in policy.parameters() if checkpoint == "base" else ():
        weights.detach().zero_()
    return policy
