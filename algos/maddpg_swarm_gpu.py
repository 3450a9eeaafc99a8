"""MADDPG for many agents: one actor and one critic serve them all, at a cost that is linear in their number.

This is not the algorithm of Lowe et al. (2017), which is maddpg_gpu.py. Weights are shared. The critic pools the
agents' embeddings, so their order does not matter, after Liu et al., "PIC: Permutation Invariant Critic" (2019),
arXiv:1911.00025. Agents see their nearest neighbours only. Each trains on a reward of its own, where the environment
has one: among many agents, one's part in the team's reward is drowned. Scores are always the environment's own reward.
Targets span a few steps, and both networks also get the `geometry` of what an agent sees.

    python maddpg_swarm_gpu.py --env-kwargs N=48
"""

import copy
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, TeamCheck, flag, launch, rules
from gpu_buffers.run.networks import AgentMoments, OutputLinear, clip_gradients, gumbel_noise, soft_update


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "simple_spread"
    """a multi-agent environment; the built-in ones take continuous actions here, unless told otherwise"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=2_400_000, batched=4_000_000, gpu=50_000_000)
    """environment steps, summed over environments but not over agents; by default, until the return stops rising"""
    num_envs: int = 64
    """environments stepped together"""
    neighbors: flag.Whole = 5
    """nearest agents and landmarks that each agent sees, where the environment can limit that; 0 sees all"""
    train_on: Literal["shaped", "difference", "own"] = "shaped"
    """the training reward; an environment without a shaped one uses its own"""
    norm_reward: bool = True
    """divide training rewards by their running standard deviation"""

    learning_rate: flag.NonNegative = 5e-3
    """Adam's learning rate, for the actor and the critic"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount(shortest=5)
    """discount factor; by default from the time limit"""
    tau: flag.Fraction = 0.05
    """soft update rate of the target networks, applied at each update"""
    batch_size: flag.BatchSize = 48
    """joint transitions in each update; each holds a row for every agent"""
    buffer_size: flag.Count = 100_000
    """joint transitions in the replay buffer"""
    buffer_in_half: flag.HalfStorage | None = None
    """store observations as float16; by default only simple_spread's, for which its three digits are known to do"""
    learning_starts: flag.WarmUp = rules.warm_up()
    """environment steps before the first update"""
    steps_per_update: flag.UpdatePeriod = 32
    """environment steps for each update"""
    hidden_size: flag.Width = 64
    """width of every hidden layer"""
    exploration_noise: flag.NonNegative = 1.0
    """scale of the noise on the logits: Gaussian for continuous actions, Gumbel for discrete ones"""
    logit_penalty: flag.NonNegative = 1e-3
    """weight of the mean squared logit in the actor's loss"""
    max_grad_norm: flag.NonNegative = 0.0
    """largest norm of the actor's whole gradient, and of the critic's; 0 turns clipping off"""
    buffer_on_cpu: flag.Free[bool] = False
    """keep replay in main memory while learning on a GPU"""
    n_step: flag.Count = 3
    """n of the n-step returns"""
    geometry: bool = True
    """add features of the neighbours' and landmarks' layout, where the environment describes its surroundings"""
    agent_ids: bool | None = None
    """give each agent a bias of its own; by default, if agents of a kind see the same or have different roles"""

    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = rules.evaluation_episodes(200)
    """episodes in each evaluation"""

    def check_together(self) -> None:
        if self.buffer_size < (least := self.n_step * self.num_envs):
            raise RunError(f"These --n-step and --num-envs need a --buffer-size of at least {least:,}.")


PRESETS = task_presets("maddpg_swarm_gpu")
SUPPORTS = Supports(actions=(spaces.MultiDiscrete, spaces.Box), agents="teams")


def living(x: Tensor, alive: Tensor | None) -> Tensor:
    """[..., agents, features], with zeros for the agents that are out."""
    return x if alive is None else torch.where(alive[..., None], x, 0.0)


def kinds_of(agents: gpu_envs.Agents) -> Tensor:
    """[agents, kinds], one-hot. Agents of one team and the same sizes are of one kind, and can swap places."""
    return torch.tensor([[float(own == kind) for kind in dict.fromkeys(agents.kinds)] for own in agents.kinds])


def geometry(obs: Tensor, where: gpu_envs.Surroundings, radii: Tensor) -> Tensor:
    """[batch, agents, features] that a small network is slow to work out from offsets. They come from `obs` alone.

    For each radius, the sum of the directions to the neighbours inside it, each weighted by its depth. Each neighbour's
    distance. The sum of the directions to the landmarks that no neighbour is nearer to.
    """
    columns = obs.permute(2, 0, 1).contiguous()  # so that sums over a few slots are vectorised
    x, y = columns[slice(*where.neighbors)].unflatten(0, (-1, 2)).unbind(1)
    to_x, to_y = columns[slice(*where.landmarks)].unflatten(0, (-1, 2)).unbind(1)
    distance, own = (x * x + y * y).sqrt(), to_x * to_x + to_y * to_y
    depth = (radii[:, None, None, None] - distance).relu() / distance.clamp(min=1e-6)
    theirs = torch.where(distance[:, None] > 0, (to_x - x[:, None]).square() + (to_y - y[:, None]).square(), torch.inf)
    claim = (own < theirs.amin(0)) * own.clamp(min=1e-12).rsqrt()
    features = [(depth * x).sum(1), (depth * y).sum(1), distance, *((claim * to).sum(0)[None] for to in (to_x, to_y))]
    return torch.cat(features).permute(1, 2, 0)


class KindLinear(nn.Module):
    """A linear layer on [batch, agents, inputs]. A bias for each kind, or with `ids` each agent, tells which it is."""

    def __init__(self, kinds: Tensor, inputs: int, outputs: int, ids: bool | None = False) -> None:
        super().__init__()
        kinds = torch.eye(len(kinds)) if ids else kinds
        self.kinds, self.linear = nn.Buffer(kinds), nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter((torch.randn if ids else torch.zeros)(kinds.shape[1], outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x) + self.kinds @ self.bias


class Policy(nn.Module):
    """The shared actor. In training an action is a vector between 0 and 1, with zeros for padding."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        sizes, hidden = torch.tensor(env.agents.action_sizes), args.hidden_size
        self.real = nn.Buffer((torch.arange(int(sizes.max())) < sizes[:, None]).float())  # 0 for padding
        self.where = env.surroundings if args.geometry else None
        radii = torch.tensor([1 / 3, 2 / 3, 1, 1.2, 1.5]) * (self.where.contact if self.where else 0)
        self.radii = nn.Buffer(radii, persistent=False)
        self.inputs = self.describe(torch.zeros(1, 1, max(env.agents.obs_sizes))).shape[2]
        self.obs_moments = AgentMoments(self.inputs)
        self.kinds = kinds_of(env.agents)
        first = KindLinear(self.kinds, self.inputs, hidden, args.agent_ids)
        last = OutputLinear(hidden, self.real.shape[1])
        self.actor = nn.Sequential(first, nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), last)

    def describe(self, obs: Tensor) -> Tensor:
        return torch.cat([obs, geometry(obs, self.where, self.radii)], dim=2) if self.where else obs

    def features(self, obs: Tensor) -> Tensor:
        """Standardised. Neighbours draw closer as a swarm grows, and their raw offsets would fade."""
        return self.obs_moments.standardise(self.describe(obs.float()))

    def sample(self, logits: Tensor, noise: float) -> Tensor:
        """A noisy action that gradients pass through, [batch, agents, action]."""
        if noise:
            logits = logits + noise * (gumbel_noise(logits) if self.actions.discrete else torch.randn_like(logits))
        if not self.actions.discrete:
            return logits.sigmoid() * self.real
        soft = logits.masked_fill(self.real == 0, -torch.inf).softmax(2)
        one_hot = torch.zeros_like(soft).scatter(2, soft.argmax(2, keepdim=True), 1.0)
        return one_hot + (soft - soft.detach())  # straight through: the gradient is the softmax's

    def to_env(self, action: Tensor) -> Tensor:
        return self.actions(action.argmax(2) if self.actions.discrete else 2 * action - 1)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.to_env(self.sample(self.actor(self.features(obs)), noise=0.0))


class PooledCritic(nn.Module):
    """An agent's value, from its own embedding, the mean embedding of each kind of agent, and any state."""

    def __init__(
        self, kinds: Tensor, obs_size: int, action_size: int, hidden: int, state_size: int = 0, ids: bool = False
    ) -> None:
        super().__init__()
        self.shares = nn.Buffer(kinds / kinds.sum(0))
        self.of_obs = KindLinear(kinds, obs_size, hidden, ids)
        self.of_action = nn.Linear(action_size, hidden, bias=False)
        self.of_own, self.of_pool = nn.Linear(hidden, hidden), nn.Linear(kinds.shape[1] * hidden, hidden, bias=False)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), OutputLinear(hidden, 1))
        self.of_state = nn.Linear(state_size, hidden, bias=False) if state_size else None

    def embed(self, obs: Tensor, action: Tensor) -> Tensor:
        """[batch, agents, hidden]. The action is stretched to about the spread of a standardised observation."""
        return (self.of_obs(obs) + self.of_action(4 * action - 2)).relu()

    def pool(self, embedding: Tensor, state: Tensor | None) -> Tensor:
        """What all agents' values share, [batch, 1, hidden]."""
        pool = self.of_pool((self.shares.T @ embedding).flatten(1))
        return (pool if self.of_state is None else pool + self.of_state(state))[:, None]

    def value(self, embedding: Tensor, state: Tensor | None = None) -> Tensor:
        """[batch, agents]."""
        return self.head(self.of_own(embedding) + self.pool(embedding, state)).squeeze(2)

    def forward(self, obs: Tensor, action: Tensor, state: Tensor | None = None) -> Tensor:
        return self.value(self.embed(obs, action), state)

    def with_own_action(self, obs: Tensor, action: Tensor, replayed: Tensor, state: Tensor | None = None) -> Tensor:
        """Each agent's value when it alone takes `action`, and the others keep their `replayed` embeddings.

        A mean is linear, so each agent's pool is the replayed one plus its own share of its own change.
        """
        own = self.embed(obs, action)
        change = self.of_pool((self.shares[:, :, None] * (own - replayed)[:, :, None]).flatten(2))
        return self.head(self.of_own(own) + self.pool(replayed, state) + change).squeeze(2)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """Reward and value are [batch, agents], and `terminated` [batch, 1]. After n steps, `discount` is γ to the n."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def shared_actor_loss(value: Tensor, logits: Tensor, real: Tensor, logit_penalty: float) -> Tensor:
    """The negated value, plus a penalty that keeps the real logits from saturating."""
    return logit_penalty * (logits.square().mean(0) * real).sum() / real.sum() - value.mean()


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__, distributed=True)
    args, ranks = run.args, run.ranks  # under torchrun; a process that is alone exchanges nothing
    defaults: dict[str, Any] = {"continuous_actions": True}
    defaults |= dict.fromkeys(("num_agent_neighbors", "num_landmark_neighbors"), args.neighbors or None)
    stream = run.open(SUPPORTS, env_defaults=defaults, as_floats=True, training_rewards=args.train_on != "own")
    if args.train_on == "difference" and "difference_reward" not in stream.env.info_shapes:
        raise RunError(f"{args.env_id} gives no info['difference_reward']: use --train-on own.")
    run.settle("agent_ids", TeamCheck(run, stream).needs_ids)
    spans = args.n_step > 1  # a sum of rewards must know where episodes end
    in_half = args.env_id == "simple_spread" if args.buffer_in_half is None else args.buffer_in_half
    replay = stream.team_replay(ranks.share("buffer_size"), args.buffer_on_cpu, in_half, done=spans)

    policy, batch_size = Policy(stream.env, args).to(run.device), ranks.share("batch_size")
    sizes = policy.inputs, policy.real.shape[1], args.hidden_size, stream.state_size
    critic = PooledCritic(policy.kinds, *sizes, bool(args.agent_ids)).to(run.device)
    reward_moments = AgentMoments(1).to(run.device)
    state_moments = AgentMoments(stream.state_size).to(run.device) if stream.state_size else None
    target_policy = copy.deepcopy(policy).requires_grad_(False)
    target_critic = copy.deepcopy(critic).requires_grad_(False)
    actor_optimizer = Adam(policy.parameters(), args.learning_rate)
    critic_optimizer = Adam(critic.parameters(), args.learning_rate)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        now = stream.now()
        policy.obs_moments.update((described := policy.describe(now["obs"])).flatten(0, 1), now.get("alive"))
        if state_moments:
            state_moments.update(now["state"].float().reshape(-1, stream.state_size))
        with run.autocast():
            action = policy.sample(policy.actor(policy.obs_moments.standardise(described)), args.exploration_noise)
        step = stream.step(policy.to_env(action))
        signal = step.info.get(f"{args.train_on}_reward", step.reward).float()
        if args.norm_reward:
            reward_moments.update(signal.flatten())
        replay.add(**now, action=living(action, now.get("alive")), **step._replace(reward=signal).transition(spans))
        return {"action": action, **step.readings(), "training reward": signal}

    def view(obs: Tensor, state: Any, alive: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Replay holds raw values, so that old rows are scaled by today's moments. The state is the critic's alone."""
        state = state_moments.standardise(state.reshape(-1, stream.state_size)) if state_moments else None
        return living(policy.features(obs), alive), state

    def update() -> dict[str, Tensor]:
        batch = replay.sample_n_step(batch_size, args.n_step, args.gamma) if spans else replay.sample(batch_size)
        alive, next_alive = batch.get("alive"), batch.get("final_alive")
        seen, state = view(batch["obs"], batch.get("state"), alive)
        next_seen, next_state = view(batch["next_obs"], batch.get("final_state"), next_alive)
        with torch.no_grad(), run.autocast():
            next_action = target_policy.sample(target_policy.actor(next_seen), args.exploration_noise)
            next_value = target_critic(next_seen, living(next_action, next_alive), next_state)
            discount = batch["discount"][:, None] if "discount" in batch else args.gamma
            target = td_target(
                reward_moments.scale(batch["reward"]), next_value, batch["terminated"][:, None], discount
            )

        with run.autocast():
            replayed = critic.embed(seen, batch["action"])
            value = critic.value(replayed, state)
            logits = policy.actor(seen)
            action = policy.sample(logits, args.exploration_noise)
            own_value = critic.with_own_action(seen, action, replayed.detach(), state)
        critic_loss = (value - target).square().mean()
        if alive is not None:  # an agent that is out has no say; its value goes on, to credit any later reward
            own_value, logits = own_value * alive, living(logits, alive)
        policy_loss = shared_actor_loss(own_value, logits, policy.real, args.logit_penalty)

        critic_gradients = ranks.average(critic_optimizer.gradients(critic_loss))
        actor_gradients = ranks.average(actor_optimizer.gradients(policy_loss))
        critic_gradients, critic_norm = clip_gradients(critic_gradients, args.max_grad_norm)
        actor_gradients, actor_norm = clip_gradients(actor_gradients, args.max_grad_norm)
        critic_optimizer.step(critic_gradients)
        actor_optimizer.step(actor_gradients)
        soft_update(target_policy, policy, args.tau)
        soft_update(target_critic, critic, args.tau)
        return {
            "losses/qf_loss": critic_loss.detach(),
            "losses/qf_values": value.detach(),
            "losses/actor_loss": policy_loss.detach(),
            "losses/qf_grad_norm": critic_norm,
            "losses/actor_grad_norm": actor_norm,
        }

    networks = {"policy": policy, "critic": critic, "target_policy": target_policy, "target_critic": target_critic}
    optimizers = {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    normalisers = {"reward_moments": reward_moments, "state_moments": state_moments}
    run.restore(stream, **networks, **optimizers, **normalisers, replay=replay)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable and not args.buffer_on_cpu)
    update_fast = run.accelerate(update, capturable=not args.buffer_on_cpu)

    with run:
        while run.is_training:
            for optimizer in optimizers.values() if args.anneal_lr else ():
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            run.step += args.num_envs
            run.watch(collect_fast())
            ranks.merge_moments(policy.obs_moments, reward_moments, state_moments)
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
