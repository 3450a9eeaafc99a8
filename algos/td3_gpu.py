"""TD3: a deterministic actor that climbs one critic, while the lesser of two sets the targets.

Fujimoto et al., "Addressing Function Approximation Error in Actor-Critic Methods" (2018), arXiv:1802.09477.
`--preset ddpg` is DDPG (arXiv:1509.02971), and `--her` adds hindsight experience replay (arXiv:1707.01495).

The critics' weights are stacked, so that one matrix product serves both. Unlike the paper: observations, rewards and
the critics' layers are normalised, targets span several steps, the actor's outputs are penalised before tanh, the
actor draws a batch of its own, and many environments fill the buffer.

    python td3_gpu.py --preset reach --her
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
from gpu_algos.parts import Demonstrations
from gpu_buffers import HindsightReplayBuffer, ReplayBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import (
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
    env_id: str = "Pendulum-v1"
    """a single-agent environment with bounded Box actions"""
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
    tau: flag.Fraction = 0.04
    """soft update rate of the target networks, applied at each update of the actor"""
    batch_size: flag.BatchSize = rules.by_kind(outside=256, batched=256, gpu=4096)
    """transitions in each update"""
    buffer_size: flag.Count = 1_000_000
    """transitions in the replay buffer"""
    learning_starts: flag.WarmUp = rules.warm_up(explores=True, brief=lambda args: args.demonstrations)
    """environment steps before the first update"""
    exploration_hold: flag.Count = rules.rule(lambda task, args: 1 if task.pays else 16)
    """before --learning-starts, the longest that a random action is kept; by default 1 if a reward is positive"""
    steps_per_update: flag.UpdatePeriod = rules.by_kind(outside=12, batched=16, gpu=512)
    """environment steps for each update of the critics; 0.5 makes two updates a step"""
    hidden_size: flag.Width = 128
    """width of the two hidden layers of every network"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    norm_layers: bool = True
    """normalise the hidden layers of the critics"""
    n_step: flag.Count = rules.rule(lambda task, args: 1 if args.her else 3, usual=3)
    """n of the n-step returns; by default 3, or 1 with --her"""
    num_critics: flag.Count = 2
    """number of critics; the target takes their minimum"""
    policy_frequency: flag.UpdateDelay = 2
    """updates of the critics for each update of the actor"""
    exploration_noise: flag.NonNegative = 0.2
    """standard deviation of the exploration noise, where -1 to 1 spans an action's bounds"""
    policy_noise: flag.NonNegative = 0.2
    """standard deviation of the target policy's smoothing noise"""
    noise_clip: flag.NonNegative = 0.5
    """clip on the target policy's smoothing noise"""
    logit_penalty: flag.NonNegative = 1e-3
    """weight of the actor's squared outputs before tanh in its loss"""
    her: bool = False
    """hindsight replay: replace goals by ones reached later in the episode; needs an environment with goals"""
    her_share: flag.Fraction = 0.8
    """the share of a batch whose goals are replaced"""
    her_penalty: flag.NonNegative = 0.01
    """with --her, in place of --logit-penalty"""
    demonstrations: tuple[str, ...] = ()
    """half of each batch is from these: controllers as my_file.py:act, runs, Minari datasets, CSV or NPZ files"""
    demonstration_episodes: flag.Count = 20
    """episodes that each controller or run plays"""
    imitation_coef: flag.NonNegative = 10.0
    """weight of a loss that keeps to the demonstrated actions; 0 leaves plain RLPD"""
    imitation_half_life: flag.Positive = 2_000
    """updates in which that weight halves"""

    log_interval: int = 4_000
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""

    def check_together(self) -> None:
        if self.buffer_size < (least := self.n_step * self.num_envs):
            raise RunError(f"These --n-step and --num-envs need a --buffer-size of at least {least:,}.")
        if self.her and self.n_step > 1:
            raise RunError("--her relabels single steps: add --n-step 1.")
        if self.demonstrations and self.her:
            raise RunError("--demonstrations does not take --her.")


PRESETS = task_presets("td3_gpu") | {
    "ddpg": {"num_critics": 1, "policy_frequency": 1, "policy_noise": 0.0},
}
SUPPORTS = Supports(actions=(spaces.Box,))


def relu_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first, second = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True), OutputLinear(hidden, outputs))


def stacked_critics(critics: int, inputs: int, outputs: int, args: Args) -> nn.Sequential:
    """A separate network for each critic: [critics, inputs, batch] to [critics, outputs, batch]."""
    hidden, activation = args.hidden_size, nn.Sequential(RMSNorm(), nn.ReLU()) if args.norm_layers else nn.ReLU()
    first, second = StackedLinear(critics, inputs, hidden), StackedLinear(critics, hidden, hidden)
    return nn.Sequential(first, activation, second, activation, StackedOutputLinear(critics, hidden, outputs))


class Policy(nn.Module):
    """In training an action is [batch, entries], from −1 to 1."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.actor = relu_mlp(self.obs_size, args.hidden_size, self.actions.size)

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()

    def to_env(self, action: Tensor) -> Tensor:
        return self.actions(action)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.to_env(self.actor(self.features(obs)).tanh())


def first_q_values(critics: nn.Sequential, features: Tensor, action: Tensor, count: int) -> Tensor:
    """The first `count` critics' values, [count, batch]."""
    return critics(torch.cat([features.T, action.T]).expand(count, -1, -1)).squeeze(1)


def add_noise(action: Tensor, deviation: float, limit: float = math.inf) -> Tensor:
    return (action + (deviation * torch.randn_like(action)).clamp(-limit, limit)).clamp(-1, 1)


def held_random(action: Tensor, steps_left: Tensor, longest: int) -> Tensor:
    """Uniform actions [copies, entries]. A copy keeps its own for k steps with probability 1 / (k (k + 1))."""
    due, steps = steps_left <= 0, torch.rand_like(steps_left).reciprocal().floor().clamp(max=longest)
    steps_left.copy_(torch.where(due, steps, steps_left) - 1)
    return action.copy_(torch.where(due, 2 * torch.rand_like(action) - 1, action))


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """Every tensor is [batch]. `reward` may be the sum of several steps', and `discount` is then γ to that power."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, as_floats=True, goals=args.her)

    policy, state_moments = Policy(stream.env, args).to(run.device), stream.state_moments()
    critic_inputs = policy.obs_size + stream.state_size + policy.actions.size
    critics = stacked_critics(args.num_critics, critic_inputs, 1, args).to(run.device)
    target_actor = copy.deepcopy(policy.actor).requires_grad_(False)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = Adam(policy.parameters(), args.learning_rate)
    critic_optimizer = Adam(critics.parameters(), args.learning_rate)
    reward_scale = RewardScale(stream.blank_step().reward, args.gamma, on=args.norm_reward)
    shown, imitation_coef = None, torch.zeros((), device=run.device)
    half_life, half = args.imitation_half_life * args.steps_per_update, args.batch_size // 2
    if args.demonstrations:
        shown = Demonstrations(args.demonstrations, stream, args.demonstration_episodes, args.seed)
        shown.teach_scales(policy.obs_moments, state_moments, reward_scale)
    acts_randomly = torch.ones((), dtype=torch.bool, device=run.device)
    sizes = {"action": policy.actions.size, "steps_left": 1} if args.exploration_hold > 1 else {}
    held = {name: torch.zeros(args.num_envs, size, device=run.device) for name, size in sizes.items()}

    # Replay holds raw observations, so that a batch is normalised by today's moments.
    example = stream.example(action=torch.zeros(args.num_envs, policy.actions.size))
    if args.her:
        replay: ReplayBuffer = HindsightReplayBuffer(args.buffer_size, example, run.device, **vars(stream.env.goals))
    else:
        replay = ReplayBuffer(args.buffer_size, example, run.device)

    def sample(steps: int) -> dict[str, Tensor]:
        if isinstance(replay, HindsightReplayBuffer):
            return replay.sample_relabelled(args.batch_size, args.her_share)
        if shown:  # RLPD's symmetric sampling (arXiv:2302.02948)
            return shown.after(replay, args.batch_size, steps, args.gamma)
        return replay.sample_n_step(args.batch_size, steps, args.gamma)

    def critic_input(features: Tensor, state: Any) -> Tensor:
        """The actor's features, and after them any privileged readings."""
        return torch.cat([features, state_moments.standardise(state)], 1) if state_moments else features

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        now = stream.now()
        if state_moments:
            state_moments.update(now["state"].reshape(-1, stream.state_size))
        with run.autocast():
            action = add_noise(policy.actor(policy.features(now["obs"], learn=True)).tanh(), args.exploration_noise)
        random = held_random(**held, longest=args.exploration_hold) if held else 2 * torch.rand_like(action) - 1
        action = torch.where(acts_randomly, random, action)
        step = stream.step(policy.to_env(action))
        reward_scale.observe(step.reward, step.done)
        replay.add(**now, action=action, **step.transition())
        return {"action": action, **step.readings()}

    def update_critics() -> dict[str, Tensor]:
        batch = sample(args.n_step)
        features, next_features = policy.features(batch["obs"]), policy.features(batch["next_obs"])
        seen = critic_input(features, batch.get("state"))
        next_seen = critic_input(next_features, batch.get("final_state"))
        with torch.no_grad(), run.autocast():
            next_action = add_noise(target_actor(next_features).tanh(), args.policy_noise, args.noise_clip)
            next_value = first_q_values(target_critics, next_seen, next_action, args.num_critics).amin(0)
        reward, discount = reward_scale(batch["reward"]), batch.get("discount", args.gamma)
        target = td_target(reward, next_value, batch["terminated"], discount)
        with run.autocast():
            value = first_q_values(critics, seen, batch["action"], args.num_critics)
        losses = (value - target).square().mean(1)
        # No weight belongs to two critics, so the gradient of the sum is each critic's gradient of its own loss.
        critic_optimizer.step(critic_optimizer.gradients(losses.sum()))
        return {"losses/qf_loss": losses.detach(), "losses/qf_values": value.detach()}

    def update_actor() -> dict[str, Tensor]:
        batch = sample(1)
        features = policy.features(batch["obs"])
        seen = critic_input(features, batch.get("state"))
        with run.autocast():
            preactivation = policy.actor(features)
            loss = -first_q_values(critics, seen, preactivation.tanh(), count=1).mean()
        # Early gradients, above all a sparse reward's, drive tanh to where it has none, and the actor stays there.
        if penalty := args.her_penalty if args.her else args.logit_penalty:
            loss = loss + penalty * preactivation.float().square().mean()
        if shown:
            loss = loss + imitation_coef * (preactivation[half:].tanh() - batch["action"][half:]).square().mean()
        actor_optimizer.step(actor_optimizer.gradients(loss))
        soft_update(target_actor, policy.actor, args.tau)
        soft_update(target_critics, critics, args.tau)
        return {"losses/actor_loss": loss.detach()}

    networks = {"policy": policy, "critics": critics, "target_critics": target_critics, "target_actor": target_actor}
    optimizers = {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    normalisers = {"state_moments": state_moments, "reward_scale": reward_scale}
    run.restore(stream, episode=held, **networks, **optimizers, **normalisers, replay=replay, demonstrations=shown)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable)
    capturable = stream.env.capturable or not args.her  # relabelling asks the environment for rewards
    update_critics_fast = run.accelerate(update_critics, capturable)
    update_actor_fast = run.accelerate(update_actor, capturable)

    with run:
        while run.is_training:
            acts_randomly.fill_(run.step < args.learning_starts)
            for optimizer in optimizers.values() if args.anneal_lr else ():
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            if shown:
                imitation_coef.fill_(args.imitation_coef * 0.5 ** (run.step / half_life))
            run.step += args.num_envs
            run.watch(collect_fast())
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update * args.policy_frequency)):
                    for _ in range(args.policy_frequency):
                        run.log(update_critics_fast())
                    run.log(update_actor_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
