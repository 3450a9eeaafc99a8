"""MADDPG: an actor for each agent, trained against its own critic of everyone's observations and actions.

Lowe et al., "Multi-Agent Actor-Critic for Mixed Cooperative-Competitive Environments" (2017), arXiv:1706.02275.

Agents share no weights. Theirs are stacked, so that one matrix product serves all of them.
Unlike the paper's code, one draw from replay serves every agent, and all networks update at once rather than in turn.
The defaults are tuned for wall time; `--preset original` has the settings of the paper's code.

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
from gpu_buffers import BufferSizeError, ReplayBuffer
from gpu_buffers.run import Adam, Run, RunArgs, RunError, check_flags, launch


@dataclass
class Args(RunArgs):
    env_id: str = "simple_spread"
    """a multi-agent environment; the built-in ones take continuous actions here, unless told otherwise"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 1_000_000
    """environment steps, summed over environments but not over agents"""
    num_envs: int = 256
    """environments stepped together"""

    learning_rate: float = 5e-3
    """Adam's step size, for actors and critics"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.8
    """discount factor"""
    tau: float = 0.05
    """how far the target networks move towards the learned ones in each update"""
    batch_size: int = 256
    """joint transitions in each update"""
    buffer_size: int = 1_000_000
    """joint transitions that replay holds"""
    buffer_in_half: bool = False
    """store observations as float16: three digits, up to 65,504"""
    learning_starts: int = 12_800
    """environment steps before the first update"""
    steps_per_update: float = 128
    """environment steps for each update of all agents"""
    hidden_size: int = 64
    """width of the two hidden layers of every actor and critic"""
    squash: Literal["sigmoid", "softmax"] = "sigmoid"
    """how logits become continuous actions: each entry alone, or shares that sum to 1; discrete actions use softmax"""
    exploration_noise: float = 1.0
    """scale of the noise on the logits: Gaussian before a sigmoid, Gumbel before a softmax"""
    logit_penalty: float = 1e-3
    """weight of the mean squared logit in each actor's loss"""
    max_grad_norm: float = 0.0
    """largest gradient norm of each agent's part of each tensor; 0 turns clipping off"""
    buffer_on_cpu: bool = False
    """keep replay in main memory while learning on a GPU"""

    precision: Literal["fp32", "tf32", "bf16", "auto"] = "fp32"
    """of the matrix products in updates; auto is bf16 where the hardware has it"""
    eval_interval: int = 100_000
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 1_000
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="batch_size buffer_size steps_per_update hidden_size",
            non_negative="learning_rate learning_starts exploration_noise logit_penalty max_grad_norm",
            fractions="gamma tau",
        )


PRESETS: dict[str, dict[str, Any]] = {
    "original": {
        "total_timesteps": 1_500_000,
        "num_envs": 100,
        "learning_rate": 0.01,
        "anneal_lr": False,
        "gamma": 0.95,
        "tau": 0.01,
        "batch_size": 1024,
        "learning_starts": 25_600,
        "steps_per_update": 100,
        "hidden_size": 64,
        "squash": "softmax",
        "exploration_noise": 1.0,
        "logit_penalty": 1e-3,
        "max_grad_norm": 0.5,
    },
    "long": {"total_timesteps": 4_000_000, "learning_rate": 3e-3, "eval_interval": 1_000_000},
}


class StackedLinear(nn.Module):
    """A separate linear layer for each agent: [agents, inputs, batch] to [agents, outputs, batch].

    The batch comes last because products and softmaxes with a short last axis are several times slower.
    """

    def __init__(self, agents: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # nn.Linear's
        self.weight = nn.Parameter(torch.empty(agents, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(agents, outputs, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x)


class Output(StackedLinear):
    """A last layer stays in float32 under bf16: rounded values would drown the small differences between actions."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32:
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def stacked_mlp(agents: int, *sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers += [StackedLinear(agents, inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, Output(agents, *sizes[-2:]))


class Policy(nn.Module):
    """Every agent's actor. In training an action is a vector between 0 and 1, with zeros for padding."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        assert env.agents is not None
        space, sizes = env.single_action_space, torch.tensor(env.agents.action_sizes)
        self.discrete = not isinstance(space, spaces.Box)
        self.softmax = self.discrete or args.squash == "softmax"
        self.action_size = max(env.agents.action_sizes)
        hidden = args.hidden_size
        self.actors = stacked_mlp(len(env.agents), max(env.agents.obs_sizes), hidden, hidden, self.action_size)
        self.real = nn.Buffer((torch.arange(self.action_size)[:, None] < sizes[:, None, None]).float())
        if isinstance(space, spaces.Box):
            self.low = nn.Buffer(torch.tensor(space.low))
            self.high = nn.Buffer(torch.tensor(space.high))

    def logits(self, obs: Tensor) -> Tensor:
        """[batch, agents, obs] to [agents, action, batch]."""
        return self.actors(obs.permute(1, 2, 0))

    def sample(self, logits: Tensor, noise: float) -> Tensor:
        """A noisy action that gradients pass through, [agents, action, batch]."""
        if not self.softmax:
            return (logits + noise * torch.randn_like(logits) if noise else logits).sigmoid() * self.real
        if noise:
            logits = logits - noise * (-torch.rand_like(logits).clamp(min=1e-20).log()).log()
        action = (logits + self.real.log()).softmax(1)
        if not self.discrete:
            return action
        chosen = torch.zeros_like(action).scatter(1, action.argmax(1, keepdim=True), 1.0)
        return chosen + (action - action.detach())  # one-hot, with the gradient of the softmax

    def to_env(self, action: Tensor) -> Tensor:
        """[batch, agents, action] as the environment takes it."""
        return action.argmax(2) if self.discrete else torch.lerp(self.low, self.high, action.to(self.low.dtype))

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.to_env(self.sample(self.logits(obs.float()), noise=0.0).permute(2, 0, 1))


class Critics(nn.Module):
    """Every agent's value of the joint observation [batch, agents, obs] and action [batch, agents, action]."""

    def __init__(self, agents: int, obs_size: int, action_size: int, hidden: int) -> None:
        super().__init__()
        self.first = StackedLinear(agents, agents * (obs_size + action_size), hidden)
        self.rest = stacked_mlp(agents, hidden, hidden, 1)

    def first_layer(self, obs: Tensor, action: Tensor) -> Tensor:
        """[agents, hidden, batch]. All critics read the same input, so this is one plain product."""
        joint = torch.cat([obs.flatten(1), action.flatten(1)], dim=1)
        hidden = torch.addmm(self.first.bias.flatten(0, 1), self.first.weight.flatten(0, 1), joint.T)
        return hidden.unflatten(0, self.first.weight.shape[:2])

    def value(self, first_layer: Tensor) -> Tensor:
        """[agents, batch]."""
        return self.rest(first_layer.relu()).squeeze(1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.value(self.first_layer(obs, action))

    def with_own_change(self, first_layer: Tensor, change: Tensor) -> Tensor:
        """Each critic's value when its own agent's action alone moves by `change` [agents, action, batch].

        The first layer is linear, so only that agent's slice of it is redone.
        """
        agents, size, _ = change.shape
        action_weights = self.first.weight.detach()[..., -agents * size :].unflatten(2, (agents, size))
        own_weights = action_weights.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        return self.value(torch.baddbmm(first_layer.detach(), own_weights, change))


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """Reward and value are [agents, batch]; `terminated` is [batch]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + gamma * next_value)


def critic_loss(value: Tensor, target: Tensor) -> Tensor:
    """Each agent's mean squared error, [agents]."""
    return (value - target).square().mean(1)


def actor_loss(value: Tensor, logits: Tensor, real: Tensor, logit_penalty: float) -> Tensor:
    """Each agent's negated value, plus a penalty that keeps its real logits from saturating. [agents]."""
    mean_square = (logits.square().mean(2, keepdim=True) * real).sum((1, 2)) / real.sum((1, 2))
    return logit_penalty * mean_square - value.mean(1)


def clip_per_agent(gradients: list[Tensor], max_norm: float) -> list[Tensor]:
    """Limit each agent's slice of each tensor on its own, so that no agent's gradient scales another's."""
    if not max_norm:
        return gradients
    norms = [torch.linalg.vector_norm(gradient, dim=(1, 2), keepdim=True) for gradient in gradients]
    return [gradient * (max_norm / norm.clamp(min=max_norm)) for gradient, norm in zip(gradients, norms, strict=True)]


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__, distributed=True)
    ranks = run.ranks  # under torchrun; a process that is alone has the whole share, and exchanges nothing
    num_envs, batch_size, buffer_size = map(ranks.share, ("num_envs", "batch_size", "buffer_size"))
    has_choice = "continuous_actions" in gpu_envs.default_kwargs(args.env_id)
    env_kwargs = {"continuous_actions": True, **args.env_kwargs} if has_choice else args.env_kwargs
    env = gpu_envs.make(args.env_id, num_envs, run.device, **env_kwargs)
    if env.agents is None:
        raise RunError(f"MADDPG needs a multi-agent environment, and {args.env_id} has a single agent: use td3_gpu.")
    if isinstance(env.single_action_space, spaces.Box) and not env.single_action_space.is_bounded():
        raise RunError(f"MADDPG needs bounded actions, and {args.env_id} has {env.single_action_space}.")
    obs = env.reset(seed=ranks.seed)[0].float()
    if "action_mask" in env.info_shapes:
        raise RunError(f"MADDPG would ignore the action masks of {args.env_id}: use mappo_gpu or qmix_gpu.")
    agents, obs_size, action_size = len(env.agents), obs.shape[2], max(env.agents.action_sizes)

    example = {
        "obs": obs,
        "action": obs.new_zeros(num_envs, agents, action_size),
        "reward": obs.new_zeros(num_envs, agents),
        "next_obs": obs,
        "terminated": obs.new_zeros(num_envs, dtype=torch.bool),
    }
    storage_device = "cpu" if args.buffer_on_cpu else None
    options: dict[str, Any] = {"storage_dtypes": {"obs": torch.float16}} if args.buffer_in_half else {}
    try:
        replay = ReplayBuffer(
            buffer_size, example, run.device, storage_device, successors={"obs": "next_obs"}, **options
        )
    except BufferSizeError as error:
        raise RunError(f"{error} For many agents, use maddpg_swarm_gpu.") from None

    policy = Policy(env, args).to(run.device)
    critics = Critics(agents, obs_size, action_size, args.hidden_size).to(run.device)
    target_policy = copy.deepcopy(policy).requires_grad_(False)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = Adam(policy.parameters(), args.learning_rate)
    critic_optimizer = Adam(critics.parameters(), args.learning_rate)
    weights: list[Tensor] = [*policy.parameters(), *critics.parameters()]
    target_weights: list[Tensor] = [*target_policy.parameters(), *target_critics.parameters()]

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        action = policy.sample(policy.logits(obs), args.exploration_noise).permute(2, 0, 1)
        next_obs, reward, terminated, _, info = env.step(policy.to_env(action))
        replay.add(
            obs=obs, action=action, reward=reward.float(), next_obs=info["final_obs"].float(), terminated=terminated
        )
        obs.copy_(next_obs)
        return {"action": action, "observation": info["final_obs"], "reward": reward}

    def update() -> dict[str, Tensor]:
        batch = replay.sample(batch_size)
        with torch.no_grad(), run.autocast():
            next_action = target_policy.sample(target_policy.logits(batch["next_obs"]), args.exploration_noise)
            next_value = target_critics(batch["next_obs"], next_action.permute(2, 0, 1))
            target = td_target(batch["reward"].T, next_value, batch["terminated"], args.gamma)

        with run.autocast():
            first_layer = critics.first_layer(batch["obs"], batch["action"])
            value = critics.value(first_layer)
            logits = policy.logits(batch["obs"])
            change = policy.sample(logits, args.exploration_noise) - batch["action"].permute(1, 2, 0)
            own_value = critics.with_own_change(first_layer, change)
        critic_losses = critic_loss(value, target)
        actor_losses = actor_loss(own_value, logits, policy.real, args.logit_penalty)

        # No weight belongs to two agents, so the gradient of the sum is each agent's gradient of its own loss.
        critic_gradients = ranks.average(critic_optimizer.gradients(critic_losses.sum()))
        actor_gradients = ranks.average(actor_optimizer.gradients(actor_losses.sum()))
        critic_optimizer.step(clip_per_agent(critic_gradients, args.max_grad_norm))
        actor_optimizer.step(clip_per_agent(actor_gradients, args.max_grad_norm))
        with torch.no_grad():
            torch._foreach_lerp_(target_weights, weights, args.tau)
        return {
            "losses/qf_loss": critic_losses.detach(),
            "losses/qf_values": value.detach(),
            "losses/actor_loss": actor_losses.detach(),
        }

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, env_kwargs, run.accelerate)
    run.restore(
        env,
        obs,
        policy=policy,
        critics=critics,
        target_policy=target_policy,
        target_critics=target_critics,
        actor_optimizer=actor_optimizer,
        critic_optimizer=critic_optimizer,
        replay=replay,
    )

    collect_fast = run.accelerate(collect, capturable=env.capturable and not args.buffer_on_cpu)
    update_fast = run.accelerate(update, capturable=not args.buffer_on_cpu)

    with run:
        while run.step < args.total_timesteps:
            if args.anneal_lr:
                learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps)
                actor_optimizer.learning_rate.fill_(learning_rate)
                critic_optimizer.learning_rate.fill_(learning_rate)
            run.step += args.num_envs
            run.watch(collect_fast())
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
