"""SAC: a stochastic actor that seeks both value and entropy, at a temperature that tunes itself.

Haarnoja et al., "Soft Actor-Critic Algorithms and Applications" (2018), arXiv:1812.05905.
`--her` adds hindsight experience replay (arXiv:1707.01495), and `--demonstrations` RLPD with a fading imitation loss.

The two critics' weights are stacked, so that one matrix product serves both. Unlike the paper: observations, rewards
and the critics' layers are normalised, the temperature is learned as its logarithm, targets span several steps, and
many environments fill the buffer together.
An `--n-step` target has the entropy of the step that it bootstraps from, but not of the replayed steps before that.
So values count the entropy of one step in n. The actor's loss and the target entropy are as they are with one step.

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
from gpu_algos import task_presets
from gpu_algos.parts import Demonstrations, Inputs, check_parts, find_part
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
    tau: flag.Fraction = 0.02
    """soft update rate of the target networks, applied at each update"""
    batch_size: flag.BatchSize = rules.by_kind(outside=256, batched=256, gpu=4096)
    """transitions in each update"""
    buffer_size: flag.Count = 1_000_000
    """transitions in the replay buffer"""
    learning_starts: flag.WarmUp = rules.warm_up(explores=True, brief=lambda args: args.demonstrations)
    """environment steps before the first update"""
    exploration_hold: flag.Count = rules.rule(lambda task, args: 1 if task.pays else 16)
    """before --learning-starts, the longest that a random action is kept; by default 1 if a reward is positive"""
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
    alpha: flag.Positive = rules.rule(lambda task, args: 0.003 if args.demonstrations else 0.01)
    """entropy temperature α; with --autotune its initial value, and with --demonstrations its largest"""
    autotune: bool = True
    """tune α so that the policy has the target entropy"""
    target_entropy_scale: flag.NonNegative = 0.5
    """the target entropy is minus this times the action's dimension, with actions scaled to -1 to 1"""
    n_step: flag.Count = rules.rule(lambda task, args: 1 if args.her or args.bonus else 3, usual=3)
    """n of the n-step returns; by default 3, or 1 with --her or --bonus"""
    her: bool = False
    """hindsight replay: replace goals by ones reached later in the episode; needs an environment with goals"""
    her_share: flag.Fraction = 0.8
    """the share of a batch whose goals are replaced"""
    bonus: flag.Part | None = None
    """a reward for novelty: rnd, icm, re3, e3b, pseudo-counts, ngu, ride and others, or my_file.py:MyPart"""
    bonus_coef: flag.NonNegative = 0.1
    """weight of the bonus, after it is divided by its running standard deviation"""
    bonus_fraction: flag.Fraction = 0.5
    """fraction of the run over which --bonus-coef decays to 0; 0 keeps it constant"""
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
        if self.bonus and (self.her or self.n_step > 1):
            raise RunError("--bonus pays for single steps as they happened, so it takes neither --her nor --n-step.")
        if self.demonstrations and (self.her or self.bonus):
            raise RunError("--demonstrations takes neither --her nor --bonus.")
        check_parts(self)


PRESETS = task_presets("sac_gpu")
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
        self.actor = relu_mlp(self.obs_size, args.hidden_size, 2 * self.actions.size)

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()

    def to_env(self, action: Tensor) -> Tensor:
        return self.actions(action)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.to_env(self.actor(self.features(obs))[:, : self.actions.size].tanh())


def q_values(critics: nn.Sequential, features: Tensor, action: Tensor) -> Tensor:
    """Both critics' values, [2, batch]."""
    return critics(torch.cat([features.T, action.T]).expand(2, -1, -1)).squeeze(1)


def squashed_gaussian(output: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """An action [batch, entries] and its log-probability [batch], from means and log deviations side by side."""
    mean, log_std = output.chunk(2, dim=1)
    log_std = log_std.clamp(-20, 2)
    noise = torch.randn_like(mean) if noise is None else noise
    drawn = mean + log_std.exp() * noise
    # log(1 − tanh²), in a form that keeps its value and gradient where the tanh rounds to 1.
    log_jacobian = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
    return drawn.tanh(), (-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_jacobian).sum(1)


def held_random(action: Tensor, steps_left: Tensor, longest: int) -> Tensor:
    """Uniform actions [copies, entries]. A copy keeps its own for k steps with probability 1 / (k (k + 1))."""
    due, steps = steps_left <= 0, torch.rand_like(steps_left).reciprocal().floor().clamp(max=longest)
    steps_left.copy_(torch.where(due, steps, steps_left) - 1)
    return action.copy_(torch.where(due, 2 * torch.rand_like(action) - 1, action))


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """Every tensor is [batch]. `reward` may be the sum of several steps', and `discount` is then γ to that power."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: Tensor | float) -> Tensor:
    """Its gradient lowers the temperature while the entropy is above the target."""
    return log_alpha * (entropy.detach() - target_entropy)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, as_floats=True, goals=args.her)

    policy, state_moments = Policy(stream.env, args).to(run.device), stream.state_moments()
    critic_inputs = policy.obs_size + stream.state_size + policy.actions.size
    critics = stacked_critics(2, critic_inputs, 1, args).to(run.device)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = nn.Parameter(torch.full((), math.log(args.alpha), device=run.device))
    actor_optimizer = Adam([*policy.parameters(), *[log_alpha] * args.autotune], args.learning_rate)
    bonus_sizes = Inputs(policy.obs_size), policy.actions.size, args.num_envs, args.hidden_size
    bonus = find_part("bonus", args.bonus)(*bonus_sizes).to(run.device) if args.bonus else None
    bonus_weights = [weights for weights in bonus.parameters() if weights.requires_grad] if bonus else []
    bonus_moments, bonus_coef = RunningMoments(1).to(run.device), torch.tensor(args.bonus_coef, device=run.device)
    critic_optimizer = Adam([*critics.parameters(), *bonus_weights], args.learning_rate)
    reward_scale = RewardScale(stream.blank_step().reward, args.gamma, on=args.norm_reward)
    shown, imitation_coef = None, torch.zeros((), device=run.device)
    half_life, half = args.imitation_half_life * args.steps_per_update, args.batch_size // 2
    if args.demonstrations:
        shown = Demonstrations(args.demonstrations, stream, args.demonstration_episodes, args.seed)
        shown.teach_scales(policy.obs_moments, state_moments, reward_scale)
    acts_randomly = torch.ones((), dtype=torch.bool, device=run.device)
    sizes = {"action": policy.actions.size, "steps_left": 1} if args.exploration_hold > 1 else {}
    held = {name: torch.zeros(args.num_envs, size, device=run.device) for name, size in sizes.items()}
    target_entropy = -args.target_entropy_scale * policy.actions.size

    # Replay holds raw observations, so that a batch is normalised by today's moments.
    spans = args.her or args.n_step > 1 or bool(shown)  # these need to know where an episode ends
    example = stream.example(torch.zeros(args.num_envs, policy.actions.size), done=spans)
    example |= {"bonus": example["reward"]} if bonus else {}
    if args.her:
        replay: ReplayBuffer = HindsightReplayBuffer(args.buffer_size, example, run.device, **vars(stream.env.goals))
    else:
        replay = ReplayBuffer(args.buffer_size, example, run.device)

    def sample() -> dict[str, Tensor]:
        if isinstance(replay, HindsightReplayBuffer):
            return replay.sample_relabelled(args.batch_size, args.her_share)
        if shown:  # RLPD's symmetric sampling (arXiv:2302.02948)
            return shown.after(replay, args.batch_size, args.n_step, args.gamma)
        if args.n_step > 1:
            return replay.sample_n_step(args.batch_size, args.n_step, args.gamma)
        return replay.sample(args.batch_size)

    def critic_input(features: Tensor, state: Any) -> Tensor:
        """The actor's features, and after them any privileged readings."""
        return torch.cat([features, state_moments.standardise(state)], 1) if state_moments else features

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        now = stream.now()
        if state_moments:
            state_moments.update(now["state"].reshape(-1, stream.state_size))
        features = policy.features(now["obs"], learn=True)
        with run.autocast():
            action, _ = squashed_gaussian(policy.actor(features))
        random = held_random(**held, longest=args.exploration_hold) if held else 2 * torch.rand_like(action) - 1
        action = torch.where(acts_randomly, random, action)
        step = stream.step(policy.to_env(action))
        transition = step.transition(done=spans)
        if bonus:
            taken = features, action.view(-1, *policy.actions.shape), policy.features(step.final["obs"])
            transition["bonus"] = bonus.reward(*taken, step.done)
            bonus_moments.update(transition["bonus"])
        reward_scale.observe(step.reward, step.done)
        replay.add(**now, action=action, **transition)
        return {"action": action, **step.readings()}

    def update() -> dict[str, Tensor]:
        batch, alpha = sample(), log_alpha.detach().exp()
        features, next_features = policy.features(batch["obs"]), policy.features(batch["next_obs"])
        seen = critic_input(features, batch.get("state"))
        next_seen = critic_input(next_features, batch.get("final_state"))
        with torch.no_grad(), run.autocast():
            next_action, next_log_prob = squashed_gaussian(policy.actor(next_features))
            next_value = q_values(target_critics, next_seen, next_action).amin(0) - alpha * next_log_prob
        reward, logged = reward_scale(batch["reward"]), {}
        if bonus:  # one that depends on its episode was stored, and any other is judged afresh
            step = features, batch["action"].view(-1, *policy.actions.shape), next_features
            novelty = bonus.novelty(*step).detach() if hasattr(bonus, "novelty") else batch["bonus"]
            reward = reward + bonus_coef * bonus_moments.scale(novelty)
            logged = {"charts/bonus": novelty.mean(), "losses/bonus_loss": bonus.loss(*step)}
        target = td_target(reward, next_value, batch["terminated"], batch.get("discount", args.gamma))
        with run.autocast():
            value = q_values(critics, seen, batch["action"])
        critic_losses = (value - target).square().mean(1)
        # No weight belongs to both critics, so the gradient of the sum is each critic's gradient of its own loss.
        critic_optimizer.step(critic_optimizer.gradients(critic_losses.sum() + logged.get("losses/bonus_loss", 0)))

        with run.autocast():
            action, log_prob = squashed_gaussian(output := policy.actor(features))
            least_value = q_values(critics, seen, action).amin(0)
        entropy = -log_prob.mean()
        actor_loss = -least_value.mean() - alpha * entropy
        loss = actor_loss + temperature_loss(log_alpha, entropy, target_entropy)
        if shown:  # the batch's second half is demonstrated
            likeliest = output[half:].chunk(2, 1)[0].tanh()
            loss = loss + imitation_coef * (likeliest - batch["action"][half:]).square().mean()
        actor_optimizer.step(actor_optimizer.gradients(loss))
        if shown:  # a controller at its bounds has little entropy, and a rising α would push the actor away from it
            log_alpha.detach().clamp_(max=math.log(args.alpha))
        soft_update(target_critics, critics, args.tau)
        return {name: entry.detach() for name, entry in logged.items()} | {
            "losses/qf_loss": critic_losses.detach(),
            "losses/qf_values": value.detach(),
            "losses/actor_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/alpha": alpha,
        }

    networks = {"policy": policy, "critics": critics, "target_critics": target_critics, "log_alpha": log_alpha}
    optimizers = {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    for_bonus = {"bonus": bonus, "bonus_moments": bonus_moments} if bonus else {}
    normalisers = {"state_moments": state_moments, "reward_scale": reward_scale}
    run.restore(
        stream, episode=held, **networks, **optimizers, **for_bonus, **normalisers, replay=replay, demonstrations=shown
    )

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable)
    # Relabelling asks the environment for rewards.
    update_fast = run.accelerate(update, capturable=stream.env.capturable or not args.her)

    with run:
        while run.is_training:
            acts_randomly.fill_(run.step < args.learning_starts)
            for optimizer in optimizers.values() if args.anneal_lr else ():
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            if bonus and args.bonus_fraction:
                bonus_coef.fill_(args.bonus_coef * max(0, 1 - run.progress / args.bonus_fraction))
            if shown:
                imitation_coef.fill_(args.imitation_coef * 0.5 ** (run.step / half_life))
            run.step += args.num_envs
            run.watch(collect_fast())
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
