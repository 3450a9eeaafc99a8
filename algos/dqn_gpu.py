"""DQN: action values learned from replay, against a slowly moving copy of themselves.

Mnih et al., "Human-level control through deep reinforcement learning" (2015), with double Q-learning
(arXiv:1509.06461), duelling heads (arXiv:1511.06581), and as flags n-step returns, prioritised replay
(arXiv:1511.05952) and random actions that last several steps (arXiv:2006.01782).

Unlike the papers: the target network moves a little in every update rather than being copied now and then, the error
is squared rather than clipped, observations, rewards and hidden layers are normalised, and many environments fill the
buffer together.

    python dqn_gpu.py --env-id gym:LunarLander-v3 --total-timesteps 1e6 --prioritized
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
from gpu_buffers import PrioritizedReplayBuffer, ReplayBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import OutputLinear, RewardScale, RMSNorm, RunningMoments, clip_gradients, soft_update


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
    tau: flag.Fraction = 0.02
    """soft update rate of the target networks, applied at each update"""
    batch_size: flag.BatchSize = rules.by_kind(outside=256, batched=256, gpu=4096)
    """transitions in each update"""
    buffer_size: flag.Count = 1_000_000
    """transitions in the replay buffer"""
    learning_starts: flag.WarmUp = rules.warm_up(brief=lambda args: args.demonstrations)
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
    """normalise the hidden layers"""
    n_step: flag.Count = 3
    """n of the n-step returns"""
    double: bool = True
    """double Q-learning: the online network chooses the next action, and the target network values it"""
    dueling: bool = True
    """duelling heads: one for the state's value, and one for each action's advantage"""
    prioritized: bool = False
    """prioritised replay: sample transitions by their TD errors"""
    priority_alpha: flag.Fraction = 0.6
    """prioritised replay's exponent α; 0 samples uniformly"""
    priority_beta: flag.Fraction = 0.4
    """initial importance-sampling exponent β, which rises linearly to 1"""
    start_e: flag.Fraction = 1.0
    """initial ε of ε-greedy exploration"""
    end_e: flag.Fraction = 0.03
    """final ε"""
    exploration_fraction: flag.Positive = rules.exploration_fraction(0.2)
    """fraction of the run over which ε decays"""
    exploration_hold: flag.Count = 4
    """mean steps for which an environment repeats a random action, or stays greedy; 1 is plain ε-greedy"""
    max_grad_norm: flag.NonNegative = 10.0
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    demonstrations: tuple[str, ...] = ()
    """half of each batch is from these: controllers as my_file.py:act, runs, Minari datasets, CSV or NPZ files"""
    demonstration_episodes: flag.Count = 20
    """episodes that each controller or run plays"""
    imitation_coef: flag.NonNegative = 1.0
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
        if self.demonstrations and self.prioritized:
            raise RunError("--demonstrations does not take --prioritized.")


PRESETS = task_presets("dqn_gpu")
SUPPORTS = Supports(actions=(spaces.Discrete,), masks=True, state="unused")
MARGIN = 0.02  # in scaled rewards


def q_network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    hidden, activation = args.hidden_size, nn.Sequential(RMSNorm(), nn.ReLU()) if args.norm_layers else nn.ReLU()
    first, second = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
    return nn.Sequential(first, activation, second, activation, OutputLinear(hidden, outputs))


def only_allowed(values: Tensor, action_mask: Tensor | None) -> Tensor:
    """[batch, actions], with −inf for masked ones. An episode's last mask may allow none, and then rules out none."""
    if action_mask is None:
        return values
    return values.masked_fill(~action_mask & action_mask.any(1, keepdim=True), -math.inf)


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.dueling = args.dueling
        self.network = q_network(self.obs_size, self.actions.size + args.dueling, args)
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()

    def action_values(self, output: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """[batch, actions]. A duelling network's output is the state's value, and then the advantages."""
        if not self.dueling:
            return only_allowed(output, action_mask)
        value, advantages = output.split([1, self.actions.size], dim=1)
        if action_mask is None:
            return advantages + (value - advantages.mean(1, keepdim=True))
        mean = (advantages * action_mask).sum(1, keepdim=True) / action_mask.sum(1, keepdim=True).clamp(min=1)
        return only_allowed(advantages + (value - mean), action_mask)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The greedy action, for evaluation and export."""
        return self.actions(self.action_values(self.network(self.features(obs)), action_mask).argmax(1))


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """[batch, actions] and [batch] to [batch]."""
    return values.gather(1, action[:, None]).squeeze(1)


def margin_loss(values: Tensor, action: Tensor, margin: float) -> Tensor:
    """DQfD's (arXiv:1704.03732): 0 once each demonstrated action's value is that far above all others."""
    others = torch.arange(values.shape[1], device=values.device) != action[:, None]
    return ((values + margin * others).amax(1) - chosen(values, action)).mean()


def redraw_if_masked(action: Tensor, action_mask: Tensor) -> Tensor:
    """[batch], with a uniform draw from the allowed actions in place of each masked one."""
    drawn = (action_mask + torch.rand_like(action_mask, dtype=torch.float32)).argmax(1)
    return torch.where(action_mask.gather(1, action[:, None]).squeeze(1), action, drawn)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """Every tensor is [batch]. `reward` may be the sum of several steps', and `discount` is then γ to that power."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, as_floats=True)

    policy = Policy(stream.env, args).to(run.device)
    target_network = copy.deepcopy(policy.network).requires_grad_(False)
    optimizer = Adam(policy.parameters(), args.learning_rate)
    reward_scale = RewardScale(stream.blank_step().reward, args.gamma, on=args.norm_reward)
    shown, imitation_coef = None, torch.zeros((), device=run.device)
    half_life, half = args.imitation_half_life * args.steps_per_update, args.batch_size // 2
    if args.demonstrations:
        shown = Demonstrations(args.demonstrations, stream, args.demonstration_episodes, args.seed)
        shown.teach_scales(policy.obs_moments, None, reward_scale)
    epsilon = torch.zeros((), device=run.device)
    held = torch.zeros(args.num_envs, dtype=torch.int64, device=run.device)  # 1 + a random action, or 0 for the best

    example = stream.example(action=held)  # replay holds raw observations, so that today's moments normalise a batch
    if args.prioritized:
        replay: ReplayBuffer = PrioritizedReplayBuffer(args.buffer_size, example, run.device, alpha=args.priority_alpha)
    else:
        replay = ReplayBuffer(args.buffer_size, example, run.device)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        now = stream.now()
        with run.autocast():
            output = policy.network(policy.features(now["obs"], learn=True))
            greedy = policy.action_values(output, now.get("action_mask")).argmax(1)
        explores = torch.rand_like(held, dtype=torch.float32) < epsilon
        changes = torch.rand_like(held, dtype=torch.float32) < 1 / args.exploration_hold
        held.copy_(torch.where(changes, explores * torch.randint_like(held, 1, policy.actions.size + 1), held))
        action = torch.where(held > 0, held - 1, greedy)
        action = redraw_if_masked(action, now["action_mask"]) if "action_mask" in now else action
        step = stream.step(policy.actions(action))
        reward_scale.observe(step.reward, step.done)
        replay.add(**now, action=action, **step.transition())
        return step.readings()

    def update() -> dict[str, Tensor]:
        if shown:  # RLPD's symmetric sampling (arXiv:2302.02948)
            batch = shown.after(replay, args.batch_size, args.n_step, args.gamma)
        else:
            batch = replay.sample_n_step(args.batch_size, args.n_step, args.gamma)
        features, next_features = policy.features(batch["obs"]), policy.features(batch["next_obs"])
        mask, next_mask = batch.get("action_mask"), batch.get("final_action_mask")
        with torch.no_grad(), run.autocast():
            next_values = policy.action_values(target_network(next_features), next_mask)
            choose_by = policy.action_values(policy.network(next_features), next_mask) if args.double else next_values
            next_value = chosen(next_values, choose_by.argmax(1))
        target = td_target(reward_scale(batch["reward"]), next_value, batch["terminated"], batch["discount"])
        with run.autocast():
            values = policy.action_values(policy.network(features), mask)
        error = (value := chosen(values, batch["action"])) - target
        loss = (batch["weight"] * error.square() if args.prioritized else error.square()).mean()
        if shown:
            loss = loss + imitation_coef * margin_loss(values[half:], batch["action"][half:], MARGIN)
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        soft_update(target_network, policy.network, args.tau)
        if isinstance(replay, PrioritizedReplayBuffer):
            replay.update_priorities(batch["index"], error)
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach(), "losses/grad_norm": norm}

    networks = {"policy": policy, "target_network": target_network}
    run.restore(
        stream,
        episode={"held": held},
        **networks,
        reward_scale=reward_scale,
        optimizer=optimizer,
        replay=replay,
        demonstrations=shown,
    )

    collect_fast, update_fast = run.accelerate(collect, capturable=stream.env.capturable), run.accelerate(update)

    with run:
        while run.is_training:
            epsilon.fill_(args.start_e + (args.end_e - args.start_e) * min(1, run.progress / args.exploration_fraction))
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            if isinstance(replay, PrioritizedReplayBuffer):
                replay.beta.fill_(args.priority_beta + (1 - args.priority_beta) * run.progress)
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
