"""Recurrent MAPPO, as its paper has it: one team shares an actor and a central critic, each with a memory of its own.

Yu et al., "The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games" (2021), arXiv:2103.01955.

Updates replay chunks of a rollout from the memories stored at their starts. Agents are told their index, the dead see
only that, and observations and the critic's targets are standardised. Unlike the paper's code, there is no layer norm,
the critic's error is squared rather than Huber's, and a minibatch holds all the chunks of some environments.

    python mappo_rnn_gpu.py --env-id foraging --env-kwargs sight=2
"""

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
    env_id: str = "foraging"
    """an environment with one team"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 2_048_000
    """environment steps, summed over environments but not over agents; the last rollout is always finished"""
    num_envs: int = 256
    """environments stepped together"""

    central_critic: bool = True
    """let the critic see the state, or else all observations (MAPPO), rather than its own agent's alone (IPPO)"""
    learning_rate: float = 2e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.97
    """discount factor"""
    gae_lambda: float = 0.9
    """λ of generalised advantage estimation (GAE)"""
    num_steps: int = 20
    """steps of each environment in a rollout"""
    chunk_length: int = 10
    """steps in a chunk, at most a rollout's: how far back gradients reach"""
    num_minibatches: int = 4
    """minibatches in each epoch, each with all the chunks of some environments"""
    update_epochs: int = 2
    """epochs over each rollout"""
    clip_coef: float = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    clip_vloss: bool = False
    """clip the loss of the standardised values too, with the range --clip-coef"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations, and the critic's state, by their running mean and standard deviation"""
    norm_value: bool = True
    """let the critic learn returns that are standardised by their running mean and standard deviation"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    share_reward: bool = True
    """train each agent on the team's mean reward; scores stay the environment's"""
    agent_ids: bool = True
    """add each agent's one-hot index to its observation"""
    hidden_size: int = 64
    """size of each GRU's hidden state, and of the layer before it"""
    initial_log_std: float = -0.5
    """initial log standard deviation of continuous actions, where -1 to 1 spans an action's bounds"""

    eval_episodes: int = 500
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_steps chunk_length num_minibatches update_epochs clip_coef hidden_size",
            non_negative="learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma gae_lambda",
        )
        if self.num_steps % min(self.chunk_length, self.num_steps):
            raise RunError(f"--chunk-length {self.chunk_length} must divide --num-steps {self.num_steps}.")


PRESETS: dict[str, dict[str, Any]] = {
    "smax": {
        "env_id": "jaxmarl:HeuristicEnemySMAX",
        "env_kwargs": {"scenario": "2s3z"},
        "total_timesteps": 768_000,
        "num_envs": 128,
        "gamma": 0.99,
        "eval_interval": 0,
        "eval_episodes": 128,
    },
}
SUPPORTS = Supports(
    agents="one team", actions=(spaces.MultiDiscrete, spaces.Box), unbounded=True, masks=True, several_choices=True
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
            hidden = torch.where(ended[..., None], 0.0, states[-1])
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

    def features(self, obs: Tensor, alive: Tensor | None = None, learn_moments: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, agents, inputs]. The dead see only their index."""
        x = self.obs_moments.standardise(obs, learn_moments) if self.obs_moments else obs.float()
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
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    obs, info = env.reset(seed=args.seed, options={"stagger": True})
    SUPPORTS.check(env, args.env_id)
    team_check = TeamCheck(run, env, lambda count: gpu_envs.make(args.env_id, count, run.device, **args.env_kwargs))
    if args.share_reward:
        team_check.require_common_goal("add --no-share-reward")
    carried: dict[str, Tensor] = {name: info[name] for name in ("state", "alive", "action_mask") if name in info}
    warn_if_unscaled({} if args.norm_obs else {"observations": obs, **carried}, "add --norm-obs")

    policy, state_size = Policy(env, args).to(run.device), math.prod(env.info_shapes.get("state", [0]))
    actor, inputs = policy.actor, policy.actor.first.in_features
    world_size = (state_size or policy.agents * inputs) * args.central_critic
    critic = Recurrent(inputs, args.hidden_size, 1, output_gain=1.0, state_size=world_size).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    state_moments = RunningMoments(state_size).to(run.device) if state_size and args.norm_obs else None
    value_moments = RunningMoments(1).to(run.device)
    hidden = torch.zeros(args.num_envs, 2, policy.agents, args.hidden_size, device=run.device)  # actor's, critic's

    def view(obs: Tensor, info: dict[str, Tensor], prefix: str = "", learn: bool = False) -> dict[str, Tensor]:
        """What the networks take. The critic of the dead goes on, to credit any later reward."""
        seen = {name: info[prefix + name] for name in carried}
        if state_size:
            state = seen["state"].reshape(-1, state_size)
            seen["state"] = state_moments.standardise(state, learn) if state_moments else state.float()
        return seen | {"obs": policy.features(obs, seen.get("alive"), learn)}

    def critic_input(seen: dict[str, Tensor]) -> Tensor:
        return critic.encode(seen["obs"], seen["state"] if state_size else seen["obs"].flatten(-2))

    seen, number = view(obs, carried), hidden[:, 0, :, 0]
    example = {**seen, "hidden": hidden, "action": policy.distribution(hidden[:, 0]).mode.detach()}
    example |= dict.fromkeys(["log_prob", "reward", "value", "next_value"], number)
    example |= dict.fromkeys(["terminated", "done"], number[:, :1].bool())
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches, sequences=True)
    values, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        seen = view(obs, carried, learn=True)
        with run.autocast():
            memory = actor.remember(actor.encode(seen["obs"]), hidden[:, 0])
            distribution = policy.distribution(memory, seen.get("action_mask"))
        action = distribution.sample()
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        reward = reward.float().mean(1, keepdim=True).expand_as(reward) if args.share_reward else reward
        with run.autocast():
            critic_memory = critic.remember(critic_input(seen), hidden[:, 1])
            # From the memory before any reset: the successor belongs to the episode that ended.
            next_memory = critic.remember(critic_input(view(info["final_obs"], info, "final_")), critic_memory)
            value, next_value = critic.last(torch.stack([critic_memory, next_memory])).squeeze(3)
        choice = {"action": action, "log_prob": policy.sum_entries(distribution.log_prob(action)), "value": value}
        ends = {"terminated": terminated[:, None], "done": (terminated | truncated)[:, None]}
        rollout.add(**seen, hidden=hidden, **choice, reward=reward.float(), next_value=next_value, **ends)
        hidden.copy_(torch.where(ends["done"][..., None, None], 0.0, torch.stack([memory, critic_memory], dim=1)))
        obs.copy_(next_obs)
        for name, entry in carried.items():
            entry.copy_(info[name])

    def value_units() -> tuple[Tensor, Tensor]:
        """The return that the critic's 0 stands for, and how much more its 1 does."""
        return value_moments.mean.float(), value_moments.variance.sqrt().float().clamp(min=1e-4)

    @torch.no_grad()
    def prepare() -> None:
        mean, deviation = value_units()
        value, next_value = mean + deviation * rollout["value"], mean + deviation * rollout["next_value"]
        ends = rollout["terminated"], rollout["done"]
        advantage = gae(rollout["reward"], value, next_value, *ends, args.gamma, args.gae_lambda)
        if args.norm_value:
            value_moments.update((value + advantage).view(-1, 1))
            mean, deviation = value_units()
        values.copy_((value - mean) / deviation)
        advantages.copy_(advantage / deviation)

    def update() -> dict[str, Tensor]:
        steps = rollout.minibatch(*seen, "hidden", "done", "action", "log_prob", old=values, advantage=advantages)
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

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critic": critic, "optimizer": optimizer, "value_moments": value_moments}
    parts |= {"state_moments": state_moments} if state_moments else {}
    run.restore(env, obs, info=carried, episode={"hidden": hidden}, policy=policy, **parts)

    collect_fast = run.accelerate(collect, capturable=env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
