"""What `gatherrl eval` plays in, and the policy of a run or a controller that fits there."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import gpu_envs
from gpu_algos.stored.policy import stored_policy
from gpu_buffers.jit import Compiler, RecordedClosure
from gpu_buffers.jit.heap import keep_freed_memory
from gpu_buffers.run import RunError
from gpu_buffers.run.execution import notify_capture_fallback
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.messages.redaction import redacted
from gpu_buffers.run.opponents.loading import run_and_checkpoint, seated
from gpu_buffers.run.sources.inputs import edited_since
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.checkpoint import load_checkpoint
from gpu_buffers.run.store.entry_order import columns_by_name
from gpu_buffers.run.store.kept_policies import find_checkpoint
from gpu_buffers.run.store.team_size import is_resized
from gpu_envs.controllers import Controller, is_controller
from gpu_envs.errors import closing
from gpu_envs.evaluation.recording import Recording
from gpu_envs.interface.reading import READING_OPTIONS
from gpu_envs.opponents.exploitability import GameTree, has_tree
from gpu_envs.player import extra_inputs
from gpu_envs.registry import for_evaluation

from ..hub import local_run
from ..trained import load_program, rebuild
from .reordered import matched_by_name
from .stored_scores import task_record

USUAL_LENGTH, STEPS_THAT_REPAY_COMPILING = 20, 2_000_000


def compiled(step: Callable[[], None]) -> Callable[[], None]:
    """One that cannot be replayed, as a controller's cannot, is called as it is."""
    keep_freed_memory()
    return RecordedClosure(step, 1, Compiler(notify_capture_fallback), lambda problem: None)


class Task:
    """An environment that can be made."""

    def __init__(self, env_id: str, kwargs: dict[str, Any], episodes: int) -> None:
        self.worker_copies = 0
        self.env_id, self.kwargs, self.episodes = env_id, (kwargs := for_evaluation(env_id, kwargs)), episodes
        with closing(gpu_envs.make(env_id, **kwargs)) as env:
            if env.turn_players:
                env.reset(seed=0)  # which shows whether it has masks
            self.outline, self.interface = env.outline(), env.interface()
        self.spaces = env.single_observation_space, env.single_action_space
        self.agents, self.source_file, self.game = env.agents, env.source_file, env  # closed, so only for its sides
        # What only says how a simulator is read makes no other task.
        used = {name: x for name, x in sorted(env.kwargs.items()) if name not in ("worker_processes", *READING_OPTIONS)}
        self.record = task_record(env_id, used, env.source_file, episodes)

    def play(self, policy: Any, seed: int, recording: Recording) -> gpu_envs.Evaluation:
        is_long = self.episodes * (self.game.max_episode_steps or USUAL_LENGTH) >= STEPS_THAT_REPAY_COMPILING
        return gpu_envs.evaluate(
            policy,
            self.env_id,
            self.episodes,
            "cpu",
            self.kwargs,
            seed,
            recording=recording,
            accelerate=compiled if is_long else lambda step: step,
            worker_copies=self.worker_copies,
        )


class Policies:
    """A run's policy as it was exported, or rebuilt for other numbers of its agents."""

    def __init__(self, run: str, trust: bool, checkpoint: str, simulator: bool = True, sample: bool = False) -> None:
        """`simulator` is whether the one that the run names will be made."""
        self.path = local_run(run, trust, False, simulator)
        self.whole = partial(local_run, run, trust, checkpoint, simulator)
        self.config, self.checkpoint = folder.read_config(self.path), checkpoint
        self.sample = sample
        folder.require_one_policy(self.path, self.config)

    @cached_property
    def exported(self) -> Any:
        if self.sample:
            return rebuild(self.whole(), self.checkpoint, sample=True).program.module()
        return load_program(self.path, self.whole, self.checkpoint).module()

    @cached_property
    def interface(self) -> dict[str, Any] | None:
        path = find_checkpoint(self.whole(), self.checkpoint)
        return load_checkpoint(path)["interface"] if path.exists() else None

    def exploitability(self, task: Task) -> float | None:
        """Of a policy for every seat of a game whose tree is known, if its chances of each move are known too."""
        if self.config.get("seats") or not has_tree(task.game):
            return None
        policy = stored_policy(self.whole(), self.checkpoint)[0].eval()
        if "hidden" in extra_inputs(policy) or (self.sample and not getattr(policy, "samples", False)):
            return None
        return GameTree(task.game).of_policy(policy)

    def fitting(self, task: Task) -> Any:
        if self.config.get("seats"):
            note_edits(self.config, task)
            return seated(self.exported, self.config, task.game, task.env_id, str(self.path))
        # Teams may also swap members, which leaves every shape as it was.
        changed = any(self.config["env_kwargs"].get(name) != value for name, value in redacted(task.kwargs).items())
        teams = len(set(task.agents.teams if task.agents else ()))
        in_doubt = (teams and task.outline != self.config["spaces"]) or (teams > 1 and changed)
        if in_doubt and self.interface and is_resized(self.interface, task.interface):
            with closing(gpu_envs.make(task.env_id, **task.kwargs)) as env:
                env.reset()
                return rebuild(self.whole(), self.checkpoint, env, self.sample).program.module()
        require_spaces(self.config, task)
        digest = task.record["simulator_sha256"]
        is_other = changed or task.env_id != self.config["args"]["env_id"] or digest != self.config["simulator_sha256"]
        if is_other and columns_by_name(task.interface) and self.interface:
            return matched_by_name(self.exported, self.interface, task.interface, task.env_id)
        return self.exported


def player_for(name: str, task: Task, seed: int, trust: bool) -> tuple[Any, Sequence[str]]:
    """A policy of the whole task, and the seats that it was trained in, if not all."""
    if not Path(name, folder.CONFIG).exists() and (make := task.game.scripted_policies().get(name)):
        return make(), ()
    if not is_controller(name):
        run, checkpoint = run_and_checkpoint(name)
        policies = Policies(run, trust, checkpoint, simulator=False)
        return policies.fitting(task), policies.config.get("seats", ())
    with closing(gpu_envs.make(task.env_id, **task.kwargs)) as env:
        env.reset(seed=seed)
        return Controller(name, env, seed), ()


def copies_in_workers(config: Mapping[str, Any], task: Task) -> int:
    """How many training had, if the task is that run's own. Otherwise they may not be able to share a process."""
    same = all(config["env_kwargs"].get(name) == value for name, value in redacted(task.kwargs).items())
    is_own = same and task.env_id == config["args"]["env_id"]
    return config["args"]["num_envs"] // config.get("ranks", 1) if is_own else 0


def note_edits(config: Mapping[str, Any], task: Task) -> None:
    if task.env_id == config["args"]["env_id"]:
        digest = task.record["simulator_sha256"]
        own = [task.source_file] if digest and digest != config["simulator_sha256"] else []
        for file in (*own, *edited_since(config, "simulator")):
            notify(f"{file} has changed since training.")


def require_spaces(config: Mapping[str, Any], task: Task) -> None:
    note_edits(config, task)
    for name, here in task.outline.items():
        if (trained := config["spaces"][name]) != here:
            raise RunError(f"The policy was trained for {name} of {trained}, and {task.env_id} has {here}.")
