"""PPO with a bonus for novelty, for tasks whose reward is too rare to stumble on.

The bonuses, each with its paper, are in gpu_algos.parts.

Each is treated as in Burda et al., "Exploration by Random Network Distillation" (2018), arXiv:1810.12894: it has its
own normaliser, value head and discount, and its return runs on across episodes. Unlike the papers, the networks are
small, and the bonus fades out over the run. With --encoder, every network has convolutions of its own for images.

    python ppo_explore_gpu.py --preset maze --bonus e3b
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_algos.parts import Augmenter, Inputs, check_parts, find_part, inputs_of
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, ImageLayout, ImageReader, Run, RunArgs, Supports, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, RunningMoments, clip_gradients, join


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "MountainCar-v0"
    """a single-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=8_000_000, batched=16_000_000, gpu=400_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=64, batched=128, gpu=4096)
    """environments stepped together"""

    bonus: flag.Part = "rnd"
    """rnd, icm, re3, e3b, pseudo-counts, ngu, ride, disagreement, girm, rise, revd, or my_file.py:MyPart"""
    bonus_coef: flag.NonNegative = 1.0
    """weight of the bonus's advantage beside the reward's"""
    bonus_fraction: flag.Fraction = rules.exploration_fraction(0.4)
    """fraction of the run over which --bonus-coef decays to 0; 0 keeps it constant"""
    bonus_gamma: flag.Fraction = 0.99
    """discount factor of the bonus"""
    learning_rate: flag.NonNegative = 2e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    gae_lambda: flag.Fraction = 0.98
    """λ of generalised advantage estimation (GAE)"""
    num_steps: flag.RolloutSteps = 32
    """steps of each environment in a rollout"""
    num_minibatches: flag.Minibatches = 4
    """minibatches in each epoch"""
    update_epochs: flag.Count = 4
    """epochs over each rollout"""
    clip_coef: flag.Positive = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    ent_coef: flag.NonNegative = 0.01
    """weight of the entropy bonus"""
    vf_coef: flag.NonNegative = 0.5
    """weight of the critic's loss"""
    max_grad_norm: flag.NonNegative = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers of every network"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    norm_adv: flag.BatchStatistics = True
    """standardise each minibatch's advantages"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    initial_log_std: flag.LogStd = 0.0
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    encoder: flag.Part | None = None
    """the network for images, which are flattened without it: nature, impala, drq or my_file.py:MyPart"""
    channels: flag.Count = 16
    """channels of the encoder's first convolution"""
    image_layout: ImageLayout = "auto"
    """the order of an image's axes, if its shape is ambiguous: Frames, Colours, Height and Width"""
    augmentation: flag.Part | None = None
    """adds DrAC's regularisers: shift, crop and others for images, noise or amplitude, or my_file.py:MyPart"""
    augment_coef: flag.NonNegative = 0.1
    """weight of DrAC's regularisers"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parts(self)


PRESETS = task_presets("ppo_explore_gpu")
SUPPORTS = Supports(
    actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True, optional_images=True
)


def network(inputs: Inputs, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    encoders, size = inputs.encoders(hidden)
    layers = [nn.Linear(size, hidden), nn.Linear(hidden, hidden), OutputLinear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*encoders, layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.reader = ImageReader(env, args.image_layout, flatten=not args.encoder)
        self.inputs = inputs_of(self.reader, args.encoder, args.channels)
        self.obs_moments = RunningMoments(self.inputs.numbers) if args.norm_obs and self.inputs.numbers else None
        self.actor = network(self.inputs, args.hidden_size, self.actions.size, output_gain=0.01)
        if not self.actions.discrete:
            self.log_std = nn.Parameter(args.initial_log_std * torch.ones(self.actions.size))
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def see(self, obs: Tensor, learn: bool = False) -> dict[str, Tensor]:
        """Any images' bytes as `obs`, and any other numbers as `vector`. `reader.rows` makes inputs of them."""
        seen = self.reader.split(obs)
        if self.obs_moments:
            seen["vector"] = self.obs_moments.standardise(seen["vector"], learn)
        return seen

    def distribution(self, rows: Tensor, action_mask: Tensor | None = None) -> Categorical | Normal:
        """Over actions [batch, entries], whose entries are independent."""
        output = self.actor(rows)
        if self.actions.discrete:
            return Categorical(self.actions.logits(output, action_mask))
        return Normal(output, self.log_std.exp())

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.distribution(self.reader.rows(self.see(obs)), action_mask).mode)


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


def drac_loss(distribution: Any, value: Tensor, augmented_distribution: Any, augmented_value: Tensor) -> Tensor:
    """The divergence of the policy and the squared change of the value. Those of the real inputs are the targets."""
    divergence = distribution.detach().kl_divergence(augmented_distribution).sum(1)
    return (divergence + (augmented_value - value.detach()).square()).mean()


def as_next(seen: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"next_{name}": value for name, value in seen.items()}


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, lacks_encoder=not args.encoder, stagger=True)

    policy, state_moments = Policy(stream.env, args).to(run.device), stream.state_moments()
    # The critic has a head for the reward, and one for the bonus.
    critic = network(policy.inputs.plus(stream.state_size), args.hidden_size, 2, output_gain=1.0).to(run.device)
    bonus = find_part("bonus", args.bonus)(policy.inputs, policy.actions.size, args.num_envs, args.hidden_size)
    bonus, rows_of = bonus.to(run.device), policy.reader.rows
    augment = Augmenter(args.augmentation, policy.reader, stream.now()["obs"]) if args.augmentation else None
    own_weights, bonus_weights = [*policy.parameters(), *critic.parameters()], list(bonus.parameters())
    optimizer = Adam([w for w in own_weights + bonus_weights if w.requires_grad], args.learning_rate, eps=1e-5)
    return_moments, bonus_moments = RunningMoments(1).to(run.device), RunningMoments(1).to(run.device)
    returns, bonus_returns = (torch.zeros(args.num_envs, device=run.device) for _ in range(2))  # discounted, so far
    bonus_coef = torch.tensor(args.bonus_coef, device=run.device)

    def see(obs: Tensor, state: Any = None, learn: bool = False, **masks: Tensor) -> dict[str, Tensor]:
        """What the policy sees, and any privileged readings, which are the critic's alone."""
        seen = policy.see(obs, learn) | masks
        return seen | ({"state": state_moments.standardise(state, learn)} if state_moments else {})

    def value_of(seen: dict[str, Tensor], prefix: str = "") -> Tensor:
        return critic(join(rows_of(seen, prefix), seen.get(f"{prefix}state")))

    observed = see(**stream.now()) | as_next(see(**stream.now()))
    action = policy.distribution(rows_of(observed)).mode.detach()
    example = stream.with_outcome("log_prob", "bonus", **observed, action=action)
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    advantages = torch.zeros_like(rollout["reward"])
    values, targets = (returns.new_zeros(args.num_steps, args.num_envs, 2) for _ in range(2))

    @torch.no_grad()
    def collect() -> None:
        seen = see(**stream.now(), learn=True)
        rows = rows_of(seen)
        with run.autocast():
            distribution = policy.distribution(rows, seen.get("action_mask"))
        action = distribution.sample()
        log_prob, step = distribution.log_prob(action).sum(1), stream.step(policy.actions(action))
        final = as_next(see(**step.final))
        novelty = bonus.reward(rows, action.view(-1, *policy.actions.shape), rows_of(final, "next_"), step.done)
        rollout.add(**seen, action=action, log_prob=log_prob, bonus=novelty, **final, **step.outcome())
        return_moments.update(returns.mul_(args.gamma).add_(step.reward))
        returns.masked_fill_(step.done, 0.0)
        bonus_moments.update(bonus_returns.mul_(args.bonus_gamma).add_(novelty))

    @torch.no_grad()
    def prepare() -> dict[str, Tensor]:
        steps = {name: rollout[name].flatten(0, 1) for name in observed}
        with run.autocast():
            value, next_value = value_of(steps).view_as(values), value_of(steps, "next_").view_as(values)
            last_value = value_of(see(**stream.now()))
        # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
        return_moments.variance.clamp_(min=(rollout["reward"].abs().mean() / 5).square())
        bonus_moments.variance.clamp_(min=(rollout["bonus"].abs().mean() / 5).square())
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        ends = rollout["terminated"], rollout["done"]
        for_reward = gae(reward, value[..., 0], next_value[..., 0], *ends, args.gamma, args.gae_lambda)
        # No episode's end stops the bonus, or reaching the goal would forfeit it.
        following = torch.cat([value[1:], last_value[None]])
        novelty, never = bonus_moments.scale(rollout["bonus"]), torch.zeros_like(rollout["done"])
        for_bonus = gae(novelty, value[..., 1], following[..., 1], never, never, args.bonus_gamma, args.gae_lambda)
        advantages.copy_(for_reward + bonus_coef * for_bonus)
        values.copy_(value)
        targets.copy_(value + torch.stack([for_reward, for_bonus], dim=2))
        return {"charts/bonus": rollout["bonus"]}

    def update() -> dict[str, Tensor]:
        derived = {"advantage": advantages, "value": values, "target": targets}
        batch = rollout.minibatch(*observed, "action", "log_prob", **derived)
        advantage, rows = batch["advantage"], rows_of(batch)
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        with run.autocast():
            distribution = policy.distribution(rows, batch.get("action_mask"))
            value = critic(join(rows, batch.get("state")))
        log_ratio = distribution.log_prob(batch["action"]).sum(1) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(1).mean()
        actor_loss = policy_loss(ratio, advantage, args.clip_coef)
        heads = zip(value.T, batch["value"].T, batch["target"].T, strict=True)
        critic_loss, bonus_critic_loss = (value_loss(*x, args.clip_coef if args.clip_vloss else None) for x in heads)
        # It learns from a quarter of each minibatch, so that novelty lasts long enough to be followed.
        quarter = {name: entry[::4] for name, entry in batch.items()}
        bonus_loss = bonus.loss(rows[::4], quarter["action"].view(-1, *policy.actions.shape), rows_of(quarter, "next_"))
        loss = actor_loss - args.ent_coef * entropy + args.vf_coef * (critic_loss + bonus_critic_loss) + bonus_loss
        logged = {}
        if augment:
            rows = augment(rows)
            with run.autocast():
                augmented = policy.distribution(rows, batch.get("action_mask"))
                drac = drac_loss(distribution, value[:, 0], augmented, critic(join(rows, batch.get("state")))[:, 0])
            loss, logged = loss + args.augment_coef * drac, {"losses/drac_loss": drac.detach()}
        gradients = optimizer.gradients(loss)
        clipped, norm = clip_gradients(gradients[: len(own_weights)], args.max_grad_norm)
        optimizer.step(clipped + gradients[len(own_weights) :])
        return logged | {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/bonus_value_loss": bonus_critic_loss.detach(),
            "losses/bonus_loss": bonus_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
            "losses/values": value[:, 0].detach().mean(),
            "losses/grad_norm": norm,
        }

    networks = {"policy": policy, "critic": critic, "bonus": bonus}
    normalisers = {"return_moments": return_moments, "bonus_moments": bonus_moments, "state_moments": state_moments}
    episode = {"returns": returns}
    run.restore(stream, episode=episode, **networks, **normalisers, optimizer=optimizer, bonus_returns=bonus_returns)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            if args.bonus_fraction:
                bonus_coef.fill_(args.bonus_coef * max(0, 1 - run.progress / args.bonus_fraction))
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            run.log(prepare_fast())
            run.log_explained_variance(values[..., 0], (targets - values)[..., 0])
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
