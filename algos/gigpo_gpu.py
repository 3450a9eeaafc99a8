"""GiGPO: a policy gradient with no critic, from comparisons within groups of episodes that share a task.

Feng et al., "Group-in-Group Policy Optimization for LLM Agent Training" (2025), arXiv:2505.10978. A step's advantage
is its episode's within the group, plus its own among the group's steps from the same state. With --step-weight 0 it
is GRPO (Shao et al., 2024, arXiv:2402.03300).

Unlike the papers', the policy is a small network that starts from scratch, so an entropy bonus takes the place of
the penalty for leaving a reference model.

--critic is our reading of GiGPPO, for which we found no formula. A critic with two heads takes the place of the group
means: one for each step's rewards, at a short discount, and one for the episode's outcome. Each corrects the mean of
its target over the similar states of the group's other episodes.

    python gigpo_gpu.py --preset miniwob --env-id miniwob:click-checkboxes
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
from gpu_buffers.run import Adam, Run, RunArgs, RunError, Supports, flag, launch
from gpu_buffers.run.networks import Categorical, OutputLinear, RunningMoments, clip_gradients


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    """a single-agent environment with Discrete or MultiDiscrete actions"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 640_000
    """environment steps, summed over environments, including steps spent waiting for the longest episode"""
    num_envs: flag.Count = 64
    """episodes in a rollout"""

    group_size: int = 8
    """episodes that start from the same task"""
    step_weight: flag.NonNegative = 1.0
    """weight of the step-level advantage, which compares steps from the same state; 0 is GRPO"""
    norm_adv: bool = True
    """divide each advantage by the standard deviation within its group"""
    learning_rate: flag.NonNegative = 3e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = 0.95
    """discount factor of the step-level returns"""
    num_steps: flag.Whole = 0
    """steps after which an episode is cut, and judged by its rewards so far; 0 is the environment's time limit"""
    num_minibatches: flag.Minibatches = 4
    """minibatches in each epoch"""
    update_epochs: flag.Count = 4
    """epochs over each rollout"""
    clip_coef: flag.Positive = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    ent_coef: flag.NonNegative = 0.01
    """weight of the entropy bonus"""
    max_grad_norm: flag.NonNegative = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    row_actions: bool = False
    """observations have a row for each action, such as a page's elements, and one network scores every row"""
    norm_obs: bool = True
    """standardise observations by their running mean and standard deviation, unless --row-actions"""
    hidden_size: flag.Width = 64
    """width of the two hidden layers"""
    critic: bool = False
    """GiGPPO: judge steps by a critic that also sees how the group's other episodes fared in similar states"""
    step_gamma: flag.Fraction = 0.5
    """with --critic, the discount of each step's rewards, in place of --gamma; the outcome has none"""
    similarity: flag.Positive = 0.5
    """with --critic, states are similar if they round to the same multiples of this many standard deviations"""
    step_penalties: bool = True
    """count negative rewards in the step-level returns, where a discount makes it pay to delay a failure"""
    reward_offset: flag.Finite | None = 0.0
    """taken off every training reward; returns within a group are compared, so none is needed"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size < 2 or self.num_envs % self.group_size:
            raise RunError(f"--group-size must be 2 or more and divide --num-envs, not be {self.group_size}.")


PRESETS = task_presets("gigpo_gpu")
SUPPORTS = Supports(actions=(spaces.Discrete, spaces.MultiDiscrete), masks=True, state="unused")


def tanh_mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), OutputLinear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Policy(nn.Module):
    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions, shape = gpu_envs.ActionMap(env.single_action_space), env.single_observation_space.shape or ()
        self.obs_size, choices, hidden = math.prod(shape), self.actions.size, args.hidden_size
        if args.row_actions and self.actions.shape:
            raise RunError(f"--row-actions needs Discrete actions, not {env.single_action_space}.")
        if args.row_actions and (len(shape) != 2 or shape[0] != choices):
            raise RunError(f"--row-actions needs observations of shape ({choices}, features), not {shape}.")
        self.embed = nn.Sequential(nn.Linear(shape[1], hidden), nn.ReLU()) if args.row_actions else None
        self.actor = (
            tanh_mlp(2 * hidden, hidden, 1, 0.01) if self.embed else tanh_mlp(self.obs_size, hidden, choices, 0.01)
        )
        self.obs_moments = RunningMoments(self.obs_size) if args.norm_obs and not args.row_actions else None
        self.extra_inputs = gpu_envs.mask_inputs(env)

    def logits(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """[batch, entries, choices], far below zero where an action is not allowed."""
        if self.embed is None:
            obs = obs.reshape(-1, self.obs_size)
            logits = self.actor(self.obs_moments.standardise(obs) if self.obs_moments else obs.float())
        else:
            rows = self.embed(obs.float())
            # Each row also sees the largest of every feature over all rows: is anything left to do?
            page = (rows if action_mask is None else rows * action_mask[..., None]).amax(1, keepdim=True)
            logits = self.actor(torch.cat([rows, page.expand_as(rows)], dim=2)).squeeze(2)
        return self.actions.logits(logits, action_mask)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(Categorical(self.logits(obs, action_mask)).mode)


def returns_to_go(reward: Tensor, gamma: float) -> Tensor:
    """[steps, episodes], with rewards of 0 after an episode's end."""
    returns = reward.clone()
    for t in reversed(range(len(reward) - 1)):
        returns[t].add_(returns[t + 1], alpha=gamma)
    return returns


def label_states(obs: Tensor, group: Tensor, salt: Tensor) -> Tensor:
    """A label below the number of rows, the same for rows of one group whose observations are equal.

    `obs` is [rows, features] and `group` [rows]. Rows are compared by a 64-bit hash; `salt` has features + 1 numbers.
    """
    bits = (obs.float() + 0.0).view(torch.int32).long()  # adding 0 makes -0 into 0
    ordered, order = (((bits ^ (bits >> 16)) * salt[1:]).sum(1) + group * salt[0]).sort()
    labels = nn.functional.pad((ordered[1:] != ordered[:-1]).cumsum(0), (1, 0))
    return torch.zeros_like(labels).scatter(0, order, labels)


def relative(value: Tensor, label: Tensor, real: Tensor, normalise: bool) -> Tensor:
    """Each value less the mean of the real ones with its label, and over their deviation. Alone, that is 0."""

    def total(x: Tensor) -> Tensor:
        return torch.zeros_like(x).scatter_add(0, label, torch.where(real, x, 0.0))[label]

    value = value.double()  # so that equal returns leave no rounding error for the deviation to blow up
    count = total(torch.ones_like(value))
    difference = torch.where(real, value - total(value) / count.clamp(min=1), 0.0)
    deviation = (total(difference.square()) / (count - 1).clamp(min=1)).sqrt()
    return (difference / (deviation + 1e-6 * value.abs().max() + 1e-60) if normalise else difference).float()


def advantages_of(
    obs: Tensor, reward: Tensor, playing: Tensor, salt: Tensor, args: Args, returns: Tensor | None = None
) -> Tensor:
    """[steps, episodes], from tensors that start with those axes. `playing` is false after an episode's end."""
    group = torch.arange(reward.shape[1], device=reward.device) // args.group_size
    advantage = relative(reward.sum(0), group, playing[0], args.norm_adv) * playing
    if not args.step_weight:
        return advantage
    states = label_states(obs.reshape(reward.numel(), -1), group.repeat(len(reward)), salt)
    returns = returns_to_go(reward, args.gamma) if returns is None else returns
    among_steps = relative(returns.flatten(), states, playing.flatten(), args.norm_adv)
    return advantage + args.step_weight * among_steps.view_as(reward)


def standardised_over_real(x: Tensor, real: Tensor) -> Tensor:
    """By the moments of the real rows. `x` is [rows, features] and `real` [rows]."""
    weight = (real / real.sum())[:, None]
    centred = torch.where(real[:, None], x - (torch.where(real[:, None], x, 0.0) * weight).sum(0), 0.0)
    return centred / ((centred.square() * weight).sum(0).sqrt() + 1e-6 * (x * real[:, None]).abs().amax(0) + 1e-30)


def among_others(target: Tensor, label: Tensor, own_label: Tensor, real: Tensor) -> Tensor:
    """The mean `target` [rows, heads] of the real rows with a row's label but not its own, and 1 if there are any."""
    counted = torch.where(real[:, None], nn.functional.pad(target, (0, 1), value=1.0), 0.0)
    total, own = (torch.zeros_like(counted).index_add(0, each, counted)[each] for each in (label, own_label))
    return (total - own) / (total - own)[:, -1:].clamp(min=1)


def critic_data(obs: Tensor, rewards: Tensor, playing: Tensor, salt: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """The critic's inputs and targets, a row for each step. `rewards` is [steps, episodes, 2]: return, and outcome."""
    real, episode = playing.flatten(), torch.arange(playing.shape[1], device=playing.device).repeat(len(playing))
    state, target = (
        standardised_over_real(obs.reshape(len(real), -1).float(), real),
        standardised_over_real(rewards.flatten(0, 1), real),
    )
    cell = (state / args.similarity).round()
    # An episode's own steps are left out, so that its baseline does not depend on its own actions.
    labels = label_states(cell, episode // args.group_size, salt), label_states(cell, episode, salt)
    return torch.cat([among_others(target, *labels, real), state.clamp(-10, 10)], 1), target


def clipped_objective(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, group_size=args.group_size)
    if not (num_steps := args.num_steps or stream.env.max_episode_steps):
        raise RunError(f"GiGPO compares whole episodes, and {args.env_id} has no time limit: set --num-steps.")

    policy = Policy(stream.env, args).to(run.device)
    critic = tanh_mlp(3 + policy.obs_size, args.hidden_size, 2, 0.01).to(run.device) if args.critic else None
    optimizer = Adam([*policy.parameters(), *(critic.parameters() if critic else ())], args.learning_rate, eps=1e-5)
    salt = (torch.randint(2**62, (policy.obs_size + 1,)) * 2 + 1).to(run.device)
    playing = torch.ones(args.num_envs, dtype=torch.bool, device=run.device)

    first, number = stream.now(), torch.zeros(args.num_envs, device=run.device)
    padding = {**first, "action": number.long()[:, None].repeat(1, policy.actions.entries)}
    padding |= {"log_prob": number, "reward": number, "playing": number.bool()}
    wanted = "chunk_return", "chunk_steps", *["score_success"] * args.critic
    figures = [name for name in wanted if name in stream.env.info_shapes]
    padding |= dict.fromkeys(figures, number)
    rollout = RolloutBuffer(num_steps, padding, run.device, args.num_minibatches)
    returns, advantages = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])
    sizes = {"critic_input": 3 + policy.obs_size, "target": 2} if critic else {}
    for_critic = {name: returns.new_zeros(*returns.shape, size) for name, size in sizes.items()}

    def values(critic_input: Tensor) -> Tensor:
        assert critic
        with run.autocast():
            return critic_input[:, :2] + critic(critic_input)

    @torch.no_grad()
    def collect() -> None:
        now = stream.now()
        with run.autocast():
            distribution = Categorical(policy.logits(**now))
        action = distribution.sample()
        step = stream.step(policy.actions(action))
        log_prob, reward = distribution.log_prob(action).sum(1), torch.where(playing, step.reward, 0.0)
        noted = {name: torch.where(playing, step.info[name].float().nan_to_num(), 0.0) for name in figures}
        rollout.add(**now, action=action, log_prob=log_prob, reward=reward, playing=playing, **noted)
        playing.logical_and_(~step.done)

    @torch.no_grad()
    def prepare() -> dict[str, Tensor]:
        reward, played = rollout["reward"], rollout["playing"]
        lengths, outcome = played.sum(0), rollout["chunk_return" if "chunk_return" in figures else "reward"].sum(0)
        if critic:
            success = rollout["score_success"].gather(0, lengths[None] - 1) if "score_success" in figures else outcome
            rewards = torch.stack([returns, success.expand_as(returns)], 2)
            critic_input, target = critic_data(rollout["obs"], rewards, played, salt, args)
            for_critic["critic_input"].flatten(0, 1).copy_(critic_input)
            for_critic["target"].flatten(0, 1).copy_(target)
            of_steps, of_outcome = (target - values(critic_input)).T
            advantages.copy_((of_outcome + args.step_weight * of_steps).view_as(reward) * played)
        else:
            advantages.copy_(advantages_of(rollout["obs"], reward, played, salt, args, returns))
        return {
            "charts/episodic_return": outcome,
            "charts/episodic_length": rollout["chunk_steps"].sum(0) if "chunk_steps" in figures else lengths.float(),
            "losses/returns": (returns * played).sum() / played.sum(),
        }

    def update() -> dict[str, Tensor]:
        batch = rollout.minibatch(*first, "action", "log_prob", "playing", advantage=advantages, **for_critic)
        weight = batch["playing"] / batch["playing"].sum().clamp(min=1)
        with run.autocast():
            distribution = Categorical(policy.logits(batch["obs"], batch.get("action_mask")))
        log_ratio = (distribution.log_prob(batch["action"]).sum(1) - batch["log_prob"]) * batch["playing"]
        ratio, entropy = log_ratio.exp(), (weight * distribution.entropy().sum(1)).sum()
        actor_loss = -(weight * clipped_objective(ratio, batch["advantage"], args.clip_coef)).sum()
        loss, logged = actor_loss - args.ent_coef * entropy, {}
        if critic:
            critic_loss = 0.5 * (weight * (values(batch["critic_input"]) - batch["target"]).square().mean(1)).sum()
            loss, logged = loss + 0.5 * critic_loss, {"losses/value_loss": critic_loss.detach()}
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return logged | {
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (weight * (ratio - 1 - log_ratio)).sum().detach(),
            "losses/clipfrac": (weight * ((ratio - 1).abs() > args.clip_coef)).sum(),
            "losses/grad_norm": norm,
        }

    run.restore(stream, policy=policy, optimizer=optimizer, critic=critic)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            stream.reset(group_size=args.group_size)
            playing.fill_(True)
            if policy.obs_moments:  # they hold still during an iteration, whose updates see the raw observations again
                policy.obs_moments.update(stream.now()["obs"].reshape(-1, policy.obs_size))
            for _ in range(num_steps):
                # Stopping early saves an outside simulator's steps. On a GPU, asking whether to would cost more.
                if stream.env.capturable or playing.any():
                    collect_fast()
                    run.step += args.num_envs
                else:
                    rollout.add(**padding)
            if not rollout.replace_lost_episodes(args.group_size):  # a crashed worker's episodes have no outcome
                run.end_iteration()
                continue
            # Rolled, so that a fault is reported at the step that produced it.
            run.watch({"observation": rollout["obs"].roll(-1, 0), "reward": rollout["reward"]}, steps=num_steps)
            # Outside `prepare`, since a loop over a whole episode takes longer to compile than it could ever save.
            counted = rollout["reward"] if args.step_penalties else rollout["reward"].clamp(min=0)
            returns.copy_(returns_to_go(counted, args.step_gamma if critic else args.gamma))
            run.log(prepare_fast())
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            if policy.obs_moments:
                policy.obs_moments.update(rollout["obs"].reshape(-1, policy.obs_size))
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
