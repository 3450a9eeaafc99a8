"""What a finished run leaves: the deterministic policy as a file that torch alone can run, and the result."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..language import LanguageModel
from ..logs.clock import Clock
from ..logs.metrics import mean_of, read_rows, write_rows
from ..parallel.members import Members, own_columns
from ..sources import ledger
from ..startup.process import peak_bytes
from . import folder
from .checkpoint import save_checkpoint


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
                save_policy(self.run / folder.POLICY, export_policy(policy, header["obs_sample"]))

    def write_result(self, step: int, updates: int | None, scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
        """Returns the result. `scores` has each member's."""
        costs = {
            "env_steps": step,
            **({} if updates is None else {"updates": updates}),
            "wall_seconds": self.clock.wall(),
            "startup_seconds": self.clock.spent["startup"],
            "steps_per_second": step / self.clock.training(),
            "peak_bytes": peak_bytes(),
        }
        result, *own_results = (
            {**costs, **{f"eval_{name.removeprefix('episodic_')}": value for name, value in each.items()}}
            for each in (mean_of(scores), *scores)
        )
        for name, own in zip(self.members.names, own_results, strict=True) if self.members else ():
            folder.write_json(self.run / name / folder.RESULT, own)
        folder.write_json(self.run / folder.RESULT, result)
        returns = ", ".join(f"{name} {value:.2f}" for name, value in result.items() if name.startswith("eval_return"))
        returns += " (of episodes that were cut short)" * ("eval_cut_episodes" in result)
        steps = f"{step:,} steps" + " with no update" * (updates == 0)
        with contextlib.suppress(OSError):  # after a SIGHUP the terminal is gone
            print(f"{returns} after {steps} and {result['wall_seconds']:.1f} s, in {self.run}")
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
            program = program or export_policy(own, header["obs_sample"])
            with torch.no_grad():
                for key, value in own.state_dict().items():
                    program.state_dict[key].copy_(value)
            save_policy(path / folder.POLICY, program)


def export_policy(policy: nn.Module, obs: Tensor) -> Any:
    """A CPU program for any batch size, from observations shaped like a row of `obs`.

    `policy.extra_inputs`, if there is one, has a row of each further argument of `forward`.
    """
    # Batch 1 would be taken as fixed, and a slice of `obs` would drag its whole base into the file.
    rows = [obs[0], *getattr(policy, "extra_inputs", {}).values()]
    example = tuple(torch.zeros(2, *row.shape, dtype=row.dtype) for row in rows)
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    program = torch.export.export(policy, example, dynamic_shapes=({0: torch.export.Dim("batch")},) * len(rows))
    for node in list(program.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)  # a cast's input may be of any dtype, and on any device
        node.meta.pop("stack_trace", None)  # the author's paths and source lines
    program.graph_module.recompile()
    return program


def save_policy(path: Path, program: Any) -> None:
    with folder.replacing(path) as file:
        torch.export.save(program, file)
    ledger.remember(path.read_bytes())
