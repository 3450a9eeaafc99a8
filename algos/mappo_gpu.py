"""MAPPO: PPO for several agents, with a policy for each team and critics that see everyone.

Yu et al., "The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games" (2021), arXiv:2103.01955.
With --no-central-critic each critic sees only its own agent, which is IPPO (de Witt et al., 2020, arXiv:2011.09533).

The networks are feed-forward: mappo_rnn_gpu.py has memory. The paper's value normalisation, agent ids and shared
reward are flags. Where the environment gives no state, a critic takes the mean embedding of each team, so that its cost
is linear in the agents.

    python mappo_gpu.py --preset foraging
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, Supports, TeamCheck, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, RunningMoments, TeamMoments, clip_gradients


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "simple_spread"
    """a multi-agent environment"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=4_800_000, batched=16_000_000, gpu=400_000_000)
    """environment steps, summed over environments but not over agents; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=32, batched=256, gpu=4096)
    """environments stepped together"""

    central_critic: bool = True
    """let critics see every agent (MAPPO), rather than their own alone (IPPO)"""
    learning_rate: flag.NonNegative = 3e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount(shortest=5)
    """discount factor; by default from the time limit"""
    gae_lambda: flag.Fraction = 0.8
    """λ of generalised advantage estimation (GAE)"""
    num_steps: flag.RolloutSteps = rules.by_kind(outside=64, batched=16, gpu=16)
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
    """largest norm of each team's gradient; 0 turns clipping off"""
    norm_reward: bool = True
    """divide each team's rewards by the running standard deviation of its discounted returns"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers of every actor and critic"""
    clip_vloss: bool = False
    """clip the value loss too, with the range --clip-coef"""
    norm_adv: bool = True
    """standardise each team's advantages in each minibatch"""
    norm_obs: bool = True
    """standardise each agent's observations, and the critics' state, by their running mean and standard deviation"""
    initial_log_std: flag.LogStd = -0.5
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""
    norm_value: bool = False
    """value normalisation: critics learn returns standardised by each team's running moments, as in the paper"""
    share_reward: bool = False
    """train each agent on its team's mean reward, as in the paper; scores stay the environment's"""
    final_ent_coef: flag.Finite | None = None
    """anneal --ent-coef linearly to this; below 0 it makes the policy deterministic, as the exported one is"""
    agent_ids: bool | None = None
    """add each agent's one-hot index to its observation; by default, if agents see the same or have different roles"""

    eval_episodes: int = rules.evaluation_episodes(500)
    """episodes in each evaluation"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""


PRESETS = task_presets("mappo_gpu")
ACTIONS = spaces.MultiDiscrete, spaces.Box
SUPPORTS = Supports(agents="teams", actions=ACTIONS, unbounded=True, masks=True, several_choices=True, state="any")


def tanh_mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), OutputLinear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Policy(nn.Module):
    """An actor for each team, or weight group. Agents that differ in their sizes count as separate teams."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        agents, self.actions = env.agents, gpu_envs.ActionMap(env.single_action_space)
        size, self.ids = self.actions.size // len(agents), nn.Buffer(torch.eye(len(agents))) if args.agent_ids else None
        self.inputs = max(agents.obs_sizes) + bool(args.agent_ids) * len(agents)
        kinds, self.sides = agents.kinds, torch.tensor([[float(a == b) for a in agents.teams] for b in agents.teams])
        self.teams = nn.Buffer(torch.tensor([[float(own == kind) for kind in dict.fromkeys(kinds)] for own in kinds]))
        self.order = nn.Buffer(self.teams.argmax(1).argsort(stable=True))
        self.place, self.counts = nn.Buffer(self.order.argsort()), self.teams.sum(0).long().tolist()
        self.actors = nn.ModuleList(tanh_mlp(self.inputs, args.hidden_size, size, 0.01) for _ in self.counts)
        self.real = nn.Buffer(torch.arange(size) < torch.tensor(agents.action_sizes)[:, None])
        self.log_stds = nn.ParameterList()
        if not self.actions.discrete:
            self.log_stds.extend(args.initial_log_std * torch.ones(size) for _ in self.counts)
        self.obs_moments = RunningMoments(len(agents), max(agents.obs_sizes)) if args.norm_obs else None
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, agents, obs]."""
        obs = self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()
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
        self.own, self.shares = tanh_mlp(obs_size, hidden, 1, output_gain=1.0), nn.Buffer(shares)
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


def clipped_objective(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage)


def value_error(value: Tensor, old_value: Tensor, target: Tensor, clip_coef: float | None) -> Tensor:
    error = (value - target).square()
    if clip_coef is not None:
        error = torch.maximum(error, (value.clamp(old_value - clip_coef, old_value + clip_coef) - target).square())
    return 0.5 * error


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__, distributed=True)
    args, ranks = run.args, run.ranks  # under torchrun; a process that is alone exchanges nothing
    stream = run.open(SUPPORTS, stagger=True)
    if args.share_reward:
        TeamCheck(run, stream).require_common_goal("add --no-share-reward")
    run.settle("agent_ids", TeamCheck(run, stream).needs_ids)
    if not args.norm_obs:
        stream.warn_if_unscaled("add --norm-obs")

    policy = Policy(stream.env, args).to(run.device)
    teams, state_size, sides = policy.teams, stream.state_size, (policy.sides / policy.sides.sum(0)).to(run.device)
    sizes = (policy.inputs, args.hidden_size, (teams / teams.sum(0)).T, state_size, args.central_critic)
    critics = nn.ModuleList(Critic(*sizes) for _ in policy.counts).to(run.device)
    team_weights = [
        [*actor.parameters(), *critic.parameters(), *list(policy.log_stds)[team : team + 1]]
        for team, (actor, critic) in enumerate(zip(policy.actors, critics, strict=True))
    ]
    optimizer = Adam([weight for team in team_weights for weight in team], args.learning_rate, eps=1e-5)
    state_moments = stream.state_moments() if args.norm_obs else None
    ent_coef = torch.tensor(float(args.ent_coef), device=run.device)
    returns = torch.zeros(stream.env.num_envs, len(teams), device=run.device)  # discounted, of each episode so far
    return_moments, value_moments = TeamMoments(teams, ranks.average), TeamMoments(teams, ranks.average)

    def see(raw: dict[str, Tensor], learn: bool = False) -> dict[str, Tensor]:
        """What the networks take. The dead see zeros, and their critic goes on, to credit any later reward."""
        obs = policy.obs_moments.or_mean(raw["obs"], raw.get("alive")) if policy.obs_moments else raw["obs"]
        features = policy.features(obs, learn)
        seen = raw | {"obs": torch.where(raw["alive"][..., None], features, 0.0) if "alive" in raw else features}
        return seen | ({"state": state_moments.standardise(raw["state"], learn)} if state_moments else {})

    def value_of(seen: dict[str, Tensor]) -> Tensor:
        world = seen["state"].float().reshape(-1, state_size) if state_size else seen["obs"]
        with run.autocast():
            return policy.by_team(critics, seen["obs"], world).squeeze(2)

    first = see(stream.now())
    action = policy.distribution(first["obs"]).mode.detach()
    example = stream.with_outcome("log_prob", "next_value", **first, action=action)
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        seen = see(stream.now(), learn=True)
        with run.autocast():
            distribution = policy.distribution(seen["obs"], seen.get("action_mask"))
        action = distribution.sample()
        log_prob, step = policy.sum_entries(distribution.log_prob(action)), stream.step(policy.actions(action))
        step = step._replace(reward=step.reward @ sides) if args.share_reward else step
        rollout.add(**seen, action=action, log_prob=log_prob, next_value=value_of(see(step.final)), **step.outcome())
        return_moments.update(returns.mul_(args.gamma).add_(step.reward))
        returns.masked_fill_(step.done[:, None], 0.0)

    @torch.no_grad()
    def prepare() -> None:
        reward = rollout["reward"]
        if args.norm_reward:
            _, variance = return_moments.mean_and_variance()
            # A deviation near zero would clip every reward to the same 10, so it is at least a fifth of their size.
            least = teams @ (reward.abs().mean((0, 1)) @ teams / teams.sum(0) / 5)
            reward = (reward * variance.clamp(min=least.square()).rsqrt()).clamp(-10, 10)
        value = value_of({name: rollout[name].flatten(0, 1) for name in first}).view_as(reward)
        next_value, ends = rollout["next_value"], (rollout["terminated"][..., None], rollout["done"][..., None])
        if args.norm_value:  # from the critics' units to the rewards'
            mean, variance = value_moments.mean_and_variance()
            value, next_value = mean + variance.sqrt() * value, mean + variance.sqrt() * next_value
        advantage = gae(reward, value, next_value, *ends, args.gamma, args.gae_lambda)
        if args.norm_value:  # and back, by moments that include the new targets
            value_moments.update((value + advantage).flatten(0, 1))
            mean, variance = value_moments.mean_and_variance()
            value, advantage = (value - mean) * variance.rsqrt(), advantage * variance.rsqrt()
        values.copy_(value)
        advantages.copy_(advantage)

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch(*first, "action", "log_prob", value=values, advantage=advantages)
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

    norms = {"moments": return_moments.sums, "state_moments": state_moments}
    norms |= {"value_moments": value_moments.sums} if args.norm_value else {}
    run.restore(stream, episode={"returns": returns}, policy=policy, critics=critics, optimizer=optimizer, **norms)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            if args.final_ent_coef is not None:
                ent_coef.fill_(args.ent_coef + (args.final_ent_coef - args.ent_coef) * run.progress)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            ranks.merge_moments(policy.obs_moments, state_moments)
            prepare_fast()
            run.log_explained_variance(values, advantages)
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
