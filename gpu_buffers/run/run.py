"""The bookkeeping around a script's loop. The script calls it; it never calls the script's loop."""

import contextlib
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

from ..lost import without_lost_steps
from .budget import budget_warning, count_updates
from .chunks import ChunkDiscount
from .execution import Accelerator, uses_inductor
from .logs.clock import Clock
from .logs.logger import Logger
from .logs.metrics import CallHistory, Diverged, PendingMetrics, mean_of
from .logs.trackers import require_installed
from .messages.errors import RunError, notify
from .messages.redaction import redacted, without_literals
from .parallel.members import Members
from .parallel.rank_group import RankGroup
from .parallel.ranks import Ranks
from .precision_checks import StorageCheck
from .sources import inputs, ledger, part_files
from .startup import hardware
from .startup.args import RunArgs
from .startup.parsing import check_flags, check_numbers
from .startup.process import start_time, was_launched
from .startup.randomness import keeping_random_state, seed_everything
from .startup.sizes import SizeCheck, Sizes
from .stopping.signals import Signals
from .stopping.simulator_faults import close_or_warn, refusal_of_exit
from .store import folder, history, settings
from .store.checkpoint import Checkpointer, require_host_memory
from .store.export import Exporter
from .store.init_from import start_from_parent
from .store.kept_policies import KeptPolicies
from .store.upgrade import kwargs_to_resume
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
    check_numbers(*Sizes.of(args))
    if not 0 <= args.seed <= MAX_SEED:
        raise RunError(f"--seed must be from 0 to {MAX_SEED}, not {args.seed}.")
    require_installed(args)


class Run:
    """Seeds everything and picks the device; later it keeps the run folder, the logs and the checkpoints.

    `compile_pays` counts only if `args` is no `RunArgs`: `--execution auto` on a CPU is then compile, or else eager.
    `product_size`, the multiplications in an update's typical matrix product, picks the CPU library that does them.
    `members` makes it a population, with the flags that are each member's own. Each member has an equal stretch of the
    environments, `step` counts one member's steps, and `evaluate` gives each member's.
    `distributed` says that the script uses `ranks`, so that torchrun may start several of it.
    """

    def __init__(
        self,
        args: Any,
        script: str | Path,
        *,
        compile_pays: bool = False,
        product_size: float = math.inf,
        members: Sequence[Mapping[str, Any]] = (),
        distributed: bool = False,
    ) -> None:
        redacted(vars(args))
        check_common_flags(args)
        self._chunks = ChunkDiscount(args)
        self.ranks = Ranks(args)
        self._group = group = RankGroup(self.ranks)
        if not (group.alone or distributed):
            others = "ppo_gpu, mappo_gpu, maddpg_gpu and maddpg_swarm_gpu"
            raise RunError(f"{Path(script).name} is one process: torchrun is for {others}.")
        self.device = hardware.choose_device(group.local_device(args.device))
        group.connect(self.device)
        on_cpu, on_cuda = "graph", hardware.mode_for_length(args)
        if not isinstance(args, RunArgs):  # such a script may rely on its closures' Python running at every call
            on_cpu, on_cuda = "compile" if compile_pays else "eager", "graph" if group.alone else "compile"
        self.execution = hardware.choose_execution(args.execution, self.device, on_cpu, on_cuda)
        self.precision = hardware.choose_precision(args.precision, self.device)
        self._sizes = SizeCheck(args, self.device, self.precision, self.ranks.count)
        self._choose_products = functools.partial(hardware.choose_products, self.device, product_size)
        self._choose_products()
        self._args, self._script = args, Path(script)
        self._source = without_literals(self._script.read_bytes(), vars(args))
        self._part_sources = {flag: path.read_bytes() for flag, path in part_files.files_of(args).items()}
        name = args.run_dir or folder.new_folder_name(self._script.stem, args.env_id, args.seed)
        self.folder = Path(group.gather(name)[0])
        self._inputs = inputs.Inputs(self.folder)
        for file in (self._script, *part_files.files_of(args).values()):
            self._inputs.follow(file, "script", apart=True)
        if kept := group.on_first_rank(lambda: kwargs_to_resume(self.folder)):
            args.env_kwargs = {**getattr(args, "env_kwargs", {}), **kept}
        self.began_in_release = bool(kept)
        """Whether it resumes a folder of version 0.1, whose checkpoint lacks what scripts have stored since."""
        self._clock = Clock(start_time(), self.device)
        self._pending = PendingMetrics(self.device)
        self._members = Members(members) if members else None
        self._accelerator = Accelerator(self._clock, group, args.execution != "auto", self._fall_back_to_capture)
        self._checkpointer = Checkpointer(self.folder, self.device, group)
        self._logger = Logger(self._pending, self._members, self._clock, group)
        self._exporter = Exporter(self.folder, self._members, self._clock)
        self._kept = KeptPolicies(self.folder, self._members, getattr(args, "keep_checkpoints", False))
        self._unsaved = UnsavedWatch(lambda: self._checkpointer.named, group.notify)
        self._signals = Signals(self._describe_checkpoint)
        self._cleanup = contextlib.ExitStack()
        self._step = self._iteration_began = 0
        self._env: Any = None
        self._owns_folder = False
        self._earlier_inputs: inputs.Files = {}
        self._first_episode_due = math.inf
        self._result: dict[str, Any] | None = None
        seed_everything(self.ranks.seed)

    @property
    def step(self) -> int:
        """Environment steps so far. The script adds its actions, and a chunk of them counts as all its steps."""
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step += (step - self._step) * getattr(self._env, "action_chunk", 1)

    def restore(
        self,
        env: Any,
        obs: Tensor | None,
        info: Mapping[str, Tensor] | None = None,
        episode: Mapping[str, Tensor] | None = None,
        **parts: Any,
    ) -> None:
        """Name everything that a checkpoint must hold, open the run folder, and resume if it has a checkpoint.

        A part is a tensor, or has `state_dict` and `load_state_dict`. The one named `policy` is what gets exported.
        `info` has the entries that the script carries along with `obs`, and `episode` tensors that start each episode
        as zeros. Where episodes must restart, these follow them. Every rank starts with the first one's modules.
        A text environment has no `obs`.
        """
        if "policy" not in parts:
            raise TypeError("restore() needs policy=, the module to export.")
        self._env, checkpointer = env, self._checkpointer
        self._chunks.confirm(env)
        obs = torch.zeros(self._args.num_envs, 0) if obs is None else obs
        parts |= {"members": self._members} if self._members else {}
        checkpointer.register(env, obs, info, episode, parts)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._inputs.close)
            cleanup.callback(close_or_warn, env)
            self._sizes.finish(env, obs)
            if self.device.type != "cpu":
                require_host_memory(checkpointer.parts, self._args.total_timesteps, self._group.local_count)
            self._group.broadcast_modules(checkpointer.modules)
            agreed = self._group.on_first_rank(lambda: self._open_folder(cleanup))
            self._result, checkpointer.saved_step, self.execution, self.precision = agreed
            self._choose_products()  # again, since a simulator may have set torch's switches as it was made
            if self._result:
                self._step = self._result["env_steps"]
            elif checkpointer.saved_step is not None and not self.ranks.first:
                self._load()
            elif checkpointer.saved_step is None and getattr(self._args, "init_from", None):
                self._group.broadcast_modules(checkpointer.modules)
            self._check_storage = StorageCheck(parts, self._args, self.step)
            self._cleanup = cleanup.pop_all()

    def accelerate(self, function: Callable[[], T], capturable: bool = True, calls: int = 1) -> Callable[[], T]:
        """`calls` calls of the closure in this run's mode. One that steps an outside simulator is not `capturable`.

        The work around that simulator is still recorded.
        """
        repeat = functools.partial(self._accelerator.wrap, function, self.execution, capturable)
        trains_outside = not (capturable or self._accelerator.evaluating)
        fast = without_lost_steps(self._env, repeat, calls) if trains_outside else repeat(calls)
        # Watching would keep torch's compiler from the first call, and may round it otherwise than a later one.
        compiled = uses_inductor(self.execution, self.device)
        goes_on = self._checkpointer.saved_step is not None and not self._args.allow_changed_code
        if compiled or goes_on or self._accelerator.evaluating or self.device.type == "meta":
            return fast
        return self._unsaved.wrap(function, fast)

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
        self._cleanup.enter_context(self._signals.installed(with_sentinel=was_launched()))
        if not self._result and (warning := budget_warning(self._args)):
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

    def end_iteration(self, evaluate: Callable[[], Any]) -> None:
        """Evaluate, write a row and save a checkpoint, each if it is due. Exits here if a signal asked for it."""
        if not self._iteration_began:
            self._checkpointer.require_whole()
        if self.crossed(self._args.eval_interval):
            self._write_row(self._evaluate(evaluate) if self.ranks.first else [])
        elif self.crossed(self._args.log_interval) or self.step >= self._args.total_timesteps:
            self._write_row([])
        self._bar.update(min(self.step, self._args.total_timesteps) - self._bar.n)
        self._iteration_began = self.step
        due = self._signals.save or 0 < self._args.checkpoint_seconds <= time.monotonic() - self._checkpointer.saved_at
        save, stop = self._group.maximum((due, self._signals.stop or 0))
        if save or stop:
            self._signals.save = False
            if stop == signal.SIGTERM and self.ranks.first:
                self._logger.trackers.mark_preempted()  # first, since saving may outlast the warning
            self._save()
            if stop:
                self._stop(stop, f"saved step {self.step:,}")

    def finish(self, evaluate: Callable[[], Any]) -> dict[str, Any]:
        """Write the last checkpoint and policy.pt2, evaluate, and write result.json, which marks the run's end."""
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
        if self._owns_folder:
            self._config["resolved"]["execution"] = self.execution
            folder.write_json(self.folder / folder.CONFIG, self._config)

    def _record_inputs(self) -> None:
        """A simulator may open a file at any step, or only to be evaluated."""
        files = inputs.merged(self._earlier_inputs, self._inputs.gathered())
        if self._owns_folder and files != self._config[inputs.KEY]:
            self._config[inputs.KEY] = files
            folder.write_json(self.folder / folder.CONFIG, self._config)

    def _open_folder(self, cleanup: contextlib.ExitStack) -> tuple[dict[str, Any] | None, int | None, str, str]:
        """Returns what all ranks must agree on: any result, the checkpoint's step, the execution and the precision."""
        cleanup.callback(folder.claim(self.folder).release)
        config = settings.make_config(self._args, self._env, self._script, self._source)
        config |= part_files.describe(self._part_sources)
        self._inputs.follow_simulator(self._args.env_id, self._env.kwargs, self._env.source_file)
        config[inputs.KEY] = self._inputs.gathered()
        config |= {"members": self._members.names} if self._members else {}
        config |= {} if self._group.alone else {"ranks": self.ranks.count}
        old = None
        if (self.folder / folder.CONFIG).exists():
            old = settings.without_secrets(folder.read_config(self.folder))
        for name in self._members.names if self._members and not old else ():
            folder.require_no_stray_files(self.folder / name, "--run-dir", with_config=True)
        if old:
            settings.require_same_run(self.folder, old, config)
            self._result = folder.finished_result(self.folder, self._args.total_timesteps)
        if not self._result:
            metrics_bytes = self._resume(old) if old else 0
            if getattr(self._args, "init_from", None) and self._checkpointer.saved_step is None:
                parts = self._checkpointer.parts
                config["origin"] = start_from_parent(self.folder, self._args, self._env, parts, restarts=bool(old))
            self._kept.open(self.step)
            config["resolved"] = {"device": str(self.device), "execution": self.execution, "precision": self.precision}
            config["history"] = history.continued(self.folder, old, config, self.step) if old else []
            if old and self.step:  # those that it opened late, and may not open again
                changed = settings.changed_inputs(old, config)
                self._earlier_inputs = {name: x for name, x in inputs.files_of(old).items() if name not in changed}
                config[inputs.KEY] = inputs.merged(self._earlier_inputs, config[inputs.KEY])
            settings.write_config(self.folder, config, old, self._source)
            ledger.remember(*self._inputs.code())
            part_files.write_copies(self.folder, self._part_sources)
            self._owns_folder, self._config = True, config
            self._logger.open(self.folder, config, self.step, metrics_bytes)
            cleanup.callback(lambda: self._logger.close(self._result))
        return self._result, self._checkpointer.saved_step, self.execution, self.precision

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
        self._record_inputs()
        rows = self._logger.sync()
        bookkeeping = {"seconds": self._clock.state_dict(), **rows, **self._accelerator.state_dict()}
        with self._signals.writing():
            self._checkpointer.save(self.step, bookkeeping)
            if self.ranks.first and self._kept.keep_all:
                self._kept.note(self._checkpointer.parts["policy"], self._checkpointer.header(self.step))

    def _evaluate(self, evaluate: Callable[[], Any]) -> list[dict[str, float]]:
        """One summary, or one for each member. None at all if a signal has stopped it."""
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

    def _export(self, evaluate: Callable[[], Any]) -> dict[str, Any] | None:
        """The policy comes first, so that no trouble in the evaluation costs it."""
        parts = self._checkpointer.parts
        with self._signals.writing():
            self._exporter.write_policy(parts["policy"], self._checkpointer.header(self.step))
        try:
            scores = self._evaluate(evaluate)
        except (Exception, SystemExit):
            notify(f"The final evaluation failed. The policy is in {self.folder}, and the same command scores it.")
            raise
        self._record_inputs()
        if self._members:
            self._exporter.write_member_configs(self._members)
        return self._exporter.write_result(self.step, count_updates(parts), scores) if scores else None
