"""The results as Markdown tables and as JSON."""

import dataclasses
import json
import math
from typing import Any

from examples.common.tables import format_table

from . import speedups
from .definitions import WORKLOADS
from .methods import METHODS, REFERENCE_METHOD
from .results import Result, Results, get_step_cost, get_step_times

BASELINES = {
    "the better untuned peer": ["prodigy", "schedule_free"],
    "tuned AdamW": ["adamw"],
    "tuned Muon": ["muon"],
}
HELD_OUT_NAMES = {name for name in WORKLOADS if WORKLOADS[name].is_held_out}


def format_speedups(costs: speedups.Costs) -> str:
    """Has rows for this library's methods, and for each workload's recommended one."""
    extended_costs, labels = {}, ["recommended"]
    for name, row in costs.items():
        extended_costs[name] = dict(row)
        if (method := WORKLOADS[name].recommended_method) in row:
            labels.append(f"{method} where recommended")
            extended_costs[name] |= dict.fromkeys((labels[0], labels[-1]), row[method])
    labels += [name for name, method in METHODS.items() if not method.is_baseline]
    methods = list(dict.fromkeys(labels))
    return speedups.format_speedups(extended_costs, methods, BASELINES, HELD_OUT_NAMES)


def format_loss(result: Result) -> str:
    exponent, _, loss = result.reference_run
    return f"{loss:.4g}" + ("" if exponent is None else f" (2^{exponent})")


def format_conditions(results: Results) -> str:
    rows = []
    for name, row in results.items():
        if reference := row.get(REFERENCE_METHOD):
            hardware = {item for run in row.values() for item in run.training_hardware}
            rows.append(
                [
                    name,
                    WORKLOADS[name].recommended_method,
                    f"{reference.reference_run.loss:.4g}",
                    reference.seed_count,
                    ", ".join(sorted(hardware)),
                ]
            )
    header = ["Problem", "Recommended", "Target loss", "Seeds", "Steps and losses from"]
    return format_table(header, rows)


def format_report(results: Results, size: str) -> str:
    steps = {
        name: {method: get_step_cost(row[method]) for method in row}
        for name, row in results.items()
    }
    sections = {
        f"Workloads at the {size} size": format_conditions(results),
        "Steps to the target": speedups.format_grid(
            steps, speedups.format_steps, HELD_OUT_NAMES
        ),
        "Loss (and tuned rate) at the reference length": speedups.format_grid(
            results, format_loss, HELD_OUT_NAMES
        ),
        "Speedup in steps": format_speedups(steps),
    }
    complete = [result for row in results.values() for result in row.values()]
    for hardware in sorted({name for run in complete for name in run.seconds_per_step}):
        step_times = get_step_times(results, hardware)
        seconds = {
            name: {method: steps[name][method].scale(row[method]) for method in row}
            for name, row in step_times.items()
        }
        sections[f"Speedup in wall time, {hardware}"] = format_speedups(seconds)
        sections[f"Milliseconds per step, {hardware}"] = speedups.format_grid(
            step_times, speedups.format_milliseconds, HELD_OUT_NAMES
        )
    return speedups.format_sections(sections)


def format_json(results: Results, size: str) -> str:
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
    document = {"size": size, "workloads": workloads}
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
