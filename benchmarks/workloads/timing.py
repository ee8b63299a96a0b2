"""The stage that measures seconds per step: one seed, and one workload at a time."""

import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks.timing import time_interleaved

from . import cache
from .definitions import WORKLOADS
from .methods import METHODS
from .tasks import Task
from .training import Trainer

MIN_SAMPLE_SECONDS = 0.3


def get_timings_path(task: Task) -> Path:
    return task.settings.output_directory / cache.TIMINGS_FILE


def read_timings(task: Task) -> dict[str, float]:
    """Returns the seconds per step of `task`, by hardware."""
    records = cache.read_records(get_timings_path(task), **task.fields)
    return {record["hardware"]: record["seconds_per_step"] for record in records}


def run_steps(task: Task, trainer: Trainer, step_count: int) -> None:
    rate = 2.0 ** WORKLOADS[task.workload].get_rate_exponent(task.settings.size)
    jax.block_until_ready(trainer.train_seeds(rate, step_count))


def find_sample_length(task: Task, trainer: Trainer) -> int:
    """Returns a power of two of steps that take at least `MIN_SAMPLE_SECONDS`."""
    step_count, seconds = 1, 0.0
    while seconds < MIN_SAMPLE_SECONDS:
        step_count, start_time = 2 * step_count, time.perf_counter()
        run_steps(task, trainer, step_count)
        seconds = time.perf_counter() - start_time
    return step_count


def time_workload(tasks: list[Task]) -> None:
    """Records each task's time per step, net of the time of a run of one step."""
    # The trainers share one copy of the data, which includes any pretrained weights.
    problem = tasks[0].create_problem()
    problem = problem._replace(data=jax.device_put(problem.data))
    trainers = {
        task: Trainer(problem, METHODS[task.method], 1, is_vectorized=False)
        for task in tasks
    }
    # XLA releases the GIL, so the first calls compile in parallel.
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        list(executor.map(lambda task: run_steps(task, trainers[task], 1), tasks))
    step_count = find_sample_length(tasks[0], trainers[tasks[0]])
    times = time_interleaved(
        {
            (task, count): functools.partial(run_steps, task, trainer, count)
            for task, trainer in trainers.items()
            for count in (1, 1 + step_count)
        }
    )
    for task in tasks:
        seconds = (times[task, 1 + step_count] - times[task, 1]) / step_count
        path = get_timings_path(task)
        cache.append_record(path, **task.fields, seconds_per_step=seconds)


def time_tasks(tasks: list[Task], deadline: float) -> None:
    """Times all `tasks` of each workload that lacks a time on this hardware."""
    hardware = cache.describe_hardware()
    pending = (task.workload for task in tasks if hardware not in read_timings(task))
    for workload in tqdm(dict.fromkeys(pending), "Timing", unit="workload"):
        if time.time() < deadline:
            time_workload([task for task in tasks if task.workload == workload])
