"""Start a run in its folder, or go on with the one that is there."""

import contextlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .messages.errors import notify
from .precision_checks import StorageCheck
from .startup import hardware
from .stopping.simulator_faults import close_or_warn
from .store import folder
from .store.checkpoint import require_host_memory
from .store.init_from import start_from_parent

if TYPE_CHECKING:
    from .run import Run


def start_or_resume(run: "Run", obs: Tensor, parts: Mapping[str, Any]) -> None:
    checkpointer = run._checkpointer
    with run._cleanup as cleanup:
        cleanup.callback(run._record.inputs.close)
        cleanup.callback(close_or_warn, run._env)
        run._sizes.finish(run._env, obs)
        if run.device.type not in ("cpu", "meta"):
            require_host_memory(checkpointer.parts, run._args.total_timesteps, run._group.local_count)
        run._group.broadcast_modules(checkpointer.modules)
        if not run._observer.dry:
            agreed = run._group.on_first_rank(lambda: open_folder(run, cleanup))
            run._result, checkpointer.saved_step, run.execution, run.precision = agreed
        # Again, since a simulator may have set torch's switches as it was made.
        hardware.choose_products(run.device, run._product_size or math.inf)
        if run._result:
            run._step = run._result["env_steps"]
        elif checkpointer.saved_step is not None and not run.ranks.first:
            load(run)
        elif checkpointer.saved_step is None and run._args.init_from:
            run._group.broadcast_modules(checkpointer.modules)
        run._check_storage = StorageCheck(parts, run._roles, run.step)
        run._observer.restored()
        run._cleanup = cleanup.pop_all()


def open_folder(run: "Run", cleanup: contextlib.ExitStack) -> tuple[dict[str, Any] | None, int | None, str, str]:
    """Returns what all ranks must agree on: any result, the checkpoint's step, the execution and the precision."""
    record, checkpointer = run._record, run._checkpointer
    run._result = record.claim(run._env, cleanup)
    if not run._result:
        metrics_bytes = resume(run, record.old) if record.old else 0
        if run._args.init_from and checkpointer.saved_step is None:
            origin = start_from_parent(run.folder, run._roles, run._env, checkpointer.parts, bool(record.old))
            record.config["origin"] = origin
        run._kept.open(run.step)
        resolved = {"device": str(run.device), "execution": run.execution, "precision": run.precision}
        record.write(run.step, resolved)
        run._logger.open(run.folder, record.config, run.step, metrics_bytes)
        cleanup.callback(lambda: run._logger.close(run._result))
    return run._result, checkpointer.saved_step, run.execution, run.precision


def resume(run: "Run", old: Mapping[str, Any]) -> int:
    """Load the checkpoint, if there is one, and return how many bytes of metrics it vouches for."""
    args = run._args
    if not (run.folder / folder.CHECKPOINT).exists():
        notify(f"The run in {run.folder} has no checkpoint, so it starts over.")
        return 0
    if torch.device(old["resolved"]["device"]).type == run.device.type:
        if args.execution == "auto" and old["resolved"]["execution"] != run.execution:
            run.execution = hardware.choose_execution(old["resolved"]["execution"], run.device)
        if args.precision == "auto":
            run.precision = old["resolved"]["precision"]
    metrics_bytes = load(run)
    notify(f"Resuming the run in {run.folder} from step {run.step:,}.")
    if args.total_timesteps > old["args"]["total_timesteps"]:
        notify(f"Extending it to {args.total_timesteps:,} steps: annealed schedules jump to match the new total.")
    return metrics_bytes


def load(run: "Run") -> int:
    saved = run._checkpointer.load(edited=run._args.allow_changed_code)
    run._step = run._iteration_began = saved["step"]
    run._pending.totals = saved["unwritten_metrics"]
    if not run._args.allow_changed_code:
        run._accelerator.load_state_dict(saved)
    run._clock.load_state_dict(saved["seconds"])
    run._budget.load_state_dict(saved)
    return saved["metrics_bytes"]
