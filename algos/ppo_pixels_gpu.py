"""PPO from pixels, with one convolutional encoder under the actor and the critic.

The encoder is that of Mnih et al., "Human-level control through deep reinforcement learning" (2015), with a finer first
layer for small images. --augment adds the two regularisers of DrAC: Raileanu et al., "Automatic Data Augmentation for
Generalization in Deep Reinforcement Learning" (2020), arXiv:2006.12862. The augmentation is chosen by hand.

    python ppo_pixels_gpu.py --preset atari --env-id envpool:Breakout-v5
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, check_flags, launch


@dataclass
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """an environment with stacks of frames and Discrete actions; the built-in ones give pixels here"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 153_600
    """environment steps, summed over environments; the last rollout is always finished"""
    num_envs: int = 64
    """environments stepped together"""

    augment: bool = False
    """pull the policy and the value of augmented images towards those of the real ones"""
    augmentation: Literal["shift", "crop", "cutout", "flip", "jitter", "convolution"] = "shift"
    """with --augment; it must leave the right action as it is"""
    augment_coef: float = 0.1
    """weight of DrAC's regularisers"""
    learning_rate: float = 1e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.95
    """how far advantages rely on later rewards rather than on the critic"""
    num_steps: int = 32
    """steps of each environment in a rollout"""
    num_minibatches: int = 4
    """updates in each epoch"""
    update_epochs: int = 4
    """passes over each rollout"""
    clip_coef: float = 0.2
    """how far the probability ratio may leave 1 before its gradient is cut"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """largest norm of the whole gradient; 0 turns clipping off"""
    norm_reward: bool = True
    """divide rewards by the running deviation of the discounted return"""
    clip_reward: bool = False
    """learn from each reward's sign; scores stay whole"""
    life_ends_episode: bool = False
    """learn as if an Atari game ended with each life; scores stay whole"""
    channels: int = 16
    """of the first convolution; the other two have twice as many"""
    hidden_size: int = 128
    """width of the layer after them"""

    precision: Literal["fp32", "tf32", "bf16", "auto"] = "fp32"
    """of the encoder; auto is bf16 where the hardware has it"""
    eval_episodes: int = 50
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_envs num_steps num_minibatches update_epochs clip_coef channels hidden_size",
            non_negative="augment_coef learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma gae_lambda",
        )
        if self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("One transition has no deviation: lower --num-minibatches.")


PRESETS: dict[str, dict[str, Any]] = {
    "atari": {
        "env_id": "envpool:Pong-v5",
        "total_timesteps": 10_000_384,
        "num_envs": 8,
        "num_steps": 128,
        "learning_rate": 2.5e-4,
        "clip_coef": 0.1,
        "norm_reward": False,
        "clip_reward": True,
        "life_ends_episode": True,
        "channels": 32,
        "hidden_size": 512,
        "eval_episodes": 8,
    },
}
BUILT_IN_PIXELS = {"pixels": True, "image_size": 40}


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


# Augmentations take [batch, frames × colours, height, width], from 0 to 1. Each sample has its own draw, which all its
# frames share.


def shift(images: Tensor) -> Tensor:
    """Move each by up to 4 pixels in 84, repeating its edge."""
    count, channels, height, width = images.shape
    reach = max(1, round(min(height, width) / 21))
    down, right = torch.randint(-reach, reach + 1, (2, count, 1), device=images.device)
    rows = (torch.arange(height, device=images.device) + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + right).clamp(0, width - 1)
    source = (rows[:, :, None] * width + columns[:, None]).view(count, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, source).view_as(images)


def crop(images: Tensor) -> Tensor:
    """A square part with 80% to 100% of the side, stretched back."""
    side = 0.8 + 0.2 * torch.rand(len(images), 1, 1, device=images.device)
    centre = (1 - side) * (2 * torch.rand(len(images), 2, 1, device=images.device) - 1)
    view = torch.cat([side * torch.eye(2, device=images.device), centre], dim=2)
    grid = nn.functional.affine_grid(view, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def cutout(images: Tensor) -> Tensor:
    """Blacken a rectangle with sides of 10% to 35%."""
    side = 0.1 + 0.25 * torch.rand(2, len(images), 1, device=images.device)
    start = (1 - side) * torch.rand_like(side)
    places = [(torch.arange(size, device=images.device) + 0.5) / size for size in images.shape[2:]]
    rows, columns = ((places[axis] >= start[axis]) & (places[axis] < start[axis] + side[axis]) for axis in (0, 1))
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None], 0.0)


def flip(images: Tensor) -> Tensor:
    return torch.where(torch.rand_like(images[:, :1, :1, :1]) < 0.5, images.flip(3), images)


def jitter(images: Tensor, colours: int) -> Tensor:
    """Saturation, contrast and the brightness of each colour, each changed by up to 40%."""
    frames = images.unflatten(1, (-1, colours))
    saturation, contrast = 0.6 + 0.8 * torch.rand(2, len(images), 1, 1, 1, 1, device=images.device)
    frames = torch.lerp(frames.mean(2, keepdim=True), frames, saturation)
    frames = torch.lerp(frames.mean((1, 2, 3, 4), keepdim=True), frames, contrast)
    return (frames * (0.6 + 0.8 * torch.rand_like(frames[:, :1, :, :1, :1]))).flatten(1, 2).clamp(0, 1)


def convolution(images: Tensor, colours: int) -> Tensor:
    """A random 3×3 filter from colours to colours."""
    filters = torch.randn(len(images) * colours, colours, 3, 3, device=images.device) / (9 * colours) ** 0.5
    frames = images.unflatten(1, (-1, colours)).transpose(0, 1).flatten(1, 2)
    filtered = nn.functional.conv2d(frames, filters, padding=1, groups=len(images))
    return filtered.unflatten(1, (-1, colours)).transpose(0, 1).flatten(1, 2)


def augmented(images: Tensor, name: str, colours: int) -> Tensor:
    if name in ("jitter", "convolution"):
        return (jitter if name == "jitter" else convolution)(images, colours)
    return {"shift": shift, "crop": crop, "cutout": cutout, "flip": flip}[name](images)


def stack_shape(env: gpu_envs.Env) -> tuple[int, int, int, int]:
    """Frames, height, width and colours."""
    space = env.single_observation_space
    if space.dtype != "uint8" or len(shape := space.shape or ()) not in (3, 4) or min(shape[1:3]) < 16:
        raise RunError(
            "This script needs bytes of shape (frames, height, width) or (frames, height, width, colours), at least "
            f"16 pixels a side, not {space}. CartPole-v1 and Pendulum-v1 take --env-kwargs pixels=True, and Gymnasium "
            "has FrameStackObservation."
        )
    return shape[0], shape[1], shape[2], math.prod(shape[3:])


def initialised(layer: nn.Linear | nn.Conv2d, gain: float = 2**0.5) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        space, self.shape = env.single_action_space, stack_shape(env)
        if not isinstance(space, spaces.Discrete):
            raise RunError(f"This script needs Discrete actions, not {space}. For a Box, use drqv2_gpu.")
        (frames, height, width, self.colours), self.first_action = self.shape, int(space.start)
        stride, channels = max(1, min(4, height // 16, width // 16)), args.channels
        layers = [
            nn.Conv2d(frames * self.colours, channels, 2 * stride, stride),
            nn.Conv2d(channels, 2 * channels, 4, 2),
            nn.Conv2d(2 * channels, 2 * channels, 3, 1),
        ]
        convolutions = nn.Sequential(*(part for layer in layers for part in (initialised(layer), nn.ReLU())))
        size = convolutions(torch.zeros(1, frames * self.colours, height, width)).numel()
        self.encoder = nn.Sequential(
            *convolutions, nn.Flatten(), initialised(nn.Linear(size, args.hidden_size)), nn.ReLU()
        )
        self.actor = initialised(nn.Linear(args.hidden_size, int(space.n)), gain=0.01)

    def images(self, obs: Tensor) -> Tensor:
        """Bytes as the environment gives them, to [batch, frames × colours, height, width] from 0 to 1."""
        return obs.reshape(-1, *self.shape).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actor(self.encoder(self.images(obs))).argmax(1) + self.first_action


def sample(logits: Tensor) -> Tensor:
    return (logits - (-torch.rand_like(logits).clamp(min=1e-20).log()).log()).argmax(1)  # the Gumbel-max trick


def log_prob_and_entropy(logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.T.log_softmax(0)  # softmaxes over a short last axis are slow
    chosen = action == torch.arange(len(log_probs), device=action.device)[:, None]
    return (log_probs * chosen).sum(0), -(log_probs.exp() * log_probs).sum(0)


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates. Every tensor is [steps, environments]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap. Both stop the sum.
    advantage = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    carry = gamma * gae_lambda * ~done
    # advantage[t] += carry[t] * advantage[t + 1] from the end, in log2(steps) passes that each double the reach.
    for doubling in range((len(reward) - 1).bit_length()):
        shift = (0, 0, -(2**doubling), 2**doubling)
        advantage = advantage + carry * nn.functional.pad(advantage, shift)
        carry = carry * nn.functional.pad(carry, shift)
    return advantage


def policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage).mean()


def drac_loss(logits: Tensor, value: Tensor, augmented_logits: Tensor, augmented_value: Tensor) -> Tensor:
    """The divergence of the policy and the squared change of the value. Those of the real images are the targets."""
    log_probs = logits.detach().log_softmax(1)
    divergence = (log_probs.exp() * (log_probs - augmented_logits.log_softmax(1))).sum(1)
    return (divergence + (augmented_value - value.detach()).square()).mean()


def clip_gradients(gradients: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, scaled down together if their joint norm is too large, and that norm."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    scale = max_norm / norm.clamp(min=max_norm) if max_norm else 1.0
    return [gradient * scale for gradient in gradients], norm


def main(args: Args) -> dict[str, Any]:
    batch_size = args.num_envs * args.num_steps
    run = Run(args, __file__)
    env_kwargs = {**(BUILT_IN_PIXELS if "pixels" in gpu_envs.default_kwargs(args.env_id) else {}), **args.env_kwargs}
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **env_kwargs)
    if env.agents is not None:
        raise RunError(f"This script trains one agent, and {args.env_id} has {len(env.agents)}: use mappo_gpu.")
    obs = env.reset(seed=args.seed, options={"stagger": True})[0]
    if "action_mask" in env.info_shapes:
        raise RunError(f"{args.env_id} has action masks: use ppo_rnn_gpu, or --env-kwargs action_masks=False.")
    if args.life_ends_episode and "life_lost" not in env.info_shapes:
        raise RunError(f"{args.env_id} does not tell of lives, as envpool's Atari does: add --no-life-ends-episode.")

    policy = Policy(env, args).to(run.device)
    critic = initialised(nn.Linear(args.hidden_size, 1), gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    return_moments = RunningMoments(1).to(run.device)
    returns = torch.zeros(args.num_envs, device=run.device)  # discounted, of each episode so far

    number, flag = torch.zeros_like(returns), returns.bool()
    example = {"obs": obs, "action": number.long(), "log_prob": number, "value": number, "reward": number}
    example |= {"final_value": number, "terminated": flag, "done": flag}
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    advantages = torch.zeros_like(rollout["reward"])

    def logits_and_value(images: Tensor) -> tuple[Tensor, Tensor]:
        with run.autocast():
            hidden = policy.encoder(images.contiguous(memory_format=torch.channels_last))
        return policy.actor(hidden.float()), critic(hidden.float()).squeeze(1)

    @torch.no_grad()
    def collect() -> None:
        logits, value = logits_and_value(policy.images(obs))
        action = sample(logits)
        next_obs, reward, terminated, truncated, info = env.step(action + policy.first_action)
        reward = torch.where(reward.isfinite(), reward.sign(), reward) if args.clip_reward else reward
        terminated = terminated | info["life_lost"] if args.life_ends_episode else terminated
        # Only a time limit needs this value. Looking for one is free only where the simulator is on the host anyway.
        final_value = number
        if env.capturable or truncated.any():
            final_value = logits_and_value(policy.images(info["final_obs"]))[1]
        ends = {"final_value": final_value, "terminated": terminated, "done": terminated | truncated}
        return_moments.update(returns.mul_(args.gamma).add_(reward))
        returns.masked_fill_(ends["done"], 0.0)
        log_prob = log_prob_and_entropy(logits, action)[0]
        rollout.add(obs=obs, action=action, log_prob=log_prob, value=value, reward=reward.float(), **ends)
        obs.copy_(next_obs)

    @torch.no_grad()
    def prepare() -> None:
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        value, terminated, done = rollout["value"], rollout["terminated"], rollout["done"]
        following = torch.cat([value[1:], logits_and_value(policy.images(obs))[1][None]])
        next_value = torch.where(done, rollout["final_value"], following)
        advantages.copy_(gae(reward, value, next_value, terminated, done, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch("obs", "action", "log_prob", "value", advantage=advantages)
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        images = policy.images(batch["obs"])
        logits, value = logits_and_value(images)
        log_prob, entropy = log_prob_and_entropy(logits, batch["action"])
        log_ratio = log_prob - batch["log_prob"]
        actor_loss = policy_loss(log_ratio.exp(), advantage, args.clip_coef)
        critic_loss = 0.5 * (value - batch["value"] - batch["advantage"]).square().mean()
        loss, logged = actor_loss - args.ent_coef * entropy.mean() + args.vf_coef * critic_loss, {}
        if args.augment:  # the ratio above stays that of the real images, or it would not be PPO's
            drac = drac_loss(logits, value, *logits_and_value(augmented(images, args.augmentation, policy.colours)))
            loss, logged = loss + args.augment_coef * drac, {"losses/drac_loss": drac.detach()}
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        with torch.no_grad():
            return logged | {
                "losses/value_loss": critic_loss.detach(),
                "losses/policy_loss": actor_loss.detach(),
                "losses/entropy": entropy.mean(),
                "losses/approx_kl": (log_ratio.exp() - 1 - log_ratio).mean(),
                "losses/clipfrac": ((log_ratio.exp() - 1).abs() > args.clip_coef).float().mean(),
                "losses/values": value.mean(),
                "losses/grad_norm": norm,
            }

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critic": critic, "optimizer": optimizer, "return_moments": return_moments}
    run.restore(env, obs, episode={"returns": returns}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += batch_size
            run.watch({"reward": rollout["reward"]}, steps=args.num_steps)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
