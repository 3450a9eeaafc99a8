"""Sizes that cannot fit are refused by name before any work, sizes that fit never are, and no flag takes NaN."""

import inspect
import json
import math
import re
import sys
import typing
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import psutil
import pytest
import torch
from support import ROOT, SCRIPTS, SELF_CONTAINED, has_flag, module_of, shell, teacher_for, those_it_has, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpu_envs
from gpu_benchmark import cli
from gpu_buffers import memory as buffer_memory
from gpu_buffers.run import Run, RunArgs, RunError, parse_args
from gpu_buffers.run.startup import sizes
from gpu_buffers.run.startup.flag import spell
from gpu_buffers.run.startup.parsing import with_integers
from gpu_buffers.run.startup.sizes import Sizes, explaining_sizes
from gpu_buffers.run.store.upgrade import roles_of
from gpu_envs import memory
from gpu_envs.checking.checks import random_actions
from gpu_envs.registry import BUILT_IN, factory_of

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
CPU = torch.device("cpu")
NOT_A_SIZE = re.compile(
    r"max_.*|.*_(interval|frequency|epochs|timeout|day|hold)|seed|total_timesteps|learning_starts|num_minibatches"
    r"|queue_size|steps_per_update|repeats|threads|chunk_length|version|sight|.*_level"
)


def flags_of(kind, script):
    hints = typing.get_type_hints(module_of(script).Args)
    return [name for name, hint in hints.items() if kind in (hint, *typing.get_args(hint))]


def size_arguments(env_id):
    parameters = factory_of(env_id).parameters.items()
    counts = [name for name, p in parameters if int in (p.annotation, *typing.get_args(p.annotation))]
    return [name for name in counts if name != "num_envs" and not NOT_A_SIZE.fullmatch(name)]


def not_refused_by_name(cases):
    """`cases` has each command line, and what its refusal must name."""
    done = shell([sys.executable, ROOT / "tests" / "oversized.py"], input="\n".join(cases))
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    endings = json.loads(done.stdout.splitlines()[-1])
    return {line: endings[line] for line, name in cases.items() if name not in endings[line]}


@on_linux
@pytest.mark.slow
def test_every_size_of_every_script_and_environment_is_refused_by_name_under_a_cap():
    cases = {
        f"{script} {spell(name)} 1e10": spell(name)
        for script in SELF_CONTAINED
        for name in flags_of(int, script)
        if not NOT_A_SIZE.fullmatch(name)
    }
    assert {"ppo_gpu --num-envs 1e10", "td3_gpu --batch-size 1e10", "qmix_gpu --eval-episodes 1e10"} < cases.keys()
    for script in ("ppg_gpu", "daac_gpu", "ppo_explore_gpu"):  # on vectors they have no convolution
        line = f"{script} --channels 1e10"
        cases[f"{line} --encoder nature --env-id CartPole-v1 --env-kwargs pixels=True image_size=40"] = cases.pop(line)
    for script in ("dqn_gpu", "sac_gpu", "td3_gpu"):
        line = f"{script} --demonstration-episodes 1e10"
        cases[f"{line} --demonstrations random"] = cases.pop(line)
    # These take memory before they fail, which would leave none for the others.
    late = {"drqv2_gpu --learning-starts 200 --n-step 1e10": cases.pop("drqv2_gpu --n-step 1e10")}
    cases |= {f"{script} --hidden-size 1e6": "--hidden-size 1_000_000" for script in SELF_CONTAINED}
    for env_id in BUILT_IN:
        pixels = "pixels=True" * ("pixels" in factory_of(env_id).parameters)
        for name in size_arguments(env_id):
            cases[f"gatherrl check-env {env_id} --env-kwargs {name}=1e10 {pixels}"] = name
    cases |= {
        "ppo_population_gpu --num-seeds 1e6": "--num-seeds 1_000_000",
        "mappo_gpu --env-kwargs N=100000": "--env-kwargs N=100_000",
        "ppo_gpu --hidden-size 15000 --num-envs 4": "a layer of 15,000 × 15,000",  # it can be allocated, not trained
        "ppo_gpu --env-id gym:CartPole-v1 --num-envs 1e7 --hidden-size 8 --num-steps 1": "environments need",
        "ppo_gpu --env-id gym:CartPole-v1 --eval-episodes 1e7 --hidden-size 8": "--eval-episodes 10_000_000",
        "impala_gpu --num-envs 1e6 --batch-size 1e6 --num-steps 1": "1,000,000 worker processes",
        "ppo_gpu --env-id gym:CartPole-v1 --num-envs 1e6 --num-steps 1 --env-kwargs worker_processes=1e9": "worker_pro",
        "gatherrl check ppo_gpu --num-envs 1e9": "--num-envs",
        "gatherrl check-env CartPole-v1 --steps 1e10": "--steps",
        "gatherrl speed --agents 3 1e5": "--agents",
        "ppo_gpu --hidden-size 512 --num-envs 4096 --eval-episodes 1e4": "began",
    }
    assert not_refused_by_name(cases) == not_refused_by_name(late) == {}


@on_linux
@pytest.mark.slow
def test_sizes_of_other_libraries_and_of_a_stored_run_are_refused_by_name_under_a_cap():
    pytest.importorskip("envpool")
    train("ppo_gpu", "--run-dir done")
    cases = {
        "gatherrl eval done --episodes 1e10": "--episodes 10_000_000_000",
        "gatherrl eval done --episodes 1e9 --env-id gym:CartPole-v1": "--episodes",
        "gatherrl speed --find-num-envs --counts 1e9": "--num-envs",
        "ppo_gpu --env-id envpool:Pong-v5 --num-envs 2e4 --num-steps 1": "--num-envs",
        "ppo_gpu --env-id envpool:Pong-v5 --num-envs 2 --eval-episodes 1e4": "--eval-episodes",
    }
    assert not_refused_by_name(cases) == {}


class PeakBytes(TorchDispatchMode):
    """The most that tensors made inside it hold at one time."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in self.live:
                self.live.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self.drop, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def drop(self, key, size):
        self.live.remove(key)
        self.now -= size


@pytest.mark.parametrize("env_id", BUILT_IN)
def test_an_environment_is_counted_at_no_more_than_it_takes(env_id):
    larger = {name: 16 for name in size_arguments(env_id) if not name.endswith(("neighbors", "step", "delay", "moves"))}
    pixels = {"pixels": True} if "pixels" in factory_of(env_id).parameters else {}
    nearest = {name: 1 for name in size_arguments(env_id) if name.endswith("neighbors")}
    for kwargs in ({}, larger | pixels, larger | nearest):
        with PeakBytes() as held:
            env = gpu_envs.make(env_id, 16, **kwargs)
            first = env.reset()
            env.step(next(random_actions(env, 0)))
        assert first and held.peak / 20 < 16 * env.least_bytes_each <= held.peak


LARGE = {
    "update": "--batch-size 512 --num-steps 60 --total-timesteps 48 --hidden-size 32",
    "weights": "--hidden-size 512 --total-timesteps 48",
    "evaluation": "--eval-episodes 512 --total-timesteps 48 --hidden-size 32",
}


@pytest.mark.parametrize("large", LARGE)
@pytest.mark.parametrize(
    "script",
    [name if name == "td3_gpu" else pytest.param(name, marks=pytest.mark.exhaustive) for name in SELF_CONTAINED],
)
def test_a_run_is_not_refused_the_memory_that_it_takes(script, large, monkeypatch, without_export):
    flags = those_it_has(script, LARGE[large])
    if has_flag(script, "--queue-size"):
        flags += " --batch-size 8 --no-async"  # there it counts environments
    with PeakBytes() as held:
        train(script, flags)
    monkeypatch.setattr(sizes, "ALWAYS_FITS", 0)
    monkeypatch.setattr(sizes, "free_bytes", lambda device: held.peak)
    train(script, flags)
    monkeypatch.setattr(sizes, "free_bytes", lambda device: held.peak / 1000)
    with pytest.raises(RunError, match="needs at least"):
        train(script, flags)


def test_a_run_near_the_limit_is_warned_once(monkeypatch, capsys, without_export):
    monkeypatch.setattr(sizes, "free_bytes", lambda device: 1e8)
    train("td3_gpu", "--batch-size 3e5 --total-timesteps 8")
    assert capsys.readouterr().err.count("may prove too little. Lower --batch-size 300_000.") == 1
    train("td3_gpu", "--batch-size 3e4 --total-timesteps 8")
    assert "too little" not in capsys.readouterr().err


def test_layers_count_together_and_only_those_that_a_flag_has_widened(monkeypatch):
    monkeypatch.setattr(sizes, "free_bytes", lambda device: 20e6)
    hooks = nn.modules.module._global_parameter_registration_hooks
    before = set(hooks)
    check = sizes.SizeCheck(
        roles_of(
            parse_args(
                module_of("ppo_gpu").Args, module_of("ppo_gpu").PRESETS, ["--preset=short", "--hidden-size=1000"]
            )
        ),
        CPU,
        "fp32",
        1,
    )
    kept = [nn.Linear(2048, 2048), nn.LazyLinear(1000), nn.Linear(1000, 1000)]
    with pytest.raises(RunError, match=r"1,000 × 1,000 weights needs at least .* Lower --hidden-size 1_000\.$"):
        kept.append(nn.Linear(1000, 1000))
    assert check and set(hooks) <= before


class Heavy(gymnasium.Env):
    """Its memory is make-believe: the first of them fills a cache, and each takes `own` more."""

    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)
    made = resident = 0

    def __init__(self, own):
        Heavy.resident += own + 10**9 * (Heavy.made == 0)
        Heavy.made += 1


@pytest.mark.parametrize(("own", "made"), [(0, 100), (2 * 10**7, 100), (10**8, 4)])
def test_copies_are_judged_from_the_first_few_but_not_from_what_only_the_first_pays(own, made, monkeypatch):
    Heavy.made = Heavy.resident = 0
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=Heavy.resident))
    monkeypatch.setattr(memory, "most_bytes", lambda device: 3e9)
    try:
        assert len(memory.build_copies(lambda index: Heavy(own), 100)) == 100
    except gpu_envs.EnvError as error:
        assert "100 environments need at least 5.0 GB" in str(error)
    assert Heavy.made == made


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_environments_keep_to_a_containers_limit_as_buffers_do(line, file, monkeypatch):
    Path("own").write_text(f"3:cpu:/job\n{line}\n")
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("50000000\n")
    for module in (memory, buffer_memory):
        monkeypatch.setattr(module, "OWN_CGROUPS", Path("own"))
        monkeypatch.setattr(module, "CGROUP_ROOT", Path())
    assert [memory.most_bytes(CPU)] == buffer_memory.cgroup_limits() == [50_000_000]
    with pytest.raises(gpu_envs.EnvError, match="1,000,000 environments need"):
        gpu_envs.make("CartPole-v1", 10**6)


def test_a_failed_allocation_names_the_flags_above_their_defaults_and_other_errors_pass():
    args = module_of("td3_gpu").Args(batch_size=512, hidden_size=4096, total_timesteps=10**9, env_kwargs={"N": 3})
    message = r"test_sizes.py:\d+, which asked for 2.50 GiB more. Lower --hidden-size 4_096 or --batch-size 512\.$"
    with pytest.raises(RunError, match=message), explaining_sizes(Sizes.of(args)):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has")
    with pytest.raises(RuntimeError, match="must match"), explaining_sizes(Sizes.of(args)):
        torch.zeros(2) + torch.zeros(3)


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_float_flag_refuses_nan_and_infinity(script):
    module, names = module_of(script), flags_of(float, script)
    assert "learning_rate" in names
    needed = {"teachers": (teacher_for([]),)} if has_flag(script, "--teachers") else {}
    for name in names:
        for value in (math.nan, math.inf, -math.inf):
            given = (value,) if isinstance(getattr(module.Args, name), tuple) else value
            with pytest.raises(RunError, match=spell(name)):
                module.main(module.Args(**{name: given}, **needed))


def test_every_float_flag_of_a_command_refuses_nan():
    tried = []
    for name, (module, function, _) in cli.COMMANDS.items():
        command = getattr(cli.importlib.import_module(module, "gpu_benchmark.commands"), function)
        parameters = inspect.signature(command).parameters.values()
        required = ["x" for p in parameters if p.default is p.empty]
        for flag in (spell(p.name) for p in parameters if float in (p.annotation, *typing.get_args(p.annotation))):
            with pytest.raises(SystemExit, match=f"{flag} must be a number, not nan"):
                cli.main([name, *required, flag, "nan"])
            tried.append(flag)
    assert {"--tolerance", "--minutes", "--memory-gb"} <= set(tried)


def test_a_users_own_flag_refuses_nan_and_may_be_infinite():
    @dataclass
    class Args(RunArgs):
        env_id: str = "CartPole-v1"
        seed: int = 1
        total_timesteps: int = 1
        num_envs: int = 1
        target_kl: float = 0.1

    Run(Args(target_kl=math.inf), __file__)
    with pytest.raises(RunError, match="--target-kl must be a number"):
        Run(Args(target_kl=math.nan), __file__)


def test_a_commands_whole_numbers_may_have_an_exponent():
    hints = {"episodes": int | None, "agents": tuple[int, ...], "out": str}
    words = "1e3 --episodes=1e3 --agents 3 1e2 --out 1e3 -- --num-envs 1e3".split()
    assert with_integers(words, hints) == "1e3 --episodes=1000 --agents 3 100 --out 1e3 -- --num-envs 1e3".split()
