from pathlib import Path
from unittest import mock

import pytest
from support import ROOT, quick_flags

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.speed import num_envs
from gpu_buffers.run import Run


def test_the_doubling_stops_at_a_plateau_or_where_memory_ends(capsys):
    def search(*found):
        figures = [
            f if isinstance(f, str) else {"steps_per_second": f, "bytes": 1, "execution": "eager"} for f in found
        ]
        with mock.patch.object(num_envs, "try_count", side_effect=figures) as tried:
            gatherrl(["speed", "--find-num-envs", "--env-id", "reach", "--flags=--gamma 0.5"])
        assert {"--env-id=reach", "0.5", f"--num-envs={8 << len(found)}"} <= set(tried.call_args.args[1])
        return capsys.readouterr().out

    assert search(10, 9, 20, 20.1, 19).endswith("--num-envs 128\n")
    assert search(10, 20, "does not fit").endswith("64 does not fit\nThe fastest that fits: --num-envs 32\n")


@pytest.mark.slow
def test_a_real_search_reports_what_fits_and_leaves_nothing_behind(capsys):
    gatherrl(["speed", "--find-num-envs", "--counts", "8", "2000000", "--memory-gb", "1"])
    _, fits, too_many, verdict = capsys.readouterr().out.splitlines()
    assert float(fits.split()[1].replace(",", "")) > 0 and "fit" in too_many and verdict.endswith("--num-envs 8")
    assert not list(Path().iterdir())
    with pytest.raises(SystemExit, match="Add --find-num-envs"):
        gatherrl(["speed", "--script", "sac_gpu"])


def test_timing_waits_for_the_first_update(monkeypatch):
    monkeypatch.setattr(num_envs, "SECONDS", 0)
    with mock.patch.object(Run, "log") as log:
        num_envs.measure(ROOT / "algos/dqn_gpu.py", quick_flags("dqn_gpu", "--learning-starts 800"))
    assert log.call_count == 2
