"""MAPPO: PPO for several agents, with a policy for each team and critics that see everyone.

Yu et al., "The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games" (2021), arXiv:2103.01955.
With --no-central-critic each critic sees only its own agent, which is IPPO (de Witt et al., 2020, arXiv:2011.09533).

The networks are feed-forward: mappo_rnn_gpu.py has memory. The paper's value normalisation, agent ids and shared
reward are flags. Where the environment gives no state, a critic takes the mean embedding of each team, so that its cost
is linear in the agents.

    python mappo_gpu.py --preset foraging
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

if __name__ == "__main__":
    import gpu_algos.startup  # noqa: F401 (for signals that come while torch is imported)

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, TeamCheck, check_flags, launch, warn_if_unscaled
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, clip_gradients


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
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.9
    """discount factor"""
    gae_lambda: float = 0.8
    """λ of generalised advantage estimation (GAE)"""
    num_steps: int = 16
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
    """largest norm of each team's gradient; 0 turns clipping off"""
    norm_reward: bool = True
    """divide each team's rewards by the running standard deviation of its discounted returns"""
    hidden_size: int = 64
    """width of the two hidden layers of every actor and critic"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    norm_adv: bool = True
    """standardise each team's advantages in each minibatch"""
    norm_obs: bool = False
    """standardise each agent's observations, and the critics' state, by their running mean and standard deviation"""
    initial_log_std: float = -0.5
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    norm_value: bool = False
    """value normalisation: critics learn returns standardised by each team's running moments, as in the paper"""
    share_reward: bool = False
    """train each agent on its team's mean reward, as in the paper; scores stay the environment's"""
    final_ent_coef: float | None = None
    """anneal --ent-coef linearly to this; below 0 it makes the policy deterministic, as the exported one is"""
    agent_ids: bool | None = None
    """add each agent's one-hot index to its observation; by default, if agents see the same or have different roles"""

    eval_episodes: int = 500
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_steps num_minibatches update_epochs clip_coef hidden_size",
            non_negative="learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma gae_lambda",
        )
        if math.isinf(self.final_ent_coef or 0):
            raise RunError("--final-ent-coef must be finite.")


PRESETS: dict[str, dict[str, Any]] = {
    "tag": {
        "env_id": "tag_continuous",
        "total_timesteps": 30_720,
        "num_envs": 16,
        "update_epochs": 2,
        "gamma": 0.97,
        "eval_episodes": 16,
        "agent_ids": False,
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
        "agent_ids": False,
    },
    "spread": {
        "total_timesteps": 20_480_000,
        "num_envs": 512,
        "num_steps": 8,
        "learning_rate": 6e-3,
        "gamma": 0.85,
        "update_epochs": 2,
        "ent_coef": 0.02,
        "final_ent_coef": -0.02,
        **dict.fromkeys(["norm_obs", "share_reward", "agent_ids"], True),
    },
    "foraging": {
        "env_id": "foraging",
        "total_timesteps": 10_240_000,
        "num_envs": 512,
        "learning_rate": 6e-3,
        "gamma": 0.88,
        "update_epochs": 2,
        "ent_coef": 0.02,
        "final_ent_coef": -0.03,
        "norm_reward": False,
        **dict.fromkeys(["norm_obs", "norm_value", "share_reward", "agent_ids"], True),
    },
}
SUPPORTS = Supports(
    agents="teams", actions=(spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True, several_choices=True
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


def mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), OutputLinear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Policy(nn.Module):
    """An actor for each team. Agents of one team that differ in their sizes count as separate teams."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        agents, self.actions = env.agents, gpu_envs.ActionMap(env.single_action_space)
        size, self.ids = self.actions.size // len(agents), nn.Buffer(torch.eye(len(agents))) if args.agent_ids else None
        self.inputs = max(agents.obs_sizes) + bool(args.agent_ids) * len(agents)
        kinds = list(zip(agents.teams, agents.obs_sizes, agents.action_sizes, strict=True))
        self.teams = nn.Buffer(torch.tensor([[float(own == kind) for kind in dict.fromkeys(kinds)] for own in kinds]))
        self.order = nn.Buffer(self.teams.argmax(1).argsort(stable=True))
        self.place, self.counts = nn.Buffer(self.order.argsort()), self.teams.sum(0).long().tolist()
        self.actors = nn.ModuleList(mlp(self.inputs, args.hidden_size, size, 0.01) for _ in self.counts)
        self.real = nn.Buffer(torch.arange(size) < torch.tensor(agents.action_sizes)[:, None])
        self.log_stds = nn.ParameterList()
        if not self.actions.discrete:
            self.log_stds.extend(args.initial_log_std * torch.ones(size) for _ in self.counts)
        self.obs_moments = RunningMoments(len(agents), max(agents.obs_sizes)) if args.norm_obs else None
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def features(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, agents, obs]."""
        if self.obs_moments and learn_moments:
            self.obs_moments.update(obs)
        obs = self.obs_moments.scale(obs.double() - self.obs_moments.mean) if self.obs_moments else obs.float()
        return obs if self.ids is None else torch.cat([obs, self.ids.expand(obs.shape[0], -1, -1)], dim=2)

    def by_team(self, networks: nn.ModuleList, x: Tensor, *shared: Tensor) -> Tensor:
        """Each team's network on its own agents' part of [batch, agents, inputs]."""
        if len(networks) == 1:
            return networks[0](x, *shared)
        parts = zip(networks, x.index_select(1, self.order).split(self.counts, dim=1), strict=True)
        return torch.cat([network(part, *shared) for network, part in parts], dim=1).index_select(1, self.place)

    def team_mean(self, x: Tensor, weight: Tensor) -> Tensor:
        """[batch, agents] to [teams]."""
        return (x * weight).sum(0) @ self.teams / (weight.sum(0) @ self.teams).clamp(min=1)

    def distribution(self, features: Tensor, action_mask: Tensor | None = None) -> Categorical | Normal:
        """Over actions [batch, agents, entries]. Their entries are independent, and may be padded."""
        output = self.by_team(self.actors, features)
        if self.actions.discrete:
            return Categorical(self.actions.logits(output.flatten(1), action_mask).unflatten(1, (len(self.teams), -1)))
        return Normal(output * self.real, torch.stack(list(self.log_stds))[self.teams.argmax(1)].exp())

    def sum_entries(self, x: Tensor) -> Tensor:
        """[batch, agents, entries] to [batch, agents], without the padding."""
        return (x if self.actions.discrete else x * self.real).sum(2)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.distribution(self.features(obs), action_mask).mode)


class Critic(nn.Module):
    """The values of one team's agents. A central critic adds the state, or each team's mean embedding, to their own."""

    def __init__(self, obs_size: int, hidden: int, shares: Tensor, state_size: int, central: bool) -> None:
        super().__init__()
        self.own, self.shares = mlp(obs_size, hidden, 1, output_gain=1.0), nn.Buffer(shares)
        self.embed = nn.Sequential(nn.Linear(state_size or obs_size, hidden), nn.Tanh()) if central else None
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
    """Generalised advantage estimates. Every tensor is [steps, environments, ...]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap. Both stop the sum.
    advantage = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    decay = gamma * gae_lambda * ~done
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def sums(x: Tensor) -> Tensor:
    """Each agent's count, sum and sum of squares, [3, agents], from [rows, agents]."""
    return torch.stack([torch.ones_like(x := x.double()), x, x * x]).sum(1)


def team_moments(sums: Tensor, teams: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each agent's team, from its agents' `sums`."""
    count, total, squares = sums @ teams.double() @ teams.double().T
    mean = total / count.clamp(min=1)
    return mean.float(), (squares / count.clamp(min=1) - mean.square()).clamp(min=1e-8).float()


def clipped_objective(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage)


def value_error(value: Tensor, old_value: Tensor, target: Tensor, clip_coef: float | None) -> Tensor:
    error = (value - target).square()
    if clip_coef is not None:
        error = torch.maximum(error, (value.clamp(old_value - clip_coef, old_value + clip_coef) - target).square())
    return 0.5 * error


def main(args: Args) -> dict[str, Any]:
    run = Run(args := copy.copy(args), __file__, distributed=True)  # the run stores what is resolved in its copy
    ranks = run.ranks  # under torchrun; a process that is alone has the whole share, and exchanges nothing
    env = gpu_envs.make(args.env_id, ranks.share("num_envs"), run.device, **args.env_kwargs)
    obs, info = env.reset(seed=ranks.seed, options={"stagger": True})
    SUPPORTS.check(env, args.env_id)
    team_check = TeamCheck(run, env, lambda count: gpu_envs.make(args.env_id, count, run.device, **args.env_kwargs))
    if args.share_reward:
        team_check.require_common_goal("add --no-share-reward")
    if args.agent_ids is None:
        args.agent_ids = team_check.needs_ids()
    carried: dict[str, Tensor] = {name: info[name] for name in ("state", "alive", "action_mask") if name in info}
    warn_if_unscaled({} if args.norm_obs else {"observations": obs, **carried}, "add --norm-obs")

    policy = Policy(env, args).to(run.device)
    teams, state_size = policy.teams, math.prod(env.info_shapes.get("state", [0]))
    sizes = (policy.inputs, args.hidden_size, (teams / teams.sum(0)).T, state_size, args.central_critic)
    critics = nn.ModuleList(Critic(*sizes) for _ in policy.counts).to(run.device)
    team_weights = [
        [*actor.parameters(), *critic.parameters(), *list(policy.log_stds)[team : team + 1]]
        for team, (actor, critic) in enumerate(zip(policy.actors, critics, strict=True))
    ]
    optimizer = Adam([weight for team in team_weights for weight in team], args.learning_rate, eps=1e-5)
    scales_state = state_size and args.norm_obs and not run.began_in_release
    state_moments = RunningMoments(state_size).to(run.device) if scales_state else None
    ent_coef = torch.tensor(float(args.ent_coef), device=run.device)
    returns = torch.zeros(obs.shape[:2], device=run.device)  # discounted, of each episode so far
    moments = torch.zeros(3, len(teams), dtype=torch.float64, device=run.device)  # their `sums`
    value_moments = torch.zeros_like(moments)  # those of the critics' targets

    def view(obs: Tensor, info: dict[str, Tensor], prefix: str = "", learn: bool = False) -> dict[str, Tensor]:
        """What the networks take. The dead see zeros, and their critic goes on, to credit any later reward."""
        features, seen = policy.features(obs, learn), {name: info[prefix + name] for name in carried}
        seen |= {"state": state_moments.standardise(seen["state"], learn)} if state_moments else {}
        return seen | {"obs": torch.where(seen["alive"][..., None], features, 0.0) if "alive" in seen else features}

    def value_of(seen: dict[str, Tensor]) -> Tensor:
        world = seen["state"].float().reshape(-1, state_size) if state_size else seen["obs"]
        with run.autocast():
            return policy.by_team(critics, seen["obs"], world).squeeze(2)

    seen, number, flag = view(obs, carried), torch.zeros_like(returns), returns[:, :1].bool()
    example = {**seen, "action": policy.distribution(seen["obs"]).mode.detach(), "log_prob": number}
    example |= {"reward": number, "next_value": number, "terminated": flag, "done": flag}
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        seen = view(obs, carried, learn=True)
        with run.autocast():
            distribution = policy.distribution(seen["obs"], seen.get("action_mask"))
        action = distribution.sample()
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        reward = reward.float() @ teams / teams.sum(0) @ teams.T if args.share_reward else reward
        ends = {"terminated": terminated[:, None], "done": (terminated | truncated)[:, None]}
        log_prob = policy.sum_entries(distribution.log_prob(action))
        next_value = value_of(view(info["final_obs"], info, "final_"))
        rollout.add(**seen, action=action, log_prob=log_prob, reward=reward.float(), next_value=next_value, **ends)
        moments.add_(sums(returns.mul_(args.gamma).add_(reward)))
        returns.masked_fill_(ends["done"], 0.0)
        obs.copy_(next_obs)
        for name, value in carried.items():
            value.copy_(info[name])

    @torch.no_grad()
    def prepare() -> None:
        reward = rollout["reward"]
        if args.norm_reward:
            _, variance = team_moments(ranks.average([moments])[0], teams)
            # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
            least = teams @ (reward.abs().mean((0, 1)) @ teams / teams.sum(0) / 5)
            reward = (reward * variance.clamp(min=least.square()).rsqrt()).clamp(-10, 10)
        value = value_of({name: rollout[name].flatten(0, 1) for name in seen}).view_as(reward)
        next_value, ends = rollout["next_value"], (rollout["terminated"], rollout["done"])
        if args.norm_value:  # from the critics' units to the rewards'
            mean, variance = team_moments(ranks.average([value_moments])[0], teams)
            value, next_value = mean + variance.sqrt() * value, mean + variance.sqrt() * next_value
        advantage = gae(reward, value, next_value, *ends, args.gamma, args.gae_lambda)
        if args.norm_value:  # and back, by moments that include the new targets
            value_moments.add_(sums((value + advantage).flatten(0, 1)))
            mean, variance = team_moments(ranks.average([value_moments])[0], teams)
            value, advantage = (value - mean) * variance.rsqrt(), advantage * variance.rsqrt()
        values.copy_(value)
        advantages.copy_(advantage)

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch(*seen, "action", "log_prob", value=values, advantage=advantages)
        everyone = torch.ones_like(batch["value"])
        acting = batch["alive"].float() if "alive" in batch else everyone
        advantage, target, all_acting = batch["advantage"], batch["value"] + batch["advantage"], ranks.join(acting)
        if args.norm_adv:
            of_all_ranks = ranks.join(advantage)
            centre = teams @ policy.team_mean(of_all_ranks, all_acting)
            variance = teams @ policy.team_mean((of_all_ranks - centre).square(), all_acting)
            advantage = (advantage - centre) * (variance + 1e-12).rsqrt()

        with run.autocast():
            distribution = policy.distribution(batch["obs"], batch.get("action_mask"))
        log_ratio = (policy.sum_entries(distribution.log_prob(batch["action"])) - batch["log_prob"]) * acting
        ratio, value = log_ratio.exp(), value_of(batch)
        actor_loss = -policy.team_mean(clipped_objective(ratio, advantage, args.clip_coef), acting)
        error = value_error(value, batch["value"], target, args.clip_coef if args.clip_vloss else None)
        critic_loss = policy.team_mean(error, everyone)
        entropy = policy.team_mean(policy.sum_entries(distribution.entropy()), acting)

        # A rank counts by the agents that it has alive.
        share = ranks.count * (acting.sum(0) @ teams) / (all_acting.sum(0) @ teams).clamp(min=1)
        losses = share * (actor_loss - ent_coef * entropy) + args.vf_coef * critic_loss
        # No weight belongs to two teams, so the gradient of the sum is each team's gradient of its own loss.
        gradients = ranks.average(optimizer.gradients(losses.sum()))
        size = len(team_weights[0])
        clipped = [clip_gradients(gradients[i : i + size], args.max_grad_norm) for i in range(0, len(gradients), size)]
        optimizer.step([gradient for team, _ in clipped for gradient in team])
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": policy.team_mean(ratio - 1 - log_ratio, acting).detach(),
            "losses/clipfrac": policy.team_mean(((ratio - 1).abs() > args.clip_coef).float(), acting),
            "losses/values": value.detach(),
            "losses/grad_norm": torch.stack([norm for _, norm in clipped]),
        }

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critics": critics, "optimizer": optimizer, "moments": moments}
    parts |= {"state_moments": state_moments} if state_moments else {}
    parts |= {"value_moments": value_moments} if args.norm_value else {}
    run.restore(env, obs, info=carried, episode={"returns": returns}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            if args.final_ent_coef is not None:
                ent_coef.fill_(args.ent_coef + (args.final_ent_coef - args.ent_coef) * run.step / args.total_timesteps)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            ranks.merge_moments(policy.obs_moments, state_moments)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
