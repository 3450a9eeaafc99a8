"""The flags that every script has, and that no paper mentions."""

import inspect
import sys
from abc import ABCMeta
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..messages.errors import RunError
from .flag import Finite, Positive, check_ranges, open_flags


class TakingPresets(ABCMeta):
    """`Args(preset="short", ...)` starts from that entry of the `PRESETS` beside the class, as `--preset` does."""

    def __call__(cls, *args: Any, **flags: Any) -> Any:
        if "preset" not in flags or "preset" in getattr(cls, "__dataclass_fields__", ()):
            return super().__call__(*args, **flags)
        modules = (sys.modules.get(base.__module__) for base in cls.__mro__)
        presets: Any = next((module.PRESETS for module in modules if module and hasattr(module, "PRESETS")), {})
        chosen = preset_of(presets, name := flags.pop("preset"))
        kwargs = {"env_kwargs": chosen["env_kwargs"] | flags.get("env_kwargs", {})} if "env_kwargs" in chosen else {}
        made = super().__call__(*args, **chosen | flags | kwargs)
        made.preset = name
        return made

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        """So that `help` and a notebook's completion list the flags."""
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def preset_of(presets: Mapping[str, Mapping[str, Any]], name: str | None) -> dict[str, Any]:
    if name is not None and name not in presets:
        raise RunError(f"There is no preset {name!r}. This script has: {', '.join(presets) or 'none'}.")
    return dict(presets[name]) if name else {}


@dataclass(kw_only=True)
class RunArgs(metaclass=TakingPresets):
    """Derive a script's `Args` from this, and repeat a field there to give it another default.

    From Python, `Args` also takes `preset=`, and as `env_id` whatever `gpu_envs.make` does.
    """

    device: str = "auto"
    """auto, cpu, cuda or cuda:N"""
    execution: Literal["auto", "eager", "capture", "graph", "compile"] = "auto"
    """graph records and compiles, capture only records, compile is torch.compile; auto is graph on a CPU"""
    precision: Literal["fp32", "tf32", "bf16", "auto"] = "fp32"
    """of the networks' hidden layers; auto is bf16 where the hardware has it"""
    run_dir: str | None = None
    """the run folder, by default a new one under runs/; a run already in it is resumed"""
    exp_name: str | None = None
    """names the experiment in wandb, in reports and in a new run folder; by default the script's name"""
    init_from: str | None = None
    """a run whose weights and normalisers this one starts with; {seed} in it stands for this run's"""
    opponent: str | None = None
    """plays the other seats of a game: a run, my_file.py:act, random, or pool for this run's earlier policies"""
    team: str | None = None
    """the team or agent that learns against --opponent; by default every seat of a turn-based game or a pool"""
    eval_opponent: str | None = None
    """the fixed opponent of evaluations and best.pt; by default --opponent, or else the game's own or random"""
    keep_checkpoints: bool = False
    """keep the policy of every evaluation and checkpoint, and not only the last and the best"""
    checkpoint_seconds: float = 300.0
    """time between checkpoints; 0 saves only on a signal and at the end"""
    allow_changed_code: bool = False
    """resume although the script, the simulator or a file that they read has changed"""
    stop_at_plateau: bool | None = None
    """cool down and stop once the return no longer rises; by default, if --total-timesteps is left to the task"""
    plateau_above: Finite | None = None
    """only a return above this can be a plateau; by default 0, if random play shows that rewards can be positive"""
    max_minutes: Positive | None = None
    """end the run, scored and exported, within this wall time; running it again with more goes on"""
    reward_offset: Finite | None = None
    """taken off every training reward; by default, any large constant that random play shows"""
    verdict: bool = True
    """at the end, also score a random policy and sampled actions, and say how the run went"""
    log_interval: int = 10_000
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = 1_000_000
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 100
    """episodes in each evaluation"""
    progress: bool = True
    """show a progress bar"""
    capture_video: bool = False
    """draw an episode at each evaluation, into the run folder's videos/ and to wandb"""
    track: bool = False
    """copy the metrics and the policy to wandb"""
    wandb_project_name: str = "gatherrl"
    """wandb's project"""
    wandb_entity: str | None = None
    """wandb's user or team"""
    tensorboard: bool = False
    """copy the metrics to the run folder's tensorboard/"""

    def __post_init__(self) -> None:
        """Refuse a value outside the range of its `flag` type."""
        check_ranges(self)
        if not open_flags(self):
            self.check_together()

    def check_together(self) -> None:
        """A script refuses here flags that contradict each other. It is called once all have their values."""
