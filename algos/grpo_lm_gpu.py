"""GRPO for a language model: a LoRA adapter learns from comparisons within groups of episodes that share a task.

Shao et al., "DeepSeekMath" (2024), arXiv:2402.03300. --step-weight adds GiGPO's comparison among steps from the same
state (Feng et al., 2025, arXiv:2505.10978). --trust-sigma puts GIPO's trust weight (Lu et al., 2026,
arXiv:2603.03955) in place of the clip.

Each turn is a sample of its own: the conversation so far, and the reply, whose tokens alone are in the loss. Unlike
the paper, the loss is the mean over all of a rollout's tokens, and not over each reply's and then over replies.

    python grpo_lm_gpu.py --env-id questions.jsonl --reward my_rewards.py:correct
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import gpu_envs
from gpu_algos import task_presets
from gpu_buffers.run import Adam, EpisodeLog, LanguageModel, Lookahead, Run, RunArgs, RunError, flag, launch
from gpu_buffers.run.networks import clip_gradients

Episode = list[gpu_envs.Turn]
FIGURES = 5


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "tool_choice"
    """a .jsonl file of prompts, web:FOLDER, miniwob:TASK, tool_choice, or a Gymnasium environment with Text spaces"""
    reward: tuple[str, ...] = ()
    """for a file of prompts: functions whose sum is the reward, each as my_file.py:name"""
    tools: tuple[str, ...] = ()
    """for a file of prompts: functions that the model may call, each as my_file.py:name"""
    system_prompt: str = ""
    """a system message at the start of every episode"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the adapter, the tasks and the exploration"""
    total_timesteps: int = 3_840
    """environment steps, each of which is one reply"""
    num_envs: flag.Count = 128
    """episodes in a rollout"""

    model: flag.Structural[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """a chat model, with or without vision: its name on the Hugging Face Hub, or its folder"""
    trust_remote_code: bool = False
    """run the code that comes with the model, if it has any"""
    lora_rank: flag.Count = 8
    """rank of the adapter on each linear layer of the decoder"""
    score_actions: bool = False
    """multiple choice: in a turn that lists admissible actions, pick one by its likelihood, and generate nothing"""
    max_new_tokens: flag.Count | None = None
    """longest generated reply; by default 256 for a file of prompts, and else 32"""
    temperature: flag.Positive = 1.0
    """sampling temperature in training; evaluation takes the likeliest token or action"""
    history: flag.Whole | None = None
    """earlier turns that a prompt shows; None is all of them"""
    pass_tokens: flag.Count = 768
    """tokens in one pass through the model; it changes memory and speed, and not the gradient"""

    group_size: int = 8
    """episodes that start from the same task"""
    step_weight: flag.NonNegative = 0.0
    """weight of the step-level advantage, which compares steps from the same state; 1 is GiGPO"""
    norm_adv: bool = True
    """divide each advantage by the standard deviation within its group"""
    learning_rate: flag.NonNegative = 5e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = 0.95
    """discount factor of the step-level returns"""
    step_penalties: bool = True
    """count negative rewards in the step-level returns, where a discount makes it pay to delay a failure"""
    update_epochs: flag.Count = 1
    """updates on each rollout"""
    clip_coef: flag.Positive = 0.2
    """clipping range of the probability ratio (PPO's ε)"""
    trust_sigma: flag.NonNegative = 0.0
    """width of GIPO's trust weight over the log ratio, such as 0.5; 0 clips instead"""
    kl_coef: flag.NonNegative = 0.01
    """weight of the penalty for leaving the pretrained model"""
    max_grad_norm: flag.NonNegative = 1.0
    """gradient clipping: the largest norm of the whole gradient; 0 turns clipping off"""
    warm_start_rollouts: flag.Whole = 0
    """first rollouts that imitate the tasks' solutions, with an update for each --group-size episodes"""
    max_staleness: flag.Whole = 0
    """rollouts that a thread generates ahead of the learner, with weights that much older; 0 has no overlap"""

    execution: Literal["eager"] = "eager"
    """sequences differ in length, so nothing is recorded or compiled"""
    log_interval: int = 256
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = 10_000
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int | None = None  # type: ignore[assignment]
    """episodes in each evaluation; by default each held-out prompt of a file, and else 100"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size < 2 or self.num_envs % self.group_size:
            raise RunError(f"--group-size must be 2 or more and divide --num-envs, not be {self.group_size}.")


PRESETS = task_presets("grpo_lm_gpu")


class Step(NamedTuple):
    prompt: Any
    replies: list[tuple[int, ...]]
    """The tokens of the reply that was generated, or of every admissible one."""
    taken: int | None
    """Which of the admissible ones. None for a generated reply."""
    log_prob: Tensor
    """Under the policy that acted: one for each token, or one for the choice. A solution's are 0."""


class Policy(LanguageModel):
    def __init__(self, env: Any, args: Args, device: torch.device | str = "cpu", precision: str = "fp32") -> None:
        sizes = {"lora_rank": args.lora_rank, "pass_tokens": args.pass_tokens}
        super().__init__(args.model, device, **sizes, precision=precision, trust_remote_code=args.trust_remote_code)
        self.args = args

    def prompt_for(self, episode: Episode) -> Any:
        return self.prompt(gpu_envs.conversation(episode, self.args.history), episode[0].tools)

    def choice(self, replies: list[Tensor]) -> Tensor:
        """Each reply's log-probability, from its tokens' mean. By their sum, the shortest would always be chosen."""
        return (torch.stack([tokens.mean() for tokens in replies]) / self.args.temperature).log_softmax(0)

    def log_probs_of(self, steps: list[Step]) -> list[Tensor]:
        temperatures = [self.args.temperature if step.taken is None else 1.0 for step in steps]
        scored = self.log_probs([step.prompt for step in steps], [step.replies for step in steps], temperatures)
        return [
            replies[0] if step.taken is None else self.choice(replies)[step.taken, None]
            for step, replies in zip(steps, scored, strict=True)
        ]

    @torch.no_grad()
    def act(self, episodes: list[Episode], generator: torch.Generator | None) -> list[tuple[Any, Step]]:
        """With no generator, the likeliest action."""
        prompts, acted = [self.prompt_for(episode) for episode in episodes], dict[int, tuple[Any, Step]]()
        listed = {row: each[-1].admissible for row, each in enumerate(episodes) if each[-1].admissible}
        replies = {row: [*map(self.encode, actions)] for row, actions in listed.items() if self.args.score_actions}
        for row, scored in zip(
            replies, self.log_probs([prompts[row] for row in replies], [*replies.values()]), strict=True
        ):
            choice = self.choice(scored)
            taken = int(torch.multinomial(choice.exp().cpu(), 1, generator=generator) if generator else choice.argmax())
            acted[row] = listed[row][taken], Step(prompts[row], replies[row], taken, choice[taken, None])
        free = [row for row in range(len(episodes)) if row not in replies]
        longest = self.args.max_new_tokens or gpu_envs.TextEnv.reply_tokens
        written = self.generate([prompts[row] for row in free], longest, self.args.temperature, generator)
        for row, (reply, log_prob) in zip(free, written, strict=True):
            action = self.read_calls(reply) if episodes[row][0].tools else self.decode(reply)
            acted[row] = action, Step(prompts[row], [reply], None, log_prob)
        return [acted[row] for row in range(len(episodes))]

    def copy(self, episode: Episode, action: Any) -> tuple[Any, Step]:
        """As if it had written that action."""
        reply = self.encode(action)
        return action, Step(self.prompt_for(episode), [reply], None, torch.zeros(len(reply), device=self.device))

    def forward(self, episodes: list[Episode]) -> list[Any]:
        """The likeliest reply in each episode, for evaluation."""
        return [action for action, _ in self.act(episodes, None)]


def relative(value: Tensor, label: Tensor, real: Tensor, normalise: bool) -> Tensor:
    """Each value less the mean of the real ones with its label, and over their deviation. Alone, that is 0."""

    def total(x: Tensor) -> Tensor:
        return torch.zeros_like(x).scatter_add(0, label, torch.where(real, x, 0.0))[label]

    value = value.double()  # so that equal returns leave no rounding error for the deviation to blow up
    count = total(torch.ones_like(value))
    difference = torch.where(real, value - total(value) / count.clamp(min=1), 0.0)
    deviation = (total(difference.square()) / (count - 1).clamp(min=1)).sqrt()
    return (difference / (deviation + 1e-6 * value.abs().max() + 1e-60) if normalise else difference).float()


def advantages_of_turns(episodes: list[Episode], args: Args) -> Tensor:
    """One for each step, episode after episode."""
    owners, returns, labels, states = [], [], [], dict[Any, int]()
    for number, episode in enumerate(episodes):
        rewards = [turn.reward if args.step_penalties else max(turn.reward, 0) for turn in episode[1:]]
        for t, turn in enumerate(episode[:-1]):
            owners.append(number)
            returns.append(sum(args.gamma**later * reward for later, reward in enumerate(rewards[t:])))
            labels.append(states.setdefault((number // args.group_size, turn.state), len(states)))
    totals = torch.tensor([sum(turn.reward for turn in episode) for episode in episodes])
    groups, real = torch.arange(len(episodes)) // args.group_size, torch.tensor(True)
    among_steps = relative(torch.tensor(returns), torch.tensor(labels), real, args.norm_adv)
    return relative(totals, groups, real, args.norm_adv)[owners] + args.step_weight * among_steps


def clipped_objective(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage)


def trust_weight(log_ratio: Tensor, sigma: float) -> Tensor:
    """GIPO's weight, which is 1 on the policy and falls smoothly on either side. No gradient passes through it."""
    return (-0.5 * (log_ratio.detach() / sigma).square()).exp()


def kl_penalty(log_prob: Tensor, base_log_prob: Tensor) -> Tensor:
    """An estimate of KL(policy ‖ base) from the policy's samples that is never negative."""
    return (base_log_prob - log_prob).exp() - 1 - (base_log_prob - log_prob)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__, distributed=True)
    args, ranks = run.args, run.ranks
    copies, groups = ranks.share("num_envs"), ranks.share("num_envs", in_groups_of=args.group_size)
    task = {name: value for name in ("reward", "tools", "system_prompt") if (value := getattr(args, name))}
    env = gpu_envs.make_text(args.env_id, copies, **args.env_kwargs | task)
    held_out = gpu_envs.without_training_defaults(args.env_id, args.env_kwargs | task)
    run.settle("max_new_tokens", lambda: env.reply_tokens)
    policy = Policy(env, args, run.device, run.precision)
    behaviour = policy.twin() if args.max_staleness else policy
    optimizer, rollouts = Adam(policy.parameters(), args.learning_rate), torch.zeros((), dtype=torch.int64)

    def collect(number: int) -> tuple[list[Episode], list[list[Step]]]:
        """A rollout's episodes, and the steps of each. In the warm start every episode has a task of its own."""
        imitates = number < args.warm_start_rollouts
        count, turn = (copies, number) if imitates else (groups, number - args.warm_start_rollouts)
        tasks = env.draw_tasks(args.seed + imitates * 2**31, turn, count * ranks.count)[ranks.rank :: ranks.count]
        episodes = env.reset([seed for seed in tasks for _ in range(copies // count)])
        generator = torch.Generator().manual_seed(int(np.random.default_rng([ranks.seed, number]).integers(2**31 - 1)))
        steps: dict[int, list[Step]] = {id(episode): [] for episode in episodes}
        while playing := env.playing:
            with run.autocast():
                acted = [*map(policy.copy, playing, env.solving())] if imitates else behaviour.act(playing, generator)
            env.step([action for action, _ in acted])
            for episode, (_, step) in zip(playing, acted, strict=True):
                steps[id(episode)].append(step)
        return episodes, [*steps.values()]

    def descend(steps: list[Step], tokens: int, losses: Callable[[list[int], Tensor], Tensor]) -> Tensor:
        """One step of the optimiser, in as many passes as memory needs. `losses` gives a row for the loss, and more
        for the log, with a column for each token. Returns their means over all ranks' tokens, and the gradient's norm.
        """
        gradients, sums = [torch.zeros_like(x) for x in optimizer.parameters], torch.zeros(FIGURES, device=run.device)
        for rows in policy.passes([step.prompt for step in steps], [step.replies for step in steps]):
            with run.autocast():
                log_prob = torch.cat(policy.log_probs_of([steps[row] for row in rows]))
            figures = losses(rows, log_prob).sum(1)
            torch._foreach_add_(gradients, optimizer.gradients(figures[0]))
            sums[: len(figures)] += figures.detach()
        *gradients, sums, mean_tokens = ranks.average([*gradients, sums, sums.new_tensor(tokens)])
        gradients, norm = clip_gradients([x / mean_tokens for x in gradients], args.max_grad_norm)
        optimizer.step(gradients)
        return torch.cat([sums / mean_tokens, norm[None]])

    def imitate(steps: list[Step]) -> dict[str, Tensor]:
        tokens = sum(len(step.log_prob) for step in steps)
        return {"losses/imitation_loss": descend(steps, tokens, lambda _, log_prob: -log_prob[None])[0]}

    def update(steps: list[Step], advantages: Tensor, base_log_probs: list[Tensor], tokens: int) -> dict[str, Tensor]:
        def losses(rows: list[int], log_prob: Tensor) -> Tensor:
            log_ratio = log_prob - torch.cat([steps[row].log_prob for row in rows])
            advantage = torch.cat([advantages[row].expand(len(steps[row].log_prob)) for row in rows])
            ratio, kl = log_ratio.exp(), torch.zeros_like(log_prob)
            if args.kl_coef:
                kl = kl_penalty(log_prob, torch.cat([base_log_probs[row] for row in rows]))
            if args.trust_sigma:
                objective = trust_weight(log_ratio, args.trust_sigma) * ratio * advantage
            else:
                objective = clipped_objective(ratio, advantage, args.clip_coef)
            clipped = (ratio - 1).abs() > args.clip_coef
            return torch.stack([args.kl_coef * kl - objective, -objective, ratio - 1 - log_ratio, clipped, kl])

        names = "policy_loss", "approx_kl", "clipfrac", "base_kl", "grad_norm"
        means = dict(zip(names, descend(steps, tokens, losses)[1:], strict=True))
        return {f"losses/{name}": x for name, x in means.items() if args.kl_coef or name != "base_kl"}

    def reinforce(episodes: list[Episode], steps: list[Step]) -> None:
        episode_log.add(episodes, [not policy.has_ended(step.replies[0]) for step in steps if step.taken is None])
        advantages, sampled = advantages_of_turns(episodes, args), torch.cat([step.log_prob for step in steps])
        run.log({"losses/entropy": -sampled.mean()})
        if not args.kl_coef:  # a reply with no advantage then has no gradient
            steps, advantages = [x for x, y in zip(steps, advantages, strict=True) if y], advantages[advantages != 0]
        with policy.base(), run.autocast():
            base_log_probs = policy.log_probs_of(steps) if args.kl_coef else []
        for _ in range(args.update_epochs):
            run.log(update(steps, advantages.to(run.device), base_log_probs, len(sampled)))

    ahead = Lookahead(collect, policy, behaviour, args.max_staleness)
    episode_log = EpisodeLog(run, args.group_size, args.score_actions)

    def evaluate() -> gpu_envs.Evaluation:
        with ahead.paused():
            choice = args.score_actions
            return gpu_envs.evaluate_text(policy, args.env_id, args.eval_episodes, held_out, multiple_choice=choice)

    run.restore(env, policy=policy, optimizer=optimizer, rollouts=rollouts)

    with run:
        with ahead:
            while run.is_training:
                if args.anneal_lr:
                    optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
                (episodes, steps), lag = ahead.take(int(rollouts))
                run.step += int(ranks.join(torch.tensor([sum(map(len, steps))])).sum())
                run.log({"charts/policy_lag": lag})
                if rollouts < args.warm_start_rollouts:
                    for first in range(0, copies, args.group_size):
                        run.log(imitate([*chain(*steps[first : first + args.group_size])]))
                else:
                    reinforce(episodes, [*chain(*steps)])
                rollouts += 1
                run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
