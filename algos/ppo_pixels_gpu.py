"""PPO from pixels, with one convolutional encoder under the actor and the critic.

The default encoder is that of Mnih et al., "Human-level control through deep reinforcement learning" (2015), with a
finer first layer for small images. --augment adds the two regularisers of DrAC: Raileanu et al., "Automatic Data
Augmentation for Generalization in Deep Reinforcement Learning" (2020), arXiv:2006.12862. The augmentation is chosen by
hand.

Each camera has an encoder of its own. Numbers beside the images are standardised, and two more layers mix them in.

    python ppo_pixels_gpu.py --preset atari --env-id envpool:Breakout-v5
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_algos.parts import Augmenter, check_parts, make_encoder
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, ImageLayout, ImageReader, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, RunningMoments, clip_gradients, join


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """an environment whose observations hold images; the built-in ones give pixels here"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=10_000_000, batched=2_400_000, gpu=50_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = 64
    """environments stepped together"""

    augment: bool | None = None
    """DrAC: regularise the policy and the value on augmented images; by default, if --augmentation is not shift"""
    augmentation: flag.Part = "shift"
    """a name such as crop or jitter, or my_file.py:MyPart; it must not change the right action"""
    augment_coef: flag.NonNegative = 0.1
    """weight of DrAC's regularisers"""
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
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    clip_reward: bool = False
    """learn from the sign of each reward; reported returns are not clipped"""
    life_ends_episode: bool = False
    """learn as if an Atari game ended with each life; reported returns are of whole games"""
    channels: flag.Count = 16
    """channels of the encoder's first convolution"""
    hidden_size: flag.Width = 128
    """width of the layer after the convolutions"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    norm_adv: flag.BatchStatistics = True
    """standardise each minibatch's advantages"""
    norm_obs: bool = False
    """refused here: bytes are divided by 255 instead"""
    initial_log_std: flag.LogStd = -0.4
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    image_layout: ImageLayout = "auto"
    """the order of an image's axes, if its shape is ambiguous: Frames, Colours, Height and Width"""
    encoder: flag.Part = "nature"
    """the network for images: nature, impala, drq or my_file.py:MyPart"""

    eval_episodes: int = rules.evaluation_episodes(50)
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm_obs:
            raise RunError("--norm-obs is for vectors: this script divides bytes by 255 instead.")
        check_parts(self)


PRESETS = task_presets("ppo_pixels_gpu")
SUPPORTS = Supports(
    actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box),
    unbounded=True,
    masks=True,
    images=True,
    any_layout=True,
)
BUILT_IN_PIXELS = {"pixels": True, "image_size": 40}


def head(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = OutputLinear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
    nn.init.zeros_(layer.bias)
    return layer


def dense(inputs: int, outputs: int) -> nn.Sequential:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, 2**0.5)  # type: ignore[arg-type]
    nn.init.zeros_(layer.bias)
    return nn.Sequential(layer, nn.ReLU())


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions, self.reader = gpu_envs.ActionMap(env.single_action_space), ImageReader(env, args.image_layout)
        numbers, hidden = self.reader.vector_size, args.hidden_size
        encoders = [make_encoder(args.encoder, x.planes_shape, args.channels, hidden) for x in self.reader.images]
        self.encoder, self.other_encoders = encoders[0], nn.ModuleList(encoders[1:])
        self.vector_moments = RunningMoments(numbers) if numbers else None
        self.vector_encoder = dense(numbers, hidden) if numbers else None
        sizes = [encoder.size for encoder in encoders] + [hidden] * bool(numbers)
        self.mixer = nn.Identity() if sizes == [hidden] else dense(sum(sizes), hidden)
        self.actor = head(hidden, self.actions.size, gain=0.01)
        if not self.actions.discrete:
            self.log_std = nn.Parameter(args.initial_log_std * torch.ones(self.actions.size))
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def see(self, obs: Tensor, learn: bool = False) -> dict[str, Tensor]:
        """The images' bytes as `obs`, and any other numbers, standardised, as `vector`."""
        seen = self.reader.split(obs)
        if self.vector_moments:
            seen["vector"] = self.vector_moments.standardise(seen["vector"], learn)
        return seen

    def features(self, images: list[Tensor], vector: Tensor | None) -> Tensor:
        """[batch, hidden]."""
        encoded = [encoder(image) for encoder, image in zip([self.encoder, *self.other_encoders], images, strict=True)]
        return self.mixer(join(*encoded, self.vector_encoder(vector) if self.vector_encoder else None))

    def distribution(self, features: Tensor, action_mask: Tensor | None = None) -> Categorical | Normal:
        """Over actions [batch, entries], whose entries are independent."""
        if self.actions.discrete:
            return Categorical(self.actions.logits(self.actor(features), action_mask))
        return Normal(self.actor(features), self.log_std.exp())

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        seen = self.see(obs)
        features = self.features(self.reader.planes(seen["obs"]), seen.get("vector"))
        return self.actions(self.distribution(features, action_mask).mode)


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
    """The divergence of the policy and the squared change of the value. Those of the real images are the targets."""
    divergence = distribution.detach().kl_divergence(augmented_distribution).sum(1)
    return (divergence + (augmented_value - value.detach()).square()).mean()


def main(args: Args) -> dict[str, Any]:
    run = Run(replace(args, augment=args.augmentation != "shift") if args.augment is None else args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, env_defaults=BUILT_IN_PIXELS, stagger=True)
    if args.life_ends_episode and "life_lost" not in stream.env.info_shapes:
        raise RunError(f"{args.env_id} does not tell of lives, as envpool's Atari does: add --no-life-ends-episode.")

    policy, state_size, hidden = Policy(stream.env, args).to(run.device), stream.state_size, args.hidden_size
    critic: nn.Module = head(hidden, 1, gain=1.0)
    critic = (nn.Sequential(dense(hidden + state_size, hidden), critic) if state_size else critic).to(run.device)
    augment = Augmenter(args.augmentation, policy.reader, stream.now()["obs"]) if args.augment else None
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    return_moments, state_moments = RunningMoments(1).to(run.device), stream.state_moments()
    returns = torch.zeros(stream.env.num_envs, device=run.device)  # discounted, of each episode so far

    def see(obs: Tensor, state: Any = None, learn: bool = False, **masks: Tensor) -> dict[str, Tensor]:
        """What the policy sees, and any privileged readings, which are the critic's alone."""
        seen = policy.see(obs, learn) | masks
        return seen | ({"state": state_moments.standardise(state, learn)} if state_moments else {})

    def distribution_and_value(seen: dict[str, Tensor], images: list[Tensor] | None = None) -> tuple[Any, Tensor]:
        with run.autocast():
            features = policy.features(images or policy.reader.planes(seen["obs"]), seen.get("vector"))
            distribution = policy.distribution(features, seen.get("action_mask"))
            return distribution, critic(join(features, seen.get("state"))).squeeze(1)

    inputs = see(**stream.now())
    action = distribution_and_value(inputs)[0].mode.detach()
    example = stream.with_outcome("log_prob", "value", "final_value", **inputs, action=action)
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    advantages = torch.zeros_like(rollout["reward"])

    # Only a time limit needs a final value. Looking for one is free only on a CPU, beside an outside simulator.
    branches = not stream.env.capturable and run.device.type == "cpu"

    @torch.no_grad()
    def collect() -> None:
        seen = see(**stream.now(), learn=True)
        distribution, value = distribution_and_value(seen)
        action = distribution.sample()
        choice = {**seen, "action": action, "log_prob": distribution.log_prob(action).sum(1), "value": value}
        step = stream.step(policy.actions(action))
        reward = step.reward.sign().where(step.reward.isfinite(), step.reward) if args.clip_reward else step.reward
        terminated = step.terminated | step.info["life_lost"] if args.life_ends_episode else step.terminated
        final_value, done = torch.zeros_like(value), terminated | step.truncated
        if not branches or step.truncated.any():
            final_value = distribution_and_value(see(**step.final))[1]
        rollout.add(**choice, reward=reward, final_value=final_value, terminated=terminated, done=done)
        return_moments.update(returns.mul_(args.gamma).add_(reward))
        returns.masked_fill_(done, 0.0)

    @torch.no_grad()
    def prepare() -> None:
        # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
        return_moments.variance.clamp_(min=(rollout["reward"].abs().mean() / 5).square())
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        value, terminated, done = rollout["value"], rollout["terminated"], rollout["done"]
        following = torch.cat([value[1:], distribution_and_value(see(**stream.now()))[1][None]])
        next_value = torch.where(done, rollout["final_value"], following)
        advantages.copy_(gae(reward, value, next_value, terminated, done, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch(*inputs, "action", "log_prob", "value", advantage=advantages)
        advantage, target = batch["advantage"], batch["value"] + batch["advantage"]
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        images = policy.reader.planes(batch["obs"])
        distribution, value = distribution_and_value(batch, images)
        log_ratio = distribution.log_prob(batch["action"]).sum(1) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(1).mean()
        actor_loss = policy_loss(ratio, advantage, args.clip_coef)
        critic_loss = value_loss(value, batch["value"], target, args.clip_coef if args.clip_vloss else None)
        loss = actor_loss - args.ent_coef * entropy + args.vf_coef * critic_loss
        logged = {}
        if augment:  # the ratio above stays that of the real images, or it would not be PPO's
            augmented: dict[str, Any] = batch | {"vector": augment.vector(batch.get("vector"))}
            drac = drac_loss(distribution, value, *distribution_and_value(augmented, augment.images(images)))
            loss, logged = loss + args.augment_coef * drac, {"losses/drac_loss": drac.detach()}
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return logged | {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
            "losses/values": value.detach().mean(),
            "losses/grad_norm": norm,
        }

    normalisers = {"return_moments": return_moments, "state_moments": state_moments}
    run.restore(stream, episode={"returns": returns}, policy=policy, critic=critic, optimizer=optimizer, **normalisers)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps, eager=branches)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            run.log_explained_variance(rollout["value"], advantages)
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
