import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support import read_json, train

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.cross_play.ratings import Tournament, elo_ratings
from gpu_buffers.run import RunError


def test_elo_by_hand():
    """With the extra draw, odds of 10 to 1 are 400 points."""
    assert elo_ratings(np.array([[7, 9.5], [0.5, 7]])).tolist() == pytest.approx([200, -200])
    ladder = np.array([[0, 1000, 10000], [100, 0, 1000], [100, 100, 0]]) - 0.5
    assert elo_ratings(ladder).tolist() == pytest.approx([400, 0, -400], abs=1e-6)
    assert np.isfinite(elo_ratings(np.triu(np.full((30, 30), 1e6), 1))).all()


def test_ratings_by_hand():
    returns = {("a", 0, 0): 1, ("a", 0, 1): 3, ("a", 1, 0): 5, ("a", 1, 1): 7, ("a", 2, 0): 9, ("a", 2, 1): 9}
    returns |= {("b", other, one): -2 * x for (_, one, other), x in returns.items()}
    names = "team policy opponent return error outcomes".split()
    matches = [dict(zip(names, (*key, x, 0.1, {}), strict=True)) for key, x in returns.items()]
    header, rows = Tournament({"env_id": "game", "episodes": 9, "entrants": "xyz", "matches": matches}).table()
    assert header == ["Policy", "Rating", "As a", "As b"] and [row[0] for row in rows] == list("yxz")
    assert [[float(cell) for cell in row[1:] if cell] for row in rows] == [
        pytest.approx(row, abs=0.01) for row in ([(6 - 38 / 3) / 2, 6, -38 / 3], [-4, 2, -10], [9])
    ]


def test_runs_and_checkpoints_are_rated_and_drawn(capsys):
    train("selfplay_gpu", "--keep-checkpoints --eval-interval 320 --run-dir runs/=a")
    gatherrl(["cross-play", "runs", "minimax", "random", "--checkpoints", "--episodes", "40"])
    (file,) = Path("runs/cross_play").iterdir()
    record = read_json(file)
    assert record["entrants"] == ["runs/=a@320", "runs/=a", "minimax", "random"]
    cells = {(x["team"], x["policy"], x["opponent"]): x for x in record["matches"]}
    assert len(cells) == 32 and cells["player_1", 1, 1]["error"] is None and cells["player_1", 3, 3]["error"] > 0
    assert all(
        x["return"] == -cells["player_2", j, i]["return"] for (team, i, j), x in cells.items() if team == "player_1"
    )
    assert all(x["outcomes"]["losses"] == 0 for (_, i, _), x in cells.items() if i == 2)
    header, best = capsys.readouterr().out.partition("Policy")[2].splitlines()[:2]
    assert "Elo" in header and best.startswith("minimax")

    file.with_name("broken.json").write_text(json.dumps(record | {"entrants": []}))
    gatherrl(["report", "runs"])
    page = Path("report/report.md").read_text()
    assert "| minimax |" in page and "(cross_play_1.png)" in page and "broken.json | damaged" in page
    assert len(list(csv.DictReader(Path("report/cross_play_1.csv").read_text().splitlines()))) == 32


def test_runs_of_one_side_meet_only_the_other(capsys):
    train("ppo_gpu", "--env-id simple_tag --opponent scripted --team agent --run-dir prey")
    capsys.readouterr()
    gatherrl(["eval", "prey", "--json"])
    (played,) = json.loads(capsys.readouterr().out)
    assert (played["team"], played["against"]) == ("agent", "scripted")
    assert played["scores"]["episodic_return/agent"] == pytest.approx(read_json("prey/result.json")["eval_return"])
    gatherrl(["cross-play", "prey", "scripted", "--episodes", "4"])
    (record,) = map(read_json, Path("prey/cross_play").iterdir())
    assert {(x["team"], x["opponent"]) for x in record["matches"] if x["policy"] == 0} == {("agent", 1)}
    assert "Elo" not in capsys.readouterr().out
    for words, cause in [("cross-play prey prey@best", "other side"), ("eval prey --against prey", "cannot play")]:
        with pytest.raises((RunError, SystemExit), match=cause):
            gatherrl(words.split())


def test_one_game_repeated_gets_no_interval(capsys):
    train("selfplay_gpu", "--run-dir run")
    gatherrl(["eval", "run", "--against", "run", "--episodes", "50"])
    out = capsys.readouterr().out
    assert "all the same episode" in out and "95%" not in out
    gatherrl(["eval", "minimax", "--env-id", "tic_tac_toe", "--episodes", "50"])  # all are draws, but not the same
    out = capsys.readouterr().out
    assert "all the same episode" not in out and "losses: 0.00 (95% interval 0.00 to 0.071)" in out


def test_a_stored_opponents_code_is_not_run_unasked():
    train("selfplay_gpu", "--run-dir run")
    Path("theirs.py").write_text("open('ran', 'w').close()\n")
    config = read_json("run/config.json")
    config["args"]["eval_opponent"] = "theirs.py:act"
    Path("run/config.json").write_text(json.dumps(config))
    with pytest.raises((RunError, SystemExit), match="not known to be yours"):
        gatherrl(["eval", "run"])
    assert not Path("ran").exists()
