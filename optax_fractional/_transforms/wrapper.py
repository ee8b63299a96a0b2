"""The Caputo factor and a per-leaf rate on any direction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_fractional import _trees, _validation, _xla
from optax_fractional._derivatives import Derivative
from optax_fractional._numerics import (
    clip_modulus,
    evaluate_schedule,
    is_constant_zero,
    multiply_conjugate,
    safe_divide,
    safe_sqrt,
    square_modulus,
    widen,
)
from optax_fractional._rates import bound, diagnostics, start
from optax_fractional._rates.bound import BoundConfig, BoundState
from optax_fractional._rates.diagnostics import LeafDiagnostics
from optax_fractional._reductions import Placement, Reduction, SliceReducer
from optax_fractional._rounding import round_updates
from optax_fractional._transforms.common import Mask, evaluate_mask, make_transform


class WrapWithApFogdlState(NamedTuple):
    """State of `wrap_with_ap_fogdl`, `ap_fogdl_adam` and `ap_fogdl_muon`.

    Attributes:
        step_count: The number of updates.
        prev_params: The parameters of the last update, θ_{t−1}.
        direction_state: The state of the wrapped direction.
        scales: The scale σ of each leaf, or of each slice of a stack.
        bound_state: The statistics of the rate, as vectors like `scales`.
        diagnostics: Vectors with one entry per leaf; see `get_diagnostics`.
        adaptive_rate: `step_length` / ‖d‖, a mean of the per-leaf rates.
        step_length: The norm of the last step, before `learning_rate` and weight decay.
        distance_bound: The norm of a step in which each element moves by its bound.
    """

    step_count: jax.Array
    prev_params: optax.Params
    direction_state: optax.OptState
    scales: jax.Array
    bound_state: BoundState
    diagnostics: LeafDiagnostics
    adaptive_rate: jax.Array
    step_length: jax.Array
    distance_bound: jax.Array


class _StepInputs(NamedTuple):
    """Each slice's values for a step. A decay is `None` if it is off."""

    rate_terms: bound.RateTerms
    min_scale: jax.Array
    max_scale: jax.Array
    weight_decay: jax.Array | None
    diffusion_decay: jax.Array | None


def _measure_gradient(
    reduction: Reduction,
    _: None,
    limit: jax.Array,
    grad: jax.Array,
    step: jax.Array,
    param: jax.Array,
) -> tuple[tuple, tuple]:
    """Returns a leaf's clipped g and Δ, and ‖g‖², ⟨g, Δ⟩, ‖Δ‖², `outward_square`."""
    grad = bound.clip_outliers(grad, reduction.broadcast(limit)).astype(grad.dtype)
    grad_square = reduction.sum(square_modulus(grad))
    step = _xla.schedule_after(step, reduction.broadcast(grad_square))
    outward = -multiply_conjugate(grad, jnp.sign(param)) * jnp.abs(grad)
    terms = multiply_conjugate(grad, step), square_modulus(step), outward
    return (grad, step), (grad_square, *map(reduction.sum, terms))


def _scale_direction(
    reduction: Reduction,
    config: BoundConfig,
    inputs: _StepInputs,
    direction: jax.Array,
    param: jax.Array,
) -> tuple[tuple, tuple]:
    """Returns one leaf's update, and the sums Σ|d|², Σ|d| and Σ|d · scale|²."""
    size = reduction.sum(square_modulus(direction)), reduction.sum(jnp.abs(direction))
    rate = reduction.broadcast(inputs.rate_terms.compute_rate(*size))
    min_scale, max_scale = map(
        reduction.broadcast, (inputs.min_scale, inputs.max_scale)
    )
    scaled = direction * bound.compute_scales(config, param, min_scale, max_scale)
    step = rate * scaled
    if inputs.weight_decay is not None:
        step += reduction.broadcast(inputs.weight_decay) * param
    if inputs.diffusion_decay is not None:
        # Unclipped, this decay would keep weights from a distant optimum.
        clipped = clip_modulus(param, min_scale / config.magnitude_weight)
        coefficient = reduction.broadcast(inputs.diffusion_decay)
        step += coefficient * square_modulus(rate * direction) * clipped
    return (-step,), (*size, reduction.sum(square_modulus(scaled)))


def wrap_with_leaf_rate(
    config: BoundConfig,
    direction: optax.GradientTransformation,
    derivative: Derivative,
    placement: Placement,
    *,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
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
    direction = optax.with_extra_args_support(direction)

    def init_fn(params: optax.Params) -> WrapWithApFogdlState:
        params = _trees.copy_params(params)
        reducer = SliceReducer(params, placement)
        scales, bound_state = start.init_leaf_bounds(config, params, reducer)
        return WrapWithApFogdlState(
            jnp.zeros((), jnp.int32),
            params,
            direction.init(jax.tree.map(widen, _trees.copy_params(params))),
            scales,
            bound_state,
            diagnostics.init_diagnostics(reducer, bound_state),
            *(jnp.zeros((), reducer.dtype) for _ in range(3)),
        )

    def update_fn(
        updates: optax.Updates,
        state: WrapWithApFogdlState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, WrapWithApFogdlState]:
        grads, params, steps = _trees.align_inputs(updates, params, state.prev_params)
        reducer, count = SliceReducer(params, placement), state.step_count
        multiplier = evaluate_schedule(learning_rate, count, reducer.dtype)
        old = state.bound_state

        # The fractional direction, from the clipped gradient.
        limit = bound.compute_grad_limit(config, old)
        (grads, steps), sums = reducer.map_leaves(
            _measure_gradient, limit, grads, steps, params
        )
        grad_square, grad_dot_step, step_square, outward_square = sums
        directions, direction_state = direction.update(
            grads, state.direction_state, params, **extra_args
        )
        directions, *_ = derivative.compute_directions(
            directions, params, steps, None, count
        )

        # The step. Only the direction's size is from this step, so that no leaf waits
        # for the gradient of another.
        terms = bound.prepare_rate(config, old)
        mask = reducer.repeat(evaluate_mask(weight_decay_mask, params))
        unevenness = bound.compute_evenness(config, old) ** -config.unevenness_power

        def compute_decay(option: Any, factor: jax.Array) -> jax.Array | None:
            if is_constant_zero(option):
                return None
            return mask * factor * evaluate_schedule(option, count, reducer.dtype)

        inputs = _StepInputs(
            terms._replace(relative_step=multiplier * terms.relative_step),
            state.scales,
            state.scales * old.scale_limit,
            compute_decay(weight_decay, multiplier * terms.relative_step),
            compute_decay(diffusion_decay, reducer.is_matrix * unevenness),
        )
        (updates,), (square, abs_sum, scaled_square) = reducer.map_leaves(
            _scale_direction,
            inputs,
            directions,
            params,
            shared=config,
        )

        # The statistics for the next step.
        mean_scales = safe_sqrt(safe_divide(scaled_square, square, state.scales**2))
        rates = terms.compute_rate(square, abs_sum) * mean_scales
        record = bound.StepRecord(
            slope=safe_divide(-grad_dot_step, safe_sqrt(step_square)),
            grad_square=grad_square,
            step_norm=safe_sqrt(step_square),
            outward_square=outward_square,
            direction_square=square,
            direction_abs_sum=abs_sum,
            scale=mean_scales,
            rate=rates,
            multiplier=multiplier,
        )
        step_length = safe_sqrt(jnp.sum(rates**2 * square))
        bound_rms = terms.relative_step * mean_scales
        updates = round_updates(updates, params, state.prev_params, count)
        return updates, WrapWithApFogdlState(
            step_count=optax.safe_increment(count),
            prev_params=_trees.store_params(params, state.prev_params),
            direction_state=direction_state,
            scales=state.scales,
            bound_state=bound.update_bound(config, old, record),
            diagnostics=diagnostics.summarize_step(
                reducer,
                old,
                rate=rates,
                step_square=rates**2 * square,
                boost=mean_scales / state.scales,
            ),
            adaptive_rate=safe_divide(step_length, safe_sqrt(square.sum())),
            step_length=step_length,
            distance_bound=safe_sqrt(jnp.sum(reducer.sizes * bound_rms**2)),
        )

    return make_transform(init_fn, update_fn)
