"""Whole training runs, compiled once for every rate, length and seed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .methods import Method
from .workload import Problem


def train(
    problem: Problem,
    method: Method,
    params: optax.Params,
    data: Any,
    key: jax.Array,
    rate: jax.Array,
    step_count: jax.Array,
) -> optax.Params:
    """Trains from `params` for `step_count` steps; returns the parameters to score."""
    optimizer = method.create_optimizer(rate, step_count)
    like, params = params, optax.tree.cast(params, method.weight_dtype)

    def compute_loss(params: optax.Params, key: jax.Array) -> jax.Array:
        return problem.compute_batch_loss(optax.tree.cast_like(params, like), data, key)

    def run_step(
        step: jax.Array, carry: tuple[optax.OptState, optax.Params]
    ) -> tuple[optax.OptState, optax.Params]:
        state, params = carry
        grads = jax.grad(compute_loss)(params, jax.random.fold_in(key, step))
        updates, state = optimizer.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    carry = jax.lax.fori_loop(0, step_count, run_step, (optimizer.init(params), params))
    return optax.tree.cast_like(method.get_evaluation_params(*carry), like)


class Trainer:
    """Runs one method on one problem, for `seed_count` seeds.

    With `is_vectorized` the seeds run together under `jax.vmap`, which is faster where
    one run cannot saturate the device. The initialization and the validation are
    separate programs, so all methods share them in JAX's compilation cache.
    """

    def __init__(
        self, problem: Problem, method: Method, seed_count: int, *, is_vectorized: bool
    ) -> None:
        initialize_params = problem.initialize_params
        train_params = functools.partial(train, problem, method)
        validate = problem.compute_validation_loss
        # Each seed has one key for its parameters and one for its batches.
        keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed)))(
            jnp.arange(seed_count)
        )
        if is_vectorized:
            initialize_params = jax.vmap(initialize_params, (None, 0))
            train_params = jax.vmap(train_params, (0, None, 0, None, None))
            validate = jax.vmap(validate, (0, None))
            keys = [keys.T]

        self._data = jax.device_put(problem.data)
        self._train_params = jax.jit(train_params)
        self._validate = jax.jit(validate)
        initialize_params = jax.jit(initialize_params)
        self._starts = [
            (initialize_params(self._data, params_key), batch_key)
            for params_key, batch_key in keys
        ]

    def train_seeds(self, rate: float, step_count: int) -> list[optax.Params]:
        return [
            self._train_params(params, self._data, key, rate, step_count)
            for params, key in self._starts
        ]

    def compute_losses(self, rate: float, step_count: int) -> list[float]:
        """Returns each seed's validation loss after a whole run."""
        return [
            loss
            for params in self.train_seeds(rate, step_count)
            for loss in jax.device_get(self._validate(params, self._data))
            .ravel()
            .tolist()
        ]
