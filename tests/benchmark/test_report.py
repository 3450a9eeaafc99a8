"""`gatherrl report`: its statistics beside rliable's, and what it does with every kind of folder."""

import csv
import html
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from rliable import library, metrics
from support import ROOT, read_json, shell, train

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.report import figures, statistics
from gpu_benchmark.commands.report.groups import group_runs
from gpu_benchmark.commands.report.runs import find_runs, recorded_runs, thin
from gpu_benchmark.loading import load_runs
from gpu_benchmark.studies import beside_zoo
from gpu_benchmark.studies.record import pages
from gpu_buffers.run.store import folder

X, Y = (np.random.default_rng(seed).normal(centre, 0.4, (10, 5)).round(1) for seed, centre in enumerate((0.7, 0.5)))


@pytest.fixture(autouse=True)
def without_drawing(request, monkeypatch):
    if "drawn" not in request.node.name:
        monkeypatch.setattr(figures, "save_figures", lambda analysis, out: [])


def fake_run(path, score=1.0, seed=1, script="ppo_gpu", env="CartPole-v1", code="a", finished=True, kwargs=(), **flags):
    Path(path).mkdir(parents=True)
    config = {
        "format": 1,
        "run_id": str(path),
        "script": f"{script}.py",
        "args": {"env_id": env, "env_kwargs": {}, "seed": seed, "total_timesteps": 300, "gamma": 0.9, **flags},
        "env_kwargs": dict(kwargs),
        "spaces": {},
        "script_sha256": code * 64,
        "simulator_sha256": None,
        "resolved": {"precision": "fp32"},
    }
    Path(path, "config.json").write_text(json.dumps(config))
    rows = [
        {"step": 100 * (n + 1), "wall_seconds": n + seed, "charts/episodic_return": score * n / 2} for n in range(3)
    ]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    Path(path, "metrics.jsonl").write_text(lines if finished else lines[:-9])
    if finished:
        result = {"env_steps": 300, "wall_seconds": 5, "eval_return": score, "eval_episodes": 9}
        Path(path, "result.json").write_text(json.dumps(result))


def table(name):
    with Path("report", name).open(newline="") as file:
        return list(csv.DictReader(file))


def labels():
    groups, _ = group_runs(find_runs([Path("runs")]).records)
    return {environment: {name: len(runs) for name, runs in each.items()} for environment, each in groups.items()}


def test_aggregates_and_their_intervals_are_rliables():
    theirs = (metrics.aggregate_mean, metrics.aggregate_median, metrics.aggregate_iqm, metrics.aggregate_optimality_gap)
    np.random.seed(0)
    points, ends = library.get_interval_estimates({"x": X}, lambda x: np.array([f(x) for f in theirs]), reps=2000)
    ours = np.array([statistics.estimate(each, list(X.T)) for each in statistics.AGGREGATES.values()])
    np.testing.assert_allclose(ours[:, 0], points["x"])
    np.testing.assert_allclose(ours[:, 1:].T, ends["x"], atol=0.02)


def test_improvement_and_profiles_are_rliables():
    np.random.seed(0)
    points, ends = library.get_interval_estimates({"x": (X, Y[:7])}, metrics.probability_of_improvement, reps=400)
    ours = statistics.estimate(statistics.probability_of_improvement, [*X.T, *Y[:7].T])
    assert ours.value == pytest.approx(points["x"]) and ours[1:] == pytest.approx(ends["x"].ravel(), abs=0.03)
    thresholds = np.array([0.0, 0.5, 0.7, 1.0])
    shares, bands = library.create_performance_profile({"x": X}, thresholds, reps=1000)
    ours = statistics.estimate(statistics.profile(thresholds), list(X.T))
    np.testing.assert_allclose(ours.value, shares["x"])
    np.testing.assert_allclose(ours[1:], bands["x"], atol=0.021)


def test_statistics_by_hand_with_unlike_numbers_of_seeds():
    scores = [np.array([0.0, 2.0]), np.array([0.2, 0.2, 0.2, 0.2, 0.2, 0.8])]
    assert [each(*scores) for each in statistics.AGGREGATES.values()] == pytest.approx([0.65, 0.65, 0.2, 0.6])
    assert statistics.probability_of_improvement(np.array([1.0, 3.0]), np.array([1.0, 2.0, 9.0])) == pytest.approx(
        2.5 / 6
    )
    # Stratified: environments whose seeds agree leave no doubt, however much they differ from each other.
    assert statistics.estimate(statistics.mean, [np.zeros(3), np.ones(3)]) == (0.5, 0.5, 0.5)
    assert np.isnan(statistics.estimate(statistics.mean, [np.ones(1)]).low)


def test_curves_are_thinned_by_means_and_never_extended():
    assert thin([[1, 2, 3, 4], [0, 0, 0, 0], [1, 3, 10, 20]], 2) == [[1.5, 3.5], [0, 0], [2, 15]]
    grid, band = statistics.mean_curve([([0, 2, 4], [0, 2, 4]), ([1, 3], [10, 10])])
    assert grid.tolist() == [1, 2, 3] and band.value.tolist() == [5.5, 6, 6.5] and band.high.tolist() == [10] * 3
    assert len(statistics.mean_curve([([0, 1], [0, 0]), ([2, 3], [0, 0])])[0]) == 0


def test_only_seeds_of_one_experiment_are_pooled():
    for name, options in {
        "a": {},
        "b": {"seed": 2, "progress": False, "kwargs": {"worker_processes": 2}},
        "c": {"gamma": 0.5},
        "d": {"code": "b"},
        "e": {"script": "dqn_gpu"},
        "f": {"env": "Acrobot-v1", "gamma": 0.5},
        "g": {"env": "simple_spread", "script": "mappo_gpu", "kwargs": {"N": 3, "local_ratio": 0.5}},
        "h": {"env": "simple_spread", "script": "mappo_gpu", "kwargs": {"N": 6, "local_ratio": 0.5}},
    }.items():
        fake_run(f"runs/{name}", **options)
    assert labels() == {
        "CartPole-v1": {
            "ppo_gpu version=aaaaaaaa gamma=0.9": 2,
            "ppo_gpu version=aaaaaaaa gamma=0.5": 1,
            "ppo_gpu version=bbbbbbbb gamma=0.9": 1,
            "dqn_gpu": 1,
        },
        "Acrobot-v1": {"ppo_gpu version=aaaaaaaa gamma=0.5": 1},
        "simple_spread N=3": {"mappo_gpu": 1},
        "simple_spread N=6": {"mappo_gpu": 1},
    }


def test_no_run_is_dropped_silently(capsys):
    names = ["good", "failed", "unfinished", "damaged", "no-config", "extended", "nan", "waiting"]
    for seed, name in enumerate(names[:-1]):
        fake_run(f"runs/s/{name}", float("nan") if name == "nan" else 1.0, seed, finished=name not in names[1:3])
    fake_run("runs/s/old", seed=20)
    shutil.copytree("runs/s/good", "runs/z-copy")
    Path("runs/s/failed.failed").write_text("Error: Training diverged")
    Path("runs/s/damaged/result.json").write_text("{")
    Path("runs/s/no-config/config.json").unlink()
    Path("runs/s/extended/result.json").write_text('{"env_steps": 100, "eval_return": 1}')
    Path("runs/s/sweep.json").write_text(json.dumps({"runs": [{"folder": name, "setting": ""} for name in names]}))
    gatherrl(["report", "runs", "runs/s"])
    assert {Path(row["run"]).name: row["state"] for row in table("runs.csv")} == {
        "good": "finished",
        "failed": "failed",
        "unfinished": "unfinished",
        "damaged": "damaged",
        "no-config": "damaged",
        "extended": "unfinished",
        "nan": "no score",
        "waiting": "not started",
        "old": "superseded",
        "z-copy": "repeat",
    }
    output = capsys.readouterr().out
    assert all(text in output for text in ("Runs used: 1. Left out: 9.", "Training diverged", "At step 200 of 300"))
    gatherrl(["report", "runs", "--superseded"])
    assert "Runs used: 2." in capsys.readouterr().out


def test_scores_are_normalised_per_environment_and_everything_is_drawn(capsys):
    for script, gain in (("ppo_gpu", 1), ("$mine$", 2)):
        for env, scale in (("CartPole-v1", 10), ("Acrobot-v1", 1000)):
            for seed in (1, 2):
                fake_run(f"runs/{script}/{env}/{seed}", gain * scale * seed, seed, script, env)
    fake_run("runs/alone", env="Pendulum-v1")
    gatherrl(["report", "runs"])
    assert "leave out: Pendulum-v1" in capsys.readouterr().out
    found = {(row["statistic"], row["method"]): float(row["value"]) for row in table("statistics.csv")}
    assert (found["mean", "ppo_gpu"], found["mean", "$mine$"]) == (0.375, 0.75)
    assert found["probability of improvement", "ppo_gpu"] == 0.125
    for name in figures.NAMES:
        assert b"/Type3" not in (pdf := Path(f"report/{name}.pdf").read_bytes()) and pdf.startswith(b"%PDF")
        with Image.open(f"report/{name}.png") as image:
            assert image.width > 900 and len(image.getcolors(10**6)) > 50

    gatherrl(["report", "runs/ppo_gpu", "--ranges", "CartPole-v1=0:100"])
    assert {row["normalised"] for row in table("runs.csv") if row["environment"] == "CartPole-v1"} == {"0.1", "0.2"}
    assert not Path("report/improvement.png").exists()


def test_a_plotting_flag_changes_no_statistic():
    for seed in (1, 2, 3):
        fake_run(f"runs/{seed}", float(seed), seed)
    found = []
    for curves in ("auto", "training", "evaluation"):
        gatherrl(["report", "runs", "--curves", curves])
        found.append(table("statistics.csv"))
    assert found[0] == found[1] == found[2]


def test_a_run_that_was_extended_or_changed_its_code_is_no_plain_seed(without_export, capsys):
    for seed, totals in enumerate([(160,), (80, 160), (80, 160), (160,)]):
        for total in totals:
            train("ppo_gpu", f"--run-dir runs/{seed} --seed {seed} --total-timesteps {total}")
    config = read_json("runs/3/config.json")
    Path("runs/3/config.json").write_text(json.dumps(config | {"script_sha256": "b" * 64}))
    Path("runs/3/result.json").unlink()
    train("ppo_gpu", "--run-dir runs/3 --seed 3 --total-timesteps 160 --allow-changed-code")
    assert read_json("runs/1/config.json")["history"] == [{"changed": "total_timesteps", "was": 80, "step": 80}]
    expected = {"ppo_gpu": 1, "ppo_gpu (extended from 80 steps)": 2, "ppo_gpu (begun with script bbbbbbbb)": 1}
    assert labels() == {"CartPole-v1": expected}
    for path in Path("runs").glob("*/config.json"):  # as version 0.1 wrote it
        path.write_text(json.dumps({name: value for name, value in read_json(path).items() if name != "history"}))
    assert labels() == {"CartPole-v1": expected}
    gatherrl(["report", "runs/1"])
    assert "ppo_gpu (extended from 80 steps)" in capsys.readouterr().out


def test_a_logged_metric_where_lower_is_better_and_the_settings_that_differ():
    for gamma, loss in ((0.9, 1.0), (0.5, 3.0)):
        for seed in (1, 2):
            fake_run(path := Path(f"runs/{gamma}/{seed}"), seed=seed, gamma=gamma)
            lines = [{"step": n, "wall_seconds": n, "losses/td": value} for n, value in ((100, 5), (300, loss))]
            (path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    gatherrl(["report", "runs", "--score", "losses/td", "--lower-is-better"])
    found = {(row["setting.gamma"], row["score"], row["normalised"]) for row in table("runs.csv")}
    assert found == {("0.9", "1.0", "1.0"), ("0.5", "3.0", "0.5")} and len(table("runs.csv")[0]) == 16
    wins = [row for row in table("statistics.csv") if row["statistic"] == "probability of improvement"]
    assert [(row["method"], row["value"]) for row in wins] == [("ppo_gpu gamma=0.9", "1.0")]
    with pytest.raises(SystemExit, match="Did you mean losses/td"):
        gatherrl(["report", "runs", "--score", "loss/td"])
    with pytest.raises(SystemExit, match="higher score first"):
        gatherrl(["report", "runs", "--score", "losses/td", "--lower-is-better", "--ranges", "CartPole-v1=0:5"])


def test_runs_as_tables():
    fake_run("runs/a", 4.0, kwargs={"max_episode_steps": 9})
    fake_run("runs/b", finished=False)
    tables = load_runs("runs")
    runs, settings, curves = map(pandas.DataFrame, (tables.runs, tables.settings, tables.curves))
    assert runs.state.tolist() == ["finished", "unfinished"] and runs.eval_return[0] == 4
    assert settings[["run", "gamma", "env_kwargs.max_episode_steps"]].values.tolist() == [["runs/a", 0.9, 9]]
    assert curves["charts/episodic_return"].tolist() == [0, 2, 4] and set(curves.method) == {"ppo_gpu"}


def test_only_an_earlier_reports_own_files_are_replaced():
    fake_run("runs/a")
    Path("report").mkdir()
    for name in ("improvement.pdf", "report.md"):
        Path("report", name).write_text("mine")
    with pytest.raises(SystemExit, match=r"report\.md, which no report wrote"):
        gatherrl(["report", "runs"])
    assert [path.read_text() for path in Path("report").iterdir()] == ["mine", "mine"]
    Path("report/report.md").unlink()
    for seed in (2, 3):
        fake_run(f"runs/{seed}", seed=seed)
        gatherrl(["report", "runs"])
        assert len(table("runs.csv")) == seed and Path("report/improvement.pdf").read_text() == "mine"
    gatherrl(["report", "runs"])
    Path("report/report.md").write_text(edited := Path("report/report.md").read_text() + "My conclusion.")
    with pytest.raises(SystemExit, match="changed since"):
        gatherrl(["report", "runs"])
    assert Path("report/report.md").read_text() == edited


@pytest.mark.parametrize("name", ["*x*", "<b>", "=1+1", "_a_ [b](c) `d` \\* &amp; a|b ~~e~~"])
def test_users_text_stays_text(name, capsys):
    fake_run("runs/a", -2.0, script=name)
    gatherrl(["report", "runs"])
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(Path("report/report.md").read_text())
    assert f"<td>{html.escape(name)}</td>" in page and f"| {name} |" in capsys.readouterr().out
    (row,) = table("runs.csv")
    assert (row["method"], row["score"]) == ("'" * (name[0] == "=") + name, "-2.0")


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("config.json", lambda text: text.replace('"script"', '"x"'), "config.json has no script"),
        ("config.json", lambda text: text.replace('"seed"', '"x"'), "has no args/seed"),
        ("config.json", lambda text: text.replace('{"precision": "fp32"}', "null"), "has no resolved/precision"),
        ("config.json", lambda text: "", "config.json is damaged"),
        ("result.json", lambda text: text.replace("wall_seconds", "x"), "result.json has no wall_seconds"),
        ("metrics.jsonl", lambda text: "", "metrics.jsonl is empty"),
        ("metrics.jsonl", lambda text: text + "\0\0", "a line that is no JSON"),
        ("metrics.jsonl", lambda text: text + "[]", "metrics.jsonl has no step"),
        ("metrics.jsonl", None, "metrics.jsonl: No such file"),
    ],
)
def test_an_odd_folder_is_left_out_by_name_and_cause(file, change, reason):
    fake_run("runs/good")
    fake_run("runs/odd", seed=2)
    path = Path("runs/odd", file)
    path.write_text(change(path.read_text())) if change else path.unlink()
    gatherrl(["report", "runs"])
    good, odd = table("runs.csv")
    assert (good["state"], odd["state"], odd["run"]) == ("finished", "damaged", "runs/odd") and reason in odd["reason"]


def test_a_live_run_is_running_whatever_its_sweep_wrote():
    fake_run("runs/a", finished=False)
    Path("runs/a.failed").write_text("Error: Another live run is using it")
    with folder.claim(Path("runs/a")):
        assert find_runs([Path("runs")]).left_out[0].state == "running"


@pytest.mark.slow
def test_a_reader_that_leaves_gets_no_traceback():
    fake_run("runs/a")
    done = shell(["bash", "-c", f"{sys.executable} -m gpu_benchmark report runs | true"])
    assert not done.stderr and Path("report/report.md").exists()


def test_evaluation_curves_end_with_the_final_score():
    fake_run("runs/a", score=7.0)
    gatherrl(["report", "runs", "--curves", "evaluation"])
    assert [(row["x"], row["mean"]) for row in table("curves.csv") if row["axis"] == "steps"] == [("300.0", "7.0")]


def test_bad_input_is_refused():
    fake_run("runs/a")
    Path("empty").mkdir()
    for words, message in [
        ("nowhere", "no folder nowhere"),
        ("empty", "no finished run"),
        ("runs --score retrun", "Did you mean return"),
        ("runs --ranges CartPole-v1=5:1", "lower score first"),
        ("runs --ranges CartPole=0:1", "CartPole-v1"),
        ("runs --out runs/a/config.json", "Cannot write"),
    ]:
        with pytest.raises(SystemExit, match=message):
            gatherrl(["report", *words.split()])


def test_baselines_join_only_where_the_environment_is_the_same(capsys):
    train("ppo_gpu", "--env-id Acrobot-v1 --run-dir runs/a")
    train("ppo_gpu", "--env-id Pendulum-v1 --env-kwargs g=2 --run-dir runs/b")
    gatherrl(["report", "runs", "--baselines"])
    assert {(row["environment"], row["method"]) for row in table("runs.csv")} == {
        ("Acrobot-v1", "ppo_gpu"),
        ("Acrobot-v1", "ppo_gpu (recorded)"),
        ("Acrobot-v1", "dqn_gpu (recorded)"),
        ("Acrobot-v1", "pqn_gpu (recorded)"),
        ("Pendulum-v1 g=2", "ppo_gpu"),
    }
    assert any(row["method"] == "dqn_gpu (recorded)" for row in table("curves.csv"))


def test_the_docs_tables_are_those_of_the_recorded_results():
    manual, results = (
        "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md")),
        ROOT / "benchmark" / "results",
    )
    assert pages.with_tables(manual, results) == manual and len(recorded_runs()) > 50
    assert all(pages.table_of(results / f"{name}.json") in manual for name in pages.RECORDED_SWEEPS)
    assert beside_zoo.table_of(read_json(beside_zoo.RESULTS)) in manual
    assert not re.search(r"[:,] (met|missed) \|", manual)


def test_recorded_results_hold_no_absolute_path():
    for path in (ROOT / "benchmark" / "results").glob("*.json"):
        assert not re.search(r'["= ]/\w+/', path.read_text()), path
