"""Steps and wall time to tuned AdamW's validation loss, on Flax workloads."""

import argparse
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from examples.common.arguments import parse_plot_path, parse_positive_integer

from . import cache
from .data import DataSource
from .definitions import WORKLOADS
from .methods import METHODS, REFERENCE_METHOD
from .report import format_json, format_report
from .results import collect_results
from .runner import run_tasks
from .tasks import Settings, Task, is_complete
from .timing import time_tasks
from .workload import SIZES

STAGES = ("train", "time", "report")
OUTPUT_DIRECTORY = Path("results/workloads")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.workloads",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--size", choices=SIZES, default="small", help="quick uses generated data")
    for option, names in [
        ("--workloads", WORKLOADS),
        ("--methods", METHODS),
        ("--stages", STAGES),
    ]:
        choices = list(names)
        add(
            option,
            nargs="+",
            choices=choices,
            default=choices,
            metavar="NAME",
            help="any subset",
        )
    add(
        "--exclude",
        nargs="+",
        choices=list(WORKLOADS),
        default=[],
        metavar="NAME",
        help="workloads to omit",
    )
    add(
        "--seeds",
        type=parse_positive_integer,
        default=3,
        help="seeds per run; the report falls back to fewer, for each workload",
    )
    add(
        "--jobs",
        type=parse_positive_integer,
        default=1,
        help="processes that train at once",
    )
    add(
        "--timeout",
        type=float,
        default=math.inf,
        help="seconds until training and timing stop",
    )
    add(
        "--vectorize",
        action=argparse.BooleanOptionalAction,
        help="run the seeds under vmap; if unset, on accelerators below the large size",
    )
    add(
        "--output-directory",
        type=Path,
        default=OUTPUT_DIRECTORY,
        help="cache and reports",
    )
    add(
        "--data-directory",
        type=Path,
        default=OUTPUT_DIRECTORY / "data",
        help="prepared data",
    )
    add("--model-directory", type=Path, help="a copy of MiniLM; if unset, download it")
    add("--gpt2-directory", type=Path, help="a copy of DistilGPT2; likewise")
    add(
        "--plot",
        type=parse_plot_path,
        metavar="FILE",
        help="also draw the final validation loss against wall time",
    )
    add(
        "--curves",
        action="store_true",
        help="also train for 1/2, 1/4 and 1/8 of the reference length, for --plot",
    )
    add("--hardware", help="whose step times --plot uses; if unset, this machine's")
    arguments = parser.parse_args(argv)
    if set(arguments.workloads) <= set(arguments.exclude):
        parser.error(f"--exclude omits all of --workloads: {arguments.workloads}")
    return arguments


def write_reports(tasks: list[Task], settings: Settings) -> None:
    results, size = collect_results(tasks), settings.size
    report = format_report(results, size)
    settings.output_directory.mkdir(parents=True, exist_ok=True)
    path = settings.output_directory / size
    path.with_suffix(".md").write_text(report, encoding="utf-8")
    path.with_suffix(".json").write_text(format_json(results, size))
    print(report)


def save_plot(tasks: list[Task], path: Path, hardware: str) -> None:
    # Each training job imports this module, and needs no Matplotlib.
    from .plot import draw_losses

    try:
        figure = draw_losses(collect_results(tasks), hardware)
    except ValueError as error:
        sys.exit(f"Cannot draw {path}: {error}")
    figure.savefig(path, dpi=90)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    settings = Settings(
        size=arguments.size,
        seed_count=arguments.seeds,
        source=DataSource(
            arguments.data_directory,
            arguments.model_directory,
            is_generated=arguments.size == "quick",
            gpt2_directory=arguments.gpt2_directory,
        ),
        output_directory=arguments.output_directory,
        is_vectorized=arguments.vectorize,
        deadline=time.time() + arguments.timeout,
        has_curves=arguments.curves,
    )
    tasks = [
        Task(settings, workload, method)
        for method in METHODS
        for workload in dict.fromkeys(arguments.workloads)
        if method in (REFERENCE_METHOD, *arguments.methods)
        and workload not in arguments.exclude
    ]
    if arguments.jobs > 1:
        # By default, the first process would reserve 75% of the GPU's memory.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    failed = []
    if "train" in arguments.stages:
        failed += run_tasks(tasks, arguments.jobs, settings.deadline)
        if incomplete_count := sum(not is_complete(task) for task in tasks):
            print(
                f"{incomplete_count} of {len(tasks)} tasks are incomplete; "
                "repeat the command to resume.",
                file=sys.stderr,
            )
    if "time" in arguments.stages:
        timed = [task for task in tasks if METHODS[task.method].is_timed]
        time_tasks(timed, settings.deadline)
    if "report" in arguments.stages:
        write_reports(tasks, settings)
    if arguments.plot:
        hardware = arguments.hardware or cache.describe_hardware()
        save_plot(tasks, arguments.plot, hardware)
    if failed:
        sys.exit(f"These tasks failed: {', '.join(map(str, failed))}")


if __name__ == "__main__":
    main()
