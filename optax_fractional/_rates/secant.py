"""The adaptive Barzilai–Borwein rate, and the statistics of the scalar rate's input.

`docs/method.md` has the equations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_fractional._numerics import safe_divide, safe_sqrt, update_mean
from optax_fractional._rates.bound import BoundState


class SecantConfig(NamedTuple):
    """The constants that only the scalar rate has.

    Attributes:
        probe_factor: The factor on the first step, so that any change of the gradient
            over it is noise.
        max_curvature_ratio: A later change is noise too, if it exceeds this many times
            the largest change per unit of step so far.
        floor_factor: The noise stays above this many times any such change, since a
            smoothed gradient never again shows all of it.
        max_noise: Gradients count as exact while the noise q is below this.
        noise_growth: The largest factor by which q rises in one step.
        min_noise: Added to q, so that it can rise from 0.
        reference_decay: The decay of the reference gradient under noise.
        secant_alignment: The long secant is used once the short one is this fraction
            of it. Each short step lowers the fraction.
        max_step_ratio: The limit of any step over the bound, undamped and warmed up.
        lag_cosine: The mean cos(−y, Δ) that shows a momentum in the input.
        lag_factor: The factor on the steps along such an input.
    """

    probe_factor: float = 0.003
    max_curvature_ratio: float = 100.0
    floor_factor: float = 100.0
    max_noise: float = 0.05
    noise_growth: float = 1.1
    min_noise: float = 1e-5
    reference_decay: float = 0.97
    secant_alignment: float = 0.7
    max_step_ratio: float = 10.0
    lag_cosine: float = 0.03
    lag_factor: float = 0.1


class SecantState(NamedTuple):
    """The statistics of the scalar rate's input.

    Attributes:
        noise_floor: The largest change that its step was too short to explain.
        peak_curvature: The largest ‖y‖ / ‖Δ‖.
        mean_lag: The running mean of cos(−y, Δ). Curvature makes it negative, and noise
            that persists between steps makes it positive.
        reference_weight: The decayed sum of the rates in the reference gradient.
    """

    noise: jax.Array
    noise_floor: jax.Array
    peak_curvature: jax.Array
    mean_lag: jax.Array
    mean_change_square: jax.Array
    reference_weight: jax.Array
    last_short_rate: jax.Array
    required_alignment: jax.Array


class SecantSums(NamedTuple):
    """Sums over g, its reference ḡ, y = g − ḡ, the last step Δ and the metric P."""

    grad_square: jax.Array
    reference_square: jax.Array
    change_square: jax.Array
    change_metric_square: jax.Array  # ⟨y, P·y⟩
    change_dot_step: jax.Array
    step_square: jax.Array
    step_metric_square: jax.Array  # ⟨Δ, Δ/P⟩


def init_secant(config: SecantConfig, zero: jax.Array) -> SecantState:
    state = SecantState(*(jnp.zeros_like(zero) for _ in SecantState._fields))
    alignment = zero + config.secant_alignment
    return state._replace(noise=zero + 1, required_alignment=alignment)


def record_noise(
    config: SecantConfig, state: SecantState, sums: SecantSums, count: jax.Array
) -> SecantState:
    """Updates the noise q, from the squared relative change of the gradient."""
    change = safe_divide(sums.change_square, sums.grad_square + sums.reference_square)
    noise = jnp.minimum(change, config.noise_growth * state.noise) + config.min_noise
    # A momentum, or noise in rare batches, leaves most changes small. One that its step
    # cannot explain shows for good that the gradient is not a function of θ alone.
    change_norm, step_norm = safe_sqrt(sums.change_square), safe_sqrt(sums.step_square)
    max_change_norm = config.max_curvature_ratio * state.peak_curvature * step_norm
    floor = jnp.where(
        (change_norm > max_change_norm) & (count > 0), config.floor_factor * change, 0
    )
    floor = jnp.maximum(state.noise_floor, floor)
    curvature = safe_divide(change_norm, step_norm)
    return state._replace(
        noise=jnp.maximum(noise, floor),
        noise_floor=floor,
        peak_curvature=jnp.maximum(state.peak_curvature, curvature),
    )


def record_lag(
    state: SecantState, sums: SecantSums, weight: jax.Array, bound: BoundState
) -> SecantState:
    """Adds cos(−y, Δ) with `weight`, or less where y and Δ are shorter than usual."""
    mean_square = update_mean(state.mean_change_square, sums.change_square, weight)
    slope = safe_divide(-sums.change_dot_step, safe_sqrt(sums.step_square))
    norms = jnp.maximum(
        safe_sqrt(sums.change_square) * bound.last_grad_norm,
        safe_sqrt(mean_square) * safe_sqrt(bound.mean_grad_square),
    )
    lag = safe_divide(slope * bound.last_grad_norm, norms)
    return state._replace(
        mean_lag=update_mean(state.mean_lag, lag, weight),
        mean_change_square=mean_square,
    )


def compute_lag_factor(config: SecantConfig, state: SecantState) -> jax.Array:
    """Steps along persistent noise add up, so they must be shorter."""
    return config.lag_factor ** jnp.clip(state.mean_lag / config.lag_cosine, 0, 1)


def select_secant(
    config: SecantConfig, state: SecantState, sums: SecantSums
) -> tuple[SecantState, jax.Array]:
    """Returns the new state, and the secant rate, which is 0 under noise."""
    curvature = sums.change_dot_step
    long_rate = safe_divide(sums.step_metric_square, curvature)
    short_rate = safe_divide(curvature, sums.change_metric_square)
    is_long = short_rate >= state.required_alignment * long_rate
    # The smaller of two short rates damps the stiffest direction.
    last = jnp.where(state.last_short_rate > 0, state.last_short_rate, short_rate)
    rate = jnp.where(is_long, long_rate, jnp.minimum(short_rate, last))
    # The geometric mean of both rates needs no positive curvature.
    mean_rate = safe_divide(
        safe_sqrt(sums.step_metric_square), safe_sqrt(sums.change_metric_square)
    )
    rate = jnp.where(curvature > 0, rate, mean_rate)

    alignment = config.secant_alignment
    required = jnp.where(is_long, alignment, (1 - alignment) * state.required_alignment)
    state = state._replace(last_short_rate=short_rate, required_alignment=required)
    return state, jnp.where(state.noise < config.max_noise, rate, 0)


def weigh_reference(
    config: SecantConfig, state: SecantState, rate: jax.Array, count: jax.Array
) -> tuple[SecantState, jax.Array]:
    """Returns the new state, and the old reference's share of the new one.

    Without noise the reference is the last gradient. With noise it is a mean weighted
    by the rates, so it points against the recent displacement. Batches in a fixed order
    disagree with their predecessor, but not with that mean.
    """
    is_noisy = (state.noise >= config.max_noise) & (count > 0)
    weight = jnp.where(is_noisy, config.reference_decay * state.reference_weight, 0)
    # A much higher rate in the past must not stop the mean.
    weight = jnp.minimum(weight, rate / (1 - config.reference_decay**0.5))
    state = state._replace(reference_weight=weight + rate)
    return state, safe_divide(weight, weight + rate)
