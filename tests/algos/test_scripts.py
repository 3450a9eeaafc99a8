"""What every script in algos/ must do."""

import ast
import dataclasses
import functools
import hashlib
import itertools
import re
import sys
from pathlib import Path

import pytest
import torch
from probe import probe_flags
from support import (
    IN_A_NEW_PROCESS,
    ROOT,
    SCRIPTS,
    command,
    has_flag,
    module_of,
    quick_flags,
    read_json,
    rows,
    shell,
    single_run,
    stop_at,
    those_it_has,
    train,
)
from torch.utils._pytree import keystr, tree_flatten_with_path

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_buffers.run import Run, RunArgs, RunError
from gpu_envs.opponents.exploitability import GameTree
from gpu_envs.player import Player

pytestmark = [pytest.mark.parametrize("script", SCRIPTS), pytest.mark.usefixtures("probe")]
SET_UPS = pytest.mark.parametrize(
    "variants", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.sampled])]
)

# Generating code takes most of a minute a script, so the others are only traced, which is where graphs break.
THROUGH_INDUCTOR = {"ppo_gpu", "dqn_gpu"}
SHORT = "--env-kwargs max_episode_steps=9"
# Set-ups that take other paths: the first environment that a script supports, and those flags that it has.
SET_UPS_BY_FEATURE = [
    (
        [f"Pendulum-v1 {SHORT}", f"Acrobot-v1 {SHORT}", "simple_tag", "two_step"],
        "--clip-vloss --prioritized --exploration-hold 4 --no-dueling --no-double --n-step 3 --augment "
        "--augmentation crop --clip-reward --bonus icm --learning-rates 0 1e-3 1e-2 --precision bf16 --critic "
        "--trust-sigma 0.5",
    ),
    (
        ["probe --env-kwargs masks=True", "reach", "simple_speaker_listener --env-kwargs continuous_actions=False"],
        "--no-norm-reward --no-norm-adv --no-autotune --her --bonus re3 --mixer vdn --no-central-critic",
    ),
    (["tag_grid"], "--bonus e3b"),
    (["tag_continuous --env-kwargs num_taggers=2 num_runners=5 side=2 max_episode_steps=9"], ""),
]
# Scripts repeat these on purpose. Copies with the same docstring, which gives their shapes, must have the same code.


def supports(script, env_flags):
    env_id, _, kwargs = env_flags.partition(" --env-kwargs ")
    env = gpu_envs.make(env_id, 1, **{k: ast.literal_eval(v) for k, v in (x.split("=") for x in kwargs.split())})
    env.reset()
    try:
        dataclasses.replace(module_of(script).SUPPORTS, images=False).check(env, env_id)
    except RunError:
        return False
    return not module_of(script).SUPPORTS.images or "pixels" in gpu_envs.default_kwargs(env_id)


def set_ups(script, variants=True):
    if not variants:
        return [""]
    module, found = module_of(script), []
    for envs, flags in SET_UPS_BY_FEATURE:
        env = next((f"--env-id {env}" for env in envs if supports(script, env)), "")
        flags = flags.replace("crop", "crop" if module.SUPPORTS.images else "noise")
        if has_flag(script, "--n-step"):  # there a bonus is refused beside --n-step and --her, and has its own set-up
            flags = flags.replace("--bonus icm ", "").replace("--bonus re3 ", "")
        if env or those_it_has(script, flags):
            found.append(f"{env} {those_it_has(script, flags)}")
    if has_flag(script, "--norm-obs") and not module.SUPPORTS.images:
        found[0] += f" --norm-obs {not module.Args.norm_obs}"
    # A preset that names no environment changes the algorithm.
    return found + [f"--preset {name}" for name, flags in module.PRESETS.items() if "env_id" not in flags][:1]


def tree_of(script):
    return ast.parse((ROOT / "algos" / f"{script}.py").read_text())


def saved_state(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["state"]


def assert_same_but_for_rounding(folder, other):
    first, second = (dict(tree_flatten_with_path(saved_state(each))[0]) for each in (folder, other))
    assert first.keys() == second.keys()
    for name, value in first.items():
        if isinstance(value, torch.Tensor):
            atol = 1 if value.dtype == torch.uint8 else 1e-3  # a pixel may round to the next grey
            torch.testing.assert_close(value, second[name], rtol=1e-3, atol=atol, msg=f"{keystr(name)}: {{}}".format)


def assert_the_exported_policy_scores_as_recorded(run):
    """From other first states, as a GPU's are."""
    folder = single_run(run)
    config, policy = read_json(folder / "config.json"), torch.export.load(folder / "policy.pt2").module()
    scores = gpu_envs.evaluate(policy, config["args"]["env_id"], 500, env_kwargs=config["env_kwargs"], seed=5).summary()
    assert scores["episodic_return"] == pytest.approx(read_json(folder / "result.json")["eval_return"], rel=0.2)


def test_imports_are_public_and_permitted(script):
    ours = {"gpu_algos.parts", "gpu_buffers", "gpu_buffers.run", "gpu_buffers.run.networks", "gpu_envs"}
    ours |= {"gpu_algos"}
    allowed = {"torch", "gymnasium", "numpy", *sys.stdlib_module_names}
    for node in ast.walk(tree_of(script)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                assert (name in ours or name.split(".")[0] in allowed) and "._" not in name
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr) and node.attr != "_replace":
            assert ast.unparse(node.value) == "self", f"{ast.unparse(node)} is private"


def test_flags_are_documented_and_include_the_common_ones(script):
    args = module_of(script).Args
    common = "env_id env_kwargs seed total_timesteps num_envs learning_rate gamma device execution precision run_dir"
    common += " checkpoint_seconds allow_changed_code track wandb_project_name wandb_entity tensorboard"
    common = common.replace(" gamma", "") if has_flag(script, "--teachers") else common  # it uses no rewards
    assert set(common.split()) <= {field.name for field in dataclasses.fields(args)}
    assert args.__bases__ == (RunArgs,)
    (body,) = [node.body for node in tree_of(script).body if getattr(node, "name", "") == "Args"]
    for node, following in itertools.pairwise([*body, None]):
        if isinstance(node, ast.AnnAssign):
            assert isinstance(following, ast.Expr) and following.value.value, f"{node.target.id} has no help"


def test_the_run_folder(script):
    result = train(script, "--seed 7" + f" {SHORT}" * (module_of(script).SUPPORTS.agents == "one agent"))
    (folder,) = Path("runs").iterdir()
    assert read_json(folder / "result.json") == result
    folder = single_run(folder)
    result = read_json(folder / "result.json")
    source = (ROOT / "algos" / f"{script}.py").read_bytes()
    names = {"config.json", "script.py", "metrics.jsonl", "result.json", "policy.pt2", "checkpoint.pt", "best.pt"}
    assert {path.name for path in folder.glob("[!.]*")} == names
    assert (folder / "script.py").read_bytes() == source

    config = read_json(folder / "config.json")
    assert config["format"] == 1 and config["args"]["seed"] == 7
    assert config["args"].keys() == {"preset", *(field.name for field in dataclasses.fields(module_of(script).Args))}
    assert config["env_kwargs"].keys() == gpu_envs.default_kwargs(config["args"]["env_id"]).keys()
    assert config["script_sha256"] == hashlib.sha256(source).hexdigest()
    assert config["versions"]["torch"] == torch.__version__ and config["hardware"]["threads"] >= 1

    assert result["env_steps"] == config["args"]["total_timesteps"] and result["eval_episodes"] in (
        4,
        2 * 4,
    )  # from each seat
    assert 0 < result["startup_seconds"] < result["wall_seconds"]
    assert result["steps_per_second"] > result["env_steps"] / result["wall_seconds"]
    metrics = rows(folder)
    assert metrics[-1]["step"] == result["env_steps"]
    assert all(a["step"] < b["step"] and a["wall_seconds"] <= b["wall_seconds"] for a, b in itertools.pairwise(metrics))
    columns = set().union(*metrics)
    assert {"charts/SPS", "charts/episodic_return"} <= columns and any(name.startswith("losses/") for name in columns)
    assert 0 < metrics[-1]["charts/learning_rate"] < metrics[0]["charts/learning_rate"]
    assert ("losses/explained_variance" in columns) == ("losses/value_loss" in columns)


@pytest.mark.sampled
def test_a_seed_repeats_exactly_and_another_does_not(script, without_export):
    for folder, seed in (("a", 1), ("b", 1), ("c", 2)):
        train(script, f"--seed {seed} --run-dir {folder}")
    assert rows("a", timeless=True) == rows("b", timeless=True) != rows("c", timeless=True)
    assert identical(saved_state("a"), saved_state("b"))


@SET_UPS
def test_the_exported_policy_is_the_one_that_was_scored(script, variants):
    for number, flags in enumerate(set_ups(script, variants)):
        train(script, f"{flags} --run-dir {number}")
        folder = single_run(str(number))
        config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
        program = torch.export.load(folder / "policy.pt2")
        calls, policy = [node.target for node in program.graph.nodes if callable(node.target)], program.module()
        assert {call.__module__ for call in calls} <= {"torch._ops.aten", "_operator"}
        env_id, kwargs = config["args"]["env_id"], config["env_kwargs"]
        scores = gpu_envs.evaluate(policy, env_id, 4, env_kwargs=kwargs).summary()
        if "eval_exploitability" in result:
            assert GameTree(gpu_envs.make(env_id)).of_policy(policy) == result["eval_exploitability"]
        else:
            assert scores["episodic_return"] == pytest.approx(result["eval_return"], rel=1e-5, abs=1e-4)
        for batch in (1, 33):
            env = gpu_envs.make(env_id, batch, **kwargs)
            obs, info = env.reset()
            assert all(env.single_action_space.contains(action.numpy()) for action in Player(policy)(50 * obs, info))


def test_the_policy_loads_with_torch_alone(script):
    if script not in IN_A_NEW_PROCESS:
        pytest.skip("the test above finds only torch's own operations in its policy")
    train(script, "--run-dir run")
    code = (
        "import sys, torch; sys.modules.update(gpu_algos=None, gpu_buffers=None, gpu_envs=None, gymnasium=None);"
        "program = torch.export.load('policy.pt2'); inputs = [x[[0] * 5] for x in program.example_inputs[0]];"
        "outputs = program.module()(*inputs); print(len(outputs[0] if isinstance(outputs, tuple) else outputs))"
    )
    assert shell([sys.executable, "-c", code], cwd=single_run("run")).stdout == "5\n"


@SET_UPS
def test_closures_are_safe_to_capture(script, variants, capsys):
    for flags in set_ups(script, variants):
        gatherrl(["check", script, *quick_flags(script, f"{flags} --total-timesteps 1e6")])
        output = capsys.readouterr().out
        assert "No host reads" in output and "exactly the eager results" in output and "in graph mode" in output


@SET_UPS
def test_with_no_flag_it_runs_as_c_and_trains_as_eager_code_does(script, variants, without_export, capsys):
    """Every weight, buffer and environment. Capture mode makes torch's own calls, so it matches to the bit."""
    for number, flags in enumerate(set_ups(script, variants)):
        # With bfloat16, float16 or many updates from pixels, a last digit's difference grows past the tolerance.
        many_updates = module_of(script).SUPPORTS.images and has_flag(script, "--buffer-size")
        flags = flags.replace("--precision bf16", "") + " --total-timesteps 160" * many_updates
        for execution in ("eager", "capture", "auto"):
            train(script, f"{flags} --execution {execution} --run-dir {execution}{number}")
        assert identical(saved_state(f"capture{number}"), saved_state(f"eager{number}"))
        assert rows(f"capture{number}", timeless=True) == rows(f"eager{number}", timeless=True)
        assert read_json(f"auto{number}/config.json")["resolved"]["execution"] == "graph"
        assert_same_but_for_rounding(f"auto{number}", f"eager{number}")
    assert "slower" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_resumed_in_graph_mode_has_the_same_bits(script, without_export):
    """The resumed process records and checks at other calls than the one that never stopped."""
    train(script, "--execution auto --run-dir whole")
    stop_at(script, 200, "--execution auto --run-dir resumed")
    train(script, "--execution auto --run-dir resumed")
    if "env" not in saved_state("whole"):
        pytest.skip("its environments cannot be saved")
    assert identical(saved_state("whole"), saved_state("resumed"))
    assert rows("whole", timeless=True) == rows("resumed", timeless=True)


@pytest.mark.sampled
@pytest.mark.slow
def test_graph_mode_takes_bf16(script, without_export):
    assert train(script, "--execution graph --precision bf16")["env_steps"] == 640


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.compiles
def test_compiled_closures_are_whole_graphs_and_compile_once(script, monkeypatch, without_export):
    """In this run a replay buffer wraps three times."""
    if script not in THROUGH_INDUCTOR:
        tracing = functools.partial(torch.compile, backend="eager")
        monkeypatch.setattr(torch, "compile", lambda function, options, backend, **kwargs: tracing(function, **kwargs))
    flags = those_it_has(script, "--prioritized --her --run-dir run") + " --env-id reach" * has_flag(script, "--her")
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    with monkeypatch.context() as patch:
        # Adam then takes its formula. Its fused kernel rounds differently, and a few updates can magnify that.
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        train(script, f"{flags} --run-dir eager")
        stop_at(script, 80, flags)  # a checkpoint from one mode opens in another
    with torch._dynamo.config.patch(error_on_recompile=True):
        train(script, f"--execution compile {flags}")
    assert_same_but_for_rounding("run", "eager")
    if script == "ppo_gpu":
        train(script, "--execution auto --total-timesteps 680 --run-dir run")  # auto keeps the recorded mode
    assert read_json("run/config.json")["resolved"]["execution"] == "compile"
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] >= 2 - has_flag(script, "--no-async")


@pytest.mark.sampled
def test_bf16_rounds_hidden_layers_and_no_last_one(script, without_export):
    hidden, last = set(), set()

    def note(module, inputs, output):
        weight = getattr(module[-1], "weight", None) if isinstance(module, torch.nn.Sequential) else None
        if weight is not None and weight.shape[-2] < 16:  # fewer outputs than a hidden layer has
            last.add(output.dtype)
        elif isinstance(output, torch.Tensor):
            hidden.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        train(script, "--precision bf16")
    assert torch.bfloat16 in hidden and torch.bfloat16 not in last


@pytest.mark.exhaustive
@pytest.mark.compiles
def test_torch_compile_trains_as_eager_code_does(script, without_export):
    """On a CPU both draw the same random numbers."""
    for number, flags in enumerate(["", *set_ups(script)]):
        flags = f"{flags.replace('--precision bf16', '')} --num-envs 40 --total-timesteps 800"
        flags += " --learning-starts 160" * has_flag(script, "--sequence-length")
        # With float16 or more updates, a last digit's difference grows past the tolerance, even between eager runs.
        flags += " --no-buffer-in-half --total-timesteps 400" * has_flag(script, "--buffer-in-half")
        for execution in ("eager", "compile"):
            train(script, f"{flags} --execution {execution} --run-dir {execution}{number}")
        assert_same_but_for_rounding(f"compile{number}", f"eager{number}")


@pytest.mark.parametrize(("terminates", "mean_value"), [(False, 2.0), (True, 1.25)])
def test_values_on_a_probe_task(script, terminates, mean_value, without_export):
    """With γ = 0.5 the two steps are worth 2 and 2 if a time limit follows them, and 1.5 and 1 if the end does."""
    if not has_flag(script, "--gamma"):
        pytest.skip("it learns no values")
    flags = "--no-norm-value "
    flags += "--no-norm-reward --tau 0.2 --alpha 1e-4 --no-autotune --channels 4 --prioritized --priority-beta 1"
    flags += f" --n-step 2 --learning-rate 0.01 --total-timesteps {2000 if has_flag(script, '--tau') else 8000}"
    env = probe_flags(script, terminates=terminates)
    train(script, f"{env} --gamma 0.5 {those_it_has(script, flags)} --log-interval 500 --execution auto --run-dir run")
    last = rows("run")[-1]
    if names := last.keys() & {"losses/values", "losses/q_values", "losses/qf_values"}:
        assert [last[name] for name in names] == pytest.approx([mean_value], abs=0.1)
    else:  # with no critic, it judges the rewards it has seen
        assert last["losses/returns"] == pytest.approx(1.25, abs=0.05)


def test_bad_input_gets_a_few_lines_and_leaves_nothing_behind(script):
    if script in IN_A_NEW_PROCESS:
        done = shell(command(script, "--env-id simple_sprad"))
        assert done.returncode != 0 and "simple_spread" in done.stderr and len(done.stderr.splitlines()) <= 3
    assert ast.unparse(tree_of(script).body[-1]) == "if __name__ == '__main__':\n    launch(main, Args, PRESETS)"
    with pytest.raises(gpu_envs.EnvError, match="Did you mean simple_spread"):
        train(script, "--env-id simple_sprad")
    for flags, cause in [("--learnig-rate 1", "--learning-rate"), ("--learning-rate -1", "0 or more")]:
        with pytest.raises(RunError, match=cause):
            train(script, flags)
    assert not list(Path().iterdir())


def test_schedules_count_every_period_that_a_step_crosses(script):
    run, events = Run(module_of(script).Args(device="cpu"), __file__), 0
    for _ in range(1000):
        run._iteration_began, run.step = run.step, run.step + 64
        events += run.crossed(1000)
    assert events == 64


ON_A_GPU = [pytest.param("cuda", mode, marks=pytest.mark.cuda) for mode in ("eager", "capture", "compile", "graph")]


@pytest.mark.parametrize(
    ("device", "execution"), [pytest.param("cpu", "eager", marks=pytest.mark.exhaustive), *ON_A_GPU]
)
def test_training_on_any_device_exports_a_cpu_policy(script, device, execution):
    train(script, f"--device {device} --execution {execution} --eval-episodes 500 --run-dir run")
    assert_the_exported_policy_scores_as_recorded("run")


@pytest.mark.cuda
def test_on_a_gpu_graphs_match_eager_and_learn(script):
    if has_flag(script, "--teachers"):
        pytest.skip("the doctor has no teacher for it")
    gatherrl(f"doctor --device cuda --scripts {script} --only capture graph learns --minutes 30 --out .".split())
    assert [check["status"] for check in read_json("doctor.json")["checks"].values()] == ["passed"] * 3
