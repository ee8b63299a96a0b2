"""The stage that trains: each task's searches, in this process or in parallel ones."""

import contextlib
import math
import multiprocessing
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from tqdm import tqdm

from .methods import REFERENCE_METHOD
from .tasks import Task, TaskSearch, is_complete

# JAX is multithreaded, so it is not safe to fork.
CONTEXT = multiprocessing.get_context("spawn")


def run_task(task: Task, target_lock: contextlib.AbstractContextManager) -> None:
    """Completes `task`; `target_lock` is held until its workload's target is cached."""
    with contextlib.suppress(TimeoutError):
        search = TaskSearch(task, is_read_only=False)
        # This needs no target, so its compilation overlaps the reference's tuning.
        search.find_reference_run()
        with target_lock:
            pass
        search.run_all()


def run_tasks(tasks: list[Task], job_count: int, deadline: float) -> list[Task]:
    """Runs the incomplete `tasks` in order, and returns those whose process failed.

    The task of a workload's reference method must precede its other tasks.
    """
    pending = [task for task in tasks if not is_complete(task)]
    if job_count > 1:
        return run_in_processes(pending, job_count, deadline)
    for task in tqdm(pending, "Training", unit="task"):
        if time.time() < deadline:
            run_task(task, contextlib.nullcontext())
    return []


def get_timeout(deadline: float) -> float | None:
    """Returns the seconds until `deadline`, or None if that is infinite."""
    return None if math.isinf(deadline) else max(deadline - time.time(), 0)


def run_in_processes(tasks: list[Task], job_count: int, deadline: float) -> list[Task]:
    """Gives each task its own process, so that a crash affects no other task."""
    locks = {task.workload: CONTEXT.Lock() for task in tasks}
    pending, failed = list(tasks), []
    running: dict[int, tuple[Task, BaseProcess]] = {}
    with tqdm(desc="Training", total=len(tasks), unit="task") as progress:
        while (pending or running) and time.time() < deadline:
            while pending and len(running) < job_count:
                task = pending.pop(0)
                lock = locks[task.workload]
                if task.method == REFERENCE_METHOD:
                    lock.acquire()
                    lock = contextlib.nullcontext()
                process = CONTEXT.Process(
                    target=run_task, args=(task, lock), daemon=True
                )
                process.start()
                running[process.sentinel] = task, process
            for sentinel in wait(running, get_timeout(deadline)):
                task, process = running.pop(sentinel)
                process.join()
                if process.exitcode != 0 and time.time() < deadline:
                    failed.append(task)
                if task.method == REFERENCE_METHOD:
                    locks[task.workload].release()
                progress.update()
    for _, process in running.values():
        process.kill()
        process.join()
    return failed
