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

if __name__ == "__main__":
    import gpu_algos.startup  # noqa: F401 (for signals that come while torch is imported)

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, check_flags, launch
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, clip_gradients


@dataclass
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment: built in, gym:ID, envpool:ID or my_sim.py:MySim"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 163_840
    """environment steps, summed over environments; the last rollout is always finished"""
    num_envs: int = 128
    """environments stepped together"""

    learning_rate: float = 2e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.95
    """λ of generalised advantage estimation (GAE)"""
    num_steps: int = 32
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
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    stagger: bool = True
    """give each environment's first episode a random time limit"""
    hidden_size: int = 64
    """width of the two hidden layers of the actor and of the critic"""
    initial_log_std: float = 0.0
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    hidden_sizes: tuple[int, ...] = ()
    """widths of any number of hidden layers, in place of --hidden-size"""
    activation: Literal["tanh", "elu", "relu"] = "tanh"
    """activation function of the hidden layers"""
    desired_kl: float = 0.0
    """above 0, adapt the learning rate to keep each rollout's KL divergence near this, in place of --anneal-lr"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_steps num_minibatches update_epochs clip_coef hidden_size",
            non_negative="learning_rate ent_coef vf_coef max_grad_norm desired_kl",
            fractions="gamma gae_lambda",
        )
        if self.norm_adv and self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("--norm-adv needs minibatches of 2 or more: lower --num-minibatches, or add --no-norm-adv.")
        if min(self.hidden_sizes, default=1) < 1:
            raise RunError(f"--hidden-sizes must all be above 0, not {self.hidden_sizes}.")


PRESETS: dict[str, dict[str, Any]] = {
    # With one update on the whole rollout the ratio is 1, so PPO's gradient is A2C's.
    "a2c": {"num_steps": 5, "num_minibatches": 1, "update_epochs": 1, "gae_lambda": 1.0, "norm_adv": False},
    "acrobot": {"env_id": "Acrobot-v1", "total_timesteps": 1_228_800},
    "pendulum": {"env_id": "Pendulum-v1", "total_timesteps": 1_024_000, "gamma": 0.95},
    "mujoco": {
        "env_id": "envpool:HalfCheetah-v5",
        "total_timesteps": 1_998_848,
        "num_envs": 32,
        "num_steps": 128,
        "num_minibatches": 16,
        "update_epochs": 10,
        "learning_rate": 5e-4,
        "initial_log_std": -1.0,
        "eval_episodes": 20,
    },
    "locomotion": {  # rsl_rl's usual settings
        "env_id": "mjlab:Mjlab-Velocity-Flat-Unitree-Go1",
        "total_timesteps": 98_304_000,
        "num_envs": 4096,
        "num_steps": 24,
        "update_epochs": 5,
        "learning_rate": 1e-3,
        "desired_kl": 0.01,
        "hidden_sizes": (512, 256, 128),
        "activation": "elu",
        "ent_coef": 0.01,
        "vf_coef": 2.0,
        "max_grad_norm": 1.0,
        "clip_vloss": True,
        "norm_reward": False,
    },
    "quadrotor": {
        "env_id": "quadrotor",
        "total_timesteps": 4_096_000,
        "num_envs": 512,
        "gamma": 0.98,
        "ent_coef": 0.005,
        "desired_kl": 0.01,
        "num_minibatches": 8,
        "update_epochs": 2,
        "initial_log_std": -1.0,
        "eval_episodes": 1000,
    },
    "reaction": {
        "env_id": "reaction_path",
        "env_kwargs": {"random_starts": 0.9},
        "total_timesteps": 4_096_000,
        "num_envs": 512,
        "update_epochs": 2,
        "gamma": 0.999,
        "ent_coef": 0.15,
        "eval_episodes": 1,
    },
}
SUPPORTS = Supports(actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True)


class RunningMoments(nn.Module):
    """The mean and variance of every row seen so far. In float64, since a count passes float32's 2**24 in minutes."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance = nn.Buffer(torch.ones(shape, dtype=torch.float64))

    def update(self, rows: Tensor) -> None:
        share = rows.shape[0] / self.count.add_(rows.shape[0])
        mean = rows.double().mean(0)
        variance = (rows.double() - mean).square().mean(0)
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)

    def scale(self, x: Tensor) -> Tensor:
        x = (x * (self.variance + 1e-8).rsqrt()).float()
        return torch.where(x.isinf(), x, x.clamp(-10, 10))  # an infinity stays, to be reported

    def standardise(self, rows: Tensor, learn: bool) -> Tensor:
        rows = rows.reshape(-1, len(self.mean))
        if learn:
            self.update(rows)
        return self.scale(rows.double() - self.mean)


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

    def features(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn_moments) if self.obs_moments else obs.float()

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
    batch_size, width = args.num_envs * args.num_steps, max(args.hidden_sizes, default=args.hidden_size)
    run = Run(args, __file__, product_size=batch_size / args.num_minibatches * width**2, distributed=True)
    ranks = run.ranks  # under torchrun; a process that is alone has the whole share, and exchanges nothing
    env = gpu_envs.make(args.env_id, ranks.share("num_envs"), run.device, **args.env_kwargs)
    obs, info = env.reset(seed=ranks.seed, options={"stagger": args.stagger})
    SUPPORTS.check(env, args.env_id)

    policy, state_size = Policy(env, args).to(run.device), gpu_envs.state_size(env)
    critic = mlp(policy.obs_size + state_size, args, 1, output_gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    return_moments = RunningMoments(1).to(run.device)
    state_moments = RunningMoments(state_size).to(run.device) if state_size else None
    returns = torch.zeros(env.num_envs, device=run.device)  # discounted, of each episode so far
    masks = {name: info[name] for name in policy.extra_inputs}  # empty unless the environment masks actions
    carried = masks | ({"state": info["state"]} if state_size else {})

    def critic_input(obs: Tensor, state: Any, learn_moments: bool = False) -> Tensor:
        """The policy's features, and after them any privileged readings."""
        features = policy.features(obs, learn_moments)
        return torch.cat([features, state_moments.standardise(state, learn_moments)], 1) if state_moments else features

    features = critic_input(obs, info.get("state"))  # one example step gives the rollout its shapes and dtypes
    example = {"obs": features, "action": policy.distribution(features).mode.detach(), "next_obs": features, **masks}
    example |= {"log_prob": returns, "reward": returns, "terminated": returns.bool(), "done": returns.bool()}
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        """One step of every environment."""
        features = critic_input(obs, carried.get("state"), learn_moments=True)
        with run.autocast():
            distribution = policy.distribution(features, **masks)
        action = distribution.sample()
        choice = {"obs": features, "action": action, "log_prob": distribution.log_prob(action).sum(1), **masks}
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        next_features, done = critic_input(info["final_obs"], info.get("final_state")), terminated | truncated
        rollout.add(**choice, reward=reward.float(), next_obs=next_features, terminated=terminated, done=done)
        if args.norm_reward:
            return_moments.update(returns.mul_(args.gamma).add_(reward))
            returns.masked_fill_(done, 0.0)
        obs.copy_(next_obs)
        for name, value in carried.items():
            value.copy_(info[name])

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
        batch = rollout.minibatch("obs", "action", "log_prob", *masks, value=values, advantage=advantages)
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
            optimizer.learning_rate.copy_(
                adapted_rate(optimizer.learning_rate, ranks.average([kl])[0], args.desired_kl)
            )
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": kl,
            "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
            "losses/values": value.detach().mean(),
            "losses/grad_norm": norm,
        } | ({"charts/learning_rate": optimizer.learning_rate.clone()} if args.desired_kl else {})

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critic": critic, "optimizer": optimizer, "return_moments": return_moments}
    parts |= {"state_moments": state_moments} if state_moments else {}
    run.restore(env, obs, info=carried, episode={"returns": returns}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr and not args.desired_kl:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += batch_size
            run.watch_rollout(rollout)
            ranks.merge_moments(return_moments, policy.obs_moments, state_moments)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
