"""What the doctor checks, most valuable first."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gpu_buffers
import gpu_envs

from ...speed.workers import ppo, training
from ..scripts import shipped_scripts

SCRIPT_KINDS = ("capture", "continuous", "outside", "learns", "speed", "graph")
KINDS = (*SCRIPT_KINDS, "compiled", "scaling", "agents", "gather", "rejax")
ENV_COUNTS = tuple(4**power for power in range(4, 10))
ROLLOUT_STEPS = 32
# Rough, and only to decide what may run side by side: a process with a GPU's context, and PPO's need for each step.
PROCESS_GB, GB_PER_PPO_STEP = 1.5, 1.5e-6


@dataclass(frozen=True)
class Check:
    kind: str
    subject: str
    worker: str
    """".module:function", which takes the device and `arguments`, and returns the figures."""
    arguments: dict[str, Any] = field(default_factory=dict)
    timed: bool = False
    """It gets ready beside others, and then has the machine to itself."""
    gigabytes: float = PROCESS_GB
    code: str = ""
    """A hash of what it checks. A result counts only for that."""

    @property
    def name(self) -> str:
        return f"{self.kind} {self.subject}".strip()


MACHINE = Check("machine", "", ".machine:describe")


def plan(scripts: Mapping[str, Path], kinds: tuple[str, ...]) -> list[Check]:
    folders = (Path(gpu_buffers.__file__).parent, Path(gpu_envs.__file__).parent, Path(__file__).parents[1])
    files = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h"))
    library = b"".join(path.read_bytes() for path in files)
    checks, shipped = [], shipped_scripts()

    def add(kind: str, subject: str, worker: str, gigabytes: float = 0, **arguments: Any) -> None:
        code = hashlib.sha256(library + (Path(arguments["script"]).read_bytes() if "script" in arguments else b""))
        timed = worker.startswith(".timing")
        checks.append(Check(kind, subject, worker, arguments, timed, PROCESS_GB + gigabytes, code.hexdigest()[:16]))

    for name, path in scripts.items():
        for mode in ("capture", "graph"):
            add(mode, name, ".matching:match", script=str(path), execution=mode)
        for task in ("continuous", "outside"):
            add(task, name, f".matching:match_{task}", script=str(path))
        add("learns", name, ".learning:learn", script=str(path))
        add("speed", name, ".timing:script_speed", script=str(path), flags="")
    add("compiled", "simulator", ".compiled:match_compiled")
    for count in ENV_COUNTS:
        subject, gigabytes = f"{count:,} environments", count * ROLLOUT_STEPS * GB_PER_PPO_STEP
        flags = f"{ppo.script_flags(count, ROLLOUT_STEPS)} --total-timesteps 1e9"
        add("scaling", subject, ".timing:script_speed", gigabytes, script=str(shipped["ppo_gpu"]), flags=flags)
        add("rejax", subject, ".timing:rejax_speed", gigabytes, num_envs=count, num_steps=ROLLOUT_STEPS)
    for agents in (3, 48):
        subject, rows = f"{agents} agents", training.buffer_size(agents)
        flags = f"--preset original --env-kwargs N={agents} --buffer-size {rows}"
        gigabytes = rows * training.transition_bytes(agents) / 1e9
        add("agents", subject, ".timing:script_speed", gigabytes, script=str(shipped["maddpg_gpu"]), flags=flags)
        add("gather", subject, ".timing:gather_speed", 2.5, agents=agents)
    return sorted((check for check in checks if check.kind in kinds), key=lambda check: KINDS.index(check.kind))
