"""MADDPG: an actor for each agent, trained against its own critic of everyone's observations and actions.

Lowe et al., "Multi-Agent Actor-Critic for Mixed Cooperative-Competitive Environments" (2017), arXiv:1706.02275.

This is its Algorithm 1, without the extensions that infer the others' policies or train ensembles of policies. Agent i
has the actor μ_i(o_i) and the critic Q_i(x, a_1, ..., a_N), where x is all observations and any privileged state.
A prime marks a target network or the next step. Only the actors are needed to act.

Agents share no weights. Theirs are stacked, so that one matrix product serves all of them: replay and the environment
have [batch, agents, features], and the networks [agents, features, batch]. Smaller agents are padded with zeros.

As in the paper's code, though not in its text, noise goes on the actors' logits, in updates too, and large logits are
penalised. Unlike that code, one draw from replay serves every agent, and all networks update at once, not in turn.
That code sends soft vectors as messages. Discrete ones need standardised inputs and `signalling_bonus` to be learned.
Observations and rewards are normalised, which `--preset original` turns off: it has the settings of the paper's code.

    python maddpg_gpu.py --env-id simple_tag --env-kwargs num_adversaries=4
"""

import copy
import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import (
    RewardScale,
    RunningMoments,
    StackedLinear,
    StackedOutputLinear,
    gumbel_noise,
    soft_update,
)


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "simple_spread"
    """a multi-agent environment; the built-in ones take continuous actions here, unless told otherwise"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=2_400_000, batched=12_000_000, gpu=50_000_000)
    """environment steps, summed over environments but not over agents; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=32, batched=256, gpu=1024)
    """environments stepped together"""

    learning_rate: flag.NonNegative = 3e-3
    """Adam's learning rate, for actors and critics"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount(shortest=5)
    """discount factor; by default from the time limit"""
    tau: flag.Fraction = 0.05
    """soft update rate of the target networks, applied at each update"""
    batch_size: flag.BatchSize = rules.by_kind(outside=256, batched=256, gpu=1024)
    """joint transitions in each update"""
    buffer_size: flag.Count = 1_000_000
    """joint transitions in the replay buffer"""
    buffer_in_half: flag.HalfStorage = False
    """store observations as float16, if its precision (three digits) and range (65,504) are enough"""
    learning_starts: flag.WarmUp = rules.warm_up()
    """environment steps before the first update"""
    steps_per_update: flag.UpdatePeriod = rules.by_kind(outside=32, batched=128, gpu=512)
    """environment steps for each update of all agents"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers of every actor and critic"""
    squash: Literal["sigmoid", "softmax"] = "sigmoid"
    """how logits become continuous actions: each entry alone, or shares that sum to 1; discrete actions use softmax"""
    exploration_noise: flag.NonNegative = 1.0
    """scale of the noise on the logits: Gaussian before a sigmoid, Gumbel before a softmax"""
    logit_penalty: flag.NonNegative = 1e-3
    """weight of the mean squared logit in each actor's loss"""
    max_grad_norm: flag.NonNegative = 0.0
    """largest gradient norm of each agent's part of each tensor; 0 turns clipping off"""
    buffer_on_cpu: flag.Free[bool] = False
    """keep replay in main memory while learning on a GPU"""
    signalling: flag.NonNegative | None = None
    """weight of the bonus for informative discrete messages; by default 1 if agents communicate, else 0"""
    norm_obs: bool | None = True
    """standardise each actor's observations by their running moments; None does so only with --signalling"""
    norm_state: bool = True
    """standardise what the critics see, too"""
    norm_reward: bool = True
    """divide each agent's rewards by the running standard deviation of its discounted return"""

    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = rules.evaluation_episodes(1000)
    """episodes in each evaluation"""


PRESETS = task_presets("maddpg_gpu")
SUPPORTS = Supports(actions=(spaces.MultiDiscrete, spaces.Box), agents="teams")


def stacked_mlp(agents: int, *sizes: int) -> nn.Sequential:
    """A separate network for each agent: [agents, inputs, batch] to [agents, outputs, batch]."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers += [StackedLinear(agents, inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, StackedOutputLinear(agents, *sizes[-2:]))


class Policy(nn.Module):
    """Every agent's actor μ_i. In training an action's entries are from 0 to 1, and a discrete action is one-hot."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.softmax = self.actions.discrete or args.squash == "softmax"
        self.action_size, hidden = max(env.agents.action_sizes), args.hidden_size
        self.actors = stacked_mlp(len(env.agents), max(env.agents.obs_sizes), hidden, hidden, self.action_size)
        real = torch.arange(self.action_size) < torch.tensor(env.agents.action_sizes)[:, None]
        self.real = nn.Buffer(real[..., None].float())  # 1 for an entry that the agent has, and 0 for padding
        self.signalling = self.actions.discrete * (env.agents_talk if args.signalling is None else args.signalling)
        standardises = self.signalling if args.norm_obs is None else args.norm_obs
        self.obs_moments = RunningMoments(len(env.agents) * max(env.agents.obs_sizes)) if standardises else None

    def features(self, obs: Tensor) -> Tensor:
        return self.obs_moments.standardise(obs).view_as(obs) if self.obs_moments else obs

    def logits(self, obs: Tensor) -> Tensor:
        """[batch, agents, obs] to [agents, action, batch]."""
        return self.actors(self.features(obs).permute(1, 2, 0))

    def sample(self, logits: Tensor, noise: float) -> Tensor:
        """A noisy action that gradients pass through, [agents, action, batch]. A softmax makes it a Gumbel-softmax."""
        if noise:
            logits = logits + noise * (gumbel_noise(logits) if self.softmax else torch.randn_like(logits))
        if not self.softmax:
            return logits.sigmoid() * self.real
        soft = logits.masked_fill(self.real == 0, -torch.inf).softmax(1)
        if not self.actions.discrete:
            return soft
        one_hot = torch.zeros_like(soft).scatter(1, soft.argmax(1, keepdim=True), 1.0)
        return one_hot + (soft - soft.detach())  # straight through: the gradient is the softmax's

    def act(self, obs: Tensor, noise: float) -> Tensor:
        """Each agent's action from its own observation, [batch, agents, action]."""
        return self.sample(self.logits(obs), noise).permute(2, 0, 1)

    def to_env(self, action: Tensor) -> Tensor:
        """As the environment takes it: a choice's index, or numbers within the bounds."""
        return self.actions(action.argmax(2) if self.actions.discrete else 2 * action - 1)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.to_env(self.act(obs.float(), noise=0.0))


class Critics(nn.Module):
    """Every agent's Q_i: values [agents, batch] of x, [batch, ...], and of all actions, [batch, agents, action]."""

    def __init__(self, agents: int, obs_size: int, action_size: int, hidden: int, state_size: int = 0) -> None:
        super().__init__()
        self.first = StackedLinear(agents, agents * (obs_size + action_size) + state_size, hidden)
        self.rest = stacked_mlp(agents, hidden, hidden, 1)

    def forward(self, x: Tensor, action: Tensor) -> Tensor:
        return self.value(self.first_layer(x, action))

    def first_layer(self, x: Tensor, action: Tensor) -> Tensor:
        """[agents, hidden, batch]. All critics read the same input, so this is one plain product."""
        joint = torch.cat([x.flatten(1), action.flatten(1)], dim=1)
        hidden = torch.addmm(self.first.bias.flatten(0, 1), self.first.weight.flatten(0, 1), joint.T)
        return hidden.unflatten(0, self.first.weight.shape[:2])

    def value(self, first_layer: Tensor) -> Tensor:
        """The layers after the first. They are apart so that `with_own_action` can reuse the first one's output."""
        return self.rest(first_layer.relu()).squeeze(1)

    def with_own_action(self, first_layer: Tensor, replayed: Tensor, own: Tensor) -> Tensor:
        """Critic i's value when agent i alone swaps its `replayed` action for its `own` [agents, action, batch].

        The first layer is linear, so the swap adds critic i's weights for action i times the change to it. That spares
        a whole new first layer, which is most of the work once there are many agents.
        """
        agents, size, _ = own.shape
        action_weights = self.first.weight.detach()[..., -agents * size :].unflatten(2, (agents, size))
        own_weights = torch.einsum("ihia->iha", action_weights)  # of [critic, hidden, agent, action], critic = agent
        change = own - replayed.permute(1, 2, 0)
        return self.value(torch.baddbmm(first_layer.detach(), own_weights, change))  # first_layer + weights @ change


def living(x: Tensor, alive: Tensor | None) -> Tensor:
    """[batch, agents, features], with zeros for the agents that are out."""
    return x if alive is None else torch.where(alive[..., None], x, 0.0)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """The paper's y. Reward and value are [agents, batch]; `terminated` is [batch]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def critic_loss(value: Tensor, target: Tensor) -> Tensor:
    """Each agent's mean squared error, [agents]."""
    return (value - target).square().mean(1)


def actor_loss(value: Tensor, logits: Tensor, real: Tensor, logit_penalty: float) -> Tensor:
    """Each agent's negated value, plus a penalty that keeps its logits from saturating, [agents]. Padding has none."""
    mean_square = (logits.square().mean(2, keepdim=True) * real).sum((1, 2)) / real.sum((1, 2))
    return logit_penalty * mean_square - value.mean(1)


def signalling_bonus(logits: Tensor, real: Tensor) -> Tensor:
    """For using every choice over the batch, and a little for being sure of each, [agents]. After Eccles et al. (2019).

    Until a listener heeds it, no reward keeps a speaker from saying the same whatever it sees.
    """
    chances = logits.masked_fill(real == 0, -torch.inf).softmax(1)
    overall = chances.mean(2)
    return 0.1 * (chances * (chances + 1e-8).log()).sum(1).mean(1) - (overall * (overall + 1e-8).log()).sum(1)


def clip_per_agent(gradients: list[Tensor], agents: int, max_norm: float) -> list[Tensor]:
    """Limit each agent's slice of each tensor on its own, as the paper's code does. One with no agent axis is whole."""
    if not max_norm:
        return gradients
    slices = [gradient.reshape(agents if gradient.shape[:1] == (agents,) else 1, -1) for gradient in gradients]
    clipped = [x * (max_norm / x.norm(dim=1, keepdim=True).clamp(min=max_norm)) for x in slices]
    return [x.view_as(gradient) for x, gradient in zip(clipped, gradients, strict=True)]


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__, distributed=True)
    args, ranks = run.args, run.ranks  # under torchrun; a process that is alone exchanges nothing
    stream = run.open(SUPPORTS, env_defaults={"continuous_actions": True}, as_floats=True)
    if args.signalling and isinstance(stream.env.single_action_space, spaces.Box):
        raise RunError(f"--signalling is for discrete actions, and those of {args.env_id} are continuous.")
    if not args.norm_obs:
        stream.warn_if_unscaled("add --norm-obs")
    advice = "For many agents, use maddpg_swarm_gpu."
    replay = stream.team_replay(ranks.share("buffer_size"), args.buffer_on_cpu, args.buffer_in_half, advice=advice)

    policy, batch_size = Policy(stream.env, args).to(run.device), ranks.share("batch_size")
    _, agents, obs_size = stream.now()["obs"].shape
    critics = Critics(agents, obs_size, policy.action_size, args.hidden_size, stream.state_size).to(run.device)
    target_policy = copy.deepcopy(policy).requires_grad_(False)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    target_policy.obs_moments, signalling = policy.obs_moments, torch.zeros((), device=run.device)
    reward_scale = RewardScale(stream.blank_step().reward, args.gamma, on=args.norm_reward)
    state_moments = stream.state_moments() if args.norm_state else None
    actor_optimizer = Adam(policy.parameters(), args.learning_rate)
    critic_optimizer = Adam(critics.parameters(), args.learning_rate)

    def critic_input(obs: Tensor, state: Tensor | None, alive: Tensor | None) -> Tensor:
        """The paper's x. The critics of agents that are out go on, to credit any later reward."""
        obs = living(policy.features(obs) if args.norm_state else obs, alive)
        state = state_moments.standardise(state) if state_moments and state is not None else state
        return obs if state is None else torch.cat([obs.flatten(1), state.float().reshape(len(obs), -1)], dim=1)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        now = stream.now()
        if policy.obs_moments:
            policy.obs_moments.update(policy.obs_moments.or_mean(now["obs"], now.get("alive")).flatten(1))
        if state_moments:
            state_moments.update(now["state"].reshape(-1, stream.state_size))
        with run.autocast():
            action = policy.act(now["obs"], args.exploration_noise)
        step = stream.step(policy.to_env(action))
        reward_scale.observe(step.reward, step.done)
        replay.add(**now, action=living(action, now.get("alive")), **step.transition(done=False))
        return {"action": action, **step.readings()}

    def update() -> dict[str, Tensor]:
        batch = replay.sample(batch_size)
        alive, next_alive = batch.get("alive"), batch.get("final_alive")

        # Q_i(x, a_1, ..., a_N) learns r_i + γ Q'_i(x', a'_1, ..., a'_N), where a'_k is μ'_k(o'_k).
        with torch.no_grad(), run.autocast():
            next_action = living(target_policy.act(batch["next_obs"], args.exploration_noise), next_alive)
            next_x = critic_input(batch["next_obs"], batch.get("final_state"), next_alive)
            next_value = target_critics(next_x, next_action)
        target = td_target(reward_scale(batch["reward"]).T, next_value, batch["terminated"], args.gamma)
        with run.autocast():
            first_layer = critics.first_layer(critic_input(batch["obs"], batch.get("state"), alive), batch["action"])
            value = critics.value(first_layer)
        critic_losses = critic_loss(value, target)

        # μ_i climbs Q_i(x, a_1, ..., μ_i(o_i), ..., a_N), where the others' actions stay as they were replayed.
        with run.autocast():
            logits = policy.logits(batch["obs"])
            own_action = policy.sample(logits, args.exploration_noise)
            own_value = critics.with_own_action(first_layer, batch["action"], own_action)
        if alive is not None:  # an agent that is out has no say
            own_value, logits = own_value * alive.T, logits * alive.T[:, None]
        actor_losses = actor_loss(own_value, logits, policy.real, args.logit_penalty)
        if policy.signalling:
            actor_losses = actor_losses - signalling * signalling_bonus(logits, policy.real)

        # No weight belongs to two agents, so the gradient of the sum is each agent's gradient of its own loss.
        # An optimiser takes gradients for its own weights only, so the actors' losses leave the critics alone.
        critic_gradients = ranks.average(critic_optimizer.gradients(critic_losses.sum()))
        actor_gradients = ranks.average(actor_optimizer.gradients(actor_losses.sum()))
        critic_optimizer.step(clip_per_agent(critic_gradients, agents, args.max_grad_norm))
        actor_optimizer.step(clip_per_agent(actor_gradients, agents, args.max_grad_norm))
        soft_update(target_policy, policy, args.tau)
        soft_update(target_critics, critics, args.tau)
        return {
            "losses/qf_loss": critic_losses.detach(),
            "losses/qf_values": value.detach(),
            "losses/actor_loss": actor_losses.detach(),
        }

    networks = {"policy": policy, "critics": critics, "target_policy": target_policy, "target_critics": target_critics}
    optimizers = {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    run.restore(stream, **networks, **optimizers, reward_scale=reward_scale, state_moments=state_moments, replay=replay)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable and not args.buffer_on_cpu)
    update_fast = run.accelerate(update, capturable=not args.buffer_on_cpu)

    with run:
        while run.is_training:
            for optimizer in optimizers.values() if args.anneal_lr else ():
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            signalling.fill_(policy.signalling * max(0, 1 - 2 * run.progress))  # gone halfway
            run.step += args.num_envs
            run.watch(collect_fast())
            ranks.merge_moments(policy.obs_moments, state_moments, reward_scale)
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
