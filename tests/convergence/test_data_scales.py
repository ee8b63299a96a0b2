"""Runs on features or targets that are not standardized."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from benchmarks.problems import data
from tests.convergence.baselines import compute_tuned_metric
from tests.convergence.chains import make_chain_factory
from tests.convergence.checks import (
    assert_median_above,
    assert_median_below,
    restrict_optimizers,
    without_muon,
)
from tests.convergence.networks import apply_mlp
from tests.convergence.problem import START_COUNT, Problem, compute_final_metrics, fit
from tests.convergence.supervised import (
    load_noisy_digits,
    make_diabetes_problem,
    make_loss_fn,
    make_mlp_problem,
    sample_rows,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("unstandardized", ["features", "targets"])
def test_fits_unstandardized_data_without_late_spike(make_optimizer, unstandardized):
    problem = make_diabetes_problem(unstandardized)
    losses = fit(make_optimizer, problem).records
    final_losses = np.median(losses[:, -100:], 1)
    baseline = compute_tuned_metric("sgd", problem)
    assert_median_below(final_losses, 1.2 * baseline, "final loss")
    assert_median_below(losses[:, 2000:].max(1), 3 * baseline, "maximum late loss")
    # The mean predictor's loss is the variance of the targets.
    targets = problem.loss_fn.args[-1]
    assert_median_below(final_losses, np.var(targets), "final loss")


@functools.cache
def make_raw_pixel_problem():
    x, y = load_noisy_digits()
    return make_mlp_problem((256 * x, y), [64, 32, 10], 1500)


@pytest.mark.parametrize("transform", ["identity", "clipping"])
def test_trains_narrow_network_on_raw_pixels(make_optimizer, baseline_name, transform):
    """Pixels go up to 256. With all ReLU units dead the loss is 2.3."""
    make_chain = make_chain_factory(make_optimizer, transform)
    losses = compute_final_metrics(make_chain, make_raw_pixel_problem())
    baseline = compute_tuned_metric(baseline_name, make_raw_pixel_problem())
    assert_median_below(losses, min(2 * baseline, 1.5), "loss")


def compute_accuracy(x, y, params):
    return jnp.mean(apply_mlp(params, x).argmax(1) == y)


@functools.cache
def make_raw_measurement_problem():
    """Features go up to the thousands. The majority class has 63% of the rows."""
    arrays = data.load_table("breast_cancer", standardize=False)
    problem = make_mlp_problem(arrays, [30, 64, 2], 3000)
    return problem.replace(metric_fn=Partial(compute_accuracy, *arrays))


def test_trains_relu_network_on_raw_measurements(make_optimizer):
    accuracies = compute_final_metrics(make_optimizer, make_raw_measurement_problem())
    assert_median_above(accuracies, 0.85, "accuracy")


@pytest.mark.parametrize(
    "transform", ["clipping", "scale_by_rms", "scale_by_adam", "trace_0.9"]
)
@restrict_optimizers("ap_fogdl")
def test_trains_on_raw_measurements_after_transform(make_optimizer, transform):
    make_chain = make_chain_factory(make_optimizer, transform)
    accuracies = compute_final_metrics(make_chain, make_raw_measurement_problem())
    assert_median_above(accuracies, 0.85, "accuracy")


def apply_linear_model(params, x):
    return x @ params[:-1] + params[-1]


@pytest.mark.parametrize("offset", [1e4, 1e5])
@without_muon
def test_fits_targets_with_large_mean(make_optimizer, offset):
    """The noise variance is 0.01."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(512, 10))
    y = x @ rng.normal(size=10) + offset + 0.1 * rng.normal(size=512)
    problem = Problem(
        make_loss_fn((x, y), apply_linear_model),
        np.zeros((START_COUNT, 11), np.float32),
        sample_rows(512, 8000, 16),
    )
    assert_median_below(compute_final_metrics(make_optimizer, problem), 0.06, "loss")
