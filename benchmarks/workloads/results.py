"""Each method's cost on each workload, read from the cache."""

import dataclasses
import statistics

from . import search
from .methods import REFERENCE_METHOD
from .speedups import Cost
from .tasks import MissingRunError, Task, TaskSearch, is_complete
from .timing import read_timings


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of a complete task.

    Attributes:
        reference_run: The best run of the reference length.
        shortest_run: The shortest run that ends at the target; None for a miss.
        losses: The lowest loss at each run length that was tried.
        seed_count: The number of seeds that each loss is the mean of.
        training_hardware: The hardware that produced the losses.
        seconds_per_step: The time of a step, by hardware.
    """

    reference_run: search.Run
    shortest_run: search.Run | None
    losses: dict[int, float]
    seed_count: int
    training_hardware: list[str]
    seconds_per_step: dict[str, float]


# By workload, then by method. Incomplete tasks have no entry.
Results = dict[str, dict[str, Result]]


def collect_result(task: Task) -> Result:
    task_search, records = TaskSearch(task, is_read_only=True), task.read_runs()
    losses: dict[int, float] = {}
    for record in sorted(records, key=lambda record: record["step_count"]):
        loss, step_count = statistics.fmean(record["losses"]), record["step_count"]
        if loss < losses.get(step_count, float("inf")):
            losses[step_count] = loss
    return Result(
        reference_run=task_search.find_reference_run(),
        shortest_run=task_search.find_shortest_run(),
        losses=losses,
        seed_count=task.settings.seed_count,
        training_hardware=sorted({record["hardware"] for record in records}),
        seconds_per_step=read_timings(task),
    )


def select_seed_count(task: Task) -> Task:
    """Returns `task` with the most seeds, up to its own, that have a target."""
    for seed_count in range(task.settings.seed_count, 0, -1):
        settings = dataclasses.replace(
            task.settings, seed_count=seed_count, has_curves=False
        )
        if is_complete(Task(settings, task.workload, REFERENCE_METHOD)):
            return dataclasses.replace(task, settings=settings)
    return task


def collect_results(tasks: list[Task]) -> Results:
    results: Results = {task.workload: {} for task in tasks}
    for task in tasks:
        try:
            results[task.workload][task.method] = collect_result(
                select_seed_count(task)
            )
        except MissingRunError:
            continue
    return results


def get_step_cost(result: Result) -> Cost:
    """Returns the steps to the target; a miss counts as the longest run."""
    if result.shortest_run is None:
        return Cost(True, search.list_lengths(result.reference_run.step_count)[-1])
    return Cost(False, result.shortest_run.step_count)


def get_step_times(results: Results, hardware: str) -> dict[str, dict[str, float]]:
    """Returns the seconds per step measured on `hardware`, by workload and method."""
    return {
        workload: {
            method: result.seconds_per_step[hardware]
            for method, result in row.items()
            if hardware in result.seconds_per_step
        }
        for workload, row in results.items()
    }
