"""PPG: PPO with separate networks, and now and then a phase that teaches the actor's features the values.

Cobbe et al., "Phasic Policy Gradient" (2020), arXiv:2009.04416. The auxiliary phase goes over the last rollouts. In it
a head on the actor learns their value targets while a divergence holds the policy in place, and the critic learns them
again.

The defaults are sized for a CPU, with short phases. `--preset original` has the paper's. The policy from before the
phase is a frozen copy, where the paper stores its outputs. --augmentation adds DrAC's regularisers (arXiv:2006.12862).

    python ppg_gpu.py --preset pendulum
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_algos.parts import Augmenter, Inputs, check_parts, inputs_of
from gpu_buffers import BufferSizeError, RolloutBuffer
from gpu_buffers.run import Adam, ImageLayout, ImageReader, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, RunningMoments, clip_gradients, join


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment, with vectors or images"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=4_800_000, batched=16_000_000, gpu=400_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=32, batched=64, gpu=4096)
    """environments stepped together"""

    policy_iterations: flag.Count = 8
    """rollouts before each auxiliary phase, which are all kept for it"""
    auxiliary_epochs: flag.Whole = 3
    """epochs of each auxiliary phase"""
    clone_coef: flag.NonNegative = 1.0
    """weight of the KL divergence from the old policy, in the auxiliary phase"""
    learning_rate: flag.NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    gae_lambda: flag.Fraction = 0.95
    """λ of generalised advantage estimation (GAE)"""
    num_steps: flag.RolloutSteps = 32
    """steps of each environment in a rollout"""
    num_minibatches: flag.Minibatches = 8
    """minibatches in each epoch"""
    update_epochs: flag.Count = 1
    """the actor's epochs over each rollout"""
    value_epochs: flag.Count = 1
    """the critic's epochs over each rollout"""
    clip_coef: flag.Positive = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    ent_coef: flag.NonNegative = 0.003
    """weight of the entropy bonus"""
    max_grad_norm: flag.NonNegative = 0.5
    """largest norm of each update's gradient; 0 turns clipping off"""
    norm_adv: flag.BatchStatistics = True
    """standardise each minibatch's advantages"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation; images are divided by 255 instead"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    initial_log_std: flag.LogStd = -0.4
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers of the actor and of the critic"""
    encoder: flag.Part | None = None
    """the network for images: nature unless it is impala, drq or my_file.py:MyPart"""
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


PRESETS = task_presets("ppg_gpu")
SUPPORTS = Supports(
    actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True, optional_images=True
)


def body(inputs: Inputs, hidden: int) -> nn.Sequential:
    encoders, size = inputs.encoders(hidden)
    first, second = (orthogonal(nn.Linear(width, hidden), 2**0.5) for width in (size, hidden))
    return nn.Sequential(*encoders, first, nn.Tanh(), second, nn.Tanh())


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
    nn.init.zeros_(layer.bias)
    return layer


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions, self.reader = gpu_envs.ActionMap(env.single_action_space), ImageReader(env, args.image_layout)
        self.inputs = inputs_of(self.reader, args.encoder, args.channels)
        self.obs_moments = RunningMoments(self.inputs.numbers) if args.norm_obs and self.inputs.numbers else None
        self.body = body(self.inputs, args.hidden_size)
        self.head = orthogonal(OutputLinear(args.hidden_size, self.actions.size), 0.01)
        if not self.actions.discrete:
            self.log_std = nn.Parameter(args.initial_log_std * torch.ones(self.actions.size))
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def see(self, obs: Tensor, learn: bool = False) -> dict[str, Tensor]:
        """Any images' bytes as `obs`, and any other numbers as `vector`. `reader.rows` makes inputs of them."""
        seen = self.reader.split(obs)
        if self.obs_moments:
            seen["vector"] = self.obs_moments.standardise(seen["vector"], learn)
        return seen

    def distribution(self, features: Tensor, action_mask: Tensor | None = None) -> Any:
        """From the body's features. Over actions [batch, entries], whose entries are independent."""
        if self.actions.discrete:
            return Categorical(self.actions.logits(self.head(features), action_mask))
        return Normal(self.head(features), self.log_std.exp())

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.distribution(self.body(self.reader.rows(self.see(obs))), action_mask).mode)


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


def half_squared_error(value: Tensor, target: Tensor) -> Tensor:
    return 0.5 * (value - target).square().mean()


def joint_loss(auxiliary_value: Tensor, target: Tensor, old: Any, new: Any, clone_coef: float) -> Tensor:
    """The actor's loss in the auxiliary phase. `old` and `new` are its distributions before that phase, and now."""
    return half_squared_error(auxiliary_value, target) + clone_coef * old.kl_divergence(new).sum(1).mean()


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, stagger=True)

    policy, hidden = Policy(stream.env, args).to(run.device), args.hidden_size
    critic = nn.Sequential(
        body(policy.inputs.plus(stream.state_size), hidden), orthogonal(OutputLinear(hidden, 1), 1.0)
    )
    critic, rows_of = critic.to(run.device), policy.reader.rows
    auxiliary_head = orthogonal(OutputLinear(hidden, 1), 0.1).to(run.device)
    old_policy = copy.deepcopy(policy).requires_grad_(False)
    every_weight = [*policy.parameters(), *auxiliary_head.parameters(), *critic.parameters()]
    auxiliary_optimizer = Adam(every_weight, args.learning_rate, eps=1e-5)
    optimizer = Adam(policy.parameters(), args.learning_rate, eps=1e-5)
    critic_optimizer = Adam(critic.parameters(), args.learning_rate, eps=1e-5)
    augment = Augmenter(args.augmentation, policy.reader, stream.now()["obs"]) if args.augmentation else None
    return_moments, state_moments = RunningMoments(1).to(run.device), stream.state_moments()
    returns = torch.zeros(stream.env.num_envs, device=run.device)  # discounted, of each episode so far

    def see(obs: Tensor, state: Any = None, learn: bool = False, **masks: Tensor) -> dict[str, Tensor]:
        """What the policy sees, and any privileged readings, which are the critic's alone."""
        seen = policy.see(obs, learn) | masks
        return seen | ({"state": state_moments.standardise(state, learn)} if state_moments else {})

    def act(seen: dict[str, Tensor], rows: Tensor) -> tuple[Any, Tensor]:
        """The actor's distribution, and its features."""
        with run.autocast():
            features = policy.body(rows)
            return policy.distribution(features, seen.get("action_mask")), features

    def value_of(seen: dict[str, Tensor], rows: Tensor) -> Tensor:
        with run.autocast():
            return critic(join(rows, seen.get("state"))).squeeze(1)

    observed = see(**stream.now())
    action = act(observed, rows_of(observed))[0].mode.detach()
    example = stream.with_outcome("log_prob", "value", "next_value", **observed, action=action)
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    advantages, targets = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    def whole_rollout() -> dict[str, Tensor]:
        return {name: rollout[name].flatten(0, 1) for name in observed} | {"target": targets.flatten()}

    auxiliary_minibatches = args.policy_iterations * args.num_minibatches
    try:
        history = RolloutBuffer(args.policy_iterations, whole_rollout(), run.device, auxiliary_minibatches)
    except BufferSizeError as error:
        raise RunError(f"{error} Or lower --policy-iterations, the number of rollouts that it holds.") from None

    @torch.no_grad()
    def collect() -> None:
        seen = see(**stream.now(), learn=True)
        rows = rows_of(seen)
        distribution, value = act(seen, rows)[0], value_of(seen, rows)
        action = distribution.sample()
        choice = {**seen, "action": action, "log_prob": distribution.log_prob(action).sum(1), "value": value}
        step = stream.step(policy.actions(action))
        final = see(**step.final)
        rollout.add(**choice, **step.outcome(), next_value=value_of(final, rows_of(final)))
        return_moments.update(returns.mul_(args.gamma).add_(step.reward))
        returns.masked_fill_(step.done, 0.0)

    @torch.no_grad()
    def prepare() -> None:
        # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
        return_moments.variance.clamp_(min=(rollout["reward"].abs().mean() / 5).square())
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        ends = rollout["terminated"], rollout["done"]
        advantages.copy_(gae(reward, rollout["value"], rollout["next_value"], *ends, args.gamma, args.gae_lambda))
        targets.copy_(rollout["value"] + advantages)
        history.add(**whole_rollout())

    def update() -> dict[str, Tensor]:
        """One step of the actor."""
        batch = rollout.minibatch(*observed, "action", "log_prob", advantage=advantages)
        advantage, rows = batch["advantage"], rows_of(batch)
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        distribution, _ = act(batch, rows)
        log_ratio = distribution.log_prob(batch["action"]).sum(1) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(1).mean()
        actor_loss = policy_loss(ratio, advantage, args.clip_coef)
        loss, logged = actor_loss - args.ent_coef * entropy, {}
        if augment:  # the ratio above stays that of the real observations, or it would not be PPO's
            divergence = distribution.detach().kl_divergence(act(batch, augment(rows))[0]).sum(1).mean()
            loss, logged["losses/augmented_kl"] = loss + args.augment_coef * divergence, divergence.detach()
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return logged | {
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
            "losses/grad_norm": norm,
        }

    def update_critic() -> dict[str, Tensor]:
        batch = rollout.minibatch(*observed, target=targets)
        rows = rows_of(batch)
        value = value_of(batch, rows)
        loss = critic_loss = half_squared_error(value, batch["target"])
        if augment:
            loss = loss + args.augment_coef * half_squared_error(value_of(batch, augment(rows)), value.detach())
        critic_optimizer.step(clip_gradients(critic_optimizer.gradients(loss), args.max_grad_norm)[0])
        return {"losses/value_loss": critic_loss.detach(), "losses/values": value.detach().mean()}

    def update_auxiliary() -> dict[str, Tensor]:
        batch = history.minibatch()
        rows = rows_of(batch)
        with torch.no_grad(), run.autocast():
            old = old_policy.distribution(old_policy.body(rows), batch.get("action_mask"))
        new, features = act(batch, rows)
        actor_loss = joint_loss(auxiliary_head(features).squeeze(1), batch["target"], old, new, args.clone_coef)
        loss = actor_loss + half_squared_error(value_of(batch, rows), batch["target"])
        auxiliary_optimizer.step(clip_gradients(auxiliary_optimizer.gradients(loss), args.max_grad_norm)[0])
        return {"losses/joint_loss": actor_loss.detach()}

    networks = {"policy": policy, "critic": critic, "auxiliary_head": auxiliary_head}
    optimizers = {"optimizer": optimizer, "critic_optimizer": critic_optimizer}
    optimizers["auxiliary_optimizer"] = auxiliary_optimizer
    normalisers = {"return_moments": return_moments, "state_moments": state_moments}
    run.restore(stream, episode={"returns": returns}, history=history, **networks, **optimizers, **normalisers)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, actor_epoch = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)
    critic_epoch = run.accelerate_and_log(update_critic, calls=args.num_minibatches)
    auxiliary_epoch = run.accelerate_and_log(update_auxiliary, calls=auxiliary_minibatches)

    with run:
        while run.is_training:
            for each in (optimizer, critic_optimizer, auxiliary_optimizer) if args.anneal_lr else ():
                each.learning_rate.fill_(args.learning_rate * run.annealing)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            run.log_explained_variance(rollout["value"], advantages)
            for epoch in [actor_epoch] * args.update_epochs + [critic_epoch] * args.value_epochs:
                rollout.shuffle()
                epoch()
            if run.crossed(args.policy_iterations * args.num_envs * args.num_steps):
                old_policy.load_state_dict(policy.state_dict())
                for _ in range(args.auxiliary_epochs):
                    history.shuffle()
                    auxiliary_epoch()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
