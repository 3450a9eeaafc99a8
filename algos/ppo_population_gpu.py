"""Many independent PPO runs in one process: every tensor has the members on its first axis.

Schulman et al., "Proximal Policy Optimization Algorithms" (2017), arXiv:1707.06347, with the additions of ppo_gpu.py.
Each member has its own environments, weights, normalisers, minibatches, advantage statistics and gradient clipping,
and ends as a run folder of its own under members/.

    python ppo_population_gpu.py --num-seeds 30 --learning-rates 1e-4 1e-3 1e-2
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

if __name__ == "__main__":
    import gpu_algos.startup  # noqa: F401 (for signals that come while torch is imported)

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, check_flags, launch
from gpu_buffers.run.networks import Categorical, Normal, StackedLinear, StackedOutputLinear


@dataclass
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 102_400
    """environment steps of each member, summed over its environments; the last rollout is always finished"""
    num_envs: int = 4
    """environments of each member"""
    num_seeds: int = 8
    """members: independent runs, whose random numbers all come from --seed"""

    learning_rate: float = 1e-3
    """Adam's learning rate"""
    learning_rates: tuple[float, ...] = ()
    """learning rates that the members take in turn, in place of --learning-rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.95
    """λ of generalised advantage estimation (GAE)"""
    num_steps: int = 128
    """steps of each environment in a rollout"""
    num_minibatches: int = 4
    """minibatches in each epoch"""
    update_epochs: int = 4
    """epochs over each rollout"""
    clip_coef: float = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """largest norm of a member's whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    hidden_size: int = 64
    """width of the two hidden layers of the actor and of the critic"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    initial_log_std: float = 0.0
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""

    log_interval: int = 4_000
    """environment steps between rows of metrics.jsonl"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_envs num_seeds num_steps num_minibatches update_epochs clip_coef hidden_size",
            non_negative="learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma gae_lambda",
        )
        if self.norm_adv and self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("--norm-adv needs minibatches of 2 or more: lower --num-minibatches, or add --no-norm-adv.")
        if self.num_seeds % max(1, len(self.learning_rates)) or not all(0 <= r < math.inf for r in self.learning_rates):
            raise RunError("--learning-rates must each be 0 or more, and their count must divide --num-seeds.")


PRESETS: dict[str, dict[str, Any]] = {}
SUPPORTS = Supports(actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True)


class RunningMoments(nn.Module):
    """Each member's mean and variance of the columns of [members, size, batch] so far, in float64."""

    def __init__(self, members: int, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros(members, 1, 1, dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(members, size, 1, dtype=torch.float64))
        self.variance = nn.Buffer(torch.ones(members, size, 1, dtype=torch.float64))

    def update(self, x: Tensor) -> None:
        share = x.shape[2] / self.count.add_(x.shape[2])
        mean = x.double().mean(2, keepdim=True)
        variance = (x.double() - mean).square().mean(2, keepdim=True)
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)

    def scale(self, x: Tensor) -> Tensor:
        x = (x * (self.variance + 1e-8).rsqrt()).float()
        return torch.where(x.isinf(), x, x.clamp(-10, 10))  # an infinity stays, to be reported

    def standardise(self, rows: Tensor, learn: bool) -> Tensor:
        """[members × batch, size] to [members, size, batch]."""
        x = by_member(rows.reshape(-1, self.mean.shape[1]), len(self.mean))
        if learn:
            self.update(x)
        return self.scale(x.double() - self.mean)


def stacked_mlp(members: int, inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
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
        self.obs_moments = RunningMoments(self.members, self.obs_size) if args.norm_obs else None
        self.actor = stacked_mlp(self.members, self.obs_size, args.hidden_size, self.actions.size, output_gain=0.01)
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

    def features(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [members, obs_size, batch]."""
        if self.obs_moments:
            return self.obs_moments.standardise(obs, learn_moments)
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


def policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    """[members, batch] to [members]."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage).mean(1)


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip_coef: float | None) -> Tensor:
    """[members, batch] to [members]."""
    error = (value - target).square()
    if clip_coef is not None:
        error = torch.maximum(error, (value.clamp(old_value - clip_coef, old_value + clip_coef) - target).square())
    return 0.5 * error.mean(1)


def clip_per_member(gradients: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, each member's scaled down together if their joint norm is too large, and those norms."""
    norm = torch.stack([gradient.square().sum((1, 2), keepdim=True) for gradient in gradients]).sum(0).sqrt()
    scale = max_norm / norm.clamp(min=max_norm) if max_norm else 1.0
    return [gradient * scale for gradient in gradients], norm.flatten()


def main(args: Args) -> dict[str, Any]:
    members, choices = args.num_seeds, args.learning_rates or (args.learning_rate,)
    rates = [choices[number % len(choices)] for number in range(members)]
    own_flags = [{"num_seeds": 1, "learning_rate": rate, "learning_rates": ()} for rate in rates]
    run = Run(args, __file__, members=own_flags)
    env = gpu_envs.make(args.env_id, members * args.num_envs, run.device, **args.env_kwargs)
    obs, info = env.reset(seed=args.seed, options={"stagger": True})
    SUPPORTS.check(env, args.env_id)

    policy, state_size = Policy(env, args).to(run.device), gpu_envs.state_size(env)
    critic = stacked_mlp(members, policy.obs_size + state_size, args.hidden_size, 1, output_gain=1.0).to(run.device)
    first_rates = torch.tensor(rates, device=run.device).view(members, 1, 1)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], first_rates, eps=1e-5)
    return_moments = RunningMoments(members, 1).to(run.device)
    state_moments = RunningMoments(members, state_size).to(run.device) if state_size else None
    returns = torch.zeros(env.num_envs, device=run.device)  # discounted, of each episode so far
    masks = {name: info[name] for name in policy.extra_inputs}
    carried = masks | ({"state": info["state"]} if state_size else {})

    def critic_input(obs: Tensor, state: Any, learn_moments: bool = False) -> Tensor:
        """The policy's features, and after them any privileged readings."""
        features = policy.features(obs, learn_moments)
        return torch.cat([features, state_moments.standardise(state, learn_moments)], 1) if state_moments else features

    features = critic_input(obs, info.get("state"))
    example = {"obs": as_rows(features), "action": policy.distribution(features).mode.detach().flatten(0, 1), **masks}
    example |= {"next_obs": example["obs"], "log_prob": returns, "reward": returns}
    example |= dict.fromkeys(["terminated", "done"], returns.bool())
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches, groups=members)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        features = critic_input(obs, carried.get("state"), learn_moments=True)
        with run.autocast():
            distribution = policy.distribution(features, **masks)
        action = distribution.sample()
        log_prob = distribution.log_prob(action).sum(2)
        choice = {"obs": as_rows(features), "action": action.flatten(0, 1), "log_prob": log_prob.flatten(), **masks}
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        next_features, done = as_rows(critic_input(info["final_obs"], info.get("final_state"))), terminated | truncated
        rollout.add(**choice, reward=reward.float(), next_obs=next_features, terminated=terminated, done=done)
        if args.norm_reward:
            return_moments.update(returns.mul_(args.gamma).add_(reward).view(members, 1, -1))
            returns.masked_fill_(done, 0.0)
        obs.copy_(next_obs)
        for name, value in carried.items():
            value.copy_(info[name])

    def value_of(features: Tensor) -> Tensor:
        """[steps, environments, features] to [steps, environments]."""
        with run.autocast():
            value = critic(by_member(features.transpose(0, 1).flatten(0, 1), members))
        return value.reshape(env.num_envs, args.num_steps).T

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
        batch = rollout.minibatch("obs", "action", "log_prob", *masks, value=values, advantage=advantages)
        advantage, target = batch["advantage"], batch["value"] + batch["advantage"]
        if args.norm_adv:
            advantage = (advantage - advantage.mean(1, keepdim=True)) / (advantage.std(1, keepdim=True) + 1e-8)
        with run.autocast():
            distribution = policy.distribution(batch["obs"].mT, batch.get("action_mask"))
            value = critic(batch["obs"].mT).squeeze(1)
        log_ratio = distribution.log_prob(batch["action"]).sum(2) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(2).mean(1)
        actor_loss = policy_loss(ratio, advantage, args.clip_coef)
        critic_loss = value_loss(value, batch["value"], target, args.clip_coef if args.clip_vloss else None)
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

    member = policy.member(0)
    score = gpu_envs.evaluator(member, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)

    def evaluate() -> Iterator[gpu_envs.Evaluation]:
        for number in range(members):
            member.load_state_dict(policy.member(number).state_dict())
            yield score()

    parts: dict[str, Any] = {"critic": critic, "optimizer": optimizer, "return_moments": return_moments}
    parts |= {"state_moments": state_moments} if state_moments else {}
    run.restore(env, obs, info=carried, episode={"returns": returns}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, update_fast = run.accelerate(prepare), run.accelerate(update)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.copy_(first_rates * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                for _ in range(args.num_minibatches):
                    run.log(update_fast())
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
