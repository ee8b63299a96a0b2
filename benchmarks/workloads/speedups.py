"""Costs of reaching a target, and their ratios between methods, as tables."""

import statistics
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Self

from examples.common.tables import format_table

NOT_MEASURED = "not run"
SPEEDUP_LEGEND = (
    "A speedup is the baseline's cost ÷ the method's: the geometric mean over n "
    "problems,\nwith the worst in parentheses. It is marked < if the method missed a "
    "target, > if the\nbaseline did, and ~ if both did. Held-out problems are marked *."
)


class Cost(NamedTuple):
    """Steps or seconds to the target; for a miss, the cost that the miss counts as."""

    is_miss: bool
    value: float

    def scale(self, factor: float) -> Self:
        return self._replace(value=factor * self.value)


# By problem, then by method. An unmeasured pair has no entry.
Costs = dict[str, dict[str, Cost]]


class Speedup(NamedTuple):
    """A baseline's cost ÷ a method's; a miss on either side makes it a bound."""

    ratio: float
    method_miss_count: int
    baseline_miss_count: int


def compute_speedup(
    costs: dict[str, Cost], method: str, baselines: Sequence[str]
) -> Speedup:
    """Compares `method` with the cheapest of `baselines` that reaches the target."""
    cost, baseline_cost = costs[method], min(costs[name] for name in baselines)
    ratio = baseline_cost.value / cost.value
    return Speedup(ratio, int(cost.is_miss), int(baseline_cost.is_miss))


def average_speedups(speedups: list[Speedup]) -> Speedup:
    """Returns the geometric mean of the ratios, and the total counts of misses."""
    ratios, method_misses, baseline_misses = zip(*speedups, strict=True)
    mean = statistics.geometric_mean(ratios)
    return Speedup(mean, sum(method_misses), sum(baseline_misses))


def format_speedup(speedup: Speedup) -> str:
    marks = {(True, False): "<", (False, True): ">", (True, True): "~"}
    misses = speedup.method_miss_count > 0, speedup.baseline_miss_count > 0
    return f"{marks.get(misses, '')}{speedup.ratio:.2f}"


def summarize_speedups(costs: Costs, method: str, baselines: Sequence[str]) -> str:
    """Returns the mean and the worst speedup on the problems that have all costs."""
    speedups = [
        compute_speedup(by_method, method, baselines)
        for by_method in costs.values()
        if by_method.keys() >= {method, *baselines}
    ]
    if not speedups:
        return NOT_MEASURED
    mean, worst = average_speedups(speedups), min(speedups)
    summary = f"{format_speedup(mean)} ({format_speedup(worst)}), n = {len(speedups)}"
    if mean.method_miss_count:
        summary += f", {mean.method_miss_count} missed"
    return summary


def format_speedups(
    costs: Costs,
    methods: Sequence[str],
    baselines: dict[str, Sequence[str]],
    held_out_names: Collection[str],
) -> str:
    """Returns a table of each of `methods` against each group of `baselines`."""
    development = {name: costs[name] for name in costs if name not in held_out_names}
    held_out = {name: costs[name] for name in costs if name in held_out_names}
    rows = []
    for method in methods:
        for label, names in baselines.items():
            cells = [
                summarize_speedups(split, method, names)
                for split in (development, held_out)
            ]
            if set(cells) != {NOT_MEASURED}:
                rows.append([method, label, *cells])
    return format_table(["Method", "Against", "Development", "Held out"], rows)


def format_grid[Value](
    values: dict[str, dict[str, Value]],
    format_cell: Callable[[Value], str],
    held_out_names: Collection[str],
) -> str:
    """Returns a table with one row for each problem and one column for each method."""
    columns = list(dict.fromkeys(name for row in values.values() for name in row))
    rows = [
        [
            problem + "*" * (problem in held_out_names),
            *(format_cell(row[c]) if c in row else NOT_MEASURED for c in columns),
        ]
        for problem, row in values.items()
    ]
    return format_table(["Problem", *columns], rows)


def format_steps(cost: Cost) -> str:
    return f"{cost.value:,.0f}" + " (miss)" * cost.is_miss


def format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.4g}"


def format_sections(sections: dict[str, str]) -> str:
    tables = (f"### {title}\n\n{table}" for title, table in sections.items())
    return "\n\n".join([SPEEDUP_LEGEND, *tables]) + "\n"
