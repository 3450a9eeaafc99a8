"""What a finished run leaves: its policy, a folder for each member of a population, and the result."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .language import LanguageModel
from .logs.clock import Clock
from .logs.metrics import mean_of, read_rows, write_rows
from .messages.numbers import digits
from .parallel.members import Members, own_columns
from .startup.process import peak_bytes
from .store import export, folder
from .store.checkpoint import save_checkpoint


class Exporter:
    """Writes policy.pt2, a language model's adapter or a folder for each member, and later result.json."""

    def __init__(self, run: Path, members: Members | None, clock: Clock) -> None:
        self.run, self.members, self.clock = run, members, clock

    def write_policy(self, policy: Any, header: Mapping[str, Any]) -> None:
        """`header` is that of the last checkpoint."""
        with self.clock.charging("aside"):
            if self.members:
                self.write_members(self.members, policy, header)
            elif isinstance(policy, LanguageModel):
                policy.save_adapter(self.run / folder.ADAPTER)
            else:
                export.save_policy(self.run / folder.POLICY, export.export_policy(policy, header["obs_sample"]))

    def write_result(
        self, step: int, updates: int | None, scores: Sequence[Mapping[str, float]], ending: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the result. `scores` has each member's, and `ending` why it stopped and any verdict."""
        costs = {
            "env_steps": step,
            **({} if updates is None else {"updates": updates}),
            "wall_seconds": self.clock.wall(),
            "startup_seconds": self.clock.spent["startup"],
            "steps_per_second": step / self.clock.training(),
            "peak_bytes": peak_bytes(),
            **{name: value for name, value in ending.items() if name in ("stopped_by", "max_minutes")},
        }
        result, *own_results = (
            {**costs, **{f"eval_{name.removeprefix('episodic_')}": value for name, value in each.items()}}
            for each in (mean_of(scores), *scores)
        )
        for name, own in zip(self.members.names, own_results, strict=True) if self.members else ():
            folder.write_json(self.run / name / folder.RESULT, own)
        folder.write_json(self.run / folder.RESULT, result := result | dict(ending))
        if not scores:
            advice = "No simulator has scored its policy: `gatherrl eval` does, given one as --env-id."
            print(f"{step:,} updates took {result['wall_seconds']:.1f} s, in {self.run}. {advice}")
            return result
        gain = result["eval_return"] - result.get("random_return", 0.0)
        size = min(filter(None, (abs(gain), abs(result["eval_return"]))), default=0) / 10
        returns = ", ".join(f"{name} {digits(x, size)}" for name, x in result.items() if "eval_return" in name)
        games = [name for name in result if name.startswith(("eval_against/", "eval_exploitability", "eval_win_rate"))]
        returns += "".join(f", {name} {digits(result[name])}" for name in games)
        returns += " (of episodes that were cut short)" * ("eval_cut_episodes" in result)
        steps = f"{step:,} steps" + " with no update" * (updates == 0)
        with contextlib.suppress(OSError):  # after a SIGHUP the terminal is gone
            print(f"{returns} after {steps} and {result['wall_seconds']:.1f} s, in {self.run}")
            if "verdict" in result:
                verdict, baseline = result["verdict"].capitalize(), digits(result["random_return"], size)
                print(f"{verdict}. A random policy scores {baseline}. {result['next_step']}")
        return result

    def write_member_configs(self, members: Members) -> None:
        config = folder.read_config(self.run)
        del config["members"]
        for number, (name, flags) in enumerate(zip(members.names, members.flags, strict=True)):
            own = {"args": {**config["args"], **flags}, "member": number, "run_id": f"{config['run_id']}-{number}"}
            (self.run / name).mkdir(parents=True, exist_ok=True)
            folder.write_json(self.run / name / folder.CONFIG, config | own)

    def write_members(self, members: Members, policy: Any, header: Mapping[str, Any]) -> None:
        """`policy.member(number)` is one member's policy."""
        rows, program = read_rows(self.run / folder.METRICS), None
        for name in members.names:
            (self.run / name / folder.RESULT).unlink(missing_ok=True)
        self.write_member_configs(members)
        for number, name in enumerate(members.names):
            path, own = self.run / name, policy.member(number).cpu()
            with folder.replacing(path / folder.SCRIPT) as file:
                file.write((self.run / folder.SCRIPT).read_bytes())
            write_rows(path / folder.METRICS, [own_columns(row, f"{name}/") for row in rows])
            save_checkpoint(path / folder.CHECKPOINT, {**header, "state": {"policy": own.state_dict()}})
            # Members differ only in their tensors, and exporting takes much longer than copying those.
            program = program or export.export_policy(own, header["obs_sample"])
            with torch.no_grad():
                for key, value in own.state_dict().items():
                    program.state_dict[key].copy_(value)
            export.save_policy(path / folder.POLICY, program)
