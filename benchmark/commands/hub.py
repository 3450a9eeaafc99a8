"""Open a run folder, here or on the Hugging Face Hub."""

import re
from pathlib import Path

from gpu_algos.stored.trust import require_own
from gpu_buffers.run import RunError
from gpu_buffers.run.sources import part_files
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.kept_policies import file_of
from gpu_envs.errors import import_extra

ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<inside>.*))?")


def is_remote(run: str) -> bool:
    return run.startswith("hf:/")


def local_run(run: str, trust: bool, checkpoint: bool | str = True, simulator: bool = True) -> Path:
    """A folder whose code may be run. `hf://user/repo[@revision][/folder]` is fetched into the Hub client's cache.

    The `checkpoint` may hold gigabytes of replay. It is the last, or the one named. `simulator` is whether the one
    that the run names will be made.
    """
    if not is_remote(run):
        require_own(Path(run), trust, simulator)
        return Path(run)
    address = ADDRESS.fullmatch(run)
    if not address or {"..", ""} & set(parts := (address["inside"] or ".").rstrip("/").split("/")):
        raise RunError(f"A run on the Hub is hf://user/repo, perhaps with @revision or /folder after it, not {run}.")
    if not trust:
        raise RunError(
            f"Opening {run} can run its author's code: its policy, its script and the environment that it names. "
            "If you trust them, add --trust."
        )
    hub = import_extra("huggingface_hub", "huggingface_hub", "hf://")
    names = (
        folder.CONFIG,
        folder.SCRIPT,
        part_files.copy_of(Path(), "*").name,
        folder.POLICY,
        *([file_of("last" if checkpoint is True else checkpoint)] if checkpoint else []),
    )
    files = [Path(*parts, name).as_posix() for name in names]
    try:
        cached = hub.snapshot_download(address["repo"], revision=address["revision"], allow_patterns=files)
    except Exception as error:  # the client's own, its HTTP library's, and the system's
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise RunError(f"Cannot fetch {run}: {reason}\nA private repository needs `hf auth login`.") from None
    if not Path(cached, files[0]).exists():
        raise RunError(f"{run} is no run folder: it has no {folder.CONFIG}.")
    require_own(Path(cached, *parts), trust)
    return Path(cached, *parts)
