"""Runs on a quadratic with condition number 10, with an optimum for each start."""

import jax.numpy as jnp
import numpy as np

from tests.convergence.problem import START_COUNT, Problem, fit

DIMENSION = 20
CURVATURES = np.logspace(-1, 0, DIMENSION, dtype=np.float32)
OPTIMA = np.float32(np.random.default_rng(0).normal(size=(START_COUNT, 1, DIMENSION)))


def _compute_loss(params, batch):
    optimum, noise = batch
    return jnp.sum(CURVATURES * (params - optimum) ** 2 / 2 + noise * params)


def minimize_quadratic(
    make_optimizer,
    step_count,
    *,
    start=0.0,
    optimum=OPTIMA,
    noise_std=0.0,
    dtype=np.float32,
    **options,
):
    """Returns the iterate after each step, with the axes (start, step, coordinate).

    `optimum` broadcasts to those axes, and `start` does with a step axis of size 1.
    The noise is added to the gradient. `options` are fields of `Problem`.
    """
    shape = len(optimum), step_count, DIMENSION
    noise = noise_std * np.random.default_rng(1).standard_normal(shape, np.float32)
    problem = Problem(
        _compute_loss,
        np.broadcast_to(start, shape)[:, 0].astype(dtype),
        (np.broadcast_to(np.float32(optimum), shape), noise),
        record_fn=jnp.asarray,
        **options,
    )
    return np.float64(fit(make_optimizer, problem).records)


def compute_relative_errors(iterates, optimum=OPTIMA):
    """Returns the distance ÷ the optimum's norm, with the axes (start, step)."""
    distances = np.linalg.norm(iterates - optimum, axis=-1)
    return distances / np.linalg.norm(optimum, axis=-1)


def compute_final_errors(make_optimizer, step_count, optimum=OPTIMA, **options):
    """Returns each start's relative error after `minimize_quadratic`."""
    iterates = minimize_quadratic(
        make_optimizer, step_count, optimum=optimum, **options
    )
    return compute_relative_errors(iterates, optimum)[:, -1]
