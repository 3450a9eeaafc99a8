"""Self-play for turn-based games: one policy plays every seat, and PPO pulls it towards a magnet.

Rudolph et al., "Reevaluating Policy Gradient Methods for Imperfect-Information Games" (2025), arXiv:2502.08938: with a
large entropy bonus, PPO nears an equilibrium of two-player zero-sum games. The magnet is that of Sokota et al., "A
Unified Approach to Reinforcement Learning, Quantal Response Equilibria, and Two-Player Zero-Sum Games" (2023),
arXiv:2206.05825. It is an earlier policy, which damps the cycles of self-play.

Beyond the papers: the magnet is a moving average of the weights, the entropy bonus falls during the run, and where
nothing is hidden some moves are random. Games with more players or other payoffs train too, but may not converge.

    python selfplay_gpu.py --env-id my_game.py:MyGame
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
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import Adam, Run, RunArgs, Supports, flag, launch, rules
from gpu_buffers.run.networks import Categorical, OutputLinear, RunningMoments, clip_gradients, join, soft_update


def width_for(task: Any, args: Any = None) -> int:
    """The power of two that reaches three units for each reading, from 64 to 512."""
    return min(max(2 ** math.ceil(math.log2(3 * task.observation_size)), 64), 512)


def budget_for(task: Any, args: Any) -> int:
    return {"outside": 10_000, "batched": 250_000, "gpu": 2_000_000}[task.kind] * width_for(task)


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "tic_tac_toe"
    """a turn-based game: built in, pettingzoo:MODULE or my_game.py:MyGame"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the game"""
    seed: int = 1
    """seed of the weights, the games and the exploration"""
    total_timesteps: int = rules.rule(budget_for)
    """moves, summed over players and games; by default, more for a larger observation"""
    num_envs: int = rules.by_kind(outside=32, batched=256, gpu=4096)
    """games played together"""

    learning_rate: flag.NonNegative = 2e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = 1.0
    """discount factor for each move, whoever makes it"""
    gae_lambda: flag.Fraction = 0.5
    """λ of generalised advantage estimation (GAE), for each of a player's own moves"""
    num_steps: flag.RolloutSteps = rules.by_kind(outside=128, batched=32, gpu=32)
    """moves of each game in a rollout"""
    num_minibatches: flag.Minibatches = 8
    """minibatches in each epoch"""
    update_epochs: flag.Count = rules.by_kind(outside=4, batched=1, gpu=1)
    """epochs over each rollout"""
    clip_coef: flag.Positive = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    ent_coef: flag.NonNegative = 0.2
    """weight of the entropy bonus at the start"""
    final_ent_coef: flag.NonNegative = 0.05
    """and at the end"""
    magnet_coef: flag.NonNegative = 0.2
    """weight of the KL divergence from the magnet"""
    magnet_rate: flag.Fraction = 0.005
    """share of the way that the magnet's weights move to the policy's after each rollout"""
    random_moves: flag.Fraction = 0.1
    """share of moves made at random, so that odd positions are learned too; only for a policy that does not --sample"""
    vf_coef: flag.NonNegative = 0.5
    """weight of the critic's loss"""
    max_grad_norm: flag.NonNegative = 0.5
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    hidden_size: flag.Width = rules.rule(width_for, usual=512)
    """width of the two hidden layers of the actor and of the critic; by default from the observation's size"""
    sample: bool | None = None
    """score and export a policy that draws its moves; by default, unless the game says that nothing is hidden"""
    player_ids: bool | None = None
    """tell the policy whose turn it is; by default, if two players can get the same observation"""

    eval_episodes: int = rules.evaluation_episodes(500)
    """games from each seat in each evaluation"""
    eval_interval: int = rules.rule(lambda task, args: max(args.total_timesteps // 16, 1))
    """moves between evaluations; 0 evaluates only at the end"""


PRESETS = task_presets("selfplay_gpu")
SUPPORTS = Supports(agents="players", actions=(spaces.Discrete, spaces.MultiDiscrete), masks=True)


def game_mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), OutputLinear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Policy(nn.Module):
    """It takes the observation and the mask of the player to move."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions, self.samples = gpu_envs.ActionMap(env.single_action_space), args.sample
        self.obs_moments = RunningMoments(obs_size := math.prod(env.single_observation_space.shape or ()))
        self.players = nn.Buffer(torch.arange(len(env.turn_players)))
        self.inputs = obs_size + bool(args.player_ids) * len(self.players)
        self.actor = game_mlp(self.inputs, args.hidden_size, self.actions.size, output_gain=0.01)
        self.extra_inputs = gpu_envs.mask_inputs(env) | ({"player": torch.tensor(0)} if args.player_ids else {})

    def features(self, obs: Tensor, player: Tensor | None, learn: bool = False) -> Tensor:
        """The standardised observation, and then any player, one-hot."""
        seat = None if player is None else (player[:, None] == self.players).float()
        return join(self.obs_moments.standardise(obs, learn), seat)

    def distribution(self, features: Tensor, action_mask: Tensor | None = None) -> Categorical:
        """Over actions [batch, entries]. Further columns of `features` are the critic's alone."""
        return Categorical(self.actions.logits(self.actor(features[..., : self.inputs]), action_mask))

    def probabilities(self, obs: Tensor, *further: Tensor) -> Tensor:
        """Those with which `forward` plays each move, [batch, moves]."""
        logits = self.given(obs, *further).logits
        best = torch.arange(logits.shape[2], device=obs.device) == logits.argmax(2, keepdim=True)
        return (logits.softmax(2) if self.samples else best.float()).flatten(1)

    def given(self, obs: Tensor, *further: Tensor) -> Categorical:
        """`further` has the `extra_inputs`."""
        named = dict(zip(self.extra_inputs, further, strict=True))
        return self.distribution(self.features(obs, named.get("player")), named.get("action_mask"))

    def forward(self, obs: Tensor, *further: Tensor) -> Tensor:
        """The move, for evaluation and export. Where something is hidden, a predictable player can be exploited."""
        distribution = self.given(obs, *further)
        return self.actions(distribution.sample() if self.samples else distribution.mode)


def returns_by_player(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    moves: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Every player's λ-return. Tensors are [steps, games, players], but the ends have 1 for the last axis.

    `moves` marks the player whose turn it is. A player bootstraps at its own turns alone, since at the others' the
    critic does not see what that player knows.
    """
    returns, ahead = [], next_value[-1]
    for t in reversed(range(len(reward))):
        ahead = reward[t] + gamma * torch.where(terminated[t], 0.0, torch.where(done[t], next_value[t], ahead))
        returns.append(ahead)
        ahead = torch.where(moves[t], torch.lerp(value[t], ahead, gae_lambda), ahead)
    return torch.stack(returns[::-1])


def policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage).mean()


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS)
    run.settle("sample", lambda: stream.env.hidden_information)
    run.settle("player_ids", stream.players_see_the_same)

    policy, players = Policy(stream.env, args).to(run.device), len(stream.env.turn_players)
    magnet, state_moments = copy.deepcopy(policy).requires_grad_(False), stream.state_moments()

    def see(obs: Tensor, player: Tensor, state: Any = None, learn: bool = False, **masks: Tensor) -> dict[str, Tensor]:
        """`obs` becomes the features with the player, and after them any privileged readings, for the critic."""
        privileged = state_moments.standardise(state, learn) if state_moments else None
        moves = player[:, None] == policy.players
        return {"obs": join(policy.features(obs, player, learn), privileged), "moves": moves, **masks}

    first = see(**stream.now())
    critic = game_mlp(first["obs"].shape[1], args.hidden_size, players, output_gain=1.0).to(run.device)
    optimizer = Adam([*policy.parameters(), *critic.parameters()], args.learning_rate, eps=1e-5)
    ent_coef, largest_reward = torch.zeros((), device=run.device), torch.full((), 1e-30, device=run.device)

    action = policy.distribution(first["obs"]).mode
    taken = {"action": action, "log_prob": action.sum(1).float(), "chosen": action.any(1)}
    example = stream.with_outcome(**first, **taken, next_obs=first["obs"])
    rollout = RolloutBuffer(args.num_steps, example, run.device, args.num_minibatches)
    targets, errors = torch.zeros_like(rollout["reward"]), torch.zeros_like(rollout["reward"])
    advantages = torch.zeros_like(rollout["log_prob"])
    random_share = 0 if args.sample else args.random_moves  # they would change what a move says of hidden cards
    may_truncate = stream.env.max_episode_steps or not isinstance(stream.env, gpu_envs.BatchedEnv)

    @torch.no_grad()
    def collect() -> None:
        """One move in every game."""
        seen = see(**stream.now(), learn=True)
        with run.autocast():
            distribution = policy.distribution(seen["obs"], seen.get("action_mask"))
        action, chosen = distribution.sample(), torch.rand_like(rollout["log_prob"][0]) >= random_share
        if random_share:
            noise = policy.actions.logits(torch.rand_like(distribution.logits).flatten(1), seen.get("action_mask"))
            action = torch.where(chosen[:, None], action, noise.argmax(2))
        log_prob, step = distribution.log_prob(action).sum(1), stream.step(policy.actions(action))
        taken = {"action": action, "log_prob": log_prob, "chosen": chosen}
        rollout.add(**seen, **taken, next_obs=see(**step.final)["obs"], **step.outcome())

    @torch.no_grad()
    def prepare() -> None:
        """The critic's targets for every player, and the advantages of the one who moved."""
        # Clipping would change the stakes, and so the equilibrium.
        largest_reward.clamp_(min=rollout["reward"].abs().amax())
        with run.autocast():
            value = critic(rollout["obs"])
            next_value = critic(rollout["next_obs"][0 if may_truncate else -1 :]).expand_as(value)
        reward, ends = (
            rollout["reward"] / largest_reward,
            (rollout["terminated"][..., None], rollout["done"][..., None]),
        )
        targets.copy_(
            returns_by_player(reward, value, next_value, rollout["moves"], *ends, args.gamma, args.gae_lambda)
        )
        advantage = (errors.copy_(targets - value) * rollout["moves"]).sum(2)
        advantages.copy_((advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8) * rollout["chosen"])
        soft_update(magnet, policy, args.magnet_rate)

    def update() -> dict[str, Tensor]:
        """One gradient step on the next minibatch."""
        batch = rollout.minibatch(*first, "action", "log_prob", target=targets, advantage=advantages)
        with run.autocast():
            distribution, value = policy.distribution(batch["obs"], batch.get("action_mask")), critic(batch["obs"])
            attractor = magnet.distribution(batch["obs"], batch.get("action_mask"))
        log_ratio = distribution.log_prob(batch["action"]).sum(1) - batch["log_prob"]
        ratio, entropy = log_ratio.exp(), distribution.entropy().sum(1).mean()
        actor_loss = policy_loss(ratio, batch["advantage"], args.clip_coef)
        magnet_kl = distribution.kl_divergence(attractor).sum(1).mean()
        critic_loss = 0.5 * (value - batch["target"]).square().mean()
        loss = actor_loss - ent_coef * entropy + args.magnet_coef * magnet_kl + args.vf_coef * critic_loss
        gradients, norm = clip_gradients(optimizer.gradients(loss), args.max_grad_norm)
        optimizer.step(gradients)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": actor_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/magnet_kl": magnet_kl.detach(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/values": value.detach().mean(),
            "losses/grad_norm": norm,
        }

    networks = {"policy": policy, "magnet": magnet, "critic": critic}
    run.restore(stream, **networks, optimizer=optimizer, largest_reward=largest_reward, state_moments=state_moments)

    collect_fast = run.accelerate(collect, capturable=stream.env.capturable, calls=args.num_steps)
    prepare_fast, epoch_fast = run.accelerate(prepare), run.accelerate_and_log(update, calls=args.num_minibatches)

    with run:
        while run.is_training:
            if args.anneal_lr:
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            ent_coef.fill_(args.ent_coef + (args.final_ent_coef - args.ent_coef) * run.progress)
            collect_fast()
            run.step += args.num_envs * args.num_steps
            run.watch_rollout(rollout)
            prepare_fast()
            run.log_explained_variance(targets - errors, errors)
            for _ in range(args.update_epochs):
                rollout.shuffle()
                epoch_fast()
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
