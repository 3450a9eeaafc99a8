"""DrQ-v2: DDPG from pixels, with random shifts, n-step returns, two critics and fading noise.

Yarats et al., "Mastering Visual Continuous Control: Improved Data-Augmented Reinforcement Learning" (2021),
arXiv:2107.09645. Only the critics train the encoder.

Unlike the paper, shifts are of whole pixels, actions are not repeated, and the actor's logits are penalised. The
defaults are sized for a CPU; `--preset original` has the paper's sizes, and no penalty.

Each camera has an encoder of its own. Numbers beside the images are standardised, and join the trunks' features.

    python drqv2_gpu.py --preset original --env-id my_sim.py:MySim
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

if __name__ == "__main__":
    import gpu_algos.startup  # noqa: F401 (for signals that come while torch is imported)

import torch
from gymnasium import spaces
from torch import Tensor, nn

import gpu_envs
from gpu_algos.parts import Augmenter, check_parts, make_encoder
from gpu_buffers import FrameReplayBuffer
from gpu_buffers.run import Adam, ImageLayout, ImageReader, Run, RunArgs, StackCheck, Supports, check_flags, launch
from gpu_buffers.run.networks import OutputLinear, join, soft_update


@dataclass
class Args(RunArgs):
    env_id: str = "Pendulum-v1"
    """an environment with images and bounded Box actions; the built-in ones give pixels here"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment"""
    seed: int = 1
    """seed of the weights, the environments and the exploration"""
    total_timesteps: int = 40_000
    """environment steps, summed over environments"""
    num_envs: int = 8
    """environments stepped together"""

    learning_rate: float = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.98
    """discount factor"""
    tau: float = 0.02
    """soft update rate of the target critics, applied at each update"""
    n_step: int = 3
    """n of the n-step returns"""
    batch_size: int = 128
    """transitions in each update"""
    buffer_size: int = 100_000
    """frames, or else whole observations, that replay holds: one for each step, and one for each episode's start"""
    learning_starts: int = 2_000
    """environment steps of uniform actions before the first update"""
    steps_per_update: float = 4
    """environment steps for each update; 0.5 makes two updates a step"""
    start_noise: float = 1.0
    """initial standard deviation of the action noise, where -1 to 1 spans their bounds"""
    end_noise: float = 0.1
    """final standard deviation of the action noise"""
    exploration_fraction: float = 0.5
    """fraction of the run over which the action noise decays from --start-noise to --end-noise"""
    noise_clip: float = 0.3
    """largest noise on an action in an update"""
    logit_penalty: float = 0.01
    """weight of the mean squared logit in the actor's loss"""
    channels: int = 16
    """channels of the encoder's first convolution; drq's other three have as many"""
    feature_size: int = 50
    """size of the layer that projects the encoding, in the actor and the critics"""
    hidden_size: int = 128
    """width of the two hidden layers of the actor and the critics"""
    image_layout: ImageLayout = "auto"
    """the order of an image's axes, if its shape is ambiguous: Frames, Colours, Height and Width"""
    share_frames: bool = True
    """store each frame once, where observations are a stack that starts an episode by repeating its first frame"""
    encoder: str = "drq"
    """the network for images: nature, impala, drq or my_file.py:MyPart"""
    augmentation: str = "shift"
    """image augmentation, such as crop, jitter or my_file.py:MyPart; it must not change the right action"""

    log_interval: int = 2_000
    """environment steps between rows of metrics.jsonl"""
    eval_interval: int = 100_000
    """environment steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 50
    """episodes in each evaluation"""

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="n_step batch_size buffer_size steps_per_update exploration_fraction channels feature_size "
            "hidden_size",
            non_negative="learning_rate learning_starts start_noise end_noise noise_clip logit_penalty",
            fractions="gamma tau exploration_fraction",
        )
        check_parts(self)


PRESETS: dict[str, dict[str, Any]] = {
    "original": {
        "total_timesteps": 500_000,
        "num_envs": 1,
        "learning_rate": 1e-4,
        "anneal_lr": False,
        "gamma": 0.99,
        "tau": 0.01,
        "batch_size": 256,
        "buffer_size": 1_000_000,
        "steps_per_update": 2,
        "logit_penalty": 0.0,
        "channels": 32,
        "hidden_size": 1024,
    },
}
SUPPORTS = Supports(actions=(spaces.Box,), images=True, any_layout=True)
BUILT_IN_PIXELS = {"pixels": True, "image_size": 32}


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


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), OutputLinear(hidden, outputs)]
    return nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True), layers[2])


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
        head = mlp(args.feature_size + numbers, args.hidden_size, self.actions.size)
        self.actor = nn.Sequential(trunk(self.encoding_size, args.feature_size), head).apply(initialise)

    def encode(self, pixels: Tensor, augment: Augmenter | None = None) -> Tensor:
        """The encodings of all cameras, side by side."""
        images = self.reader.planes(pixels)
        pairs = zip([self.encoder, *self.other_encoders], augment.images(images) if augment else images, strict=True)
        return join(*(encoder(image) for encoder, image in pairs))

    def logits(self, encoding: Tensor, vector: Tensor | None) -> Tensor:
        return self.actor[1](join(self.actor[0](encoding), vector))

    def logits_of(self, obs: Tensor, learn_moments: bool = False) -> Tensor:
        seen = self.reader.split(obs)
        vector = self.vector_moments.standardise(seen["vector"], learn_moments) if self.vector_moments else None
        return self.logits(self.encode(seen["obs"]), vector)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, for evaluation and export."""
        return self.actions(self.logits_of(obs).tanh())


class Critics(nn.Module):
    def __init__(self, encoding_size: int, other_inputs: int, args: Args) -> None:
        super().__init__()
        self.trunk = trunk(encoding_size, args.feature_size)
        self.heads = nn.ModuleList(mlp(args.feature_size + other_inputs, args.hidden_size, 1) for _ in range(2))
        self.apply(initialise)

    def forward(self, encoding: Tensor, action: Tensor, vector: Tensor | None, state: Tensor | None) -> Tensor:
        """[2, batch]."""
        joint = join(self.trunk(encoding), action, vector, state)
        return torch.stack([head(joint).squeeze(1) for head in self.heads])


def add_noise(action: Tensor, deviation: Tensor, limit: float = math.inf) -> Tensor:
    """The result stays from −1 to 1, and the gradient passes as if it had not been made to."""
    noisy = action + (deviation * torch.randn_like(action)).clamp(-limit, limit)
    return noisy.detach().clamp(-1, 1) + (noisy - noisy.detach())


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor) -> Tensor:
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    return torch.where(terminated, reward, reward + discount * next_value)


def main(args: Args) -> dict[str, Any]:
    run = Run(args, __file__)
    draws_itself = BUILT_IN_PIXELS.keys() <= gpu_envs.default_kwargs(args.env_id).keys()
    env_kwargs = {**(BUILT_IN_PIXELS if draws_itself else {}), **args.env_kwargs}
    env = gpu_envs.make(args.env_id, args.num_envs, run.device, **env_kwargs)
    obs, info = env.reset(seed=args.seed, options={"stagger": True})
    SUPPORTS.check(env, args.env_id)

    policy, state_size = Policy(env, args).to(run.device), gpu_envs.state_size(env)
    augment = Augmenter(args.augmentation, policy.reader, obs)
    reader, stacks = policy.reader, StackCheck(env, policy.reader, obs, args.share_frames)
    critics = Critics(policy.encoding_size, policy.actions.size + reader.vector_size + state_size, args).to(run.device)
    target_critics = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = Adam(policy.actor.parameters(), args.learning_rate)
    encoder_parameters = [*policy.encoder.parameters(), *policy.other_encoders.parameters()]
    critic_optimizer = Adam([*encoder_parameters, *critics.parameters()], args.learning_rate)
    noise, acts_randomly = torch.zeros((), device=run.device), torch.ones((), dtype=torch.bool, device=run.device)
    state_moments = RunningMoments(state_size).to(run.device) if state_size else None
    carried = {"state": info["state"]} if state_size else {}

    def stored(obs: Tensor, state: Any, prefix: str = "") -> dict[str, Tensor]:
        """Replay's fields: the images' bytes, and any other numbers and privileged readings as they came."""
        seen = reader.split(obs) | ({"state": state} if state_size else {})
        return {prefix + name: stacks.as_stack(value) if name == "obs" else value for name, value in seen.items()}

    def standardised(batch: dict[str, Tensor], prefix: str = "") -> list[Tensor | None]:
        """The vector and the state, each None if there is none."""
        moments = {"vector": policy.vector_moments, "state": state_moments}
        return [own.standardise(batch[prefix + name], False) if own else None for name, own in moments.items()]

    number = noise.new_zeros(args.num_envs)
    example = stored(obs, info.get("state")) | stored(obs, info.get("state"), "next_")
    example |= {"action": noise.new_zeros(args.num_envs, policy.actions.size), "reward": number}
    example |= {"terminated": number.bool(), "done": number.bool()}
    replay = FrameReplayBuffer(args.buffer_size, example, run.device)

    @torch.no_grad()
    def collect() -> dict[str, Tensor]:
        with run.autocast():
            action = add_noise(policy.logits_of(obs, learn_moments=True).tanh(), noise)
        action = torch.where(acts_randomly, 2 * torch.rand_like(action) - 1, action)
        next_obs, reward, terminated, truncated, info = env.step(policy.actions(action))
        ends = {"terminated": terminated, "done": terminated | truncated}
        before, final = stored(obs, carried.get("state")), stored(info["final_obs"], info.get("final_state"), "next_")
        replay.add(**before, **final, action=action, reward=reward.float(), **ends)
        stacks.note(before["obs"], final["next_obs"], next_obs, ends["done"])
        obs.copy_(next_obs)
        if state_moments:
            state_moments.update(carried["state"].reshape(-1, state_size))
            carried["state"].copy_(info["state"])
        numbers = {name.replace("_", " "): value for name, value in final.items() if value.is_floating_point()}
        return {"action": action, **numbers, "reward": reward}

    def update() -> dict[str, Tensor]:
        batch = replay.sample_n_step(args.batch_size, args.n_step, args.gamma)
        (vector, state), (next_vector, next_state) = standardised(batch), standardised(batch, "next_")
        vector, next_vector = augment.vector(vector), augment.vector(next_vector)
        with torch.no_grad(), run.autocast():
            next_encoding = policy.encode(batch["next_obs"], augment)
            next_action = add_noise(policy.logits(next_encoding, next_vector).tanh(), noise, args.noise_clip)
            next_value = target_critics(next_encoding, next_action, next_vector, next_state).amin(0)
            target = td_target(batch["reward"], next_value, batch["terminated"], batch["discount"])
        with run.autocast():
            encoding = policy.encode(batch["obs"], augment)
            value = critics(encoding, batch["action"], vector, state)
        critic_losses = (value - target).square().mean(1)
        critic_optimizer.step(critic_optimizer.gradients(critic_losses.sum()))

        with run.autocast():
            logits = policy.logits(encoding.detach(), vector)
            own_action = add_noise(logits.tanh(), noise, args.noise_clip)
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

    evaluate = gpu_envs.evaluator(policy, args.env_id, args.eval_episodes, run.device, env_kwargs, run.accelerate)
    parts: dict[str, Any] = {"critics": critics, "target_critics": target_critics}
    parts |= {"actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
    parts |= {"state_moments": state_moments} if state_moments else {}
    run.restore(env, obs, info=carried, policy=policy, replay=replay, **parts)

    collect_fast, update_fast = run.accelerate(collect, capturable=env.capturable), run.accelerate(update)

    with run:
        while run.step < args.total_timesteps:
            progress = run.step / args.total_timesteps
            acts_randomly.fill_(run.step < args.learning_starts)
            decline = min(1, progress / args.exploration_fraction)
            noise.fill_(args.start_noise + decline * (args.end_noise - args.start_noise))
            if args.anneal_lr:
                learning_rate = args.learning_rate * (1 - progress)
                actor_optimizer.learning_rate.fill_(learning_rate)
                critic_optimizer.learning_rate.fill_(learning_rate)
            run.step += args.num_envs
            run.watch(collect_fast())
            stacks.confirm(may_wait=run.crossed(args.log_interval) > 0 or run.step >= args.total_timesteps)
            if run.step >= args.learning_starts:
                for _ in range(run.crossed(args.steps_per_update)):
                    run.log(update_fast())
            run.end_iteration(evaluate)
        return run.finish(evaluate)


if __name__ == "__main__":
    launch(main, Args, PRESETS)
