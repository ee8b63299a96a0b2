"""Counts each optimizer's failures against a baseline tuned for each problem."""

import argparse
from collections.abc import Sequence

import numpy as np

from examples.common.tables import format_table

from . import runs
from .optimizers import OPTIMIZERS


def print_failures(
    groups: list[runs.Group], errors: np.ndarray, baseline: np.ndarray
) -> None:
    descriptions = [
        f"{' '.join(group.family)} steps={group.step_count} {settings}"
        for group in groups
        for settings in group.settings
    ]
    for index in np.flatnonzero(errors > baseline + runs.FAILURE_MARGIN):
        print(f"{errors[index]:9.3g} {baseline[index]:<9.3g}", descriptions[index])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.random_problems", description=__doc__
    )
    parser.add_argument(
        "--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS)
    )
    parser.add_argument("--seed", type=int, default=runs.REPORT_SEED)
    parser.add_argument(
        "--list-failures",
        action="store_true",
        help="print each failure's error, the baseline's error and the problem",
    )
    arguments = parser.parse_args(argv)

    groups, rows = runs.sample_groups(arguments.seed), []
    for name in arguments.optimizers:
        make_optimizer, baseline_name = OPTIMIZERS[name]
        baseline = runs.load_baseline_errors(baseline_name, arguments.seed)
        errors = runs.compute_errors(make_optimizer, groups)
        if arguments.list_failures:
            print(name)
            print_failures(groups, errors, baseline)
        failures, severe, ratio = runs.summarize_errors(errors, baseline)
        rows.append([f"`{name}`", baseline_name, failures, severe, f"{ratio:.2f}"])
    header = ["Optimizer", "Baseline", "Failures", "Severe", "Error ÷ the baseline's"]
    print(format_table(header, [list(map(str, row)) for row in rows]))


if __name__ == "__main__":
    main()
