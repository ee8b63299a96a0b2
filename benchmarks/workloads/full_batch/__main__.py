"""Steps and wall time to tuned SGD's training loss, on full-batch problems."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from .. import cache, speedups
from .protocol import HELD_OUT_NAMES, METHODS, PROBLEMS, load_records
from .training import SEED_COUNT

BASELINES = {"tuned SGD": ["sgd"], "Prodigy": ["prodigy"], "L-BFGS": ["lbfgs"]}


def format_report(records: dict[str, dict[str, cache.Record]]) -> str:
    """`records` is indexed by problem, then by method."""
    steps: speedups.Costs = {name: {} for name in records}
    seconds: speedups.Costs = {name: {} for name in records}
    for name, row in records.items():
        for method, record in row.items():
            cost = steps[name][method] = speedups.Cost(*record["cost"])
            seconds[name][method] = cost.scale(record["seconds_per_step"])
    hardware = {run["hardware"] for row in records.values() for run in row.values()}
    comparison = list(METHODS), BASELINES, HELD_OUT_NAMES
    return speedups.format_sections(
        {
            "Speedup in steps": speedups.format_speedups(steps, *comparison),
            f"Speedup in wall time, {', '.join(sorted(hardware))}": (
                speedups.format_speedups(seconds, *comparison)
            ),
            f"Steps to the target, geometric mean of {SEED_COUNT} seeds": (
                speedups.format_grid(steps, speedups.format_steps, HELD_OUT_NAMES)
            ),
        }
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.workloads.full_batch", description=__doc__
    )
    for option, names in [("--problems", list(PROBLEMS)), ("--methods", list(METHODS))]:
        parser.add_argument(
            option,
            nargs="+",
            choices=names,
            default=names,
            metavar="NAME",
            help="any subset of %(choices)s",
        )
    parser.add_argument(
        "--output-directory",
        type=Path,
        default=Path("results/full_batch"),
        help="cache and report (default: %(default)s)",
    )
    arguments = parser.parse_args(argv)
    report = format_report(
        {
            name: load_records(name, arguments.methods, arguments.output_directory)
            for name in tqdm(arguments.problems, "Training", unit="problem")
        }
    )
    (arguments.output_directory / "report.md").write_text(report, encoding="utf-8")
    print(report)


if __name__ == "__main__":
    main()
