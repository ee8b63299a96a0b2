"""Each problem's target loss, and each method's steps to it."""

import functools
import math
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import optax

from benchmarks.problems import full_batch
from benchmarks.problems.problem import Problem
from examples.common.rate_search import find_best_exponent
from optax_fractional import ap_fogdl, ap_fogdl_adam, ap_fogdl_muon

from .. import cache
from ..speedups import Cost
from .training import Curves, OptimizerFactory, compile_optimizer, run_lbfgs

PROBLEMS = {
    create.__name__.removeprefix("make_"): create
    for create in full_batch.DEVELOPMENT + full_batch.HELD_OUT
}
HELD_OUT_NAMES = {name for name in PROBLEMS if PROBLEMS[name] in full_batch.HELD_OUT}
# These run at a learning rate of 1, with no schedule.
METHODS: dict[str, OptimizerFactory] = {
    "ap_fogdl": ap_fogdl,
    "ap_fogdl_adam": ap_fogdl_adam,
    "ap_fogdl_muon": ap_fogdl_muon,
    "ap_fogdl_riemann_liouville": functools.partial(
        ap_fogdl, derivative="riemann_liouville"
    ),
}

INITIAL_SGD_EXPONENT = -3
GAP_FRACTION = 1e-5
# This keeps a target above float32's rounding error of the loss.
RELATIVE_TARGET_MARGIN = 1e-6
# A seed that misses its target counts as this many times the step budget.
MISS_PENALTY = 2


def count_steps_to_target(losses: np.ndarray, target: Sequence[float]) -> np.ndarray:
    """Returns each seed's first step at or below its target, or infinity."""
    is_reached = losses <= np.array(target)[:, None]
    return np.where(is_reached.any(1), np.maximum(is_reached.argmax(1), 1), np.inf)


def compute_cost(losses: np.ndarray, target: Sequence[float]) -> Cost:
    """Returns the geometric mean over the seeds of the steps to the target."""
    steps = count_steps_to_target(losses, target)
    penalty = MISS_PENALTY * (losses.shape[1] - 1)
    mean = statistics.geometric_mean(np.minimum(steps, penalty).tolist())
    return Cost(math.inf in steps, mean)


def compute_target(sgd_losses: np.ndarray, lbfgs_losses: np.ndarray) -> list[float]:
    """Returns SGD's final loss, but at least `GAP_FRACTION` of the initial gap."""
    minimum = np.minimum(lbfgs_losses[:, -1], sgd_losses.min(1))
    floor = minimum + GAP_FRACTION * (sgd_losses[:, 0] - minimum)
    final = sgd_losses[:, -1]
    return np.maximum(final + RELATIVE_TARGET_MARGIN * abs(final), floor).tolist()


def run_baselines(problem: Problem) -> tuple[list[float], dict[str, Curves]]:
    """Returns each seed's target, and the curves of the baselines.

    SGD is tuned twice: for its final loss, which sets the target, and for its steps.
    """
    run_sgd = functools.cache(compile_optimizer(problem, optax.sgd))

    def compute_final_loss(exponent: int) -> float:
        return run_sgd(2.0**exponent).losses[:, -1].mean()

    exponent = find_best_exponent(compute_final_loss, INITIAL_SGD_EXPONENT)
    lbfgs = run_lbfgs(problem)
    target = compute_target(run_sgd(2.0**exponent).losses, lbfgs.losses)
    exponent = find_best_exponent(
        lambda exponent: compute_cost(run_sgd(2.0**exponent).losses, target), exponent
    )
    prodigy = compile_optimizer(problem, optax.contrib.prodigy)(1.0)
    return target, {"sgd": run_sgd(2.0**exponent), "prodigy": prodigy, "lbfgs": lbfgs}


def load_records(
    name: str, methods: Collection[str], output_directory: Path
) -> dict[str, cache.Record]:
    """Returns the records of `methods` and the baselines, and runs the missing ones."""
    problem = PROBLEMS[name]()

    def summarize_curves(curves: Curves, target: list[float]) -> cache.Record:
        cost = compute_cost(curves.losses, target)
        return {"cost": cost, "seconds_per_step": curves.seconds_per_step}

    baseline_path = output_directory / cache.BASELINE_RUNS_FILE
    if not cache.read_records(baseline_path, problem=name):
        target, curves = run_baselines(problem)
        runs = {method: summarize_curves(curves[method], target) for method in curves}
        cache.append_record(baseline_path, problem=name, target=target, runs=runs)
    baselines = cache.read_records(baseline_path, problem=name)[-1]

    path, records = output_directory / cache.FRACTIONAL_RUNS_FILE, {}
    for method in methods:
        fields = {"problem": name, "method": method, "target": baselines["target"]}
        if not cache.read_records(path, **fields):
            curves = compile_optimizer(problem, METHODS[method])(1.0)
            summary = summarize_curves(curves, baselines["target"])
            cache.append_record(path, **fields, **summary)
        records[method] = cache.read_records(path, **fields)[-1]
    hardware = {"hardware": baselines["hardware"]}
    return records | {key: run | hardware for key, run in baselines["runs"].items()}
