"""The Caputo factor and a per-leaf rate on any direction."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_fractional import _trees, _validation, _xla
from optax_fractional._derivatives import Derivative
from optax_fractional._numerics import (
    cast_to_real,
    clip_modulus,
    evaluate_schedule,
    multiply_conjugate,
    safe_divide,
    safe_sqrt,
    square_modulus,
    widen,
)
from optax_fractional._rates import bound, leaf_rate
from optax_fractional._rates.leaf_rate import LeafRate, LeafRateConfig, StepSums
from optax_fractional._reductions import LeafReducer, get_bound_axes
from optax_fractional._transforms.common import Mask, evaluate_mask, make_transform


class WrapWithApFogdlState(NamedTuple):
    """State of `wrap_with_ap_fogdl`, `ap_fogdl_adam` and `ap_fogdl_muon`.

    Attributes:
        step_count: The number of updates.
        prev_params: The parameters of the last update, θ_{t−1}.
        direction_state: The state of the wrapped direction.
        leaf_scales: Each leaf's typical magnitude.
        rate_state: The statistics of the rate, as vectors with one entry per leaf.
        diagnostics: Likewise; see `get_diagnostics`.
        adaptive_rate: `step_length` / ‖d‖, a mean of the per-leaf rates.
        step_length: The norm of the last step, before `learning_rate` and weight decay.
        distance_bound: The norm of a step in which each element moves by its bound.
    """

    step_count: jax.Array
    prev_params: optax.Params
    direction_state: optax.OptState
    leaf_scales: jax.Array
    rate_state: leaf_rate.LeafRateState
    diagnostics: bound.LeafDiagnostics
    adaptive_rate: jax.Array
    step_length: jax.Array
    distance_bound: jax.Array


class _Decays(NamedTuple):
    """The coefficients of the weight decays, which are 0 for a masked leaf."""

    weight: jax.Array
    diffusion: jax.Array | None  # Over the leaf's size.


def _measure_gradient(
    compute_sum: Callable[[jax.Array], jax.Array],
    rate: LeafRate,
    grad: jax.Array,
    param: jax.Array,
    step: jax.Array,
) -> tuple[tuple[jax.Array, jax.Array], StepSums]:
    """Returns the clipped gradient and the last step of one leaf, and their sums."""
    grad_square = compute_sum(square_modulus(grad))
    step = _xla.schedule_after(step, grad_square)
    clipped = rate.compute_clip_factor(safe_sqrt(grad_square)) * grad
    return (clipped.astype(grad.dtype), step), StepSums(
        grad_square=grad_square,
        step_square=compute_sum(square_modulus(step)),
        param_square=compute_sum(square_modulus(param)),
        grad_dot_step=compute_sum(multiply_conjugate(grad, step)),
        param_dot_step=compute_sum(multiply_conjugate(param, step)),
    )


def _scale_direction(
    config: LeafRateConfig,
    multiplier: jax.Array,
    compute_sum: Callable[[jax.Array], jax.Array],
    scalars: tuple[LeafRate, _Decays],
    direction: jax.Array,
    param: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Returns the update of one leaf, and its direction's squared norm and size."""
    rate, decays = scalars
    square = compute_sum(square_modulus(direction))
    # Unlike an RMS, Σ|d|² / Σ|d| ignores the zeros of a sparse direction.
    size = safe_divide(square, compute_sum(jnp.abs(direction)))
    unit_rate = rate.compute_rate(config, size)
    step = unit_rate * rate.limit_scale(jnp.abs(param)) * direction
    step += decays.weight * rate.relative_step * rate.decay * param
    if decays.diffusion is not None and param.ndim > 1:
        # Unclipped, this decay would keep weights from a distant optimum.
        clipped = clip_modulus(param, config.bound.max_growth**2 * rate.scale)
        relative_square = (unit_rate * rate.decay) ** 2 * square
        step += decays.diffusion * multiplier * relative_square * clipped
    return -multiplier * step, (square, size)


def wrap_with_leaf_rate(
    config: LeafRateConfig,
    direction: optax.GradientTransformation,
    derivative: Derivative,
    *,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    weight_decay_mask: Mask,
    axis_name: Any,
    diffusion_decay: ArrayLike = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Emits the descent step along `direction`."""
    if not (hasattr(direction, "init") and hasattr(direction, "update")):
        raise ValueError(
            f"Got direction={direction!r}. Pass an optax.GradientTransformation that "
            "emits an ascent direction, such as optax.scale_by_lion()."
        )
    _validation.check_non_negative_or_schedule("learning_rate", learning_rate)
    _validation.check_non_negative_or_schedule("weight_decay", weight_decay)
    _validation.check_non_negative("diffusion_decay", diffusion_decay)
    has_diffusion_decay = isinstance(diffusion_decay, jax.Array) or diffusion_decay != 0
    direction = optax.with_extra_args_support(direction)

    def init_fn(params: optax.Params) -> WrapWithApFogdlState:
        params = _trees.copy_params(params)
        reducer = LeafReducer(params, axis_name)
        zeros = jnp.zeros_like(reducer.sizes)
        rate_state = leaf_rate.init_leaf_rate(config, zeros)
        return WrapWithApFogdlState(
            jnp.zeros((), jnp.int32),
            params,
            direction.init(jax.tree.map(widen, _trees.copy_params(params))),
            leaf_rate.init_scales(
                config.bound.min_scale, params, get_bound_axes(axis_name)
            ),
            rate_state,
            bound.summarize_step(rate_state.bound, zeros, zeros),
            *(jnp.zeros((), reducer.dtype) for _ in range(3)),
        )

    def update_fn(
        updates: optax.Updates,
        state: WrapWithApFogdlState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, WrapWithApFogdlState]:
        grads, params, steps = _trees.align_inputs(updates, params, state.prev_params)
        reducer, count = LeafReducer(params, axis_name), state.step_count
        real_count = jnp.asarray(count, reducer.dtype)
        multiplier = evaluate_schedule(learning_rate, count, reducer.dtype)

        rate = leaf_rate.compute_leaf_rate(config, state.rate_state, state.leaf_scales)
        unflatten = functools.partial(jax.tree.unflatten, jax.tree.structure(params))

        # The fractional direction, from the clipped gradient.
        pairs, sums = reducer.map_leaves(_measure_gradient, rate, grads, params, steps)
        grads, steps = (unflatten(pair[i] for pair in pairs) for i in (0, 1))
        directions, direction_state = direction.update(
            grads, state.direction_state, params, **extra_args
        )
        directions, *_ = derivative.compute_directions(
            directions, params, steps, None, count
        )

        # The step, with both weight decays.
        mask = jnp.array(evaluate_mask(weight_decay_mask, params), reducer.dtype)
        diffusion = reducer.average(mask) * cast_to_real(diffusion_decay, reducer.dtype)
        decays = _Decays(
            mask * evaluate_schedule(weight_decay, count, reducer.dtype),
            diffusion if has_diffusion_decay else None,
        )
        updates, (direction_square, direction_size) = reducer.map_leaves(
            functools.partial(_scale_direction, config, multiplier),
            (rate, decays),
            directions,
            params,
        )

        # The statistics for the next step.
        param_rms = safe_sqrt(reducer.average(sums.param_square))
        scales = bound.shrink_scales(
            config.bound, state.leaf_scales, param_rms, reducer
        )
        leaves = jax.tree.leaves(state.prev_params)
        record = leaf_rate.StepRecord(
            sums,
            direction_size=direction_size,
            param_rms=param_rms,
            step_rms=safe_sqrt(reducer.average(sums.step_square)),
            emitted_rms=state.diagnostics.step_rms,
            resolution=jnp.array(
                [float(jnp.finfo(x.dtype).eps) for x in leaves], reducer.dtype
            ),
            is_matrix=jnp.array([x.ndim > 1 for x in leaves], reducer.dtype),
        )
        rate_state = leaf_rate.update_leaf_rate(
            config,
            state.rate_state,
            rate,
            record,
            multiplier=multiplier,
            count=real_count,
        )

        # For the diagnostics, every element counts as having its leaf's RMS.
        rates = rate.compute_rate(config, direction_size) * rate.limit_scale(param_rms)
        step_rms = rates * safe_sqrt(reducer.average(direction_square))
        step_length = safe_sqrt(jnp.sum(reducer.sizes * step_rms**2))
        bound_rms = rate.relative_step * rate.limit_scale(param_rms)
        return unflatten(updates), WrapWithApFogdlState(
            step_count=optax.safe_increment(count),
            prev_params=_trees.store_params(params, state.prev_params),
            direction_state=direction_state,
            leaf_scales=scales,
            rate_state=rate_state,
            diagnostics=bound.summarize_step(state.rate_state.bound, rates, step_rms),
            adaptive_rate=safe_divide(step_length, safe_sqrt(direction_square.sum())),
            step_length=step_length,
            distance_bound=safe_sqrt(jnp.sum(reducer.sizes * bound_rms**2)),
        )

    return make_transform(init_fn, update_fn)
