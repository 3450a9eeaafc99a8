"""Many independent PPO runs in one process: every tensor has the members on its first axis.

Schulman et al., "Proximal Policy Optimization Algorithms" (2017), arXiv:1707.06347, with the additions of ppo_gpu.py.
Each member has its own environments, weights, normalisers, minibatches, advantage statistics and gradient clipping,
and ends as a run folder of its own under members/.

    python ppo_population_gpu.py --num-seeds 30 --learning-rates 1e-4 1e-3 1e-2
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, StackedLinear, StackedMoments, StackedOutputLinear, join


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=1_600_000, batched=4_000_000, gpu=50_000_000)
    """environment steps of each member; by default, until the members' mean return stops rising"""
    num_envs: flag.Count = rules.by_kind(outside=8, batched=32, gpu=512)
    """environments of each member"""
    num_seeds: Annotated[int, flag.Range("from 1 to 1,000,000", lambda count: 1 <= count <= 10**6)] = 8
    """members: independent runs, whose random numbers all come from --seed"""

    learning_rate: flag.NonNegative = 1e-3
    """Adam's learning rate"""
    learning_rates: tuple[flag.NonNegative, ...] = ()
    """learning rates that the members take in turn, in place of --learning-rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    gae_lambda: flag.Fraction = 0.95
    """λ of generalised advantage estimation (GAE)"""
    num_steps: flag.RolloutSteps = rules.by_kind(outside=128, batched=32, gpu=32)
    """steps of each environment in a rollout"""
    num_minibatches: flag.Minibatches = 4
    """minibatches in each epoch"""
    update_epochs: flag.Count = 4
    """epochs over each rollout"""
    clip_coef: flag.Positive = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    ent_coef: flag.NonNegative = 0.003
    """weight of the entropy bonus"""
    vf_coef: flag.NonNegative = 0.5
    """weight of the critic's loss"""
    max_grad_norm: flag.NonNegative = 0.5
    """largest norm of a member's whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers of the actor and of the critic"""
    norm_adv: flag.BatchStatistics = True
    """standardise each minibatch's advantages"""
    initial_log_std: flag.LogStd = -0.4
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""

    log_interval: int = 4_000
    """environment steps between rows of metrics.jsonl"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_seeds % max(1, len(self.learning_rates)):
            raise RunError("The count of --learning-rates must divide --num-seeds.")


PRESETS = task_presets("ppo_population_gpu")
SUPPORTS = Supports(actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True)


def stacked_tanh_mlp(members: int, inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    """A separate network for each member: [members, inputs, batch] to [members, outputs, batch]."""
    layers = [StackedLinear(members, inputs, hidden), StackedLinear(members, hidden, hidden)]
    layers.append(StackedOutputLinear(members, hidden, outputs))
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        for weight in layer.weight.detach():
            nn.init.orthogonal_(weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def by_member(rows: Tensor, members: int) -> Tensor:
    """[members × batch, size], as environments and buffers have it, to [members, size, batch]."""
    return rows.unflatten(0, (members, -1)).transpose(1, 2)


def as_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


class Policy(nn.Module):
    """Every member's actor."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions, self.members = gpu_envs.ActionMap(env.single_action_space), args.num_seeds
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = StackedMoments(self.members, self.obs_size) if args.norm_obs else None
        self.actor = stacked_tanh_mlp(
            self.members, self.obs_size, args.hidden_size, self.actions.size, output_gain=0.01
        )
        if not self.actions.discrete:
            self.log_std = nn.Parameter(args.initial_log_std * torch.ones(self.members, self.actions.size, 1))
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def member(self, number: int) -> "Policy":
        """A population of that member alone."""
        alone = copy.deepcopy(self)
        alone.members = 1
        for tensor in alone.state_dict(keep_vars=True).values():
            tensor.data = tensor.data[number : number + 1].clone()
        return alone

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [members, obs_size, batch]."""
        if self.obs_moments:
            return self.obs_moments.standardise(obs, learn)
        return by_member(obs.reshape(-1, self.obs_size), self.members).float()

    def distribution(self, features: Tensor, action_mask: Tensor | None = None) -> Categorical | Normal:
        """Over actions [members, batch, entries], whose entries are independent."""
        output = self.actor(features[:, : self.obs_size]).mT  # any further features are the critic's alone
        if self.actions.discrete:
            return Categorical(self.actions.logits(output, action_mask))
        return Normal(output, self.log_std.exp().mT)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.distribution(self.features(obs), action_mask).mode)


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates. Every tensor is [steps, environments, ...]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap. Both stop the sum.
    advantage = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    decay = gamma * gae_lambda * ~done
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def policy_losses(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    """[members, batch] to [members]."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage).mean(1)


def value_losses(value: Tensor, old_value: Tensor, target: Tensor, clip_coef: float | None) -> Tensor:
    """[members, batch] to [members]."""
    error = (value - target).square()
    if clip_coef is not None:
        error = torch.maximum(error, (value.clamp(old_value - clip_coef, old_value + clip_coef) - target).square())
    return 0.5 * error.mean(1)


def clip_per_member(gradients: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, each member's scaled down together if their joint norm is too large, and those norms."""
    norm = torch.stack([gradient.reshape(len(gradient), -1).square().sum(1) for gradient in gradients]).sum(0).sqrt()
    scale = max_norm / norm.clamp(min=max_norm) if max_norm else torch.ones_like(norm)
    return [gradient * scale.view(-1, *[1] * (gradient.dim() - 1)) for gradient in gradients], norm


def main(args: Args) -> dict[str, Any]:
    members, choices = args.num_seeds, args.learning_rates or (args.learning_rate,)
    rates = [choices[number % len(choices)] for number in range(members)]
    own_flags = [{"num_seeds": 1, "learning_rate": rate, "learning_rates": ()} for rate in rates]
    run = Run(args, __file__, members=own_flags)
    args = run.args
    stream = run.open(SUPPORTS, stagger=True)

    policy, state_size = Policy(stream.env, args).to(run.device), stream.state_size
    critic = stacked_tanh_mlp(members, policy.obs_size + state_size, args.hidden_size, 1, output_gain=1.0).to(
        run.device
    )
    first_rates = torch.tensor(rates, device=run.device).view(members, 1, 1)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], first_rates, eps=1e-5)
    return_moments = StackedMoments(members, 1).to(run.device)
    state_moments = StackedMoments(members, state_size).to(run.device) if state_size else None
    returns = torch.zeros(stream.env.num_envs, device=run.device)  # discounted, of each episode so far

    def see(obs: Tensor, state: Any = None, learn: bool = False, **masks: Tensor) -> dict[str, Tensor]:
        """`obs` becomes the policy's features, and after them any privileged readings, for the critic."""
        privileged = state_moments.standardise(state, learn) if state_moments else None
        return {"obs": join(policy.features(obs, learn), privileged), **masks}

    first = see(**stream.now())
    action, rows = policy.distribution(first["obs"]).mode.detach().flatten(0, 1), as_rows(first["obs"])
    example = stream.with_outcome("log_prob", **first | {"obs": rows}, action=action, next_obs=rows)
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches, groups=members)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        seen = see(**stream.now(), learn=True)
        with run.autocast():
            distribution = policy.distribution(seen["obs"], seen.get("action_mask"))
        action = distribution.sample()
        choice = {"action": action.flatten(0, 1), "log_prob": distribution.log_prob(action).sum(2).flatten()}
        step = stream.step(policy.actions(action))
        seen |= {"obs": as_rows(seen["obs"]), "next_obs": as_rows(see(**step.final)["obs"])}
        rollout.add(**seen, **choice, **step.outcome())
        if args.norm_reward:
            return_moments.update(returns.mul_(args.gamma).add_(step.reward).view(members, 1, -1))
            returns.masked_fill_(step.done, 0.0)

    def value_of(features: Tensor) -> Tensor:
        """[steps, environments, features] to [steps, environments]."""
        with run.autocast():
            value = critic(by_member(features.transpose(0, 1).flatten(0, 1), members))
        return value.reshape(-1, args.num_steps).T

    @torch.no_grad()
    def prepare() -> None:
        reward = rollout["reward"].view(args.num_steps, members, 1, -1)
        # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
        return_moments.variance.clamp_(min=(reward.abs().mean((0, 3))[..., None] / 5).square())
        reward = (return_moments.scale(reward) if args.norm_reward else reward).flatten(1)
        values.copy_(value_of(rollout["obs"]))
        ends = rollout["terminated"], rollout["done"]
        advantages.copy_(gae(reward, values, value_of(rollout["next_obs"]), *ends, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch(*first, "action", "log_prob", value=values, advantage=advantages)
        advantage, target = batch["advantage"], batch["value"] + batch["advantage"]
        if args.norm_adv:
            advantage = (advantage - advantage.mean(1, keepdim=True)) / (advantage.std(1, keepdim=True) + 1e-8)
        with run.autocast():
            distribution = policy.distribution(batch["obs"].mT, batch.get("action_mask"))
            value = critic(batch["obs"].mT).squeeze(1)
        log_ratio = distribution.log_prob(batch["action"]).sum(2) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(2).mean(1)
        actor_loss = policy_losses(ratio, advantage, args.clip_coef)
        critic_loss = value_losses(value, batch["value"], target, args.clip_coef if args.clip_vloss else None)
        # No weight belongs to two members, so the gradient of the sum is each member's gradient of its own loss.
        loss = (actor_loss - args.ent_coef * entropy + args.vf_coef * critic_loss).sum()
        gradients, norm = clip_per_member(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(1),
            "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(1),
            "losses/values": value.detach().mean(1),
            "losses/grad_norm": norm,
        }

    normalisers = {"return_moments": return_moments, "state_moments": state_moments}
    run.restore(stream, episode={"returns": returns}, policy=policy, critic=critic, optimizer=optimizer, **normalisers)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, update_fast = run.accelerate(prepare), run.accelerate(update)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.copy_(first_rates * run.annealing)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            run.log_explained_variance(values, advantages)
            for _ in range(args.update_epochs):
                rollout.shuffle()
                for _ in range(args.num_minibatches):
                    run.log(update_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
