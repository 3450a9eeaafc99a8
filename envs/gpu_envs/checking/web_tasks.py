"""Which of a folder's web tasks can be trusted to pay for their solution, and for nothing else."""

from collections.abc import Iterator, Sequence

from ..adapters.web.tasks import WebTask
from ..adapters.web.worlds import Outcome, World


def judge_tasks(world: World) -> Iterator[tuple[WebTask, str | None]]:
    """Each task, with the reason to drop it if there is one."""
    for first in range(0, len(world.tasks), world.at_once):
        tasks = world.tasks[first : first + world.at_once]
        faults = faults_of(world, tasks)
        yield from ((task, faults.get(row)) for row, task in enumerate(tasks))


def faults_of(world: World, tasks: Sequence[WebTask]) -> dict[int, str]:
    starts, limit = {row: (task, task.line) for row, task in enumerate(tasks)}, world.settings["max_episode_steps"]
    faults = {row: "it has no solution to check it with" for row, task in enumerate(tasks) if not task.solution}
    faults |= {
        row: f"its solution is over max_episode_steps={limit}" for row, x in enumerate(tasks) if x.solution[limit:]
    }
    faults |= scored(tasks, world.begin_tasks(starts), "at the start")
    for step in range(max(len(task.solution) for task in tasks)):
        actions = {row: x.solution[step] for row, x in enumerate(tasks) if x.solution[step:] and row not in faults}
        for (row, action), outcome in zip(actions.items(), world.act(actions), strict=True):
            is_last = step == len(tasks[row].solution) - 1
            if outcome.problem:
                faults[row] = f"no element in view fits its solution's {action}"
            elif outcome.ended and not is_last:
                faults[row] = f"its episode ends at {action}, before its solution does"
            elif is_last and outcome.score < 1:
                error = f" ({outcome.check_error})" if outcome.check_error else ""
                faults[row] = f"its {tasks[row].judge} gives {outcome.score:g} after its solution{error}"
    return scored(tasks, world.begin_tasks(starts), "after a reset") | faults


def scored(tasks: Sequence[WebTask], starts: Sequence[Outcome], when: str) -> dict[int, str]:
    return {row: f"its {tasks[row].judge} gives {x.score:g} {when}" for row, x in enumerate(starts) if x.score}
