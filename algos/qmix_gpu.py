"""QMIX: recurrent Q-learning for a team, whose value is a learned, rising function of its agents' values.

Rashid et al., "QMIX: Monotonic Value Function Factorisation for Deep Multi-Agent Reinforcement Learning" (2018),
arXiv:1803.11485. With --mixer vdn it is their sum (Sunehag et al., 2017, arXiv:1706.05296).

By default it replays short windows from the hidden state that was stored with them. --whole-episodes and --last-action
make it the paper's. Unlike the paper, it uses double Q-learning, Adam and soft target updates, normalises
observations and rewards, and starts the mixer as the mean of its agents' values.

    python qmix_gpu.py --preset foraging
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, TeamCheck, flag, launch, rules
from gpu_buffers.run.networks import OutputLinear, RewardScale, RunningMoments, clip_gradients, soft_update


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "simple_spread"
    """an environment with one team and discrete actions; its reward is the mean of its agents'"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=2_400_000, batched=8_000_000, gpu=50_000_000)
    """environment steps, summed over environments but not over agents; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=32, batched=128, gpu=1024)
    """environments stepped together"""

    mixer: Literal["qmix", "vdn"] = "qmix"
    """how the agents' Q-values are mixed into the team's"""
    near_mean: bool = True
    """let the mixer start as the mean of its agents' values, and learn its weights as shares of that"""
    learning_rate: flag.NonNegative = 2e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount(shortest=5)
    """discount factor; by default from the time limit"""
    tau: flag.Fraction = 0.05
    """soft update rate of the target networks, applied at each update"""
    batch_size: flag.BatchSize = rules.by_kind(outside=64, batched=64, gpu=512)
    """sequences in each update"""
    sequence_length: flag.Count = 3
    """steps in a sequence: how far back gradients reach"""
    buffer_size: flag.Count = 100_000
    """joint transitions in the replay buffer"""
    learning_starts: flag.WarmUp = rules.warm_up()
    """environment steps before the first update"""
    steps_per_update: flag.UpdatePeriod = rules.by_kind(outside=32, batched=128, gpu=512)
    """environment steps for each update"""
    start_e: flag.Fraction = 1.0
    """initial ε of each agent's ε-greedy exploration"""
    end_e: flag.Fraction = 0.05
    """final ε"""
    exploration_fraction: flag.Positive = rules.exploration_fraction(0.3)
    """fraction of the run over which ε decays"""
    hidden_size: flag.Width = 64
    """width of the agents' network and its GRU; the mixer has half of it"""
    max_grad_norm: flag.NonNegative = 10.0
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    whole_episodes: bool = False
    """replay sequences as long as the time limit, each from the start of an episode, in place of --sequence-length"""
    last_action: bool = False
    """tell each agent its last action"""
    agent_ids: bool = True
    """tell each agent its index"""
    norm_obs: bool = True
    """standardise observations, and the mixer's state, by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    td_lambda: flag.Fraction = 0.0
    """λ of Peng's Q(λ) targets; 0 gives one-step targets"""
    reward_scale: flag.Positive = 1.0
    """multiplies the training rewards, after any --norm-reward"""

    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = rules.evaluation_episodes(1000)
    """episodes in each evaluation"""

    def check_together(self) -> None:
        least = (self.sequence_length + 1) * self.num_envs
        if not self.whole_episodes and min(self.learning_starts, self.buffer_size) < least:
            raise RunError(
                f"This --sequence-length and --num-envs need --learning-starts and --buffer-size of at least {least:,}."
            )


PRESETS = task_presets("qmix_gpu")
SUPPORTS = Supports(actions=(spaces.MultiDiscrete,), masks=True, agents="one team", state="any")


class Policy(nn.Module):
    """One recurrent network for all agents. An agent's own bias is the weight of its one-hot index."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        sizes, hidden = torch.tensor(env.agents.action_sizes), args.hidden_size
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.real = nn.Buffer(torch.arange(int(sizes.max())) < sizes[:, None])  # an agent's choices, not its padding
        self.recalled = self.real.shape[1] * args.last_action  # entries of the one-hot last action
        self.first = nn.Linear(max(env.agents.obs_sizes) + self.recalled, hidden)
        self.last = OutputLinear(hidden, self.real.shape[1])
        self.identity = nn.Parameter(0.1 * torch.randn(len(sizes), hidden)) if args.agent_ids else 0.0
        self.obs_moments = RunningMoments(self.first.in_features) if args.norm_obs else None
        self.of_input, self.of_hidden = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, 3 * hidden)
        self.extra_inputs = {"hidden": torch.zeros(len(sizes), hidden + self.recalled), **gpu_envs.mask_inputs(env)}

    def with_action(self, x: Tensor, action: Tensor) -> Tensor:
        """With --last-action, an observation or a memory is followed by the one-hot action."""
        return torch.cat([x, (action[..., None] == torch.arange(self.recalled, device=x.device)).float()], dim=-1)

    def recall(self, obs: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The network's input and its memory, from a hidden state that ends with any last action."""
        memory, action = hidden.split([self.of_hidden.in_features, self.recalled], dim=-1)
        return torch.cat([obs, action], dim=-1), memory

    def encode(self, obs: Tensor) -> Tensor:
        """The part of a step that needs no memory, so a whole sequence's can be done at once."""
        return self.of_input((self.first(standardised(obs, self.obs_moments)) + self.identity).relu())

    def remember(self, encoded: Tensor, hidden: Tensor) -> Tensor:
        """A gated recurrent unit's next state, [..., agents, hidden]. Its gates are float32 at any precision."""
        given, recalled = encoded.float().chunk(3, dim=-1), self.of_hidden(hidden).float().chunk(3, dim=-1)
        reset, keep = (given[0] + recalled[0]).sigmoid(), (given[1] + recalled[1]).sigmoid()
        return (given[2] + reset * recalled[2]).tanh().lerp(hidden, keep)

    def unroll(self, obs: Tensor, next_obs: Tensor, hidden: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        """Action values at every step of a sequence and at its successor, each [steps, batch, agents, actions]."""
        states = []
        for encoded, ended in zip(self.encode(obs), done, strict=True):
            states.append(self.remember(encoded, hidden))
            hidden = torch.where(ended[:, None, None], 0.0, states[-1])
        memory = torch.stack(states)
        with torch.no_grad():  # from the memory before any reset: the successor belongs to the episode that ended
            next_values = self.last(self.remember(self.encode(next_obs), memory))
        return self.last(memory), next_values

    def best(self, values: Tensor, action_mask: Tensor | None) -> Tensor:
        allowed = self.real if action_mask is None else self.real & action_mask
        return values.masked_fill(~allowed, -math.inf).argmax(-1)

    def forward(self, obs: Tensor, hidden: Tensor, action_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The greedy action and the next hidden state, which is zeros at an episode's start."""
        obs, memory = self.recall(obs.float(), hidden)
        memory = self.remember(self.encode(obs), memory)
        action = self.best(self.last(memory), action_mask)
        return self.actions(action).view_as(action), self.with_action(memory, action)


class Mixer(nn.Module):
    """Its weights come from the state, and are never negative: so each agent's best action is the team's."""

    def __init__(self, agents: int, state_size: int, hidden: int, near_mean: bool = False) -> None:
        super().__init__()
        self.sizes, self.near_mean = [agents * hidden, hidden, hidden, 1], near_mean
        self.hypernetwork = nn.Sequential(
            nn.Linear(state_size, 2 * hidden), nn.ReLU(), OutputLinear(2 * hidden, sum(self.sizes))
        )

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        """[..., agents] and [..., state] to [...]."""
        first, bias, second, offset = self.hypernetwork(state).split(self.sizes, dim=-1)
        if self.near_mean:
            first, second = (1 + first) / values.shape[-1], (1 + second) / second.shape[-1]
        first = first.abs().unflatten(-1, (values.shape[-1], -1))
        hidden = nn.functional.elu((values[..., None] * first).sum(-2) + bias)
        return (hidden * second.abs()).sum(-1) + offset[..., 0]


class Sum(nn.Module):
    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        return values.sum(-1)


def standardised(x: Tensor, moments: RunningMoments | None) -> Tensor:
    """Replay holds raw values, so that old rows are scaled by today's moments."""
    return moments.standardise(x).view_as(x) if moments else x


def chosen_if_alive(values: Tensor, action: Tensor, alive: Tensor | None) -> Tensor:
    """Each agent's value of its action, [..., agents]. The dead add nothing to the team's."""
    value = values.gather(-1, action[..., None]).squeeze(-1)
    return value if alive is None else torch.where(alive, value, 0.0)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """Of the team. Every tensor is [steps, batch]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def lambda_return(one_step: Tensor, next_value: Tensor, done: Tensor, decay: float) -> Tensor:
    """In each one-step target, the next target takes the share λ of the next value's place. `decay` is γλ."""
    target = one_step.clone()
    for t in reversed(range(len(target) - 1) if decay else ()):
        target[t] += torch.where(done[t], 0.0, decay * (target[t + 1] - next_value[t]))
    return target


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS)
    TeamCheck(run, stream).require_common_goal("use mappo_gpu, which trains each agent on its own")
    if not args.norm_obs:
        stream.warn_if_unscaled("add --norm-obs")
    env, first = stream.env, stream.now()
    length = (env.max_episode_steps or 0) if args.whole_episodes else args.sequence_length
    if not length:
        raise RunError(f"--whole-episodes needs the time limit of {args.env_id}: add --env-kwargs max_episode_steps=N.")
    # Finding an episode's start takes as many steps again. Short episodes leave replay room for fewer steps.
    rows = (2 * length if args.whole_episodes else length + 1) * args.num_envs
    if (chunk := getattr(env, "action_chunk", 1)) > 1 and args.learning_starts < chunk * rows:
        raise RunError(f"Sequences of {length:,} action chunks need --learning-starts of at least {chunk * rows:,}.")
    if args.whole_episodes and min(args.learning_starts, args.buffer_size // 2) < rows:
        raise RunError(
            f"Whole episodes of {length:,} steps need --learning-starts of at least {rows:,} and twice that "
            "--buffer-size, or else a lower --num-envs."
        )

    def see(raw: dict[str, Tensor], obs: Tensor, prefix: str = "") -> dict[str, Tensor]:
        """What the networks take, with this `obs`. The dead see zeros."""
        seen = {name: x for name, x in raw.items() if name != "obs"}
        seen["obs"] = torch.where(raw["alive"][..., None], obs, 0.0) if "alive" in raw else obs
        return {prefix + name: value for name, value in seen.items()}

    def state_of(batch: dict[str, Tensor], prefix: str = "") -> Tensor:
        if stream.state_size:
            return standardised(batch[prefix + "state"].float().flatten(2), state_moments)
        return standardised(batch[prefix + "obs"], policy.obs_moments).flatten(2)

    policy, agents = Policy(env, args).to(run.device), first["obs"].shape[1]
    state_size = stream.state_size or agents * policy.first.in_features
    mixer = Mixer(agents, state_size, (args.hidden_size + 1) // 2, args.near_mean) if args.mixer == "qmix" else Sum()
    mixer = mixer.to(run.device)
    target_policy = copy.deepcopy(policy).requires_grad_(False)
    target_mixer = copy.deepcopy(mixer).requires_grad_(False)
    target_policy.obs_moments = policy.obs_moments
    state_moments = stream.state_moments() if args.norm_obs else None
    optimizer = Adam([*policy.parameters(), *mixer.parameters()], args.learning_rate)
    hidden = torch.zeros(args.num_envs, agents, args.hidden_size + policy.recalled, device=run.device)
    normalise = RewardScale(stream.blank_step().reward[:, 0], args.gamma, on=args.norm_reward)
    epsilon = torch.zeros((), device=run.device)

    given, memory = policy.recall(first["obs"].float(), hidden)
    half = {} if args.whole_episodes else {"hidden": torch.float16}
    example = {**see(first, given), **see(first, given, "final_"), **dict.fromkeys(half, memory)}
    example = stream.with_outcome(**example, action=hidden[..., 0].long()) | {"reward": hidden[:, 0, 0]}
    successors: dict[str, str] = {name: f"final_{name}" for name in ("obs", "state") if name in example}
    replay = ReplayBuffer(args.buffer_size, example, run.device, successors=successors, storage_dtypes=half)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        now = stream.now()
        given, memory = policy.recall(now["obs"].float(), hidden)
        seen = see(now, given)
        if policy.obs_moments:
            policy.obs_moments.update(policy.obs_moments.or_mean(given, now.get("alive")).flatten(0, 1))
        if state_moments:
            state_moments.update(seen["state"].reshape(-1, state_size))
        with run.autocast():
            next_memory = policy.remember(policy.encode(seen["obs"]), memory)
        values, mask = policy.last(next_memory), seen.get("action_mask")
        greedy, random = policy.best(values, mask), policy.best(torch.rand_like(values), mask)
        action = torch.where(torch.rand_like(hidden[..., 0]) < epsilon, random, greedy)
        step = stream.step(policy.actions(action))
        final = see(step.final, policy.with_action(step.final["obs"].float(), action), "final_")
        outcome = step.outcome() | {"reward": step.reward.mean(1)}
        normalise.observe(outcome["reward"], step.done)
        replay.add(**seen, **dict.fromkeys(half, memory), action=action, **final, **outcome)
        hidden.copy_(torch.where(step.done[:, None, None], 0.0, policy.with_action(next_memory, action)))
        return {"hidden state": next_memory, "observation": final["final_obs"], "reward": step.reward}

    def update() -> dict[str, Tensor]:
        batch = (replay.sample_episodes if args.whole_episodes else replay.sample_sequences)(args.batch_size, length)
        start = batch["hidden"][0] if half else hidden.new_zeros(args.batch_size, agents, args.hidden_size)
        sequence = batch["obs"], batch["final_obs"], start, batch["done"]
        with run.autocast():
            values, next_values = policy.unroll(*sequence)
            value = mixer(chosen_if_alive(values, batch["action"], batch.get("alive")), state_of(batch))
        with torch.no_grad(), run.autocast():
            next_action = policy.best(next_values, batch.get("final_action_mask"))
            _, target_values = target_policy.unroll(*sequence)
            next_own = chosen_if_alive(target_values, next_action, batch.get("final_alive"))
            next_value = target_mixer(next_own, state_of(batch, "final_"))
        target = td_target(args.reward_scale * normalise(batch["reward"]), next_value, batch["terminated"], args.gamma)
        loss = (value - lambda_return(target, next_value, batch["done"], args.gamma * args.td_lambda)).square().mean()
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        soft_update(target_policy, policy, args.tau)
        soft_update(target_mixer, mixer, args.tau)
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach(), "losses/grad_norm": norm}

    networks = {"policy": policy, "mixer": mixer, "target_policy": target_policy, "target_mixer": target_mixer}
    episode, normalisers = {"hidden": hidden}, {"state_moments": state_moments, "reward_scale": normalise}
    run.restore(stream, episode=episode, **networks, **normalisers, optimizer=optimizer, replay=replay)

    collect_fast, update_fast = run.accelerate(collect, capturable=env.capturable), run.accelerate(update)

    with run:
        while run.is_training:
            epsilon.fill_(args.start_e + (args.end_e - args.start_e) * min(1, run.progress / args.exploration_fraction))
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            run.step += args.num_envs
            run.watch(collect_fast())
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
