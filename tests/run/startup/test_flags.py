import shlex
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_buffers.run import RunArgs, RunError, check_flags, parse_args


@dataclass
class Args:
    env_kwargs: dict = field(default_factory=dict)
    total_timesteps: int = 10
    learning_rate: float = 0.1
    anneal_lr: bool = True
    track: bool = False
    run_dir: str | None = None

    def __post_init__(self):
        check_flags(self, positive="total_timesteps", fractions="learning_rate")


PRESETS = {"big": {"total_timesteps": 99, "anneal_lr": False, "env_kwargs": {"N": 48, "radius": 1.0}}}


def parse(line):
    return parse_args(Args, PRESETS, shlex.split(line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--total-timesteps 1e6", {"total_timesteps": 10**6}),
        ("--total_timesteps=1_000_000", {"total_timesteps": 10**6}),
        ("--total-timesteps 2.5E+3 --learning_rate=3e-4", {"total_timesteps": 2500, "learning_rate": 3e-4}),
        ("--total-timesteps 5 --total-timesteps 6", {"total_timesteps": 6}),
        ("--no-anneal-lr --track", {"anneal_lr": False, "track": True}),
        ("--anneal_lr=False --track=True", {"anneal_lr": False, "track": True}),
        ("--anneal-lr false --no-track", {"anneal_lr": False}),
        ("--run-dir=a=b_c", {"run_dir": "a=b_c"}),
        ("--env-kwargs N=6 local_ratio=0.5 --track", {"env_kwargs": {"N": 6, "local_ratio": 0.5}, "track": True}),
        ("--env-kwargs a=true b=None --env-kwargs c=masked", {"env_kwargs": {"a": True, "b": None, "c": "masked"}}),
        ("--env-kwargs start=3,6,2 axes=x,y", {"env_kwargs": {"start": (3, 6, 2), "axes": "x,y"}}),
        ("--env-kwargs max-cycles=1e2 'file=my data.npy'", {"env_kwargs": {"max_cycles": 100, "file": "my data.npy"}}),
        ("'--env_kwargs=N=6 x=-1e-3'", {"env_kwargs": {"N": 6, "x": -0.001}}),
        ("\"--env_kwargs={'N': 6, 'on': True}\"", {"env_kwargs": {"N": 6, "on": True}}),
        ("'--env_kwargs={\"on\": true}'", {"env_kwargs": {"on": True}}),
        ("--preset big", PRESETS["big"]),
        (
            "--total-timesteps 10 --anneal-lr --env-kwargs N=6 --preset=big",
            {"env_kwargs": {"N": 6, "radius": 1.0}},
        ),
    ],
)
def test_spellings(line, expected):
    assert parse(line) == Args(**expected)
    assert PRESETS["big"]["env_kwargs"] == {"N": 48, "radius": 1.0}


@given(
    st.integers(1, 10**18),
    st.sampled_from(["{}", "{:_}", "{}.0", "{}e0"]),
    st.sampled_from("-_"),
    st.sampled_from(" ="),
)
def test_integers_are_read_exactly(number, style, dash, gap):
    value = parse(f"--total{dash}timesteps{gap}{style.format(number)}").total_timesteps
    assert value == number and isinstance(value, int)


VALUES = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.tuples(st.integers(), st.integers())


@given(st.dictionaries(st.from_regex(r"[a-cN][a-c_]{0,5}", fullmatch=True), VALUES))
def test_env_kwargs_round_trip(kwargs):
    words = [f"{key}={value}" for key, value in kwargs.items()]
    for argv in (["--env-kwargs", *words], [f"--env_kwargs={' '.join(words)}"], [f"--env_kwargs={kwargs}"]):
        assert parse_args(Args, PRESETS, argv).env_kwargs == kwargs


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--total-timestep 5", "Did you mean --total-timesteps"),
        ("--preset huge", "This script has: big"),
        ("--preset", "one name"),
        ("--track maybe", "True, False or no value"),
        ("--env-kwargs N", "KEY=VALUE"),
        ("--env-kwargs num_envs=4", "--num-envs"),
        ("--total-timesteps 0", "above 0"),
        ("--learning-rate nan", "from 0 to 1"),
        ("simple_tag", "Expected a flag"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(RunError, match=message):
        parse(line)


@pytest.mark.parametrize("text", ["1.5", "1e-3", "many", "inf"])
def test_a_fraction_is_no_integer(text, capsys):
    with pytest.raises(SystemExit) as stop:
        parse(f"--total-timesteps {text}")
    assert stop.value.code == 2 and "total-timesteps" in capsys.readouterr().err


@dataclass
class Switched(RunArgs):
    env_kwargs: dict = field(default_factory=dict)
    no_async: bool = False
    """take turns"""
    log_interval: int = 5
    last_own: int = 0


@pytest.mark.parametrize(
    ("line", "on"),
    [
        ("", False),
        ("--no-async", True),
        ("--no_async=True", True),
        ("--no-async True", True),
        ("--no-async false", False),
        ("--no-no-async", False),
        ("--no_no_async False", True),
        ("--no-async --no-no-async", False),
        ("--no-no-async --no-async", True),
        ("--preset turns", True),
        ("--no-no-async --preset turns", False),
    ],
)
def test_a_switch_named_no_something_takes_every_spelling(line, on):
    args = parse_args(Switched, {"turns": {"no_async": True}}, shlex.split(f"--last-own 1 {line} --track"))
    assert args == Switched(no_async=on, last_own=1, track=True)


@pytest.mark.parametrize("line", ["--help", "--preset turns --help"])
def test_help_has_no_double_negative_and_starts_with_the_scripts_own_flags(line, capsys):
    with pytest.raises(SystemExit):
        parse_args(Switched, {"turns": {"no_async": True}}, shlex.split(line))
    text = capsys.readouterr().out
    assert "--no-no-async" not in text and "take turns" in text and "--no-track" in text
    places = [text.rindex(flag) for flag in ("--no-async", "--last-own", "--preset", "--device", "--log-interval")]
    assert places == sorted(places)
