"""PPO with a bonus for novelty, for tasks whose reward is too rare to stumble on.

The bonuses, each with its paper, are in gpu_algos.parts.

Each is treated as in Burda et al., "Exploration by Random Network Distillation" (2018), arXiv:1810.12894: it has its
own normaliser, value head and discount, and its return runs on across episodes. Unlike the papers, the networks are
small, and the bonus fades out over the run. With --encoder, every network has convolutions of its own for images.

    python ppo_explore_gpu.py --preset maze --bonus e3b
"""

from dataclasses import dataclass, field
from typing import Any

if __name__ == "__main__":
    import gpu_algos.startup  # noqa: F401 (for signals that come while torch is imported)

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos.parts import Augmenter, Inputs, check_parts, find_part, inputs_of
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, ImageLayout, ImageReader, Run, RunArgs, RunError, Supports, check_flags, launch
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, clip_gradients, join


@dataclass
class Args(RunArgs):
    env_id: str = "MountainCar-v0"
    """a single-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 2_048_000
    """environment steps, summed over environments; the last rollout is always finished"""
    num_envs: int = 128
    """environments stepped together"""

    bonus: str = "rnd"
    """rnd, icm, re3, e3b, pseudo-counts, ngu, ride, disagreement, girm, rise, revd, or my_file.py:MyPart"""
    bonus_coef: float = 1.0
    """weight of the bonus's advantage beside the reward's"""
    bonus_fraction: float = 0.4
    """fraction of the run over which --bonus-coef decays to 0; 0 keeps it constant"""
    bonus_gamma: float = 0.99
    """discount factor of the bonus"""
    learning_rate: float = 5e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.98
    """λ of generalised advantage estimation (GAE)"""
    num_steps: int = 32
    """steps of each environment in a rollout"""
    num_minibatches: int = 4
    """minibatches in each epoch"""
    update_epochs: int = 4
    """epochs over each rollout"""
    clip_coef: float = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    hidden_size: int = 64
    """width of the two hidden layers of every network"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    initial_log_std: float = 0.0
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    encoder: str | None = None
    """the network for images, which are flattened without it: nature, impala, drq or my_file.py:MyPart"""
    channels: int = 16
    """channels of the encoder's first convolution"""
    image_layout: ImageLayout = "auto"
    """the order of an image's axes, if its shape is ambiguous: Frames, Colours, Height and Width"""
    augmentation: str | None = None
    """adds DrAC's regularisers: shift, crop and others for images, noise or amplitude, or my_file.py:MyPart"""
    augment_coef: float = 0.1
    """weight of DrAC's regularisers"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_steps num_minibatches update_epochs clip_coef hidden_size channels",
            non_negative="bonus_coef augment_coef learning_rate ent_coef vf_coef max_grad_norm",
            fractions="bonus_fraction bonus_gamma gamma gae_lambda",
        )
        if self.norm_adv and self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("--norm-adv needs minibatches of 2 or more: lower --num-minibatches, or add --no-norm-adv.")
        check_parts(self)


PRESETS: dict[str, dict[str, Any]] = {
    "maze": {
        "env_id": "key_maze",
        "num_envs": 256,
        "bonus_fraction": 0.8,
        "bonus_gamma": 0.95,
        "learning_rate": 2e-3,
        "gae_lambda": 0.95,
        "update_epochs": 2,
        "ent_coef": 0.05,
    },
    "minigrid": {
        "env_id": "envpool:MiniGrid-KeyCorridorS3R3-v0",
        "bonus": "e3b",
        "bonus_fraction": 0.8,
        "bonus_gamma": 0.95,
        "learning_rate": 2e-3,
        "gae_lambda": 0.95,
        "update_epochs": 2,
        "num_minibatches": 8,
        "eval_interval": 0,
    },
}
SUPPORTS = Supports(
    actions=(spaces.Discrete, spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True, optional_images=True
)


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

    def standardise(self, rows: Tensor, learn: bool) -> Tensor:
        rows = rows.reshape(-1, len(self.mean))
        if learn:
            self.update(rows)
        return self.scale(rows.double() - self.mean)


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

    def see(self, obs: Tensor, learn_moments: bool = False) -> dict[str, Tensor]:
        """Any images' bytes as `obs`, and any other numbers as `vector`. `reader.rows` makes inputs of them."""
        seen = self.reader.split(obs)
        if self.obs_moments:
            seen["vector"] = self.obs_moments.standardise(seen["vector"], learn_moments)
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


def main(args: Args) -> dict[str, Any]:
    batch_size = args.num_envs * args.num_steps
    run = Run(args, __file__, product_size=batch_size / args.num_minibatches * args.hidden_size**2)
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    obs, info = env.reset(seed=args.seed, options={"stagger": True})
    SUPPORTS.check(env, args.env_id, lacks_encoder=not args.encoder)

    policy, state_size = Policy(env, args).to(run.device), gpu_envs.state_size(env)
    # The critic has a head for the reward, and one for the bonus.
    critic = network(policy.inputs.plus(state_size), args.hidden_size, 2, output_gain=1.0).to(run.device)
    bonus = find_part("bonus", args.bonus)(policy.inputs, policy.actions.size, args.num_envs, args.hidden_size)
    bonus, rows_of = bonus.to(run.device), policy.reader.rows
    augment = Augmenter(args.augmentation, policy.reader, obs) if args.augmentation else None
    own_weights, bonus_weights = [*policy.parameters(), *critic.parameters()], list(bonus.parameters())
    optimizer = Adam([w for w in own_weights + bonus_weights if w.requires_grad], args.learning_rate, eps=1e-5)
    return_moments, bonus_moments = RunningMoments(1).to(run.device), RunningMoments(1).to(run.device)
    state_moments = RunningMoments(state_size).to(run.device) if state_size else None
    returns, bonus_returns = (torch.zeros(args.num_envs, device=run.device) for _ in range(2))  # discounted, so far
    bonus_coef = torch.tensor(args.bonus_coef, device=run.device)
    masks = {name: info[name] for name in policy.extra_inputs}
    carried = masks | ({"state": info["state"]} if state_size else {})

    def see(obs: Tensor, state: Any, learn_moments: bool = False, prefix: str = "") -> dict[str, Tensor]:
        """What the policy sees, and any privileged readings, which are the critic's alone."""
        privileged = {"state": state_moments.standardise(state, learn_moments)} if state_moments else {}
        return {prefix + name: value for name, value in (policy.see(obs, learn_moments) | privileged).items()}

    def value_of(seen: dict[str, Tensor], prefix: str = "") -> Tensor:
        return critic(join(rows_of(seen, prefix), seen.get(f"{prefix}state")))

    observed = see(obs, info.get("state")) | see(obs, info.get("state"), prefix="next_")
    example = {**observed, "action": policy.distribution(rows_of(observed)).mode.detach(), **masks}
    example |= dict.fromkeys(["log_prob", "reward", "bonus"], returns)
    example |= dict.fromkeys(["terminated", "done"], returns.bool())
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    advantages = torch.zeros_like(rollout["reward"])
    values, targets = (returns.new_zeros(args.num_steps, args.num_envs, 2) for _ in range(2))

    @torch.no_grad()
    def collect() -> None:
        seen = see(obs, carried.get("state"), learn_moments=True)
        rows = rows_of(seen)
        with run.autocast():
            distribution = policy.distribution(rows, **masks)
        action = distribution.sample()
        choice = {**seen, "action": action, "log_prob": distribution.log_prob(action).sum(1), **masks}
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        final, done = see(info["final_obs"], info.get("final_state"), prefix="next_"), terminated | truncated
        novelty = bonus.reward(rows, action.view(-1, *policy.actions.shape), rows_of(final, "next_"), done)
        outcome = {"reward": reward.float(), "bonus": novelty, **final}
        rollout.add(**choice, **outcome, terminated=terminated, done=done)
        return_moments.update(returns.mul_(args.gamma).add_(reward))
        returns.masked_fill_(done, 0.0)
        bonus_moments.update(bonus_returns.mul_(args.bonus_gamma).add_(novelty))
        obs.copy_(next_obs)
        for name, value in carried.items():
            value.copy_(info[name])

    @torch.no_grad()
    def prepare() -> dict[str, Tensor]:
        steps = {name: rollout[name].flatten(0, 1) for name in observed}
        with run.autocast():
            value, next_value = value_of(steps).view_as(values), value_of(steps, "next_").view_as(values)
            last_value = value_of(see(obs, carried.get("state")))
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
        batch = rollout.minibatch(*observed, "action", "log_prob", *masks, **derived)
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

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critic": critic, "bonus": bonus, "optimizer": optimizer, "bonus_returns": bonus_returns}
    parts |= {"return_moments": return_moments, "bonus_moments": bonus_moments}
    parts |= {"state_moments": state_moments} if state_moments else {}
    run.restore(env, obs, info=carried, episode={"returns": returns}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            if args.bonus_fraction:
                bonus_coef.fill_(args.bonus_coef * max(0, 1 - run.step / args.total_timesteps / args.bonus_fraction))
            collect_fast()
            run.step += batch_size
            run.watch_rollout(rollout)
            run.log(prepare_fast())
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
