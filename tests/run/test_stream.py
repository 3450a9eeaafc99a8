"""`run.open`, and the types of flags."""

from dataclasses import dataclass, field

import pytest
import torch
from gymnasium import spaces

import gpu_envs
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Run, RunArgs, RunError, Supports, flag
from gpu_buffers.run.ending.budget import budget_warning
from gpu_buffers.run.startup.hardware import update_size


class Counter(gpu_envs.BatchedEnv):
    """It counts its two steps. The state is ten times the count, and the mask allows only the count."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, spaces.Box(0, 9, (1,), "uint8"), spaces.Discrete(3), 2)

    def initial_state(self):
        return {"count": torch.zeros(self.num_envs, 1)}

    def transition(self, state, action):
        return {"count": state["count"] + 1}, state["count"][:, 0] + 5, state["count"][:, 0] < 0

    def observe(self, state):
        return state["count"].byte()

    def info(self, state):
        return {"state": 10 * state["count"], "action_mask": state["count"] == torch.arange(3)}


@dataclass
class Args(RunArgs):
    """No flag has a shipped script's name."""

    env_id: str = f"{__file__}:Counter"
    env_kwargs: dict = field(default_factory=dict)
    seed: int = 1
    total_timesteps: int = 100
    num_envs: int = 1
    discount: flag.Discount = 0.5
    width: flag.Width = 8
    rows: flag.BatchSize = 3
    wait: flag.WarmUp = 0
    gamma: float = 7.0
    sizes: tuple[flag.Count, ...] = ()
    weight: flag.NonNegative | None = None
    device: str = "cpu"


def opened(state="privileged", **options):
    return Run(Args(), __file__).open(Supports(actions=(spaces.Discrete,), masks=True, state=state), **options)


def as_lists(tensors):
    return {name: value[0].tolist() for name, value in tensors.items()}


def test_a_step_leaves_what_was_seen_alone_and_its_successor_is_from_before_the_reset():
    stream = opened()
    stream.step(torch.tensor([0]))
    now, step = stream.now(), stream.step(torch.tensor([1]))
    assert as_lists(now) == {"obs": [1], "state": [10], "action_mask": [False, True, False]}
    assert as_lists(step.final) == {"obs": [2], "state": [20], "action_mask": [False, False, True]}
    assert as_lists(stream.now()) == {"obs": [0], "state": [0], "action_mask": [True, False, False]}
    assert as_lists(step.outcome()) == {"reward": 6, "terminated": False, "done": True}


@pytest.mark.parametrize("done", [False, True])
@pytest.mark.parametrize(("as_floats", "dtype"), [(False, torch.uint8), (True, torch.float32)])
def test_the_example_fits_a_transition(done, as_floats, dtype):
    stream, action = opened(as_floats=as_floats), torch.tensor([0])
    replay = ReplayBuffer(4, stream.example(action, done))
    replay.add(**stream.now(), action=action, **stream.step(action).transition(done))
    batch = replay.sample(1)
    assert (batch["next_obs"].dtype, batch["final_state"].item(), "done" in batch) == (dtype, 10, done)


def test_a_script_with_no_use_for_a_state_is_given_none():
    stream = opened(state="unused")
    assert (list(stream.now()), stream.state_size, stream.state_moments()) == (["obs", "action_mask"], 0, None)


def test_roles_go_by_type_and_not_by_name():
    args = Args(env_id="CartPole-v1", env_kwargs={"action_chunk": 2}, wait=200)
    run = Run(args, __file__)
    assert (run.args.discount, run.args.gamma, run.args.env_kwargs["chunk_gamma"]) == (0.25, 7, 0.5)
    assert (args.discount, args.env_kwargs) == (0.5, {"action_chunk": 2})
    assert update_size(run._roles) == 3 * 8 * 8 and "lower --wait 200" in budget_warning(run._roles)


def test_a_script_that_ignores_what_the_run_settled_is_refused():
    run = Run(Args(env_id="CartPole-v1", env_kwargs={"action_chunk": 2}), __file__)
    stream = run.open(Supports(actions=(spaces.Discrete,)))
    with pytest.raises(RunError, match=r"args = run\.args"):
        run.restore(stream, policy=torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"discount": 1.5}, "--discount must be from 0 to 1, not 1.5"),
        ({"width": 0}, "--width must be above 0, not 0"),
        ({"sizes": (4, 0)}, r"--sizes must all be above 0, not \(4, 0\)"),
        ({"weight": float("inf")}, "--weight must be 0 or more and finite, not inf"),
        ({"weight": float("nan")}, "--weight must be 0 or more, not nan"),
    ],
)
def test_a_flag_outside_its_range_is_refused_in_a_subclass_too(flags, message):
    @dataclass
    class Mine(Args):
        discount: float = 0.9

    with pytest.raises(RunError, match=message):
        Mine(**flags)
