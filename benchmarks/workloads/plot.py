"""The final validation loss against the wall time of the whole run."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from .definitions import WORKLOADS
from .methods import METHODS, REFERENCE_METHOD
from .results import Results, get_step_times

COLUMN_COUNT = 3
# A panel whose losses span a larger ratio has a logarithmic axis.
MAX_LINEAR_LOSS_RATIO = 10


def draw_losses(results: Results, hardware: str) -> Figure:
    """Draws one panel for each workload, with one point for each run length tried.

    Raises:
        ValueError: If a workload's reference method has no step time on `hardware`.
    """
    step_times = get_step_times(results, hardware)
    if missing := [
        name for name in results if REFERENCE_METHOD not in step_times[name]
    ]:
        raise ValueError(
            f"no complete runs with step times on {hardware!r} for {', '.join(missing)}"
            "; run the stages `train` and `time`, or change --workloads or --hardware"
        )
    column_count = min(len(results), COLUMN_COUNT)
    row_count = math.ceil(len(results) / column_count)
    figure = Figure((3.4 * column_count + 2, 3 * row_count), layout="constrained")
    lines = {}
    for index, (workload, by_method) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, index)
        target = by_method[REFERENCE_METHOD].reference_run.loss
        lines["target"] = axes.axhline(target, color="black", linestyle=":")
        for name, seconds in step_times[workload].items():
            method, losses = METHODS[name], by_method[name].losses
            (lines[name + ", tuned" * method.is_tuned],) = axes.plot(
                [seconds * step_count for step_count in losses],
                list(losses.values()),
                f"C{list(METHODS).index(name)}.{'--' if method.is_baseline else '-'}",
            )
        lowest_loss, highest_loss = axes.dataLim.intervaly
        is_linear = highest_loss < MAX_LINEAR_LOSS_RATIO * lowest_loss
        axes.set(
            title=workload + " (held out)" * WORKLOADS[workload].is_held_out,
            xscale="log",
            yscale="linear" if is_linear else "log",
        )
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    figure.supxlabel(f"Seconds of the whole run, {hardware}")
    figure.supylabel("Final validation loss")
    figure.legend(lines.values(), lines.keys(), loc="outside right center")
    return figure
