"""Recurrent PPO, for tasks that hide part of their state.

Schulman et al., "Proximal Policy Optimization Algorithms" (2017), arXiv:1707.06347.

The actor and the critic read one gated recurrent unit, which is zeros at an episode's start. An update replays whole
sequences from the memory that the rollout began with. The other additions to the paper are those of ppo_gpu.py.

    python ppo_rnn_gpu.py --env-id my_sim.py:MySim --num-steps 64
"""

import math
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
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, clip_gradients


@dataclass
class Args(RunArgs):
    env_id: str = "cartpole_no_velocity"
    """a single-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 204_800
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
    num_steps: int = 16
    """steps of each environment in a rollout, and how far back gradients reach"""
    num_minibatches: int = 4
    """minibatches in each epoch, each with all the steps of some environments"""
    update_epochs: int = 4
    """epochs over each rollout"""
    clip_coef: float = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    hidden_size: int = 64
    """size of the GRU's hidden state and of every hidden layer"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    initial_log_std: float = 0.0
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_steps num_minibatches update_epochs clip_coef hidden_size",
            non_negative="learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma gae_lambda",
        )
        if self.norm_adv and self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("--norm-adv needs minibatches of 2 or more: lower --num-minibatches, or add --no-norm-adv.")


PRESETS: dict[str, dict[str, Any]] = {}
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


def head(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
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
        self.actor = head(hidden, hidden, self.actions.size, output_gain=0.01)
        if not self.actions.discrete:
            self.log_std = nn.Parameter(args.initial_log_std * torch.ones(self.actions.size))
        self.extra_inputs = {"hidden": torch.zeros(hidden), **gpu_envs.mask_inputs(env)}

    def features(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn_moments) if self.obs_moments else obs.float()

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
    product_size = args.num_envs / args.num_minibatches * 3 * args.hidden_size**2
    run = Run(args, __file__, product_size=product_size)
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    obs, info = env.reset(seed=args.seed, options={"stagger": True})
    SUPPORTS.check(env, args.env_id)

    policy, state_size = Policy(env, args).to(run.device), gpu_envs.state_size(env)
    critic = head(args.hidden_size + state_size, args.hidden_size, 1, output_gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    return_moments = RunningMoments(1).to(run.device)
    state_moments = RunningMoments(state_size).to(run.device) if state_size else None
    returns = torch.zeros(args.num_envs, device=run.device)  # discounted, of each episode so far
    hidden = torch.zeros(args.num_envs, args.hidden_size, device=run.device)
    masks = {name: info[name] for name in gpu_envs.mask_inputs(env)}
    carried = masks | ({"state": info["state"]} if state_size else {})

    def privileged(state: Any, learn_moments: bool = False) -> dict[str, Tensor]:
        """The standardised `state`, if the environment has one."""
        return {"state": state_moments.standardise(state, learn_moments)} if state_moments else {}

    def critic_input(memory: Tensor, state: Tensor | None = None) -> Tensor:
        """Privileged readings join after the memory, which the actor reads too."""
        return memory if state is None else torch.cat([memory, state], 1)

    action = policy.distribution(hidden).mode.detach()
    example = {"obs": policy.features(obs), "hidden": hidden, "action": action, **masks}
    example |= dict.fromkeys(["log_prob", "reward", "value", "next_value"], returns)
    example |= dict.fromkeys(["terminated", "done"], returns.bool()) | privileged(info.get("state"))
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches, sequences=True)
    advantages = torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        features, state = policy.features(obs, learn_moments=True), privileged(carried.get("state"), learn_moments=True)
        with run.autocast():
            memory = policy.remember(policy.encode(features), hidden)
            distribution = policy.distribution(memory, **masks)
        action = distribution.sample()
        choice = {"obs": features, "action": action, "log_prob": distribution.log_prob(action).sum(1), **masks}
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        with run.autocast():
            # From the memory before any reset: the successor belongs to the episode that ended.
            next_memory = policy.remember(policy.encode(policy.features(info["final_obs"])), memory)
            inputs = critic_input(memory, **state), critic_input(next_memory, **privileged(info.get("final_state")))
            value, next_value = critic(torch.stack(inputs)).squeeze(2)
        done = terminated | truncated
        outcome = {"reward": reward.float(), "next_value": next_value, "terminated": terminated, "done": done}
        rollout.add(**choice, **state, hidden=hidden, value=value, **outcome)
        if args.norm_reward:
            return_moments.update(returns.mul_(args.gamma).add_(reward))
            returns.masked_fill_(done, 0.0)
        hidden.copy_(torch.where(done[:, None], 0.0, memory))
        obs.copy_(next_obs)
        for name, entry in carried.items():
            entry.copy_(info[name])

    @torch.no_grad()
    def prepare() -> None:
        # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
        return_moments.variance.clamp_(min=(rollout["reward"].abs().mean() / 5).square())
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        ends = rollout["terminated"], rollout["done"]
        advantages.copy_(gae(reward, rollout["value"], rollout["next_value"], *ends, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        fields = "obs", "hidden", "done", "action", "log_prob", "value", *carried
        steps = rollout.minibatch(*fields, advantage=advantages)
        batch = {name: value.flatten(0, 1) for name, value in steps.items()}
        advantage, target = batch["advantage"], batch["value"] + batch["advantage"]
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        with run.autocast():
            memory = policy.unroll(steps["obs"], steps["hidden"][0], steps["done"])
            distribution = policy.distribution(memory, batch.get("action_mask"))
            value = critic(critic_input(memory, batch.get("state"))).squeeze(1)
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

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critic": critic, "optimizer": optimizer, "return_moments": return_moments}
    parts |= {"state_moments": state_moments} if state_moments else {}
    run.restore(env, obs, info=carried, episode={"returns": returns, "hidden": hidden}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
