"""Posterior fits, whose log-scale parameters give steep and heavy-tailed gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from tests.convergence.checks import (
    assert_all_below,
    assert_median_below,
    without_muon,
)
from tests.convergence.problem import (
    START_COUNT,
    Problem,
    compute_final_metrics,
    fit,
    stack_starts,
)

pytestmark = [pytest.mark.slow, without_muon]


def compute_negative_elbo(energy_fn, params, noise):
    """`energy_fn` is the negative log density of the posterior."""
    sample = params["mean"] + jnp.exp(params["log_std"]) * noise
    return energy_fn(sample) - params["log_std"].sum()


def fit_diagonal_gaussian(make_optimizer, energy_fn, log_std):
    """Returns each start's mean and standard deviation after 5,000 steps."""
    starts = stack_starts(lambda _: {"mean": 0 * log_std, "log_std": log_std})
    shape = START_COUNT, 5000, len(log_std)
    noise = np.random.default_rng(1).standard_normal(shape, np.float32)
    problem = Problem(Partial(compute_negative_elbo, energy_fn), starts, noise)
    params = fit(make_optimizer, problem).params
    return params["mean"], jnp.exp(params["log_std"])


def compute_gaussian_energy(mean, std, sample):
    return jnp.sum(((sample - mean) / std) ** 2) / 2


def test_variational_inference_converges_from_steep_start(make_optimizer):
    """The KL divergence per dimension starts above 1e3. Adam at rate 0.1 passes."""
    true_mean = 3 * np.random.default_rng(0).normal(size=10)
    true_std = np.logspace(-1, 0, 10)
    energy_fn = Partial(compute_gaussian_energy, true_mean, true_std)
    mean, std = fit_diagonal_gaussian(make_optimizer, energy_fn, np.full(10, 3.0))
    ratio, offset = std / true_std[None], (mean - true_mean[None]) / true_std[None]
    divergences = jnp.mean((ratio**2 + offset**2 - 1) / 2 - jnp.log(ratio), 1)
    assert_median_below(divergences, 0.35, "KL divergence per dimension")


def compute_regression_energy(x, y, sample):
    slope, intercept, log_std = sample
    residuals = (y - slope * x - intercept) * jnp.exp(-log_std)
    return jnp.sum(residuals**2 / 2 + log_std) + jnp.sum((sample / 10) ** 2) / 2


def test_variational_linear_regression_finds_slope(make_optimizer):
    """The threshold, which Adam at rate 0.01 meets, is twice the posterior's std."""
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    y = 3 * x + 1 + 0.5 * noise
    energy_fn = Partial(compute_regression_energy, x, y)
    mean, _ = fit_diagonal_gaussian(make_optimizer, energy_fn, np.zeros(3))
    errors = abs(mean[:, 0] - np.polyfit(x, y, 1)[0])
    assert_median_below(errors, 0.07, "distance from the least-squares slope")


def compute_negative_log_posterior(x, y, params, _=None):
    intercept, log_slope, curvature, std_logit = params
    std = 50 * jax.nn.sigmoid(std_logit)
    mean = intercept + jnp.exp(log_slope) * x + curvature * x**2
    prior = ((intercept - 150) / 30) ** 2 + log_slope**2 + (curvature / 5) ** 2
    return jnp.sum(0.5 * ((y - mean) / std) ** 2 + jnp.log(std)) + 0.5 * prior


def test_map_estimate_with_log_parameter_does_not_overflow(make_optimizer):
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    y = 140 + 20 * x - 6 * x**2 + 5 * noise
    starts = stack_starts(lambda rng: rng.uniform(-2, 2, 4), 20)
    problem = Problem(Partial(compute_negative_log_posterior, x, y), starts, 3000)
    truth = np.array([[140, np.log(20), -6, np.log(1 / 9)]])
    losses = compute_final_metrics(make_optimizer, problem)
    excess_losses = losses - problem.compute_metrics(truth)
    assert_all_below(excess_losses, np.inf, "excess loss")
    assert_all_below(np.sort(excess_losses)[:18], 5, "excess loss of the best 18 of 20")
