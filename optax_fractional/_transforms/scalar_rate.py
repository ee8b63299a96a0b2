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
    evaluate_schedule,
    multiply_conjugate,
    safe_divide,
    safe_sqrt,
    square_modulus,
    widen_hyperparameter,
)
from optax_fractional._rates import bound, secant_rate
from optax_fractional._rates.secant_rate import SecantRateConfig, SecantSums
from optax_fractional._reductions import LeafReducer
from optax_fractional._transforms.common import Mask, add_weight_decay, make_transform


class ScaleByApFogdlState(NamedTuple):
    """State of `ap_fogdl` and `scale_by_ap_fogdl`.

    Attributes:
        step_count: The number of updates.
        prev_params: The parameters of the last update, θ_{t−1}.
        prev_grads: The last nonzero gradient or, as the noise rises, a running mean.
        gradient_unit: The last gradient's norm. The next is divided by it, so that its
            square neither overflows nor underflows.
        leaf_scales: Each leaf's typical magnitude.
        rate_state: The scalar statistics of the rate.
        diagnostics: Vectors with one entry per leaf; see `get_diagnostics`.
        adaptive_rate: The last rate η.
        step_length: The last step's length η·‖d‖.
        distance_bound: The length that the step would have had under pure noise.
    """

    step_count: jax.Array
    prev_params: optax.Params
    prev_grads: optax.Updates
    gradient_unit: jax.Array
    leaf_scales: jax.Array
    rate_state: secant_rate.SecantRateState
    diagnostics: bound.LeafDiagnostics
    adaptive_rate: jax.Array
    step_length: jax.Array
    distance_bound: jax.Array


def _project_gradient(
    grads: optax.Updates,
    directions: optax.Updates,
    metrics: optax.Params,
    inverse_unit: jax.Array,
    reducer: LeafReducer,
) -> tuple[jax.Array, jax.Array]:
    """Returns the k for which k·d is the projection of P·g on d, and 1 − their cos².

    The Riemann–Liouville d does not vanish with the gradient, as the rate assumes.
    """

    def compute_terms(
        grad: jax.Array, direction: jax.Array, metric: jax.Array
    ) -> tuple[jax.Array, ...]:
        grad, direction = inverse_unit * grad, inverse_unit * direction
        return (
            multiply_conjugate(grad, direction),
            metric * square_modulus(grad),
            square_modulus(direction) / metric,
        )

    sums = reducer.sum_leaves(compute_terms, grads, directions, metrics)
    slope, grad_square, direction_square = map(jnp.sum, sums)
    projection = safe_divide(slope, direction_square)
    return projection, 1 - safe_divide(projection * slope, grad_square, 1)


def scale_by_scalar_rate(
    config: SecantRateConfig,
    derivative: Derivative,
    *,
    sign: int,
    amplification: ArrayLike,
    axis_name: Any,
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
        reducer = LeafReducer(params, axis_name)
        zero = jnp.zeros((), reducer.dtype)
        rate_state = secant_rate.init_secant_rate(config, zero)
        return ScaleByApFogdlState(
            jnp.zeros((), jnp.int32),
            params,
            _trees.make_wide_zeros(params),
            jnp.ones_like(zero),
            bound.init_scales(config.bound, params, reducer),
            rate_state,
            bound.summarize_step(rate_state.bound, zero, jnp.zeros_like(reducer.sizes)),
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
        reducer, count = LeafReducer(params, axis_name), state.step_count
        multiplier = evaluate_schedule(learning_rate, count, reducer.dtype)
        decay = weight_decay(count) if callable(weight_decay) else weight_decay
        grads = add_weight_decay(
            grads, params, widen_hyperparameter(decay), weight_decay_mask
        )
        directions, metrics, sensitivities = derivative.compute_directions(
            grads, params, steps, value, count
        )

        unit = jnp.asarray(state.gradient_unit)
        inverse_unit = 1 / unit
        projection, skew = jnp.ones_like(unit), jnp.zeros_like(unit)
        if derivative.name == "riemann_liouville":
            projection, skew = _project_gradient(
                grads, directions, metrics, inverse_unit, reducer
            )
            directions = optax.tree.scale(projection, directions)

        def compute_terms(
            grad: jax.Array,
            reference: jax.Array,
            direction: jax.Array,
            metric: jax.Array,
            param: jax.Array,
            step: jax.Array,
            scale: jax.Array,
        ) -> SecantSums:
            change = inverse_unit * (grad - reference)
            grad, direction = inverse_unit * grad, inverse_unit * direction
            return SecantSums(
                grad_square=square_modulus(grad),
                reference_square=square_modulus(inverse_unit * reference),
                change_square=square_modulus(change),
                change_metric_square=metric * square_modulus(change),
                change_dot_step=multiply_conjugate(change, step),
                step_square=square_modulus(step),
                step_metric_square=square_modulus(step) / metric,
                param_square=square_modulus(param),
                param_dot_step=multiply_conjugate(param, step),
                direction_square=square_modulus(direction),
                relative_direction_square=square_modulus(
                    direction / jnp.maximum(scale, jnp.abs(param))
                ),
            )

        trees = grads, state.prev_grads, directions, metrics, params, steps
        sums = reducer.sum_leaves(compute_terms, *trees, vectors=(state.leaf_scales,))
        param_rms = safe_sqrt(reducer.average(sums.param_square))
        scales = bound.shrink_scales(
            config.bound, state.leaf_scales, param_rms, reducer
        )
        rate_state, rate, bound_rate = secant_rate.update_secant_rate(
            config,
            state.rate_state,
            sums,
            unit=unit,
            metric_sensitivity=reducer.compute_max(sensitivities),
            last_length=state.step_length,
            skew=skew,
            sizes=jnp.maximum(reducer.sizes, 1),
            scales=scales,
            multiplier=multiplier,
            amplification=cast_to_real(amplification, reducer.dtype),
        )

        # A gradient that is zero or out of range says nothing about the rate. A NaN
        # still reaches the update, as 0·NaN.
        grad_norm = safe_sqrt(sums.grad_square.sum()) * unit
        results = jnp.hstack(jax.tree.leaves((rate_state, rate, bound_rate, sums)))
        is_valid = (grad_norm >= jnp.finfo(unit.dtype).tiny) & jnp.isfinite(
            results
        ).all()
        rate_state = optax.tree.where(is_valid, rate_state, state.rate_state)
        rate, bound_rate = jnp.where(is_valid, jnp.stack([rate, bound_rate]), 0)
        direction_squares = jnp.where(is_valid, sums.direction_square, 0)
        direction_norm = safe_sqrt(direction_squares.sum()) * unit
        step_rms = rate * unit * safe_sqrt(reducer.average(direction_squares))

        reference_decay = secant_rate.compute_reference_decay(config, rate_state)

        def update_reference(grad: jax.Array, reference: jax.Array) -> jax.Array:
            return jnp.where(
                is_valid, grad + reference_decay * (reference - grad), reference
            )

        return optax.tree.scale(
            sign * multiplier * rate, directions
        ), ScaleByApFogdlState(
            step_count=optax.safe_increment(count),
            prev_params=_trees.store_params(params, state.prev_params),
            prev_grads=jax.tree.map(update_reference, grads, state.prev_grads),
            gradient_unit=jax.lax.stop_gradient(jnp.where(is_valid, grad_norm, 1)),
            leaf_scales=scales,
            rate_state=rate_state,
            diagnostics=bound.summarize_step(
                rate_state.bound, projection * rate, step_rms
            ),
            adaptive_rate=projection * rate,
            step_length=rate * direction_norm,
            distance_bound=bound_rate * direction_norm,
        )

    return make_transform(init_fn, update_fn)
