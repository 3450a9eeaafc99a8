"""DAAC: PPO with separate networks, whose actor also learns to predict its advantages.

Raileanu and Fergus, "Decoupling Value and Policy for Generalization in Reinforcement Learning" (2021),
arXiv:2102.10330. A value depends on how long the level is, and an advantage does not, so the actor's features learn
only the second. The critic takes more epochs than the actor.

--augmentation makes it DrDAAC, with the regularisers of DrAC (arXiv:2006.12862). The policy's is the exact divergence,
rather than its estimate from one sampled action. The defaults are sized for a CPU; `--preset original` has the paper's.

    python daac_gpu.py --env-kwargs pixels=True image_size=40 --augmentation shift
"""

from dataclasses import dataclass, field
from typing import Any

if __name__ == "__main__":
    import gpu_algos.startup  # noqa: F401 (for signals that come while torch is imported)

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos.parts import Augmenter, Inputs, as_vector, check_parts, inputs_of
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, ImageLayout, ImageReader, Run, RunArgs, RunError, Supports, check_flags, launch
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, clip_gradients, join


@dataclass
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment, with vectors or images"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 327_680
    """environment steps, summed over environments; the last rollout is always finished"""
    num_envs: int = 64
    """environments stepped together"""

    advantage_coef: float = 0.25
    """weight of the error of the actor's advantage head"""
    learning_rate: float = 2e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.97
    """discount factor"""
    gae_lambda: float = 0.95
    """λ of generalised advantage estimation (GAE)"""
    num_steps: int = 32
    """steps of each environment in a rollout"""
    num_minibatches: int = 8
    """minibatches in each epoch"""
    update_epochs: int = 1
    """the actor's epochs over each rollout"""
    value_epochs: int = 4
    """the critic's epochs over each rollout"""
    clip_coef: float = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    max_grad_norm: float = 0.5
    """largest norm of each update's gradient; 0 turns clipping off"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation; images are divided by 255 instead"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    initial_log_std: float = 0.0
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    hidden_size: int = 64
    """width of the two hidden layers of the actor and of the critic"""
    encoder: str | None = None
    """the network for images: nature unless it is impala, drq or my_file.py:MyPart"""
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
            positive="num_steps num_minibatches update_epochs value_epochs clip_coef hidden_size channels",
            non_negative="learning_rate ent_coef max_grad_norm augment_coef advantage_coef",
            fractions="gamma gae_lambda",
        )
        if self.norm_adv and self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("--norm-adv needs minibatches of 2 or more: lower --num-minibatches, or add --no-norm-adv.")
        check_parts(self)


PRESETS: dict[str, dict[str, Any]] = {
    "pendulum": {"env_id": "Pendulum-v1", "total_timesteps": 1_024_000, "gamma": 0.95},
    "original": {  # the paper's settings for Procgen, which go with --encoder impala
        "total_timesteps": 25_001_984,
        "num_steps": 256,
        "learning_rate": 5e-4,
        "anneal_lr": False,
        "gamma": 0.999,
        "ent_coef": 0.01,
        "hidden_size": 256,
        "value_epochs": 9,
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

    def see(self, obs: Tensor, learn_moments: bool = False) -> dict[str, Tensor]:
        """Any images' bytes as `obs`, and any other numbers as `vector`. `reader.rows` makes inputs of them."""
        seen = self.reader.split(obs)
        if self.obs_moments:
            seen["vector"] = self.obs_moments.standardise(seen["vector"], learn_moments)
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


def main(args: Args) -> dict[str, Any]:
    batch_size, hidden = args.num_envs * args.num_steps, args.hidden_size
    run = Run(args, __file__, product_size=batch_size / args.num_minibatches * hidden**2)
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    obs, info = env.reset(seed=args.seed, options={"stagger": True})
    SUPPORTS.check(env, args.env_id)

    policy, state_size = Policy(env, args).to(run.device), gpu_envs.state_size(env)
    critic = nn.Sequential(body(policy.inputs.plus(state_size), hidden), orthogonal(OutputLinear(hidden, 1), 1.0))
    critic, rows_of = critic.to(run.device), policy.reader.rows
    advantage_head = orthogonal(OutputLinear(hidden + policy.actions.size, 1), 1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *advantage_head.parameters()], args.learning_rate, eps=1e-5)
    critic_optimizer = Adam(critic.parameters(), args.learning_rate, eps=1e-5)
    augment = Augmenter(args.augmentation, policy.reader, obs) if args.augmentation else None
    return_moments = RunningMoments(1).to(run.device)
    state_moments = RunningMoments(state_size).to(run.device) if state_size else None
    returns = torch.zeros(args.num_envs, device=run.device)  # discounted, of each episode so far
    masks = {name: info[name] for name in policy.extra_inputs}
    carried = masks | ({"state": info["state"]} if state_size else {})

    def see(obs: Tensor, state: Any, learn_moments: bool = False) -> dict[str, Tensor]:
        """What the policy sees, and any privileged readings, which are the critic's alone."""
        privileged = {"state": state_moments.standardise(state, learn_moments)} if state_moments else {}
        return policy.see(obs, learn_moments) | privileged

    def act(seen: dict[str, Tensor], rows: Tensor) -> tuple[Any, Tensor]:
        """The actor's distribution, and its features."""
        with run.autocast():
            features = policy.body(rows)
            return policy.distribution(features, seen.get("action_mask")), features

    def value_of(seen: dict[str, Tensor], rows: Tensor) -> Tensor:
        with run.autocast():
            return critic(join(rows, seen.get("state"))).squeeze(1)

    observed = see(obs, info.get("state")) | masks
    example = {**observed, "action": act(observed, rows_of(observed))[0].mode.detach()}
    example |= dict.fromkeys(["log_prob", "value", "next_value", "reward"], returns)
    example |= dict.fromkeys(["terminated", "done"], returns.bool())
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    advantages, targets = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        seen = see(obs, carried.get("state"), learn_moments=True) | masks
        rows = rows_of(seen)
        distribution, value = act(seen, rows)[0], value_of(seen, rows)
        action = distribution.sample()
        choice = {**seen, "action": action, "log_prob": distribution.log_prob(action).sum(1), "value": value}
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        final, done = see(info["final_obs"], info.get("final_state")), terminated | truncated
        outcome = {"reward": reward.float(), "next_value": value_of(final, rows_of(final))}
        rollout.add(**choice, **outcome, terminated=terminated, done=done)
        return_moments.update(returns.mul_(args.gamma).add_(reward))
        returns.masked_fill_(done, 0.0)
        obs.copy_(next_obs)
        for name, entry in carried.items():
            entry.copy_(info[name])

    @torch.no_grad()
    def prepare() -> None:
        # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
        return_moments.variance.clamp_(min=(rollout["reward"].abs().mean() / 5).square())
        reward = return_moments.scale(rollout["reward"]) if args.norm_reward else rollout["reward"]
        ends = rollout["terminated"], rollout["done"]
        advantages.copy_(gae(reward, rollout["value"], rollout["next_value"], *ends, args.gamma, args.gae_lambda))
        targets.copy_(rollout["value"] + advantages)

    def update() -> dict[str, Tensor]:
        """One step of the actor."""
        batch = rollout.minibatch(*observed, "action", "log_prob", advantage=advantages)
        advantage, rows = batch["advantage"], rows_of(batch)
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        distribution, features = act(batch, rows)
        log_ratio = distribution.log_prob(batch["action"]).sum(1) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(1).mean()
        actor_loss = policy_loss(ratio, advantage, args.clip_coef)
        predicted = advantage_head(join(features, as_vector(batch["action"], policy.actions.size))).squeeze(1)
        advantage_loss = (predicted - advantage).square().mean()
        loss = actor_loss - args.ent_coef * entropy + args.advantage_coef * advantage_loss
        logged = {"losses/advantage_loss": advantage_loss.detach()}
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

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critic": critic, "optimizer": optimizer, "critic_optimizer": critic_optimizer}
    parts |= {"return_moments": return_moments, "advantage_head": advantage_head}
    parts |= {"state_moments": state_moments} if state_moments else {}
    run.restore(env, obs, info=carried, episode={"returns": returns}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, actor_epoch = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)
    critic_epoch = run.accelerate_and_log(update_critic, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            for each in (optimizer, critic_optimizer) if args.anneal_lr else ():
                each.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += batch_size
            run.watch_rollout(rollout)
            prepare_fast()
            for epoch in [actor_epoch] * args.update_epochs + [critic_epoch] * args.value_epochs:
                rollout.shuffle()
                epoch()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
