"""MBPO: SAC on short rollouts that an ensemble of learned dynamics imagines from real states.

Janner et al., "When to Trust Your Model: Model-Based Policy Optimization" (2019), arXiv:1906.08253.

The members' weights are stacked, so that one matrix product serves them all. Unlike the paper: the ensemble learns at
every update, with no held-out set and no choice of its best members; it also learns where episodes terminate; the
horizon is fixed; some imagined actions are random; and observations and rewards are normalised.

    python mbpo_gpu.py --env-id gym:Pendulum-v1
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, flag, launch, rules
from gpu_buffers.run.networks import OutputLinear, RunningMoments, StackedLinear, StackedOutputLinear, soft_update


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "Pendulum-v1"
    """a single-agent environment with bounded Box actions"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(24_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = 4
    """environments stepped together"""

    learning_rate: flag.NonNegative = 2e-3
    """Adam's learning rate, for the actor, the critics and the ensemble"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    tau: flag.Fraction = 0.02
    """soft update rate of the target networks, applied at each update"""
    batch_size: flag.BatchSize = 128
    """transitions in each update, of SAC and of each member of the ensemble"""
    buffer_size: flag.Count = 100_000
    """transitions in each replay buffer: the real one, and the imagined one"""
    learning_starts: flag.WarmUp = 200
    """real steps before the first update"""
    steps_per_update: flag.UpdatePeriod = 0.25
    """real steps for each update; 0.25 makes four updates a step"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers of every network"""
    alpha: flag.Positive = 0.05
    """entropy temperature α; with --autotune, its initial value"""
    autotune: bool = True
    """tune α so that the policy has the target entropy"""
    target_entropy_scale: flag.NonNegative = 1.0
    """the target entropy is minus this times the action's dimension, with actions scaled to -1 to 1"""
    norm_reward: bool = True
    """divide rewards by their running root mean square"""

    ensemble_size: flag.Count = 5
    """models of the dynamics"""
    horizon: flag.Count = 8
    """imagined steps from a real state"""
    num_rollouts: flag.Count = 16
    """rollouts imagined before each update"""
    random_share: flag.Fraction = 0.25
    """fraction of imagined actions that are uniformly random, so that the critics see more than the policy's"""
    real_share: flag.Fraction = 0.05
    """the share of SAC's batch that is real"""

    log_interval: int = 200
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.horizon > 1000:
            raise RunError("Every update imagines --horizon steps, so it can be 1,000 at most.")
        if self.buffer_size < (least := max(self.num_envs, self.num_rollouts)):
            raise RunError(f"These --num-envs and --num-rollouts need a --buffer-size of at least {least:,}.")


PRESETS = task_presets("mbpo_gpu")
SUPPORTS = Supports(actions=(spaces.Box,))


def relu_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first, second = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True), OutputLinear(hidden, outputs))


def stacked_layers(count: int, inputs: int, hidden: int, outputs: int, activation: type[nn.Module]) -> nn.Sequential:
    """Separate networks: [count, inputs, batch] to [count, outputs, batch]."""
    first, second = StackedLinear(count, inputs, hidden), StackedLinear(count, hidden, hidden)
    return nn.Sequential(first, activation(), second, activation(), StackedOutputLinear(count, hidden, outputs))


class Policy(nn.Module):
    """In training an action is [batch, entries], from −1 to 1."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size)
        self.actor = relu_mlp(self.obs_size, args.hidden_size, 2 * self.actions.size)

    def gaussian(self, obs: Tensor) -> Tensor:
        """Means and log deviations, side by side."""
        return self.actor(self.obs_moments.standardise(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.gaussian(obs)[:, : self.actions.size].tanh())


class Ensemble(nn.Module):
    """Each member gives a Gaussian over a step's outcome, which is the state's change and then the reward."""

    def __init__(self, state_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.count, self.size = args.ensemble_size, state_size + 1
        self.state_moments, self.outcome_moments = RunningMoments(state_size), RunningMoments(self.size)
        self.members = stacked_layers(
            self.count, state_size + action_size, args.hidden_size, 2 * self.size + 1, nn.SiLU
        )

    def forward(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each member takes an equal stretch of the rows.

        Returns the standardised outcome's mean and log deviation, each [rows, size], and termination's logit [rows].
        """
        inputs = torch.cat([self.state_moments.standardise(state), action], 1)
        output = self.members(inputs.unflatten(0, (self.count, -1)).transpose(1, 2)).transpose(1, 2).flatten(0, 1)
        log_std = -5 + 5.5 * output[:, self.size : -1].sigmoid()  # bounded, for states far from the data
        return output[:, : self.size], log_std, output[:, -1] - 5  # terminations are rare

    def step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, the reward and `terminated`, each row from a member drawn for it."""
        rows = torch.arange(len(state), device=state.device)
        drawn = rows + len(state) * torch.randint_like(rows, self.count)
        mean, log_std, logit = (x[drawn] for x in self(state.repeat(self.count, 1), action.repeat(self.count, 1)))
        outcome, moments = mean + log_std.exp() * torch.randn_like(mean), self.outcome_moments
        outcome = (moments.mean + outcome * (moments.variance + moments.floor).sqrt()).float()
        return state + outcome[:, :-1], outcome[:, -1], torch.rand_like(logit) < logit.sigmoid()

    def standardise(self, outcome: Tensor) -> Tensor:
        """Not clipped, since a rare reward may be a hundred deviations."""
        moments = self.outcome_moments
        return ((outcome - moments.mean) * (moments.variance + moments.floor).rsqrt()).float()

    def reward_size(self) -> Tensor:
        """The root mean square of the real ones."""
        return (self.outcome_moments.variance + self.outcome_moments.mean.square())[-1].sqrt().clamp(min=1e-30).float()


def outcome_of(state: Tensor, reward: Tensor, next_state: Tensor) -> Tensor:
    return torch.cat([next_state - state, reward[:, None]], 1)


def model_loss(mean: Tensor, log_std: Tensor, logit: Tensor, outcome: Tensor, terminated: Tensor) -> Tensor:
    """The negative log-likelihood of a step, less its constant."""
    gaussian = (0.5 * ((outcome - mean) * (-log_std).exp()).square() + log_std).sum(1)
    return (gaussian + nn.functional.softplus(torch.where(terminated, -logit, logit))).mean()


def q_values(critics: nn.Sequential, features: Tensor, action: Tensor) -> Tensor:
    """Both critics' values, [2, batch]."""
    return critics(torch.cat([features.T, action.T]).expand(2, -1, -1)).squeeze(1)


def squashed_gaussian(output: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """An action [batch, entries] and its log-probability [batch], from means and log deviations side by side."""
    mean, log_std = output.chunk(2, dim=1)
    log_std = log_std.clamp(-20, 2)
    noise = torch.randn_like(mean) if noise is None else noise
    drawn = mean + log_std.exp() * noise
    # log(1 − tanh²), in a form that keeps its value and gradient where the tanh rounds to 1.
    log_jacobian = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
    return drawn.tanh(), (-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_jacobian).sum(1)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """Every tensor is [batch]. `reward` may be the sum of several steps', and `discount` is then γ to that power."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: Tensor | float) -> Tensor:
    """Its gradient lowers the temperature while the entropy is above the target."""
    return log_alpha * (entropy.detach() - target_entropy)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS)

    # A state is the observation, and after it any privileged readings. The actor sees only the first part.
    policy = Policy(stream.env, args).to(run.device)
    obs_size, state_size = policy.obs_size, policy.obs_size + stream.state_size
    ensemble = Ensemble(state_size, policy.actions.size, args).to(run.device)
    critics = stacked_layers(2, state_size + policy.actions.size, args.hidden_size, 1, nn.ReLU).to(run.device)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = nn.Parameter(torch.full((), math.log(args.alpha), device=run.device))
    model_optimizer = Adam(ensemble.parameters(), args.learning_rate)
    critic_optimizer = Adam(critics.parameters(), args.learning_rate)
    actor_optimizer = Adam([*policy.parameters(), *[log_alpha] * args.autotune], args.learning_rate)
    acts_randomly = torch.ones((), dtype=torch.bool, device=run.device)

    def example(rows: int) -> dict[str, Tensor]:
        state, action = (torch.zeros(rows, size, device=run.device) for size in (state_size, policy.actions.size))
        reward = torch.zeros(rows, device=run.device)
        return {"state": state, "action": action, "reward": reward, "next_state": state, "terminated": reward.bool()}

    replay = ReplayBuffer(args.buffer_size, example(args.num_envs), run.device)
    imagined = ReplayBuffer(args.buffer_size, example(args.num_rollouts), run.device)
    is_real = torch.arange(args.batch_size, device=run.device) < round(args.real_share * args.batch_size)

    def state_of(readings: dict[str, Tensor]) -> Tensor:
        return torch.cat([each.reshape(args.num_envs, -1).float() for each in readings.values()], 1)

    def act(state: Tensor) -> tuple[Tensor, Tensor]:
        return squashed_gaussian(policy.gaussian(state[:, :obs_size]))

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        state = state_of(stream.now())
        policy.obs_moments.update(state[:, :obs_size])
        with run.autocast():
            action, _ = act(state)
        action = torch.where(acts_randomly, 2 * torch.rand_like(action) - 1, action)
        step = stream.step(policy.actions(action))
        next_state = state_of(step.final)
        replay.add(state=state, action=action, reward=step.reward, next_state=next_state, terminated=step.terminated)
        ensemble.state_moments.update(state)
        ensemble.outcome_moments.update(outcome_of(state, step.reward, next_state))
        return {"action": action, **step.readings()}

    def fit() -> dict[str, Tensor]:
        batch = replay.sample(args.ensemble_size * args.batch_size)
        outcome = ensemble.standardise(outcome_of(batch["state"], batch["reward"], batch["next_state"]))
        with run.autocast():
            mean, log_std, logit = ensemble(batch["state"], batch["action"])
        loss = model_loss(mean, log_std, logit, outcome, batch["terminated"])
        model_optimizer.step(model_optimizer.gradients(loss))
        return {"losses/model_loss": loss.detach(), "losses/model_error": (mean.detach() - outcome).square().mean()}

    @torch.no_grad()
    def imagine() -> None:
        state = replay.sample(args.num_rollouts)["state"]
        for _ in range(args.horizon):
            with run.autocast():
                action, _ = act(state)
                explores = torch.rand_like(action[:, :1]) < args.random_share
                action = torch.where(explores, 2 * torch.rand_like(action) - 1, action)
                next_state, reward, terminated = ensemble.step(state, action)
            imagined.add(state=state, action=action, reward=reward, next_state=next_state, terminated=terminated)
            # A rollout that has terminated goes on from another real state.
            state = torch.where(terminated[:, None], replay.sample(args.num_rollouts)["state"], next_state)

    def update() -> dict[str, Tensor]:
        real, dreamt, alpha = replay.sample(args.batch_size), imagined.sample(args.batch_size), log_alpha.detach().exp()
        batch = {name: torch.where(is_real.view(-1, *[1] * (x.dim() - 1)), x, dreamt[name]) for name, x in real.items()}
        features = ensemble.state_moments.standardise(batch["state"])
        next_features = ensemble.state_moments.standardise(batch["next_state"])
        with torch.no_grad(), run.autocast():
            next_action, next_log_prob = act(batch["next_state"])
            next_value = q_values(target_critics, next_features, next_action).amin(0) - alpha * next_log_prob
        with run.autocast():
            value = q_values(critics, features, batch["action"])
        reward = batch["reward"] / ensemble.reward_size() if args.norm_reward else batch["reward"]
        target = td_target(reward, next_value, batch["terminated"], args.gamma)
        critic_losses = (value - target).square().mean(1)
        critic_optimizer.step(critic_optimizer.gradients(critic_losses.sum()))

        with run.autocast():
            action, log_prob = act(batch["state"])
            least_value = q_values(critics, features, action).amin(0)
        entropy = -log_prob.mean()
        actor_loss = -least_value.mean() - alpha * entropy
        loss = actor_loss + temperature_loss(log_alpha, entropy, -args.target_entropy_scale * policy.actions.size)
        actor_optimizer.step(actor_optimizer.gradients(loss))
        soft_update(target_critics, critics, args.tau)
        return {
            "losses/qf_loss": critic_losses.detach(),
            "losses/qf_values": value.detach(),
            "losses/actor_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/alpha": alpha,
        }

    networks = {"policy": policy, "critics": critics, "target_critics": target_critics, "log_alpha": log_alpha}
    optimizers = {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    optimizers["model_optimizer"] = model_optimizer
    run.restore(stream, **networks, **optimizers, ensemble=ensemble, replay=replay, imagined=imagined)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable)
    fit_fast, imagine_fast, update_fast = run.accelerate(fit), run.accelerate(imagine), run.accelerate(update)

    with run:
        while run.is_training:
            acts_randomly.fill_(run.step < args.learning_starts)
            for optimizer in optimizers.values() if args.anneal_lr else ():
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            run.step += args.num_envs
            run.watch(collect_fast())
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(fit_fast())
                    imagine_fast()
                    run.log(update_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
