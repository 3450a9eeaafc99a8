"""Whoever follows the advice of a script's refusal gets a run that trains."""

import re
import shlex

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import ROOT, module_of, train

from gpu_buffers.run import RunError, parse_args

pytestmark = pytest.mark.usefixtures("without_export")
TICKER, SIM = f"--env-id {ROOT}/tests/crashing.py:Ticker", f"--env-id {__file__}:Sim --env-kwargs"
SPACES = {
    "vector": spaces.Box(0, 1, (2,)),
    "floats": spaces.Box(0, 1, (16, 16, 3)),
    "bytes": spaces.Box(0, 255, (16, 16, 3), np.uint8),
    "three": spaces.Box(0, 255, (3, 16, 16), np.uint8),
    "unclear": spaces.Box(0, 255, (16, 16, 16), np.uint8),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "choices": spaces.MultiDiscrete([2, 2]),
    "choice": spaces.Discrete(2),
}


class Sim(gymnasium.Env):
    def __init__(self, sees="vector", does="choice"):
        self.observation_space, self.action_space = SPACES[sees], SPACES[does]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, True, False, {}


# The script, its flags, the advice, and the flags that follow it. Advice that starts with "use" names another script.
CASES = [
    ("ppo_gpu", "--env-id simple_spread", "use mappo_gpu", ""),
    ("mappo_gpu", "--env-id CartPole-v1", "use ppo_gpu", ""),
    ("qmix_gpu", "--env-id simple_tag", "use mappo_gpu", ""),
    (
        "qmix_gpu",
        "--env-kwargs continuous_actions=True",
        "continuous_actions=False",
        "--env-kwargs continuous_actions=False",
    ),
    ("qmix_gpu", "--env-kwargs continuous_actions=True", "use mappo_gpu", "--env-id simple_spread"),
    ("maddpg_gpu", "--env-id tag_grid", "use mappo_gpu", ""),
    ("maddpg_gpu", "--env-id tag_grid", "action_masks=False", "--env-kwargs action_masks=False"),
    ("dqn_gpu", f"{SIM} does=choices", "use ppo_gpu", ""),
    ("sac_gpu", f"{SIM} sees=bytes", "use ppo_pixels_gpu", ""),
    ("sac_gpu", f"{SIM} does=unbounded", "use ppo_gpu", ""),
    ("sac_gpu", f"{SIM} does=unbounded", "give every action the bounds", "--env-kwargs does=vector"),
    ("ppo_pixels_gpu", f"{SIM} sees=vector", "use ppo_gpu", ""),
    ("ppo_pixels_gpu", f"{SIM} sees=floats", "declare it a Box of uint8", "--env-kwargs sees=bytes"),
    ("ppo_pixels_gpu", "--env-id Pendulum-v1 --env-kwargs pixels=False", "pixels=True", "--env-kwargs pixels=True"),
    ("ppo_pixels_gpu", f"{SIM} sees=unclear", "--image-layout CHW or FHW", "--image-layout FHW"),
    (
        "ppo_pixels_gpu",
        f"{SIM} sees=three --augment --augmentation greyscale",
        "--image-layout CHW",
        "--image-layout CHW",
    ),
    ("ppo_pixels_gpu", f"{SIM} sees=bytes --life-ends-episode", "add --no-life-ends-episode", "--no-life-ends-episode"),
    ("ppg_gpu", "--augmentation shift", "use noise or amplitude", "--augmentation noise"),
    ("ppo_gpu", "--num-minibatches 40", "add --no-norm-adv", "--no-norm-adv"),
    ("ppo_gpu", "--num-minibatches 40", "lower --num-minibatches", "--num-minibatches 20"),
    ("ppo_gpu", "--num-minibatches 3", "divides 40", "--num-minibatches 4"),
    ("dqn_gpu", "--buffer-size 10", "--buffer-size of at least 24", "--buffer-size 24"),
    ("maddpg_swarm_gpu", "--buffer-size 10", "--buffer-size of at least 24", "--buffer-size 24"),
    ("maddpg_swarm_gpu", "--env-id simple_tag --train-on difference", "use --train-on own", "--train-on own"),
    ("qmix_gpu", "--buffer-size 10", "--buffer-size of at least 32", "--buffer-size 32"),
    ("qmix_gpu", "--whole-episodes", "at least 400 and twice that", "--learning-starts 400 --buffer-size 800"),
    ("td3_gpu", "--env-id reach --her --n-step 2", "add --n-step 1", "--n-step 1"),
    ("ppo_gpu", "--eval-episodes 1e12", "Lower --eval-episodes", "--eval-episodes 4"),
    ("dqn_gpu", "--batch-size 1e12", "Lower --batch-size", "--batch-size 16"),
    ("dqn_gpu", "--buffer-size 1e12", "lower the capacity (--buffer-size)", "--buffer-size 200"),
    ("mappo_rnn_gpu", "--chunk-length 2", "must divide --num-steps 5", "--chunk-length 5"),
    ("sac_gpu", "--her", "such as reach", "--env-id reach"),
    ("gigpo_gpu", f"{TICKER} --num-steps 0", "set --num-steps", "--num-steps 4"),
    ("impala_gpu", "--batch-size 1 --max-staleness 1", "raise --max-staleness", "--max-staleness 8"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "flags", "advice", "following"), CASES)
def test_the_advice_works(script, flags, advice, following):
    flags += " --total-timesteps " + ("440" if "--whole-episodes" in flags else "80")
    with pytest.raises(Exception, match=re.escape(advice)) as refused:
        train(script, flags)
    assert refused.value.is_refusal
    other = advice.removeprefix("use ") if advice.endswith("_gpu") else script
    assert train(other, f"{flags} {following}")["updates"] > 0


@pytest.mark.slow
def test_qmix_is_told_how_to_get_discrete_actions_from_vmas():
    pytest.importorskip("vmas")
    flags = "--env-id vmas:balance --total-timesteps 80 --env-kwargs max_steps=5"
    with pytest.raises(RunError, match="add --env-kwargs continuous_actions=False"):
        train("qmix_gpu", flags)
    assert train("qmix_gpu", f"{flags} --env-kwargs continuous_actions=False")["updates"] > 0


def parsed(flags, script="ppo_gpu"):
    return parse_args(module_of(script).Args, module_of(script).PRESETS, shlex.split(flags))


@pytest.mark.parametrize(
    ("script", "flags", "wanted"),
    [
        ("ppo_gpu", "'--hidden_sizes=[32, 32]'", (32, 32)),
        ("ppo_gpu", "--hidden_sizes=[32, 1e2]", (32, 100)),
        ("ppo_gpu", "'--hidden_sizes=(32,)'", (32,)),
        ("ppo_gpu", "--hidden_sizes=[]", ()),
        ("ppo_population_gpu", "'--learning_rates=[1e-05, 0.1]' --num_seeds=2", (1e-5, 0.1)),
        ("distill_gpu", '''"--teachers=['runs/a', 'runs/b c']"''', ("runs/a", "runs/b c")),
        ("ppo_gpu", "--env_kwargs.g=8 --env-kwargs.max-speed 2.5 --env-kwargs m=1", {"g": 8, "max_speed": 2.5, "m": 1}),
        ("ppo_gpu", "'--env_kwargs.g=[8, 12]' '--env_kwargs.name=a b=c'", {"g": [8, 12], "name": "a b=c"}),
        ("ppo_gpu", "--env_kwargs.config.prize=5 --env_kwargs.config.cost=1", {"config": {"prize": 5, "cost": 1}}),
        (
            "ppo_gpu",
            """--env-kwargs a=1000 b=0.5 'c=[1, 0]' "d='1,000'" e=8,12""",
            {"a": 1000, "b": 0.5, "c": [1, 0], "d": "1,000", "e": (8, 12)},
        ),
        ("maddpg_gpu", "--norm_obs", True),
        ("maddpg_gpu", "--norm_obs=false", False),
        ("maddpg_gpu", "--norm_obs=None", None),
    ],
)
def test_flags_are_read_as_a_wandb_agent_writes_them(script, flags, wanted):
    assert getattr(parsed(flags, script), re.search(r"--([\w-]+)", flags)[1].replace("-", "_")) == wanted


@pytest.mark.parametrize("value", ["1,000", "1,500", "-12,345.6", "1,000,000", "1.000,5", "0,05", "[1,000]"])
@pytest.mark.parametrize("flag", ["--env-kwargs h=", "--env_kwargs.h="])
def test_a_number_with_commas_is_ambiguous(flag, value):
    with pytest.raises(RunError, match="is ambiguous"):
        parsed(flag + value)
