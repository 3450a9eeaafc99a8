"""Copies of the metrics for wandb and TensorBoard. metrics.jsonl is the record, so their failures stop no run."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..messages.errors import RunError, first_line, notify
from ..messages.redaction import has_secrets, redacted, scrubbed
from ..sources.part_files import copies_in
from ..store.folder import ADAPTER, CONFIG, POLICY, SCRIPT
from .transcripts import Transcript, as_text

WAIT_SECONDS, MOST_TRANSCRIPTS = 30, 32
EXP_NAME = "GATHERRL_EXP_NAME"
"""Set by a sweep, since openrlbenchmark would pool the settings of one script under its name."""


def require_installed(args: Any) -> None:
    for flag, package in (("track", "wandb"), ("tensorboard", "tensorboard")):
        if getattr(args, flag) and importlib.util.find_spec(package) is None:
            raise RunError(f"--{flag} needs {package}, which is not installed: pip install {package}")


@contextlib.contextmanager
def command_line_scrubbed() -> Iterator[None]:
    """wandb records it."""
    typed, sys.argv = sys.argv, list(map(scrubbed, redacted(sys.argv)))
    try:
        yield
    finally:
        sys.argv = typed


class Wandb:
    def __init__(self, folder: Path, config: Mapping[str, Any], step: int) -> None:
        import wandb

        args, folder = config["args"], folder.resolve()  # wandb's service may have started in another folder
        # wandb copies the terminal below Python's streams, and the script that was started as it is.
        discreet: dict[str, Any] = {"console": "off", "save_code": False, "disable_code": True} if has_secrets() else {}
        named = {"exp_name": args.get("exp_name") or os.environ.get(EXP_NAME) or Path(config["script"]).stem}
        options: dict[str, Any] = {
            "project": args["wandb_project_name"],
            "entity": args["wandb_entity"],
            # A sweep's agent has made the run already, and waits for its result under that id.
            "id": ("WANDB_SWEEP_ID" in os.environ and os.environ.get("WANDB_RUN_ID")) or config["run_id"],
            "name": os.environ.get("WANDB_NAME") or folder.name,
            "dir": folder,
            "config": args | named | {key: config[key] for key in ("env_kwargs", "script", "resolved", "versions")},
            "allow_val_change": True,
            "resume": "allow",  # offline too, or syncing a resumed run's part would replace the earlier ones
            "reinit": "create_new",
            "settings": wandb.Settings(init_timeout=WAIT_SECONDS, finish_timeout=10 * WAIT_SECONDS, **discreet),
        }
        mode = wandb.setup().settings.mode
        self.run: Any = None
        self.folder, self.media = folder, dict[str, Any]()
        if mode in ("online", "run"):
            try:
                if not wandb.login(prompt=False, verify=False):
                    raise RunError("there is no login; `wandb login` makes one")
                self.run = wandb.init(**options)
            except Exception as error:
                notify(
                    f"wandb logs offline ({first_line(error)}). To upload later: wandb sync {folder}/wandb/offline-*"
                )
        self.run = self.run or wandb.init(mode="disabled" if mode == "disabled" else "offline", **options)
        # wandb's own step must rise, also past rows that a killed process wrote and this one writes again. Offline it
        # cannot know of those, so we count. A folder without a count has had fewer rows than steps.
        self.count = folder / "wandb" / "steps.txt"
        self.count.parent.mkdir(exist_ok=True)
        used = self.count.read_text().split() if self.count.exists() else ()
        self.next_step = max(self.run.step or 0, 1 + max(map(int, used)) if used else step)
        self.run.define_metric("*", step_metric="global_step")
        for path in (folder / SCRIPT, *copies_in(folder, config).values()):
            if path.exists():
                self.run.save(str(path), base_path=str(folder), policy="now", glob=False)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        with self.count.open("a") as file:
            file.write(f"\n{self.next_step}")
        media, self.media = self.media, {}
        self.run.log({"global_step": step, **values, **media}, step=self.next_step, commit=True)
        self.next_step += 1

    def note_transcripts(self, kind: str, step: int, transcripts: Sequence[Transcript]) -> None:
        """The latest go with the next row. A table shows a string as it is."""
        import wandb

        rows = [[step, each["return"], as_text(each)] for each in transcripts[:MOST_TRANSCRIPTS]]
        self.media[f"transcripts/{kind}"], self.media_step = wandb.Table(["step", "return", "text"], rows), step

    def note_video(self, step: int, path: Path) -> None:
        import wandb

        self.media["videos"], self.media_step = wandb.Video(str(path), format="gif"), step

    def mark_preempted(self) -> None:
        self.run.mark_preempting()

    def close(self, result: Mapping[str, Any] | None) -> None:
        try:
            if self.media:
                self.write(self.media_step, {})
            self.run.summary.update(dict(result or {}))
            if result:
                self.upload_policy(result)
        finally:
            self.run.finish(exit_code=0 if result else 1)

    def upload_policy(self, result: Mapping[str, Any]) -> None:
        import wandb

        artifact = wandb.Artifact(f"policy-{self.run.id}", type="model", metadata=dict(result))
        for pattern in (CONFIG, SCRIPT, POLICY, f"{ADAPTER}/*", f"members/*/{POLICY}"):
            for path in filter(Path.is_file, self.folder.glob(pattern)):
                artifact.add_file(str(path), name=path.relative_to(self.folder).as_posix())
        self.run.log_artifact(artifact)


class TensorBoard:
    def __init__(self, folder: Path, config: Mapping[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard then hides the rows that a killed run wrote after its last checkpoint.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def note_transcripts(self, kind: str, step: int, transcripts: Sequence[Transcript]) -> None:
        """They are left to their files."""

    def note_video(self, step: int, path: Path) -> None:
        """So is it."""

    def mark_preempted(self) -> None:
        self.writer.flush()

    def close(self, result: Mapping[str, Any] | None) -> None:
        self.writer.close()


class Trackers:
    """The trackers that the flags ask for. One that fails is reported once, and left out from then on."""

    def __init__(self, folder: Path, config: Mapping[str, Any], step: int) -> None:
        self.active: list[Wandb | TensorBoard] = []
        for flag, kind in (("track", Wandb), ("tensorboard", TensorBoard)):
            try:
                with command_line_scrubbed():
                    self.active += [kind(folder, config, step)] if config["args"][flag] else []
            except Exception as error:
                self._report(kind, error)

    def write(self, row: Mapping[str, Any]) -> None:
        self._each("write", row["step"], {name: value for name, value in row.items() if name != "step"})

    def note_transcripts(self, kind: str, step: int, transcripts: Sequence[Transcript]) -> None:
        self._each("note_transcripts", kind, step, transcripts)

    def note_video(self, step: int, path: Path) -> None:
        self._each("note_video", step, path)

    def mark_preempted(self) -> None:
        self._each("mark_preempted")

    def close(self, result: Mapping[str, Any] | None) -> None:
        self._each("close", result)

    def _each(self, method: str, *arguments: Any) -> None:
        for tracker in list(self.active):
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                self.active.remove(tracker)
                self._report(type(tracker), error)

    def _report(self, kind: type, error: Exception) -> None:
        notify(
            f"{kind.__name__} failed ({first_line(error)}). The run goes on without it, and its own files are whole."
        )
