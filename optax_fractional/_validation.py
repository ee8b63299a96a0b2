"""Errors for bad arguments. Each names the argument and its value, and gives a fix."""

import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax


def _list_unrounded_values(value: Any) -> list[float]:
    """Returns the real numbers that `value` can stand for: none if it is no number.

    `optax.inject_hyperparams` casts to the dtype of the parameters. That can make a
    valid value complex, or round it onto the boundary of its range.
    """
    number = np.asarray(value)
    if isinstance(value, jax.Array) and not number.imag.any():
        number = number.real
    if number.ndim or number.dtype.kind not in "iufV":
        return []
    if jnp.issubdtype(number.dtype, jnp.floating) and number.itemsize < 4:
        limits = np.array([-np.inf, number, np.inf], number.dtype)
        return [float(x) for x in np.nextafter(number, limits)]
    return [float(number)]


def check_number(
    name: str, value: Any, is_valid: Callable[[float], bool], expected: str
) -> None:
    """Checks that `value` is a finite real scalar for which `is_valid` holds."""
    if isinstance(value, jax.core.Tracer):
        if value.ndim == 0:
            return
    elif any(math.isfinite(x) and is_valid(x) for x in _list_unrounded_values(value)):
        return
    hint = " To schedule it, use optax.inject_hyperparams." * callable(value)
    raise ValueError(f"Got {name}={value!r}. Pass {expected}.{hint}")


def check_non_negative(name: str, value: Any) -> None:
    check_number(name, value, lambda x: x >= 0, "a number that is at least 0")


def check_non_negative_or_schedule(name: str, value: Any) -> None:
    if not callable(value):
        check_non_negative(name, value)


def check_positive(name: str, value: Any) -> None:
    check_number(name, value, lambda x: x > 0, "a number above 0")


def check_decay(name: str, value: Any) -> None:
    check_number(name, value, lambda x: 0 <= x < 1, "a number in [0, 1), such as 0.9")


def check_has_params(params: optax.Params | None) -> None:
    if params is None:
        raise ValueError(
            "Got params=None, but a fractional derivative needs the parameters. "
            "Call optimizer.update(grads, state, params)."
        )


def check_loss_value(value: Any) -> None:
    if value is None or jnp.ndim(value) != 0:
        raise ValueError(
            f"Got value={value!r}, but the Riemann–Liouville derivative needs the "
            "loss, a scalar. Call optimizer.update(grads, state, params, value=loss)."
        )


def check_leaf_dtypes(name: str, tree: optax.Params) -> None:
    """Rejects integer, boolean and `float0` leaves."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
        if not jnp.issubdtype(dtype, jnp.inexact):
            kind = "float0" if dtype == jax.dtypes.float0 else dtype
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has dtype {kind}, which cannot "
                "be trained. Make it a float, or exclude it with optax.masked."
            )


def check_shape(name: str, path: jax.tree_util.KeyPath, leaf: Any, param: Any) -> None:
    try:
        chex.assert_equal_shape([jax.typeof(leaf), jax.typeof(param)])
    except AssertionError:
        raise ValueError(
            f"{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but the "
            f"parameter has shape {jnp.shape(param)}."
        ) from None


def check_inexact_dtype(name: str, dtype: Any) -> None:
    try:
        is_valid = dtype is None or jnp.issubdtype(jnp.dtype(dtype), jnp.inexact)
    except TypeError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"Got {name}={dtype!r}. Pass a floating-point dtype, such as jnp.bfloat16."
        )


def check_flag(name: str, value: Any) -> None:
    is_number = isinstance(
        value, int | float | np.number | np.bool_ | np.ndarray | jax.Array
    )
    if not is_number or jnp.ndim(value) != 0:
        raise ValueError(f"Got {name}={value!r}. Pass True or False for each leaf.")
