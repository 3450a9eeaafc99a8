"""For `--dry-run`: each setting's script sets up its environment, networks and buffers, and stops before it writes."""

import contextlib
import sys

from gpu_buffers.run import RunError
from gpu_buffers.run.dry_run import DryRun, Enough

from ..observing import run_under
from .plan import SEARCH, Plan


class SetUp(DryRun):
    def restored(self) -> None:
        self.require_parent()
        raise Enough


def rehearse(plan: Plan, on_cpu: bool) -> None:
    """One seed stands for the others, and one trial for a search."""
    jobs = plan.jobs + [search.jobs(search.extremes()[0], plan.out / SEARCH)[0] for search in plan.searches]
    for job in {job.folder.parent: job for job in jobs if not job.finished}.values():
        try:
            with contextlib.chdir(job.directory), contextlib.redirect_stdout(sys.stderr):  # stdout is for the commands
                run_under(SetUp(), plan.originals[job.script], [*job.true_argv[2:], *["--device=cpu"] * on_cpu])
        except Exception as error:
            if getattr(error, "is_refusal", False):
                raise RunError(f"{job.title} would fail: {error}") from None
            raise
