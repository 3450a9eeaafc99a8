"""The `gatherrl sweep` command."""

import hashlib
import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder
from gpu_envs.cores import usable_cores
from gpu_envs.errors import import_extra

from .job import Job, WholeSweep
from .local import gpu_names, run_here
from .plan import MANIFEST, SEARCH, Plan, make_plan, slug
from .rehearsal import rehearse
from .slurm import not_in_queue, submit


def sweep(
    file: Path,
    /,
    out: Path | None = None,
    workers: int | None = None,
    threads: int | None = None,
    slurm: bool = False,
    track: bool = False,
    dry_run: bool = False,
) -> None:
    """Run scripts × environments × settings × seeds. Run it again to finish whatever is not finished.

    Args:
        file: a sweep file, in TOML
        out: the folder for the runs; by default runs/ and the file's name
        workers: runs at once; by default one for each GPU, or else for each core; on Slurm, no limit
        threads: of each run on this machine; by default the cores are shared out, up to OMP_NUM_THREADS
        slurm: submit the runs as a job array with the file's [slurm] options, and return
        track: copy the metrics to wandb, with a group for each set of seeds
        dry_run: set up one run of each setting, list the commands, and write nothing
    """
    if any(count is not None and count < 1 for count in (workers, threads)):
        raise RunError("--workers and --threads must be 1 or more.")
    plan = make_plan(file, out or Path("runs", file.stem), track)
    require_own_manifest(plan.out / MANIFEST)
    if plan.searches:
        import_extra("optuna", "optuna", "A sweep with ranges")
    if slurm:
        import_extra("submitit", "submitit", "--slurm")
        if not shutil.which("sbatch") or not shutil.which("srun"):
            raise RunError("--slurm needs sbatch and srun, which are not on PATH: run this on the cluster.")
    if dry_run:
        require_usable(plan.out)
        rehearse(plan, on_cpu=slurm)
        for job in plan.jobs:
            print(f"{'# finished: ' * job.finished}{shlex.join(job.argv)}")
        for search in plan.searches:
            command = shlex.join(search.jobs({}, plan.out)[0].argv[:-2])
            print(f"# {search.options.trials} trials for {', '.join(search.setting.ranges)}, then: {command}")
        return
    if slurm and plan.searches:
        search_on_slurm(plan, file, workers, threads, track)
        return

    lock = folder.claim(plan.out, "--out")
    try:
        if plan.searches:
            search_here(plan, workers, threads)
        unfinished = plan.unfinished()
        waiting = not_in_queue(unfinished)
        live = {job.folder: job for job in waiting if folder.is_live(job.folder)}  # its sweep was killed
        jobs = [job for job in waiting if job.folder not in live]
        plan.write()
        queued = f", {len(unfinished) - len(waiting)} in Slurm's queue" * (len(waiting) < len(unfinished))
        print(f"{len(plan.jobs)} runs in {plan.out}: {len(plan.jobs) - len(unfinished)} finished{queued}.", flush=True)
        for job in live.values():
            print(f"Still running, and left to itself: {job.title}", flush=True)
        if slurm and jobs:
            submitted = {job.folder for job in waiting}
            on_slurm(plan, jobs, workers, slug(file.stem), [job for job in unfinished if job.folder not in submitted])
        elif jobs:
            here(plan, jobs, workers, threads)
    except subprocess.CalledProcessError as error:
        raise RunError(f"squeue failed, so runs might be started twice: {error.stderr.strip()}") from None
    finally:
        lock.release()
    print(f"For the figures: gatherrl report {shlex.quote(str(out or Path('runs', file.stem)))}")


def require_own_manifest(path: Path) -> None:
    try:
        if path.exists():
            folder.read_json(path, ("format", "runs"))
    except (RunError, OSError):
        raise RunError(f"{path} is no sweep's list of runs. Move it away, or use another --out.") from None


def require_usable(out: Path) -> None:
    """As `folder.claim` would, but with nothing written."""
    folder.require_no_stray_files(out, "--out")
    nearest = next(path for path in (out, *out.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise RunError(f"Cannot write to {nearest}. Use another --out.")
    if folder.is_live(out):
        raise RunError(f"Another live run is using {out}: wait for it, or use another --out.")


def on_slurm(plan: Plan, jobs: list[Job], workers: int | None, name: str, queued: list[Job]) -> None:
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    logs = plan.out / "slurm"
    # Slurm and submitit both fill in %a and its like, with no escape in common.
    if re.search(r"[%\\]", str(logs.resolve())):
        logs = Path.home() / ".cache" / "gatherrl" / "slurm" / hashlib.sha256(os.fsencode(logs)).hexdigest()[:12]
        print(f"Slurm would misread the path {plan.out}, so its own files go to {logs}.")
    try:
        arrays = submit(jobs, logs, plan.slurm, workers, name, queued)
    except (FailedJobError, FailedSubmissionError) as error:
        raise RunError(f"Slurm refused the jobs: {str(error).strip()}") from None
    print(f"Submitted {len(jobs)} runs as job {', '.join(arrays)}.")


def search_on_slurm(plan: Plan, file: Path, workers: int | None, threads: int | None, track: bool) -> None:
    """One job, which runs this command on its node."""
    threads = threads or max(
        1, plan.slurm.get("cpus", 1) // (workers or plan.slurm.get("gpus") or plan.slurm.get("cpus", 1))
    )
    workers = workers or plan.slurm.get("gpus") or max(1, plan.slurm.get("cpus", 1) // threads)
    flags = (f"--out={plan.out}", f"--workers={workers}", f"--threads={threads}", *["--track"] * track)
    job = WholeSweep(file.absolute(), flags, "", {}, "", 0, plan.out / SEARCH / "sweep", Path.cwd(), {}, {})
    if not_in_queue([job]):
        require_usable(plan.out)
        on_slurm(plan, [job], None, slug(file.stem), [])
    else:
        print("Its job is in Slurm's queue.")
    print(f"The search and the runs after it are one job, whose log is {job.log}.")


def search_here(plan: Plan, workers: int | None, threads: int | None) -> None:
    """Adds each search's final runs to the plan."""
    from .search import Study

    def run(jobs: Sequence[Job], is_pruned: Callable[[Job], bool]) -> None:
        if jobs and (stop := run_here(jobs, *share_out(len(jobs), workers, threads), is_pruned)):
            print("Stopped. The same command goes on from here.")
            raise SystemExit(128 + stop)

    plan.write()
    added = 0
    for search in plan.searches:
        at_once = math.ceil(
            share_out(search.options.trials * search.options.seeds, workers, threads)[0] / search.options.seeds
        )
        jobs = search.jobs(Study(search, plan.out).best(at_once, run), plan.out)
        plan.jobs[search.position + added : search.position + added] = jobs
        added += len(jobs)


def share_out(jobs: int, workers: int | None, threads: int | None) -> tuple[int, int]:
    """Runs at once, and the threads of each."""
    cores = usable_cores()
    workers = min(jobs, workers or len(gpu_names()) or max(1, cores // (threads or 1)))
    share, limit = cores // workers, os.environ.get("OMP_NUM_THREADS", "")
    return workers, threads or max(1, min(share, int(limit)) if limit.isdecimal() else share)


def here(plan: Plan, jobs: list[Job], workers: int | None, threads: int | None) -> None:
    stop = run_here(jobs, *share_out(len(jobs), workers, threads))
    for job in jobs:
        if job.failure.exists() and (job.finished or folder.is_live(job.folder)):  # it had yet to claim its folder
            job.failure.unlink()
            print(f"An earlier sweep had started it, and it has not failed: {job.title}")
    failed = [job for job in jobs if job.failure.exists()]
    for job in failed:
        print(f"Failed: {job.title}\n  {job.failure.read_text('utf-8')}\n  Log: {job.log}")
    if stop:
        print("Stopped. The same command goes on from here.")
        raise SystemExit(128 + stop)
    if failed:
        raise RunError(f"{len(failed)} of {len(plan.jobs)} runs failed. The same command tries them again.")
