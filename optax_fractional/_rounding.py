"""Stochastic rounding, which keeps steps below a half-precision weight's resolution."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

# With the 11 significant bits of float16, a sum with such a fraction is still exact.
_RANDOM_BIT_COUNT = 12
_EXPONENT_MASK = np.uint32(0x7F800000)
# The multipliers of the finalizer of MurmurHash3, and 2^32 over the golden ratio.
_HASH_MULTIPLIERS = np.uint32([0x85EBCA6B, 0xC2B2AE35])
_COUNT_MULTIPLIER = np.uint32(0x9E3779B9)


def _hash_to_fraction(bits: jax.Array, count: jax.Array) -> jax.Array:
    """Returns uniform numbers in (0, 1) that need no key and no element index."""
    bits += count.astype(jnp.uint32) * _COUNT_MULTIPLIER
    for multiplier in _HASH_MULTIPLIERS:
        bits = (bits ^ (bits >> 16)) * multiplier
    integers = (bits >> (32 - _RANDOM_BIT_COUNT)).astype(jnp.float32)
    return (integers + 0.5) / 2**_RANDOM_BIT_COUNT


@jax.jit(static_argnames="dtype")
def _round_update(
    update: jax.Array, param: jax.Array, count: jax.Array, dtype: DTypeLike
) -> jax.Array:
    target = jax.lax.stop_gradient(param + update).astype(jnp.float32)
    bits, limits = target.view(jnp.uint32), jnp.finfo(dtype)
    # XLA flushes the subnormal numbers of float32, and so those of bfloat16, to 0.
    min_spacing = max(float(limits.smallest_subnormal), float(jnp.finfo("f4").tiny))
    spacing = (bits & _EXPONENT_MASK).view(jnp.float32) * float(limits.eps)
    spacing = jnp.maximum(spacing, min_spacing)
    rounded = spacing * jnp.floor(target / spacing + _hash_to_fraction(bits, count))
    return update + jax.lax.stop_gradient(rounded - param - update)


def round_updates(
    updates: optax.Updates, params: optax.Params, like: optax.Params, count: jax.Array
) -> optax.Updates:
    """Rounds each θ + update to one of its two neighbors in the dtype of `like`.

    The probabilities keep the mean update. Leaves of at least 32 bits are unchanged.
    """

    def round_leaf(update: jax.Array, param: jax.Array, stored: jax.Array) -> jax.Array:
        if stored.dtype.itemsize >= 4:
            return update
        return _round_update(update, param, count, stored.dtype)

    return jax.tree.map(round_leaf, updates, params, like)
