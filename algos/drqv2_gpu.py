"""DrQ-v2: DDPG from pixels, with random shifts, n-step returns, two critics and fading noise.

Yarats et al., "Mastering Visual Continuous Control: Improved Data-Augmented Reinforcement Learning" (2021),
arXiv:2107.09645. Only the critics train the encoder.

Unlike the paper, shifts are of whole pixels, actions are not repeated, rewards are normalised, and the actor's logits
are penalised. The defaults are sized for a CPU; `--preset original` has the paper's sizes and loss.

Each camera has an encoder of its own. Numbers beside the images are standardised, and join the trunks' features.

    python drqv2_gpu.py --preset original --env-id my_sim.py:MySim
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
from gpu_algos.parts import Augmenter, check_parts, make_encoder
from gpu_buffers import FrameReplayBuffer
from gpu_buffers.run import Adam, ImageLayout, ImageReader, Run, RunArgs, StackCheck, Supports, flag, launch, rules
from gpu_buffers.run.networks import OutputLinear, RewardScale, RunningMoments, join, soft_update


@dataclass(kw_only=True)
class Args(RunArgs):
    env_id: str = "Pendulum-v1"
    """an environment with images and bounded Box actions; the built-in ones give pixels here"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = rules.plateau(outside=1_000_000, batched=400_000, gpu=4_000_000)
    """environment steps, summed over environments; by default, until the return stops rising"""
    num_envs: int = 8
    """environments stepped together"""

    learning_rate: flag.NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: flag.Discount = rules.discount()
    """discount factor; by default from the time limit"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    tau: flag.Fraction = 0.02
    """soft update rate of the target critics, applied at each update"""
    n_step: flag.Count = 3
    """n of the n-step returns"""
    batch_size: flag.BatchSize = 128
    """transitions in each update"""
    buffer_size: flag.Count = 100_000
    """frames, or else whole observations, that replay holds: one for each step, and one for each episode's start"""
    learning_starts: flag.WarmUp = 2_000
    """environment steps of uniform actions before the first update"""
    steps_per_update: flag.UpdatePeriod = 4
    """environment steps for each update; 0.5 makes two updates a step"""
    start_noise: flag.NonNegative = 1.0
    """initial standard deviation of the action noise, where -1 to 1 spans their bounds"""
    end_noise: flag.NonNegative = 0.1
    """final standard deviation of the action noise"""
    exploration_fraction: flag.Fraction = rules.exploration_fraction(0.5)
    """fraction of the run over which the action noise decays from --start-noise to --end-noise"""
    noise_clip: flag.NonNegative = 0.3
    """largest noise on an action in an update"""
    logit_penalty: flag.NonNegative = 0.01
    """weight of the mean squared logit in the actor's loss"""
    channels: flag.Count = 16
    """channels of the encoder's first convolution; drq's other three have as many"""
    feature_size: flag.Count = 50
    """size of the layer that projects the encoding, in the actor and the critics"""
    hidden_size: flag.Width = 128
    """width of the two hidden layers of the actor and the critics"""
    image_layout: ImageLayout = "auto"
    """the order of an image's axes, if its shape is ambiguous: Frames, Colours, Height and Width"""
    share_frames: bool = True
    """store each frame once, where observations are a stack that starts an episode by repeating its first frame"""
    encoder: flag.Part = "drq"
    """the network for images: nature, impala, drq or my_file.py:MyPart"""
    augmentation: flag.Part = "shift"
    """image augmentation, such as crop, jitter or my_file.py:MyPart; it must not change the right action"""

    log_interval: int = 2_000
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = rules.evaluation_interval()
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = rules.evaluation_episodes(50)
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parts(self)


PRESETS = task_presets("drqv2_gpu")
SUPPORTS = Supports(actions=(spaces.Box,), images=True, any_layout=True)
BUILT_IN_PIXELS = {"pixels": True, "image_size": 32}


def relu_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first, second = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True), OutputLinear(hidden, outputs))


def trunk(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Tanh())


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.orthogonal_(module.weight)
        nn.init.zeros_(module.bias)


class Policy(nn.Module):
    """In training an action is [batch, entries], from −1 to 1."""

    def __init__(self, env: gpu_envs.Env, args: Args) -> None:
        super().__init__()
        self.actions, self.reader = gpu_envs.ActionMap(env.single_action_space), ImageReader(env, args.image_layout)
        shapes = [image.planes_shape for image in self.reader.images]
        encoders = [make_encoder(args.encoder, shape, args.channels, args.hidden_size) for shape in shapes]
        self.encoder, self.other_encoders = encoders[0], nn.ModuleList(encoders[1:])
        self.encoding_size, numbers = sum(encoder.size for encoder in encoders), self.reader.vector_size
        self.vector_moments = RunningMoments(numbers) if numbers else None
        head = relu_mlp(args.feature_size + numbers, args.hidden_size, self.actions.size)
        self.actor = nn.Sequential(trunk(self.encoding_size, args.feature_size), head).apply(initialise)

    def encode(self, pixels: Tensor, augment: Augmenter | None = None) -> Tensor:
        """The encodings of all cameras, side by side."""
        images = self.reader.planes(pixels)
        pairs = zip([self.encoder, *self.other_encoders], augment.images(images) if augment else images, strict=True)
        return join(*(encoder(image) for encoder, image in pairs))

    def logits(self, encoding: Tensor, vector: Tensor | None) -> Tensor:
        return self.actor[1](join(self.actor[0](encoding), vector))

    def logits_of(self, obs: Tensor, learn: bool = False) -> Tensor:
        seen = self.reader.split(obs)
        vector = self.vector_moments.standardise(seen["vector"], learn) if self.vector_moments else None
        return self.logits(self.encode(seen["obs"]), vector)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.logits_of(obs).tanh())


class TwinCritics(nn.Module):
    def __init__(self, encoding_size: int, other_inputs: int, args: Args) -> None:
        super().__init__()
        self.trunk = trunk(encoding_size, args.feature_size)
        self.heads = nn.ModuleList(relu_mlp(args.feature_size + other_inputs, args.hidden_size, 1) for _ in range(2))
        self.apply(initialise)

    def forward(self, encoding: Tensor, action: Tensor, vector: Tensor | None, state: Tensor | None) -> Tensor:
        """[2, batch]."""
        joint = join(self.trunk(encoding), action, vector, state)
        return torch.stack([head(joint).squeeze(1) for head in self.heads])


def add_noise_straight_through(action: Tensor, deviation: Tensor, limit: float = math.inf) -> Tensor:
    """The result stays from −1 to 1, and the gradient passes as if it had not been made to."""
    noisy = action + (deviation * torch.randn_like(action)).clamp(-limit, limit)
    return noisy.detach().clamp(-1, 1) + (noisy - noisy.detach())


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    args = run.args
    stream = run.open(SUPPORTS, env_defaults=BUILT_IN_PIXELS, stagger=True)

    policy, first = Policy(stream.env, args).to(run.device), stream.now()
    augment = Augmenter(args.augmentation, policy.reader, first["obs"])
    reader, stacks = policy.reader, StackCheck(stream.env, policy.reader, first["obs"], args.share_frames)
    numbers = policy.actions.size + reader.vector_size + stream.state_size
    critics = TwinCritics(policy.encoding_size, numbers, args).to(run.device)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = Adam(policy.actor.parameters(), args.learning_rate)
    encoder_parameters = [*policy.encoder.parameters(), *policy.other_encoders.parameters()]
    critic_optimizer = Adam([*encoder_parameters, *critics.parameters()], args.learning_rate)
    noise, acts_randomly = torch.zeros((), device=run.device), torch.ones((), dtype=torch.bool, device=run.device)
    reward_scale = RewardScale(stream.blank_step().reward, args.gamma, on=args.norm_reward)
    state_moments = stream.state_moments()

    def stored(obs: Tensor, prefix: str = "", **state: Tensor) -> dict[str, Tensor]:
        """Replay's fields: the images' bytes, and any other numbers and privileged readings as they came."""
        seen = reader.split(obs) | state
        return {prefix + name: stacks.as_stack(value) if name == "obs" else value for name, value in seen.items()}

    def standardised(batch: dict[str, Tensor], prefix: str = "") -> list[Tensor | None]:
        """The vector and the state, each None if there is none."""
        moments = {"vector": policy.vector_moments, "state": state_moments}
        return [own.standardise(batch[prefix + name]) if own else None for name, own in moments.items()]

    action = torch.zeros(args.num_envs, policy.actions.size)
    example = stream.with_outcome(**stored(**first), **stored(**first, prefix="next_"), action=action)
    replay = FrameReplayBuffer(args.buffer_size, example, run.device)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        now = stream.now()
        with run.autocast():
            action = add_noise_straight_through(policy.logits_of(now["obs"], learn=True).tanh(), noise)
        action = torch.where(acts_randomly, 2 * torch.rand_like(action) - 1, action)
        step = stream.step(policy.actions(action))
        before, final = stored(**now), stored(**step.final, prefix="next_")
        reward_scale.observe(step.reward, step.done)
        replay.add(**before, **final, action=action, **step.outcome())
        stacks.note(before["obs"], final["next_obs"], stream.now()["obs"], step.done)
        if state_moments:
            state_moments.update(now["state"].reshape(-1, stream.state_size))
        numbers = {name.replace("_", " "): value for name, value in final.items() if value.is_floating_point()}
        return {"action": action, **numbers, "reward": step.reward}

    def update() -> dict[str, Tensor]:
        batch = replay.sample_n_step(args.batch_size, args.n_step, args.gamma)
        (vector, state), (next_vector, next_state) = standardised(batch), standardised(batch, "next_")
        vector, next_vector = augment.vector(vector), augment.vector(next_vector)
        with torch.no_grad(), run.autocast():
            next_encoding = policy.encode(batch["next_obs"], augment)
            next_action = add_noise_straight_through(
                policy.logits(next_encoding, next_vector).tanh(), noise, args.noise_clip
            )
            next_value = target_critics(next_encoding, next_action, next_vector, next_state).amin(0)
            target = td_target(reward_scale(batch["reward"]), next_value, batch["terminated"], batch["discount"])
        with run.autocast():
            encoding = policy.encode(batch["obs"], augment)
            value = critics(encoding, batch["action"], vector, state)
        critic_losses = (value - target).square().mean(1)
        critic_optimizer.step(critic_optimizer.gradients(critic_losses.sum()))

        with run.autocast():
            logits = policy.logits(encoding.detach(), vector)
            own_action = add_noise_straight_through(logits.tanh(), noise, args.noise_clip)
            own_value = critics(encoding.detach(), own_action, vector, state).amin(0)
        # Without the penalty, an actor that early values push far into the tanh's flat ends may never come back.
        actor_loss = args.logit_penalty * logits.square().mean() - own_value.mean()
        actor_optimizer.step(actor_optimizer.gradients(actor_loss))
        soft_update(target_critics, critics, args.tau)
        return {
            "losses/qf_loss": critic_losses.detach(),
            "losses/qf_values": value.detach(),
            "losses/actor_loss": actor_loss.detach(),
        }

    networks = {"policy": policy, "critics": critics, "target_critics": target_critics}
    optimizers = {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    normalisers = {"state_moments": state_moments, "reward_scale": reward_scale}
    run.restore(stream, **networks, **optimizers, **normalisers, replay=replay)

    collect_fast, update_fast = run.accelerate(collect, capturable=stream.env.capturable), run.accelerate(update)

    with run:
        while run.is_training:
            acts_randomly.fill_(run.step < args.learning_starts)
            decline = min(1, run.progress / args.exploration_fraction)
            noise.fill_(args.start_noise + decline * (args.end_noise - args.start_noise))
            for optimizer in optimizers.values() if args.anneal_lr else ():
                optimizer.learning_rate.fill_(args.learning_rate * run.annealing)
            run.step += args.num_envs
            run.watch(collect_fast())
            stacks.confirm(may_wait=run.crossed(args.log_interval) > 0 or not run.is_training)
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration()
        return run.finish()


if __name__ == "__main__":
    launch(main, Args, PRESETS)
