"""`gatherrl sweep`, here and on a mock of Slurm, and the file for a wandb agent."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, module_of, read_json, rows, shell

from gpu_algos import ppo_gpu
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.report.runs import RECORDED_SWEEPS
from gpu_benchmark.commands.sweep import command, job, plan, slurm
from gpu_benchmark.commands.sweep.file import read_sweep
from gpu_buffers.run import RunError, parse_args
from gpu_buffers.run.store import folder

QUICK = """
[flags]
total-timesteps = 320
num_envs = 8
num-steps = 5
hidden-size = 16
log-interval = 80
eval-episodes = 4
device = "cpu"
"""
# Stands in for a script where only the process matters. It starts in a fraction of a second.
FAKE = """
if __name__ != "__main__":
    from gpu_algos.ppo_gpu import PRESETS, Args, main
else:
    import json, os, pathlib, signal, sys, time

    flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
    run = pathlib.Path(flags["run-dir"])
    run.mkdir(exist_ok=True)
    first, began = not (run / "started").exists(), time.time()
    signal.signal(signal.SIGTERM, lambda *_: ((run / "saved").touch(), sys.exit(143)))
    (run / "started").touch()
    time.sleep({"101": 60 * first}.get(flags["seed"], 0.2))
    if flags["seed"] == "102":
        sys.exit("Error: Training diverged.")
    if flags["seed"] == "103":
        os.kill(os.getpid(), signal.SIGKILL)
    (run / "result.json").write_text(json.dumps({"times": [began, time.time()], "flags": flags, **os.environ}))
"""


def write(text, name="study.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def jobs_of(text):
    return plan.make_plan(write(text), Path("runs/study")).jobs


def fake_sweep(seeds, rest=""):
    write(FAKE, "fake.py")
    return jobs_of(f"scripts = ['fake.py']\nseeds = {seeds}\n{rest}")


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_file_multiplies_out_and_a_dry_run_writes_nothing(capsys):
    jobs = jobs_of("""
        scripts = ["maddpg_gpu", "mappo_gpu"]
        env-ids = ["simple_spread", "simple_adversary"]
        seeds = 2
        flags = {gamma = 0.5, env-kwargs = {max-cycles = 9}}
        grid = {learning-rate = [1e-3, 1e-2], env-kwargs.N = [2, 3]}
        settings = {plain = {}, far = {gamma = 0.9, seeds = [7]}}
    """)
    assert len({each.folder for each in jobs}) == len(jobs) == 2 * 2 * 4 * (2 + 1)
    assert jobs[-1].title == "mappo_gpu simple_adversary max_cycles=9 N=3 far learning_rate=0.01 seed 7"
    gatherrl(["sweep", "study.toml", "--dry-run"])
    assert [shlex.split(line) for line in capsys.readouterr().out.splitlines()] == [each.argv for each in jobs]
    assert "--gamma=0.9" in jobs[-1].argv and "--gamma=0.5" in jobs[0].argv and not Path("runs").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("steps", ["1e6", "1_000_000", "1.0e+6", "1000000.0", "'1e6'"])
def test_a_file_as_people_save_it(encoding, steps):
    plain = jobs_of("scripts = ['ppo_gpu']\nenv_ids = ['Acrobot-v1']\n[flags]\ntotal_timesteps = 1000000")
    text = f"# é\r\nscripts = 'ppo_gpu'\r\nenv-ids = ['Acrobot-v1']\r\n[flags]\r\ntotal-timesteps = {steps}\r\n"
    assert [each.folder for each in jobs_of(text.encode(encoding))] == [each.folder for each in plain]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seedz = 3", "no key 'seedz'.*seeds"),
        ("gamma = 0.9", r"under \[flags\]"),
        ("[flags]\ngama = 0.9", "no flag --gama.*--gamma"),
        ("[grid]\ngamma = [0.9, 2]", "gamma=2.*from 0 to 1"),
        ("[flags]\nnum-envs = 2.5", "num-envs.*2.5"),
        ("[flags]\nlog-interval = 0", "above 0"),
        ("[flags]\ngamma = [0.9, 0.5]", r"under \[grid\]"),
        ("[grid]\ngamma = 0.9", "must be a list"),
        ("[grid]\ngamma = [0.9, 0.9]", "twice"),
        ("[flags]\nnum-envs = 2\nnum_envs = 3", "twice"),
        ("[flags]\nseed = 3", "cannot set seed"),
        ("[flags]\ngamma = 2026-01-01", "finite numbers"),
        ("[settings.a]\ngamma = 0.5\n[grid]\ngamma = [0.9]", "both set gamma"),
        ("seeds = [1, true]", "seeds must be"),
        ("env_ids = ['CartPol-v1']", "CartPole-v1"),
        ("env_ids = ['CartPole-v1']\nflags.env-id = 'Acrobot-v1'", "keep one"),
        ("flags.env-kwargs.wind = 3", "no argument 'wind'"),
        ("[slurm]\nsetup = 'ls'", "no key 'setup'"),
        ('[slurm]\npartition = "a\\ntouch x"', "one word"),
        ("seeds = ", "study.toml: .*line 2"),
    ],
)
def test_a_wrong_key_or_value_is_named_before_anything_starts(text, message):
    write(f"scripts = ['ppo_gpu']\n{text}\n")
    with pytest.raises(SystemExit, match=message):
        gatherrl(["sweep", "study.toml"])
    assert not Path("runs").exists()


WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\x7f"), max_size=12)


@given(st.one_of(WORDS, st.sampled_from(["1e6", "true", "a=b c=d", "--seed"]), st.integers(), st.lists(st.booleans())))
def test_an_environments_argument_arrives_as_it_was_written(value):
    sweep = read_sweep(write(f"scripts = 'ppo_gpu'\nflags.env-kwargs.x = {json.dumps(value, ensure_ascii=False)}"))
    arrived = parse_args(ppo_gpu.Args, argv=plan.as_flags(sweep.settings[0].flags, ppo_gpu)).env_kwargs["x"]
    assert arrived == value and type(arrived) is type(value)


def test_workers_share_the_cores_values_stay_data_and_runs_are_grouped_for_wandb(monkeypatch):
    monkeypatch.setattr(command, "usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS")
    text = "$(touch a); `touch b` > c"
    jobs = fake_sweep(3, f"[settings.'../../up, {text}']\nwandb-project-name = '{text}'")
    gatherrl(["sweep", "study.toml", "--workers", "2", "--track"])
    results = [read_json(each.folder / "result.json") for each in jobs]
    assert results[2]["times"][0] >= min(result["times"][1] for result in results[:2])
    assert {result["OMP_NUM_THREADS"] for result in results} == {"4"}
    assert results[0]["flags"].items() >= {"wandb-project-name": text, "track": "True"}.items()
    assert len({result["WANDB_RUN_GROUP"] for result in results}) == 1
    assert results[0]["WANDB_TAGS"].split(",")[:3] == ["study", "fake", "CartPole-v1"]
    assert {path.name for path in Path().iterdir()} == {"study.toml", "fake.py", "runs"}
    assert all(each.folder.resolve().is_relative_to(Path("runs/study/fake").resolve()) for each in jobs)


@pytest.mark.parametrize(("limit", "flag", "threads"), [("1", None, 1), ("64", None, 4), ("", None, 4), ("1", 3, 3)])
def test_the_users_own_limit_on_threads_holds_unless_the_flag_says_otherwise(monkeypatch, limit, flag, threads):
    started = []
    monkeypatch.setattr(command, "usable_cores", lambda: 8)
    monkeypatch.setattr(command, "run_here", lambda jobs, workers, threads: started.append((workers, threads)))
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    fake_sweep(3)
    command.sweep(Path("study.toml"), workers=2, threads=flag)
    assert started == [(2, threads)]


def test_a_setting_may_be_for_some_scripts_and_methods_take_turns():
    text = """
        scripts = ["ppo_gpu", "dqn_gpu"]
        seeds = 2
        settings = {plain = {scripts = ["ppo_gpu"]}, long = {scripts = "dqn_gpu", n-step = 5}}
    """
    order = [
        (each.script.stem, each.setting, each.seed) for each in plan.make_plan(write(text), Path("x")).unfinished()
    ]
    assert order == [(*method, seed) for seed in (1, 2) for method in (("ppo_gpu", "plain"), ("dqn_gpu", "long"))]
    with pytest.raises(RunError, match="No setting is for ppo_gpu"):
        jobs_of(text.replace('{scripts = ["ppo_gpu"]}', '{scripts = ["dqn_gpu"]}'))
    with pytest.raises(RunError, match="Did you mean dqn_gpu"):
        jobs_of(text.replace('scripts = "dqn_gpu"', 'scripts = "dqn"'))


def test_too_many_runs_are_refused_before_any_is_planned(monkeypatch):
    monkeypatch.delattr("gpu_benchmark.commands.sweep.file.merge")
    grid = f"grid = {{a = {[*range(1000)]}, b = {[*range(100)]}}}"
    with pytest.raises(RunError, match="2,000,000 runs"):
        jobs_of(f"scripts = 'ppo_gpu'\nenv-ids = {list('abcdefghij')}\nseeds = 2\n{grid}")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("scripts = 'dqn_gpu'\nenv-ids = 'Pendulum-v1'", [], "dqn_gpu Pendulum-v1 seed 1 would fail.*needs Discrete"),
        ("scripts = 'td3_gpu'\nflags.her = true", [], "needs an environment that declares its goals"),
        ("scripts = 'maddpg_gpu'\nflags.env-kwargs.N = 0", [], "N must be"),
        ("scripts = 'ppo_gpu'", ["--out", "study.toml/runs"], "Cannot write"),
        ("scripts = 'ppo_gpu'", ["--slurm"], "needs sbatch"),
    ],
)
def test_a_dry_run_refuses_what_the_runs_would(text, flags, message, monkeypatch):
    monkeypatch.setattr(command.shutil, "which", lambda name: None if name == "sbatch" else name)
    with pytest.raises(SystemExit, match=message):
        gatherrl(["sweep", str(write(text)), "--dry-run", *flags])
    assert os.listdir() == ["study.toml"]


def test_a_run_that_outlived_its_sweep_is_left_running(capsys):
    live, other = fake_sweep([1, 2])
    with folder.claim(live.folder):
        gatherrl(["sweep", "study.toml"])
    assert f"Still running, and left to itself: {live.title}" in capsys.readouterr().out
    assert other.finished and not live.finished and not live.failure.exists()


def test_a_percent_sign_in_the_path_is_not_slurms_to_fill_in(monkeypatch, tmp_path):
    fake_sweep([1, 2])
    for name, value in {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin", "MOCK": tmp_path, "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    for name, code in MOCK_SLURM.items():
        write(f"#!/bin/sh\n{code}\n", f"bin/{name}").chmod(0o755)
    gatherrl(["sweep", "study.toml", "--slurm", "--out", "top%a"])
    ids = {"SLURM_JOB_ID": "90", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}
    assert shell(["bash", "batch.sh"], env={**os.environ, **ids}).returncode == 0
    assert "top%" not in Path("batch.sh").read_text() and len(list(Path("top%a").rglob("result.json"))) == 1


def test_failures_stop_no_other_run_and_only_they_are_tried_again(capsys):
    jobs = fake_sweep([102, 103, 1])
    for finished in (0, 1):
        with pytest.raises(SystemExit, match="2 of 3 runs failed"):
            gatherrl(["sweep", "study.toml", "--workers", "1"])
        output = capsys.readouterr().out
        assert f"{finished} finished" in output and "Training diverged" in output and "Killed by SIGKILL" in output
        assert jobs[2].finished and ("Finished:" in output) == (not finished)


def test_a_stopped_sweep_lets_its_runs_save_and_goes_on_later():
    jobs = fake_sweep([101, 1])
    argv = [sys.executable, "-m", "gpu_benchmark", "sweep", "study.toml", "--workers", "1"]
    # A shell's background job inherits a deaf ear for Ctrl-C.
    with subprocess.Popen(argv, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_for((jobs[0].folder / "started").exists)
        with pytest.raises(SystemExit, match="Another live run"):
            gatherrl(["sweep", "study.toml"])
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and (jobs[0].folder / "saved").exists()
    assert not jobs[0].failure.exists() and not jobs[1].folder.exists()
    gatherrl(["sweep", "study.toml"])
    assert all(each.finished for each in jobs)


def test_every_edit_that_could_change_a_result_leads_to_new_runs():
    write((ROOT / "benchmark" / "commands/templates/my_sim.py").read_text() + "\nimport sweep_test_physics\n", "sim.py")
    files = [write(FAKE + "\nimport sweep_test_losses\n", "fake.py"), Path("sim.py")]
    files += [write("", "sweep_test_losses.py"), write("", "sweep_test_physics.py")]
    text = "scripts = ['fake.py']\nenv_ids = ['sim.py:MySim']\n[flags]\n"
    (first,) = jobs_of(text)
    assert jobs_of(text + "checkpoint-seconds = 5")[0].folder == first.folder
    folders = {first.folder, *(jobs_of(text + flag)[0].folder for flag in ("gamma = 0.5", "eval-episodes = 3"))}
    for file in files:
        file.write_text(file.read_text() + "# edited\n")
        folders.add(jobs_of(text)[0].folder)
    assert len(folders) == 7
    assert first.start(1) is None and "was edited while this run waited" in first.failure.read_text()


@pytest.mark.slow
def test_from_an_edited_copy_to_the_figure(capsys):
    gatherrl(["copy", "ppo_gpu", "--to", "project/mine.py"])
    write(f"scripts = ['ppo_gpu', 'mine.py']\n{QUICK}", "project/study.toml")
    gatherrl(["sweep", "project/study.toml"])
    write(Path("project/mine.py").read_text().replace("0.5 * error.mean()", "error.sqrt().mean()"), "project/mine.py")
    gatherrl(["sweep", "project/study.toml"])
    assert "2 runs in" in (output := capsys.readouterr().out) and "1 finished" in output
    original, edited = (each.folder for each in plan.make_plan(Path("project/study.toml"), Path("runs/study")).jobs)
    assert "error.sqrt()" in (edited / "script.py").read_text()
    assert rows(original, timeless=True) != rows(edited, timeless=True)
    gatherrl(["report", "runs"])
    report = Path("report/report.md").read_text()
    assert "Runs used: 2. Left out: 1." in report and "| superseded |" in report and "| mine | ppo_gpu |" in report


MOCK_SLURM = {
    "sbatch": 'cp "$1" "$MOCK/batch.sh"; printf "7_0\\n7_1" > "$MOCK/queue"; echo Submitted batch job 7',
    "srun": 'while [ "${1#--}" != "$1" ]; do [ "$1" = --unbuffered ] || shift; shift; done; echo $$ > pid; exec "$@"',
    "scontrol": 'echo "$@" >> "$MOCK/scontrol"',
    "squeue": 'cat "$MOCK/queue"',
}


def test_slurm_gets_an_array_and_a_preempted_run_saves_and_is_requeued(monkeypatch, tmp_path, capsys):
    jobs = fake_sweep([101, 102], "[flags]\nwandb-entity = 'my;team'\n[slurm]\npartition = 'gpu'\ngpus = 1\ncpus = 3")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:/usr/bin:/bin")
    monkeypatch.setenv("MOCK", str(tmp_path))
    for name, code in MOCK_SLURM.items():
        write(f"#!/bin/sh\n{code}\n", f"bin/{name}").chmod(0o755)
    gatherrl(["sweep", "study.toml", "--slurm", "--workers", "2"])
    batch = Path("batch.sh").read_text()
    for option in ("array=0-1%2", "partition=gpu", "gpus-per-node=1", "cpus-per-task=3", "requeue", "signal=USR2@120"):
        assert f"#SBATCH --{option}\n" in batch
    assert "my;team" not in batch
    gatherrl(["sweep", "study.toml", "--slurm"])
    assert (output := capsys.readouterr().out).count("Submitted") == 1 and "2 in Slurm's queue" in output

    def node(task):
        ids = {"SLURM_JOB_ID": f"9{task}", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(task)}
        return subprocess.Popen(["bash", "batch.sh"], env={**os.environ, **ids})

    with node(0):
        wait_for((jobs[0].folder / "started").exists)
        for number in (signal.SIGTERM, signal.SIGUSR2):
            os.kill(int(Path("pid").read_text()), number)
    assert (jobs[0].folder / "saved").exists() and Path("scontrol").read_text() == "requeue 7_0\n"
    assert node(0).wait() == 0 and read_json(jobs[0].folder / "result.json")[job.THREAD_COUNTS[0]] == "3"
    assert node(1).wait() != 0 and "diverged" in jobs[1].failure.read_text()
    Path("queue").write_text("")
    gatherrl(["sweep", "study.toml", "--slurm"])
    assert "Submitted 1 runs" in capsys.readouterr().out


def test_workers_limits_the_whole_sweep_and_not_each_array(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:/usr/bin:/bin")
    monkeypatch.setattr(slurm, "ARRAY_SIZE", 2)
    sbatch = (
        'n=$(ls | grep -c batch); cp "$1" batch$n; printf "1${n}_0 1${n}_1 " >> queue; echo Submitted batch job 1$n'
    )
    for name, code in {"sbatch": sbatch, "srun": "", "squeue": "cat queue"}.items():
        write(f"#!/bin/sh\n{code}\n", f"bin/{name}").chmod(0o755)
    for seeds, flags in ((4, ["--workers", "3"]), (6, ["--workers", "3"]), (10, [])):
        fake_sweep(list(range(seeds)))
        gatherrl(["sweep", "study.toml", "--slurm", *flags])
    waits = [re.findall("--dependency=(.*)", Path(f"batch{number}").read_text()) for number in range(5)]
    assert waits == [[], ["afterany:10"], ["afterany:10:11"], [], []]


def test_a_run_that_is_slow_to_stop_is_killed_in_time_to_be_requeued(monkeypatch):
    assert slurm.SAVING_SECONDS < slurm.WARNING_SECONDS
    monkeypatch.setattr(slurm, "SAVING_SECONDS", 0.2)
    task = slurm.Task(fake_sweep([1])[0], 1)
    with subprocess.Popen(["sh", "-c", "trap '' TERM; echo; exec sleep 60"], stdout=subprocess.PIPE) as task.process:
        task.process.stdout.readline()
        assert task.checkpoint().function.job == task.job
    assert task.process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("name", RECORDED_SWEEPS)
def test_the_recorded_runs_are_those_of_the_shipped_files(name):
    jobs = plan.make_plan(ROOT / "benchmark" / "sweeps" / f"{name}.toml", Path("out")).jobs
    planned = {(each.script.name, each.setting, each.seed): each for each in jobs}
    for run in read_json(ROOT / "benchmark" / "results" / f"{name}.json"):
        then, module = run["config"]["args"], module_of(Path(script := run["config"]["script"]).stem)
        now = parse_args(module.Args, module.PRESETS, planned.pop((script, run["setting"], then["seed"])).flags)
        fixed = {flag: x for flag, x in vars(now).items() if x is not None and flag not in plan.INCIDENTAL}
        assert json.loads(json.dumps(fixed)).items() <= then.items(), f"Record {name}.toml again."
    assert not planned


@pytest.mark.slow
@pytest.mark.parametrize("name", ["published", "robots", "minigrid", "pong", "web"])
def test_the_longer_benchmarks_can_be_planned(name):
    assert plan.make_plan(ROOT / "benchmark" / "sweeps" / f"{name}.toml", Path("out")).jobs


@pytest.mark.slow
def test_the_suite_gives_each_script_only_its_task():
    jobs = plan.make_plan(ROOT / "benchmark" / "sweeps" / "suite.toml", Path("out")).jobs
    assert len(jobs) == 19 * 3 * 3
    assert {flag.split("=")[0] for job in jobs for flag in job.flags} == {"--env-id", "--env-kwargs", "--progress"}


def test_a_job_that_version_0_2_queued_unpickles_without_torch():
    name = "gpu_benchmark.commands.sweep.slurm"
    code = f"import pickle, sys; print(pickle.loads(b'c{name}\\nTask\\n.'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"<class '{name}.Task'> False\n"
