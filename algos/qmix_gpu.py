"""QMIX: recurrent Q-learning for a team, whose value is a learned, rising function of its agents' values.

Rashid et al., "QMIX: Monotonic Value Function Factorisation for Deep Multi-Agent Reinforcement Learning" (2018),
arXiv:1803.11485. With --mixer vdn it is their sum (Sunehag et al., 2017, arXiv:1706.05296).

By default it replays short windows from the hidden state that was stored with them. --whole-episodes and --last-action
make it the paper's. Unlike the paper, it uses double Q-learning, Adam and soft target updates.

    python qmix_gpu.py --preset foraging
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any, Literal

if __name__ == "__main__":
    import gpu_algos.startup  # noqa: F401 (for signals that come while torch is imported)

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, TeamCheck, check_flags, launch, warn_if_unscaled
from gpu_buffers.run.networks import OutputLinear, clip_gradients, soft_update


@dataclass
class Args(RunArgs):
    env_id: str = "simple_spread"
    """an environment with one team and discrete actions; its reward is the mean of its agents'"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 1_280_000
    """environment steps, summed over environments but not over agents"""
    num_envs: int = 128
    """environments stepped together"""

    mixer: Literal["qmix", "vdn"] = "qmix"
    """how the agents' Q-values are mixed into the team's"""
    learning_rate: float = 3e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.8
    """discount factor"""
    tau: float = 0.05
    """soft update rate of the target networks, applied at each update"""
    batch_size: int = 64
    """sequences in each update"""
    sequence_length: int = 3
    """steps in a sequence: how far back gradients reach"""
    buffer_size: int = 100_000
    """joint transitions in the replay buffer"""
    learning_starts: int = 6_400
    """environment steps before the first update"""
    steps_per_update: float = 128
    """environment steps for each update"""
    start_e: float = 1.0
    """initial ε of each agent's ε-greedy exploration"""
    end_e: float = 0.05
    """final ε"""
    exploration_fraction: float = 0.3
    """fraction of the run over which ε decays"""
    hidden_size: int = 64
    """width of the agents' network and its GRU; the mixer has half of it"""
    max_grad_norm: float = 10.0
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    whole_episodes: bool = False
    """replay sequences as long as the time limit, each from the start of an episode, in place of --sequence-length"""
    last_action: bool = False
    """tell each agent its last action"""
    agent_ids: bool = True
    """tell each agent its index"""
    norm_obs: bool = False
    """standardise observations, and the mixer's state, by their running mean and standard deviation"""
    td_lambda: float = 0.0
    """λ of Peng's Q(λ) targets; 0 gives one-step targets"""
    reward_scale: float = 1.0
    """multiplies the training rewards; raise it if they are sparse and small"""

    eval_interval: int = 200_000
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 1_000
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="batch_size sequence_length buffer_size steps_per_update hidden_size exploration_fraction "
            "reward_scale",
            non_negative="learning_rate learning_starts max_grad_norm",
            fractions="gamma tau start_e end_e td_lambda",
        )
        least = (self.sequence_length + 1) * self.num_envs
        if not self.whole_episodes and min(self.learning_starts, self.buffer_size) < least:
            raise RunError(
                f"This --sequence-length and --num-envs need --learning-starts and --buffer-size of at least {least:,}."
            )


PRESETS: dict[str, dict[str, Any]] = {
    "foraging": {
        "env_id": "foraging",
        "total_timesteps": 1_984_000,
        "num_envs": 64,
        "learning_rate": 2e-3,
        "gamma": 0.9,
        "batch_size": 16,
        "buffer_size": 200_000,
        "steps_per_update": 192,
        "exploration_fraction": 0.1,
        "td_lambda": 0.7,
        "reward_scale": 20.0,
        **dict.fromkeys(["whole_episodes", "last_action", "norm_obs"], True),
    },
}
SUPPORTS = Supports(actions=(spaces.MultiDiscrete,), masks=True, agents="one team")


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

    def __init__(self, agents: int, state_size: int, hidden: int) -> None:
        super().__init__()
        self.sizes = [agents * hidden, hidden, hidden, 1]
        self.hypernetwork = nn.Sequential(
            nn.Linear(state_size, 2 * hidden), nn.ReLU(), OutputLinear(2 * hidden, sum(self.sizes))
        )

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        """[..., agents] and [..., state] to [...]."""
        first, bias, second, offset = self.hypernetwork(state).split(self.sizes, dim=-1)
        first = first.abs().unflatten(-1, (values.shape[-1], -1))
        hidden = nn.functional.elu((values[..., None] * first).sum(-2) + bias)
        return (hidden * second.abs()).sum(-1) + offset[..., 0]


class Sum(nn.Module):
    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        return values.sum(-1)


def standardised(x: Tensor, moments: RunningMoments | None) -> Tensor:
    """Replay holds raw values, so that old rows are scaled by today's moments."""
    return moments.standardise(x, learn=False).view_as(x) if moments else x


def chosen(values: Tensor, action: Tensor, alive: Tensor | None) -> Tensor:
    """Each agent's value of its action, [..., agents]. The dead add nothing to the team's."""
    value = values.gather(-1, action[..., None]).squeeze(-1)
    return value if alive is None else torch.where(alive, value, 0.0)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """Of the team. Every tensor is [steps, batch]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + gamma * next_value)


def lambda_return(one_step: Tensor, next_value: Tensor, done: Tensor, decay: float) -> Tensor:
    """In each one-step target, the next target takes the share λ of the next value's place. `decay` is γλ."""
    target = one_step.clone()
    for t in reversed(range(len(target) - 1) if decay else ()):
        target[t] += torch.where(done[t], 0.0, decay * (target[t + 1] - next_value[t]))
    return target


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    obs, info = env.reset(seed=args.seed)
    SUPPORTS.check(env, args.env_id)
    team_check = TeamCheck(run, env, lambda count: gpu_envs.make(args.env_id, count, run.device, **args.env_kwargs))
    team_check.require_common_goal("use mappo_gpu, which trains each agent on its own")
    carried: dict[str, Tensor] = {name: info[name] for name in ("state", "alive", "action_mask") if name in info}
    warn_if_unscaled({} if args.norm_obs else {"observations": obs, **carried}, "add --norm-obs")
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

    def view(obs: Tensor, info: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        """What the networks take. The dead see zeros."""
        seen = {name: info[prefix + name] for name in carried}
        seen["obs"] = torch.where(seen["alive"][..., None], obs, 0.0) if "alive" in seen else obs
        return {prefix + name: value for name, value in seen.items()}

    def state_of(batch: dict[str, Tensor], prefix: str = "") -> Tensor:
        if "state" in carried:
            return standardised(batch[prefix + "state"].float().flatten(2), state_moments)
        return standardised(batch[prefix + "obs"], policy.obs_moments).flatten(2)

    policy = Policy(env, args).to(run.device)
    state_size = math.prod(env.info_shapes.get("state", (obs.shape[1], policy.first.in_features)))
    mixer = Mixer(obs.shape[1], state_size, (args.hidden_size + 1) // 2) if args.mixer == "qmix" else Sum()
    mixer = mixer.to(run.device)
    target_policy = copy.deepcopy(policy).requires_grad_(False)
    target_mixer = copy.deepcopy(mixer).requires_grad_(False)
    target_policy.obs_moments = policy.obs_moments
    state_moments = RunningMoments(state_size).to(run.device) if args.norm_obs and "state" in carried else None
    optimizer = Adam([*policy.parameters(), *mixer.parameters()], args.learning_rate)
    hidden = torch.zeros(*obs.shape[:2], args.hidden_size + policy.recalled, device=run.device)
    epsilon = torch.zeros((), device=run.device)

    number, (given, memory) = hidden[:, 0, 0], policy.recall(obs.float(), hidden)
    half = {} if args.whole_episodes else {"hidden": torch.float16}
    example = {**view(given, info), **view(given, info, "final_"), **dict.fromkeys(half, memory)}
    example |= {"action": hidden[..., 0].long(), "reward": number, "terminated": number.bool(), "done": number.bool()}
    successors: dict[str, str] = {name: f"final_{name}" for name in ("obs", "state") if name in example}
    replay = ReplayBuffer(args.buffer_size, example, run.device, successors=successors, storage_dtypes=half)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        given, memory = policy.recall(obs.float(), hidden)
        seen = view(given, carried)
        if policy.obs_moments:
            policy.obs_moments.update(seen["obs"].flatten(0, 1))
        if state_moments:
            state_moments.update(seen["state"].reshape(-1, state_size))
        with run.autocast():
            next_memory = policy.remember(policy.encode(seen["obs"]), memory)
        values, mask = policy.last(next_memory), seen.get("action_mask")
        greedy, random = policy.best(values, mask), policy.best(torch.rand_like(values), mask)
        action = torch.where(torch.rand_like(hidden[..., 0]) < epsilon, random, greedy)
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        final = view(policy.with_action(info["final_obs"].float(), action), info, "final_")
        done = terminated | truncated
        outcome = {"reward": reward.float().mean(1), "terminated": terminated, "done": done}
        replay.add(**seen, **dict.fromkeys(half, memory), action=action, **final, **outcome)
        hidden.copy_(torch.where(done[:, None, None], 0.0, policy.with_action(next_memory, action)))
        obs.copy_(next_obs)
        for name, value in carried.items():
            value.copy_(info[name])
        return {"hidden state": next_memory, "observation": final["final_obs"], "reward": reward}

    def update() -> dict[str, Tensor]:
        batch = (replay.sample_episodes if args.whole_episodes else replay.sample_sequences)(args.batch_size, length)
        start = batch["hidden"][0] if half else hidden.new_zeros(args.batch_size, obs.shape[1], args.hidden_size)
        sequence = batch["obs"], batch["final_obs"], start, batch["done"]
        with run.autocast():
            values, next_values = policy.unroll(*sequence)
            value = mixer(chosen(values, batch["action"], batch.get("alive")), state_of(batch))
        with torch.no_grad(), run.autocast():
            next_action = policy.best(next_values, batch.get("final_action_mask"))
            _, target_values = target_policy.unroll(*sequence)
            next_own = chosen(target_values, next_action, batch.get("final_alive"))
            next_value = target_mixer(next_own, state_of(batch, "final_"))
        target = td_target(args.reward_scale * batch["reward"], next_value, batch["terminated"], args.gamma)
        loss = (value - lambda_return(target, next_value, batch["done"], args.gamma * args.td_lambda)).square().mean()
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        soft_update(target_policy, policy, args.tau)
        soft_update(target_mixer, mixer, args.tau)
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach(), "losses/grad_norm": norm}

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    networks: dict[str, Any] = {"policy": policy, "mixer": mixer}
    networks |= {"target_policy": target_policy, "target_mixer": target_mixer}
    networks |= {"state_moments": state_moments} if state_moments else {}
    run.restore(env, obs, info=carried, episode={"hidden": hidden}, optimizer=optimizer, replay=replay, **networks)

    collect_fast, update_fast = run.accelerate(collect, capturable=env.capturable), run.accelerate(update)

    with run:
        while run.step < args.total_timesteps:
            progress = run.step / args.total_timesteps
            epsilon.fill_(args.start_e + (args.end_e - args.start_e) * min(1, progress / args.exploration_fraction))
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - progress))
            run.step += args.num_envs
            run.watch(collect_fast())
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
