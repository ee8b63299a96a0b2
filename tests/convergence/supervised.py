"""Small supervised problems. Those with equal shapes share their compiled programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from benchmarks.problems import data
from benchmarks.problems.problem import compute_cross_entropy, compute_squared_error
from tests.convergence.baselines import compute_tuned_metric
from tests.convergence.checks import assert_median_below
from tests.convergence.networks import apply_mlp, init_mlp
from tests.convergence.problem import (
    START_COUNT,
    Problem,
    compute_final_metrics,
    stack_starts,
)

STEP_COUNT = 1000


def sample_rows(row_count, step_count, batch_size=32, start_count=START_COUNT):
    """Returns row indices with the axes (start, step, example)."""
    shape = start_count, step_count, batch_size
    return np.random.default_rng(2).integers(row_count, size=shape, dtype=np.int32)


def _compute_loss(apply_fn, x, y, params, rows=None):
    is_regression = jnp.issubdtype(y.dtype, jnp.floating)
    criterion = compute_squared_error if is_regression else compute_cross_entropy
    x, y = (x, y) if rows is None else (x[rows], y[rows])
    return criterion(apply_fn(params, x), y)


def make_loss_fn(arrays, apply_fn=apply_mlp):
    """Returns `loss_fn(params, rows=None)` on the inputs and targets in `arrays`.

    It is the squared error for floating-point targets, and else the cross-entropy.
    """
    return Partial(_compute_loss, Partial(apply_fn), *jax.device_put(tuple(arrays)))


def make_mlp_problem(
    arrays,
    sizes,
    step_count=STEP_COUNT,
    *,
    batch_size=32,
    start_count=START_COUNT,
    weight_std=None,
    apply_fn=apply_mlp,
):
    """`sizes` are the layers' widths. `batch_size=None` gives exact gradients."""
    starts = stack_starts(lambda rng: init_mlp(rng, sizes, weight_std), start_count)
    batches = step_count
    if batch_size is not None:
        batches = sample_rows(len(arrays[0]), step_count, batch_size, start_count)
    return Problem(make_loss_fn(arrays, apply_fn), starts, batches)


def record_loss(problem):
    """Returns a copy that records the loss on all examples after each step."""
    return problem.replace(record_fn=problem.loss_fn)


def load_noisy_digits():
    """Returns digits with every tenth label replaced, so that gradients stay noisy."""
    x, y = data.load_digits()
    return x, np.where(np.arange(len(y)) % 10, y, np.roll(y, 3))


@functools.cache
def make_digits_problem(step_count=STEP_COUNT):
    return make_mlp_problem(load_noisy_digits(), [64, 16, 10], step_count)


@functools.cache
def make_clean_digits_problem(step_count=STEP_COUNT):
    return make_mlp_problem(data.load_digits(), [64, 16, 10], step_count)


@functools.cache
def make_deep_digits_problem():
    return make_mlp_problem(load_noisy_digits(), [64, 32, 32, 10])


@functools.cache
def make_far_regression(batch_size=256, target_scale=1):
    """Linear regression with a bias of 152·`target_scale` at the optimum."""
    x, y = data.load_table("diabetes")
    return make_mlp_problem((x, target_scale * y), [10, 1], batch_size=batch_size)


@functools.cache
def make_diabetes_problem(unstandardized):
    """`unstandardized` is "features" or "targets". There are 8 starts."""
    x, y = data.load_table("diabetes", standardize=unstandardized != "features")
    y = y if unstandardized == "targets" else y / y.std()
    return record_loss(make_mlp_problem((x, y), [10, 16, 1], 3000, start_count=8))


def assert_fits_changed_digits(make_optimizer, max_ratio, **changes):
    """Compares a run with `changes` to tuned SGD's run without them."""
    problem = make_digits_problem()
    losses = compute_final_metrics(make_optimizer, problem.replace(**changes))
    baseline = compute_tuned_metric("sgd", problem)
    assert_median_below(losses, max_ratio * baseline, "loss")
