"""Times functions in turn, which spreads any other load evenly over them."""

import statistics
import time
from collections.abc import Callable

WARMUP_ROUND_COUNT = 2
# The timing ends when it has reached both the rounds and the seconds of any pair.
STOP_CONDITIONS = ((7, 1.0), (3, 30.0))


def time_interleaved[K](functions: dict[K, Callable[[], object]]) -> dict[K, float]:
    """Returns the median seconds per call."""

    def time_call(function: Callable[[], object]) -> float:
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    for function in WARMUP_ROUND_COUNT * list(functions.values()):
        function()
    rounds: list[dict[K, float]] = []
    start_time = time.perf_counter()
    while not any(
        len(rounds) >= round_count and time.perf_counter() - start_time >= seconds
        for round_count, seconds in STOP_CONDITIONS
    ):
        rounds.append({key: time_call(function) for key, function in functions.items()})
    return {key: statistics.median(times[key] for times in rounds) for key in functions}
