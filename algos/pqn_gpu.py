"""PQN: Q-learning on fresh rollouts of many environments, with no replay and no target network.

Gallici et al., "Simplifying Deep Temporal Difference Learning" (2024), arXiv:2407.04811. Layer normalisation keeps
the bootstrap stable, and Q(λ) returns carry rewards back.

Unlike the paper: Adam in place of RAdam, running moments in place of batch normalisation of the input, rewards are
normalised, and a time limit bootstraps from the last observation.

    python pqn_gpu.py --env-id Acrobot-v1 --total-timesteps 2e6
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, Supports, flag, launch, rules
from gpu_buffers.run.networks import OutputLinear, RewardScale, RunningMoments, clip_gradients


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment with Discrete actions"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=8_000_000, batched=16_000_000, gpu=400_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = rules.by_kind(outside=32, batched=128, gpu=4096)
    """environments stepped together"""

    learning_rate: flag.NonNegative = rules.by_kind(outside=5e-4, batched=1e-3, gpu=1e-3)
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    q_lambda: flag.Fraction = 0.9
    """λ of the Q(λ) returns; 0 is one-step Q-learning"""
    num_steps: flag.RolloutSteps = 32
    """steps of each environment in a rollout"""
    num_minibatches: flag.Minibatches = rules.by_kind(outside=8, batched=16, gpu=16)
    """minibatches in each epoch"""
    update_epochs: flag.Count = 2
    """epochs over each rollout"""
    start_e: flag.Fraction = 1.0
    """initial ε of ε-greedy exploration"""
    end_e: flag.Fraction = 0.05
    """final ε"""
    exploration_fraction: flag.Positive = rules.exploration_fraction(0.2)
    """fraction of the run over which ε decays"""
    max_grad_norm: flag.NonNegative = 10.0
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers"""
    eval_episodes: int = rules.evaluation_episodes()
    """episodes in each evaluation"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""


PRESETS = task_presets("pqn_gpu")
SUPPORTS = Supports(actions=(spaces.Discrete,), masks=True, state="unused")


def only_allowed(values: Tensor, action_mask: Tensor | None) -> Tensor:
    """[batch, actions], with −inf for masked ones. An episode's last mask may allow none, and then rules out none."""
    if action_mask is None:
        return values
    return values.masked_fill(~action_mask & action_mask.any(1, keepdim=True), -math.inf)


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions = gpu_envs.ActionMap(env.single_action_space)
        self.obs_size = math.prod(env.single_observation_space.shape or ())
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs else None
        hidden = args.hidden_size
        self.network = nn.Sequential(
            *(nn.Linear(self.obs_size, hidden), nn.LayerNorm(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.ReLU()),
            OutputLinear(hidden, self.actions.size),
        )
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def features(self, obs: Tensor, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them, [batch, obs_size]."""
        obs = obs.reshape(-1, self.obs_size)
        return self.obs_moments.standardise(obs, learn) if self.obs_moments else obs.float()

    def action_values(self, features: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return only_allowed(self.network(features), action_mask)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The greedy action, for evaluation and export."""
        return self.actions(self.action_values(self.features(obs), action_mask).argmax(1))


def redraw_if_masked(action: Tensor, action_mask: Tensor) -> Tensor:
    """[batch], with a uniform draw from the allowed actions in place of each masked one."""
    drawn = (action_mask + torch.rand_like(action_mask, dtype=torch.float32)).argmax(1)
    return torch.where(action_mask.gather(1, action[:, None]).squeeze(1), action, drawn)


def lambda_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, q_lambda: float
) -> Tensor:
    """Peng's Q(λ), from the best action's value at each successor. Every tensor is [steps, environments]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap. Both stop the sum.
    next_value = torch.where(terminated, 0.0, next_value)
    returns = reward + gamma * next_value
    decay = gamma * q_lambda * ~done
    for t in reversed(range(len(reward) - 1)):
        returns[t] += decay[t] * (returns[t + 1] - next_value[t])
    return returns


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, as_floats=True, stagger=True)

    policy = Policy(stream.env, args).to(run.device)
    optimizer = Adam(policy.parameters(), args.learning_rate)
    reward_scale = RewardScale(stream.blank_step().reward, args.gamma, on=args.norm_reward)
    epsilon = torch.zeros((), device=run.device)

    example = stream.example(action=torch.zeros(args.num_envs, dtype=torch.int64))
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    targets = torch.zeros_like(rollout["reward"])

    @torch.no_grad()
    def collect() -> None:
        now = stream.now()
        with run.autocast():
            greedy = policy.action_values(policy.features(now["obs"], learn=True), now.get("action_mask")).argmax(1)
        explores = torch.rand_like(greedy, dtype=torch.float32) < epsilon
        action = torch.where(explores, torch.randint_like(greedy, policy.actions.size), greedy)
        action = redraw_if_masked(action, now["action_mask"]) if "action_mask" in now else action
        step = stream.step(policy.actions(action))
        reward_scale.observe(step.reward, step.done)
        rollout.add(**now, action=action, **step.transition())

    @torch.no_grad()
    def prepare() -> None:
        next_mask = rollout["final_action_mask"].flatten(0, 1) if "action_mask" in rollout else None
        with run.autocast():
            next_value = policy.action_values(policy.features(rollout["next_obs"]), next_mask).amax(1).view_as(targets)
        ends = rollout["terminated"], rollout["done"]
        targets.copy_(lambda_returns(reward_scale(rollout["reward"]), next_value, *ends, args.gamma, args.q_lambda))

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch("obs", "action", target=targets)
        with run.autocast():
            value = policy.network(policy.features(batch["obs"])).gather(1, batch["action"][:, None]).squeeze(1)
        loss = (value - batch["target"]).square().mean()
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach(), "losses/grad_norm": norm}

    run.restore(stream, policy=policy, optimizer=optimizer, reward_scale=reward_scale)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            epsilon.fill_(args.start_e + (args.end_e - args.start_e) * min(1, run.progress / args.exploration_fraction))
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
