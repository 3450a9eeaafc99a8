"""Recurrent MAPPO, as its paper has it: one team shares an actor and a central critic, each with a memory of its own.

Yu et al., "The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games" (2021), arXiv:2103.01955.

Updates replay chunks of a rollout from the memories stored at their starts. Agents are told their index, the dead see
only that, and observations and the critic's targets are standardised. Unlike the paper's code, there is no layer norm,
the critic's error is squared rather than Huber's, and a minibatch holds all the chunks of some environments.

    python mappo_rnn_gpu.py --env-id foraging --env-kwargs sight=2
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, TeamCheck, flag, launch, rules
from gpu_buffers.run.networks import Categorical, Normal, OutputLinear, RewardScale, RunningMoments, clip_gradients


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "foraging"
    """an environment with one team"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=4_800_000, batched=16_000_000, gpu=400_000_000)
    """environment steps, summed over environments but not over agents; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=64, batched=256, gpu=4096)
    """environments stepped together"""

    central_critic: bool = True
    """let the critic see the state, or else all observations (MAPPO), rather than its own agent's alone (IPPO)"""
    learning_rate: flag.NonNegative = 2e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount(shortest=5)
    """discount factor; by default from the time limit"""
    gae_lambda: flag.Fraction = 0.9
    """λ of generalised advantage estimation (GAE)"""
    num_steps: flag.RolloutSteps = 20
    """steps of each environment in a rollout"""
    chunk_length: flag.Count = 10
    """steps in a chunk, at most a rollout's: how far back gradients reach"""
    num_minibatches: flag.Minibatches = 4
    """minibatches in each epoch, each with all the chunks of some environments"""
    update_epochs: flag.Count = 2
    """epochs over each rollout"""
    clip_coef: flag.Positive = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    clip_vloss: bool = False
    """clip the loss of the standardised values too, with the range --clip-coef"""
    ent_coef: flag.NonNegative = 0.01
    """weight of the entropy bonus"""
    vf_coef: flag.NonNegative = 0.5
    """weight of the critic's loss"""
    max_grad_norm: flag.NonNegative = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations, and the critic's state, by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    norm_value: bool = True
    """let the critic learn returns that are standardised by their running mean and standard deviation"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    share_reward: bool = True
    """train each agent on the team's mean reward; scores stay the environment's"""
    agent_ids: bool = True
    """add each agent's one-hot index to its observation"""
    hidden_size: flag.Width = 64
    """size of each GRU's hidden state, and of the layer before it"""
    initial_log_std: flag.LogStd = -0.5
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""

    eval_episodes: int = rules.evaluation_episodes(500)
    """episodes in each evaluation"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""

    def check_together(self) -> None:
        if self.num_steps % min(self.chunk_length, self.num_steps):
            raise RunError(f"--chunk-length {self.chunk_length} must divide --num-steps {self.num_steps}.")


PRESETS = task_presets("mappo_rnn_gpu")
ACTIONS = spaces.MultiDiscrete, spaces.Box
SUPPORTS = Supports(agents="one team", actions=ACTIONS, unbounded=True, masks=True, several_choices=True, state="any")


class Recurrent(nn.Module):
    """A layer, a gated recurrent unit and an output layer, on [..., agents, features]."""

    def __init__(self, inputs: int, hidden: int, outputs: int, output_gain: float, state_size: int = 0) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, hidden), OutputLinear(hidden, outputs)
        self.of_input, self.of_hidden = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, 3 * hidden)
        self.of_state = nn.Linear(state_size, hidden, bias=False) if state_size else None
        for layer, gain in ((self.first, 2**0.5), (self.of_input, 1), (self.of_hidden, 1), (self.last, output_gain)):
            nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
            nn.init.zeros_(layer.bias)

    def encode(self, obs: Tensor, state: Tensor | None = None) -> Tensor:
        """The part of a step that needs no memory. All agents share the state, which has no axis for them."""
        shared = 0.0 if self.of_state is None else self.of_state(state)[..., None, :]
        return self.of_input((self.first(obs) + shared).relu())

    def remember(self, encoded: Tensor, hidden: Tensor) -> Tensor:
        """The next memory. It stays in float32, since it adds up over steps."""
        given, recalled = encoded.float().chunk(3, dim=-1), self.of_hidden(hidden).float().chunk(3, dim=-1)
        reset, keep = (given[0] + recalled[0]).sigmoid(), (given[1] + recalled[1]).sigmoid()
        return (given[2] + reset * recalled[2]).tanh().lerp(hidden, keep)

    def unroll(self, encoded: Tensor, hidden: Tensor, done: Tensor) -> Tensor:
        """The memory after each step of [steps, chunks, agents, ...], as [steps × chunks, agents, hidden]."""
        states = []
        for step, ended in zip(encoded, done, strict=True):
            states.append(self.remember(step, hidden))
            hidden = torch.where(ended[:, None, None], 0.0, states[-1])
        return torch.cat(states)


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        self.actions, self.agents = gpu_envs.ActionMap(env.single_action_space), len(env.agents)
        self.obs_size, size = max(env.agents.obs_sizes), self.actions.size // self.agents
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        self.ids = nn.Buffer(torch.eye(self.agents)[:, : self.agents * args.agent_ids].clone())
        self.actor = Recurrent(self.obs_size + self.ids.shape[1], args.hidden_size, size, output_gain=0.01)
        if not self.actions.discrete:
            self.real = nn.Buffer(torch.arange(size) < torch.tensor(env.agents.action_sizes)[:, None])
            self.log_std = nn.Parameter(args.initial_log_std * torch.ones(size))
        self.extra_inputs = {"hidden": torch.zeros(self.agents, args.hidden_size), **gpu_envs.mask_inputs(env)}

    def features(self, obs: Tensor, alive: Tensor | None = None, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, agents, inputs]. The dead see only their index."""
        x = self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()
        x = x.reshape(-1, self.agents, self.obs_size)
        x = x if alive is None else torch.where(alive[..., None], x, 0.0)
        return torch.cat([x, self.ids.expand(x.shape[0], -1, -1)], dim=2) if self.ids.numel() else x

    def distribution(self, memory: Tensor, action_mask: Tensor | None = None) -> Categorical | Normal:
        """Over actions [batch, agents, entries]. Their entries are independent, and may be padded."""
        output = self.actor.last(memory)
        if self.actions.discrete:
            return Categorical(self.actions.logits(output.flatten(1), action_mask).unflatten(1, (self.agents, -1)))
        return Normal(output * self.real, self.log_std.exp())

    def sum_entries(self, x: Tensor) -> Tensor:
        """[batch, agents, entries] to [batch, agents], without the padding."""
        return (x if self.actions.discrete else x * self.real).sum(2)

    def forward(self, obs: Tensor, hidden: Tensor, action_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The deterministic action and the next hidden state, which is zeros at an episode's start."""
        hidden = self.actor.remember(self.actor.encode(self.features(obs)), hidden)
        return self.actions(self.distribution(hidden, action_mask).mode), hidden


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


def chunks(x: Tensor, length: int) -> Tensor:
    """[steps, environments, ...] to [length, chunks, ...]."""
    return x.unflatten(0, (-1, length)).transpose(0, 1).flatten(1, 2)


def mean_of(x: Tensor, acting: Tensor) -> Tensor:
    return (x * acting).sum() / acting.sum().clamp(min=1)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, stagger=True)
    if args.share_reward:
        TeamCheck(run, stream).require_common_goal("add --no-share-reward")
    if not args.norm_obs:
        stream.warn_if_unscaled("add --norm-obs")

    policy, state_size = Policy(stream.env, args).to(run.device), stream.state_size
    actor, inputs = policy.actor, policy.actor.first.in_features
    world_size = (state_size or policy.agents * inputs) * args.central_critic
    critic = Recurrent(inputs, args.hidden_size, 1, output_gain=1.0, state_size=world_size).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    state_moments = stream.state_moments() if args.norm_obs else None
    value_moments = RunningMoments(1).to(run.device)
    reward_scale = RewardScale(stream.blank_step().reward[:, 0], args.gamma, on=args.norm_reward)
    hidden = torch.zeros(args.num_envs, 2, policy.agents, args.hidden_size, device=run.device)  # actor's, critic's

    def see(raw: dict[str, Tensor], learn: bool = False) -> dict[str, Tensor]:
        """What the networks take. The critic of the dead goes on, to credit any later reward."""
        seen = raw | {"obs": policy.features(raw["obs"], raw.get("alive"), learn)}
        if state_size:
            state = raw["state"].reshape(-1, state_size)
            seen["state"] = state_moments.standardise(state, learn) if state_moments else state.float()
        return seen

    def critic_input(seen: dict[str, Tensor]) -> Tensor:
        return critic.encode(seen["obs"], seen["state"] if state_size else seen["obs"].flatten(-2))

    first, action = see(stream.now()), policy.distribution(hidden[:, 0]).mode.detach()
    example = stream.with_outcome("log_prob", "value", "next_value", **first, hidden=hidden, action=action)
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches, sequences=True)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        seen = see(stream.now(), learn=True)
        with run.autocast():
            memory = actor.remember(actor.encode(seen["obs"]), hidden[:, 0])
            distribution = policy.distribution(memory, seen.get("action_mask"))
        action = distribution.sample()
        step = stream.step(policy.actions(action))
        if args.share_reward:
            step = step._replace(reward=step.reward.mean(1, keepdim=True).expand_as(step.reward))
        with run.autocast():
            critic_memory = critic.remember(critic_input(seen), hidden[:, 1])
            # From the memory before any reset: the successor belongs to the episode that ended.
            next_memory = critic.remember(critic_input(see(step.final)), critic_memory)
            value, next_value = critic.last(torch.stack([critic_memory, next_memory])).squeeze(3)
        choice = {"action": action, "log_prob": policy.sum_entries(distribution.log_prob(action)), "value": value}
        reward_scale.observe(step.reward.mean(1), step.done)
        rollout.add(**seen, hidden=hidden, **choice, next_value=next_value, **step.outcome())
        hidden.copy_(torch.where(step.done[:, None, None, None], 0.0, torch.stack([memory, critic_memory], dim=1)))

    def value_units() -> tuple[Tensor, Tensor]:
        """The return that the critic's 0 stands for, and how much more its 1 does."""
        return value_moments.mean.float(), value_moments.variance.sqrt().float().clamp(min=1e-4)

    @torch.no_grad()
    def prepare() -> None:
        mean, deviation = value_units()
        value, next_value = mean + deviation * rollout["value"], mean + deviation * rollout["next_value"]
        ends = rollout["terminated"][..., None], rollout["done"][..., None]
        advantage = gae(reward_scale(rollout["reward"]), value, next_value, *ends, args.gamma, args.gae_lambda)
        if args.norm_value:
            value_moments.update((value + advantage).view(-1, 1))
            mean, deviation = value_units()
        values.copy_((value - mean) / deviation)
        advantages.copy_(advantage / deviation)

    def update() -> dict[str, Tensor]:
        steps = rollout.minibatch(*first, "hidden", "done", "action", "log_prob", old=values, advantage=advantages)
        length = min(args.chunk_length, args.num_steps)
        starts = steps.pop("hidden")[::length].flatten(0, 1)
        steps = {name: chunks(x, length) for name, x in steps.items()}
        batch = {name: x.flatten(0, 1) for name, x in steps.items()}
        advantage, target = batch["advantage"], batch["old"] + batch["advantage"]
        acting = batch["alive"].float() if "alive" in batch else torch.ones_like(advantage)
        if args.norm_adv:
            advantage = advantage - mean_of(advantage, acting)
            advantage = advantage * (mean_of(advantage.square(), acting) + 1e-12).rsqrt()

        with run.autocast():
            memory = actor.unroll(actor.encode(steps["obs"]), starts[:, 0], steps["done"])
            distribution = policy.distribution(memory, batch.get("action_mask"))
            value = critic.last(critic.unroll(critic_input(steps), starts[:, 1], steps["done"])).squeeze(2)
        log_ratio = (policy.sum_entries(distribution.log_prob(batch["action"])) - batch["log_prob"]) * acting
        ratio, entropy = log_ratio.exp(), mean_of(policy.sum_entries(distribution.entropy()), acting)
        actor_loss = -mean_of(clipped_objective(ratio, advantage, args.clip_coef), acting)
        critic_loss = value_error(value, batch["old"], target, args.clip_coef if args.clip_vloss else None).mean()
        loss = actor_loss - args.ent_coef * entropy + args.vf_coef * critic_loss
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": mean_of(ratio - 1 - log_ratio, acting).detach(),
            "losses/clipfrac": mean_of((ratio - 1).abs() > args.clip_coef, acting),
            "losses/values": value.detach().mean(),
            "losses/grad_norm": norm,
        }

    normalisers = {"value_moments": value_moments, "state_moments": state_moments, "reward_scale": reward_scale}
    run.restore(stream, episode={"hidden": hidden}, policy=policy, critic=critic, optimizer=optimizer, **normalisers)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            run.log_explained_variance(values, advantages)
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
