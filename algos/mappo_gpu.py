"""MAPPO: PPO for several agents, with a policy for each team and critics that see everyone.

Yu et al., "The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games" (2021), arXiv:2103.01955.
With --no-central-critic each critic sees only its own agent, which is IPPO (de Witt et al., 2020, arXiv:2011.09533).

Unlike the paper's, the networks are feed-forward, rewards are normalised rather than values, and where the environment
gives no state, a critic takes the mean embedding of each team, so that its cost is linear in the agents.

    python mappo_gpu.py --env-id tag_grid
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
    env_id: str = "simple_spread"
    """a multi-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 1_024_000
    """environment steps, summed over environments but not over agents; the last rollout is always finished"""
    num_envs: int = 256
    """environments stepped together"""

    central_critic: bool = True
    """let critics see every agent (MAPPO), rather than their own alone (IPPO)"""
    learning_rate: float = 3e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.9
    """discount factor"""
    gae_lambda: float = 0.8
    """how far advantages rely on later rewards rather than on the critic"""
    num_steps: int = 16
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
    """largest norm of each team's gradient; 0 turns clipping off"""
    norm_reward: bool = True
    """divide each team's rewards by the running deviation of its discounted returns"""
    hidden_size: int = 64
    """width of the two hidden layers of every actor and critic"""

    precision: Literal["fp32", "tf32", "bf16", "auto"] = "fp32"
    """of the matrix products in critics; auto is bf16 where the hardware has it"""
    eval_episodes: int = 500
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_envs num_steps num_minibatches update_epochs clip_coef hidden_size",
            non_negative="learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma gae_lambda",
        )


PRESETS: dict[str, dict[str, Any]] = {
    "tag": {
        "env_id": "tag_continuous",
        "total_timesteps": 30_720,
        "num_envs": 16,
        "update_epochs": 2,
        "gamma": 0.97,
        "eval_episodes": 16,
    },
    "epidemic": {
        "env_id": "epidemic_economy",
        "env_kwargs": {"days_per_step": 10},
        "total_timesteps": 51_840,
        "num_envs": 32,
        "num_steps": 27,
        "update_epochs": 2,
        "gamma": 0.995,
        "gae_lambda": 0.9,
        "eval_episodes": 32,
    },
}


class Output(nn.Linear):
    """A last layer stays in float32 under bf16: rounded values would drown the small differences between actions."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32:
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), Output(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], FastTanh(), layers[1], FastTanh(), layers[2])


class Policy(nn.Module):
    """An actor for each team. Agents of one team that differ in their sizes count as separate teams."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        agents, space, size = env.agents, env.single_action_space, max(env.agents.action_sizes)
        kinds = list(zip(agents.teams, agents.obs_sizes, agents.action_sizes, strict=True))
        self.teams = nn.Buffer(torch.tensor([[float(own == kind) for kind in dict.fromkeys(kinds)] for own in kinds]))
        self.order = nn.Buffer(self.teams.argmax(1).argsort(stable=True))
        self.place, self.counts = nn.Buffer(self.order.argsort()), self.teams.sum(0).long().tolist()
        self.actors = nn.ModuleList(mlp(max(agents.obs_sizes), args.hidden_size, size, 0.01) for _ in self.counts)
        self.real = nn.Buffer(torch.arange(size) < torch.tensor(agents.action_sizes)[:, None])
        self.discrete = not isinstance(space, spaces.Box)
        self.log_stds = nn.ParameterList(torch.full((size,), -0.5) for _ in self.counts if not self.discrete)
        if isinstance(space, spaces.Box):
            self.low, self.high = nn.Buffer(torch.tensor(space.low)), nn.Buffer(torch.tensor(space.high))
        self.extra_inputs = {"action_mask": self.real} if "action_mask" in env.info_shapes else {}

    def by_team(self, networks: nn.ModuleList, x: Tensor, *shared: Tensor) -> Tensor:
        """Each team's network on its own agents' part of [batch, agents, inputs]."""
        if len(networks) == 1:
            return networks[0](x, *shared)
        parts = zip(networks, x.index_select(1, self.order).split(self.counts, dim=1), strict=True)
        return torch.cat([network(part, *shared) for network, part in parts], dim=1).index_select(1, self.place)

    def team_mean(self, x: Tensor, weight: Tensor) -> Tensor:
        """[batch, agents] to [teams]."""
        return (x * weight).sum(0) @ self.teams / (weight.sum(0) @ self.teams).clamp(min=1)

    def output(self, obs: Tensor, action_mask: Tensor | None) -> Tensor:
        """Logits, far below zero where an action is not allowed; or the means of continuous actions."""
        output = self.by_team(self.actors, obs)
        if action_mask is not None:
            output = output.masked_fill(~action_mask, -1e9)
        return output.masked_fill(~self.real, -1e9 if self.discrete else 0.0)

    def log_std(self) -> Tensor:
        return self.teams @ torch.stack(list(self.log_stds))

    def sample(self, output: Tensor) -> Tensor:
        if self.discrete:  # the Gumbel-max trick
            return (output - (-torch.rand_like(output).clamp(min=1e-20).log()).log()).argmax(2)
        return output + self.log_std().exp() * torch.randn_like(output)

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each [batch, agents]."""
        if self.discrete:
            log_probs = output.flatten(0, 1).T.log_softmax(0)  # softmaxes over a short last axis are slow
            chosen = action.flatten() == torch.arange(len(log_probs), device=action.device)[:, None]
            return (log_probs * chosen).sum(0).view_as(action), -(log_probs.exp() * log_probs).sum(0).view_as(action)
        log_scale = self.log_std() + 0.5 * math.log(2 * math.pi)
        log_probs = -0.5 * ((action - output) * (-self.log_std()).exp()).square() - log_scale
        return (log_probs * self.real).sum(2), ((log_scale + 0.5) * self.real).sum(1).expand(len(action), -1)

    def to_env(self, action: Tensor) -> Tensor:
        """A continuous action is clipped to −1 to 1, and that is stretched over its bounds."""
        if self.discrete:
            return action
        return torch.lerp(self.low, self.high, (action.clamp(-1, 1).to(self.low.dtype) + 1) / 2)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        output = self.output(obs.float(), action_mask)
        return self.to_env(output.argmax(2) if self.discrete else output)


class Critic(nn.Module):
    """The values of one team's agents. A central critic adds the state, or each team's mean embedding, to their own."""

    def __init__(self, obs_size: int, hidden: int, shares: Tensor, state_size: int, central: bool) -> None:
        super().__init__()
        self.own, self.shares = mlp(obs_size, hidden, 1, output_gain=1.0), nn.Buffer(shares)
        self.embed = nn.Sequential(nn.Linear(state_size or obs_size, hidden), FastTanh()) if central else None
        self.context = nn.Linear(hidden * (1 if state_size else len(shares)), hidden) if central else None

    def forward(self, obs: Tensor, world: Tensor) -> Tensor:
        """`world` is the state [batch, state], or else everyone's observation [batch, agents, obs]."""
        if self.embed is None or self.context is None:
            return self.own(obs)
        summary = self.embed(world) if world.dim() == 2 else (self.shares @ self.embed(world)).flatten(1)
        return self.own[3:](self.own[:3](obs) + self.context(summary)[:, None])


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates. Every tensor is [steps, environments, agents or 1]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap. Both stop the sum.
    advantage = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    carry = gamma * gae_lambda * ~done
    # advantage[t] += carry[t] * advantage[t + 1] from the end, in log2(steps) passes that each double the reach.
    for doubling in range((len(reward) - 1).bit_length()):
        shift = (0, 0, 0, 0, -(2**doubling), 2**doubling)
        advantage = advantage + carry * nn.functional.pad(advantage, shift)
        carry = carry * nn.functional.pad(carry, shift)
    return advantage


def clipped_objective(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage)


def clip_gradients(gradients: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, scaled down together if their joint norm is too large, and that norm."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    scale = max_norm / norm.clamp(min=max_norm) if max_norm else 1.0
    return [gradient * scale for gradient in gradients], norm


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__, distributed=True)
    ranks = run.ranks  # under torchrun; a process that is alone has the whole share, and exchanges nothing
    env = gpu_envs.make(args.env_id, ranks.share("num_envs"), run.device, **args.env_kwargs)
    if env.agents is None:
        raise RunError(f"MAPPO needs a multi-agent environment, and {args.env_id} has a single agent: use ppo_gpu.")
    if isinstance(env.single_action_space, spaces.Box) and not env.single_action_space.is_bounded():
        raise RunError(f"MAPPO needs bounded actions, and {args.env_id} has {env.single_action_space}.")
    obs, info = env.reset(seed=ranks.seed, options={"stagger": True})
    carried: dict[str, Tensor] = {name: info[name] for name in ("state", "alive", "action_mask") if name in info}

    def view(obs: Tensor, info: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        """What the networks take. The dead see zeros, and their critic goes on, to credit any later reward."""
        seen = {name: info[prefix + name] for name in carried}
        seen["obs"] = torch.where(seen["alive"][..., None], obs.float(), 0.0) if "alive" in seen else obs.float()
        return seen

    policy = Policy(env, args).to(run.device)
    teams, state_size = policy.teams, math.prod(env.info_shapes.get("state", [0]))
    sizes = (obs.shape[2], args.hidden_size, (teams / teams.sum(0)).T, state_size, args.central_critic)
    critics = nn.ModuleList(Critic(*sizes) for _ in policy.counts).to(run.device)
    team_weights = [
        [*actor.parameters(), *critic.parameters(), *list(policy.log_stds)[team : team + 1]]
        for team, (actor, critic) in enumerate(zip(policy.actors, critics, strict=True))
    ]
    optimizer = Adam([weight for team in team_weights for weight in team], args.learning_rate, eps=1e-5)
    returns = torch.zeros(obs.shape[:2], device=run.device)  # discounted, of each episode so far
    moments = torch.zeros(3, len(env.agents), dtype=torch.float64, device=run.device)  # their count, sum and squares

    def value_of(seen: dict[str, Tensor]) -> Tensor:
        world = seen["state"].float().flatten(1) if state_size else seen["obs"]
        with run.autocast():
            return policy.by_team(critics, seen["obs"], world).squeeze(2)

    seen, number, flag = view(obs, carried), torch.zeros_like(returns), returns[:, :1].bool()
    example = {**seen, "action": policy.sample(policy.output(seen["obs"], None)).detach(), "log_prob": number}
    example |= {"reward": number, "next_value": number, "terminated": flag, "done": flag}
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        seen = view(obs, carried)
        output = policy.output(seen["obs"], seen.get("action_mask"))
        action = policy.sample(output)
        next_obs, reward, terminated, truncated, info = env.step(policy.to_env(action))
        ends = {"terminated": terminated[:, None], "done": (terminated | truncated)[:, None]}
        log_prob = policy.log_prob_and_entropy(output, action)[0]
        next_value = value_of(view(info["final_obs"], info, "final_"))
        rollout.add(**seen, action=action, log_prob=log_prob, reward=reward.float(), next_value=next_value, **ends)
        so_far = returns.mul_(args.gamma).add_(reward).double()
        moments.add_(torch.stack([torch.ones_like(so_far), so_far, so_far * so_far]).sum(1))
        returns.masked_fill_(ends["done"], 0.0)
        obs.copy_(next_obs)
        for name, value in carried.items():
            value.copy_(info[name])

    @torch.no_grad()
    def prepare() -> None:
        reward = rollout["reward"]
        if args.norm_reward:
            count, total, squares = ranks.average([moments])[0] @ teams.double()
            variance = (squares / count - (total / count).square()).clamp(min=1e-8)
            reward = (reward * (teams @ variance.rsqrt().float())).clamp(-10, 10)
        value = value_of({name: rollout[name].flatten(0, 1) for name in seen}).view_as(reward)
        ends = rollout["terminated"], rollout["done"]
        values.copy_(value)
        advantages.copy_(gae(reward, value, rollout["next_value"], *ends, args.gamma, args.gae_lambda))

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch(*seen, "action", "log_prob", value=values, advantage=advantages)
        everyone = torch.ones_like(batch["value"])
        acting = batch["alive"].float() if "alive" in batch else everyone
        joined, all_acting = ranks.join(batch["advantage"]), ranks.join(acting)
        centre = teams @ policy.team_mean(joined, all_acting)
        variance = teams @ policy.team_mean((joined - centre).square(), all_acting)
        advantage = (batch["advantage"] - centre) * (variance + 1e-12).rsqrt()

        output = policy.output(batch["obs"], batch.get("action_mask"))
        log_prob, entropy = policy.log_prob_and_entropy(output, batch["action"])
        log_ratio, value = (log_prob - batch["log_prob"]) * acting, value_of(batch)
        actor_loss = -policy.team_mean(clipped_objective(log_ratio.exp(), advantage, args.clip_coef), acting)
        critic_loss = 0.5 * policy.team_mean((value - batch["value"] - batch["advantage"]).square(), everyone)
        entropy = policy.team_mean(entropy, acting)

        # A rank counts by the agents that it has alive.
        share = ranks.count * (acting.sum(0) @ teams) / (all_acting.sum(0) @ teams).clamp(min=1)
        losses = share * (actor_loss - args.ent_coef * entropy) + args.vf_coef * critic_loss
        # No weight belongs to two teams, so the gradient of the sum is each team's gradient of its own loss.
        gradients = ranks.average(optimizer.gradients(losses.sum()))
        size = len(team_weights[0])
        clipped = [clip_gradients(gradients[i : i + size], args.max_grad_norm) for i in range(0, len(gradients), size)]
        optimizer.step([gradient for team, _ in clipped for gradient in team])
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": policy.team_mean(log_ratio.exp() - 1 - log_ratio, acting).detach(),
            "losses/clipfrac": policy.team_mean(((log_ratio.exp() - 1).abs() > args.clip_coef).float(), acting),
            "losses/values": value.detach(),
            "losses/grad_norm": torch.stack([norm for _, norm in clipped]),
        }

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts = {"critics": critics, "optimizer": optimizer, "moments": moments}
    run.restore(env, obs, info=carried, episode={"returns": returns}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += args.num_envs * args.num_steps
            watched = {"observation": "obs", "action": "action", "value of the next observation": "next_value"}
            watched["reward"] = "reward"
            run.watch({label: rollout[name] for label, name in watched.items()}, steps=args.num_steps)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
