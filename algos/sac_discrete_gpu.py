"""Discrete SAC: soft actor-critic with exact sums over the actions in place of draws.

Christodoulou, "Soft Actor-Critic for Discrete Action Settings" (2019), arXiv:1910.07207.

The two critics' weights are stacked, so that one matrix product serves both. Unlike the paper: the target entropy is
well below the uniform policy's, observations, rewards and the critics' layers are normalised, the temperature is
learned as its logarithm, and many environments fill the buffer together.

    python sac_discrete_gpu.py --env-id Acrobot-v1 --total-timesteps 5e5
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Adam, Run, RunArgs, Supports, flag, launch, rules
from gpu_buffers.run.networks import (
    Categorical,
    OutputLinear,
    RewardScale,
    RMSNorm,
    RunningMoments,
    StackedLinear,
    StackedOutputLinear,
    soft_update,
)


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment with Discrete actions"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=2_400_000, batched=2_000_000, gpu=50_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=16, batched=32, gpu=1024)
    """environments stepped together"""

    learning_rate: flag.NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    tau: flag.Fraction = 0.1
    """soft update rate of the target networks, applied at each update"""
    batch_size: flag.BatchSize = rules.by_kind(outside=256, batched=256, gpu=4096)
    """transitions in each update"""
    buffer_size: flag.Count = 1_000_000
    """transitions in the replay buffer"""
    learning_starts: flag.WarmUp = rules.warm_up()
    """environment steps before the first update"""
    steps_per_update: flag.UpdatePeriod = rules.by_kind(outside=12, batched=16, gpu=512)
    """environment steps for each update; 0.5 makes two updates a step"""
    hidden_size: flag.Width = 128
    """width of the two hidden layers of every network"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    norm_layers: bool = True
    """normalise the hidden layers of the critics"""
    alpha: flag.Positive = 0.01
    """entropy temperature α; with --autotune, its initial value"""
    autotune: bool = True
    """tune α so that the policy has the target entropy"""
    target_entropy_scale: flag.Fraction = 0.4
    """the target entropy, as a share of the uniform policy's over the allowed actions"""

    log_interval: int = 4_000
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""


PRESETS = task_presets("sac_discrete_gpu")
SUPPORTS = Supports(actions=(spaces.Discrete,), masks=True)


def relu_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first, second = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True), OutputLinear(hidden, outputs))


def stacked_critics(critics: int, inputs: int, outputs: int, args: Args) -> nn.Sequential:
    """A separate network for each critic: [critics, inputs, batch] to [critics, outputs, batch]."""
    hidden, activation = args.hidden_size, nn.Sequential(RMSNorm(), nn.ReLU()) if args.norm_layers else nn.ReLU()
    first, second = StackedLinear(critics, inputs, hidden), StackedLinear(critics, hidden, hidden)
    return nn.Sequential(first, activation, second, activation, StackedOutputLinear(critics, hidden, outputs))


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.actor = relu_mlp(self.obs_size, args.hidden_size, self.actions.size)
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()

    def masked(self, logits: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """Logits [batch, actions] that give a masked action no chance."""
        return logits if action_mask is None else self.actions.logits(logits, action_mask).squeeze(1)

    def log_probs(self, features: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """[actions, batch], as the stacked critics have their values."""
        return self.masked(self.actor(features), action_mask).T.log_softmax(0)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The most likely action, for evaluation and export."""
        return self.actions(Categorical(self.masked(self.actor(self.features(obs)), action_mask)).mode)


def q_values_of_every_action(critics: nn.Sequential, features: Tensor) -> Tensor:
    """Both critics' values of every action, [2, actions, batch]."""
    return critics(features.T.expand(2, -1, -1))


def soft_value(log_probs: Tensor, values: Tensor, alpha: Tensor) -> Tensor:
    """The policy's expected value plus its weighted entropy, [batch], from [actions, batch] and [2, actions, batch]."""
    return (log_probs.exp() * (values.amin(0) - alpha * log_probs)).sum(0)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """Every tensor is [batch]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: Tensor | float) -> Tensor:
    """Its gradient lowers the temperature while the entropy is above the target."""
    return log_alpha * (entropy.detach() - target_entropy)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, as_floats=True)

    policy, state_moments = Policy(stream.env, args).to(run.device), stream.state_moments()
    critic_inputs = policy.obs_size + stream.state_size
    critics = stacked_critics(2, critic_inputs, policy.actions.size, args).to(run.device)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = nn.Parameter(torch.full((), math.log(args.alpha), device=run.device))
    actor_optimizer = Adam([*policy.parameters(), *[log_alpha] * args.autotune], args.learning_rate)
    critic_optimizer = Adam(critics.parameters(), args.learning_rate)
    reward_scale = RewardScale(stream.blank_step().reward, args.gamma, on=args.norm_reward)
    acts_randomly = torch.ones((), dtype=torch.bool, device=run.device)

    # Replay holds raw observations, so that a batch is normalised by today's moments.
    example = stream.example(action=torch.zeros(args.num_envs, dtype=torch.int64), done=False)
    replay = ReplayBuffer(args.buffer_size, example, run.device)

    def critic_input(features: Tensor, state: Any) -> Tensor:
        """The actor's features, and after them any privileged readings."""
        return torch.cat([features, state_moments.standardise(state)], 1) if state_moments else features

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        now = stream.now()
        if state_moments:
            state_moments.update(now["state"].reshape(-1, stream.state_size))
        with run.autocast():
            logits = policy.actor(policy.features(now["obs"], learn=True))
        action = Categorical(policy.masked(torch.where(acts_randomly, 0.0, logits), now.get("action_mask"))).sample()
        step = stream.step(policy.actions(action))
        reward_scale.observe(step.reward, step.done)
        replay.add(**now, action=action, **step.transition(done=False))
        return step.readings()

    def update() -> dict[str, Tensor]:
        batch, alpha = replay.sample(args.batch_size), log_alpha.detach().exp()
        features, next_features = policy.features(batch["obs"]), policy.features(batch["next_obs"])
        seen, mask = critic_input(features, batch.get("state")), batch.get("action_mask")
        next_seen, next_mask = critic_input(next_features, batch.get("final_state")), batch.get("final_action_mask")
        with torch.no_grad(), run.autocast():
            next_log_probs = policy.log_probs(next_features, next_mask)
            next_value = soft_value(next_log_probs, q_values_of_every_action(target_critics, next_seen), alpha)
        target = td_target(reward_scale(batch["reward"]), next_value, batch["terminated"], args.gamma)
        with run.autocast():
            every_value, log_probs = q_values_of_every_action(critics, seen), policy.log_probs(features, mask)
        value = every_value.gather(1, batch["action"].expand(2, 1, -1)).squeeze(1)
        critic_losses = (value - target).square().mean(1)
        # No weight belongs to both critics, so the gradient of the sum is each critic's gradient of its own loss.
        critic_optimizer.step(critic_optimizer.gradients(critic_losses.sum()))

        entropy = -(log_probs.exp() * log_probs).sum(0).mean()
        actor_loss = -soft_value(log_probs, every_value.detach(), alpha).mean()
        most_entropy = math.log(policy.actions.size) if mask is None else mask.float().sum(1).log().mean()
        loss = actor_loss + temperature_loss(log_alpha, entropy, args.target_entropy_scale * most_entropy)
        actor_optimizer.step(actor_optimizer.gradients(loss))
        soft_update(target_critics, critics, args.tau)
        return {
            "losses/qf_loss": critic_losses.detach(),
            "losses/qf_values": value.detach(),
            "losses/actor_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/alpha": alpha,
        }

    networks = {"policy": policy, "critics": critics, "target_critics": target_critics, "log_alpha": log_alpha}
    optimizers = {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    normalisers = {"state_moments": state_moments, "reward_scale": reward_scale}
    run.restore(stream, **networks, **optimizers, **normalisers, replay=replay)

    collect_fast, update_fast = run.accelerate(collect, capturable=stream.env.capturable), run.accelerate(update)

    with run:
        while run.is_training:
            acts_randomly.fill_(run.step < args.learning_starts)
            for optimizer in optimizers.values() if args.anneal_lr else ():
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            run.step += args.num_envs
            run.watch(collect_fast())
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
