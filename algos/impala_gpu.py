"""IMPALA: slow simulators step at their own pace, and V-trace corrects for the policy's lag.

Espeholt et al., "IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner Architectures" (2018),
arXiv:1802.01561, with the central batched inference of "SEED RL" (2019), arXiv:1910.06591.

Simulators run in worker processes, inference in a thread, and learning in the main one. Unlike the paper: Adam,
normalised observations and rewards, a bound on the lag, and a time limit that bootstraps from the last observation.

    python impala_gpu.py --env-id my_sim.py:MySim --num-envs 32
"""

import contextlib
import copy
import functools
import math
import queue
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_buffers.run import Adam, FastTanh, Run, RunArgs, RunError, check_flags, launch


@dataclass
class Args(RunArgs):
    env_id: str = "gym:CartPole-v1"
    """a single-agent environment with Discrete or bounded Box actions"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment; worker_processes is by default one for each"""
    seed: int = 1
    """seed of the weights, the environments and the exploration; it repeats a run only with --no-async"""
    total_timesteps: int = 122_880
    """environment steps, summed over environments, dropped trajectories included"""
    num_envs: int = 16
    """environments"""

    no_async: bool = False
    """lockstep: every step waits for all environments, and learning takes turns with them"""
    max_batch: int = 4
    """inference runs when this many environments wait"""
    max_wait_ms: float = 1.0
    """or when one has waited this long"""
    max_staleness: int = 16
    """a trajectory begun more updates ago than this is dropped"""
    queue_size: int = 16
    """slots for trajectories, beyond one for each environment; when all are taken, inference waits"""
    step_timeout: float = 60.0
    """seconds after which a worker counts as hung, and is restarted"""
    max_failures: int = 5
    """crashes or hangs of one worker, each within 1,000 steps of the last, that end the run"""

    learning_rate: float = 3e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.99
    """discount factor"""
    num_steps: int = 16
    """steps in a trajectory"""
    batch_size: int = 8
    """trajectories in an update; it must divide --num-envs"""
    rho_clip: float = 1.0
    """largest importance weight of a step's own error"""
    c_clip: float = 1.0
    """largest importance weight with which later errors pass through a step"""
    ent_coef: float = 0.001
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """largest norm of the whole gradient; 0 turns clipping off"""
    norm_reward: bool = True
    """multiply rewards by sqrt(1 - gamma) over their running root mean square"""
    hidden_size: int = 64
    """width of the two hidden layers of the actor and of the critic"""

    precision: Literal["fp32", "tf32", "bf16", "auto"] = "fp32"
    """of the critic's hidden layers; auto is bf16 where the hardware has it"""
    log_interval: int = 2_000
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = 100_000
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 16
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_envs max_batch step_timeout max_failures num_steps batch_size rho_clip c_clip hidden_size",
            non_negative="max_wait_ms max_staleness queue_size learning_rate ent_coef vf_coef max_grad_norm",
            fractions="gamma",
        )
        if self.num_envs % self.batch_size:
            raise RunError(f"--batch-size {self.batch_size} must divide --num-envs {self.num_envs}.")
        if self.max_staleness < (lag := self.num_envs // self.batch_size - 1):
            raise RunError(f"Even in lockstep the lag reaches {lag}: raise --max-staleness or --batch-size.")


PRESETS: dict[str, dict[str, Any]] = {}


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


def mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], FastTanh(), layers[1], FastTanh(), layers[2])


class Policy(nn.Module):
    """Discrete actions count from 0, and continuous ones span -1 to 1, until `to_env`."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        space = env.single_action_space
        if isinstance(space, spaces.Discrete):
            self.discrete, self.size, self.first_action = True, int(space.n), int(space.start)
        elif isinstance(space, spaces.Box) and (space.high - space.low < 1e9).all():
            self.discrete, self.size = False, space.low.size
            self.low, self.high = nn.Buffer(torch.tensor(space.low)), nn.Buffer(torch.tensor(space.high))
            self.log_std = nn.Parameter(torch.full((self.size,), -0.5))
        else:
            raise RunError(f"IMPALA needs Discrete or bounded Box actions, not {space}.")
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size)
        self.actor = mlp(self.obs_size, args.hidden_size, self.size, output_gain=0.01)
        masks = {"action_mask": torch.ones(self.size, dtype=torch.bool)}
        self.extra_inputs = masks if "action_mask" in env.info_shapes else {}

    def features(self, obs: Tensor) -> Tensor:
        return self.obs_moments.scale(obs.reshape(-1, self.obs_size).double() - self.obs_moments.mean)

    def output(self, obs: Tensor, action_mask: Tensor | None) -> Tensor:
        """Logits or means, [batch, size]."""
        output = self.actor(self.features(obs))
        return output if action_mask is None else output.masked_fill(~action_mask.reshape(-1, self.size), -1e9)

    def sample(self, output: Tensor) -> Tensor:
        if self.discrete:  # the Gumbel-max trick
            return (output - (-torch.rand_like(output).clamp(min=1e-20).log()).log()).argmax(1)
        return output + self.log_std.exp() * torch.randn_like(output)

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        if self.discrete:
            log_probs = output.log_softmax(1)
            return log_probs.gather(1, action[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1)
        log_scale = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        distance = ((action - output) * (-self.log_std).exp()).square().sum(1)
        return -0.5 * distance - log_scale, (log_scale + 0.5 * self.size).expand_as(distance)

    def to_env(self, action: Tensor) -> Tensor:
        if self.discrete:
            return action + self.first_action
        return torch.lerp(self.low, self.high, (action.clamp(-1, 1).view(-1, *self.low.shape).to(self.low) + 1) / 2)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        output = self.output(obs, action_mask)
        return self.to_env(output.argmax(1) if self.discrete else output)


class Inference:
    """Answers environments with a copy of the policy, and writes their steps into slots of [steps, slots, ...].

    A slot goes round: from `free` to an environment, to `full`, to the learner, and back.
    """

    def __init__(self, env: gpu_envs.AsyncEnv, seen: dict[str, Tensor], policy: Policy, args: Args) -> None:
        self.env, self.seen, self.args = env, seen, args
        self.policy, self.device = copy.deepcopy(policy).requires_grad_(False), policy.obs_moments.mean.device
        number, slots = torch.zeros(args.num_envs), args.num_envs + args.queue_size
        action = number.long() if policy.discrete else torch.zeros(args.num_envs, policy.size)
        example = {**seen, "action": action, "log_prob": number, "reward": number, "next_obs": seen["obs"]}
        example |= {"terminated": number.bool(), "done": number.bool(), "version": number.long()}
        self.slots = {name: x.new_zeros(args.num_steps, slots, *x.shape[1:]) for name, x in example.items()}
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.full: queue.SimpleQueue[int | BaseException] = queue.SimpleQueue()
        for slot in range(slots):
            self.free.put(slot)
        self.slot, self.position = number.long() - 1, number.long()  # of each environment; -1 is no slot
        self.version = torch.zeros((), dtype=torch.int64)
        self.totals: dict[str, float] = defaultdict(float)  # since `counted_from`
        self.counted_from = time.perf_counter()
        self.lock, self.stopping = threading.Lock(), False
        self.thread = threading.Thread(target=self.serve, daemon=True)

    def act(self, ids: Tensor) -> None:
        began, at = time.perf_counter(), (self.position[ids], self.slot[ids])
        seen = {name: value[ids] for name, value in self.seen.items()}
        mask = seen["action_mask"].to(self.device) if "action_mask" in seen else None
        output = self.policy.output(seen["obs"].to(self.device), mask)
        action = self.policy.sample(output)
        self.env.send(ids, self.policy.to_env(action))
        log_prob = self.policy.log_prob_and_entropy(output, action)[0]
        for name, value in {**seen, "action": action, "log_prob": log_prob, "version": self.version}.items():
            self.slots[name][at] = value.cpu()
        self.totals["requests"] += len(ids)
        self.totals["batches"] += 1
        self.totals["inference"] += time.perf_counter() - began

    def store(self, results: dict[str, Tensor]) -> None:
        began, ids = time.perf_counter(), results["id"]
        at = (self.position[ids], self.slot[ids])
        results = results | {"next_obs": results["final_obs"], "done": results["terminated"] | results["truncated"]}
        for name in ("reward", "next_obs", "terminated", "done"):
            self.slots[name][at] = results[name]
        for name, value in self.seen.items():
            value[ids] = results[name]
        # After a restart the slot is written again from its beginning.
        self.position[ids] = position = (at[0] + 1).masked_fill(results["restarted"], 0)
        for finished in ids[position == self.args.num_steps].tolist():
            self.full.put(int(self.slot[finished]))
            self.slot[finished], self.position[finished] = -1, 0
        self.totals["simulation"] += float(results["seconds"].sum()) / self.args.num_envs
        self.totals["inference"] += time.perf_counter() - began

    def lockstep(self) -> None:
        """One trajectory from every environment."""
        began = time.perf_counter()
        self.slot.copy_(torch.tensor([self.free.get() for _ in self.slot]))
        while len(ids := (self.slot >= 0).nonzero()[:, 0]):
            self.act(ids)
            self.store(self.env.receive())
        self.totals["waiting"] += time.perf_counter() - began

    def serve(self) -> None:
        """The thread's loop. An environment with no slot waits for one, which holds simulation to learning's pace."""
        ids, slotless = torch.zeros(0, dtype=torch.int64), list(range(self.args.num_envs))
        try:
            while not self.stopping:
                while slotless and not self.free.empty():
                    self.slot[slotless[0]] = self.free.get()
                    ids = torch.cat([ids, torch.tensor([slotless.pop(0)])])
                with self.lock:
                    for batch in ids.split(self.args.max_batch) if len(ids) else ():
                        self.act(batch)
                if len(slotless) == self.args.num_envs:
                    time.sleep(0.001)
                results = self.env.receive(
                    self.args.max_batch, self.args.max_wait_ms / 1000, 0.005 if slotless else 0.1
                )
                with self.lock:
                    self.store(results)
                has_slot = self.slot[results["id"]] >= 0
                ids, slotless = results["id"][has_slot], slotless + results["id"][~has_slot].tolist()
        except BaseException as error:
            self.full.put(error)

    def stop(self) -> None:
        self.stopping = True
        if self.thread.is_alive():
            self.thread.join()

    def take(self, batch: dict[str, Tensor]) -> int:
        """Fill the learner's batch. Returns how many trajectories that used up, the stale ones included."""
        began, used = time.perf_counter(), 0
        lags: dict[int, int] = {}
        while len(lags) < self.args.batch_size:
            if isinstance(slot := self.full.get(), BaseException):
                raise slot
            if (lag := int(self.version - self.slots["version"][0, slot])) > self.args.max_staleness:
                self.free.put(slot)
            else:
                lags[slot] = lag
            used += 1
        for name, value in batch.items():
            value.copy_(self.slots[name][:, list(lags)])
        for slot in lags:
            self.free.put(slot)
        self.totals["waiting"] += time.perf_counter() - began
        self.totals["lag"] += sum(lags.values())
        self.totals["used"] += used
        return used

    def publish(self, policy: Policy) -> None:
        with self.lock:
            self.policy.load_state_dict(policy.state_dict())
            self.version += 1

    def metrics(self) -> dict[str, float]:
        """Of an iteration, which learns from as many trajectories as there are environments."""
        totals, seconds = self.totals, time.perf_counter() - self.counted_from
        return {
            "charts/policy_lag": totals["lag"] / self.args.num_envs,
            "charts/dropped_share": 1 - self.args.num_envs / totals["used"],
            **({"charts/inference_batch": totals["requests"] / totals["batches"]} if totals["batches"] else {}),
            "idle/simulation": 1 - totals["simulation"] / seconds,
            "idle/inference": 1 - totals["inference"] / seconds,
            "idle/learning": totals["waiting"] / seconds,
        }


def vtrace(
    ratio: Tensor,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The critic's targets and the actor's advantages. Every tensor is [steps, trajectories]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap. Both stop the sum.
    error = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    rho = ratio.clamp(max=rho_clip)
    correction, carry = rho * error, gamma * ratio.clamp(max=c_clip) * ~done
    # correction[t] += carry[t] * correction[t + 1] from the end, in log2(steps) passes that each double the reach.
    for doubling in range((len(reward) - 1).bit_length()):
        shift = (0, 0, -(2**doubling), 2**doubling)
        correction = correction + carry * nn.functional.pad(correction, shift)
        carry = carry * nn.functional.pad(carry, shift)
    return value + correction, rho * (error + gamma * ~done * nn.functional.pad(correction, (0, 0, -1, 1)))


def clip_gradients(gradients: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, scaled down together if their joint norm is too large, and that norm."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    scale = max_norm / norm.clamp(min=max_norm) if max_norm else 1.0
    return [gradient * scale for gradient in gradients], norm


def main(args: Args) -> dict[str, Any]:
    size = args.batch_size * args.num_steps
    run = Run(args, __file__, product_size=size * args.hidden_size**2)
    make = functools.partial(gpu_envs.make_async, step_timeout=args.step_timeout, max_failures=args.max_failures)
    env = make(args.env_id, args.num_envs, **args.env_kwargs)
    if env.agents is not None:
        raise RunError(f"This script trains one agent, and {args.env_id} has {len(env.agents)}: use mappo_gpu.")
    obs, info = env.reset(seed=args.seed)
    masks = {name: info[name] for name in ("action_mask",) if name in info}

    policy = Policy(env, args).to(run.device)
    critic = mlp(policy.obs_size, args.hidden_size, 1, output_gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    reward_moments = RunningMoments(1).to(run.device)
    inference = Inference(env, {"obs": obs, **masks}, policy, args)
    batch = {name: x[:, : args.batch_size].to(run.device, copy=True) for name, x in inference.slots.items()}

    def update() -> dict[str, Tensor]:
        reward = batch["reward"]
        policy.obs_moments.update(batch["obs"].reshape(size, -1))
        if args.norm_reward:
            reward_moments.update(reward.flatten())
            mean_square = reward_moments.variance + reward_moments.mean.square() + 1e-8
            reward = reward * (max(1 - args.gamma, 1e-3) / mean_square).sqrt().float()
        output = policy.output(batch["obs"], batch.get("action_mask"))
        log_prob, entropy = policy.log_prob_and_entropy(output, batch["action"].flatten(0, 1))
        with run.autocast():
            hidden = critic[:-1](policy.features(torch.stack([batch["obs"], batch["next_obs"]])))
        value, next_value = critic[-1](hidden.float()).view(2, *reward.shape)  # rounded values would drown advantages
        with torch.no_grad():
            ratio, ends = (log_prob.view_as(reward) - batch["log_prob"]).exp(), (batch["terminated"], batch["done"])
            target, advantage = vtrace(ratio, reward, value, next_value, *ends, args.gamma, args.rho_clip, args.c_clip)
        actor_loss, critic_loss = -(advantage.flatten() * log_prob).mean(), 0.5 * (value - target).square().mean()
        loss = actor_loss - args.ent_coef * entropy.mean() + args.vf_coef * critic_loss
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach().mean(),
            "losses/approx_kl": ratio - 1 - ratio.clamp(min=1e-20).log(),
            "losses/values": value.detach(),
            "losses/grad_norm": norm,
        }

    def make_on_cpu(env_id: str, num_envs: int, device: str, **kwargs: Any) -> gpu_envs.Env:
        """With no more workers than training has."""
        return make(env_id, num_envs, **kwargs | ({"worker_processes": env.processes} if env.processes else {}))

    def evaluate() -> gpu_envs.Evaluation:
        on_cpu = copy.deepcopy(policy).cpu()
        return gpu_envs.evaluate(on_cpu, args.env_id, args.eval_episodes, "cpu", args.env_kwargs, make=make_on_cpu)

    parts: dict[str, Any] = {"critic": critic, "optimizer": optimizer, "reward_moments": reward_moments}
    run.restore(env, obs, info=masks, policy=policy, version=inference.version, **parts)
    inference.policy.load_state_dict(policy.state_dict())

    update_fast, updates = run.accelerate(update), 0

    with run, contextlib.ExitStack() as running:
        running.callback(inference.stop)
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            # The first updates compile and capture, which no other thread may disturb.
            if args.no_async or env.in_step or updates < 4:
                inference.lockstep()
            elif inference.thread.ident is None:
                inference.thread.start()
            for _ in range(args.num_envs // args.batch_size):
                run.step += inference.take(batch) * args.num_steps
                seen = {"observation": "obs", "action": "action", "next observation": "next_obs", "reward": "reward"}
                run.watch({label: batch[name] for label, name in seen.items()}, steps=args.num_steps)
                run.log(update_fast())
                inference.publish(policy)
                updates += 1
            with inference.lock:  # evaluations and checkpoints set the random state, so inference pauses
                run.log(inference.metrics())
                run.end_iteration(evaluate)
                inference.totals, inference.counted_from = defaultdict(float), time.perf_counter()
        inference.stop()
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
