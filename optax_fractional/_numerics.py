"""Arithmetic that keeps its precision and has a finite derivative at zero."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike


def widen(x: ArrayLike) -> jax.Array:
    """Casts `x` to at least float32."""
    dtype = jnp.result_type(x)
    return jnp.asarray(x, jnp.float32 if dtype.itemsize < 4 else dtype)


def get_statistics_dtype(tree: optax.Params) -> DTypeLike:
    """Returns the real dtype of the most precise leaf, and at least float32."""
    bits = (jnp.finfo(jnp.result_type(leaf)).bits for leaf in jax.tree.leaves(tree))
    return jnp.float64 if max(bits, default=0) > 32 else jnp.float32


def cast_to_real(x: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Casts a hyperparameter, which `optax.inject_hyperparams` can make complex."""
    return jnp.asarray(jnp.real(x) if jnp.iscomplexobj(x) else x, dtype)


def widen_hyperparameter(x: Any) -> Any:
    """Returns a Python float, which promotes no dtype, or a widened real array."""
    return widen(jnp.real(x)) if isinstance(x, jax.Array) else float(x)


def is_constant_zero(value: Any) -> bool:
    """Returns whether an option is off for good, which an injected array is not."""
    return not (callable(value) or isinstance(value, jax.Array)) and value == 0


def evaluate_schedule(value: Any, step_count: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Returns a number, or a schedule's value at `step_count`, as a real array."""
    return cast_to_real(value(step_count) if callable(value) else value, dtype)


def multiply_conjugate(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns the terms of the real inner product ⟨x, y⟩."""
    return jnp.real(jnp.conj(x) * y)


def square_modulus(x: jax.Array) -> jax.Array:
    return multiply_conjugate(x, x)


def clip_modulus(x: jax.Array, limit: jax.Array) -> jax.Array:
    return jnp.sign(x) * jnp.minimum(jnp.abs(x), limit)


def safe_divide(a: ArrayLike, b: jax.Array, default: ArrayLike = 0.0) -> jax.Array:
    """Returns a / b where b is positive or NaN, and `default` elsewhere."""
    is_undefined = b <= 0
    return jnp.where(is_undefined, default, a / jnp.where(is_undefined, 1, b))


def safe_sqrt(x: jax.Array) -> jax.Array:
    """Returns the square root, with a derivative of 0 at 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def compute_averaging_weight(horizon_ratio: float, count: jax.Array) -> jax.Array:
    """Returns the weight of value number `count` + 1 in a running mean.

    It starts at 1, so the mean has no bias, and early values fade as a high power of
    the count, so a huge first value is soon forgotten.
    """
    return horizon_ratio / (horizon_ratio + count)


def update_mean(mean: jax.Array, value: ArrayLike, weight: ArrayLike) -> jax.Array:
    """Returns a running mean after `value`. Unlike a difference, it cancels nothing."""
    return (1 - weight) * mean + weight * value
