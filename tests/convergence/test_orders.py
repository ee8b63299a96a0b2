"""The cost of a low order, in full-batch steps."""

import operator

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from tests.convergence.checks import (
    assert_all_below,
    assert_median_below,
    restrict_optimizers,
)
from tests.convergence.problem import Problem, fit

CURVATURES = np.logspace(-3, 0, 50)


def compute_quadratic_loss(root, params, _=None):
    return jnp.sum((root @ (params - 1)) ** 2)


def count_steps(make_optimizer, alpha):
    """Returns each of 32 starts' steps to 1e-5 of its initial loss, or infinity."""
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(CURVATURES.size, CURVATURES.size)))
    loss_fn = Partial(compute_quadratic_loss, np.sqrt(CURVATURES)[:, None] * rotation)
    starts = np.float32(rng.normal(size=(32, CURVATURES.size)))
    problem = Problem(loss_fn, starts, 600, record_fn=loss_fn)
    losses = fit(Partial(operator.call, make_optimizer, alpha=alpha), problem).records
    is_reached = losses < 1e-5 * problem.compute_metrics(starts)[:, None]
    return np.where(is_reached.any(1), is_reached.argmax(1) + 1, np.inf)


@pytest.mark.parametrize(("alpha", "max_ratio"), [(0.99, 1.1), (0.9, 1.4), (0.5, 2.8)])
@restrict_optimizers("ap_fogdl")
def test_costs_a_bounded_multiple_of_order_one(make_optimizer, alpha, max_ratio):
    actual, baseline = (count_steps(make_optimizer, order) for order in (alpha, 1.0))
    assert_all_below(baseline, np.inf, "steps at α = 1")
    assert_all_below(actual, np.inf, f"steps at α = {alpha}")
    assert_median_below(actual / baseline, max_ratio, "steps ÷ those at α = 1")
