"""Runs in which rounding hides short steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

from benchmarks.problems import data
from tests.convergence.baselines import make_baseline_factory
from tests.convergence.checks import assert_median_below, without_muon
from tests.convergence.problem import fit
from tests.convergence.quadratic import OPTIMA, compute_final_errors
from tests.convergence.supervised import make_mlp_problem
from tests.convergence.transfer import assert_adapts, make_transfer_problem

DTYPES = "float16", "bfloat16"
RIDGE_WEIGHT = 1e-4


def compute_ridge_loss(loss_fn, params, _=None):
    return loss_fn(params) + RIDGE_WEIGHT / 2 * optax.tree.norm(params, squared=True)


def compute_rounded_loss(loss_fn, dtype_index, params, _=None):
    """The gradient is that at the weights rounded to `DTYPES[dtype_index]`."""

    def round_leaf(x):
        mantissas = [jnp.finfo(dtype).nmant for dtype in DTYPES]
        options = [jax.lax.reduce_precision(x, 8, bits) for bits in mantissas]
        return x + jax.lax.stop_gradient(jax.lax.select_n(dtype_index, *options) - x)

    return loss_fn(jax.tree.map(round_leaf, params))


@functools.cache
def make_rounded_logistic_problem(dtype):
    arrays = data.load_table("breast_cancer")
    problem = make_mlp_problem(arrays, [30, 2], 1500, batch_size=None)
    loss_fn = Partial(compute_ridge_loss, problem.loss_fn)
    rounded_loss_fn = Partial(compute_rounded_loss, loss_fn, DTYPES.index(dtype))
    return problem.replace(loss_fn=rounded_loss_fn, record_fn=loss_fn)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@without_muon
def test_descends_when_loss_rounds_weights(make_optimizer, dtype):
    """As under mixed precision. 8 is the best power of two for SGD's rate."""
    actual, baseline = (
        fit(factory, make_rounded_logistic_problem(dtype)).records[:, -500:]
        for factory in (make_optimizer, make_baseline_factory("sgd", 8))
    )
    assert_median_below(np.median(actual, 1), np.median(baseline), "median late loss")
    assert_median_below(actual.max(1), 3 * baseline.max(), "maximum late loss")


@pytest.mark.parametrize(("noise_std", "max_error"), [(0.0, 0.03), (0.1, 0.1)])
@without_muon
def test_minimizes_quadratic_with_bfloat16_weights(
    make_optimizer, noise_std, max_error
):
    """Tuned SGD reaches 0.01 without noise and 0.04 with it; Adam 0.002 and 0.07."""
    errors = compute_final_errors(
        make_optimizer,
        1000,
        start=OPTIMA[..., ::-1],
        noise_std=noise_std,
        dtype=jnp.bfloat16,
    )
    assert_median_below(errors, max_error, "relative error")


@pytest.mark.slow
def test_fine_tunes_bfloat16_weights(make_optimizer):
    problem = make_transfer_problem()
    problem = problem.replace(starts=optax.tree.cast(problem.starts, jnp.bfloat16))
    assert_adapts(make_optimizer, problem, max_ratio=3)
