"""Runs in which few batches, or none, give a parameter its signal."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from scipy import special

from tests.convergence.baselines import assert_near_adam
from tests.convergence.checks import (
    assert_all_below,
    assert_median_below,
    per_leaf_only,
    restrict_optimizers,
)
from tests.convergence.problem import (
    START_COUNT,
    Problem,
    fit,
    stack_starts,
)

CLASSIFIER_WEIGHTS = np.float32([1, -1, 0.5, 0])


def compute_log_loss(params, batch):
    x, labels = batch
    logits = x @ params["kernel"] + params["bias"]
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()


@functools.cache
def make_imbalanced_problem(true_bias, step_count):
    """Logistic regression at batch 32. The metric is the expected log loss."""
    rng = np.random.default_rng(0)

    def sample_inputs(*shape):
        x = rng.standard_normal((*shape, len(CLASSIFIER_WEIGHTS)), np.float32)
        return x, special.expit(x @ CLASSIFIER_WEIGHTS + true_bias)

    x, probabilities = sample_inputs(START_COUNT, step_count, 32)
    return Problem(
        compute_log_loss,
        stack_starts(lambda _: {"kernel": np.zeros(4), "bias": 0.0}),
        (x, rng.random(probabilities.shape) < probabilities),
        metric_fn=Partial(compute_log_loss, batch=sample_inputs(20_000)),
    )


@pytest.mark.parametrize("true_bias", [-7.2, -8.7], ids=["0.2%", "0.05%"])
def test_rare_positives_do_not_collapse_predictions(make_optimizer, true_bias):
    problem = make_imbalanced_problem(true_bias, 8000)
    assert_near_adam(make_optimizer, problem, 1e-2, 1.25)


def compute_first_weight_error(params):
    return abs(params["kernel"][0] - CLASSIFIER_WEIGHTS[0])


@restrict_optimizers("ap_fogdl_adam")
def test_learns_weights_at_one_percent_positives(make_optimizer):
    problem = make_imbalanced_problem(-5.7, 3000)
    problem = problem.replace(metric_fn=compute_first_weight_error)
    assert_near_adam(make_optimizer, problem, 1e-2, 2)


def compute_two_task_loss(params, batch):
    x, targets, is_rare_task = batch
    weights = jnp.where(is_rare_task, params["rare"], params["main"])
    return optax.squared_error(x @ weights, targets).mean()


@per_leaf_only
def test_trains_leaf_with_gradient_on_one_percent_of_steps(make_optimizer):
    """Adam at rate 0.01 meets the threshold."""
    rng, shape = np.random.default_rng(0), (START_COUNT, 20_000)
    weights = rng.standard_normal(8, np.float32)
    x = rng.standard_normal((*shape, 4, 8), np.float32)
    targets = x @ weights + 0.1 * rng.standard_normal((*shape, 4), np.float32)
    problem = Problem(
        compute_two_task_loss,
        stack_starts(lambda _: {"main": np.zeros(8), "rare": np.zeros(8)}),
        (x, targets, rng.random(shape) < 0.01),
    )
    actual = np.array(fit(make_optimizer, problem).params["rare"])
    errors = np.sum((actual - weights) ** 2, 1) / (weights @ weights)
    assert_median_below(errors, 0.03, "relative squared error")


def compute_lookup_loss(table, batch):
    rows, targets = batch
    return optax.squared_error(table[rows], targets).mean()


@restrict_optimizers("ap_fogdl_muon")
def test_preserves_embedding_rows_with_zero_gradient(make_optimizer):
    """The optimum of rows 0 to 31 is 0.5 above their start; the others are unused."""
    rng = np.random.default_rng(0)
    tables = stack_starts(lambda rng: rng.normal(size=(64, 16)))
    rows = rng.integers(32, size=(START_COUNT, 2000, 32))
    targets = tables[np.arange(START_COUNT)[:, None, None], rows] + 0.5
    targets += rng.standard_normal(targets.shape, np.float32)
    run = fit(make_optimizer, Problem(compute_lookup_loss, tables, (rows, targets)))
    changes = np.array(run.params) - tables
    changed_counts = np.count_nonzero(changes[:, 32:], axis=(1, 2))
    assert_all_below(changed_counts, 1, "changed elements in unused rows")
    ratios = np.mean((changes[:, :32] / 0.5 - 1) ** 2, (1, 2))
    assert_median_below(ratios, 0.5, "squared error of used rows ÷ its initial value")
