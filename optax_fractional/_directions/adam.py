"""Adam's direction, with a slow mean and with horizons that grow with the run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_fractional import _validation
from optax_fractional._directions.second_moment import SecondMoment
from optax_fractional._numerics import (
    cast_to_real,
    clip_modulus,
    compute_averaging_weight,
    get_statistics_dtype,
    is_constant_zero,
    safe_divide,
    safe_sqrt,
    update_mean,
)


class AdamConfig(NamedTuple):
    """The constants of the direction that are no arguments of the optimizers.

    Attributes:
        moment_horizon_ratio: A mean at step t spans at most about t / this steps.
        slow_decay: The decay of the slow mean, which can follow a change of the data.
        max_slow_ratio: The limit of the slow mean over |mu|, so that it cannot carry a
            weight on across a plateau.
    """

    moment_horizon_ratio: float = 8.0
    slow_decay: float = 0.995
    max_slow_ratio: float = 1.5


class ScaleByApFogdlAdamState(NamedTuple):
    """State of the direction of `ap_fogdl_adam` and `ap_fogdl_muon`.

    Attributes:
        moment_count: The number of gradients in the running means.
        mu: The running mean of the gradients.
        nu: The running mean of their squares. `ap_fogdl_muon` keeps only the sums of
            each matrix's rows and columns, in one vector for all leaves.
        memory: A slower running mean of the gradients, or `None` at a weight of 0.
    """

    moment_count: jax.Array
    mu: optax.Updates
    nu: Any
    memory: optax.Updates | None


class _Coefficients(NamedTuple):
    mu_weight: jax.Array
    slow_weight: jax.Array
    memory_weight: jax.Array
    max_slow_ratio: float
    eps: jax.Array


@jax.jit(static_argnames="nesterov")
def _update_leaf(
    coefficients: _Coefficients,
    nesterov: bool,
    grad: jax.Array,
    mu: jax.Array,
    mean_square: jax.Array,
    slow_mu: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns the direction, `mu` and the slow mean."""
    mu_weight, slow_weight, memory_weight, max_slow_ratio, eps = coefficients
    mu = update_mean(mu, grad, mu_weight)
    mean = update_mean(mu, grad, mu_weight) if nesterov else mu
    if slow_mu is not None:
        slow_mu = update_mean(slow_mu, grad, slow_weight)
        mean += memory_weight * clip_modulus(slow_mu, max_slow_ratio * jnp.abs(mu))
    direction = safe_divide(mean, safe_sqrt(mean_square) + eps)
    return direction.astype(grad.dtype), mu, slow_mu


def scale_by_adam_with_memory(
    config: AdamConfig,
    second_moment: SecondMoment,
    *,
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    nesterov: bool,
    mu_dtype: DTypeLike | None,
    memory_weight: ArrayLike,
) -> optax.GradientTransformation:
    """Emits (mu + `memory_weight`·memory) / (√nu + `eps`).

    At step t each decay is at most t / (t + 8). That replaces Adam's bias correction,
    under which the gradients of a steep start would shorten thousands of steps.
    """
    _validation.check_decay("b1", b1)
    _validation.check_decay("b2", b2)
    _validation.check_non_negative("eps", eps)
    _validation.check_non_negative("memory_weight", memory_weight)
    _validation.check_inexact_dtype("mu_dtype", mu_dtype)
    has_memory = not is_constant_zero(memory_weight)

    def init_fn(params: optax.Params) -> ScaleByApFogdlAdamState:
        return ScaleByApFogdlAdamState(
            moment_count=jnp.zeros((), jnp.int32),
            mu=optax.tree.zeros_like(params, dtype=mu_dtype),
            nu=second_moment.init(params),
            memory=optax.tree.zeros_like(params) if has_memory else None,
        )

    def update_fn(
        updates: optax.Updates,
        state: ScaleByApFogdlAdamState,
        params: optax.Params | None = None,
    ) -> tuple[optax.Updates, ScaleByApFogdlAdamState]:
        del params
        dtype = get_statistics_dtype(updates)
        count = jnp.asarray(state.moment_count, dtype)
        min_weight = compute_averaging_weight(config.moment_horizon_ratio, count)
        mu_weight, nu_weight, slow_weight = (
            jnp.maximum(1 - cast_to_real(decay, dtype), min_weight)
            for decay in (b1, b2, config.slow_decay)
        )
        coefficients = _Coefficients(
            mu_weight,
            slow_weight,
            cast_to_real(memory_weight, dtype),
            config.max_slow_ratio,
            cast_to_real(eps, dtype),
        )
        mean_squares, nu = second_moment.update(updates, state.nu, nu_weight)

        grads, structure = jax.tree.flatten(updates)
        slow_mus = jax.tree.leaves(state.memory) or [None] * len(grads)
        moments = jax.tree.leaves(state.mu), jax.tree.leaves(mean_squares), slow_mus
        results = [
            _update_leaf(coefficients, bool(nesterov), *leaves)
            for leaves in zip(grads, *moments, strict=True)
        ]
        directions, mu, memory = (
            jax.tree.unflatten(structure, [result[index] for result in results])
            for index in range(3)
        )
        count = optax.safe_increment(state.moment_count)
        return directions, ScaleByApFogdlAdamState(
            count, mu, nu, memory if has_memory else None
        )

    return optax.GradientTransformation(init_fn, update_fn)
