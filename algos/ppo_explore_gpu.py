"""PPO with a bonus for novelty, for tasks whose reward is too rare to stumble on.

rnd: Burda et al., "Exploration by Random Network Distillation" (2018), arXiv:1810.12894.
icm: Pathak et al., "Curiosity-driven Exploration by Self-supervised Prediction" (2017), arXiv:1705.05363.
re3: Seo et al., "State Entropy Maximization with Random Encoders for Efficient Exploration" (2021), arXiv:2102.09430.
e3b: Henaff et al., "Exploration via Elliptical Episodic Bonuses" (2022), arXiv:2210.05805.

Every bonus is treated as RND's is: it has its own normaliser, value head and discount, and its return runs on across
episodes. Unlike the papers, the networks are small and take vectors, and the bonus fades out over the run.

    python ppo_explore_gpu.py --preset maze --bonus e3b
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, FastTanh, Run, RunArgs, RunError, check_flags, launch


@dataclass
class Args(RunArgs):
    env_id: str = "MountainCar-v0"
    """a single-agent environment with Discrete actions"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 2_048_000
    """environment steps, summed over environments; the last rollout is always finished"""
    num_envs: int = 128
    """environments stepped together"""

    bonus: str = "rnd"
    """a name in BONUSES: rnd, icm, re3 or e3b"""
    bonus_coef: float = 1.0
    """weight of the bonus's advantage beside the reward's"""
    bonus_fraction: float = 0.4
    """the share of the run over which that weight falls to 0; 0 keeps it"""
    bonus_gamma: float = 0.99
    """discount factor of the bonus"""
    learning_rate: float = 5e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.98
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
    hidden_size: int = 64
    """width of the two hidden layers of every network"""

    precision: Literal["fp32", "tf32", "bf16", "auto"] = "fp32"
    """of the critic's hidden layers; auto is bf16 where the hardware has it"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_envs num_steps num_minibatches update_epochs clip_coef hidden_size",
            non_negative="bonus_coef learning_rate ent_coef vf_coef max_grad_norm",
            fractions="bonus_fraction bonus_gamma gamma gae_lambda",
        )
        if self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise RunError("One transition has no deviation: lower --num-minibatches.")
        if self.bonus not in BONUSES:
            raise RunError(f"--bonus must be one of {', '.join(BONUSES)}, not {self.bonus!r}.")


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
}
EMBEDDING = 32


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


def mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], FastTanh(), layers[1], FastTanh(), layers[2])


# A bonus has two methods, over normalised observations [batch, obs]. `reward` gets one step of every environment, and
# gives [environments]. `loss` gets a minibatch, and gives a number that trains the parameters that require gradients.


class RND(nn.Module):
    """How badly one network predicts another, random one."""

    def __init__(self, obs_size: int, choices: int, num_envs: int, hidden: int) -> None:
        super().__init__()
        self.target = mlp(obs_size, hidden, EMBEDDING, output_gain=1.0).requires_grad_(False)
        self.predictor = mlp(obs_size, hidden, EMBEDDING, output_gain=1.0)

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor) -> Tensor:
        return (self.predictor(next_obs) - self.target(next_obs)).square().mean(1)

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return (self.predictor(next_obs) - self.target(next_obs)).square().mean()


class ICM(nn.Module):
    """How badly the next embedding is predicted, in an embedding that learns to tell the action."""

    def __init__(self, obs_size: int, choices: int, num_envs: int, hidden: int) -> None:
        super().__init__()
        self.encoder, self.one_hot = mlp(obs_size, hidden, EMBEDDING, output_gain=1.0), nn.Buffer(torch.eye(choices))
        self.inverse = mlp(2 * EMBEDDING, hidden, choices, output_gain=0.01)
        self.dynamics = mlp(EMBEDDING + choices, hidden, EMBEDDING, output_gain=1.0)

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor) -> Tensor:
        predicted = self.dynamics(torch.cat([self.encoder(obs), self.one_hot[action]], dim=1))
        return (predicted - self.encoder(next_obs)).square().mean(1)

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        before, after = self.encoder(obs), self.encoder(next_obs)
        told = log_prob_and_entropy(self.inverse(torch.cat([before, after], dim=1)), action)[0]
        predicted = self.dynamics(torch.cat([before.detach(), self.one_hot[action]], dim=1))
        return (predicted - after.detach()).square().mean() - told.mean()


class RE3(nn.Module):
    """The distance to the third nearest of 1,024 recent states, in a random embedding."""

    def __init__(self, obs_size: int, choices: int, num_envs: int, hidden: int) -> None:
        super().__init__()
        self.encoder = mlp(obs_size, hidden, EMBEDDING, output_gain=1.0).requires_grad_(False)
        self.memory = nn.Buffer(torch.zeros(1024, EMBEDDING))

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor) -> Tensor:
        here = self.encoder(next_obs)
        squares = torch.addmm(self.memory.square().sum(1), here, self.memory.T, alpha=-2)
        third = squares.topk(3, largest=False).values[:, 2] + here.square().sum(1)
        # Only a few enter at each step, so that the memory spans many steps.
        entering = here[torch.randint(len(here), (min(len(here), 8),), device=here.device)]
        self.memory.copy_(torch.cat([self.memory[len(entering) :], entering]))
        return third.clamp(min=0).sqrt().log1p()

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return obs.new_zeros(())


class E3B(nn.Module):
    """How far the embedding lies outside the ellipse of this episode's earlier ones. It learns to tell the action."""

    def __init__(self, obs_size: int, choices: int, num_envs: int, hidden: int) -> None:
        super().__init__()
        self.encoder = mlp(obs_size, hidden, EMBEDDING, output_gain=1.0)
        self.inverse = mlp(2 * EMBEDDING, hidden, choices, output_gain=0.01)
        self.empty = nn.Buffer(torch.eye(EMBEDDING) / 0.1)  # the inverse of a ridge of 0.1
        self.precision = nn.Buffer(self.empty.repeat(num_envs, 1, 1))

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor) -> Tensor:
        here = nn.functional.normalize(self.encoder(next_obs), dim=1)
        pull = (self.precision * here[:, None]).sum(2)
        bonus = (pull * here).sum(1)
        updated = self.precision - pull[:, :, None] * (pull / (1 + bonus[:, None]))[:, None]  # Sherman and Morrison
        self.precision.copy_(torch.where(done[:, None, None], self.empty, updated))
        return bonus

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        logits = self.inverse(torch.cat([self.encoder(obs), self.encoder(next_obs)], dim=1))
        return -log_prob_and_entropy(logits, action)[0].mean()


BONUSES: dict[str, Any] = {"rnd": RND, "icm": ICM, "re3": RE3, "e3b": E3B}


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        space = env.single_action_space
        if not isinstance(space, spaces.Discrete):
            raise RunError(f"This script needs Discrete actions, not {space}.")
        self.choices, self.first_action = int(space.n), int(space.start)
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size)
        self.actor = mlp(self.obs_size, args.hidden_size, self.choices, output_gain=0.01)

    def features(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        if learn_moments:
            self.obs_moments.update(obs)
        return self.obs_moments.scale(obs.double() - self.obs_moments.mean)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actor(self.features(obs)).argmax(1) + self.first_action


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


def clip_gradients(gradients: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, scaled down together if their joint norm is too large, and that norm."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    scale = max_norm / norm.clamp(min=max_norm) if max_norm else 1.0
    return [gradient * scale for gradient in gradients], norm


def main(args: Args) -> dict[str, Any]:
    batch_size = args.num_envs * args.num_steps
    product_size = batch_size / args.num_minibatches * args.hidden_size**2
    run = Run(args, __file__, product_size=product_size)
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    if env.agents is not None:
        raise RunError(f"This script trains one agent, and {args.env_id} has {len(env.agents)}: use mappo_gpu.")
    obs = env.reset(seed=args.seed, options={"stagger": True})[0]
    if "action_mask" in env.info_shapes:
        raise RunError(f"{args.env_id} has action masks: use ppo_rnn_gpu, or --env-kwargs action_masks=False.")

    policy = Policy(env, args).to(run.device)
    critic = mlp(policy.obs_size, args.hidden_size, 2, output_gain=1.0).to(run.device)  # of the reward and the bonus
    bonus = BONUSES[args.bonus](policy.obs_size, policy.choices, args.num_envs, args.hidden_size).to(run.device)
    own_weights, bonus_weights = [*policy.parameters(), *critic.parameters()], list(bonus.parameters())
    optimizer = Adam([w for w in own_weights + bonus_weights if w.requires_grad], args.learning_rate, eps=1e-5)
    return_moments, bonus_moments = RunningMoments(1).to(run.device), RunningMoments(1).to(run.device)
    returns, bonus_returns = (torch.zeros(args.num_envs, device=run.device) for _ in range(2))  # discounted, so far
    bonus_coef = torch.tensor(args.bonus_coef, device=run.device)

    features, number, flag = policy.features(obs), torch.zeros_like(returns), returns.bool()
    example = {"obs": features, "action": number.long(), "log_prob": number, "reward": number, "bonus": number}
    example |= {"next_obs": features, "terminated": flag, "done": flag}
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    advantages, targets = torch.zeros_like(rollout["reward"]), number.new_zeros(args.num_steps, args.num_envs, 2)

    def values_of(features: Tensor) -> Tensor:
        """The last layer stays in float32: rounded values would drown small advantages."""
        with run.autocast():
            hidden = critic[:-1](features)
        return critic[-1](hidden.float())

    @torch.no_grad()
    def collect() -> None:
        features = policy.features(obs, learn_moments=True)
        logits = policy.actor(features)
        action = sample(logits)
        next_obs, reward, terminated, truncated, info = env.step(action + policy.first_action)
        reward, done, next_features = reward.float(), terminated | truncated, policy.features(info["final_obs"])
        novelty = bonus.reward(features, action, next_features, done)
        return_moments.update(returns.mul_(args.gamma).add_(reward))
        bonus_moments.update(bonus_returns.mul_(args.bonus_gamma).add_(novelty))
        returns.masked_fill_(done, 0.0)
        outcome = {"reward": reward, "bonus": novelty, "next_obs": next_features, "terminated": terminated}
        rollout.add(obs=features, action=action, log_prob=log_prob_and_entropy(logits, action)[0], **outcome, done=done)
        obs.copy_(next_obs)

    @torch.no_grad()
    def prepare() -> dict[str, Tensor]:
        value, next_value = values_of(rollout["obs"]), values_of(rollout["next_obs"])[..., 0]
        reward, ends = return_moments.scale(rollout["reward"]), (rollout["terminated"], rollout["done"])
        for_reward = gae(reward, value[..., 0], next_value, *ends, args.gamma, args.gae_lambda)
        # No episode's end stops the bonus, or reaching the goal would forfeit it.
        next_value = torch.cat([value[1:], values_of(policy.features(obs))[None]])[..., 1]
        novelty, never = bonus_moments.scale(rollout["bonus"]), torch.zeros_like(rollout["done"])
        for_bonus = gae(novelty, value[..., 1], next_value, never, never, args.bonus_gamma, args.gae_lambda)
        advantages.copy_(for_reward + bonus_coef * for_bonus)
        targets.copy_(value + torch.stack([for_reward, for_bonus], dim=2))
        return {"charts/bonus": rollout["bonus"]}

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch("obs", "action", "log_prob", "next_obs", advantage=advantages, target=targets)
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        log_prob, entropy = log_prob_and_entropy(policy.actor(batch["obs"]), batch["action"])
        log_ratio, value = log_prob - batch["log_prob"], values_of(batch["obs"])
        actor_loss = policy_loss(log_ratio.exp(), advantage, args.clip_coef)
        critic_loss = 0.5 * (value - batch["target"]).square().sum(1).mean()
        # It learns from a quarter of each minibatch, so that novelty lasts long enough to be followed.
        bonus_loss = bonus.loss(*(batch[name][::4] for name in ("obs", "action", "next_obs")))
        loss = actor_loss - args.ent_coef * entropy.mean() + args.vf_coef * critic_loss + bonus_loss
        gradients = optimizer.gradients(loss)
        clipped, norm = clip_gradients(gradients[: len(own_weights)], args.max_grad_norm)
        optimizer.step(clipped + gradients[len(own_weights) :])
        with torch.no_grad():
            return {
                "losses/value_loss": critic_loss.detach(),
                "losses/policy_loss": actor_loss.detach(),
                "losses/bonus_loss": bonus_loss.detach(),
                "losses/entropy": entropy.mean(),
                "losses/approx_kl": (log_ratio.exp() - 1 - log_ratio).mean(),
                "losses/clipfrac": ((log_ratio.exp() - 1).abs() > args.clip_coef).float().mean(),
                "losses/values": (value[:, 0] * (return_moments.variance + 1e-8).sqrt().float()).mean(),
                "losses/grad_norm": norm,
            }

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critic": critic, "bonus": bonus, "optimizer": optimizer, "bonus_returns": bonus_returns}
    parts |= {"return_moments": return_moments, "bonus_moments": bonus_moments}
    run.restore(env, obs, episode={"returns": returns}, policy=policy, **parts)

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
            seen = {"observation": "obs", "action": "action", "next observation": "next_obs", "reward": "reward"}
            run.watch({label: rollout[name] for label, name in seen.items()}, steps=args.num_steps)
            run.log(prepare_fast())
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
