"""One run of a sweep as a process. It needs only the standard library, since a cluster's node unpickles it."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ..files import digest
from ..processes import THREAD_COUNTS

STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT, -signal.SIGTERM)
SECRET_FLAGS = "GATHERRL_FLAGS_"


@dataclass(frozen=True)
class Job:
    script: Path
    """As it was when the sweep started, so that it can be edited while runs wait."""
    flags: tuple[str, ...]
    env_id: str
    env_kwargs: dict[str, object]
    setting: str
    seed: int
    folder: Path
    directory: Path
    """Where it runs: beside the sweep file."""
    variables: dict[str, str]
    watched: dict[Path, str | None]
    """The hashes of the user's other files that it reads."""
    secret_flags: str = ""
    """If `flags` has placeholders, the environment variable with the true ones. A job is written to disk for Slurm."""

    @property
    def title(self) -> str:
        kwargs = (f"{name}={value}" for name, value in self.env_kwargs.items())
        return " ".join(filter(None, (self.script.stem, self.env_id, *kwargs, self.setting, f"seed {self.seed}")))

    @property
    def argv(self) -> list[str]:
        return [sys.executable, str(self.script), *self.flags, f"--seed={self.seed}", f"--run-dir={self.folder}"]

    @property
    def true_argv(self) -> list[str]:
        if not self.secret_flags:
            return self.argv
        return [*self.argv[:2], *json.loads(os.environ[self.secret_flags]), *self.argv[-2:]]

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def failure(self) -> Path:
        """Holds the reason, while the last attempt is a failed one."""
        return self.folder.with_suffix(".failed")

    @property
    def finished(self) -> bool:
        return (self.folder / "result.json").exists()

    def start(self, threads: int, **variables: str) -> subprocess.Popen[bytes] | None:
        """None if it cannot start, with the reason in `failure`."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.failure.unlink(missing_ok=True)
        if edited := [path for path, known in self.watched.items() if digest(path) != known]:
            self.failure.write_text(f"{edited[0]} was edited while this run waited. Run the sweep again.", "utf-8")
            return None
        if self.secret_flags and self.secret_flags not in os.environ:
            reason = "Its secrets travel in the sweep's environment variables, which did not reach this node."
            self.failure.write_text(reason, "utf-8")
            return None
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(SECRET_FLAGS)}
        variables = {**inherited, **dict.fromkeys(THREAD_COUNTS, str(threads)), **self.variables, **variables}
        variables["WANDB_NAME"] = self.title
        try:
            with self.log.open("ab") as log:
                # In a process group of its own, so that Ctrl-C reaches it once, through the sweep.
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                return subprocess.Popen(
                    self.true_argv, cwd=self.directory, env=variables, start_new_session=True, **streams
                )  # type: ignore[call-overload]
        except (OSError, ValueError) as error:
            self.failure.write_text(f"It could not start: {error}", "utf-8")
            return None

    def note_exit(self, status: int) -> None:
        if not self.finished:
            lines = self.log.read_text("utf-8", errors="replace").strip().splitlines() or ["no output"]
            errors = [line for line in lines[-10:] if line.startswith("Error: ")]
            reason = f"Killed by {signal.Signals(-status).name}." if status < 0 else (errors or lines)[-1][:500]
            self.failure.write_text(reason, "utf-8")


class WholeSweep(Job):
    """A sweep with a search, which decides on its runs as it goes. `flags` are those of `gatherrl sweep`."""

    @property
    def argv(self) -> list[str]:
        return [sys.executable, "-m", "gpu_benchmark", "sweep", str(self.script), *self.flags]

    def note_exit(self, status: int) -> None:
        if status:
            super().note_exit(status)

    @property
    def finished(self) -> bool:
        return False
