"""Changes one constant at a time, on the random problems and on full batch.

The constants are traced, so each optimizer is compiled once for all rows.
"""

import argparse
import inspect
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import optax

import optax_fractional
from benchmarks.random_problems import runs
from benchmarks.workloads import cache
from benchmarks.workloads.full_batch import protocol, training
from examples.common.tables import format_table
from optax_fractional import _constants

FULL_BATCH_DIRECTORY = Path("results/full_batch")

type Values = dict[str, float]


class Study(NamedTuple):
    """`groups` names objects in `_constants`; other `changes` are keyword arguments."""

    baseline: str
    groups: tuple[str, ...]
    changes: Values


STUDIES = {
    "ap_fogdl_adam": Study(
        "adam",
        ("ADAM_BOUND", "ADAM_DIRECTION"),
        {
            "max_relative_step": 0.3,
            "shape_scale": 0.1,
            "magnitude_weight": 1e-6,
            "initial_scale_limit": 1e6,
            "max_scale_limit": 10,
            "growth_share": 0.9,
            "growth_rate": 0.03,
            "initial_warmup": 1,
            "fresh_warmup": 0,
            "max_fresh_dispersion": 1e9,
            "warmup_rate": 0.03,
            "slope_margin": -0.2,
            "min_slope_sum": 0,
            "damping_rate": 0,
            "overshoot_cosine": 0.02,
            "max_amplification": 1e9,
            "amplified_damping_rate": 0.15,
            "min_amplified_step": 0,
            "radial_weight": 0.3,
            "decay_steps": 1e9,
            "restart_slope": 1e9,
            "takeover_ratio": 0,
            "horizon_ratio": 1,
            "max_peak_ratio": 1e9,
            "peak_decay": 2.5,
            "min_evenness": 1,
            "unevenness_power": 0,
            "clip_ratio": 1e9,
            "moment_horizon_ratio": 1,
            "slow_decay": 0.9,
            "max_slow_ratio": 1e9,
            "b1": 0.9,
            "memory_weight": 0,
            "diffusion_decay": 0,
        },
    ),
    "ap_fogdl": Study(
        "sgd",
        ("SCALAR_BOUND", "SECANT"),
        {
            "probe_factor": 1,
            "max_curvature_ratio": 1e9,
            "floor_factor": 1,
            "max_noise": 0.01,
            "noise_growth": 2,
            "min_noise": 1e-3,
            "reference_decay": 0.5,
            "secant_alignment": 0,
            "max_step_ratio": 100,
            "lag_cosine": 0.003,
            "lag_factor": 1,
            "slope_margin": 0.1,
            "peak_decay": 0,
            "alpha": 0.5,
        },
    ),
}


def get_defaults(name: str) -> Values:
    study = STUDIES[name]
    parameters = inspect.signature(getattr(optax_fractional, name)).parameters
    values = {key: parameters[key].default for key in study.changes.keys() & parameters}
    for group in study.groups:
        values |= getattr(_constants, group)._asdict()
    return values


def create_optimizer(
    name: str, learning_rate: optax.ScalarOrSchedule, values: Values
) -> optax.GradientTransformation:
    arguments, configs = dict(values), {}
    for group in STUDIES[name].groups:
        config = getattr(_constants, group)
        configs[group] = config._make(map(arguments.pop, config._fields))
    with mock.patch.multiple(_constants, **configs):
        return getattr(optax_fractional, name)(learning_rate=learning_rate, **arguments)


def measure_full_batch(name: str, settings: list[Values]) -> list[float]:
    """Returns each setting's geometric mean of steps on the development problems."""

    def create_traced(learning_rate: Any) -> optax.GradientTransformation:
        return create_optimizer(name, 1.0, learning_rate)

    columns = []
    for problem in sorted(protocol.PROBLEMS.keys() - protocol.HELD_OUT_NAMES):
        protocol.load_records(problem, [], FULL_BATCH_DIRECTORY)
        path = FULL_BATCH_DIRECTORY / cache.BASELINE_RUNS_FILE
        target = cache.read_records(path, problem=problem)[-1]["target"]
        run = training.compile_optimizer(
            protocol.PROBLEMS[problem](), create_traced, settings[0]
        )
        costs = (protocol.compute_cost(run(x).losses, target) for x in settings)
        columns.append([cost.value for cost in costs])
    return [statistics.geometric_mean(row) for row in zip(*columns, strict=True)]


def format_study(name: str, seed: int) -> str:
    study, defaults = STUDIES[name], get_defaults(name)
    changes = [{key: float(value)} for key, value in study.changes.items()]
    settings = [defaults | change for change in [{}, *changes]]
    labels = [f"`{k}` {defaults[k]:g} → {v:g}" for k, v in study.changes.items()]

    def create_traced(
        schedule: optax.Schedule, values: Values
    ) -> optax.GradientTransformation:
        return create_optimizer(name, schedule, values)

    groups = runs.sample_groups(seed)
    baseline = runs.load_baseline_errors(study.baseline, seed)
    errors = (runs.compute_errors(create_traced, groups, x) for x in settings)
    columns = {
        f"`{name}`": ["defaults", *labels],
        "Failures (severe), error ratio": [
            str(runs.summarize_errors(x, baseline)) for x in errors
        ],
    }
    if "SECANT" in study.groups:
        steps = measure_full_batch(name, settings)
        columns["Full-batch steps"] = [f"{count:.0f}" for count in steps]
    return format_table(list(columns), list(zip(*columns.values(), strict=True)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablation")
    parser.add_argument("--optimizers", nargs="+", choices=STUDIES, default=[*STUDIES])
    parser.add_argument("--seed", type=int, default=runs.REPORT_SEED)
    arguments = parser.parse_args(argv)
    for name in arguments.optimizers:
        print(format_study(name, arguments.seed), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
