"""Adapting two-layer networks to a teacher that differs by rank 2 in each layer."""

import functools

import jax.numpy as jnp
import numpy as np

from tests.convergence.baselines import make_baseline_factory
from tests.convergence.checks import assert_median_below
from tests.convergence.networks import init_matrix
from tests.convergence.problem import (
    START_COUNT,
    Problem,
    compute_final_metrics,
    stack_starts,
)

WIDTH = 32
BATCH_SIZE = 8
NOISE_STD = 0.3
ADAM_RATE = 3e-3
_RNG = np.random.default_rng(0)
TEACHER = [np.float32(init_matrix(_RNG, WIDTH, WIDTH)) for _ in range(2)]
HELD_OUT_INPUTS = _RNG.standard_normal((256, WIDTH), np.float32)


def _apply_network(weights, x):
    return jnp.tanh(x.astype(weights[0].dtype) @ weights[0]) @ weights[1]


def init_pretrained_weights(rng):
    return [
        w + 0.3 * init_matrix(rng, WIDTH, 2) @ init_matrix(rng, 2, WIDTH)
        for w in TEACHER
    ]


def compute_teacher_loss(weights, batch=(HELD_OUT_INPUTS, 0.0)):
    """`batch` holds the inputs and the targets' noise. The default is held out."""
    x, noise = batch
    return jnp.mean(
        (_apply_network(weights, x) - _apply_network(TEACHER, x) - noise) ** 2
    )


@functools.cache
def sample_batches(step_count):
    shape = 2, START_COUNT, step_count, BATCH_SIZE, WIDTH
    x, noise = np.random.default_rng(step_count).standard_normal(shape, np.float32)
    return x, NOISE_STD * noise


def _get_first_rows(weights):
    return jnp.concatenate([w[0] for w in weights])


@functools.cache
def make_transfer_problem(step_count=1000):
    """Trains all weights, and records the first row of each matrix."""
    return Problem(
        compute_teacher_loss,
        stack_starts(init_pretrained_weights),
        sample_batches(step_count),
        record_fn=_get_first_rows,
    )


def assert_adapts(make_optimizer, problem, max_ratio, wrap_factory=lambda f: f):
    """Requires a held-out error below the initial one, and near tuned Adam's.

    `wrap_factory` is applied to the factories of both optimizers.
    """
    actual, baseline = (
        compute_final_metrics(wrap_factory(factory), problem)
        / problem.compute_metrics(problem.starts)
        for factory in (make_optimizer, make_baseline_factory("adam", ADAM_RATE))
    )
    threshold = min(max_ratio * np.median(baseline), 1)
    assert_median_below(actual, threshold, "held-out error ÷ its initial value")
