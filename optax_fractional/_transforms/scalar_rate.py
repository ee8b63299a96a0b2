"""The fractional direction times one adaptive rate for the whole tree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_fractional import _trees, _validation
from optax_fractional._derivatives import Derivative
from optax_fractional._numerics import (
    cast_to_real,
    compute_averaging_weight,
    evaluate_schedule,
    multiply_conjugate,
    safe_divide,
    safe_sqrt,
    square_modulus,
    widen_hyperparameter,
)
from optax_fractional._rates import bound, diagnostics, secant, start
from optax_fractional._rates.bound import BoundConfig, BoundState
from optax_fractional._rates.diagnostics import LeafDiagnostics
from optax_fractional._rates.secant import SecantConfig, SecantState, SecantSums
from optax_fractional._reductions import Placement, Reduction, SliceReducer
from optax_fractional._rounding import round_updates
from optax_fractional._transforms.common import Mask, add_weight_decay, make_transform


class ScaleByApFogdlState(NamedTuple):
    """State of `ap_fogdl` and `scale_by_ap_fogdl`.

    Attributes:
        step_count: The number of updates.
        prev_params: The parameters of the last update, θ_{t−1}.
        prev_grads: The last nonzero gradient or, under noise, a running mean.
        scales: The scale σ of each leaf, or of each slice of a stack.
        bound_state: The scalar statistics of the bound.
        secant_state: Those of the secant rate.
        peak_sensitivity: With a fixed terminal, the peak of (1 − α)·max|g_i|.
        diagnostics: Vectors with one entry per leaf; see `get_diagnostics`.
        adaptive_rate: The last rate η.
        step_length: The last step's length η·‖d‖.
        distance_bound: The length that the step would have had under noise.
    """

    step_count: jax.Array
    prev_params: optax.Params
    prev_grads: optax.Updates
    scales: jax.Array
    bound_state: BoundState
    secant_state: SecantState
    peak_sensitivity: jax.Array
    diagnostics: LeafDiagnostics
    adaptive_rate: jax.Array
    step_length: jax.Array
    distance_bound: jax.Array


def _compute_projection_terms(
    grad: jax.Array, direction: jax.Array, metric: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return multiply_conjugate(grad, direction), square_modulus(direction) / metric


def _measure_leaf(
    reduction: Reduction,
    config: BoundConfig,
    scale: jax.Array,
    grad: jax.Array,
    reference: jax.Array,
    direction: jax.Array,
    metric: jax.Array,
    param: jax.Array,
    step: jax.Array,
) -> tuple[tuple, tuple]:
    """Returns the `SecantSums`, Σ|d|², Σ|d| and Σ|d|²·scale of one leaf."""
    change, square = grad - reference, square_modulus(direction)
    secant_terms = SecantSums(
        grad_square=square_modulus(grad),
        reference_square=square_modulus(reference),
        change_square=square_modulus(change),
        change_metric_square=metric * square_modulus(change),
        change_dot_step=multiply_conjugate(change, step),
        step_square=square_modulus(step),
        step_metric_square=square_modulus(step) / metric,
    )
    scale = reduction.broadcast(scale)
    scales = bound.compute_scales(config, param, scale, config.max_scale_limit * scale)
    terms = secant_terms, square, jnp.abs(direction), scales * square
    return (), jax.tree.map(reduction.sum, terms)


def scale_by_scalar_rate(
    config: BoundConfig,
    secant_config: SecantConfig,
    derivative: Derivative,
    placement: Placement,
    *,
    sign: int,
    amplification: ArrayLike,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Emits `sign` · `learning_rate` · η · d."""
    expected = "a factor in [1, 2), such as 1.9"
    _validation.check_number(
        "amplification", amplification, lambda x: 1 <= x < 2, expected
    )
    _validation.check_non_negative_or_schedule("learning_rate", learning_rate)
    _validation.check_non_negative_or_schedule("weight_decay", weight_decay)

    def init_fn(params: optax.Params) -> ScaleByApFogdlState:
        params = _trees.copy_params(params)
        reducer = SliceReducer(params, placement)
        zero = jnp.zeros((), reducer.dtype)
        bound_state = bound.init_bound(
            zero + config.initial_warmup, zero + config.max_scale_limit
        )
        return ScaleByApFogdlState(
            jnp.zeros((), jnp.int32),
            params,
            _trees.make_wide_zeros(params),
            start.measure_scales(config, params, reducer)[0],
            bound_state,
            secant.init_secant(secant_config, zero),
            jnp.zeros_like(zero),
            diagnostics.init_diagnostics(reducer, bound_state),
            *(jnp.zeros_like(zero) for _ in range(3)),
        )

    def update_fn(
        updates: optax.Updates,
        state: ScaleByApFogdlState,
        params: optax.Params | None = None,
        *,
        value: ArrayLike | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByApFogdlState]:
        del extra_args
        grads, params, steps = _trees.align_inputs(updates, params, state.prev_params)
        reducer, count = SliceReducer(params, placement), state.step_count
        multiplier = evaluate_schedule(learning_rate, count, reducer.dtype)
        old, sample_count = state.bound_state, state.bound_state.sample_count

        # The fractional direction, from the clipped gradient.
        decay = weight_decay(count) if callable(weight_decay) else weight_decay
        grads = add_weight_decay(
            grads, params, widen_hyperparameter(decay), weight_decay_mask
        )
        limit = bound.compute_grad_limit(config, old)
        grads = jax.tree.map(lambda grad: bound.clip_outliers(grad, limit), grads)
        directions, metrics, sensitivities = derivative.compute_directions(
            grads, params, steps, value, count
        )
        projection = jnp.ones((), reducer.dtype)
        if derivative.name == "riemann_liouville":
            # This d does not vanish with g, so it is scaled to P·g's projection on it.
            terms = reducer.sum_terms(
                _compute_projection_terms, grads, directions, metrics
            )
            projection = safe_divide(*map(jnp.sum, terms))
            directions = optax.tree.scale(projection, directions)

        # The sums, and the mean scale of the elements that d moves.
        trees = grads, state.prev_grads, directions, metrics, params, steps
        _, (sums, squares, abs_sums, scaled_squares) = reducer.map_leaves(
            _measure_leaf, state.scales, *trees, shared=config
        )
        sums, square, abs_sum = jax.tree.map(jnp.sum, (sums, squares, abs_sums))
        scale = safe_divide(jnp.sum(scaled_squares), square)

        # The secant rate for an exact gradient, and otherwise the bound.
        weight = compute_averaging_weight(config.horizon_ratio, sample_count)
        secant_state = secant.record_noise(
            secant_config, state.secant_state, sums, sample_count
        )
        secant_state = secant.record_lag(secant_state, sums, weight, old)
        secant_state, rate = secant.select_secant(secant_config, secant_state, sums)
        bound_rate = (
            bound.prepare_rate(config, old).compute_rate(square, abs_sum) * scale
        )
        bound_rate *= cast_to_real(amplification, reducer.dtype)
        bound_rate *= secant.compute_lag_factor(secant_config, state.secant_state)
        probe_rate = secant_config.probe_factor * bound_rate
        bound_rate = jnp.where(sample_count == 0, probe_rate, bound_rate)
        rate = jnp.where(rate > 0, rate, bound_rate)

        # No step is much longer than the bound after its warm-up.
        decay = bound.compute_decay(config, old)
        limit = secant_config.max_step_ratio * config.max_relative_step * decay
        rate = jnp.minimum(rate, limit * scale * safe_divide(abs_sum, square))
        sensitivity = state.peak_sensitivity
        if sensitivities:
            # Only steps that change the metric slowly keep θ sparse.
            sensitivity = jnp.maximum(sensitivity, reducer.compute_max(sensitivities))
            rate = jnp.minimum(rate, safe_divide(decay, sensitivity, rate))

        # A gradient that is zero or not finite leaves the statistics as they were.
        grad_dot_reference = (
            sums.grad_square + sums.reference_square - sums.change_square
        ) / 2
        record = bound.StepRecord(
            slope=safe_divide(grad_dot_reference, safe_sqrt(sums.reference_square)),
            grad_square=sums.grad_square,
            step_norm=safe_sqrt(sums.step_square),
            # The scales have no limit to lift, and no later weight decay changes ḡ.
            outward_square=jnp.zeros_like(square),
            direction_square=square,
            direction_abs_sum=abs_sum,
            scale=scale,
            rate=rate,
            multiplier=multiplier,
        )
        secant_state, old_share = secant.weigh_reference(
            secant_config, secant_state, rate, sample_count
        )
        is_valid = (sums.grad_square > 0) & jnp.isfinite(sums.grad_square)
        bound_state, secant_state, sensitivity = optax.tree.where(
            is_valid,
            (bound.update_bound(config, old, record), secant_state, sensitivity),
            (old, state.secant_state, state.peak_sensitivity),
        )

        def update_reference(grad: jax.Array, reference: jax.Array) -> jax.Array:
            return jnp.where(is_valid, grad + old_share * (reference - grad), reference)

        updates = optax.tree.scale(-multiplier * rate, directions)
        updates = round_updates(updates, params, state.prev_params, count)
        return optax.tree.scale(-sign, updates), ScaleByApFogdlState(
            optax.safe_increment(count),
            _trees.store_params(params, state.prev_params),
            jax.tree.map(update_reference, grads, state.prev_grads),
            state.scales,
            bound_state,
            secant_state,
            sensitivity,
            diagnostics=diagnostics.summarize_step(
                reducer,
                old,
                rate=projection * rate,
                step_square=rate * (rate * squares),
                boost=safe_divide(scaled_squares / state.scales, squares, 1),
            ),
            adaptive_rate=projection * rate,
            step_length=rate * safe_sqrt(square),
            distance_bound=bound_rate * safe_sqrt(square),
        )

    return make_transform(init_fn, update_fn)
