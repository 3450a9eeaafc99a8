"""A population's members: their own columns while it trains, and a run folder for each when it has finished."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import checkpoint, folder
from .export import export_policy, save_policy
from .metrics import read_rows, write_rows

PREFIX = "members/"


class Members:
    """`flags` has, for each member, the flags that a run of it alone would have otherwise."""

    def __init__(self, flags: Sequence[Mapping[str, Any]]) -> None:
        self.flags = flags
        self.names = [f"{PREFIX}{number}" for number in range(len(flags))]
        self.totals: dict[str, tuple[Tensor, int]] = {}

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        """Keep the values that have one entry for each member."""
        for name, value in values.items():
            if isinstance(value, Tensor) and value.shape == (len(self.names),):
                total, count = self.totals.get(name, (None, 0))
                self.totals[name] = (
                    value.detach().clone() if total is None else value.detach() + total.to(value),
                    count + 1,
                )

    def pop_columns(
        self, episodes: Sequence[Mapping[str, float]], scores: Sequence[Mapping[str, float]]
    ) -> dict[str, float]:
        means = {name: (total / count).tolist() for name, (total, count) in self.totals.items()}
        self.totals = {}
        columns: dict[str, float] = {}
        for number, member in enumerate(self.names):
            columns |= {f"{member}/charts/{name}": value for name, value in episodes[number].items()}
            columns |= {f"{member}/{name}": values[number] for name, values in means.items()}
            for name, value in scores[number].items() if scores else ():
                columns |= {f"{member}/eval/{name}": value} if name != "episodes" else {}
        return columns

    def state_dict(self) -> dict[str, tuple[Tensor, int]]:
        return self.totals

    def load_state_dict(self, state: Mapping[str, tuple[Tensor, int]]) -> None:
        self.totals = {name: (total.clone(), count) for name, (total, count) in state.items()}

    def write(self, run: Path, policy: Any, saved: Mapping[str, Any], results: Sequence[Mapping[str, Any]]) -> None:
        """`policy.member(number)` is one member's policy, and `saved` what else rebuilding it needs."""
        config, rows, program = folder.read_config(run), read_rows(run / folder.METRICS), None
        del config["members"]
        for number, (name, flags, result) in enumerate(zip(self.names, self.flags, results, strict=True)):
            path, own = run / name, policy.member(number).cpu()
            path.mkdir(parents=True, exist_ok=True)
            (path / folder.RESULT).unlink(missing_ok=True)
            differences = {
                "args": {**config["args"], **flags},
                "member": number,
                "run_id": f"{config['run_id']}-{number}",
            }
            folder.write_json(path / folder.CONFIG, {**config, **differences})
            with folder.replacing(path / folder.SCRIPT) as file:
                file.write((run / folder.SCRIPT).read_bytes())
            write_rows(path / folder.METRICS, [own_columns(row, f"{name}/") for row in rows])
            checkpoint.save_checkpoint(path / folder.CHECKPOINT, {**saved, "state": {"policy": own.state_dict()}})
            # Members differ only in their tensors, and exporting takes much longer than copying those.
            program = program or export_policy(own, saved["obs_sample"])
            with torch.no_grad():
                for key, value in own.state_dict().items():
                    program.state_dict[key].copy_(value)
            save_policy(path / folder.POLICY, program)
            folder.write_json(path / folder.RESULT, result)


def own_columns(row: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    own = {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
    return {**{name: row[name] for name in ("step", "wall_seconds", "charts/SPS")}, **own}
