"""QMIX: recurrent Q-learning for a team, whose value is a learned, rising function of its agents' values.

Rashid et al., "QMIX: Monotonic Value Function Factorisation for Deep Multi-Agent Reinforcement Learning" (2018),
arXiv:1803.11485. With --mixer vdn it is their sum (Sunehag et al., 2017, arXiv:1706.05296).

Unlike the paper, it replays short windows from the hidden state that was stored with them, rather than whole episodes.
It uses double Q-learning, Adam and soft target updates, and agents are not told their last action.

    python qmix_gpu.py --env-id two_step --total-timesteps 20_000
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
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, check_flags, launch, warn_if_unscaled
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
    """how the agents' values make the team's"""
    learning_rate: float = 3e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.8
    """discount factor"""
    tau: float = 0.05
    """how far the target networks move towards the learned ones in each update"""
    batch_size: int = 64
    """sequences in each update"""
    sequence_length: int = 3
    """steps in a sequence: how far back gradients reach"""
    buffer_size: int = 100_000
    """joint transitions that replay holds"""
    learning_starts: int = 6_400
    """environment steps before the first update"""
    steps_per_update: float = 128
    """environment steps for each update"""
    start_e: float = 1.0
    """each agent's chance of a random action, at the start"""
    end_e: float = 0.05
    """that chance at the end of its decline"""
    exploration_fraction: float = 0.3
    """the share of the run over which it declines"""
    hidden_size: int = 64
    """width of the agents' network and its memory; the mixer has half of it"""
    max_grad_norm: float = 10.0
    """largest norm of the whole gradient; 0 turns clipping off"""

    eval_interval: int = 200_000
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 1_000
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="batch_size sequence_length buffer_size steps_per_update hidden_size exploration_fraction",
            non_negative="learning_rate learning_starts max_grad_norm",
            fractions="gamma tau start_e end_e",
        )
        if min(self.learning_starts, self.buffer_size) < (least := (self.sequence_length + 1) * self.num_envs):
            raise RunError(
                f"This --sequence-length and --num-envs need --learning-starts and --buffer-size of at least {least:,}."
            )


PRESETS: dict[str, dict[str, Any]] = {}
SUPPORTS = Supports(actions=(spaces.MultiDiscrete,), masks=True, agents="one team")


class Policy(nn.Module):
    """One recurrent network for all agents. A bias of its own tells each agent which it is."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        sizes, hidden = torch.tensor(env.agents.action_sizes), args.hidden_size
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.real = nn.Buffer(torch.arange(int(sizes.max())) < sizes[:, None])  # an agent's choices, not its padding
        self.first, self.last = nn.Linear(max(env.agents.obs_sizes), hidden), OutputLinear(hidden, self.real.shape[1])
        self.identity = nn.Parameter(0.1 * torch.randn(len(sizes), hidden))
        self.of_input, self.of_hidden = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, 3 * hidden)
        self.extra_inputs = {"hidden": torch.zeros(len(sizes), hidden), **gpu_envs.mask_inputs(env)}

    def encode(self, obs: Tensor) -> Tensor:
        """The part of a step that needs no memory, so a whole sequence's can be done at once."""
        return self.of_input((self.first(obs) + self.identity).relu())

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
        hidden = self.remember(self.encode(obs.float()), hidden)
        action = self.best(self.last(hidden), action_mask)
        return self.actions(action).view_as(action), hidden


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


def chosen(values: Tensor, action: Tensor, alive: Tensor | None) -> Tensor:
    """Each agent's value of its action, [..., agents]. The dead add nothing to the team's."""
    value = values.gather(-1, action[..., None]).squeeze(-1)
    return value if alive is None else torch.where(alive, value, 0.0)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """Of the team. Every tensor is [steps, batch]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + gamma * next_value)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **args.env_kwargs)
    obs, info = env.reset(seed=args.seed)
    SUPPORTS.check(env, args.env_id)
    carried: dict[str, Tensor] = {name: info[name] for name in ("state", "alive", "action_mask") if name in info}
    warn_if_unscaled({"observations": obs, **carried}, "rescale them in the simulator, or use mappo_gpu --norm-obs")

    def view(obs: Tensor, info: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        """What the networks take. The dead see zeros."""
        seen = {name: info[prefix + name] for name in carried}
        seen["obs"] = torch.where(seen["alive"][..., None], obs.float(), 0.0) if "alive" in seen else obs.float()
        return {prefix + name: value for name, value in seen.items()}

    def state_of(batch: dict[str, Tensor], prefix: str = "") -> Tensor:
        return batch[prefix + ("state" if "state" in carried else "obs")].float().flatten(2)

    policy = Policy(env, args).to(run.device)
    state_size = math.prod(env.info_shapes.get("state", obs.shape[1:]))
    mixer = Mixer(obs.shape[1], state_size, (args.hidden_size + 1) // 2) if args.mixer == "qmix" else Sum()
    mixer = mixer.to(run.device)
    target_policy = copy.deepcopy(policy).requires_grad_(False)
    target_mixer = copy.deepcopy(mixer).requires_grad_(False)
    optimizer = Adam([*policy.parameters(), *mixer.parameters()], args.learning_rate)
    hidden = torch.zeros(*obs.shape[:2], args.hidden_size, device=run.device)
    epsilon = torch.zeros((), device=run.device)

    number = hidden[:, 0, 0]
    example = {**view(obs, info), **view(obs, info, "final_"), "hidden": hidden, "action": hidden[..., 0].long()}
    example |= {"reward": number, "terminated": number.bool(), "done": number.bool()}
    successors: dict[str, str] = {name: f"final_{name}" for name in ("obs", "state") if name in example}
    half = {"hidden": torch.float16}
    replay = ReplayBuffer(args.buffer_size, example, run.device, successors=successors, storage_dtypes=half)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        seen = view(obs, carried)
        with run.autocast():
            next_hidden = policy.remember(policy.encode(seen["obs"]), hidden)
        values, mask = policy.last(next_hidden), seen.get("action_mask")
        greedy, random = policy.best(values, mask), policy.best(torch.rand_like(values), mask)
        action = torch.where(torch.rand_like(hidden[..., 0]) < epsilon, random, greedy)
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        final, done = view(info["final_obs"], info, "final_"), terminated | truncated
        outcome = {"reward": reward.float().mean(1), "terminated": terminated, "done": done}
        replay.add(**seen, hidden=hidden, action=action, **final, **outcome)
        hidden.copy_(torch.where(done[:, None, None], 0.0, next_hidden))
        obs.copy_(next_obs)
        for name, value in carried.items():
            value.copy_(info[name])
        return {"hidden state": next_hidden, "observation": final["final_obs"], "reward": reward}

    def update() -> dict[str, Tensor]:
        batch = replay.sample_sequences(args.batch_size, args.sequence_length)
        sequence = batch["obs"], batch["final_obs"], batch["hidden"][0], batch["done"]
        with run.autocast():
            values, next_values = policy.unroll(*sequence)
            value = mixer(chosen(values, batch["action"], batch.get("alive")), state_of(batch))
        with torch.no_grad(), run.autocast():
            next_action = policy.best(next_values, batch.get("final_action_mask"))
            _, target_values = target_policy.unroll(*sequence)
            next_own = chosen(target_values, next_action, batch.get("final_alive"))
            next_value = target_mixer(next_own, state_of(batch, "final_"))
        loss = (value - td_target(batch["reward"], next_value, batch["terminated"], args.gamma)).square().mean()
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        soft_update(target_policy, policy, args.tau)
        soft_update(target_mixer, mixer, args.tau)
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach(), "losses/grad_norm": norm}

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, args.env_kwargs, run.accelerate)
    networks = {"policy": policy, "mixer": mixer, "target_policy": target_policy, "target_mixer": target_mixer}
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
