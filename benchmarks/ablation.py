"""What the order, the direction's settings and each constant of the rates contribute.

python -m benchmarks.ablation [--optimizers NAME ...] [--problems NAME ...]
    [--settings NAME ...]
"""

import argparse
import dataclasses
import functools
import inspect
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optax
from scipy import stats
from tqdm import tqdm

import optax_fractional
from benchmarks.convergence import SEEDS
from benchmarks.harness import training, tuning
from benchmarks.harness.formatting import format_number
from benchmarks.problems.registry import PROBLEMS
from examples.common.tables import format_table
from optax_fractional._derivatives import DELTA, Derivative
from optax_fractional._directions.adam import scale_by_adam_with_memory
from optax_fractional._rates.bound import BoundConfig
from optax_fractional._rates.leaf_rate import LeafRateConfig
from optax_fractional._rates.secant_rate import SecantRateConfig
from optax_fractional._transforms.scalar_rate import scale_by_scalar_rate
from optax_fractional._transforms.wrapper import wrap_with_leaf_rate

type Settings = dict[str, Any]

# The development problems that run fastest.
PROBLEM_NAMES = [
    "least_squares",
    "logistic",
    "rosenbrock",
    "sigmoid_network",
    "interpolating_mlp",
    "unscaled_targets",
]
SHARED_CHANGES = {
    "alpha": [0.5, 0.9, 0.95, 1.0],
    "min_scale": [0.1],
    "initial_gain": [1.0],
    "vote_step": [0.05],
    "vote_margin": [0.01],
    "min_evidence": [0.0],
    "overshoot_cosine": [1.0],
    "decay_steps": [1e4],
    "horizon_ratio": [1.0],
    "min_averaging_weight": [0.003],
    "max_growth": [4.0],
    "max_peak_ratio": [1e9],
    "max_relative_step": [0.02, 0.5],
    "decay_power": [0.0],
}
CHANGES = {
    "ap_fogdl": SHARED_CHANGES
    | {
        "alpha": [0.5, 0.9, 0.95, 0.98, 1.0],
        "amplification": [1.0],
        "noise_growth": [2.0],
        "min_noise": [1e-3],
        "noise_power": [1.0],
        "calibration_steps": [0],
        "noise_threshold": [1.0],
        "violation_power": [1.0],
        "min_fraction": [0.01],
        "min_relative_limit": [0.1],
        "secant_alignment": [0.0],
    },
    "ap_fogdl_adam": SHARED_CHANGES
    | {"shrinkage_weight": [0.0], "memory_weight": [0.0]},
}


def _list_defaults(optimizer: str) -> Settings:
    """Returns the default of each setting that `CHANGES` varies."""
    config = SecantRateConfig() if optimizer == "ap_fogdl" else LeafRateConfig()
    parameters = inspect.signature(getattr(optax_fractional, optimizer)).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return defaults | vars(config) | vars(config.bound)


def _make_config(config_type: Callable, settings: Settings) -> Any:
    fields = dataclasses.fields(config_type)
    return config_type(**{field.name: settings[field.name] for field in fields})


def _make_optimizer(
    optimizer: str, learning_rate: Settings
) -> optax.GradientTransformation:
    """The settings arrive as the traced `learning_rate`, so they compile once."""
    settings = _list_defaults(optimizer) | learning_rate
    settings["bound"] = _make_config(BoundConfig, settings)
    derivative = Derivative("caputo", settings["alpha"], DELTA)
    options = {
        name: settings[name]
        for name in ("learning_rate", "weight_decay", "weight_decay_mask", "axis_name")
    }
    if optimizer == "ap_fogdl":
        config = _make_config(SecantRateConfig, settings)
        amplification = settings["amplification"]
        return scale_by_scalar_rate(
            config, derivative, sign=-1, amplification=amplification, **options
        )
    names = inspect.signature(scale_by_adam_with_memory).parameters
    direction = scale_by_adam_with_memory(**{name: settings[name] for name in names})
    config = _make_config(LeafRateConfig, settings | {"is_direction_normalized": True})
    return wrap_with_leaf_rate(config, direction, derivative, **options)


def _score_variants(
    optimizer: str, name: str, variants: Sequence[Settings]
) -> tuple[bool, np.ndarray]:
    """Returns whether the problem has minibatches, and each variant's score."""
    problem = PROBLEMS[name][0]()
    method = training.Method(functools.partial(_make_optimizer, optimizer))
    runs = list(map(training.make_loss_evaluator(problem, method, SEEDS), variants))
    if problem.batch_size:
        return True, np.array([losses[:, -1].mean() for losses in runs])
    target, _ = tuning.load_tuning(name, problem, SEEDS)
    steps = training.get_recorded_steps(problem)
    counts = [tuning.count_steps_to_target(losses, steps, target) for losses in runs]
    return False, stats.gmean(np.minimum(counts, 2 * problem.steps), axis=1)


def run_ablation(
    optimizer: str, problems: Sequence[str], changes: dict[str, list[float]]
) -> str:
    """Returns a table with one row for each changed value."""
    all_defaults = _list_defaults(optimizer)
    defaults = {name: float(all_defaults[name]) for name in changes}
    cases = [(name, float(value)) for name in changes for value in changes[name]]
    variants = [defaults, *(defaults | {name: value} for name, value in cases)]
    ratios: dict[bool, list[np.ndarray]] = {False: [], True: []}
    for name in tqdm(problems, optimizer, disable=None):
        is_minibatch, scores = _score_variants(optimizer, name, variants)
        ratios[is_minibatch].append(scores[1:] / scores[0])

    def format_cell(column: list[np.ndarray], index: int) -> str:
        values = [row[index] for row in column]
        if not values:
            return ""
        return f"{format_number(stats.gmean(values))} ({format_number(max(values))})"

    rows = (
        [
            f"`{name}` {defaults[name]:g} → {value:g}",
            *(format_cell(column, index) for column in ratios.values()),
        ]
        for index, (name, value) in enumerate(cases)
    )
    return format_table([f"`{optimizer}`", "full-batch steps", "minibatch loss"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=CHANGES, default=CHANGES)
    parser.add_argument(
        "--problems", nargs="+", choices=PROBLEMS, default=PROBLEM_NAMES
    )
    parser.add_argument("--settings", nargs="+", help="default: vary all settings")
    parser.add_argument("--output", type=pathlib.Path, default="results")
    args = parser.parse_args(argv)
    for optimizer in args.optimizers:
        if not set(args.settings or ()) <= CHANGES[optimizer].keys():
            parser.error(
                f"--settings of {optimizer} must be among {list(CHANGES[optimizer])}; "
                f"got {args.settings}"
            )
    args.output.mkdir(parents=True, exist_ok=True)
    for optimizer in args.optimizers:
        names = args.settings or CHANGES[optimizer]
        changes = {name: CHANGES[optimizer][name] for name in names}
        text = run_ablation(optimizer, args.problems, changes)
        (args.output / f"ablation_{optimizer}.md").write_text(text)
        print(text)


if __name__ == "__main__":
    main()
