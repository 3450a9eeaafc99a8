"""For `--dry-run`: each setting's script sets up its environment, networks and buffers, and stops before it writes."""

import contextlib
from typing import Any

from gpu_buffers.run import Run, RunError
from gpu_buffers.run.startup.sizes import Sizes, explaining_sizes
from gpu_buffers.run.stopping.simulator_faults import close_or_warn
from gpu_buffers.run.store.init_from import INITIAL, read_parent

from ..instrumented import Enough
from ..scripts import import_script, parse_flags
from .plan import SEARCH, Plan


def stop_before_writing(run: Run, env: Any, obs: Any, *more: Any, **parts: Any) -> None:
    try:
        run._sizes.finish(env, obs)
        if getattr(run._args, "init_from", None) and not (run.folder / INITIAL).exists():
            read_parent(run._args, env, parts)
    finally:
        close_or_warn(env)
    raise Enough


def rehearse(plan: Plan, on_cpu: bool) -> None:
    """One seed stands for the others, and one trial for a search."""
    jobs = plan.jobs + [search.jobs(search.extremes()[0], plan.out / SEARCH)[0] for search in plan.searches]
    for job in {job.folder.parent: job for job in jobs if not job.finished}.values():
        with contextlib.chdir(job.directory), contextlib.ExitStack() as stack:
            stack.callback(setattr, Run, "restore", Run.restore)
            Run.restore = stop_before_writing  # type: ignore[method-assign, assignment]
            module = import_script(plan.originals[job.script])
            args = parse_flags(module, job.true_argv[2:])
            args.device = "cpu" if on_cpu else args.device
            try:
                with contextlib.suppress(Enough), explaining_sizes(Sizes.of(args)):
                    module.main(args)
            except Exception as error:
                if getattr(error, "is_refusal", False):
                    raise RunError(f"{job.title} would fail: {error}") from None
                raise
