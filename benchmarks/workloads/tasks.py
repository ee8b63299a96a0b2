"""One method on one workload: its searches, computed or replayed from the cache."""

import dataclasses
import functools
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from . import cache, search
from .data import DataSource
from .definitions import WORKLOADS
from .methods import METHODS, REFERENCE_METHOD
from .training import Trainer
from .workload import Problem


class MissingRunError(LookupError):
    """A search needs a run that is not in the cache."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that all tasks of a command share.

    Attributes:
        is_vectorized: Whether seeds run under `jax.vmap`; None means on accelerators,
            except at the large size.
        deadline: The value of `time.time()` after which no run starts.
        has_curves: Whether a task includes the shorter runs that fill the plot.
    """

    size: str
    seed_count: int
    source: DataSource
    output_directory: Path
    is_vectorized: bool | None
    deadline: float
    has_curves: bool = False


@dataclasses.dataclass(frozen=True)
class Task:
    settings: Settings
    workload: str
    method: str

    def __str__(self) -> str:
        return f"{self.workload}/{self.method}"

    @property
    def fields(self) -> dict[str, Any]:
        """The fields that identify this task's records."""
        size = self.settings.size
        return {"size": size, "workload": self.workload, "method": self.method}

    @property
    def runs_path(self) -> Path:
        is_baseline = METHODS[self.method].is_baseline
        name = cache.BASELINE_RUNS_FILE if is_baseline else cache.FRACTIONAL_RUNS_FILE
        return self.settings.output_directory / name

    @property
    def reference_length(self) -> int:
        return WORKLOADS[self.workload].get_step_count(self.settings.size)

    def create_problem(self) -> Problem:
        size, source = self.settings.size, self.settings.source
        return WORKLOADS[self.workload].create_problem(size, source)

    def read_runs(self) -> list[cache.Record]:
        seed_count = self.settings.seed_count
        return cache.read_records(self.runs_path, **self.fields, seed_count=seed_count)


class TaskSearch:
    """Runs the searches of `task` on its cached runs, and trains the missing ones.

    With `is_read_only`, a missing run raises `MissingRunError`.
    """

    def __init__(self, task: Task, *, is_read_only: bool) -> None:
        self._task = task
        self._is_read_only = is_read_only
        self._losses = {
            (record["rate_exponent"], record["step_count"]): record["losses"]
            for record in task.read_runs()
        }

    def find_reference_run(self) -> search.Run:
        """Returns the method's best run of the reference length."""
        task, exponent = self._task, None
        if METHODS[task.method].is_tuned:
            exponent = WORKLOADS[task.workload].get_rate_exponent(task.settings.size)
        return search.tune_rate(self._compute_loss, exponent, task.reference_length)

    def find_shortest_run(self) -> search.Run | None:
        """Returns None for a miss. The reference method's grid must be in the cache."""
        reference_task = dataclasses.replace(self._task, method=REFERENCE_METHOD)
        run = self.find_reference_run()
        target = TaskSearch(reference_task, is_read_only=True).find_reference_run().loss
        return search.find_shortest_run(self._compute_loss, run, target)

    def run_all(self) -> None:
        """Runs every search of the task."""
        self.find_shortest_run()
        if self._task.settings.has_curves:
            search.tune_curve(self._compute_loss, self.find_reference_run())

    @functools.cached_property
    def _trainer(self) -> Trainer:
        settings = self._task.settings
        is_vectorized = settings.is_vectorized
        if is_vectorized is None:
            is_vectorized = jax.default_backend() != "cpu" and settings.size != "large"
        problem, method = self._task.create_problem(), METHODS[self._task.method]
        return Trainer(
            problem, method, settings.seed_count, is_vectorized=is_vectorized
        )

    def _compute_loss(self, exponent: int | None, step_count: int) -> float:
        if (exponent, step_count) not in self._losses:
            self._losses[exponent, step_count] = self._train(exponent, step_count)
        return statistics.fmean(self._losses[exponent, step_count])

    def _train(self, exponent: int | None, step_count: int) -> list[float]:
        task = self._task
        description = f"{task}, {step_count} steps"
        if exponent is not None:
            description += f", rate 2^{exponent}"
        if self._is_read_only:
            raise MissingRunError(f"{task.runs_path} has no run of {description}")
        if time.time() >= task.settings.deadline:
            raise TimeoutError(f"timeout before {description}")

        losses = self._trainer.compute_losses(2.0 ** (exponent or 0), step_count)
        cache.append_record(
            task.runs_path,
            **task.fields,
            seed_count=task.settings.seed_count,
            rate_exponent=exponent,
            step_count=step_count,
            losses=losses,
        )
        tqdm.write(f"{description}: loss {statistics.fmean(losses):.5g}", sys.stderr)
        return losses


def is_complete(task: Task) -> bool:
    try:
        TaskSearch(task, is_read_only=True).run_all()
    except MissingRunError:
        return False
    return True
