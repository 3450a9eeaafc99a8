"""Take a run's folder, see whether the run in it may go on, and keep its config.json true."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from .messages.redaction import without_literals
from .parallel.members import Members
from .parallel.rank_group import RankGroup
from .sources import inputs, part_files, trusted_code
from .startup.flag import Role, Roles
from .store import folder, history, settings


class RunFolder:
    """Only the first rank goes past making one. From then on, it notes the user's files that are read."""

    def __init__(self, roles: Roles, script: Path, group: RankGroup, members: Members | None) -> None:
        self.roles, self.args, self.script, self.group, self.members = roles, roles.args, script, group, members
        self.source = without_literals(script.read_bytes(), vars(self.args))
        parts = part_files.files_of(roles)
        self.part_sources = {flag: path.read_bytes() for flag, path in parts.items()}
        experiment = self.args.exp_name or script.stem
        name = self.args.run_dir or folder.new_folder_name(experiment, self.args.env_id, self.args.seed)
        self.path = Path(group.gather(name)[0])
        self.inputs = inputs.Inputs(self.path)
        for file in (script, *parts.values()):
            self.inputs.follow(file, "script", apart=True)
        self.old: dict[str, Any] | None = None
        """The configuration that was in the folder."""
        self.is_written, self.by_task = False, list[str]()
        self.earlier_inputs: inputs.Files = {}

    def own_flags(self) -> dict[str, Any] | None:
        """Those of the run in the folder."""
        return folder.read_config(self.path)["args"] if (self.path / folder.CONFIG).exists() else None

    def stored_flags(self) -> dict[str, Any] | None:
        """Those of the run in the folder, or else of the one that it starts from."""
        parent = (self.args.init_from or "").replace("{seed}", str(self.args.seed))
        runs = [path for path in (self.path, *map(Path, filter(None, [parent]))) if (path / folder.CONFIG).exists()]
        return folder.read_config(runs[0])["args"] if runs else None

    def claim(self, env: Any, cleanup: contextlib.ExitStack) -> dict[str, Any] | None:
        """Returns the result, if the run in the folder has finished. One with other settings is refused."""
        copies = [part_files.copy_of(self.path, flag).name for flag in self.roles.names(Role.PART)]
        cleanup.callback(folder.claim(self.path, parts=copies).release)
        self.config = config = settings.make_config(self.roles, env, self.script, self.source)
        config |= part_files.describe(self.part_sources)
        self.inputs.follow_simulator(self.args.env_id, env.kwargs, env.source_file)
        for file in filter(None, map(part_files.file_of, (self.args.opponent, self.args.eval_opponent))):
            self.inputs.follow(file, "simulator")
        config[inputs.KEY] = self.inputs.gathered()
        config |= {"by_task": self.by_task} if self.by_task else {}
        config |= {"members": self.members.names} if self.members else {}
        config |= {} if self.group.alone else {"ranks": self.group.ranks.count}
        if not (self.path / folder.CONFIG).exists():
            for name in self.members.names if self.members else ():
                folder.require_no_stray_files(self.path / name, "--run-dir", with_config=True)
            return None
        self.old = settings.without_secrets(folder.read_config(self.path))
        settings.require_same_run(self.path, self.old, config, self.source)
        return folder.finished_result(self.path, vars(self.args))

    def write(self, step: int, resolved: dict[str, str]) -> None:
        """The configuration and the code of a run that goes on from `step`."""
        config, old = self.config, self.old
        config["resolved"] = resolved
        config["history"] = history.continued(self.path, old, config, step) if old else []
        if old and step:  # those that it opened late, and may not open again
            changed = settings.changed_inputs(old, config)
            self.earlier_inputs = {name: x for name, x in inputs.files_of(old).items() if name not in changed}
            config[inputs.KEY] = inputs.merged(self.earlier_inputs, config[inputs.KEY])
        settings.write_config(self.path, config, old, self.source)
        trusted_code.remember(*self.inputs.code())
        for flag, source in self.part_sources.items():
            keep_part(part_files.copy_of(self.path, flag), source)
        self.is_written = True

    def note_execution(self, execution: str) -> None:
        if self.is_written:
            self.config["resolved"]["execution"] = execution
            folder.write_json(self.path / folder.CONFIG, self.config)

    def note_inputs(self) -> None:
        """A simulator may open a file at any step, or only to be evaluated."""
        files = inputs.merged(self.earlier_inputs, self.inputs.gathered())
        if self.is_written and files != self.config[inputs.KEY]:
            self.config[inputs.KEY] = files
            folder.write_json(self.path / folder.CONFIG, self.config)


def keep_part(path: Path, source: bytes) -> None:
    """An earlier version is kept, under the start of its hash."""
    if path.exists() and (earlier := path.read_bytes()) != source:
        path.replace(path.with_suffix(f".{hashlib.sha256(earlier).hexdigest()[:8]}.py"))
    with folder.replacing(path) as file:
        file.write(source)
    trusted_code.remember(source)
