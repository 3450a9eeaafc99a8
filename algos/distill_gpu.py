"""On-policy distillation: a student learns, in the states that it reaches itself, to act as its teachers would.

Czarnecki et al., "Distilling Policy Distillation" (2019), arXiv:1902.02186, with the reverse divergence
KL(student ‖ teacher), as in Agarwal et al., "On-Policy Distillation of Language Models" (2023), arXiv:2306.13649.

Each teacher is a run folder, and teaches in its own task. It may have seen privileged readings, if it was trained with
--env-kwargs privileged_keys=None. The student sees observations only, and is not told the task. Rewards are not used.
A controller can be the teacher too, in the task of --env-id.

    python distill_gpu.py --teachers runs/light runs/heavy
"""

import copy
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_algos.parts import Teacher
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, RunningMoments, clip_gradients


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = ""
    """an environment to use in place of each teacher's own"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for every task, on top of its teacher's"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=1_000_000, batched=8_000_000, gpu=100_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=32, batched=256, gpu=4096)
    """environments stepped together, shared equally among the tasks"""

    teachers: tuple[str, ...] = ()
    """run folders, one for each task, or a controller as my_file.py:act; {seed} stands for --seed"""
    learning_rate: flag.NonNegative = 3e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    num_steps: flag.RolloutSteps = 16
    """steps of each environment in a rollout"""
    num_minibatches: flag.Minibatches = 8
    """minibatches in each epoch"""
    update_epochs: flag.Count = 2
    """epochs over each rollout"""
    max_grad_norm: flag.NonNegative = 1.0
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    hidden_size: flag.Width = 64
    """width of the student's two hidden layers"""
    hidden_sizes: tuple[flag.Count, ...] = ()
    """widths of any number of hidden layers, in place of --hidden-size"""
    activation: flag.Structural[Literal["tanh", "elu", "relu"]] = "tanh"
    """activation function of the hidden layers"""
    initial_log_std: flag.LogStd = -1.0
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""


PRESETS = task_presets("distill_gpu")
SUPPORTS = Supports(
    actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True, state="any"
)


def mlp(inputs: int, args: Args, outputs: int, output_gain: float) -> nn.Sequential:
    sizes = [inputs, *(args.hidden_sizes or [args.hidden_size] * 2)]
    layers = [*(nn.Linear(*pair) for pair in itertools.pairwise(sizes)), OutputLinear(sizes[-1], outputs)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else 2**0.5)
        nn.init.zeros_(layer.bias)
    activation = {"tanh": nn.Tanh, "elu": nn.ELU, "relu": nn.ReLU}[args.activation]
    return nn.Sequential(*(part for layer in layers[:-1] for part in (layer, activation())), layers[-1])


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.actor = mlp(self.obs_size, args, self.actions.size, output_gain=0.01)
        if not self.actions.discrete:
            self.log_std = nn.Parameter(args.initial_log_std * torch.ones(self.actions.size))
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()

    def distribution(self, features: Tensor, action_mask: Tensor | None = None) -> Categorical | Normal:
        """Over actions [batch, entries], whose entries are independent."""
        output = self.actor(features)
        if self.actions.discrete:
            return Categorical(self.actions.logits(output, action_mask))
        return Normal(output, self.log_std.exp())

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.distribution(self.features(obs), action_mask).mode)


def reverse_kl(student: Categorical | Normal, taught: Tensor) -> Tensor:
    """The mean over a batch. `taught` is what `parameters` gave of the teacher's distribution."""
    if isinstance(student, Categorical):
        return student.kl_divergence(Categorical(taught)).sum(1).mean()
    return student.kl_divergence(Normal(*taught.unbind(1))).sum(1).mean()


def parameters(teacher: Categorical | Normal) -> Tensor:
    if isinstance(teacher, Categorical):
        return teacher.logits
    return torch.stack([teacher.loc, teacher.scale.expand_as(teacher.loc)], dim=1)


def main(args: Args) -> dict[str, Any]:
    if not 0 < len(args.teachers) <= min(args.num_envs or 32, args.eval_episodes):
        raise RunError("Give --teachers one run or controller or more, and no more than --num-envs or --eval-episodes.")
    teachers = [Teacher(folder.replace("{seed}", str(args.seed))) for folder in args.teachers]
    tasks = [teacher.task(args.env_id, args.env_kwargs) for teacher in teachers]
    env_id, env_kwargs = tasks[0] if len(tasks) == 1 else ("mixture", {"tasks": tasks})
    args = copy.copy(args)
    args.env_id, args.env_kwargs = env_id, env_kwargs  # so that the run records, and evaluates in, these tasks
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, stagger=True)
    own_envs = getattr(stream.env, "envs", [stream.env])
    for teacher, own, (name, _) in zip(teachers, own_envs, tasks, strict=True):
        teacher.fit(own, name)
        teacher.to(run.device)

    policy = Policy(stream.env, args).to(run.device)
    optimizer = Adam(policy.parameters(), args.learning_rate, eps=1e-5)

    def see(raw: dict[str, Tensor], learn: bool = False) -> dict[str, Tensor]:
        """What the student sees, and as `taught` what each teacher would do in its own task's environments."""
        edges = itertools.pairwise(itertools.accumulate([own.num_envs for own in own_envs], initial=0))
        given = [{name: x[start:stop] for name, x in raw.items()} for start, stop in edges]
        taught = torch.cat([parameters(teacher(**own)) for teacher, own in zip(teachers, given, strict=True)])
        masks = {name: raw[name] for name in policy.extra_inputs}
        return {"obs": policy.features(raw["obs"], learn), "taught": taught, **masks}

    first, blank = see(stream.now()), stream.blank_step()
    example = {**first, "next_obs": blank.final["obs"], "reward": blank.reward}  # those two are only watched for NaN
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)

    @torch.no_grad()
    def collect() -> None:
        seen = see(stream.now(), learn=True)
        with run.autocast():
            action = policy.distribution(seen["obs"], seen.get("action_mask")).sample()
        step = stream.step(policy.actions(action))
        rollout.add(**seen, next_obs=step.final["obs"], reward=step.reward)

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch(*first)
        with run.autocast():
            student = policy.distribution(batch["obs"], batch.get("action_mask"))
        loss = reverse_kl(student, batch["taught"])
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        entropy = student.entropy().sum(1).mean().detach()
        return {"losses/reverse_kl": loss.detach(), "losses/entropy": entropy, "losses/grad_norm": norm}

    run.restore(stream, policy=policy, optimizer=optimizer)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    epoch_fast = run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
