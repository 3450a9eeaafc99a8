"""The bookkeeping around a script's loop. The script calls it; it never calls the script's loop."""

import contextlib
import copy
import functools
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from gpu_envs.objects import id_of
from gpu_envs.sources import forget_edited_files

from ..lost import without_lost_steps
from .dry_run import observer_of
from .ending.budget import Budget, budget_warning, count_updates
from .execution import Accelerator, uses_inductor
from .logs.clock import Clock
from .logs.curves import explained_variance, learning_rate_of
from .logs.logger import Logger
from .logs.metrics import CallHistory, PendingMetrics
from .logs.trackers import require_installed
from .messages.errors import Diverged, RunError, notify
from .messages.numbers import digits
from .messages.redaction import redacted
from .opening import RunFolder
from .opponents.loading import POOL
from .opponents.sides import Sides
from .parallel.members import Members
from .parallel.rank_group import RankGroup
from .parallel.ranks import Ranks
from .results import Exporter
from .resuming import start_or_resume
from .scoring import Scorer, can_score, ending_of, evaluate_now, is_out_of_time
from .startup import hardware
from .startup.flag import check_flags, check_ranges, declared_roles, open_flags, spell
from .startup.parsing import check_numbers
from .startup.process import start_time
from .startup.randomness import seed_everything
from .startup.sizes import SizeCheck, Sizes
from .startup.supports import Supports
from .stopping.signals import Signals
from .stopping.simulator_faults import refusal_of_exit
from .store import upgrade
from .store.checkpoint import Checkpointer
from .store.kept_policies import KeptPolicies
from .store.settings import FREE_FLAGS
from .stream import PoolStream, Stream
from .stream_setup import make_stream, refuse_stream_flags
from .tasks.chunks import ChunkDiscount
from .unsaved import UnsavedWatch

T = TypeVar("T")
WATCHED = {
    "obs": "observation",
    "vector": "observation",
    "action": "action",
    "next_obs": "next observation",
    "next_vector": "next observation",
    "next_value": "value of the next observation",
    "reward": "reward",
}
MAX_SEED = 2**31 - 2  # the next one is evaluation's
LONG_EPISODE = 1000
NEVER_KEPT = FREE_FLAGS | {"env_id", "seed"}


def check_common_flags(args: Any) -> None:
    positive = "total_timesteps num_envs log_interval eval_episodes"
    check_flags(args, positive=positive, non_negative="eval_interval checkpoint_seconds")
    check_ranges(args)
    check_numbers(*Sizes.of(args))
    if not 0 <= args.seed <= MAX_SEED:
        raise RunError(f"--seed must be from 0 to {MAX_SEED}, not {args.seed}.")
    require_installed(args)


class Run:
    """Seeds everything and picks the device; later it keeps the run folder, the logs and the checkpoints.

    `product_size`, the multiplications in an update's typical matrix product, picks the CPU library that does them.
    By default it follows from the flags.
    `members` makes it a population, with the flags that are each member's own. Each member has an equal stretch of the
    environments, `step` counts one member's steps, and `evaluate` gives each member's.
    `distributed` says that the script uses `ranks`, so that torchrun may start several of it.
    """

    def __init__(
        self,
        args: Any,
        script: str | Path,
        *,
        product_size: float | None = None,
        members: Sequence[Mapping[str, Any]] = (),
        distributed: bool = False,
    ) -> None:
        upgrade.require_run_args(type(args))
        redacted(vars(args))
        check_common_flags(args)
        self._cleanup, self._given = contextlib.ExitStack(), args
        if declared := declared_roles(args):
            args = copy.copy(args)
        else:
            self._cleanup.callback(upgrade.borrow(args))
        args.env_id = id_of(args.env_id)
        forget_edited_files()
        self._args, self._roles = args, upgrade.roles_of(args)
        self.ranks = Ranks(args)
        self._group = group = RankGroup(self.ranks)
        if not (group.alone or distributed):
            others = "ppo_gpu, mappo_gpu, maddpg_gpu, maddpg_swarm_gpu and grpo_lm_gpu"
            raise RunError(f"{Path(script).name} is one process: torchrun is for {others}.")
        self.device = hardware.choose_device(group.local_device(args.device))
        group.connect(self.device)
        self.precision = hardware.choose_precision(args.precision, self.device)
        self._product_size = product_size
        hardware.choose_products(self.device, product_size or math.inf)
        self._members = Members(members) if members else None
        self._record = RunFolder(self._roles, Path(script), group, self._members)
        self.folder = self._record.path
        self.began_in_release = bool(kept := group.on_first_rank(lambda: upgrade.kwargs_to_resume(self.folder)))
        if kept:
            args.env_kwargs = {**args.env_kwargs, **kept}
        if declared:
            vars(args).update(group.on_first_rank(lambda: upgrade.flags_to_resume(self.folder, args, NEVER_KEPT)))
        self._clock = Clock(start_time(), self.device)
        self._pending = PendingMetrics(self.device)
        self._accelerator = Accelerator(self._clock, group, args.execution != "auto", self._fall_back_to_capture)
        self._checkpointer = Checkpointer(self.folder, self.device, group)
        self._logger = Logger(self._pending, self._members, self._clock, group)
        self._exporter = Exporter(self.folder, self._members, self._clock)
        self._kept = KeptPolicies(self.folder, self._members, args.keep_checkpoints)
        self._unsaved = UnsavedWatch(lambda: self._checkpointer.named, group.notify)
        self._signals = Signals(self._describe_checkpoint)
        self._step = self._iteration_began = 0
        self._env: Any = None
        self._offline = False
        self._check_storage: Callable[[int], None]
        self._scorer: Scorer | None = None
        self._sides: Sides | None = None
        self._budget, self._evaluation_seconds, self._played = Budget(args), 0.0, list[Any]()
        self._first_episode_due = math.inf
        self._result: dict[str, Any] | None = None
        seed_everything(self.ranks.seed)
        if not open_flags(args):
            self._configure()

    @property
    def args(self) -> Any:
        """The run's own copy of the flags, with whatever it settles. The script goes on with these."""
        self._given = self._args
        return self._args

    @property
    def progress(self) -> float:
        """From 0 to 1 over the run, for schedules such as ε's. A plateau's cool-down hurries it to the end."""
        return self._budget.progress(self._step)

    @property
    def annealing(self) -> float:
        """The factor for a learning rate. It falls from 1 to 0: over a fixed budget, or in a plateau's cool-down."""
        return 1 - self._budget.cooled(self._step)

    @property
    def is_training(self) -> bool:
        """The condition of the script's loop. It is false after the budget, a cool-down, or `--max-minutes`."""
        return not (self._result or self._budget.stopped_by(self._step))

    @property
    def step(self) -> int:
        """Environment steps so far. The script adds its actions, and a chunk of them counts as all its steps."""
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step += (step - self._step) * getattr(self._env, "action_chunk", 1)

    def open(
        self,
        supports: Supports,
        *,
        env_defaults: Mapping[str, Any] | None = None,
        as_floats: bool = False,
        goals: bool = False,
        lacks_encoder: bool = False,
        **options: Any,
    ) -> Stream:
        """Make, seed, reset and check this rank's environments. Further keywords, such as `stagger`, go to `reset`.

        `env_defaults` are arguments for an environment that takes them, unless the user gives others. `as_floats` makes
        observations float32. `goals` is for hindsight replay, and `lacks_encoder` as in `Supports.check`.
        """
        stream = make_stream(self, Stream, supports, env_defaults or {})
        count = (len(self._members.names) if self._members else 1) * self.ranks.share("num_envs")
        stream._start(count, self.ranks.seed, supports, options, as_floats, goals, lacks_encoder)
        return stream

    def open_pool(self, supports: Supports, **limits: Any) -> PoolStream:
        """As `open`, for environments that step at their own pace. `limits` are those of `gpu_envs.make_async`."""
        stream = make_stream(self, PoolStream, supports, {}, **limits)
        stream._start(self._args.num_envs, self.ranks.seed, supports, {})
        return stream

    def settle(self, name: str, rule: Callable[[], Any]) -> None:
        """If that flag is None, set it in `args`: as the stored run or its parent had it, or else by the `rule`."""

        def value() -> Any:
            return rule() if (stored := self._record.stored_flags()) is None else stored.get(name) or False

        if getattr(self._args, name) is None:
            setattr(self._args, name, self._group.on_first_rank(value))

    def restore(
        self,
        env: Any,
        obs: Tensor | Any = None,
        info: Mapping[str, Tensor] | Any = None,
        episode: Mapping[str, Tensor] | Any = None,
        **parts: Any,
    ) -> None:
        """Name everything that a checkpoint must hold, open the run folder, and resume if it has a checkpoint.

        A part is a tensor, has `state_dict` and `load_state_dict`, or is None. The one named `policy` is what gets
        exported. `episode` has tensors that start each episode as zeros. All ranks start with the first one's modules.
        `env` is a `Stream`, and the policy is then evaluated in new copies of its environment. Or it is an environment,
        with the `obs` and the entries of `info` that the script carries along. A text environment has no `obs`.
        """
        if "policy" not in parts:
            raise TypeError("restore() needs policy=, the module to export.")
        if left := open_flags(self._args):
            raise RunError(f"Only run.open() can give {spell(next(iter(left)))} a value that suits the task: set it.")
        if isinstance(stream := env, Stream):
            if self._members and self._args.opponent == POOL:
                raise RunError("A population has no one policy to fill a pool with: name a fixed --opponent.")
            self._sides = stream._sides
            self._sides.begin(stream.env, parts["policy"])
            if stream.env.simulates:
                self._scorer = Scorer(stream, parts["policy"], self._members, self._args.eval_episodes, self.accelerate)
                if self._args.capture_video and self.device.type != "meta":
                    self._scorer.require_picture()
            parts |= {"opponents": self._sides} if self._sides.state_dict() else {}
            self._offline = stream._offline
            env, info = stream.env, dict(stream._current)
            obs = info.pop("obs")
        else:
            refuse_stream_flags(self._args)
        self._env = env
        self._chunks.confirm(env)
        if vars(self._given) != vars(self._args):
            raise RunError("This run has settled some of the flags: after making the Run, write `args = run.args`.")
        obs = torch.zeros(self._args.num_envs, 0) if obs is None else obs
        parts |= {"members": self._members} if self._members else {}
        self._checkpointer.register(env, obs, info, episode, parts)
        start_or_resume(self, obs, parts)
        if self._sides and self.device.type != "meta":
            self._sides.start_pool()

    def accelerate(
        self, function: Callable[[], T], capturable: bool = True, calls: int = 1, eager: bool = False
    ) -> Callable[[], T]:
        """`calls` calls of the closure in this run's mode. One that steps an outside simulator is not `capturable`.

        The work around that simulator is still recorded. `eager` is for a closure that branches on a tensor on purpose.
        """
        execution = "eager" if eager else self.execution
        if self._accelerator.evaluating:
            return self._accelerator.wrap(function, execution, capturable, calls)
        return self._observer.accelerate(functools.partial(self._for_training, execution), function, capturable, calls)

    def accelerate_and_log(
        self, function: Callable[[], Mapping[str, Tensor | float]], calls: int
    ) -> Callable[[], None]:
        """As `log(accelerate(function)())` in a loop of `calls`, but with no Python between the calls."""
        history = CallHistory(calls, self.device)
        fast = self.accelerate(history.keeping(function), calls=calls)

        def call() -> None:
            history.note_names(fast())
            self._log_history(history)

        return call

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Matrix products inside it use `--precision`."""
        if self.precision == "fp32" or self.device.type == "meta":
            return contextlib.nullcontext()
        if self.precision == "tf32":
            from .networks.tf32 import tf32_products  # its operators take a moment to define

            return tf32_products()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def __enter__(self) -> Self:
        self._cleanup.enter_context(self._observer.driving())
        if self._observer.dry:
            return self
        self._cleanup.enter_context(self._signals.installed())
        if not self._result and (warning := budget_warning(self._roles)):
            self._group.notify(warning)
        if self._env and self._env.max_episode_steps is None and self.ranks.first and not self._offline:
            self._first_episode_due = self.step + LONG_EPISODE * self._args.num_envs
        hidden = not (self._args.progress and self.ranks.first) or self._result is not None
        total = self._budget.end
        self._bar = tqdm(total=total, initial=self.step, unit="step", unit_scale=True, disable=hidden, mininterval=0.5)
        self._cleanup.callback(self._bar.close)
        self._clock.charge_startup()
        self._checkpointer.saved_at = time.monotonic()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._cleanup.close()
        if error and self._group.is_disconnect(error):
            raise self._group.disconnect_error(error) from None
        if refusal := refusal_of_exit(error):
            raise RunError(f"{refusal} {self._describe_checkpoint()}") from error
        if isinstance(error, Diverged):
            self._check_storage(self.step)  # an overflow in replay would be the cause
            error.args = (f"{error} {self._describe_checkpoint()}",)

    def crossed(self, period: float) -> int:
        """How many multiples of `period` this iteration's steps have passed. None if the period is 0."""
        return math.floor(self.step / period) - math.floor(self._iteration_began / period) if period else 0

    def watch(self, values: Mapping[str, Tensor], steps: int | None = None) -> None:
        """Stop the run, a little later, if any of these is not finite. Nothing is read from the device now.

        List them in the order in which they arise. For a whole rollout, `steps` is the length of their first axis.
        """
        if steps is None:
            self._pending.add(values, self.step, logged=False)
        else:
            stride = self._args.num_envs * getattr(self._env, "action_chunk", 1)
            self._pending.add_rollout(values, range(self.step - (steps - 1) * stride, self.step + 1, stride))

    def watch_rollout(self, rollout: Any) -> None:
        """`watch` the observations, actions and rewards of a `RolloutBuffer` that has just been filled."""
        fields = {label: rollout[name] for name, label in WATCHED.items() if name in rollout}
        self.watch({label: x for label, x in fields.items() if x.is_floating_point()}, rollout.num_steps)

    def log(self, values: Mapping[str, Tensor | float]) -> None:
        """Watch these, and put their means in the next row of metrics.jsonl."""
        self._pending.add(values, self.step, logged=True)
        if self._members:
            self._members.add(values)

    def log_explained_variance(self, values: Tensor, advantages: Tensor) -> None:
        """Of a rollout's targets, `values + advantages`, if a row is due. Both are [steps, environments, ...]."""
        if self.crossed(self._args.log_interval) and not self._observer.dry:
            self.log(explained_variance(values, advantages, len(self._members.names) if self._members else 1))

    def end_iteration(self, evaluate: Callable[[], Any] | None = None) -> None:
        """Evaluate, write a row and save a checkpoint, each if it is due. Exits here if a signal asked for it.

        `evaluate` takes the place of a stream's own evaluation.
        """
        if self._sides and self.device.type != "meta":
            self._sides.end_iteration(self.crossed)
        if not self._observer.dry:
            if self._budget.stopped_by(self._iteration_began) in ("plateau", "max_minutes"):
                self.finish(evaluate)  # this script's loop does not ask `is_training`
                raise SystemExit(0)
            self._do_what_is_due(evaluate)
        self._iteration_began = self.step
        self._observer.end_iteration()

    def finish(self, evaluate: Callable[[], Any] | None = None) -> dict[str, Any]:
        """Write the last checkpoint and policy.pt2, evaluate, and write result.json, which marks the run's end."""
        self._observer.finish()
        if self._result:
            if self._result.get("stopped_by") == "max_minutes":
                self._group.notify(f"The run in {self.folder} has used its time. It goes on with more --max-minutes.")
            else:
                self._group.notify(f"The run in {self.folder} is finished. A larger --total-timesteps extends it.")
        else:
            self._bar.close()
            if self._checkpointer.saved_step != self.step:
                self._save()
            self._result, stop = self._group.on_first_rank(lambda: (self._export(evaluate), self._signals.stop))
            if not self._result:
                self._stop(stop or signal.SIGTERM, f"saved step {self.step:,} and the policy, which is not yet scored")
        self._group.close_at_exit()
        return self._result

    def _for_training(self, execution: str, function: Callable[[], T], capturable: bool, calls: int) -> Callable[[], T]:
        repeat = functools.partial(self._accelerator.wrap, function, execution, capturable)
        fast = repeat(calls) if capturable else without_lost_steps(self._env, repeat, calls)
        # Watching would keep torch's compiler from the first call, and may round it otherwise than a later one.
        compiled = uses_inductor(execution, self.device)
        goes_on = self._checkpointer.saved_step is not None and not self._args.allow_changed_code
        return fast if compiled or goes_on or self.device.type == "meta" else self._unsaved.wrap(function, fast)

    def _do_what_is_due(self, evaluate: Callable[[], Any] | None) -> None:
        if not self._iteration_began:
            self._checkpointer.require_whole()
        budget = self._budget
        measures = self._args.stop_at_plateau and budget.stretch_of(self.step) > budget.stretch_of(
            self._iteration_began
        )
        if self._args.max_minutes:
            budget.out_of_time = bool(self._group.maximum((is_out_of_time(self),))[0])
        if self.crossed(self._args.eval_interval) and not budget.out_of_time:
            self._write_row(evaluate_now(self, evaluate) if self.ranks.first else [])
        elif self.crossed(self._args.log_interval) or measures or not self.is_training:
            self._write_row([])
        if measures and budget.looks(self.step) and self._group.on_first_rank(lambda: budget.is_flat(self.step)):
            budget.plateau_at = self.step
            self._bar.total = budget.end
            self._group.notify(f"The return has stopped rising, so the run cools down and ends at step {budget.end:,}.")
        self._bar.update(min(self.step, budget.end) - self._bar.n)
        due = self._signals.save or 0 < self._args.checkpoint_seconds <= time.monotonic() - self._checkpointer.saved_at
        save, stop = self._group.maximum((due, self._signals.stop or 0))
        if save or stop:
            self._signals.save = False
            if stop == signal.SIGTERM and self.ranks.first:
                self._logger.trackers.mark_preempted()  # first, since saving may outlast the warning
            self._save()
            if stop:
                self._stop(stop, f"saved step {self.step:,}")

    def _stop(self, number: int, outcome: str) -> NoReturn:
        advice = f"To go on, run the same command with --run-dir {self.folder}"
        self._group.notify(f"{signal.Signals(number).name}: {outcome}. {advice}")
        self._group.close_at_exit()
        raise SystemExit(128 + number)

    def _describe_checkpoint(self) -> str:
        saved = self._checkpointer.saved_step
        return "No checkpoint was due yet." if saved is None else f"The checkpoint from step {saved:,} is kept."

    def _log_history(self, history: CallHistory) -> None:
        if self._members:
            raise TypeError("A population has a value for each member: use log(), not accelerate_and_log().")
        self._pending.add_rows(history.names, history.rows(), self.step)

    def _fall_back_to_capture(self) -> None:
        self.execution = "capture"
        self._record.note_execution(self.execution)

    def _configure(self) -> None:
        """Once every flag has its value."""
        args = self._args
        self._chunks = ChunkDiscount(self._roles)
        self.execution = hardware.choose_execution(args.execution, self.device, hardware.mode_for_length(self._roles))
        members = len(self._members.names) if self._members else 1
        self._sizes = SizeCheck(self._roles, self.device, self.precision, self.ranks.count, members)
        self._observer = observer_of(self)

    def _save(self) -> None:
        self._check_storage(self.step)
        self._record.note_inputs()
        rows = self._logger.sync()
        bookkeeping = {"seconds": self._clock.state_dict(), **rows, **self._accelerator.state_dict()}
        bookkeeping |= self._budget.state_dict()
        with self._signals.writing():
            self._checkpointer.save(self.step, bookkeeping)
            if self.ranks.first and self._kept.keep_all:
                self._kept.note(self._checkpointer.parts["policy"], self._checkpointer.header(self.step))

    def _write_row(self, scores: Sequence[Mapping[str, float]]) -> None:
        self._check_storage(self.step)
        self.log(learning_rate_of(self._checkpointer.parts))
        row = self._logger.write_row(self.step, self._env, scores)
        if "charts/episodic_return" in row:
            self._bar.set_postfix_str(f"return {digits(row['charts/episodic_return'])}", refresh=False)
            episodes = self._logger.episodes or self._args.num_envs  # a script may log its returns itself
            self._budget.note(self._iteration_began, self.step, row["charts/episodic_return"], episodes)
            self._first_episode_due = math.inf
        elif self._offline and scores:
            self._budget.note(self._iteration_began, self.step, row["eval/episodic_return"], self._args.num_envs)
        elif self.step >= self._first_episode_due:
            notify(
                f"No episode has ended in {LONG_EPISODE:,} steps of each environment, and {self._args.env_id} has no "
                "known time limit. If its episodes never end, set max_episode_steps: evaluation waits for their end."
            )
            self._first_episode_due = math.inf

    def _export(self, evaluate: Callable[[], Any] | None) -> dict[str, Any] | None:
        """The policy comes first, so that no trouble in the evaluation costs it."""
        parts = self._checkpointer.parts
        with self._signals.writing():
            self._exporter.write_policy(parts["policy"], self._checkpointer.header(self.step))
        try:
            scores = evaluate_now(self, evaluate)
        except (Exception, SystemExit):
            notify(f"The final evaluation failed. The policy is in {self.folder}, and the same command scores it.")
            raise
        self._record.note_inputs()
        is_whole = scores or not can_score(self)
        if self._members:
            self._exporter.write_member_configs(self._members)
        return (
            self._exporter.write_result(self.step, count_updates(parts), scores, ending_of(self)) if is_whole else None
        )
