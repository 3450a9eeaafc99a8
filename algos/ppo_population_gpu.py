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

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, FastTanh, Run, RunArgs, RunError, check_flags, launch


@dataclass
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment with Discrete or bounded Box actions"""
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
    """Adam's step size"""
    learning_rates: tuple[float, ...] = ()
    """step sizes that the members take in turn, in place of --learning-rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.95
    """how far advantages rely on later rewards rather than on the critic"""
    num_steps: int = 128
    """steps of each environment in a rollout"""
    num_minibatches: int = 4
    """updates in each epoch"""
    update_epochs: int = 4
    """passes over each rollout"""
    clip_coef: float = 0.2
    """how far the probability ratio may leave 1 before its gradient is cut"""
    clip_vloss: bool = False
    """also cut the critic's gradient once a value has moved by --clip-coef"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """largest norm of a member's whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by their running mean and deviation"""
    norm_reward: bool = True
    """divide rewards by the running deviation of the discounted return"""
    hidden_size: int = 64
    """width of the two hidden layers of the actor and of the critic"""

    log_interval: int = 4_000
    """environment steps between rows of metrics.jsonl"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_envs num_seeds num_steps num_minibatches update_epochs clip_coef hidden_size",
            non_negative="learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma gae_lambda",
        )
        if self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("One transition has no deviation: lower --num-minibatches.")
        if self.num_seeds % max(1, len(self.learning_rates)) or not all(0 <= r < math.inf for r in self.learning_rates):
            raise RunError("--learning-rates must each be 0 or more, and their count must divide --num-seeds.")


PRESETS: dict[str, dict[str, Any]] = {}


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


class StackedLinear(nn.Module):
    """A separate linear layer for each member: [members, inputs, batch] to [members, outputs, batch]."""

    def __init__(self, members: int, inputs: int, outputs: int, gain: float) -> None:
        super().__init__()
        weights = [nn.init.orthogonal_(torch.empty(outputs, inputs), gain) for _ in range(members)]  # type: ignore[arg-type]
        self.weight, self.bias = nn.Parameter(torch.stack(weights)), nn.Parameter(torch.zeros(members, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x)


def stacked_mlp(members: int, inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    first, second = (StackedLinear(members, size, hidden, 2**0.5) for size in (inputs, hidden))
    return nn.Sequential(first, FastTanh(), second, FastTanh(), StackedLinear(members, hidden, outputs, output_gain))


def by_member(rows: Tensor, members: int) -> Tensor:
    """[members × batch, size], as environments and buffers have it, to [members, size, batch]."""
    return rows.unflatten(0, (members, -1)).transpose(1, 2)


def as_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


class Policy(nn.Module):
    """Every member's actor. In training an action is [members, entries, batch], with one entry if it is discrete."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        space, self.members = env.single_action_space, args.num_seeds
        self.discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.first_action, self.size = int(space.start), int(space.n)
        elif isinstance(space, spaces.Box) and (space.high - space.low < 1e9).all():
            self.low, self.high = nn.Buffer(torch.tensor(space.low)), nn.Buffer(torch.tensor(space.high))
            self.size, self.log_std = space.low.size, nn.Parameter(torch.zeros(self.members, space.low.size, 1))
        else:
            raise RunError(f"A population needs Discrete or bounded Box actions, not {space}: use ppo_gpu.")
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.members, self.obs_size) if args.norm_obs else None
        self.actor = stacked_mlp(self.members, self.obs_size, args.hidden_size, self.size, output_gain=0.01)

    def member(self, number: int) -> "Policy":
        """A population of that member alone."""
        alone = copy.deepcopy(self)
        alone.members = 1
        for name, tensor in alone.state_dict(keep_vars=True).items():
            tensor.data = tensor.data if name in ("low", "high") else tensor.data[number : number + 1].clone()
        return alone

    def features(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [members, obs_size, batch]."""
        obs = by_member(obs.reshape(-1, self.obs_size), self.members)
        if self.obs_moments is None:
            return obs.float()
        if learn_moments:
            self.obs_moments.update(obs)
        return self.obs_moments.scale(obs.double() - self.obs_moments.mean)

    def sample(self, output: Tensor) -> Tensor:
        if self.discrete:  # the Gumbel-max trick
            return (output - (-torch.rand_like(output).clamp(min=1e-20).log()).log()).max(1, keepdim=True).indices
        return output + self.log_std.exp() * torch.randn_like(output)

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each [members, batch]."""
        if self.discrete:
            log_probs, chosen = output.log_softmax(1), action == torch.arange(self.size, device=action.device)[:, None]
            return (log_probs * chosen).sum(1), -(log_probs.exp() * log_probs).sum(1)
        log_scale = (self.log_std + 0.5 * math.log(2 * math.pi)).sum(1)
        distance = ((action - output) * (-self.log_std).exp()).square().sum(1)
        return -0.5 * distance - log_scale, (log_scale + 0.5 * self.size).expand_as(distance)

    def to_env(self, action: Tensor) -> Tensor:
        """A continuous action is clipped to −1 to 1, and that is stretched over its bounds."""
        if self.discrete:
            return action.flatten() + self.first_action
        action = as_rows(action).reshape(-1, *self.low.shape).to(self.low.dtype)
        return torch.lerp(self.low, self.high, (action.clamp(-1, 1) + 1) / 2)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        output = self.actor(self.features(obs))
        return self.to_env(output.argmax(1, keepdim=True) if self.discrete else output)


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates. Every tensor is [steps, environments]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap. Both stop the sum.
    advantage = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    carry = gamma * gae_lambda * ~done
    # advantage[t] += carry[t] * advantage[t + 1] from the end, in log2(steps) passes that each double the reach.
    for doubling in range((len(reward) - 1).bit_length()):
        shift = (0, 0, -(2**doubling), 2**doubling)
        advantage = advantage + carry * nn.functional.pad(advantage, shift)
        carry = carry * nn.functional.pad(carry, shift)
    return advantage


def policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    """[members, batch] to [members], with each member's advantages standardised on their own."""
    advantage = (advantage - advantage.mean(1, keepdim=True)) / (advantage.std(1, keepdim=True) + 1e-8)
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage).mean(1)


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip_coef: float | None) -> Tensor:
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
    if env.agents is not None:
        raise RunError(f"This script trains one agent, and {args.env_id} has {len(env.agents)}: use mappo_gpu.")
    obs = env.reset(seed=args.seed, options={"stagger": True})[0]
    if "action_mask" in env.info_shapes:
        raise RunError(f"{args.env_id} has action masks: use ppo_rnn_gpu, or --env-kwargs action_masks=False.")

    policy = Policy(env, args).to(run.device)
    critic = stacked_mlp(members, policy.obs_size, args.hidden_size, 1, output_gain=1.0).to(run.device)
    first_rates = torch.tensor(rates, device=run.device).view(members, 1, 1)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], first_rates, eps=1e-5)
    return_moments = RunningMoments(members, 1).to(run.device)
    returns = torch.zeros(env.num_envs, device=run.device)  # discounted, of each episode so far

    features, flag = policy.features(obs), returns.bool()
    example = {"obs": as_rows(features), "action": as_rows(policy.sample(policy.actor(features))).detach()}
    example |= {"log_prob": returns, "reward": returns, "next_obs": example["obs"], "terminated": flag, "done": flag}
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches, groups=members)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    def apply(network: nn.Sequential, features: Tensor) -> Tensor:
        """The last layer stays in float32: rounded means and values would drown small ratios and advantages."""
        with run.autocast():
            hidden = network[:-1](features)
        return network[-1](hidden.float())

    @torch.no_grad()
    def collect() -> None:
        features = policy.features(obs, learn_moments=True)
        output = apply(policy.actor, features)
        action = policy.sample(output)
        next_obs, reward, terminated, truncated, info = env.step(policy.to_env(action))
        reward, done = reward.float(), terminated | truncated
        if args.norm_reward:
            return_moments.update(returns.mul_(args.gamma).add_(reward).view(members, 1, -1))
            returns.masked_fill_(done, 0.0)
        outcome = {"reward": reward, "next_obs": as_rows(policy.features(info["final_obs"])), "terminated": terminated}
        log_prob = policy.log_prob_and_entropy(output, action)[0].flatten()
        rollout.add(obs=as_rows(features), action=as_rows(action), log_prob=log_prob, done=done, **outcome)
        obs.copy_(next_obs)

    def value_of(features: Tensor) -> Tensor:
        """[steps, environments, obs_size] to [steps, environments]."""
        value = apply(critic, by_member(features.transpose(0, 1).flatten(0, 1), members))
        return value.reshape(env.num_envs, args.num_steps).T

    @torch.no_grad()
    def prepare() -> None:
        reward = rollout["reward"].view(args.num_steps, members, 1, -1)
        reward = (return_moments.scale(reward) if args.norm_reward else reward).flatten(1)
        values.copy_(value_of(rollout["obs"]))
        ends = rollout["terminated"], rollout["done"]
        advantages.copy_(gae(reward, values, value_of(rollout["next_obs"]), *ends, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch("obs", "action", "log_prob", value=values, advantage=advantages)
        features, target = batch["obs"].mT, batch["value"] + batch["advantage"]
        log_prob, entropy = policy.log_prob_and_entropy(apply(policy.actor, features), batch["action"].mT)
        log_ratio, value, entropy = log_prob - batch["log_prob"], apply(critic, features).squeeze(1), entropy.mean(1)
        actor_loss = policy_loss(log_ratio.exp(), batch["advantage"], args.clip_coef)
        critic_loss = value_loss(value, batch["value"], target, args.clip_coef if args.clip_vloss else None)
        # No weight belongs to two members, so the gradient of the sum is each member's gradient of its own loss.
        loss = (actor_loss - args.ent_coef * entropy + args.vf_coef * critic_loss).sum()
        gradients, norm = clip_per_member(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (log_ratio.exp() - 1 - log_ratio).detach().mean(1),
            "losses/clipfrac": ((log_ratio.exp() - 1).abs() > args.clip_coef).float().mean(1),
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
    run.restore(env, obs, episode={"returns": returns}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, update_fast = run.accelerate(prepare), run.accelerate(update)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.copy_(first_rates * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += args.num_envs * args.num_steps
            seen = {"observation": "obs", "action": "action", "next observation": "next_obs", "reward": "reward"}
            run.watch({label: rollout[name] for label, name in seen.items()}, steps=args.num_steps)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                for _ in range(args.num_minibatches):
                    run.log(update_fast())
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
