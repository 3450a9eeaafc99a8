"""PPO: several epochs of clipped policy-gradient steps on each rollout.

Schulman et al., "Proximal Policy Optimization Algorithms" (2017), arXiv:1707.06347, with the advantages of
"High-Dimensional Continuous Control Using Generalized Advantage Estimation" (2015), arXiv:1506.02438.

Beyond the paper: observations and rewards are normalised, gradients are clipped, a time limit bootstraps from the
last observation, and first episodes are staggered so that short rollouts see every part of an episode.

    python ppo_gpu.py --env-id my_sim.py:MySim --num-envs 4096
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, Supports, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, RunningMoments, clip_gradients, join


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment: built in, gym:ID, envpool:ID or my_sim.py:MySim"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=4_800_000, batched=32_000_000, gpu=400_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=16, batched=128, gpu=4096)
    """environments stepped together"""

    learning_rate: flag.NonNegative = rules.by_kind(outside=5e-4, batched=1e-3, gpu=1e-3)
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    gae_lambda: flag.Fraction = 0.95
    """λ of generalised advantage estimation (GAE)"""
    num_steps: flag.RolloutSteps = rules.by_kind(outside=128, batched=32, gpu=32)
    """steps of each environment in a rollout"""
    num_minibatches: flag.Minibatches = 8
    """minibatches in each epoch"""
    update_epochs: flag.Count = rules.by_kind(outside=10, batched=4, gpu=4)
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
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_adv: flag.BatchStatistics = True
    """standardise each minibatch's advantages"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    stagger: bool = True
    """give each environment's first episode a random time limit"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers of the actor and of the critic"""
    initial_log_std: flag.LogStd = -0.4
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    hidden_sizes: tuple[flag.Count, ...] = ()
    """widths of any number of hidden layers, in place of --hidden-size"""
    activation: flag.Structural[Literal["tanh", "elu", "relu"]] = "tanh"
    """activation function of the hidden layers"""
    desired_kl: flag.NonNegative = 0.0
    """above 0, adapt the learning rate to keep each rollout's KL divergence near this, in place of --anneal-lr"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""


PRESETS = task_presets("ppo_gpu") | {
    # With one update on the whole rollout the ratio is 1, so PPO's gradient is A2C's.
    "a2c": {"num_steps": 5, "num_minibatches": 1, "update_epochs": 1, "gae_lambda": 1.0, "norm_adv": False},
}
SUPPORTS = Supports(actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True)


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
        output = self.actor(features[:, : self.obs_size])  # any further columns are the critic's alone
        if self.actions.discrete:
            return Categorical(self.actions.logits(output, action_mask))
        return Normal(output, self.log_std.exp())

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


def policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage).mean()


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip_coef: float | None) -> Tensor:
    error = (value - target).square()
    if clip_coef is not None:
        error = torch.maximum(error, (value.clamp(old_value - clip_coef, old_value + clip_coef) - target).square())
    return 0.5 * error.mean()


def adapted_rate(rate: Tensor, kl: Tensor, desired_kl: float) -> Tensor:
    """rsl_rl's rule. A rollout's first minibatch has not moved at all, and says nothing."""
    raised = torch.where((kl < desired_kl / 2) & (kl > 1e-9), (rate * 1.5).clamp(max=1e-2), rate)
    return torch.where(kl > 2 * desired_kl, (rate / 1.5).clamp(min=1e-5), raised)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__, distributed=True)
    args, ranks = run.args, run.ranks  # under torchrun; a process that is alone exchanges nothing
    stream = run.open(SUPPORTS, stagger=args.stagger)

    policy = Policy(stream.env, args).to(run.device)
    critic = mlp(policy.obs_size + stream.state_size, args, 1, output_gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    return_moments, state_moments = RunningMoments(1).to(run.device), stream.state_moments()
    returns = torch.zeros(stream.env.num_envs, device=run.device)  # discounted, of each episode so far

    def see(obs: Tensor, state: Any = None, learn: bool = False, **masks: Tensor) -> dict[str, Tensor]:
        """`obs` becomes the policy's features, and after them any privileged readings, for the critic."""
        privileged = state_moments.standardise(state, learn) if state_moments else None
        return {"obs": join(policy.features(obs, learn), privileged), **masks}

    first = see(**stream.now())
    action = policy.distribution(first["obs"]).mode.detach()
    example = stream.with_outcome("log_prob", **first, action=action, next_obs=first["obs"])
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        """One step of every environment."""
        seen = see(**stream.now(), learn=True)
        with run.autocast():
            distribution = policy.distribution(seen["obs"], seen.get("action_mask"))
        action = distribution.sample()
        log_prob, step = distribution.log_prob(action).sum(1), stream.step(policy.actions(action))
        rollout.add(**seen, action=action, log_prob=log_prob, next_obs=see(**step.final)["obs"], **step.outcome())
        if args.norm_reward:
            return_moments.update(returns.mul_(args.gamma).add_(step.reward))
            returns.masked_fill_(step.done, 0.0)

    @torch.no_grad()
    def prepare() -> None:
        """The values and advantages of a full rollout."""
        # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
        return_moments.variance.clamp_(min=(rollout["reward"].abs().mean() / 5).square())
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        with run.autocast():
            value, next_value = critic(rollout["obs"]).squeeze(2), critic(rollout["next_obs"]).squeeze(2)
        ends = rollout["terminated"], rollout["done"]
        values.copy_(value)
        advantages.copy_(gae(reward, value, next_value, *ends, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        """One gradient step on the next minibatch."""
        batch = rollout.minibatch(*first, "action", "log_prob", value=values, advantage=advantages)
        advantage, target = batch["advantage"], batch["value"] + batch["advantage"]
        if args.norm_adv:
            of_all_ranks = ranks.join(advantage)
            advantage = (advantage - of_all_ranks.mean()) / (of_all_ranks.std() + 1e-8)
        with run.autocast():
            distribution = policy.distribution(batch["obs"], batch.get("action_mask"))
            value = critic(batch["obs"]).squeeze(1)
        log_ratio = distribution.log_prob(batch["action"]).sum(1) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(1).mean()
        actor_loss = policy_loss(ratio, advantage, args.clip_coef)
        critic_loss = value_loss(value, batch["value"], target, args.clip_coef if args.clip_vloss else None)
        loss = actor_loss - args.ent_coef * entropy + args.vf_coef * critic_loss
        gradients, norm = clip_gradients(ranks.average(optimizer.gradients(loss)), args.max_grad_norm)
        kl = (ratio - 1 - log_ratio).detach().mean()
        if args.desired_kl:
            rate = optimizer.learning_rate
            rate.copy_(adapted_rate(rate, ranks.average([kl])[0], args.desired_kl))
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": kl,
            "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
            "losses/values": value.detach().mean(),
            "losses/grad_norm": norm,
        }

    normalisers = {"return_moments": return_moments, "state_moments": state_moments}
    run.restore(stream, episode={"returns": returns}, policy=policy, critic=critic, optimizer=optimizer, **normalisers)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr and not args.desired_kl:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            ranks.merge_moments(return_moments, policy.obs_moments, state_moments)
            prepare_fast()
            run.log_explained_variance(values, advantages)
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
