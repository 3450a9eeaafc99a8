"""IMPALA: slow simulators step at their own pace, and V-trace corrects for the policy's lag.

Espeholt et al., "IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner Architectures" (2018),
arXiv:1802.01561, with the central batched inference of "SEED RL" (2019), arXiv:1910.06591.

Simulators run in worker processes, inference in a thread, and learning in the main one. Unlike the paper: Adam,
normalised observations and rewards, a bound on the lag, and a time limit that bootstraps from the last observation.
--trust-sigma weighs the actor's loss as GIPO does (Lu et al., 2026, arXiv:2603.03955).

    python impala_gpu.py --env-id my_sim.py:MySim --num-envs 32
"""

import collections
import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, AsyncCollector, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, RunningMoments, clip_gradients


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "gym:CartPole-v1"
    """a single-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment; worker_processes is by default one for each"""
    seed: int = 1
    """seed of the weights, the environments and the exploration; it repeats a run only in lockstep"""
    total_timesteps: int = rules.plateau(4_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: flag.Count = 16
    """number of environments"""

    no_async: bool = False
    """lockstep: every step waits for all environments, and learning takes turns with them"""
    max_batch: flag.Count = 4
    """inference runs when this many environments wait"""
    max_wait_ms: flag.NonNegative = 1.0
    """inference also runs when one environment has waited this many milliseconds"""
    max_staleness: flag.Whole = 16
    """drop trajectories that began more than this many updates ago"""
    queue_size: flag.Whole = 16
    """capacity of the trajectory queue; when it is full, environments wait for the learner"""
    step_timeout: flag.Positive = 60.0
    """seconds after which a worker counts as hung, and is restarted"""
    max_failures: flag.Count = 5
    """crashes or hangs of one worker, each within 1,000 steps of the last, that end the run"""

    learning_rate: flag.NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    num_steps: flag.RolloutSteps = 16
    """steps in a trajectory"""
    batch_size: flag.BatchSize = 8
    """trajectories in an update; it must divide --num-envs"""
    rho_clip: flag.Positive = 1.0
    """V-trace's ρ̄: the clip on the importance weight of each TD error"""
    c_clip: flag.Positive = 1.0
    """V-trace's c̄: the clip on the trace coefficients"""
    ent_coef: flag.NonNegative = 0.001
    """weight of the entropy bonus"""
    vf_coef: flag.NonNegative = 0.5
    """weight of the critic's loss"""
    max_grad_norm: flag.NonNegative = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_reward: bool = True
    """multiply rewards by sqrt(1 - gamma) over their running root mean square"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers of the actor and of the critic"""
    trust_sigma: flag.NonNegative = 0.0
    """width of GIPO's trust weight over the log ratio, such as 0.5; 0 clips the actor's ratio at --rho-clip"""
    extra_lag: flag.Whole = 0
    """delay the acting weights by this many more updates, to test a setting under policy lag"""

    log_interval: int = 2_000
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = 100_000
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 16
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.extra_lag > 10_000:
            raise RunError("--extra-lag keeps that many copies of the weights, so it can be 10,000 at most.")
        if self.num_envs % self.batch_size:
            raise RunError(f"--batch-size {self.batch_size} must divide --num-envs {self.num_envs}.")
        if self.max_staleness < (lag := self.num_envs // self.batch_size - 1):
            raise RunError(f"Lockstep lags by {lag}: lower --num-envs, or raise --max-staleness or --batch-size.")


PRESETS = task_presets("impala_gpu")
SUPPORTS = Supports(actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True)


def tanh_mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), OutputLinear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size)
        self.actor = tanh_mlp(self.obs_size, args.hidden_size, self.actions.size, output_gain=0.01)
        if not self.actions.discrete:
            self.log_std = nn.Parameter(torch.full((self.actions.size,), -0.5))
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def features(self, obs: Tensor) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        return self.obs_moments.standardise(obs)

    def distribution(self, features: Tensor, action_mask: Tensor | None = None) -> Categorical | Normal:
        """Over actions [batch, entries], whose entries are independent."""
        if self.actions.discrete:
            return Categorical(self.actions.logits(self.actor(features), action_mask))
        return Normal(self.actor(features), self.log_std.exp())

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.distribution(self.features(obs), action_mask).mode)


def vtrace(
    ratio: Tensor,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    trust_sigma: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The critic's targets and the actor's advantages. Every tensor is [steps, trajectories]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap. Both stop the sum.
    error = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    rho, c = ratio.clamp(max=rho_clip), ratio.clamp(max=c_clip)
    correction = torch.cat([rho * error, torch.zeros_like(error[:1])])  # v - V, which is 0 after the last step
    discount = gamma * ~done
    for t in reversed(range(len(reward))):
        correction[t] += discount[t] * c[t] * correction[t + 1]
    weight = ratio * (-0.5 * (ratio.log() / trust_sigma).square()).exp() if trust_sigma else rho
    return value + correction[:-1], weight * (error + discount * correction[1:])


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args, size = run.args, args.batch_size * args.num_steps
    stream = run.open_pool(SUPPORTS, step_timeout=args.step_timeout, max_failures=args.max_failures)

    policy, state_moments = Policy(stream.env, args).to(run.device), stream.state_moments()
    behaviour = copy.deepcopy(policy)  # the paper's μ: it acts while the policy learns, and so lags behind
    critic = tanh_mlp(policy.obs_size + stream.state_size, args.hidden_size, 1, output_gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    reward_moments = RunningMoments(1).to(run.device)

    example = stream.example(policy.distribution(policy.features(stream.now()["obs"].to(run.device))).mode.detach())
    example = {name: x for name, x in example.items() if name != "final_action_mask"} | {"log_prob": example["reward"]}
    batch = RolloutBuffer(args.num_steps, {name: x[: args.batch_size] for name, x in example.items()}, run.device)

    def act(obs: Tensor, action_mask: Tensor | None = None, **for_critic: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        with run.autocast():
            distribution = behaviour.distribution(behaviour.features(obs), action_mask)
        action = distribution.sample()
        return behaviour.actions(action), {"action": action, "log_prob": distribution.log_prob(action).sum(1)}

    values, errors = torch.zeros_like(batch["reward"]), torch.zeros_like(batch["reward"])

    def update() -> dict[str, Tensor]:
        reward = stream.less_offset(batch["reward"], batch["terminated"])
        policy.obs_moments.update(batch["obs"].reshape(size, -1))
        if args.norm_reward:
            reward_moments.update(reward.flatten())
            mean_square = reward_moments.variance + reward_moments.mean.square() + reward_moments.floor
            reward = reward * (max(1 - args.gamma, 1e-3) / mean_square).sqrt().float()
        features = critic_input = policy.features(torch.stack([batch["obs"], batch["next_obs"]]))
        if state_moments:
            state_moments.update(batch["state"].reshape(size, -1))
            states = state_moments.standardise(torch.stack([batch["state"], batch["final_state"]]))
            critic_input = torch.cat([features, states], 1)
        with run.autocast():
            distribution = policy.distribution(features[:size], batch["action_mask"] if policy.extra_inputs else None)
            value, next_value = critic(critic_input).view(2, *reward.shape)
        log_prob = distribution.log_prob(batch["action"].flatten(0, 1)).sum(1).view_as(reward)
        with torch.no_grad():
            ratio, ends = (log_prob - batch["log_prob"]).exp(), (batch["terminated"], batch["done"])
            limits = args.rho_clip, args.c_clip, args.trust_sigma
            target, advantage = vtrace(ratio, reward, value, next_value, *ends, args.gamma, *limits)
            errors.copy_(target - values.copy_(value))
        actor_loss, critic_loss = -(advantage * log_prob).mean(), 0.5 * (value - target).square().mean()
        entropy = distribution.entropy().sum(1).mean()
        loss = actor_loss - args.ent_coef * entropy + args.vf_coef * critic_loss
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (ratio - 1 - ratio.clamp(min=1e-20).log()).mean(),
            "losses/values": value.detach().mean(),
            "losses/grad_norm": norm,
        }

    limits = {"queue_size": args.queue_size, "max_staleness": args.max_staleness}
    collector = AsyncCollector(stream.env, stream.inputs, act, batch, **limits)
    normalisers = {"reward_moments": reward_moments, "state_moments": state_moments}
    run.restore(stream, policy=policy, critic=critic, optimizer=optimizer, version=collector.version, **normalisers)
    behaviour.load_state_dict(policy.state_dict())

    update_fast, updates = run.accelerate(update), 0
    versions = collections.deque([copy.deepcopy(policy.state_dict())], maxlen=args.extra_lag + 1)

    with run:
        with collector:
            while run.is_training:
                if args.anneal_lr:
                    optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
                # The first updates compile and capture, which no other thread may disturb, so they are in lockstep.
                if updates >= 4 and not args.no_async:
                    collector.start(args.max_batch, args.max_wait_ms / 1000)
                for _ in range(args.num_envs // args.batch_size):
                    run.step += collector.fill()
                    run.watch_rollout(batch)
                    run.log(update_fast())
                    updates += 1
                    versions.append(copy.deepcopy(policy.state_dict()) if args.extra_lag else policy.state_dict())
                    with collector.new_version():
                        behaviour.load_state_dict(versions[0])
                run.log_explained_variance(values, errors)
                # Evaluations and checkpoints set the random state, which acting draws from.
                with collector.paused() as lag_and_idle_shares:
                    lag_and_idle_shares["charts/policy_lag"] += len(versions) - 1
                    run.log(lag_and_idle_shares)
                    run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
