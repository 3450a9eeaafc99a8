"""Policies from along the way: the best that was evaluated, and with `--keep-checkpoints` many more.

Each file is a checkpoint that holds only the policy.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..messages.errors import RunError
from ..parallel.members import Members
from .checkpoint import load_checkpoint, save_checkpoint
from .folder import BEST, CHECKPOINT, KEPT


class KeptPolicies:
    def __init__(self, run: Path, members: Members | None, keep_all: bool) -> None:
        self.folders = [run / name for name in members.names] if members else [run]
        self.of_members, self.keep_all, self.best = bool(members), keep_all, dict[Path, float]()

    def open(self, step: int) -> None:
        """Steps after the one that a run goes on from are taken again, and give other policies."""
        kept = [path for folder in self.folders for path in (folder / KEPT).glob("*.pt") if path.stem.isdecimal()]
        later, best = [path for path in kept if int(path.stem) > step], [folder / BEST for folder in self.folders]
        for path in later + best:
            require_ours(path, "eval_return")
        for path in later + ([] if step else best):
            path.unlink(missing_ok=True)
        self.best = {path.parent: load_checkpoint(path)["eval_return"] for path in best if path.exists()}

    def note(self, policy: Any, header: Mapping[str, Any], scores: Sequence[Mapping[str, float]] = ()) -> None:
        """After an evaluation, which gave these scores, or a checkpoint."""
        for number, folder in enumerate(self.folders):
            score = scores[number]["episodic_return"] if scores else None
            if paths := list(self._places(folder, header["step"], score)):
                state = {"policy": (policy.member(number) if self.of_members else policy).state_dict()}
                for path in paths:
                    save_checkpoint(path, {**header, "state": state, "eval_return": score})

    def _places(self, folder: Path, step: int, score: float | None) -> Iterator[Path]:
        if self.keep_all:
            yield folder / KEPT / f"{step}.pt"
        if score is not None and score >= self.best.get(folder, -math.inf):
            self.best[folder] = score
            yield folder / BEST


def require_ours(path: Path, key: str) -> None:
    """Refuse to replace or delete a file other than one of our checkpoints with that key."""
    with contextlib.suppress(RunError):
        if not path.exists() or key in load_checkpoint(path):
            return
    raise RunError(f"{path} is no file of this run's, or is damaged. It was left as it is: move it away.")


def file_of(checkpoint: str) -> str:
    """Inside a run folder, from `last`, `best` or a step."""
    if checkpoint in ("last", "best"):
        return CHECKPOINT if checkpoint == "last" else BEST
    if not (step := checkpoint.replace("_", "").replace(",", "")).isdecimal():
        raise RunError(f"--checkpoint takes last, best or a step, not {checkpoint!r}.")
    return f"{KEPT}/{int(step)}.pt"


def find_checkpoint(run: Path, checkpoint: str) -> Path:
    if (path := run / file_of(checkpoint)).exists() or checkpoint == "last":
        return path
    if checkpoint == "best":
        raise RunError(f"{run} has no {BEST}: no evaluation has kept a best policy.")
    steps = sorted(int(each.stem) for each in (run / KEPT).glob("*.pt") if each.stem.isdecimal())
    known = f"It has {', '.join(map(str, steps))}." if steps else "A run keeps them with --keep-checkpoints."
    raise RunError(f"{run} has no policy of step {checkpoint}. {known}")
