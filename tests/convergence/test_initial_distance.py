"""Runs that start very far from the optimum, very near it, or on a steep slope."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from tests.convergence.baselines import assert_near_tuned
from tests.convergence.checks import assert_median_below, without_muon
from tests.convergence.problem import Problem, compute_final_metrics, stack_starts
from tests.convergence.quadratic import OPTIMA, compute_final_errors
from tests.convergence.supervised import make_far_regression, sample_rows


@pytest.mark.parametrize(("scale", "tolerance"), [(1e4, 1e-3), (1e-4, 1e-2)])
@without_muon
def test_reaches_optimum_of_extreme_scale(make_optimizer, scale, tolerance):
    errors = compute_final_errors(make_optimizer, 1000, scale * OPTIMA)
    assert_median_below(errors, tolerance, "relative error")


@without_muon
def test_converges_from_far_start(make_optimizer):
    errors = compute_final_errors(make_optimizer, 2000, start=1e4 * OPTIMA[..., ::-1])
    assert_median_below(errors, 0.01, "relative error")


@pytest.mark.parametrize("target_scale", [1, 1000])
@pytest.mark.parametrize("batch_size", [32, pytest.param(256, marks=pytest.mark.slow)])
@without_muon
def test_reaches_far_optimum_on_minibatches(make_optimizer, batch_size, target_scale):
    problem = make_far_regression(batch_size, target_scale)
    assert_near_tuned(make_optimizer, problem, "sgd", 1.2)


def compute_factorization_loss(matrix, factors, _=None):
    return jnp.sum((factors[0] @ factors[1].T - matrix) ** 2)


@pytest.mark.slow
def test_factorizes_matrix_with_tiny_entries(make_optimizer):
    """The parameter norm stays far below 1, and the start is near a saddle point."""
    rng = np.random.default_rng(0)
    matrix = 1e-4 * rng.normal(size=(30, 4)) @ rng.normal(size=(4, 30))
    starts = stack_starts(lambda rng: 1e-3 * rng.normal(size=(2, 30, 4)))
    problem = Problem(Partial(compute_factorization_loss, matrix), starts, 500)
    losses = compute_final_metrics(make_optimizer, problem)
    ratios = losses / problem.compute_metrics(starts)
    assert_median_below(ratios, 1e-4, "loss ÷ initial loss")


def compute_rosenbrock_loss(x, _=None):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.slow
@without_muon
def test_minimizes_rosenbrock_function(make_optimizer):
    starts = stack_starts(lambda rng: 0.1 * rng.normal(size=60))
    problem = Problem(compute_rosenbrock_loss, starts, 4000)
    assert_median_below(compute_final_metrics(make_optimizer, problem), 0.1, "loss")


def compute_poisson_loss(x, y, params, rows=slice(None)):
    log_rates = x[rows] @ params
    return jnp.mean(jnp.exp(log_rates) - y[rows] * log_rates)


@pytest.mark.slow
@without_muon
def test_fits_poisson_regression_from_steep_start(make_optimizer):
    rng = np.random.default_rng(0)
    x, true_weights = 3 * rng.normal(size=(512, 10)), 0.1 * rng.normal(size=10)
    problem = Problem(
        Partial(compute_poisson_loss, x, rng.poisson(np.exp(x @ true_weights))),
        stack_starts(lambda rng: 0.5 * rng.normal(size=10)),
        sample_rows(512, 4000, 64),
    )
    losses = compute_final_metrics(make_optimizer, problem)
    excess_losses = losses - problem.compute_metrics(true_weights[None])
    assert_median_below(excess_losses, 0.1, "excess loss")
