import atexit
import os
import shutil
import sys
import tempfile
from unittest import mock

# Tests run side by side, one to a core, and reach no network.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import the same files
# The kernels that tests compile stay out of the user's cache. Workers inherit the folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="gatherrl-tests-")
    atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

os.environ["WANDB_DATA_DIR"] = os.environ["XDG_CACHE_HOME"]  # where it keeps copies of artifacts

import hypothesis
import pytest
import submitit  # noqa: F401 (its import closes the log handlers so far, and absl's would close pytest's capture)
import torch

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("quick")

if not torch.accelerator.is_available():
    # For each kind of GPU that has not started, torch.manual_seed formats the call stack, which pytest makes deep.
    torch.manual_seed = lambda seed: torch.default_generator.manual_seed(int(seed))

# A test that every script gets runs on the quick scripts at once, and on their siblings with the slow tests.
QUICK_SCRIPTS = ("ppo_gpu", "maddpg_gpu")
SAMPLED_SCRIPTS = (*QUICK_SCRIPTS, "qmix_gpu", "sac_gpu")
SHARED_SUITES = ("test_on_a_gpu", "test_scripts", "test_features", "test_resume", "test_shipping", "test_between_runs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        script = item.callspec.params.get("script", "") if hasattr(item, "callspec") else ""
        if item.path.stem in SHARED_SUITES and script not in ("", *QUICK_SCRIPTS):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("sampled") and script not in ("", *SAMPLED_SCRIPTS):
            item.add_marker(pytest.mark.exhaustive)
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("compiles") and torch.__version__ < "2.13":
            item.add_marker(pytest.mark.skip(reason="compiling for the CPU needs torch 2.13"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "exit", sys.exit)  # wandb replaces it for good
    torch.manual_seed(0)


@pytest.fixture
def probe(monkeypatch):
    from probe import Probe

    from gpu_envs import registry

    monkeypatch.setitem(registry.BUILT_IN, "probe", Probe)


@pytest.fixture
def without_export(monkeypatch):
    """Exporting takes longer than a quick run's training. In this process, policy.pt2 is then an empty file."""
    monkeypatch.setattr("gpu_buffers.run.store.export.export_policy", lambda policy, obs: mock.MagicMock())
    monkeypatch.setattr("gpu_buffers.run.store.export.save_policy", lambda path, program: path.touch())
