"""The cost of a low order, in full-batch steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from optax_fractional import ap_fogdl
from tests.convergence.checks import assert_below
from tests.support.training import train

CURVATURES = np.logspace(-3, 0, 50)
STEP_COUNT = 600


@pytest.fixture(scope="module")
def count_steps():
    """Maps an order to each start's steps to 1e-5 of the initial loss, or infinity."""
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(CURVATURES.size, CURVATURES.size)))
    root = np.float32(np.sqrt(CURVATURES)[:, None] * rotation)
    starts = rng.normal(size=(32, CURVATURES.size)).astype(np.float32)

    def compute_loss(params, _=None):
        return jnp.sum((root @ (params - 1)) ** 2)

    def count_steps_from(alpha, start):
        losses = train(
            ap_fogdl(alpha=alpha),
            start,
            jax.grad(compute_loss),
            STEP_COUNT,
            record=lambda step: compute_loss(step.params),
        ).records
        is_reached = losses < 1e-5 * compute_loss(start)
        return jnp.where(is_reached.any(), is_reached.argmax() + 1, jnp.inf)

    count_all_steps = jax.jit(jax.vmap(count_steps_from, (None, 0)))
    return lambda alpha: np.array(count_all_steps(alpha, starts))


@pytest.mark.parametrize(("alpha", "max_ratio"), [(0.99, 1.1), (0.9, 1.4), (0.5, 2.8)])
def test_ap_fogdl_costs_a_bounded_multiple_of_order_one(count_steps, alpha, max_ratio):
    actual, baseline = count_steps(alpha), count_steps(1.0)
    assert np.isfinite(baseline).all(), f"The step counts at α = 1 are {baseline}"
    assert_below(stats.gmean(actual / baseline), max_ratio, "steps ÷ those of α = 1")
