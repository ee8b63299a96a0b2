"""The bound on a step's size relative to the weights' scale, which both rates share.

`docs/method.md` has the equations. The functions are elementwise: the per-leaf rate
passes vectors with one entry per slice, and the scalar rate passes scalars.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_fractional._numerics import (
    clip_modulus,
    compute_averaging_weight,
    safe_divide,
    safe_sqrt,
)


class BoundConfig(NamedTuple):
    """The constants of the bound. `docs/ablations.md` varies each.

    Attributes:
        max_relative_step: The bound on step / scale, before any factor lowers it.
        shape_scale: The least scale of n elements, in units of n^(−1/4).
        magnitude_weight: An element's scale is at least this times its magnitude.
        max_scale_factor: The limit of an element's scale over σ. From there on, even a
            constant gradient makes it grow only linearly.
        initial_warmup: The first warm-up factor, small enough for trained weights.
        fresh_warmup: That of an untrained matrix whose RMS is σ.
        max_fresh_dispersion: A matrix counts as untrained if the norms of its rows and
            columns vary at most this much more than a Gaussian matrix's.
        warmup_rate: The change of the warm-up's logarithm per unit of slope.
        slope_margin: Subtracted from each slope, so that noise ends the warm-up.
        min_slope_sum: Lower bound on the CUSUM statistic, so that it can recover.
        damping_rate: The change of the damping's logarithm per unit of cosine.
        overshoot_cosine: The damping falls while cos(−g, Δ) is below minus this.
        max_amplification: A step that a later transform lengthens by more than this
            factor counts as an overshoot, whatever the gradient.
        min_amplified_step: Such a step does not count below this fraction of the bound.
        radial_weight: The weight of the newest sign of ⟨θ, Δ⟩ in its running mean.
        decay_steps: The step count at which the bound starts to decay.
        restart_rate: The fall of that count's logarithm per unit of a new slope.
        takeover_ratio: A schedule that falls by a factor of e in this many times the
            steps so far leaves 1/e of the annealing to the bound.
        horizon_ratio: A running mean at step t spans about t / this steps.
        max_peak_ratio: The factor by which a shrinking direction can raise the rate.
        peak_decay: The peak of the direction's size decays as t to minus this power.
        clip_ratio: The limit of a gradient's elements, over √t times its RMS norm.
    """

    max_relative_step: float = 0.1
    shape_scale: float = 0.45
    magnitude_weight: float = 0.33
    max_scale_factor: float = 1e6
    initial_warmup: float = 0.03
    fresh_warmup: float = 0.3
    max_fresh_dispersion: float = 2.0
    restart_rate: float = 1.0
    warmup_rate: float = 0.15
    slope_margin: float = 0.1
    min_slope_sum: float = -2.0
    damping_rate: float = 0.15
    overshoot_cosine: float = 0.2
    max_amplification: float = 3.0
    min_amplified_step: float = 0.1
    radial_weight: float = 0.03
    decay_steps: float = 100.0
    takeover_ratio: float = 8.0
    horizon_ratio: float = 8.0
    max_peak_ratio: float = 3.5
    peak_decay: float = 0.0
    clip_ratio: float = 10.0


class BoundState(NamedTuple):
    """The factors of the bound, and the running means that set them.

    Attributes:
        sample_count: The number of steps in the running means.
        decay_count: The number of steps that no schedule annealed.
        mean_radial_sign: Near −1 while ‖θ‖ keeps falling.
        slope_sum: The CUSUM statistic of the warm-up, since it was last positive.
    """

    sample_count: jax.Array
    decay_count: jax.Array
    last_multiplier: jax.Array
    last_update_norm: jax.Array
    log_warmup: jax.Array
    slope_sum: jax.Array
    log_damping: jax.Array
    mean_radial_sign: jax.Array
    mean_slope_square: jax.Array
    mean_grad_square: jax.Array
    mean_direction_square: jax.Array
    mean_direction_abs_sum: jax.Array
    peak_size: jax.Array


def init_bound(warmup: jax.Array) -> BoundState:
    state = BoundState(*(jnp.zeros_like(warmup) for _ in BoundState._fields))
    return state._replace(log_warmup=jnp.log(warmup))


def compute_scale_factor(
    config: BoundConfig, param: jax.Array, scale: jax.Array
) -> jax.Array:
    """Returns each element's scale over σ, which lets it reach a distant optimum."""
    factor = config.magnitude_weight / scale * jnp.abs(param)
    return jnp.clip(factor, 1, config.max_scale_factor)


def compute_grad_limit(config: BoundConfig, state: BoundState) -> jax.Array:
    """The limit grows with the run, so it biases no gradient that keeps recurring."""
    limit = config.clip_ratio * safe_sqrt(state.sample_count * state.mean_grad_square)
    return jnp.where(limit > 0, limit, jnp.finfo(limit.dtype).max)


def clip_outliers(grad: jax.Array, limit: jax.Array) -> jax.Array:
    """An infinite element becomes NaN, so that the update does not hide it."""
    return clip_modulus(grad, limit) + 0 * grad


def compute_decay(config: BoundConfig, state: BoundState) -> jax.Array:
    return jax.lax.rsqrt(1 + state.decay_count / config.decay_steps)


def compute_relative_step(config: BoundConfig, state: BoundState) -> jax.Array:
    """Returns the bound on step / scale."""
    factor = jnp.exp(state.log_warmup + state.log_damping)
    return config.max_relative_step * factor * compute_decay(config, state)


def _average(
    config: BoundConfig, state: BoundState, mean: jax.Array, value: jax.Array
) -> jax.Array:
    weight = compute_averaging_weight(config.horizon_ratio, state.sample_count)
    return (1 - weight) * mean + weight * value


def compute_rate(
    config: BoundConfig, state: BoundState, square: jax.Array, abs_sum: jax.Array
) -> jax.Array:
    """Returns η at a scale of 1, for a direction with the sums Σ|d|² and Σ|d|.

    The peak lets the steps shrink with the direction once the data is fitted.
    """
    size = safe_divide(
        _average(config, state, state.mean_direction_square, square),
        _average(config, state, state.mean_direction_abs_sum, abs_sum),
    )
    size = jnp.maximum(size, state.peak_size / config.max_peak_ratio)
    return safe_divide(compute_relative_step(config, state), size)


class StepRecord(NamedTuple):
    """What one update measured.

    Attributes:
        slope: Positive if the gradient g asks for a longer step.
        step_norm: The norm of the last step Δ, which other transforms may have changed.
        direction_square: Σ|d|². Over `direction_abs_sum`, Σ|d|, it is the size of d,
            which unlike an RMS ignores the zeros of a sparse direction.
        scale: The mean scale of the elements that d moves.
        rate: The rate η at that scale, before `multiplier`.
    """

    slope: jax.Array
    grad_square: jax.Array
    step_norm: jax.Array
    param_dot_step: jax.Array
    direction_square: jax.Array
    direction_abs_sum: jax.Array
    scale: jax.Array
    rate: jax.Array
    multiplier: jax.Array


def update_bound(
    config: BoundConfig, state: BoundState, record: StepRecord
) -> BoundState:
    """Returns the state for the next step."""
    slope, grad_square, count = record.slope, record.grad_square, state.sample_count
    multiplier = record.multiplier
    size = record.direction_square, record.direction_abs_sum
    mean_grad_square = _average(config, state, state.mean_grad_square, grad_square)

    # The decay, the damping and the peak anneal the steps only while no schedule does.
    change = jnp.minimum(safe_divide(multiplier, state.last_multiplier, 1), 1)
    annealing = change ** (config.takeover_ratio * count)

    # The warm-up is a one-sided CUSUM test for a positive slope.
    relative_slope = safe_divide(slope, safe_sqrt(mean_grad_square))
    slope_square = _average(config, state, state.mean_slope_square, relative_slope**2)
    score = safe_divide(relative_slope, safe_sqrt(slope_square)) - config.slope_margin
    increment = jnp.where(slope == 0, 0, config.warmup_rate * score)
    slope_sum = jnp.maximum(state.slope_sum + increment, config.min_slope_sum)
    excess = jnp.maximum(slope_sum, 0)

    # A lasting slope above the usual gradient norm restarts the decay.
    restart = config.restart_rate * excess * jnp.maximum(relative_slope - 1, 0)

    # The damping falls while the steps oscillate, and otherwise returns to 1.
    cosine = safe_divide(slope, safe_sqrt(jnp.maximum(grad_square, mean_grad_square)))
    direction_norm = safe_sqrt(record.direction_square)
    bound_norm = config.max_relative_step * compute_decay(config, state) * record.scale
    bound_norm *= safe_divide(record.direction_abs_sum, direction_norm)
    is_amplified = (
        (record.step_norm > config.max_amplification * state.last_update_norm)
        & (record.step_norm > config.min_amplified_step * bound_norm)
        & (slope != 0)
    )
    cosine = jnp.where(is_amplified, -1, annealing * cosine)
    # Uphill steps that keep lowering ‖θ‖ are a weight decay's, and no overshoot.
    radial_change = jnp.sign(record.param_dot_step) - state.mean_radial_sign
    radial_sign = state.mean_radial_sign + config.radial_weight * radial_change
    cosine += jnp.minimum(radial_sign, 0) ** 2
    damping_change = config.damping_rate * (cosine + config.overshoot_cosine)

    # The direction's mean size, and its peak.
    old_means = state.mean_direction_square, state.mean_direction_abs_sum
    means = [_average(config, state, *x) for x in zip(old_means, size, strict=True)]
    mean_size = safe_divide(*means)
    peak_size = state.peak_size * (1 - config.peak_decay / (config.decay_steps + count))
    peak_size *= safe_divide(mean_size, safe_divide(*old_means), 1) ** (1 - annealing)

    return BoundState(
        sample_count=count + 1,
        decay_count=state.decay_count * jnp.exp(-restart) + annealing,
        last_multiplier=jnp.broadcast_to(multiplier, count.shape),
        last_update_norm=multiplier * record.rate * direction_norm,
        log_warmup=jnp.minimum(state.log_warmup + excess, 0),
        slope_sum=slope_sum - excess,
        log_damping=jnp.minimum(state.log_damping + damping_change, 0),
        mean_radial_sign=radial_sign,
        mean_slope_square=slope_square,
        mean_grad_square=mean_grad_square,
        mean_direction_square=means[0],
        mean_direction_abs_sum=means[1],
        peak_size=jnp.maximum(peak_size, mean_size),
    )
