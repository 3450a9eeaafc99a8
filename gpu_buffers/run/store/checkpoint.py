"""Everything needed to go on, as one file that loads with `weights_only=True`."""

import pickle
import shutil
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...memory import free_bytes
from ..messages.errors import Diverged, RunError, first_line
from ..networks.moments import RewardScale
from ..parallel.rank_group import RankGroup
from ..startup.randomness import derive_seed, random_state, seed_everything, set_random_state
from .folder import ADAPTER, CHECKPOINT, FORMAT, POLICY, RESULT, replacing, require_intact_archive
from .named_parts import flattened, require_loadable, unnamed_optimisers
from .upgrade import migrated

OBS_SAMPLE = 64
Tensors = Mapping[str, Tensor] | None


class Checkpointer:
    """Saves and loads the parts that a script names, with the random state. Each rank has a file of its own."""

    def __init__(self, folder: Path, device: torch.device, group: RankGroup) -> None:
        self.folder, self.device, self.group, self.ranks = folder, device, group, group.ranks
        self.saved_step: int | None = None
        self.saved_at = time.monotonic()
        self.named: list[Any] = []

    def register(self, env: Any, obs: Tensor, info: Tensors, episode: Tensors, parts: Mapping[str, Any]) -> None:
        parts = dict(flattened(parts))
        scales = {name: part for name, part in parts.items() if isinstance(part, RewardScale)}
        episode = {**(episode or {}), **{name: scale.returns for name, scale in scales.items() if scale.on}}
        parts = {name: part for name, part in parts.items() if name not in scales or part.on}
        if not obs.is_meta:  # where no state can be read
            require_loadable(parts)
        for name in dict.fromkeys(unnamed_optimisers(list(parts.values()))):
            self.group.notify(
                f"The script has {name}, which no checkpoint holds, so a resumed run would start it again. "
                f"Add {name}={name} to run.restore()."
            )
        self.env, self.obs, self.info, self.parts = env, obs, info or {}, name_parts(env, obs, info, episode, parts)
        self.named = [*parts.values(), obs, *self.info.values(), *(episode or {}).values()]
        """Also what follows episodes that restart, and so is not saved."""
        self.modules = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}

    def require_whole(self) -> None:
        """After the first steps, which show what the simulator changes."""
        if "env" in self.parts and hasattr(self.env, "_require_saved"):
            self.env._require_saved()

    def path(self, step: Any) -> Path:
        return self.folder / CHECKPOINT if self.ranks.first else rank_file(self.folder, self.ranks.rank, step)

    def header(self, step: int) -> dict[str, Any]:
        """What rebuilding the policy needs, besides its weights."""
        return {"step": step, "interface": self.env.interface(), "obs_sample": self.obs[:OBS_SAMPLE].clone()}

    def save(self, step: int, bookkeeping: Mapping[str, Any]) -> None:
        state = gather_state(self.parts)
        # A gradient can ruin the weights while its loss is still finite. A simulator's state is its own business.
        if name := first_non_finite({n: part for n, part in state.items() if n != "env"}, self.modules):
            raise Diverged(name, step)
        if drifted := " and ".join(self.group.drifted_modules(self.modules)):
            self.group.notify(f"The ranks' {drifted} differ: pass each gradient through run.ranks.average().")
        content = {**self.header(step), "state": state, "random": random_state(self.device), **bookkeeping}
        path = self.path(step)

        def commit() -> None:
            save_checkpoint(path, content)
            # These describe an earlier checkpoint: that of a finished run now extended, or of an export on the way.
            (self.folder / RESULT).unlink(missing_ok=True)
            (self.folder / POLICY).unlink(missing_ok=True)
            if "text" in content["interface"]:
                shutil.rmtree(self.folder / ADAPTER, ignore_errors=True)

        # The first rank's file names the step. So it comes after the others', and they keep their last one until then.
        if not self.ranks.first:
            save_checkpoint(path, content)
        self.group.gather(None)
        self.group.on_first_rank(commit)
        for earlier in () if self.ranks.first else set(self.folder.glob(f"rank-{self.ranks.rank}.*.pt")) - {path}:
            earlier.unlink()
        self.saved_step, self.saved_at = step, time.monotonic()

    def load(self, edited: bool = False) -> dict[str, Any]:
        """Returns the whole checkpoint. A rank other than the first must have been told the `saved_step`.

        An `edited` script may name parts that it did not before.
        """
        saved = load_checkpoint(path := self.path(self.saved_step))
        self.saved_step = saved["step"]
        # Whatever has no saved random state gets a new stream, not a replay of the run's first.
        seed_everything(seed := derive_seed(f"{self.ranks.seed} {self.saved_step}"))
        if restarts := "env" not in self.parts:
            self.group.notify("An outside simulator's state cannot be saved, so its episodes restart.")
            obs, info = self.env.reset(seed=seed)
            for own, new in ((self.obs, obs), *((value, info[name]) for name, value in self.info.items())):
                own.copy_(new)
        if new_parts := [name for name in self.parts if edited and name not in saved["state"]]:
            self.group.notify(
                f"The checkpoint has no {', '.join(new_parts)}: that starts fresh, and is saved from now on."
            )
        scatter_state({name: part for name, part in self.parts.items() if name not in new_parts}, saved["state"], path)
        for part in self.parts.values():
            if restarts and hasattr(part, "end_episodes"):  # replay must not join the old episodes to the new ones
                part.end_episodes()
        set_random_state(saved["random"], self.device)
        return saved


def name_parts(env: Any, obs: Tensor, info: Tensors, episode: Tensors, parts: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint holds. Running episodes are part of it only if the environment can be saved."""
    if not hasattr(env, "state_dict"):
        return dict(parts)
    groups = {"info": info or {}, "episode": episode or {}}
    running = {f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()}
    return {**parts, "env": env, "obs": obs, **running}


def gather_state(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors as they are, and the `state_dict` of everything else. Nothing is copied."""
    return {name: part if isinstance(part, Tensor) else part.state_dict() for name, part in parts.items()}


def require_host_memory(parts: Mapping[str, Any], total_steps: int, ranks_here: int) -> None:
    """Saving copies a GPU's tensors to the host one at a time. Refuse now a run whose largest will not fit."""

    def bytes_at_the_end(tensor: Tensor) -> int:
        """A buffer gives a view of its filled rows. A step fills two at most: its start and its successor."""
        ring = 2 * total_steps * tensor.stride(0) * tensor.itemsize if tensor.dim() else 0
        return max(tensor.nbytes, min(ring, tensor.untyped_storage().nbytes()))

    leaves = [leaf for leaf in tree_leaves(gather_state(parts)) if isinstance(leaf, Tensor) and not leaf.is_cpu]
    needed = ranks_here * max(map(bytes_at_the_end, leaves), default=0)
    if needed > (free := free_bytes(torch.device("cpu"))):
        raise RunError(
            f"A checkpoint passes through main memory, up to {needed / 1e9:,.1f} GB at once, but {free / 1e9:,.1f} GB "
            "is free. Lower --buffer-size, or give the job more memory."
        )


def first_non_finite(state: Mapping[str, Any], modules: Mapping[str, torch.nn.Module]) -> str | None:
    for name, module in modules.items():
        if not all(weights.isfinite().all() for weights in module.parameters()):
            return name
    for name, value in state.items():
        for leaf in tree_leaves(value):
            # Buffers may hold an infinite bound or mask on purpose, so only NaN counts. A sum needs no copy.
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.sum().isnan() and leaf.max().isnan():
                return name
    return None


def scatter_state(parts: Mapping[str, Any], state: Mapping[str, Any], path: Path) -> None:
    """Load in place, so that closures keep the tensors they hold."""
    for name, part in parts.items():
        if name not in state:
            raise RunError(f"{path} has no {name!r}, which this script restores: use another --run-dir.")
        try:
            if not isinstance(part, Tensor):
                part.load_state_dict(migrated(state[name], part))
            elif part.shape == state[name].shape:
                part.detach().copy_(state[name])
            else:
                raise ValueError(f"shape {tuple(state[name].shape)} was saved, not {tuple(part.shape)}")
        except (ValueError, RuntimeError, KeyError) as error:
            raise RunError(f"{name!r} in {path} does not fit this script: {error}") from None


def rank_file(folder: Path, rank: int, step: int) -> Path:
    """The checkpoint of a rank other than the first. Its machine need not share the first one's disk."""
    return folder / f"rank-{rank}.{step}.pt"


def save_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        torch.save(tree_map_only(Tensor, without_unused_storage, {"format": FORMAT, **content}), file)


def without_unused_storage(tensor: Tensor) -> Tensor:
    """torch.save writes all the storage behind a view. This is the same memory, with a storage that ends with it."""
    tensor = tensor.detach()
    if tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return torch.from_dlpack(tensor) if tensor.is_contiguous() and tensor.numel() else tensor.clone()


def load_checkpoint(path: Path) -> dict[str, Any]:
    """The tensors stay mapped from the file, on the CPU, so that loading does not double memory."""
    if not path.exists():
        raise RunError(f"{path} is missing, so the run cannot go on. The rest of its folder was left as it is.")
    try:
        with path.open("rb") as file:
            require_intact_archive(file)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if not isinstance(checkpoint, dict) or "format" not in checkpoint:
            raise ValueError("it is no GatherRL checkpoint")
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, EOFError, OSError) as error:
        remedy = "It was left as it is; move it away to start over."
        raise RunError(f"{path} is damaged ({first_line(error)}). {remedy}") from None
    if checkpoint["format"] != FORMAT:
        raise RunError(f"{path} has format {checkpoint['format']}, not {FORMAT}: upgrade GatherRL.")
    return checkpoint
