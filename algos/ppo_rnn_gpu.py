"""Recurrent PPO, for tasks that hide part of their state.

Schulman et al., "Proximal Policy Optimization Algorithms" (2017), arXiv:1707.06347.

The actor and the critic read one gated recurrent unit, which is zeros at an episode's start. An update replays whole
sequences from the memory that the rollout began with. The other additions to the paper are those of ppo_gpu.py.

    python ppo_rnn_gpu.py --env-id my_sim.py:MySim --num-steps 64
"""

import math
from dataclasses import dataclass, field
from typing import Any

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
    env_id: str = "cartpole_no_velocity"
    """a single-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=3_200_000, batched=8_000_000, gpu=200_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=32, batched=128, gpu=4096)
    """environments stepped together"""

    learning_rate: flag.NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    gae_lambda: flag.Fraction = 0.95
    """λ of generalised advantage estimation (GAE)"""
    num_steps: flag.RolloutSteps = rules.by_kind(outside=32, batched=16, gpu=16)
    """steps of each environment in a rollout, and how far back gradients reach"""
    num_minibatches: flag.Minibatches = 4
    """minibatches in each epoch, each with all the steps of some environments"""
    update_epochs: flag.Count = 4
    """epochs over each rollout"""
    clip_coef: flag.Positive = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    ent_coef: flag.NonNegative = 0.003
    """weight of the entropy bonus"""
    vf_coef: flag.NonNegative = 0.5
    """weight of the critic's loss"""
    max_grad_norm: flag.NonNegative = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    hidden_size: flag.Width = 64
    """size of the GRU's hidden state and of every hidden layer"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    norm_adv: flag.BatchStatistics = True
    """standardise each minibatch's advantages"""
    initial_log_std: flag.LogStd = -0.4
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""


PRESETS = task_presets("ppo_rnn_gpu")
SUPPORTS = Supports(actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True)


def tanh_head(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), OutputLinear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1])


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions, hidden = gpu_envs.ActionMap(env.single_action_space), args.hidden_size
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.encode = nn.Sequential(nn.Linear(self.obs_size, hidden), nn.ReLU(), nn.Linear(hidden, 3 * hidden))
        self.recall = nn.Linear(hidden, 3 * hidden)
        self.actor = tanh_head(hidden, hidden, self.actions.size, output_gain=0.01)
        if not self.actions.discrete:
            self.log_std = nn.Parameter(args.initial_log_std * torch.ones(self.actions.size))
        self.extra_inputs = {"hidden": torch.zeros(hidden), **gpu_envs.mask_inputs(env)}

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()

    def remember(self, encoded: Tensor, hidden: Tensor) -> Tensor:
        """A gated recurrent unit's next state, [batch, hidden]. It stays in float32, since it adds up over steps."""
        given, recalled = encoded.float().chunk(3, dim=1), self.recall(hidden).float().chunk(3, dim=1)
        reset, keep = (given[0] + recalled[0]).sigmoid(), (given[1] + recalled[1]).sigmoid()
        return (given[2] + reset * recalled[2]).tanh().lerp(hidden, keep)

    def unroll(self, features: Tensor, hidden: Tensor, done: Tensor) -> Tensor:
        """The memory after each step of [steps, environments, ...], as [steps × environments, hidden]."""
        states = []
        for encoded, ended in zip(self.encode(features), done, strict=True):
            states.append(self.remember(encoded, hidden))
            hidden = torch.where(ended[:, None], 0.0, states[-1])
        return torch.cat(states)

    def distribution(self, memory: Tensor, action_mask: Tensor | None = None) -> Categorical | Normal:
        """Over actions [batch, entries], whose entries are independent."""
        if self.actions.discrete:
            return Categorical(self.actions.logits(self.actor(memory), action_mask))
        return Normal(self.actor(memory), self.log_std.exp())

    def forward(self, obs: Tensor, hidden: Tensor, action_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The deterministic action and the next hidden state, which is zeros at an episode's start."""
        hidden = self.remember(self.encode(self.features(obs)), hidden)
        return self.actions(self.distribution(hidden, action_mask).mode), hidden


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


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, stagger=True)

    policy = Policy(stream.env, args).to(run.device)
    critic = tanh_head(args.hidden_size + stream.state_size, args.hidden_size, 1, output_gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    return_moments, state_moments = RunningMoments(1).to(run.device), stream.state_moments()
    returns = torch.zeros(stream.env.num_envs, device=run.device)  # discounted, of each episode so far
    hidden = torch.zeros(args.num_envs, args.hidden_size, device=run.device)

    def see(obs: Tensor, state: Any = None, learn: bool = False, **masks: Tensor) -> dict[str, Tensor]:
        """Any privileged readings join the critic after the memory, which the actor reads too."""
        seen = {"obs": policy.features(obs, learn), **masks}
        return seen | ({"state": state_moments.standardise(state, learn)} if state_moments else {})

    first, action = see(**stream.now()), policy.distribution(hidden).mode.detach()
    example = stream.with_outcome("log_prob", "value", "next_value", **first, hidden=hidden, action=action)
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches, sequences=True)
    advantages = torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        seen = see(**stream.now(), learn=True)
        with run.autocast():
            memory = policy.remember(policy.encode(seen["obs"]), hidden)
            distribution = policy.distribution(memory, seen.get("action_mask"))
        action = distribution.sample()
        choice = {**seen, "hidden": hidden, "action": action, "log_prob": distribution.log_prob(action).sum(1)}
        step = stream.step(policy.actions(action))
        with run.autocast():
            # From the memory before any reset: the successor belongs to the episode that ended.
            final = see(**step.final)
            next_memory = policy.remember(policy.encode(final["obs"]), memory)
            inputs = join(memory, seen.get("state")), join(next_memory, final.get("state"))
            value, next_value = critic(torch.stack(inputs)).squeeze(2)
        rollout.add(**choice, value=value, next_value=next_value, **step.outcome())
        if args.norm_reward:
            return_moments.update(returns.mul_(args.gamma).add_(step.reward))
            returns.masked_fill_(step.done, 0.0)
        hidden.copy_(torch.where(step.done[:, None], 0.0, memory))

    @torch.no_grad()
    def prepare() -> None:
        # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
        return_moments.variance.clamp_(min=(rollout["reward"].abs().mean() / 5).square())
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        ends = rollout["terminated"], rollout["done"]
        advantages.copy_(gae(reward, rollout["value"], rollout["next_value"], *ends, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        steps = rollout.minibatch(*first, "hidden", "done", "action", "log_prob", "value", advantage=advantages)
        batch = {name: value.flatten(0, 1) for name, value in steps.items()}
        advantage, target = batch["advantage"], batch["value"] + batch["advantage"]
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        with run.autocast():
            memory = policy.unroll(steps["obs"], steps["hidden"][0], steps["done"])
            distribution = policy.distribution(memory, batch.get("action_mask"))
            value = critic(join(memory, batch.get("state"))).squeeze(1)
        log_ratio = distribution.log_prob(batch["action"]).sum(1) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(1).mean()
        actor_loss = policy_loss(ratio, advantage, args.clip_coef)
        critic_loss = value_loss(value, batch["value"], target, args.clip_coef if args.clip_vloss else None)
        loss = actor_loss - args.ent_coef * entropy + args.vf_coef * critic_loss
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
            "losses/values": value.detach().mean(),
            "losses/grad_norm": norm,
        }

    normalisers = {"return_moments": return_moments, "state_moments": state_moments}
    episode = {"returns": returns, "hidden": hidden}
    run.restore(stream, episode=episode, policy=policy, critic=critic, optimizer=optimizer, **normalisers)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            run.log_explained_variance(rollout["value"], advantages)
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
