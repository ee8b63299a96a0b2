"""SGD and Adam, at a given rate or tuned on a grid, and comparisons with them."""

import functools

import numpy as np
import optax
from jax.tree_util import Partial

from tests.convergence.checks import assert_median_below
from tests.convergence.problem import compute_final_metrics

RATE_GRIDS = {"sgd": 4.0 ** np.arange(-9, 2), "adam": 10 ** np.arange(-4, 0.1, 0.5)}


def _make_baseline(make_transform, rate, learning_rate=1.0):
    multiplier = optax.scale_by_learning_rate(learning_rate, flip_sign=False)
    return optax.chain(make_transform(rate), multiplier)


def make_baseline_factory(name, rate):
    """Returns a factory of `optax.<name>` whose `learning_rate` multiplies `rate`."""
    return Partial(_make_baseline, Partial(getattr(optax, name)), np.float32(rate))


@functools.cache
def compute_baseline_metric(name, rate, problem):
    """Returns the median final metric of `optax.<name>` at `rate`."""
    return np.median(compute_final_metrics(make_baseline_factory(name, rate), problem))


def compute_tuned_metric(name, problem):
    """Returns the least `compute_baseline_metric` over `RATE_GRIDS[name]`."""
    return np.nanmin(
        [compute_baseline_metric(name, rate, problem) for rate in RATE_GRIDS[name]]
    )


def assert_near_tuned(make_optimizer, problem, baseline_name, max_ratio):
    actual = compute_final_metrics(make_optimizer, problem)
    threshold = max_ratio * compute_tuned_metric(baseline_name, problem)
    assert_median_below(actual, threshold, "final metric")


def assert_near_adam(make_optimizer, problem, adam_rate, max_ratio):
    actual = compute_final_metrics(make_optimizer, problem)
    threshold = max_ratio * compute_baseline_metric("adam", adam_rate, problem)
    assert_median_below(actual, threshold, "final metric")
