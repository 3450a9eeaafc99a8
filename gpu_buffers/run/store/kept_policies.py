"""Policies from along the way: the best that was evaluated, and with `--keep-checkpoints` many more.

Each file is a checkpoint that holds only the policy.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..messages.errors import RunError
from ..parallel.members import Members
from .checkpoint import load_checkpoint, save_checkpoint
from .folder import BEST, CHECKPOINT, KEPT

RETURN, BEST_OF = "episodic_return", "best-"


class KeptPolicies:
    def __init__(self, run: Path, members: Members | None, keep_all: bool) -> None:
        self.folders = [run / name for name in members.names] if members else [run]
        self.of_members, self.keep_all, self.best = bool(members), keep_all, dict[Path, tuple[str, float]]()

    def open(self, step: int) -> None:
        """Steps after the one that a run goes on from are taken again, and give other policies."""
        kept = [path for folder in self.folders for path in (folder / KEPT).glob("*.pt") if path.stem.isdecimal()]
        later, best = [path for path in kept if int(path.stem) > step], [folder / BEST for folder in self.folders]
        best += [
            path for folder in self.folders for path in folder.glob(f"{BEST_OF}*.pt") if is_ours(path, "chosen_by")
        ]
        for path in later + best:
            require_ours(path, "eval_return")
        for path in later + ([] if step else best):
            path.unlink(missing_ok=True)
        saved = {path: load_checkpoint(path) for path in best if path.exists()}
        self.best = {path: x.get("chosen_by", (RETURN, x["eval_return"])) for path, x in saved.items()}

    def note(self, policy: Any, header: Mapping[str, Any], scores: Sequence[Mapping[str, float]] = ()) -> None:
        """After an evaluation, which gave these scores, or a checkpoint."""
        for number, folder in enumerate(self.folders):
            own = scores[number] if scores else {}
            if places := dict(self._places(folder, header["step"], own)):
                state = {"policy": (policy.member(number) if self.of_members else policy).state_dict()}
                for path, reason in places.items():
                    save_checkpoint(path, {**header, "state": state, "eval_return": own.get(RETURN), **reason})

    def _places(self, folder: Path, step: int, scores: Mapping[str, float]) -> Iterator[tuple[Path, dict[str, Any]]]:
        if self.keep_all:
            yield folder / KEPT / f"{step}.pt", {}
        for file, name in deciding_scores(scores).items():
            sign, earlier = -1 if name == "exploitability" else 1, self.best.get(folder / file)
            if not earlier or earlier[0] != name or sign * scores[name] >= sign * earlier[1]:
                if not earlier:
                    require_ours(folder / file, "eval_return")
                self.best[folder / file] = name, scores[name]
                yield folder / file, {"chosen_by": self.best[folder / file]}


def deciding_scores(scores: Mapping[str, float]) -> dict[str, str]:
    """By file. The return of self-play is no merit: it is 0 in a zero-sum game, or highest where one side is worst."""
    overall = [name for name in ("exploitability", "against", RETURN) if name in scores][:1]
    teams = {file_of(BEST_OF + name.partition("/")[2]): name for name in scores if name.startswith("against/")}
    return dict(zip([BEST], overall, strict=False)) | teams


def is_ours(path: Path, key: str) -> bool:
    with contextlib.suppress(RunError):
        return key in load_checkpoint(path)
    return False


def require_ours(path: Path, key: str) -> None:
    """Refuse to replace or delete a file other than one of our checkpoints with that key."""
    if path.exists() and not is_ours(path, key):
        raise RunError(f"{path} is no file of this run's, or is damaged. It was left as it is: move it away.")


def file_of(checkpoint: str) -> str:
    """Inside a run folder, from `last`, `best`, `best-TEAM` or a step."""
    if checkpoint.startswith(BEST_OF):
        return re.sub(r"[^\w\-]", "_", checkpoint) + ".pt"
    if checkpoint in ("last", "best"):
        return CHECKPOINT if checkpoint == "last" else BEST
    if not (step := checkpoint.replace("_", "").replace(",", "")).isdecimal():
        raise RunError(f"--checkpoint takes last, best, best-TEAM or a step, not {checkpoint!r}.")
    return f"{KEPT}/{int(step)}.pt"


def find_checkpoint(run: Path, checkpoint: str) -> Path:
    if (path := run / file_of(checkpoint)).exists() or checkpoint == "last":
        return path
    if checkpoint.startswith("best"):
        kept = ", ".join(sorted(each.stem for each in run.glob("best*.pt")))
        raise RunError(
            f"{run} has no {path.name}: {f'it has {kept}' if kept else 'no evaluation has kept a best policy'}."
        )
    steps = sorted(int(each.stem) for each in (run / KEPT).glob("*.pt") if each.stem.isdecimal())
    known = f"It has {', '.join(map(str, steps))}." if steps else "A run keeps them with --keep-checkpoints."
    raise RunError(f"{run} has no policy of step {checkpoint}. {known}")
