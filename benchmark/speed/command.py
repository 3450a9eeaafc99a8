"""The `gatherrl speed` command."""

import importlib.util
import math
import os
import platform
import re
import shlex
import shutil
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

import torch

from gpu_envs.builtin.particle.world import PAIR_BYTES
from gpu_envs.cores import usable_cores
from gpu_envs.memory import most_bytes

from ..commands.processes import THREAD_COUNTS
from . import docs as pages
from . import machine
from .measure import Measurements, measure
from .plot import plot
from .process import OUT_OF_TIME, Conditions
from .report import tables
from .suites import SUITES, build, names_for
from .suites.description import Plan, Suite

# Leaves room within 8 minutes for the last repeats and the report.
CUDA_SECONDS = 450
PLOT_REMEDY = "pip install matplotlib"


def speed(
    device: str = "cpu",
    only: tuple[str, ...] = (),
    agents: tuple[int, ...] = (),
    repeats: int = 5,
    threads: int | None = None,
    peers: bool = True,
    peer_cache: Path = Path("~/.cache/gatherrl/peers"),
    out: Path | None = None,
    docs: Path | None = None,
    record: Path = Path("benchmark/results/speed.json"),
    find_num_envs: bool = False,
    script: str = "ppo_gpu",
    env_id: str | None = None,
    env_kwargs: tuple[str, ...] = (),
    flags: str = "",
    counts: tuple[int, ...] = (),
    memory_gb: float | None = None,
) -> None:
    """Time training, sampling and environment steps beside other libraries, and report the ratios.

    Args:
        device: cpu, cuda or cuda:N. A CUDA run has no peers and ends within 8 minutes.
        only: Suites to run, of training, pendulum, ppo, updates, sampling, stepping, population, priorities, ippo,
            swarm, scaling, compat, solving, ranks, asynchrony, atari, cores and defaults. By default, all.
        agents: Agent counts, in place of each suite's own.
        repeats: Timings of each contender at each size.
        threads: Cores that every contender is pinned to. By default 1 on the CPU, and all with CUDA.
        peers: Measure the other libraries too. pip installs them on first use, in 4 GB or more.
        peer_cache: Folder for the peers' virtual environments.
        out: Folder for the raw JSON, tables, plot and workers' logs. By default, a new one under runs/.
        docs: A Markdown page in which to rewrite the tables of the suites that ran. The plot goes beside it.
        record: With --docs, the JSON file that keeps the raw results behind the page.
        find_num_envs: Instead, try rising --num-envs, and report the fastest that fits. The flags below are for this.
        script: A file, or the name of a shipped script.
        env_id: The environment. By default, the script's own.
        env_kwargs: Arguments for the environment.
        flags: Further flags for the script, in one word: --flags="--preset mujoco --execution compile".
        counts: The counts to try. By default they double from 16, until two in a row gain nothing.
        memory_gb: The most main memory to use. By default, nine tenths of what is free.
    """
    if find_num_envs:
        from . import num_envs

        if threads:
            os.environ.update(dict.fromkeys(THREAD_COUNTS, str(threads)))
        chosen = [f"--device={device}", *([f"--env-id={env_id}"] if env_id else []), "--env-kwargs", *env_kwargs]
        return num_envs.find_num_envs(script, [*chosen, *shlex.split(flags)], counts, memory_gb)
    if script != "ppo_gpu" or env_id or env_kwargs or flags or counts or memory_gb:
        _refuse("a script, environment or count has no effect on the suites", "Add --find-num-envs")
    started = time.monotonic()
    plan = Plan(device, agents, repeats, peers)
    if threads is None:
        threads = usable_cores() if plan.cuda else 1
    _check_flags(plan, only, threads)
    processor = machine.describe(device)
    suites = {plan.key(name): build(name, plan) for name in names_for(plan) if name in (only or SUITES)}
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if docs:
        _check_docs(docs, record, suites, can_plot)
    out = _make_folder(out)

    sections: list[str] = []
    unfinished, broken = [], False
    with tempfile.TemporaryDirectory(prefix="gatherrl-speed-", ignore_cleanup_errors=True) as scratch:
        conditions = Conditions(Path(scratch), out / "logs", threads, started + CUDA_SECONDS if plan.cuda else math.inf)
        conditions.prepare()
        for key, suite in suites.items():
            cores, count = min(suite.threads or threads, usable_cores()), suite.repeats or repeats
            hardware = f"{processor}, {cores} thread{'s' * (cores != 1)}"
            setting = f"{hardware}; median of {count}; Python {platform.python_version()}; {time.strftime('%Y-%m-%d')}."
            measurements = measure(
                key, suite, count, replace(conditions, threads=cores), peer_cache.expanduser().resolve()
            )
            failures = _our_failures(suite, measurements)
            broken |= bool(failures - {OUT_OF_TIME})
            unfinished += [key.removesuffix("-cuda")] * (OUT_OF_TIME in failures)
            text, link = tables(suite, measurements, setting), ""
            print(f"\n## {key}\n\n{text}\n", flush=True)

            picture = out / ("speed-cuda.png" if plan.cuda else "speed.png")
            if suite.plotted and can_plot and plot(suite, measurements, hardware, picture):
                link = f"\n\n![Time against agent count]({picture.name})"
                if docs and docs.parent.resolve() != out.resolve():
                    shutil.copy(picture, docs.parent)
            sections.append(f"## {key}\n\n{text}{link}\n")
            (out / "report.md").write_text("\n".join(sections), encoding="utf-8")
            raw = _raw(suite, measurements, setting)
            pages.update_record(out / "speed.json", key, raw)
            if docs:
                pages.update_page(docs, key, tables(suite, measurements, setting, verdicts=False) + link)
                pages.update_record(record, key, raw)

    print(f"Results are in {out}." + ("" if can_plot else f" There is no plot without matplotlib: {PLOT_REMEDY}."))
    if broken:
        _refuse("some of GatherRL's own measurements failed", f"Their logs are in {out / 'logs'}")
    if unfinished:
        _refuse("the time was up before all was measured", f"Go on with --only {' '.join(unfinished)}")


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise SystemExit(f"gatherrl speed: {cause}. {remedy}.")


def _check_flags(plan: Plan, only: tuple[str, ...], threads: int) -> None:
    if os.name != "posix":
        _refuse("its workers need Linux or macOS", "On Windows, run it under WSL")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", plan.device):
        _refuse(f"there is no device {plan.device!r}", "Use --device cpu, cuda or cuda:N")
    for name in only:
        if name not in SUITES:
            _refuse(f"there is no suite {name!r}", f"Give --only any of: {' '.join(SUITES)}")
        if name not in names_for(plan):
            _refuse(f"the suite {name} measures only a CPU", "Use --device cpu")
    if any(count < 1 for count in plan.agents):
        _refuse(f"--agents has {min(plan.agents)}", "Give counts of 1 or more")
    if PAIR_BYTES * (most := max(plan.agents, default=0)) ** 2 > most_bytes(torch.device("cpu")):
        _refuse(f"one environment of {most:,} agents does not fit in memory", "Give smaller --agents")
    if plan.repeats < 1:
        _refuse(f"--repeats is {plan.repeats}", "Give 1 or more")
    if not 1 <= threads <= usable_cores():
        _refuse(f"--threads is {threads}", f"Give 1 to {usable_cores()}, the cores that this process may use")


def _check_docs(page: Path, record: Path, suites: dict[str, Suite], can_plot: bool) -> None:
    """Find before the run, and not minutes into it, whatever would keep its results out of the docs."""
    try:
        for key in suites:
            pages.replace_block(pages.with_place_for(page.read_text(encoding="utf-8"), key), key, "")
    except (OSError, ValueError) as error:
        _refuse(f"cannot rewrite {page}: {error}", "Give --docs a page like docs/speed.md")
    try:
        pages.read_record(record)
    except (OSError, ValueError) as error:
        _refuse(f"cannot update {record}: {error}", "Give --record another file")
    if not can_plot and any(suite.plotted for suite in suites.values()):
        _refuse("the plot for --docs needs matplotlib", f"Run {PLOT_REMEDY}")


def _make_folder(out: Path | None) -> Path:
    out = out or Path("runs") / f"speed-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    try:
        out.mkdir(parents=True, exist_ok=True)
        pages.read_record(out / "speed.json")
    except (OSError, ValueError) as error:
        _refuse(f"cannot write results in {out}: {error}", "Give --out another folder")
    return out


def _our_failures(suite: Suite, measurements: Measurements) -> set[str | None]:
    ours = [contender.name for contender in suite.contenders if contender.peer is None]
    return {results[name].failure for results in measurements.values() for name in ours} - {None}


def _raw(suite: Suite, measurements: Measurements, setting: str) -> dict[str, object]:
    cases = {
        case.label: {
            "arguments": case.arguments,
            "contenders": {name: asdict(result) for name, result in measurements[case.label].items()},
        }
        for case in suite.cases
    }
    return {"seconds_for": suite.unit, "setting": setting, "cases": cases}
