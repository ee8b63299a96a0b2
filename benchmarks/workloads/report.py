"""The results as Markdown tables and as JSON."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from examples.common.tables import format_table

from .definitions import WORKLOADS
from .methods import METHODS
from .results import (
    Result,
    Results,
    Speedup,
    average_speedups,
    compute_speedup,
    get_cost,
)

NOT_MEASURED = "not run"


class Comparison(NamedTuple):
    """The least speedups that count as success; None sets no goal."""

    method: str
    baselines: tuple[str, ...]
    mean_step_goal: float | None = None
    worst_step_goal: float | None = None
    mean_time_goal: float | None = None


GOALS = (
    Comparison("ap_fogdl_muon", ("adamw",), 2.5, 1.0, 2.0),
    Comparison("ap_fogdl_muon", ("prodigy", "schedule_free"), 3.0, None, 2.0),
    Comparison("ap_fogdl_muon", ("muon",), 1.0, None, 1.0),
    Comparison("ap_fogdl_adam", ("adamw",), 1.5, 1 / 1.1, 1.4),
    Comparison("ap_fogdl_muon_constant", ("schedule_free",), 1.0),
    Comparison("ap_fogdl_adam_constant", ("schedule_free",), 1.0),
)
ABLATIONS = {
    "direction": Comparison("ap_fogdl_muon", ("ap_fogdl_adam",)),
    "rate": Comparison("ap_fogdl_adam_no_memory", ("adamw",)),
    "memory, Adam": Comparison("ap_fogdl_adam", ("ap_fogdl_adam_no_memory",)),
    "memory, Muon": Comparison("ap_fogdl_muon", ("ap_fogdl_muon_no_memory",)),
    "weight decay": Comparison("ap_fogdl_muon_weight_decay", ("ap_fogdl_muon",)),
    "α, Adam": Comparison("ap_fogdl_adam", ("ap_fogdl_adam_alpha_1",)),
    "α, Muon": Comparison("ap_fogdl_muon", ("ap_fogdl_muon_alpha_1",)),
}


def format_names(comparison: Comparison) -> list[str]:
    baselines = " or ".join(f"`{name}`" for name in comparison.baselines)
    return [f"`{comparison.method}`", baselines]


def format_speedup(speedup: Speedup) -> str:
    """Marks a bound: < if the method missed, > if the baseline did, ~ if both did."""
    marks = {(True, False): "<", (False, True): ">", (True, True): "~"}
    misses = speedup.method_miss_count > 0, speedup.baseline_miss_count > 0
    return f"{marks.get(misses, '')}{speedup.ratio:.2f}"


def summarize_comparison(
    results: Results, comparison: Comparison, hardware: str | None, *, is_held_out: bool
) -> str:
    """Returns the mean and the worst speedup on one split, and the verdict."""
    names = [name for name in WORKLOADS if WORKLOADS[name].is_held_out == is_held_out]
    speedups = [
        compute_speedup(
            results[name], comparison.method, comparison.baselines, hardware
        )
        for name in names
        if name in results
    ]
    speedups = [speedup for speedup in speedups if speedup is not None]
    if not speedups:
        return NOT_MEASURED
    mean, worst = average_speedups(speedups), min(speedups)
    notes = [f"{format_speedup(mean)} ({format_speedup(worst)})"]
    if mean.method_miss_count:
        notes.append(f"misses: {mean.method_miss_count}")

    mean_goal = comparison.mean_time_goal if hardware else comparison.mean_step_goal
    worst_goal = None if hardware else comparison.worst_step_goal
    if len(speedups) < len(names):
        notes.append(f"{len(speedups)} of {len(names)} workloads")
    elif mean_goal is not None:
        is_met = (
            not mean.method_miss_count
            and round(mean.ratio, 9) >= mean_goal
            and worst.ratio >= (worst_goal or 0)
        )
        notes.append("met" if is_met else "not met")
    return "; ".join(notes)


def summarize_splits(
    results: Results, comparison: Comparison, hardware: str | None
) -> list[str]:
    return [
        summarize_comparison(results, comparison, hardware, is_held_out=is_held_out)
        for is_held_out in (False, True)
    ]


def format_goals(results: Results, hardware: str | None) -> str:
    rows = []
    for comparison in GOALS:
        goal = comparison.mean_time_goal if hardware else comparison.mean_step_goal
        if goal is None:
            continue
        cell = f"{goal:g}"
        if not hardware and comparison.worst_step_goal:
            cell += f" ({comparison.worst_step_goal:.2g})"
        summaries = summarize_splits(results, comparison, hardware)
        rows.append([*format_names(comparison), cell, *summaries])
    return format_table(["Method", "Against", "Goal", "Development", "Held out"], rows)


def format_ablations(results: Results) -> str:
    rows = [
        [name, *format_names(comparison), *summarize_splits(results, comparison, None)]
        for name, comparison in ABLATIONS.items()
    ]
    header = ["Component", "Method", "Against", "Development", "Held out"]
    return format_table(header, rows)


def format_grid(results: Results, format_cell: Callable[[Result], str]) -> str:
    """Returns a table with one row for each method that has a measured cell."""
    header = [name + "*" * WORKLOADS[name].is_held_out for name in results]
    rows = []
    for method in METHODS:
        cells = [
            format_cell(by_method[method]) if method in by_method else NOT_MEASURED
            for by_method in results.values()
        ]
        if set(cells) != {NOT_MEASURED}:
            rows.append([f"`{method}`", *cells])
    return format_table(["Method", *header], rows)


def format_steps(result: Result) -> str:
    cost = get_cost(result, None)
    return f"miss (>{cost.value})" if cost.is_miss else str(cost.value)


def format_loss(result: Result) -> str:
    exponent, _, loss = result.reference_run
    return f"{loss:.4g}" + ("" if exponent is None else f" (2^{exponent})")


def format_step_times(results: Results, hardware: str) -> str:
    def format_cell(result: Result) -> str:
        seconds = result.seconds_per_step.get(hardware)
        return NOT_MEASURED if seconds is None else f"{1000 * seconds:.4g}"

    return format_grid(results, format_cell)


def format_report(results: Results, size: str, seed_count: int) -> str:
    complete = [result for row in results.values() for result in row.values()]
    trained_on = {name for result in complete for name in result.training_hardware}
    timed_on = {name for result in complete for name in result.seconds_per_step}
    sections = {
        "Speedup in steps": format_goals(results, None),
        "Speedup in steps by component": format_ablations(results),
        "Steps to the target": format_grid(results, format_steps),
        "Loss (and tuned rate) at the reference length": format_grid(
            results, format_loss
        ),
    }
    for hardware in sorted(timed_on):
        sections[f"Speedup in wall time, {hardware}"] = format_goals(results, hardware)
        sections[f"Milliseconds per step, {hardware}"] = format_step_times(
            results, hardware
        )
    introduction = (
        f"Size: {size}. Seeds: {seed_count}. "
        f"Steps and losses from: {', '.join(sorted(trained_on)) or NOT_MEASURED}.\n"
        "A speedup is a geometric mean, with the worst workload in parentheses.\n"
        "It is marked < if the method missed a target, > if the baseline did, and ~ if "
        "both did.\nHeld-out workloads are marked *."
    )
    tables = (f"### {title}\n\n{table}" for title, table in sections.items())
    return "\n\n".join([introduction, *tables]) + "\n"


def format_json(results: Results, size: str, seed_count: int) -> str:
    """Returns strict JSON, in which a loss that is not finite is null."""

    def convert_result(result: Result) -> dict[str, Any]:
        reference, shortest = result.reference_run, result.shortest_run
        loss = reference.loss if math.isfinite(reference.loss) else None
        return dataclasses.asdict(result) | {
            "reference_run": reference._asdict() | {"loss": loss},
            "shortest_run": shortest and shortest._asdict(),
        }

    workloads = {
        name: {
            "is_held_out": WORKLOADS[name].is_held_out,
            "methods": {method: convert_result(row[method]) for method in row},
        }
        for name, row in results.items()
    }
    document = {"size": size, "seed_count": seed_count, "workloads": workloads}
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
