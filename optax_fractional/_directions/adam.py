"""Adam's direction, with a long memory and with horizons that grow with the run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_fractional import _trees, _validation
from optax_fractional._numerics import (
    cast_to_real,
    clip_modulus,
    get_statistics_dtype,
    safe_divide,
    safe_sqrt,
)
from optax_fractional._rates.bound import BoundConfig, compute_averaging_weight

# Caps the memory's horizon at 200 steps, so that it can follow a change of the data.
MEMORY_DECAY = 0.995
MAX_MEMORY_RATIO = 3.0


class ScaleByApFogdlAdamState(NamedTuple):
    """State of the direction of `ap_fogdl_adam` and `ap_fogdl_muon`.

    Attributes:
        moment_count: The number of gradients in the running means.
        mu: The running mean of the gradients.
        nu: The running mean of their squares.
        memory: A slower running mean of the gradients, or `None` at a weight of 0.
    """

    moment_count: jax.Array
    mu: optax.Updates
    nu: optax.Updates
    memory: optax.Updates | None


def _clip_memory(memory: jax.Array, mu: jax.Array) -> jax.Array:
    return clip_modulus(memory, MAX_MEMORY_RATIO * jnp.abs(mu))


def scale_by_adam_with_memory(
    *,
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    nesterov: bool,
    mu_dtype: DTypeLike | None,
    memory_weight: ArrayLike,
) -> optax.GradientTransformation:
    """Emits (mu + `memory_weight`·memory) / (√nu + `eps`).

    The memory is clipped to 3·|mu|, so it cannot carry a weight on across a plateau.
    At step t each decay is at most t / (t + 8). That replaces Adam's bias correction,
    under which the gradients of a steep start would shorten thousands of steps.
    """
    _validation.check_decay("b1", b1)
    _validation.check_decay("b2", b2)
    _validation.check_non_negative("eps", eps)
    _validation.check_non_negative("memory_weight", memory_weight)
    has_memory = isinstance(memory_weight, jax.Array) or memory_weight != 0

    def init_fn(params: optax.Params) -> ScaleByApFogdlAdamState:
        return ScaleByApFogdlAdamState(
            moment_count=jnp.zeros((), jnp.int32),
            mu=optax.tree.zeros_like(params, dtype=mu_dtype),
            nu=optax.tree.zeros_like(optax.tree.real(params)),
            memory=optax.tree.zeros_like(params) if has_memory else None,
        )

    def update_fn(
        updates: optax.Updates,
        state: ScaleByApFogdlAdamState,
        params: optax.Params | None = None,
    ) -> tuple[optax.Updates, ScaleByApFogdlAdamState]:
        del params
        dtype = get_statistics_dtype(updates)

        def limit_decay(decay: ArrayLike) -> jax.Array:
            count = jnp.asarray(state.moment_count, dtype)
            min_weight = 1 - cast_to_real(decay, dtype)
            return 1 - compute_averaging_weight(
                BoundConfig.horizon_ratio, count, min_weight
            )

        mu_decay = limit_decay(b1)
        mu = optax.tree.update_moment(updates, state.mu, mu_decay, 1)
        nu = optax.tree.update_moment_per_elem_norm(
            updates, state.nu, limit_decay(b2), 2
        )
        mean = optax.tree.update_moment(updates, mu, mu_decay, 1) if nesterov else mu
        memory = None
        if has_memory:
            memory_decay = limit_decay(MEMORY_DECAY)
            memory = optax.tree.update_moment(updates, state.memory, memory_decay, 1)
            clipped = jax.tree.map(_clip_memory, memory, mu)
            mean = optax.tree.add_scale(
                mean, cast_to_real(memory_weight, dtype), clipped
            )

        def normalize_leaf(mean: jax.Array, square: jax.Array) -> jax.Array:
            return safe_divide(mean, safe_sqrt(square) + cast_to_real(eps, dtype))

        directions = _trees.cast_like(jax.tree.map(normalize_leaf, mean, nu), updates)
        count = optax.safe_increment(state.moment_count)
        return directions, ScaleByApFogdlAdamState(count, mu, nu, memory)

    return optax.GradientTransformation(init_fn, update_fn)
