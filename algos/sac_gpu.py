"""SAC: a stochastic actor that seeks both value and entropy, at a temperature that tunes itself.

Haarnoja et al., "Soft Actor-Critic Algorithms and Applications" (2018), arXiv:1812.05905.

The two critics' weights are stacked, so that one matrix product serves both. Unlike the paper: observations are
normalised, the temperature is learned as its logarithm, and many environments fill the buffer together.

    python sac_gpu.py --preset mujoco --env-id envpool:Hopper-v5
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, check_flags, launch


@dataclass
class Args(RunArgs):
    env_id: str = "Pendulum-v1"
    """a single-agent environment with bounded Box actions"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 24_000
    """environment steps, summed over environments"""
    num_envs: int = 32
    """environments stepped together"""

    learning_rate: float = 4e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.98
    """discount factor"""
    tau: float = 0.05
    """how far the target networks move towards the learned ones in each update"""
    batch_size: int = 128
    """transitions in each update"""
    buffer_size: int = 1_000_000
    """transitions that replay holds"""
    learning_starts: int = 1_024
    """environment steps before the first update"""
    steps_per_update: float = 8
    """environment steps for each update; 0.5 makes two updates a step"""
    hidden_size: int = 64
    """width of the two hidden layers of every network"""
    norm_obs: bool = True
    """standardise observations by their running mean and deviation"""
    alpha: float = 0.2
    """the temperature, which weighs entropy against reward; with --autotune, its first value"""
    autotune: bool = True
    """move the temperature until the policy has the target entropy"""
    target_entropy_scale: float = 1.0
    """the target entropy is minus this for each entry of an action, where -1 to 1 spans its bounds"""

    log_interval: int = 4_000
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = 100_000
    """environment steps between evaluations; 0 evaluates only at the end"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="batch_size buffer_size steps_per_update hidden_size alpha",
            non_negative="learning_rate learning_starts target_entropy_scale",
            fractions="gamma tau",
        )


PRESETS: dict[str, dict[str, Any]] = {
    "mujoco": {
        "env_id": "envpool:HalfCheetah-v5",
        "total_timesteps": 192_000,
        "num_envs": 16,
        "learning_rate": 2e-3,
        "tau": 0.05,
        "batch_size": 256,
        "learning_starts": 10_000,
        "steps_per_update": 6,
        "hidden_size": 128,
        "precision": "auto",
        "eval_episodes": 20,
    },
}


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


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    return nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True), layers[2])


class StackedLinear(nn.Module):
    """A separate linear layer for each critic: [critics, inputs, batch] to [critics, outputs, batch]."""

    def __init__(self, critics: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # nn.Linear's
        self.weight = nn.Parameter(torch.empty(critics, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(critics, outputs, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x)


def stacked_mlp(critics: int, inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = [StackedLinear(critics, *sizes) for sizes in ((inputs, hidden), (hidden, hidden), (hidden, outputs))]
    return nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True), layers[2])


class Policy(nn.Module):
    """In training an action is [batch, entries], from −1 to 1."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        space = env.single_action_space
        assert isinstance(space, spaces.Box)
        self.low, self.high = nn.Buffer(torch.tensor(space.low)), nn.Buffer(torch.tensor(space.high))
        self.action_size = self.low.numel()
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.actor = mlp(self.obs_size, args.hidden_size, 2 * self.action_size)

    def features(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        if self.obs_moments is None:
            return obs.float()
        if learn_moments:
            self.obs_moments.update(obs)
        return self.obs_moments.scale(obs.double() - self.obs_moments.mean)

    def to_env(self, action: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, (action.reshape(-1, *self.low.shape).to(self.low.dtype) + 1) / 2)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.to_env(self.actor(self.features(obs))[:, : self.action_size].tanh())


def squashed_gaussian(output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action [batch, entries] and its log-probability [batch], from means and log deviations side by side."""
    mean, log_std = output.chunk(2, dim=1)
    log_std = log_std.clamp(-20, 2)
    drawn = mean + log_std.exp() * noise
    # log(1 − tanh²), in a form that keeps its value and gradient where the tanh rounds to 1.
    log_jacobian = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
    return drawn.tanh(), (-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_jacobian).sum(1)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + gamma * next_value)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Its gradient lowers the temperature while the entropy is above the target."""
    return log_alpha * (entropy.detach() - target_entropy)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__, product_size=args.batch_size * args.hidden_size**2)
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    if env.agents is not None:
        raise RunError(f"This script trains one agent, and {args.env_id} has {len(env.agents)}: use mappo_gpu.")
    space = env.single_action_space
    if not isinstance(space, spaces.Box) or not (space.high - space.low < 1e9).all():
        raise RunError(f"SAC needs bounded Box actions, and {args.env_id} has {space}: try ppo_gpu.")
    obs = env.reset(seed=args.seed)[0].float()

    policy = Policy(env, args).to(run.device)
    critics = stacked_mlp(2, policy.obs_size + policy.action_size, args.hidden_size, 1).to(run.device)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = nn.Parameter(torch.full((), math.log(args.alpha), device=run.device))
    actor_optimizer = Adam([*policy.parameters(), *[log_alpha] * args.autotune], args.learning_rate)
    critic_optimizer = Adam(critics.parameters(), args.learning_rate)
    weights: list[Tensor] = list(critics.parameters())
    target_weights: list[Tensor] = list(target_critics.parameters())
    acts_randomly = torch.ones((), dtype=torch.bool, device=run.device)
    target_entropy = -args.target_entropy_scale * policy.action_size

    # Replay holds raw observations, so that a batch is normalised by today's moments.
    number = obs.new_zeros(args.num_envs)
    example = {"obs": obs, "action": obs.new_zeros(args.num_envs, policy.action_size), "reward": number}
    replay = ReplayBuffer(args.buffer_size, example | {"next_obs": obs, "terminated": number.bool()}, run.device)

    def apply(network: nn.Sequential, x: Tensor) -> Tensor:
        """The last layer stays in float32: rounded values would drown the small differences between actions."""
        with run.autocast():
            hidden = network[:-1](x)
        return network[-1](hidden.float())

    def values(networks: nn.Sequential, features: Tensor, action: Tensor) -> Tensor:
        """Both critics' values, [2, batch]."""
        return apply(networks, torch.cat([features.T, action.T]).expand(2, -1, -1)).squeeze(1)

    def act(features: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.randn(len(features), policy.action_size, device=features.device)
        return squashed_gaussian(apply(policy.actor, features), noise)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        action = act(policy.features(obs, learn_moments=True))[0]
        action = torch.where(acts_randomly, 2 * torch.rand_like(action) - 1, action)
        next_obs, reward, terminated, _, info = env.step(policy.to_env(action))
        final_obs = info["final_obs"].float()
        replay.add(obs=obs, action=action, reward=reward.float(), next_obs=final_obs, terminated=terminated)
        obs.copy_(next_obs)
        return {"action": action, "observation": final_obs, "reward": reward}

    def update() -> dict[str, Tensor]:
        batch = replay.sample(args.batch_size)
        with torch.no_grad():
            alpha, features = log_alpha.exp(), policy.features(batch["obs"])
            next_features = policy.features(batch["next_obs"])
            next_action, next_log_prob = act(next_features)
            next_value = values(target_critics, next_features, next_action).amin(0) - alpha * next_log_prob
            target = td_target(batch["reward"], next_value, batch["terminated"], args.gamma)
        value = values(critics, features, batch["action"])
        critic_losses = (value - target).square().mean(1)
        # No weight belongs to both critics, so the gradient of the sum is each critic's gradient of its own loss.
        critic_optimizer.step(critic_optimizer.gradients(critic_losses.sum()))

        action, log_prob = act(features)
        entropy = -log_prob.mean()
        actor_loss = -values(critics, features, action).amin(0).mean() - alpha * entropy
        loss = actor_loss + temperature_loss(log_alpha, entropy, target_entropy)
        actor_optimizer.step(actor_optimizer.gradients(loss))
        with torch.no_grad():
            torch._foreach_lerp_(target_weights, weights, args.tau)
        return {
            "losses/qf_loss": critic_losses.detach(),
            "losses/qf_values": value.detach(),
            "losses/actor_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/alpha": alpha,
        }

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critics": critics, "target_critics": target_critics, "log_alpha": log_alpha}
    parts |= {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    run.restore(env, obs, policy=policy, replay=replay, **parts)

    collect_fast, update_fast = run.accelerate(collect, capturable=env.capturable), run.accelerate(update)

    with run:
        while run.step < args.total_timesteps:
            acts_randomly.fill_(run.step < args.learning_starts)
            if args.anneal_lr:
                learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps)
                actor_optimizer.learning_rate.fill_(learning_rate)
                critic_optimizer.learning_rate.fill_(learning_rate)
            run.step += args.num_envs
            run.watch(collect_fast())
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
