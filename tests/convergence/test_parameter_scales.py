"""Runs whose parameters differ widely in scale, size or gradient sparsity."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

from benchmarks.problems import data
from tests.convergence.baselines import assert_near_tuned, compute_tuned_metric
from tests.convergence.checks import (
    assert_all_below,
    assert_median_below,
    without_muon,
)
from tests.convergence.networks import apply_mlp, init_matrix, init_mlp
from tests.convergence.problem import (
    START_COUNT,
    Problem,
    compute_late_metrics,
    fit,
    stack_starts,
)
from tests.convergence.supervised import (
    make_digits_problem,
    make_loss_fn,
    make_mlp_problem,
    record_loss,
    sample_rows,
)

pytestmark = pytest.mark.slow


def compute_first_element_loss(loss_fn, params, rows=None):
    return loss_fn(params[0], rows)


@pytest.mark.parametrize("batching", ["minibatch", "full_batch"])
@without_muon
def test_trains_beside_one_huge_parameter(make_optimizer, batching):
    digits = make_digits_problem()
    problem = Problem(
        Partial(compute_first_element_loss, digits.loss_fn),
        (digits.starts, np.full(START_COUNT, 1e6, np.float32)),
        digits.batches if batching == "minibatch" else 500,
    )
    losses = fit(make_optimizer, record_loss(problem)).records
    ratios = losses.max(1) / digits.compute_metrics(digits.starts)
    assert_median_below(ratios, 3, "maximum loss ÷ initial loss")
    baseline = compute_tuned_metric("sgd", digits)
    assert_median_below(losses[:, -1], 1.2 * baseline, "final loss")


def compute_rescaled_loss(loss_fn, weight_scale, params, _=None):
    return loss_fn(optax.tree.scale(1 / weight_scale, params))


@pytest.mark.parametrize("weight_scale", [1.0, 0.01])
def test_fits_relu_network_on_exact_gradients(make_optimizer, weight_scale):
    """The weights are `weight_scale` times the usual, and the model compensates.

    A network whose units are dead has the loss of a constant, about 0.18.
    """
    x = np.random.default_rng(0).uniform(-2, 2, (128, 2))
    arrays = x, np.sin(2 * x[:, 0]) * np.cos(x[:, 1])
    problem = make_mlp_problem(
        arrays, [2, 32, 1], 1500, batch_size=None, start_count=10
    )
    problem = problem.replace(
        loss_fn=Partial(compute_rescaled_loss, problem.loss_fn, weight_scale),
        starts=optax.tree.scale(weight_scale, problem.starts),
    )
    losses = np.median(fit(make_optimizer, record_loss(problem)).records[:, -100:], 1)
    assert_median_below(losses, 0.015, "final loss")
    assert_all_below(losses, 0.1, "final loss")


def apply_embedding_model(params, tokens):
    return apply_mlp(params["head"], params["embedding"][tokens])


@functools.cache
def make_embedding_problem():
    rng = np.random.default_rng(0)
    tokens = rng.integers(500, size=5000)
    targets = rng.normal(size=500)[tokens] + 0.3 * rng.normal(size=5000)

    def init_params(rng):
        embedding = init_matrix(rng, 500, 8, std=8**-0.5)
        return {"embedding": embedding, "head": init_mlp(rng, [8, 1])}

    loss_fn = make_loss_fn((tokens, targets), apply_embedding_model)
    return Problem(loss_fn, stack_starts(init_params), sample_rows(5000, 1000))


def test_learns_embeddings_with_sparse_gradients(make_optimizer):
    assert_near_tuned(make_optimizer, make_embedding_problem(), "sgd", 1.2)


def apply_table_and_mlp(params, inputs):
    """The last column of `inputs` is a row index of the table."""
    features = params["table"][inputs[:, -1].astype(int)]
    return apply_mlp(params["mlp"], jnp.concatenate([inputs[:, :-1], features], 1))


@without_muon
def test_large_embedding_table_does_not_destabilize_other_layers(make_optimizer):
    """The N(0, 1) table dominates the global norm."""
    (x, y), row_count = data.load_digits(), 4000
    zipf = 1 / np.arange(1, row_count + 1)
    tokens = np.random.default_rng(0).choice(row_count, len(x), p=zipf / zipf.sum())

    def init_params(rng):
        table = rng.normal(size=(row_count, 16))
        return {"mlp": init_mlp(rng, [80, 32, 32, 10]), "table": table}

    problem = Problem(
        make_loss_fn((np.c_[x, tokens], y), apply_table_and_mlp),
        stack_starts(init_params, 3),
        sample_rows(len(x), 1600, start_count=3),
    )
    losses = compute_late_metrics(make_optimizer, problem, 800)
    assert_median_below(losses.mean(1), 0.04, "mean late loss")
