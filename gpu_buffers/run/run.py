"""The bookkeeping around a script's loop. The script calls it; it never calls the script's loop."""

import contextlib
import functools
import hashlib
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from . import checkpoint, execution, folder, hardware, settings
from .args import RunArgs
from .clock import Clock
from .errors import RunError, notify
from .export import export_policy, save_policy
from .flags import check_flags
from .link import Link
from .members import Members
from .metrics import Diverged, History, MetricsFile, Readings, mean_of, weighted_mean_of
from .process import peak_bytes, start_time
from .ranks import Ranks
from .recording import note_host_value
from .signals import Signals
from .tf32 import tf32_products
from .trackers import Trackers, require_installed

T = TypeVar("T")
# Steps of all evaluations together, from which compiling them pays.
LONG_EVALUATION = 10_000
OBS_SAMPLE = 64
WATCHED = {
    "obs": "observation",
    "action": "action",
    "next_obs": "next observation",
    "next_value": "value of the next observation",
    "reward": "reward",
}
MAX_SEED = 2**31 - 2  # the next one is evaluation's


def check_common_flags(args: Any) -> None:
    positive = "total_timesteps num_envs log_interval eval_episodes"
    check_flags(args, positive=positive, non_negative="eval_interval checkpoint_seconds")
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

    unguarded = True  # a recorded closure may hold the run, since `step` tells when it is read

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
        check_common_flags(args)
        self.ranks = Ranks(args)
        self._link = link = Link(self.ranks)
        if not (link.alone or distributed):
            raise RunError(f"{Path(script).name} is one process: torchrun is for ppo_gpu, mappo_gpu and maddpg_gpu.")
        self.device = hardware.choose_device(link.own_device(args.device))
        link.connect(self.device)
        on_cpu, on_cuda = "graph", hardware.mode_for_length(args)
        if not isinstance(args, RunArgs):  # such a script may rely on its closures' Python running at every call
            on_cpu, on_cuda = "compile" if compile_pays else "eager", "graph" if link.alone else "compile"
        self.execution = hardware.choose_execution(args.execution, self.device, on_cpu, on_cuda)
        self.precision = hardware.choose_precision(args.precision, self.device)
        hardware.choose_products(self.device, product_size)
        self._step = 0
        self._closures: execution.CpuClosures | None = None
        self._graphs = execution.CudaClosures(self.device, self._tell)
        self._eager_closures: dict[int, str] = {}
        self._evaluating = self._owns_folder = False
        self._args, self._script = args, Path(script)
        self._source = self._script.read_bytes()
        name = args.run_dir or folder.new_folder_name(self._script.stem, args.env_id, args.seed)
        self.folder = Path(link.gather(name)[0])
        self._clock = Clock(start_time(), self.device)
        self._readings = Readings(self.device)
        self._members = Members(members) if members else None
        self._signals = Signals()
        self._cleanup = contextlib.ExitStack()
        self._iteration_began = 0
        self._saved_step: int | None = None
        self._trained_seconds = 0.0
        self._result: dict[str, Any] | None = None
        checkpoint.seed_everything(self.ranks.seed)

    @property
    def step(self) -> int:
        """Environment steps so far. The script adds to it."""
        note_host_value("run.step")
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step = step

    def restore(
        self,
        env: Any,
        obs: Tensor,
        info: Mapping[str, Tensor] | None = None,
        episode: Mapping[str, Tensor] | None = None,
        **parts: Any,
    ) -> None:
        """Name everything that a checkpoint must hold, open the run folder, and resume if it has a checkpoint.

        A part is a tensor, or has `state_dict` and `load_state_dict`. The one named `policy` is what gets exported.
        `info` has the entries that the script carries along with `obs`, and `episode` tensors that start each episode
        as zeros. Where episodes must restart, these follow them. Every rank starts with the first one's modules.
        """
        if "policy" not in parts:
            raise TypeError("restore() needs policy=, the module to export.")
        self._env, self._obs, self._info = env, obs, info or {}
        self._parts = checkpoint.name_parts(env, obs, info, episode, parts)
        self._parts |= {"members": self._members} if self._members else {}
        self._modules = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(env.close)
            if self.device.type != "cpu":
                checkpoint.require_host_memory(self._parts, self._args.total_timesteps, self._link.count_here)
            self._link.copy_first(self._modules)
            agreed = self._link.from_first(lambda: self._open_folder(cleanup))
            self._result, self._saved_step, self.execution, self.precision = agreed
            hardware.choose_convolutions(self.device, self.precision)
            if self._result:
                self.step = self._result["env_steps"]
            elif self._saved_step is not None and not self.ranks.first:
                self._load(checkpoint.rank_file(self.folder, self.ranks.rank, self._saved_step))
            self._cleanup = cleanup.pop_all()

    def accelerate(self, function: Callable[[], T], capturable: bool = True, calls: int = 1) -> Callable[[], T]:
        """`calls` calls of the closure in this run's mode. One that steps an outside simulator is not `capturable`.

        On a CPU the work around that simulator is still recorded.
        """
        starting = functools.partial(self._clock.charging, "startup")
        if self.device.type == "cpu" and self.execution in execution.RECORDED:
            closures = self._cpu_closures()
            if not self._evaluating:
                return closures.wrap(function, capturable, calls, starting)
            evaluations = 1 + self._args.total_timesteps // (self._args.eval_interval or math.inf)
            long = evaluations * (self._env.max_episode_steps or 0) >= LONG_EVALUATION
            return closures.wrap_evaluation(function, calls, long)
        if self.execution in execution.RECORDED and capturable:
            if self._evaluating:
                return self._graphs.wrap_evaluation(function, calls)
            with_exchanges = self._link.alone or self._args.execution != "auto"
            return self._graphs.wrap(function, calls, starting, self.execution == "graph", with_exchanges)
        if self.execution == "compile" and capturable and not self._evaluating:
            return execution.starting_once(execution.accelerate(function, "compile", self.device, calls), starting)
        return execution.repeated(function, calls)

    def accelerate_and_log(
        self, function: Callable[[], Mapping[str, Tensor | float]], calls: int
    ) -> Callable[[], None]:
        """As `log(accelerate(function)())` in a loop of `calls`, but with no Python between the calls."""
        history = History(calls, self.device)
        fast = self.accelerate(history.keeping(function), calls=calls)

        def call() -> None:
            fast()
            self._log_history(history)

        return call

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Matrix products inside it use `--precision`."""
        if self.precision == "fp32" or self.device.type == "meta":
            return contextlib.nullcontext()
        if self.precision == "tf32":
            return tf32_products()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def __enter__(self) -> Self:
        self._signals.install()
        self._cleanup.callback(self._signals.uninstall)
        self._cleanup.callback(self._graphs.release)  # closing the process group can hang while a graph holds it
        hidden = not (self._args.progress and self.ranks.first) or self._result is not None
        total = self._args.total_timesteps
        self._bar = tqdm(total=total, initial=self.step, unit="step", unit_scale=True, disable=hidden, mininterval=0.5)
        self._cleanup.callback(self._bar.close)
        self._clock.charge_startup(self._trained_seconds)
        self._saved_at = time.monotonic()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._cleanup.close()
        if error and self._link.is_loss(error):
            raise self._link.explained(error) from None
        if isinstance(error, Diverged):
            saved = self._saved_step
            kept = "No checkpoint was due yet." if saved is None else f"The checkpoint from step {saved:,} is kept."
            error.args = (f"{error} {kept}",)

    def crossed(self, period: float) -> int:
        """How many multiples of `period` this iteration's steps have passed. None if the period is 0."""
        return math.floor(self.step / period) - math.floor(self._iteration_began / period) if period else 0

    def watch(self, values: Mapping[str, Tensor], steps: int | None = None) -> None:
        """Stop the run, a little later, if any of these is not finite. Nothing is read from the device now.

        List them in the order in which they arise. For a whole rollout, `steps` is the length of their first axis.
        """
        if steps is None:
            self._readings.add(values, self.step, logged=False)
        else:
            stride = self._args.num_envs
            self._readings.add_rollout(values, range(self.step - (steps - 1) * stride, self.step + 1, stride))

    def watch_rollout(self, rollout: Any) -> None:
        """`watch` the observations, actions and rewards of a `RolloutBuffer` that has just been filled."""
        fields = {label: rollout[name] for name, label in WATCHED.items() if name in rollout}
        self.watch({label: x for label, x in fields.items() if x.is_floating_point()}, rollout.num_steps)

    def log(self, values: Mapping[str, Tensor | float]) -> None:
        """Watch these, and put their means in the next row of metrics.jsonl."""
        self._readings.add(values, self.step, logged=True)
        if self._members:
            self._members.add(values)

    def end_iteration(self, evaluate: Callable[[], Any]) -> None:
        """Evaluate, write a row and save a checkpoint, each if it is due. Exits here if a signal asked for it."""
        if self.crossed(self._args.eval_interval):
            self._write_row(self._evaluate(evaluate) if self.ranks.first else [])
        elif self.crossed(self._args.log_interval) or self.step >= self._args.total_timesteps:
            self._write_row([])
        self._bar.update(min(self.step, self._args.total_timesteps) - self._bar.n)
        self._iteration_began = self.step
        due = self._signals.save or 0 < self._args.checkpoint_seconds <= time.monotonic() - self._saved_at
        save, stop = self._link.largest((due, self._signals.stop or 0))
        if save or stop:
            self._signals.save = False
            if stop == signal.SIGTERM and self.ranks.first:
                self._trackers.mark_preempted()  # first, since saving may outlast the warning
            self._save()
            if stop:
                self._tell(
                    f"{signal.Signals(stop).name}: saved step {self.step:,}. "
                    f"To go on, run the same command with --run-dir {self.folder}"
                )
                self._link.close_at_exit()
                raise SystemExit(128 + stop)

    def finish(self, evaluate: Callable[[], Any]) -> dict[str, Any]:
        """Write the last checkpoint, policy.pt2 and then result.json, which marks the run as finished."""
        if self._result:
            self._tell(f"The run in {self.folder} is finished. A larger --total-timesteps extends it.")
        else:
            self._bar.close()
            if self._saved_step != self.step:
                self._save()
            self._result = self._link.from_first(lambda: self._write_result(evaluate))
        self._link.close_at_exit()
        return self._result

    def _log_history(self, history: History) -> None:
        if self._members:
            raise TypeError("A population has a value for each member: use log(), not accelerate_and_log().")
        self._readings.add_rows(history.names, history.rows(), self.step)

    def _tell(self, message: str) -> None:
        if self.ranks.first:
            notify(message)

    def _cpu_closures(self) -> execution.CpuClosures:
        if not self._closures:
            strict = self._args.execution != "auto"
            self._closures = execution.CpuClosures(self.execution, strict, self._fall_back_to_capture, self._tell)
            self._closures.eager = self._eager_closures
        return self._closures

    def _fall_back_to_capture(self) -> None:
        self.execution = "capture"
        if self._owns_folder:
            config = folder.read_config(self.folder)
            config["resolved"]["execution"] = self.execution
            folder.write_json(self.folder / folder.CONFIG, config)

    def _open_folder(self, cleanup: contextlib.ExitStack) -> tuple[dict[str, Any] | None, int | None, str, str]:
        """Returns what all ranks must agree on: any result, the checkpoint's step, the execution and the precision."""
        cleanup.callback(folder.claim(self.folder).release)
        config = settings.make_config(self._args, self._env, self._script, self._source)
        config |= {"members": self._members.names} if self._members else {}
        config |= {} if self._link.alone else {"ranks": self.ranks.count}
        old = folder.read_config(self.folder) if (self.folder / folder.CONFIG).exists() else None
        if old:
            settings.require_same_run(self.folder, old, config)
            self._result = folder.finished_result(self.folder, self._args.total_timesteps)
        if not self._result:
            metrics_bytes = self._resume(old) if old else 0
            config["resolved"] = {"device": str(self.device), "execution": self.execution, "precision": self.precision}
            settings.write_config(self.folder, config, old, self._source)
            self._owns_folder = True
            self._metrics = MetricsFile(self.folder / folder.METRICS, metrics_bytes)
            cleanup.callback(self._metrics.close)
            with checkpoint.keeping_random_state(self.device):
                self._trackers = Trackers(self.folder, config, self.step)
            cleanup.callback(lambda: self._trackers.close(self._result))
        return self._result, self._saved_step, self.execution, self.precision

    def _write_result(self, evaluate: Callable[[], Any]) -> dict[str, Any]:
        scores = self._evaluate(evaluate)
        if not self._members:
            with self._clock.charging("aside"):
                save_policy(self.folder / folder.POLICY, export_policy(self._parts["policy"], self._obs))
        costs = {
            "env_steps": self.step,
            "wall_seconds": self._clock.wall(),
            "startup_seconds": self._clock.spent["startup"],
            "steps_per_second": self.step / self._clock.training(),
            "peak_bytes": peak_bytes(),
        }
        result, *own_results = (
            {**costs, **{f"eval_{name.removeprefix('episodic_')}": value for name, value in each.items()}}
            for each in (mean_of(scores), *scores)
        )
        if self._members:
            self._members.write(self.folder, self._parts["policy"], self._for_rebuilding(), own_results)
        folder.write_json(self.folder / folder.RESULT, result)
        returns = ", ".join(f"{name} {value:.2f}" for name, value in result.items() if name.startswith("eval_return"))
        print(f"{returns} after {self.step:,} steps and {result['wall_seconds']:.1f} s, in {self.folder}")
        return result

    def _resume(self, old: Mapping[str, Any]) -> int:
        """Load the checkpoint, if there is one, and return how many bytes of metrics it vouches for."""
        args, path = self._args, self.folder / folder.CHECKPOINT
        if not path.exists():
            notify(f"The run in {self.folder} has no checkpoint, so it starts over.")
            return 0
        if torch.device(old["resolved"]["device"]).type == self.device.type:
            if args.execution == "auto" and old["resolved"]["execution"] != self.execution:
                self.execution = hardware.choose_execution(old["resolved"]["execution"], self.device)
            if args.precision == "auto":
                self.precision = old["resolved"]["precision"]
        metrics_bytes = self._load(path)
        notify(f"Resuming the run in {self.folder} from step {self.step:,}.")
        if args.total_timesteps > old["args"]["total_timesteps"]:
            notify(f"Extending it to {args.total_timesteps:,} steps: annealed schedules jump to match the new total.")
        return metrics_bytes

    def _load(self, path: Path) -> int:
        saved = checkpoint.load_checkpoint(path)
        self.step = self._iteration_began = self._saved_step = saved["step"]
        # Whatever has no saved random state gets a new stream, not a replay of the run's first.
        new_seed = int.from_bytes(hashlib.sha256(f"{self.ranks.seed} {self.step}".encode()).digest()[:4])
        checkpoint.seed_everything(new_seed)
        if "env" not in self._parts:
            self._tell("An outside simulator's state cannot be saved, so its episodes restart.")
            obs, info = self._env.reset(seed=new_seed)
            for own, new in ((self._obs, obs), *((value, info[name]) for name, value in self._info.items())):
                own.copy_(new)
        checkpoint.scatter_state(self._parts, saved["state"], path)
        for part in self._parts.values() if "env" not in self._parts else ():
            if hasattr(part, "end_episodes"):  # a replay buffer must not join the old episodes to the new ones
                part.end_episodes()
        checkpoint.set_random_state(saved["random"], self.device)
        self._readings.totals = saved["unwritten_metrics"]
        self._eager_closures |= {} if self._args.allow_changed_code else saved.get("eager_closures", {})
        self._trained_seconds = self._clock.resume(saved["seconds"])
        return saved["metrics_bytes"]

    def _evaluate(self, evaluate: Callable[[], Any]) -> list[dict[str, float]]:
        """One summary, or one for each member."""
        self._readings.read()  # if training has diverged, name the cause rather than a bad score
        with self._clock.charging("aside"), checkpoint.keeping_random_state(self.device):
            self._evaluating = True
            scores = [each.summary() for each in (evaluate() if self._members else [evaluate()])]
            self._evaluating = False
            self._graphs.end_evaluation()
        self._readings.add({f"eval/{name}": value for name, value in mean_of(scores).items()}, self.step, logged=False)
        self._readings.read()
        return scores

    def _write_row(self, scores: Sequence[Mapping[str, float]]) -> None:
        means, finished = self._readings.pop_means(), 0 if self._link.alone else self._env.count_finished_episodes()
        each_episodes = self._env.pop_episode_statistics_by_group(len(self._members.names) if self._members else 1)
        episodes = mean_of(each_episodes)
        if not self._link.alone:
            all_means, all_episodes, counts = zip(*self._link.gather((means, episodes, finished)), strict=True)
            if not self.ranks.first:
                return
            means, episodes = mean_of(all_means), weighted_mean_of(all_episodes, counts)
        row = {
            "step": self.step,
            "wall_seconds": round(self._clock.wall(), 4),
            "charts/SPS": round(self.step / self._clock.training(), 1),
            **{f"charts/{name}": value for name, value in episodes.items()},
            **means,
            **{f"eval/{name}": value for name, value in mean_of(scores).items() if name != "episodes"},
            **(self._members.pop_columns(each_episodes, scores) if self._members else {}),
        }
        self._metrics.write(row)
        self._trackers.write(row)
        if "charts/episodic_return" in row:
            self._bar.set_postfix_str(f"return {row['charts/episodic_return']:.2f}", refresh=False)

    def _for_rebuilding(self) -> dict[str, Any]:
        return {"step": self.step, "interface": self._env.interface(), "obs_sample": self._obs[:OBS_SAMPLE].clone()}

    def _save(self) -> None:
        self._readings.read()
        state = checkpoint.gather_state(self._parts)
        # A gradient can ruin the weights while its loss is still finite. A simulator's state is its own business.
        if name := checkpoint.first_non_finite({n: part for n, part in state.items() if n != "env"}, self._modules):
            raise Diverged(name, self.step)
        if differing := self._link.differing(self._modules):
            self._tell(f"The ranks' {' and '.join(differing)} differ: pass each gradient through run.ranks.average().")
        content = {
            **self._for_rebuilding(),
            "state": state,
            "random": checkpoint.random_state(self.device),
            "seconds": self._clock.state_dict(),
            "metrics_bytes": self._metrics.size if self.ranks.first else 0,
            "unwritten_metrics": self._readings.totals,
            "eager_closures": self._eager_closures,
        }

        def commit() -> None:
            self._metrics.sync()
            checkpoint.save_checkpoint(self.folder / folder.CHECKPOINT, content)
            # These describe an earlier checkpoint: that of a finished run now extended, or of an export on the way.
            (self.folder / folder.RESULT).unlink(missing_ok=True)
            (self.folder / folder.POLICY).unlink(missing_ok=True)

        # The first rank's file names the step. So it comes after the others', and they keep their last one until then.
        own = checkpoint.rank_file(self.folder, self.ranks.rank, self.step)
        if not self.ranks.first:
            checkpoint.save_checkpoint(own, content)
        self._link.gather(None)
        self._link.from_first(commit)
        for earlier in () if self.ranks.first else set(self.folder.glob(f"rank-{self.ranks.rank}.*.pt")) - {own}:
            earlier.unlink()
        self._saved_step, self._saved_at = self.step, time.monotonic()
