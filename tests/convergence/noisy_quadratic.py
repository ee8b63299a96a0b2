"""A matrix and a vector under additive gradient noise. All runs share one program."""

import jax.numpy as jnp
import numpy as np

from tests.convergence.chains import make_chain_factory
from tests.convergence.problem import Problem, fit

MATRIX_SHAPE = 4, 4
MATRIX_SIZE = 16
DIMENSION = 24


def _flatten_params(params):
    return jnp.concatenate([params["kernel"].ravel(), params["bias"]])


def _compute_loss(params, batch):
    curvature, optimum, noise = batch
    x = _flatten_params(params)
    return jnp.sum(curvature * (x - optimum) ** 2 / 2 + noise * x)


def compute_iterates(make_optimizer, starts, curvature, optimum, noise, **transforms):
    """Follows the gradient `curvature * (x - optimum) + noise`, and returns each `x`.

    `noise` and the result have the axes (start, step, coordinate), to which `curvature`
    and `optimum` broadcast. The first `MATRIX_SIZE` coordinates are the matrix.
    `transforms` are the arguments of `make_chain_factory`.
    """
    kernels, biases = np.split(np.float32(starts), [MATRIX_SIZE], axis=1)
    problem = Problem(
        _compute_loss,
        {"kernel": kernels.reshape(-1, *MATRIX_SHAPE), "bias": biases},
        np.broadcast_arrays(*map(np.float32, (curvature, optimum, noise))),
        record_fn=_flatten_params,
    )
    make_chain = make_chain_factory(make_optimizer, **transforms)
    return np.float64(fit(make_chain, problem).records)
