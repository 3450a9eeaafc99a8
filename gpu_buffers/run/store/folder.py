"""The run folder: who may write to it, and how a file gets there whole or not at all."""

import contextlib
import json
import math
import os
import re
import secrets
import sys
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from ..messages.errors import RunError, notify
from ..messages.redaction import redacted

FORMAT = 1
CONFIG, SCRIPT, METRICS = "config.json", "script.py", "metrics.jsonl"
RESULT, POLICY, CHECKPOINT = "result.json", "policy.pt2", "checkpoint.pt"
ADAPTER, BEST, KEPT, LOCK, TRANSCRIPTS = "adapter", "best.pt", "policies", ".lock", "transcripts"
VIDEOS = "videos"
WRITTEN = (
    *(SCRIPT, METRICS, RESULT, POLICY, CHECKPOINT, BEST, ADAPTER, f"{ADAPTER}.partial", LOCK, f"{KEPT}/[0-9]*.pt"),
    *("rank-*.*.pt", f"{TRANSCRIPTS}/training.jsonl", f"{TRANSCRIPTS}/evaluation.jsonl", f"{VIDEOS}/[0-9]*.gif"),
)


def new_folder_name(experiment: str, env_id: str, seed: int) -> Path:
    env_name, name = (re.sub(r"[^\w-]", "_", text)[-60:] for text in (redacted(env_id), experiment))
    return Path("runs", f"{env_name}__{name}__{seed}__{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")


def require_no_stray_files(folder: Path, flag: str, with_config: bool = False, parts: Sequence[str] = ()) -> None:
    """Refuse a folder that is not yet a run's, and has files under names that a run replaces or deletes."""
    for pattern in (*WRITTEN, CONFIG) if with_config else () if (folder / CONFIG).exists() else (*WRITTEN, *parts):
        for path in folder.glob(pattern):
            if path.name != LOCK or path.stat().st_size:
                name = path.relative_to(folder).as_posix()
                cause = ", which the run would replace" if with_config else f" but no {CONFIG}, so it is no run folder"
                raise RunError(f"{folder} holds a {name}{cause}: use another {flag}.")


def claim(folder: Path, flag: str = "--run-dir", parts: Sequence[str] = ()) -> filelock.BaseFileLock:
    """Create and lock the folder. The system drops the lock when the process ends, however it ends.

    `parts` are the names under which a run may keep the user's own parts.
    """
    require_no_stray_files(folder, flag, parts=parts)
    lock = filelock.FileLock(folder / LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0.1)  # `is_live` holds it for a moment
    except filelock.Timeout:
        raise RunError(f"Another live run is using {folder}: wait for it, or use another {flag}.") from None
    except NotImplementedError:
        notify(f"The file system under {folder} has no locks, so nothing stops a second run from using it.")
    except OSError as error:
        raise RunError(f"Cannot write to the run folder {folder}: {error.strerror}. Use another {flag}.") from None
    return lock


def is_live(folder: Path) -> bool:
    """Whether a process has claimed it. Nothing is written. Windows cannot tell."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.unlink(missing_ok=True)  # in someone else's folder it may be a link to a file of the user's
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError, with the system's error behind it.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kept = " The earlier one is unchanged." if path.exists() else ""
        raise RunError(f"Could not write {path}: {cause.strerror}.{kept}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def require_intact_archive(file: IO[bytes]) -> None:
    """torch does not verify the checksums in its files, and would hand back flipped bits as weights."""
    with zipfile.ZipFile(file) as archive:
        if (bad := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"wrong checksum for {bad}")
    file.seek(0)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path, required: tuple[str, ...]) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise RunError(f"{path} is damaged (it is not UTF-8 text). If you edited it, save it as UTF-8.") from None
    except ValueError as error:
        raise RunError(f"{path} is damaged ({error}). It was left as it is.") from None
    if missing := [key for key in required if not isinstance(value, dict) or key not in value]:
        raise RunError(f"{path} is damaged (it has no {missing[0]!r}). It was left as it is.")
    return value


def is_final(result: Mapping[str, Any], args: Mapping[str, Any]) -> bool:
    """Whether a run with these flags would end where that result did."""
    if result.get("stopped_by") == "max_minutes" and (args.get("max_minutes") or math.inf) <= result["max_minutes"]:
        return True
    at_plateau = result.get("stopped_by") == "plateau" and args.get("stop_at_plateau")
    return bool(at_plateau or result["env_steps"] >= args["total_timesteps"])


def finished_result(folder: Path, args: Mapping[str, Any]) -> dict[str, Any] | None:
    result = read_json(folder / RESULT, ("env_steps",)) if (folder / RESULT).exists() else None
    if result and is_final(result, args):
        return result
    if result and not (folder / CHECKPOINT).exists():
        raise RunError(f"The run in {folder} has no {CHECKPOINT}, so it cannot be extended.")
    return None


def require_one_policy(folder: Path, config: dict[str, Any]) -> None:
    if "members" in config:
        raise RunError(
            f"{folder} is a population. Once it has finished, name a member: {folder / config['members'][0]}"
        )


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise RunError(f"{folder} is no run folder: it has no {CONFIG}.")
    if (found := read_json(path, ("format",))["format"]) != FORMAT:
        raise RunError(f"{path} has format {found}, and this GatherRL reads format {FORMAT}: upgrade GatherRL.")
    return read_json(path, ("args", "env_kwargs", "spaces", "script_sha256", "simulator_sha256", "resolved", "run_id"))
