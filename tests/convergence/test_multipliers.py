"""Runs with a `learning_rate` other than 1."""

import functools

import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from sklearn import datasets

from tests.convergence.baselines import assert_near_tuned
from tests.convergence.checks import (
    assert_median_below,
    restrict_optimizers,
    without_muon,
)
from tests.convergence.problem import make_linear_decay
from tests.convergence.quadratic import compute_final_errors
from tests.convergence.supervised import (
    assert_fits_changed_digits,
    make_loss_fn,
    make_mlp_problem,
)

SCHEDULES = {
    "warmup": optax.linear_schedule(0.0, 1.0, 100),
    "warmup_and_decay": optax.warmup_cosine_decay_schedule(0.0, 1.0, 300, 1000),
    "zero_for_200_steps": optax.linear_schedule(0.0, 1.0, 1, transition_begin=200),
    "0.3": optax.constant_schedule(0.3),
    "0.1": optax.constant_schedule(0.1),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_trains_network_under_multiplier(make_optimizer, schedule):
    multiplier = SCHEDULES[schedule](np.arange(1000))
    max_ratio = 1.5 if schedule == "0.1" else 1.2
    assert_fits_changed_digits(make_optimizer, max_ratio, multiplier=multiplier)


@pytest.mark.parametrize("schedule", SCHEDULES)
@without_muon
def test_minimizes_quadratic_under_multiplier(make_optimizer, schedule):
    multiplier = SCHEDULES[schedule](np.arange(2000))
    errors = compute_final_errors(make_optimizer, 2000, multiplier=multiplier)
    assert_median_below(errors, 0.01, "relative error")


@functools.cache
def make_noisy_regression():
    """Friedman's first function on 2,000 noisy rows. The metric is the true error."""
    rng = np.random.default_rng(0)
    x, y = datasets.make_friedman1(4000, random_state=0)
    x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
    arrays = x[:2000], y[:2000] + 0.3 * rng.normal(size=2000)
    return make_mlp_problem(arrays, [10, 32, 32, 1], 2000).replace(
        metric_fn=make_loss_fn((x[2000:], y[2000:])),
        multiplier=make_linear_decay(2000),
    )


def add_weight_decay(make_optimizer, **options):
    return make_optimizer(weight_decay=0.1, **options)


@pytest.mark.slow
@restrict_optimizers("ap_fogdl_adam")
def test_generalizes_on_noisy_regression_under_linear_decay(make_optimizer):
    """The model overfits. Tuned Adam stops early, and ours needs a weight decay."""
    make_decayed = Partial(add_weight_decay, make_optimizer)
    assert_near_tuned(make_decayed, make_noisy_regression(), "adam", 1.25)
