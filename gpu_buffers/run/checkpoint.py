"""Everything needed to go on, as one file that loads with `weights_only=True`."""

import contextlib
import pickle
import random
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..memory import free_bytes
from .errors import RunError
from .folder import FORMAT, replacing, require_intact_archive
from .migration import migrated


def name_parts(
    env: Any,
    obs: Tensor,
    info: Mapping[str, Tensor] | None,
    episode: Mapping[str, Tensor] | None,
    parts: Mapping[str, Any],
) -> dict[str, Any]:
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
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise RunError(f"{path} is damaged ({reason}). It was left as it is; move it away to start over.") from None
    if checkpoint["format"] != FORMAT:
        raise RunError(f"{path} has format {checkpoint['format']}, not {FORMAT}: upgrade GatherRL.")
    return checkpoint


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state(device: torch.device) -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(key).tolist(), *rest),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    state = random_state(device)
    yield
    set_random_state(state, device)


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    """A device whose state was not saved keeps the seed that it has."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].clone())
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)
