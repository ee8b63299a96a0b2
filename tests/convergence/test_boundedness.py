"""Misuses that need only keep the weights bounded and the loss below its start.

They are a second momentum, a momentum after the optimizer, and gradients of pure noise.
"""

import jax
import numpy as np
import pytest

from tests.convergence.chains import make_chain_factory
from tests.convergence.checks import assert_all_below, assert_median_below
from tests.convergence.noisy_quadratic import DIMENSION, compute_iterates
from tests.convergence.problem import START_COUNT, fit
from tests.convergence.supervised import make_digits_problem

pytestmark = pytest.mark.slow

MAX_MAGNITUDE = 1e3


def parametrize_chains(*chains):
    """Each of `chains` is a position, "preceding" or "following", and a transform."""
    return pytest.mark.parametrize(("position", "transform"), chains)


def assert_bounded_descent(iterates, starts, optimum):
    assert_all_below(abs(iterates).max((1, 2)), MAX_MAGNITUDE, "maximum magnitude")
    final_losses, initial_losses = (
        np.sum((x - optimum) ** 2, 1) for x in (iterates[:, -1], np.float32(starts))
    )
    assert_median_below(final_losses / initial_losses, 1, "loss ÷ initial loss")


@parametrize_chains(
    ("preceding", "trace_0.9"),
    ("preceding", "trace_0.99"),
    ("preceding", "scale_by_lion"),
    ("following", "trace_0.5"),
    ("following", "nesterov"),
    ("following", "trace_0.9"),
    ("following", "trace_0.99"),
)
def test_network_stays_bounded_beside_momentum(make_optimizer, position, transform):
    problem = make_digits_problem()
    run = fit(make_chain_factory(make_optimizer, **{position: transform}), problem)
    leaves = [np.reshape(x, (START_COUNT, -1)) for x in jax.tree.leaves(run.params)]
    norms = np.linalg.norm(np.float64(np.hstack(leaves)), axis=1)
    assert_all_below(norms, MAX_MAGNITUDE, "parameter norm")
    ratios = problem.compute_metrics(run.params) / problem.compute_metrics(
        problem.starts
    )
    assert_median_below(ratios, 1, "loss ÷ initial loss")


@pytest.mark.parametrize("noise_std", [0.0, 1.0])
@parametrize_chains(
    ("preceding", "trace_0.99"),
    ("preceding", "scale_by_lion"),
    ("following", "trace_0.9"),
    ("following", "trace_0.99"),
    ("following", "scale_by_lion"),
)
def test_quadratic_stays_bounded_beside_momentum(
    make_optimizer, position, transform, noise_std
):
    """The optimum is far, since a following Lion always takes steps of 1."""
    rng = np.random.default_rng(0)
    starts = rng.normal(size=(START_COUNT, DIMENSION))
    optimum = 30 * rng.normal(size=DIMENSION)
    noise = noise_std * rng.normal(size=(START_COUNT, 3000, DIMENSION))
    iterates = compute_iterates(
        make_optimizer, starts, 1, optimum, noise, **{position: transform}
    )
    assert_bounded_descent(iterates, starts, optimum)


@parametrize_chains(
    ("preceding", "identity"),
    ("preceding", "trace_0.99"),
    ("preceding", "scale_by_lion"),
    ("following", "trace_0.99"),
)
def test_stays_bounded_under_pure_noise(make_optimizer, position, transform):
    """The gradient has a mean of 0 for 10,000 steps, and then a signal for 2,000."""
    rng = np.random.default_rng(0)
    starts = rng.normal(size=(START_COUNT, DIMENSION))
    optimum = 3 * rng.normal(size=DIMENSION)
    noise = rng.normal(size=(START_COUNT, 12_000, DIMENSION))
    curvature = np.arange(12_000)[:, None] >= 10_000
    iterates = compute_iterates(
        make_optimizer, starts, curvature, optimum, noise, **{position: transform}
    )
    assert_bounded_descent(iterates, starts, optimum)
