"""Recurrent PPO with action masks, for tasks that hide part of their state or forbid some actions.

Schulman et al., "Proximal Policy Optimization Algorithms" (2017), arXiv:1707.06347, with the masking of Huang and
Ontañón, "A Closer Look at Invalid Action Masking in Policy Gradient Algorithms" (2020), arXiv:2006.14171.

The actor and the critic read one gated recurrent unit, which is zeros at an episode's start. An update replays whole
sequences from the memory that the rollout began with. The other additions to the paper are those of ppo_gpu.py.

    python ppo_rnn_gpu.py --env-id my_sim.py:MySim --num-steps 64
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, FastTanh, Run, RunArgs, RunError, check_flags, launch


@dataclass
class Args(RunArgs):
    env_id: str = "cartpole_no_velocity"
    """a single-agent environment with Discrete or bounded Box actions"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 204_800
    """environment steps, summed over environments; the last rollout is always finished"""
    num_envs: int = 128
    """environments stepped together"""

    learning_rate: float = 2e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.95
    """how far advantages rely on later rewards rather than on the critic"""
    num_steps: int = 16
    """steps of each environment in a rollout, and how far back gradients reach"""
    num_minibatches: int = 4
    """updates in each epoch, each on all the steps of some environments"""
    update_epochs: int = 4
    """passes over each rollout"""
    clip_coef: float = 0.2
    """how far the probability ratio may leave 1 before its gradient is cut"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """largest norm of the whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by their running mean and deviation"""
    norm_reward: bool = True
    """divide rewards by the running deviation of the discounted return"""
    hidden_size: int = 64
    """width of the memory and of every hidden layer"""

    precision: Literal["fp32", "tf32", "bf16", "auto"] = "fp32"
    """of the actor's and the critic's hidden layers; auto is bf16 where the hardware has it"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_steps num_minibatches update_epochs clip_coef hidden_size",
            non_negative="learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma gae_lambda",
        )
        if self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("One transition has no deviation: lower --num-minibatches.")


PRESETS: dict[str, dict[str, Any]] = {}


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


def head(hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], FastTanh(), layers[1])


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        space, hidden = env.single_action_space, args.hidden_size
        self.discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.first_action, self.size = int(space.start), int(space.n)
        elif isinstance(space, spaces.Box) and (space.high - space.low < 1e9).all():
            self.low, self.high = nn.Buffer(torch.tensor(space.low)), nn.Buffer(torch.tensor(space.high))
            self.size, self.log_std = space.low.size, nn.Parameter(torch.zeros(space.low.size))
        else:
            raise RunError(f"Recurrent PPO needs one agent with Discrete or bounded Box actions, not {space}.")
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.encode = nn.Sequential(nn.Linear(self.obs_size, hidden), nn.ReLU(), nn.Linear(hidden, 3 * hidden))
        self.recall, self.tanh = nn.Linear(hidden, 3 * hidden), FastTanh()
        self.actor = head(hidden, self.size, output_gain=0.01)
        self.extra_inputs = {"hidden": torch.zeros(hidden)}
        if "action_mask" in env.info_shapes:
            self.extra_inputs["action_mask"] = torch.ones(self.size, dtype=torch.bool)

    def features(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        if self.obs_moments is None:
            return obs.float()
        if learn_moments:
            self.obs_moments.update(obs)
        return self.obs_moments.scale(obs.double() - self.obs_moments.mean)

    def remember(self, encoded: Tensor, hidden: Tensor) -> Tensor:
        """A gated recurrent unit's next state, [batch, hidden]."""
        given, recalled = encoded.chunk(3, dim=1), self.recall(hidden).chunk(3, dim=1)
        reset, keep = (given[0] + recalled[0]).sigmoid(), (given[1] + recalled[1]).sigmoid()
        return self.tanh(given[2] + reset * recalled[2]).lerp(hidden, keep)

    def unroll(self, features: Tensor, hidden: Tensor, done: Tensor) -> Tensor:
        """The memory after each step of [steps, environments, ...], as [steps × environments, hidden]."""
        states = []
        for encoded, ended in zip(self.encode(features), done, strict=True):
            states.append(self.remember(encoded, hidden))
            hidden = torch.where(ended[:, None], 0.0, states[-1])
        return torch.cat(states)

    def sample(self, output: Tensor) -> Tensor:
        if self.discrete:  # the Gumbel-max trick
            return (output - (-torch.rand_like(output).clamp(min=1e-20).log()).log()).argmax(1)
        return output + self.log_std.exp() * torch.randn_like(output)

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        if self.discrete:
            log_probs = output.T.log_softmax(0)  # softmaxes over a short last axis are slow
            return log_probs.gather(0, action[None])[0], -(log_probs.exp() * log_probs).sum(0)
        log_scale = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        distance = ((action - output) * (-self.log_std).exp()).square().sum(1)
        return -0.5 * distance - log_scale, (log_scale + 0.5 * self.size).expand_as(distance)

    def to_env(self, action: Tensor) -> Tensor:
        """A continuous action is clipped to −1 to 1, and that is stretched over its bounds."""
        if self.discrete:
            return action + self.first_action
        action = action.reshape(-1, *self.low.shape).to(self.low.dtype)
        return torch.lerp(self.low, self.high, (action.clamp(-1, 1) + 1) / 2)

    def forward(self, obs: Tensor, hidden: Tensor, action_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The deterministic action and the next hidden state, which is zeros at an episode's start."""
        hidden = self.remember(self.encode(self.features(obs)), hidden)
        output = masked(self.actor(hidden), action_mask)
        return self.to_env(output.argmax(1) if self.discrete else output), hidden


def masked(logits: Tensor, action_mask: Tensor | None) -> Tensor:
    """A forbidden action then has no probability, adds no entropy and passes no gradient."""
    return logits if action_mask is None else logits.masked_fill(~action_mask, -1e9)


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
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage).mean()


def clip_gradients(gradients: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, scaled down together if their joint norm is too large, and that norm."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    scale = max_norm / norm.clamp(min=max_norm) if max_norm else 1.0
    return [gradient * scale for gradient in gradients], norm


def main(args: Args) -> dict[str, Any]:
    product_size = args.num_envs / args.num_minibatches * 3 * args.hidden_size**2
    run = Run(args, __file__, product_size=product_size)
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    if env.agents is not None:
        raise RunError(f"This script trains one agent, and {args.env_id} has {len(env.agents)}: use mappo_gpu.")
    obs, info = env.reset(seed=args.seed, options={"stagger": True})
    masks = {name: info[name] for name in ("action_mask",) if name in info}

    policy = Policy(env, args).to(run.device)
    critic = head(args.hidden_size, 1, output_gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    return_moments = RunningMoments(1).to(run.device)
    returns = torch.zeros(args.num_envs, device=run.device)  # discounted, of each episode so far
    hidden = torch.zeros(args.num_envs, args.hidden_size, device=run.device)

    action = policy.sample(policy.actor(hidden)).detach()
    example = {"obs": policy.features(obs), "hidden": hidden, "action": action, **masks}
    example |= dict.fromkeys(["log_prob", "reward", "value", "next_value"], returns)
    example |= dict.fromkeys(["terminated", "done"], returns.bool())
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches, sequences=True)
    advantages = torch.zeros_like(rollout["reward"])

    def apply(network: nn.Sequential, memory: Tensor) -> Tensor:
        """The last layer stays in float32: rounded means and values would drown small ratios and advantages."""
        with run.autocast():
            x = network[:-1](memory)
        return network[-1](x.float())

    @torch.no_grad()
    def collect() -> None:
        features = policy.features(obs, learn_moments=True)
        memory = policy.remember(policy.encode(features), hidden)
        output = masked(apply(policy.actor, memory), masks.get("action_mask"))
        action = policy.sample(output)
        next_obs, reward, terminated, truncated, info = env.step(policy.to_env(action))
        reward, done = reward.float(), terminated | truncated
        if args.norm_reward:
            return_moments.update(returns.mul_(args.gamma).add_(reward))
            returns.masked_fill_(done, 0.0)
        # From the memory before any reset: the successor belongs to the episode that ended.
        next_memory = policy.remember(policy.encode(policy.features(info["final_obs"])), memory)
        value, next_value = apply(critic, torch.stack([memory, next_memory])).squeeze(2)
        log_prob = policy.log_prob_and_entropy(output, action)[0]
        outcome = {"reward": reward, "next_value": next_value, "terminated": terminated, "done": done}
        rollout.add(obs=features, hidden=hidden, action=action, log_prob=log_prob, value=value, **masks, **outcome)
        hidden.copy_(torch.where(done[:, None], 0.0, memory))
        obs.copy_(next_obs)
        for name, own in masks.items():
            own.copy_(info[name])

    @torch.no_grad()
    def prepare() -> None:
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        fields = (rollout[name] for name in ("value", "next_value", "terminated", "done"))
        value, next_value, terminated, done = fields
        advantages.copy_(gae(reward, value, next_value, terminated, done, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch("obs", "hidden", "done", "action", "log_prob", "value", *masks, advantage=advantages)
        memory = policy.unroll(batch["obs"], batch["hidden"][0], batch["done"])
        batch = {name: value.flatten(0, 1) for name, value in batch.items()}
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        output = masked(apply(policy.actor, memory), batch.get("action_mask"))
        log_prob, entropy = policy.log_prob_and_entropy(output, batch["action"])
        log_ratio, value = log_prob - batch["log_prob"], apply(critic, memory).squeeze(1)
        actor_loss = policy_loss(log_ratio.exp(), advantage, args.clip_coef)
        critic_loss = 0.5 * (value - batch["value"] - batch["advantage"]).square().mean()
        loss = actor_loss - args.ent_coef * entropy.mean() + args.vf_coef * critic_loss
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (log_ratio.exp() - 1 - log_ratio).detach(),
            "losses/clipfrac": ((log_ratio.exp() - 1).abs() > args.clip_coef).float(),
            "losses/values": value.detach(),
            "losses/grad_norm": norm,
        }

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critic": critic, "optimizer": optimizer, "return_moments": return_moments}
    run.restore(env, obs, info=masks, episode={"returns": returns, "hidden": hidden}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += args.num_envs * args.num_steps
            seen = {"observation": "obs", "action": "action", "value of the next observation": "next_value"}
            seen["reward"] = "reward"
            run.watch({label: rollout[name] for label, name in seen.items()}, steps=args.num_steps)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
