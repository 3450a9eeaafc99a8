"""The bookkeeping around a script's loop. The script calls it; it never calls the script's loop."""

import contextlib
import copy
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from ..lost import without_lost_steps
from .budget import budget_warning, count_updates
from .chunks import ChunkDiscount
from .dry_run import observer_of
from .execution import Accelerator, uses_inductor
from .logs.clock import Clock
from .logs.logger import Logger
from .logs.metrics import CallHistory, PendingMetrics, mean_of
from .logs.trackers import require_installed
from .messages.errors import Diverged, RunError, notify
from .messages.redaction import redacted
from .opening import RunFolder
from .parallel.members import Members
from .parallel.rank_group import RankGroup
from .parallel.ranks import Ranks
from .precision_checks import StorageCheck
from .results import Exporter
from .startup import hardware
from .startup.flag import check_flags, check_ranges, declared_roles
from .startup.parsing import check_numbers
from .startup.process import start_time
from .startup.randomness import keeping_random_state, seed_everything
from .startup.sizes import SizeCheck, Sizes
from .startup.supports import Supports
from .stopping.signals import Signals
from .stopping.simulator_faults import close_or_warn, refusal_of_exit
from .store import folder, upgrade
from .store.checkpoint import Checkpointer, require_host_memory
from .store.init_from import start_from_parent
from .store.kept_policies import KeptPolicies
from .stream import PoolStream, Stream, with_known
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
        self._args, self._roles = args, upgrade.roles_of(args)
        self._chunks = ChunkDiscount(self._roles)
        self.ranks = Ranks(args)
        self._group = group = RankGroup(self.ranks)
        if not (group.alone or distributed):
            others = "ppo_gpu, mappo_gpu, maddpg_gpu and maddpg_swarm_gpu"
            raise RunError(f"{Path(script).name} is one process: torchrun is for {others}.")
        self.device = hardware.choose_device(group.local_device(args.device))
        group.connect(self.device)
        self.execution = hardware.choose_execution(args.execution, self.device, hardware.mode_for_length(self._roles))
        self.precision = hardware.choose_precision(args.precision, self.device)
        self._sizes = SizeCheck(self._roles, self.device, self.precision, self.ranks.count, len(members) or 1)
        self._product_size = product_size
        hardware.choose_products(self.device, product_size or math.inf)
        self._members = Members(members) if members else None
        self._record = RunFolder(self._roles, Path(script), group, self._members)
        self.folder = self._record.path
        self.began_in_release = bool(kept := group.on_first_rank(lambda: upgrade.kwargs_to_resume(self.folder)))
        if kept:
            args.env_kwargs = {**args.env_kwargs, **kept}
        if kept and declared:
            vars(args).update(group.on_first_rank(lambda: upgrade.flags_to_resume(self.folder, args)))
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
        self._evaluator: Callable[[], Any] | None = None
        self._first_episode_due = math.inf
        self._result: dict[str, Any] | None = None
        seed_everything(self.ranks.seed)
        self._observer = observer_of(self)

    @property
    def args(self) -> Any:
        """The run's own copy of the flags, with whatever it settles. The script goes on with these."""
        self._given = self._args
        return self._args

    @property
    def progress(self) -> float:
        """The share of the budget that is used up, for schedules."""
        return self._step / self._args.total_timesteps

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
        args, copies = self._args, len(self._members.names) if self._members else 1
        kwargs = with_known(env_defaults or {}, args.env_id, args.env_kwargs)
        stream = Stream(args.env_id, kwargs, self.device, self._prepare_stream(supports))
        count = copies * self.ranks.share("num_envs")
        stream._start(count, self.ranks.seed, supports, options, as_floats, goals, lacks_encoder)
        return stream

    def open_pool(self, supports: Supports, **limits: Any) -> PoolStream:
        """As `open`, for environments that step at their own pace. `limits` are those of `gpu_envs.make_async`."""
        stream = PoolStream(self._args.env_id, self._args.env_kwargs, self.device, self._prepare_stream(supports))
        stream.limits = limits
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
        if isinstance(stream := env, Stream):
            self._evaluator = self._evaluator_for(stream, parts["policy"])
            env, info = stream.env, dict(stream._current)
            obs = info.pop("obs")
        self._env = env
        self._chunks.confirm(env)
        if vars(self._given) != vars(self._args):
            raise RunError("This run has settled some of the flags: after making the Run, write `args = run.args`.")
        obs = torch.zeros(self._args.num_envs, 0) if obs is None else obs
        parts |= {"members": self._members} if self._members else {}
        self._checkpointer.register(env, obs, info, episode, parts)
        self._open(obs, parts)

    def accelerate(self, function: Callable[[], T], capturable: bool = True, calls: int = 1) -> Callable[[], T]:
        """`calls` calls of the closure in this run's mode. One that steps an outside simulator is not `capturable`.

        The work around that simulator is still recorded.
        """
        if self._accelerator.evaluating:
            return self._accelerator.wrap(function, self.execution, capturable, calls)
        return self._observer.accelerate(self._for_training, function, capturable, calls)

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
        if self._env and self._env.max_episode_steps is None and self.ranks.first:
            self._first_episode_due = self.step + LONG_EPISODE * self._args.num_envs
        hidden = not (self._args.progress and self.ranks.first) or self._result is not None
        total = self._args.total_timesteps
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

    def end_iteration(self, evaluate: Callable[[], Any] | None = None) -> None:
        """Evaluate, write a row and save a checkpoint, each if it is due. Exits here if a signal asked for it.

        `evaluate` takes the place of a stream's own evaluation.
        """
        if not self._observer.dry:
            self._do_what_is_due(evaluate)
        self._iteration_began = self.step
        self._observer.end_iteration()

    def finish(self, evaluate: Callable[[], Any] | None = None) -> dict[str, Any]:
        """Write the last checkpoint and policy.pt2, evaluate, and write result.json, which marks the run's end."""
        self._observer.finish()
        if self._result:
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

    def _for_training(self, function: Callable[[], T], capturable: bool, calls: int) -> Callable[[], T]:
        repeat = functools.partial(self._accelerator.wrap, function, self.execution, capturable)
        fast = repeat(calls) if capturable else without_lost_steps(self._env, repeat, calls)
        # Watching would keep torch's compiler from the first call, and may round it otherwise than a later one.
        compiled = uses_inductor(self.execution, self.device)
        goes_on = self._checkpointer.saved_step is not None and not self._args.allow_changed_code
        return fast if compiled or goes_on or self.device.type == "meta" else self._unsaved.wrap(function, fast)

    def _do_what_is_due(self, evaluate: Callable[[], Any] | None) -> None:
        if not self._iteration_began:
            self._checkpointer.require_whole()
        if self.crossed(self._args.eval_interval):
            self._write_row(self._evaluate(evaluate) if self.ranks.first else [])
        elif self.crossed(self._args.log_interval) or self.step >= self._args.total_timesteps:
            self._write_row([])
        self._bar.update(min(self.step, self._args.total_timesteps) - self._bar.n)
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

    def _prepare_stream(self, supports: Supports) -> set[str]:
        """Returns what the stream must do without."""
        if not (self._product_size or self._members or supports.images or supports.agents != "one agent"):
            self._product_size = hardware.update_size(self._roles)
            hardware.choose_products(self.device, self._product_size)
        return self._group.on_first_rank(lambda: upgrade.not_stored(self.folder) if self.began_in_release else set())

    def _evaluator_for(self, stream: Stream, policy: Any) -> Callable[[], Any]:
        if not (members := self._members):
            return stream._evaluator(policy, self._args.eval_episodes, self.accelerate)
        score = stream._evaluator(member := policy.member(0), self._args.eval_episodes, self.accelerate)

        def evaluate_each() -> Iterator[Any]:
            for number in range(len(members.names)):
                member.load_state_dict(policy.member(number).state_dict())
                yield score()

        return evaluate_each

    def _open(self, obs: Tensor, parts: Mapping[str, Any]) -> None:
        checkpointer = self._checkpointer
        with self._cleanup as cleanup:
            cleanup.callback(self._record.inputs.close)
            cleanup.callback(close_or_warn, self._env)
            self._sizes.finish(self._env, obs)
            if self.device.type not in ("cpu", "meta"):
                require_host_memory(checkpointer.parts, self._args.total_timesteps, self._group.local_count)
            self._group.broadcast_modules(checkpointer.modules)
            if not self._observer.dry:
                agreed = self._group.on_first_rank(lambda: self._open_folder(cleanup))
                self._result, checkpointer.saved_step, self.execution, self.precision = agreed
            # Again, since a simulator may have set torch's switches as it was made.
            hardware.choose_products(self.device, self._product_size or math.inf)
            if self._result:
                self._step = self._result["env_steps"]
            elif checkpointer.saved_step is not None and not self.ranks.first:
                self._load()
            elif checkpointer.saved_step is None and self._args.init_from:
                self._group.broadcast_modules(checkpointer.modules)
            self._check_storage = StorageCheck(parts, self._roles, self.step)
            self._observer.restored()
            self._cleanup = cleanup.pop_all()

    def _open_folder(self, cleanup: contextlib.ExitStack) -> tuple[dict[str, Any] | None, int | None, str, str]:
        """Returns what all ranks must agree on: any result, the checkpoint's step, the execution and the precision."""
        record, checkpointer = self._record, self._checkpointer
        self._result = record.claim(self._env, cleanup)
        if not self._result:
            metrics_bytes = self._resume(record.old) if record.old else 0
            if self._args.init_from and checkpointer.saved_step is None:
                origin = start_from_parent(self.folder, self._roles, self._env, checkpointer.parts, bool(record.old))
                record.config["origin"] = origin
            self._kept.open(self.step)
            resolved = {"device": str(self.device), "execution": self.execution, "precision": self.precision}
            record.write(self.step, resolved)
            self._logger.open(self.folder, record.config, self.step, metrics_bytes)
            cleanup.callback(lambda: self._logger.close(self._result))
        return self._result, checkpointer.saved_step, self.execution, self.precision

    def _resume(self, old: Mapping[str, Any]) -> int:
        """Load the checkpoint, if there is one, and return how many bytes of metrics it vouches for."""
        args = self._args
        if not (self.folder / folder.CHECKPOINT).exists():
            notify(f"The run in {self.folder} has no checkpoint, so it starts over.")
            return 0
        if torch.device(old["resolved"]["device"]).type == self.device.type:
            if args.execution == "auto" and old["resolved"]["execution"] != self.execution:
                self.execution = hardware.choose_execution(old["resolved"]["execution"], self.device)
            if args.precision == "auto":
                self.precision = old["resolved"]["precision"]
        metrics_bytes = self._load()
        notify(f"Resuming the run in {self.folder} from step {self.step:,}.")
        if args.total_timesteps > old["args"]["total_timesteps"]:
            notify(f"Extending it to {args.total_timesteps:,} steps: annealed schedules jump to match the new total.")
        return metrics_bytes

    def _load(self) -> int:
        saved = self._checkpointer.load(edited=self._args.allow_changed_code)
        self._step = self._iteration_began = saved["step"]
        self._pending.totals = saved["unwritten_metrics"]
        if not self._args.allow_changed_code:
            self._accelerator.load_state_dict(saved)
        self._clock.load_state_dict(saved["seconds"])
        return saved["metrics_bytes"]

    def _save(self) -> None:
        self._check_storage(self.step)
        self._record.note_inputs()
        rows = self._logger.sync()
        bookkeeping = {"seconds": self._clock.state_dict(), **rows, **self._accelerator.state_dict()}
        with self._signals.writing():
            self._checkpointer.save(self.step, bookkeeping)
            if self.ranks.first and self._kept.keep_all:
                self._kept.note(self._checkpointer.parts["policy"], self._checkpointer.header(self.step))

    def _evaluate(self, given: Callable[[], Any] | None) -> list[dict[str, float]]:
        """One summary, or one for each member. None at all if a signal has stopped it."""
        if not (evaluate := given or self._evaluator):
            raise TypeError("Give restore() a Stream, or give end_iteration() and finish() a function that evaluates.")
        self._pending.read()  # if training has diverged, name the cause rather than a bad score
        evaluations = 1 + self._args.total_timesteps // (self._args.eval_interval or math.inf)
        steps = evaluations * (self._env.max_episode_steps or 0)
        with self._clock.charging("aside"), keeping_random_state(self.device), self._accelerator.evaluation(steps):
            played = self._signals.unless_stopped(lambda: list(evaluate() if self._members else [evaluate()]))
        if played is None:
            notify(f"The evaluation at step {self.step:,} was given up, to stop in time.")
            return []
        scores = [each.summary() for each in played]
        self._pending.add({f"eval/{name}": value for name, value in mean_of(scores).items()}, self.step, logged=False)
        self._pending.read()
        with self._clock.charging("aside"), keeping_random_state(self.device):
            self._kept.note(self._checkpointer.parts["policy"], self._checkpointer.header(self.step), scores)
        self._observer.evaluated(scores)
        return scores

    def _write_row(self, scores: Sequence[Mapping[str, float]]) -> None:
        self._check_storage(self.step)
        row = self._logger.write_row(self.step, self._env, scores)
        if "charts/episodic_return" in row:
            self._bar.set_postfix_str(f"return {row['charts/episodic_return']:.2f}", refresh=False)
            self._first_episode_due = math.inf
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
            scores = self._evaluate(evaluate)
        except (Exception, SystemExit):
            notify(f"The final evaluation failed. The policy is in {self.folder}, and the same command scores it.")
            raise
        self._record.note_inputs()
        if self._members:
            self._exporter.write_member_configs(self._members)
        return self._exporter.write_result(self.step, count_updates(parts), scores) if scores else None
