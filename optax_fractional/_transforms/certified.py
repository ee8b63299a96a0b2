"""The certified rate. `docs/proof.md` proves what it guarantees."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_fractional import _trees, _validation
from optax_fractional._derivatives import Derivative
from optax_fractional._numerics import (
    cast_to_real,
    get_statistics_dtype,
    multiply_conjugate,
    safe_divide,
    safe_sqrt,
    square_modulus,
)
from optax_fractional._reductions import Placement, SliceReducer
from optax_fractional._transforms.common import count_steps_if_scheduled
from optax_fractional.smoothness import Smoothness


class ScaleByCertifiedState(NamedTuple):
    """State of `ap_fogdl_certified`.

    Attributes:
        prev_params: The parameters of the last update, θ_{t−1}.
        adaptive_rate: The last rate η.
        step_length: The last step's length η·‖d‖.
        distance_bound: The bound ρ on that length.
        smoothness_bound: The last L(‖θ‖ + ρ), with the weight decay.
    """

    prev_params: optax.Params
    adaptive_rate: jax.Array
    step_length: jax.Array
    distance_bound: jax.Array
    smoothness_bound: jax.Array


def _make_bound_function(
    smoothness: ArrayLike | Smoothness,
) -> Callable[[jax.Array], ArrayLike]:
    """Checks the user's bound and returns it as the function L(B)."""
    if isinstance(smoothness, Smoothness):
        return smoothness.within
    if callable(smoothness):
        raise ValueError(
            f"Got smoothness={smoothness!r}, which is callable. Pass a number, the "
            "result of a function in optax_fractional.smoothness, or an object whose "
            "method within(radius) gives the bound."
        )
    expected = "a number above 0, or a bound from optax_fractional.smoothness"
    _validation.check_number("smoothness", smoothness, lambda x: x > 0, expected)
    return lambda radius: smoothness


def _cast_with_margin(x: ArrayLike, dtype: DTypeLike, sign: int) -> jax.Array:
    """Casts `x`, and moves it by `sign` past any rounding to half precision.

    `optax.inject_hyperparams` casts to the dtype of the parameters.
    """
    is_half = isinstance(x, jax.Array) and x.dtype in (jnp.bfloat16, jnp.float16)
    margin = float(jnp.finfo(jnp.result_type(x)).eps) if is_half else 0.0
    return cast_to_real(x, dtype) * (1 + sign * margin)


def _normalize_tree(tree: Any, reducer: SliceReducer) -> tuple[Any, jax.Array]:
    """Divides `tree` by its ℓ1 norm, so that no square overflows, and returns that."""
    norm, limits = reducer.sum_terms(jnp.abs, tree).sum(), jnp.finfo(reducer.dtype)
    unit = jnp.where(norm > 0, jnp.clip(norm, 4 * limits.tiny, limits.max / 8), 1)
    unit = jax.lax.stop_gradient(unit)
    return optax.tree.scale(1 / unit, tree), unit


def _compute_terms(
    grad: jax.Array, direction: jax.Array, param: jax.Array
) -> tuple[jax.Array, ...]:
    slope = multiply_conjugate(grad, direction)
    return slope, square_modulus(direction), square_modulus(param)


def scale_by_certified_rate(
    smoothness: ArrayLike | Smoothness,
    derivative: Derivative,
    amplification: ArrayLike,
    max_step: ArrayLike,
    weight_decay: ArrayLike,
    axis_name: Any,
) -> optax.GradientTransformationExtraArgs:
    """Emits +η·d for gradients that already include the weight decay."""
    compute_bound = _make_bound_function(smoothness)
    expected = "a factor in (0, 2), such as 1.9"
    _validation.check_number(
        "amplification", amplification, lambda x: 0 < x < 2, expected
    )
    _validation.check_positive("max_step", max_step)

    def init_fn(params: optax.Params) -> ScaleByCertifiedState:
        params = _trees.copy_params(params)
        dtype = get_statistics_dtype(params)
        return ScaleByCertifiedState(params, *(jnp.zeros((), dtype) for _ in range(4)))

    def update_fn(
        step_count: ArrayLike,
        updates: optax.Updates,
        state: ScaleByCertifiedState,
        params: optax.Params | None = None,
        *,
        value: ArrayLike | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByCertifiedState]:
        del extra_args
        grads, params, steps = _trees.align_inputs(updates, params, state.prev_params)
        directions, *_ = derivative.compute_directions(
            grads, params, steps, value, step_count
        )

        reducer = SliceReducer(params, Placement(axis_name))
        trees, (grad_unit, direction_unit, param_unit) = zip(
            *(_normalize_tree(tree, reducer) for tree in (grads, directions, params)),
            strict=True,
        )
        sums = reducer.sum_terms(_compute_terms, *trees)
        grad_dot_direction, direction_square, param_square = map(jnp.sum, sums)
        slope = safe_divide(grad_dot_direction, safe_sqrt(direction_square)) * grad_unit

        dtype = reducer.dtype
        max_length = cast_to_real(max_step, dtype)
        radius = safe_sqrt(param_square) * param_unit + max_length
        bound = _cast_with_margin(compute_bound(radius), dtype, 1)
        bound += _cast_with_margin(weight_decay, dtype, 1)
        length = safe_divide(
            _cast_with_margin(amplification, dtype, -1) * slope, bound, max_length
        )
        length = jnp.where(slope <= 0, 0, jnp.minimum(length, max_length))
        rate = safe_divide(length, safe_sqrt(direction_square) * direction_unit)

        prev_params = _trees.store_params(params, state.prev_params)
        return optax.tree.scale(rate, directions), ScaleByCertifiedState(
            prev_params, rate, length, max_length, bound
        )

    return count_steps_if_scheduled(derivative, init_fn, update_fn)
