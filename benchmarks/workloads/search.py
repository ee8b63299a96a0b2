"""The searches for the best rate and the shortest run, as pure functions."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

from examples.common.rate_search import find_best_exponent

# Maps the rate's base-2 exponent (None if untuned) and the run length to the loss.
LossFunction = Callable[[int | None, int], float]

LENGTHS_PER_DOUBLING = 4
MIN_LENGTH_EXPONENT = -4
MAX_LENGTH_EXPONENT = 1
CURVE_LENGTH_FRACTIONS = (1 / 2, 1 / 4, 1 / 8)


class Run(NamedTuple):
    """A run's settings, and its mean validation loss over the seeds."""

    rate_exponent: int | None
    step_count: int
    loss: float


def list_lengths(reference_length: int) -> list[int]:
    """Returns geometrically spaced lengths from 1/16 to 2 times `reference_length`."""
    indices = range(
        MIN_LENGTH_EXPONENT * LENGTHS_PER_DOUBLING,
        MAX_LENGTH_EXPONENT * LENGTHS_PER_DOUBLING + 1,
    )
    factors = (2 ** (index / LENGTHS_PER_DOUBLING) for index in indices)
    return sorted({math.ceil(reference_length * factor) for factor in factors})


def tune_rate(compute_loss: LossFunction, exponent: int | None, length: int) -> Run:
    """Returns the best run of `length` steps, on a grid that grows from `exponent`."""
    if exponent is not None:
        exponent = find_best_exponent(
            lambda candidate: compute_loss(candidate, length), exponent, margin=1
        )
    return Run(exponent, length, compute_loss(exponent, length))


def tune_curve(compute_loss: LossFunction, reference: Run) -> list[Run]:
    """Returns `reference`, and the best run at each of `CURVE_LENGTH_FRACTIONS`."""
    runs = [reference]
    for fraction in CURVE_LENGTH_FRACTIONS:
        length = math.ceil(fraction * reference.step_count)
        runs.append(tune_rate(compute_loss, runs[-1].rate_exponent, length))
    return runs


def find_shortest_run(
    compute_loss: LossFunction, reference: Run, target: float
) -> Run | None:
    """Returns the shortest run with a loss of at most `target`, or None for a miss.

    A bisection at the rate of `reference`, the method's best run of the reference
    length, assumes that a longer run is no worse. Then the rate is tuned again at each
    shorter length in turn, until one misses. `compute_loss` must be memoized.
    """
    lengths = list_lengths(reference.step_count)
    exponent = reference.rate_exponent

    def reaches_target(length: int) -> bool:
        return compute_loss(exponent, length) <= target

    index = lengths.index(reference.step_count)
    if reference.loss < target:
        index = bisect.bisect_left(lengths, True, hi=index, key=reaches_target)
    elif reference.loss != target:  # The run that sets the target needs no bisection.
        index = (
            bisect.bisect_left(lengths[:-1], True, index + 1, key=reaches_target)
            if reaches_target(lengths[-1])
            else len(lengths)
        )

    shortest = None
    if index < len(lengths):
        shortest = Run(exponent, lengths[index], compute_loss(exponent, lengths[index]))
    for length in reversed(lengths[:index]):
        run = tune_rate(compute_loss, exponent, length)
        if not run.loss <= target:  # NaN is a miss too.
            break
        shortest, exponent = run, run.rate_exponent
    return shortest
