"""IQL: learn from a log alone, and never ask a critic about an action that is not in it.

Kostrikov et al., "Offline Reinforcement Learning with Implicit Q-Learning" (2021), arXiv:2110.06169.
`--preset cloning` is behaviour cloning. A simulator is optional, and only scores the policy.

The policy and the critics have the form of SAC's, so `sac_gpu --init-from` goes on from a run. Unlike the paper:
observations, rewards and the critics' layers are normalised, advantages are divided by their size in the batch, and
the actor regresses on continuous actions with no deviation of its own. A step of the budget is one update.

    python iql_gpu.py --demonstrations log.csv
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos.parts import Demonstrations
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, flag, launch, rules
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
    env_id: str = ""
    """the simulator that scores the policy; without one, the spaces are those of the first log"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment; without one, low and high for the actions, or choices"""
    seed: int = 1
    """seed of the weights and the batches"""
    total_timesteps: int = 30_000
    """updates, since it takes no environment steps"""
    num_envs: int = 10
    """copies in which a controller or a run plays its episodes"""

    demonstrations: tuple[str, ...] = ()
    """what to learn from: CSV or NPZ files, Minari datasets, runs, controllers as my_file.py:act, or random"""
    demonstration_episodes: flag.Count = 50
    """episodes that each controller or run plays"""
    expectile: flag.Fraction = 0.7
    """τ: the value is this expectile of the logged actions' values; 0.5 is their mean, and 1 their maximum"""
    beta: flag.NonNegative = 3.0
    """inverse temperature of the weights on logged actions; 0 clones them all alike"""
    max_weight: flag.Positive = 100.0
    """the largest of those weights"""
    learning_rate: flag.NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    tau: flag.Fraction = 0.02
    """soft update rate of the target networks, applied at each update"""
    batch_size: flag.BatchSize = 256
    """transitions in each update"""
    n_step: flag.Count = 1
    """n of the n-step returns"""
    hidden_size: flag.Width = 128
    """width of the two hidden layers of every network"""
    norm_obs: bool = True
    """standardise observations by the log's mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the standard deviation of the log's discounted returns"""
    norm_layers: bool = True
    """normalise the hidden layers of the critics"""

    log_interval: int = 1_000
    """updates between rows of metrics.jsonl"""
    eval_interval: int = 5_000
    """updates between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""


PRESETS: dict[str, dict[str, Any]] = {"cloning": {"beta": 0.0}}
SUPPORTS = Supports(actions=(spaces.Discrete, spaces.Box), masks=True, state="unused", offline=True)
UPDATES_AT_ONCE, LOG_STD = 50, -2.0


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
        self.obs_size, size = math.prod(env.single_observation_space.shape or ()), self.actions.size
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.actor = relu_mlp(self.obs_size, args.hidden_size, size if self.actions.discrete else 2 * size)
        self.extra_inputs = gpu_envs.mask_inputs(env)
        weight, bias = self.actor[-1].parameters()
        weight.data[size:], bias.data[size:] = 0.0, LOG_STD  # the deviations that SAC would start to explore with

    def features(self, obs: Tensor) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs) if self.obs_moments else obs.float()

    def output(self, features: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """Logits [batch, 1, choices], or actions [batch, entries] from −1 to 1."""
        output = self.actor(features)[:, : self.actions.size]
        return self.actions.logits(output, action_mask) if self.actions.discrete else output.tanh()

    def error(self, features: Tensor, action: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """How far it is from each logged action, [batch]: minus the log-probability, or the squared distance."""
        output = self.output(features, action_mask)
        errors = -Categorical(output).log_prob(action[:, None]) if self.actions.discrete else (output - action).square()
        return errors.sum(1)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        output = self.output(self.features(obs), action_mask)
        return self.actions(Categorical(output).mode if self.actions.discrete else output)


def logged_q_values(critics: nn.Sequential, features: Tensor, action: Tensor) -> Tensor:
    """Both critics' values, [2, batch]. For choices, a critic has an output for each."""
    if action.is_floating_point():
        return critics(torch.cat([features.T, action.T]).expand(2, -1, -1)).squeeze(1)
    return critics(features.T.expand(2, -1, -1)).gather(1, action.expand(2, 1, -1)).squeeze(1)


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    return (torch.where(advantage > 0, expectile, 1 - expectile) * advantage.square()).mean()


def advantage_weights(advantage: Tensor, beta: float, most: float) -> Tensor:
    """exp(β A), with A in units of its mean size, so that one β suits any task."""
    return (beta * advantage / advantage.abs().mean().clamp(min=1e-30)).clamp(max=math.log(most)).exp()


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """Every tensor is [batch]. `reward` may be the sum of several steps', and `discount` is then γ to that power."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def main(args: Args) -> dict[str, Any]:
    if not args.demonstrations:
        raise RunError("Give --demonstrations a log, a dataset, a run or a controller to learn from.")
    args = copy.copy(args)
    args.env_id = args.env_id or Demonstrations.id_of(args.demonstrations, args.seed)
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, as_floats=True)
    log = Demonstrations(args.demonstrations, stream, args.demonstration_episodes, args.seed)

    policy = Policy(stream.env, args).to(run.device)
    inputs, outputs = (0, policy.actions.size) if policy.actions.discrete else (policy.actions.size, 1)
    critics = stacked_critics(2, policy.obs_size + inputs, outputs, args).to(run.device)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    value_network = stacked_critics(1, policy.obs_size, 1, args).to(run.device)
    optimizer = Adam([*policy.parameters(), *critics.parameters(), *value_network.parameters()], args.learning_rate)
    reward_scale = RewardScale(stream.blank_step().reward, args.gamma, on=args.norm_reward)
    log.teach_scales(policy.obs_moments, None, reward_scale)

    def update() -> dict[str, Tensor]:
        batch = log.sample_n_step(args.batch_size, args.n_step, args.gamma)
        features, action = policy.features(batch["obs"]), batch["action"]
        with torch.no_grad(), run.autocast():
            least_value = logged_q_values(target_critics, features, action).amin(0)
            next_value = value_network(policy.features(batch["next_obs"]).T[None]).flatten()
        target = td_target(reward_scale(batch["reward"]), next_value, batch["terminated"], batch["discount"])
        with run.autocast():
            advantage = least_value - value_network(features.T[None]).flatten()
            values = logged_q_values(critics, features, action)
            error = policy.error(features, action, batch.get("action_mask"))
        losses = {
            "losses/expectile_loss": expectile_loss(advantage, args.expectile),
            "losses/qf_loss": (values - target).square().mean(),
            "losses/actor_loss": (advantage_weights(advantage.detach(), args.beta, args.max_weight) * error).mean(),
        }
        # No weight is in two of the losses, so the gradient of their sum is each network's gradient of its own.
        optimizer.step(optimizer.gradients(torch.stack(list(losses.values())).sum()))
        soft_update(target_critics, critics, args.tau)
        return {name: entry.detach() for name, entry in (losses | {"losses/qf_values": values.mean()}).items()}

    networks = {"policy": policy, "critics": critics, "target_critics": target_critics, "value_network": value_network}
    run.restore(stream, **networks, optimizer=optimizer, reward_scale=reward_scale, demonstrations=log)

    updates_fast = run.accelerate_and_log(update, calls=UPDATES_AT_ONCE)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            run.step += UPDATES_AT_ONCE
            updates_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
