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
    update_mean,
)


class BoundConfig(NamedTuple):
    """The constants of the bound. `docs/ablations.md` varies each.

    Attributes:
        max_relative_step: The bound on step / scale, before any factor lowers it.
        shape_scale: The least scale of n elements, in units of n^(−1/4).
        magnitude_weight: An element's scale is at least this times its magnitude.
        initial_scale_limit: The first limit of an element's scale over σ.
        max_scale_limit: The largest such limit. From there on, even a constant gradient
            makes an element grow only linearly.
        growth_share: The limit rises while more than this share of ‖g‖² points away
            from zero, or toward it.
        growth_rate: Its relative rise in a step, per unit of the excess share.
        radial_weight: The weight of the newest share in its running mean.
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
            factor lowers the damping.
        amplified_damping_rate: The fall of its logarithm in each such step.
        min_amplified_step: Such a step does not count below this fraction of the bound.
        decay_steps: The step count at which the bound starts to decay.
        restart_slope: A lasting slope of this many RMS norms lowers that count.
        takeover_ratio: A schedule that falls by a factor of e in this many times the
            steps so far leaves 1/e of the annealing to the bound.
        horizon_ratio: A running mean at step t spans about t / this steps.
        max_peak_ratio: The factor by which a shrinking direction can raise the rate.
        peak_decay: The peak of the direction's size decays as t to minus this power.
        min_evenness: The least factor on the steps where rare batches dominate.
        unevenness_power: `diffusion_decay` is divided by that factor to this power.
        clip_ratio: The limit of a gradient's elements, over √t times its RMS norm.
    """

    max_relative_step: float = 0.1
    shape_scale: float = 0.45
    magnitude_weight: float = 0.4
    initial_scale_limit: float = 2.0
    max_scale_limit: float = 1e6
    growth_share: float = 0.6
    growth_rate: float = 0.15
    radial_weight: float = 0.03
    initial_warmup: float = 0.03
    fresh_warmup: float = 0.0
    max_fresh_dispersion: float = 2.0
    warmup_rate: float = 0.15
    slope_margin: float = 0.1
    min_slope_sum: float = -2.0
    damping_rate: float = 0.15
    overshoot_cosine: float = 0.2
    max_amplification: float = 3.0
    amplified_damping_rate: float = 0.03
    min_amplified_step: float = 0.1
    decay_steps: float = 100.0
    restart_slope: float = 1.5
    takeover_ratio: float = 8.0
    horizon_ratio: float = 8.0
    max_peak_ratio: float = 3.5
    peak_decay: float = 0.0
    min_evenness: float = 0.3
    unevenness_power: float = 3.0
    clip_ratio: float = 10.0


class BoundState(NamedTuple):
    """The factors of the bound, and the running means that set them.

    Attributes:
        sample_count: The number of steps in the running means.
        decay_count: The number of steps that no schedule annealed.
        scale_limit: The limit of an element's scale over σ.
        mean_outward_share: Near 1 while the gradient keeps pushing θ away from zero.
        last_grad_norm: The last ‖g‖ that was not 0.
        mean_norm_product: The running mean of ‖g‖ times that, over the mean of ‖g‖².
            That ratio is bounded, so one outlier cannot dominate.
        mean_norm_square: The same for ‖g‖ times itself.
        slope_sum: The CUSUM statistic of the warm-up, since it was last positive.
    """

    sample_count: jax.Array
    decay_count: jax.Array
    last_multiplier: jax.Array
    last_update_norm: jax.Array
    log_warmup: jax.Array
    slope_sum: jax.Array
    log_damping: jax.Array
    scale_limit: jax.Array
    mean_outward_share: jax.Array
    last_grad_norm: jax.Array
    mean_norm_product: jax.Array
    mean_norm_square: jax.Array
    mean_slope_square: jax.Array
    mean_grad_square: jax.Array
    mean_direction_square: jax.Array
    mean_direction_abs_sum: jax.Array
    peak_size: jax.Array


def init_bound(warmup: jax.Array, scale_limit: jax.Array) -> BoundState:
    state = BoundState(*(jnp.zeros_like(warmup) for _ in BoundState._fields))
    return state._replace(log_warmup=jnp.log(warmup), scale_limit=scale_limit)


def compute_scales(
    config: BoundConfig, param: jax.Array, min_scale: jax.Array, max_scale: jax.Array
) -> jax.Array:
    """Returns each element's scale, whose growth lets it reach a distant optimum."""
    return jnp.clip(config.magnitude_weight * jnp.abs(param), min_scale, max_scale)


def compute_grad_limit(config: BoundConfig, state: BoundState) -> jax.Array:
    """The limit grows with the run, so it biases no gradient that keeps recurring."""
    limit = config.clip_ratio * safe_sqrt(state.sample_count * state.mean_grad_square)
    return jnp.where(limit > 0, limit, jnp.finfo(limit.dtype).max)


def clip_outliers(grad: jax.Array, limit: jax.Array) -> jax.Array:
    """An infinite element becomes NaN, so that the update does not hide it."""
    return clip_modulus(grad, limit) + 0 * grad


def compute_decay(config: BoundConfig, state: BoundState) -> jax.Array:
    return jax.lax.rsqrt(1 + state.decay_count / config.decay_steps)


def compute_evenness(config: BoundConfig, state: BoundState) -> jax.Array:
    """Returns about √p if a fraction p of the batches dominates the mean of ‖g‖².

    It compares consecutive norms, so a norm that changes smoothly gives 1.
    """
    ratio = safe_divide(state.mean_norm_product, state.mean_norm_square, 1)
    return jnp.clip(safe_sqrt(ratio), config.min_evenness, 1)


class RateTerms(NamedTuple):
    """What the rate needs besides the present direction d.

    Attributes:
        past_square: The past's part of the mean of Σ|d|², over the present's weight.
        past_abs_sum: The same for Σ|d|.
        min_size: Lets the steps shrink with the direction once the data is fitted.
    """

    relative_step: jax.Array
    past_square: jax.Array
    past_abs_sum: jax.Array
    min_size: jax.Array

    def compute_rate(self, square: jax.Array, abs_sum: jax.Array) -> jax.Array:
        """Returns η at a scale of 1, for a direction with the sums Σ|d|² and Σ|d|."""
        size = safe_divide(self.past_square + square, self.past_abs_sum + abs_sum)
        return safe_divide(self.relative_step, jnp.maximum(size, self.min_size))


def prepare_rate(config: BoundConfig, state: BoundState) -> RateTerms:
    factor = jnp.exp(state.log_warmup + state.log_damping)
    factor *= compute_decay(config, state) * compute_evenness(config, state)
    past_weight = state.sample_count / config.horizon_ratio
    return RateTerms(
        config.max_relative_step * factor,
        past_weight * state.mean_direction_square,
        past_weight * state.mean_direction_abs_sum,
        state.peak_size / config.max_peak_ratio,
    )


class StepRecord(NamedTuple):
    """What one update measured.

    Attributes:
        slope: Positive if the gradient g asks for a longer step.
        step_norm: The norm of the last step Δ, which other transforms may have changed.
        outward_square: The part of ‖g‖² that pushes elements away from zero, less the
            part that pulls them toward it.
        direction_square: Σ|d|². Over `direction_abs_sum`, Σ|d|, it is the size of d,
            which unlike an RMS ignores the zeros of a sparse direction.
        scale: The mean scale of the elements that d moves.
        rate: The rate η at that scale, before `multiplier`.
    """

    slope: jax.Array
    grad_square: jax.Array
    step_norm: jax.Array
    outward_square: jax.Array
    direction_square: jax.Array
    direction_abs_sum: jax.Array
    scale: jax.Array
    rate: jax.Array
    multiplier: jax.Array


def _detect_amplification(
    config: BoundConfig, state: BoundState, record: StepRecord
) -> jax.Array:
    """Returns whether a later transform, such as a momentum, lengthened the step."""
    shape = safe_divide(record.direction_abs_sum, safe_sqrt(record.direction_square))
    bound_norm = config.max_relative_step * compute_decay(config, state) * shape
    return (record.step_norm > config.max_amplification * state.last_update_norm) & (
        record.step_norm > config.min_amplified_step * bound_norm * record.scale
    )


def update_bound(
    config: BoundConfig, state: BoundState, record: StepRecord
) -> BoundState:
    """Returns the state for the next step."""
    slope, grad_square, count = record.slope, record.grad_square, state.sample_count
    weight = compute_averaging_weight(config.horizon_ratio, count)
    mean_grad_square = update_mean(state.mean_grad_square, grad_square, weight)
    grad_norm, grad_rms = safe_sqrt(grad_square), safe_sqrt(mean_grad_square)

    # Consecutive norms differ widely if rare batches dominate.
    last_norm = jnp.where(state.last_grad_norm > 0, state.last_grad_norm, grad_norm)
    product = safe_divide(grad_norm * last_norm, mean_grad_square)
    norm_square = safe_divide(grad_square, mean_grad_square)

    # The decay, the damping and the peak anneal the steps only while no schedule does.
    change = jnp.minimum(safe_divide(record.multiplier, state.last_multiplier, 1), 1)
    annealing = change ** (config.takeover_ratio * count)

    # The warm-up is a one-sided CUSUM test for a positive slope.
    relative_slope = safe_divide(slope, grad_rms)
    slope_square = update_mean(state.mean_slope_square, relative_slope**2, weight)
    score = safe_divide(relative_slope, safe_sqrt(slope_square)) - config.slope_margin
    increment = jnp.where(slope == 0, 0, config.warmup_rate * score)
    slope_sum = jnp.maximum(state.slope_sum + increment, config.min_slope_sum)
    excess = jnp.maximum(slope_sum, 0)

    # A lasting slope above the usual gradient norm restarts the decay.
    restart = excess * jnp.maximum(relative_slope - config.restart_slope, 0)

    # Scales outgrow their limit only while most of the gradient is radial.
    share = safe_divide(record.outward_square, grad_square, state.mean_outward_share)
    outward_share = update_mean(state.mean_outward_share, share, config.radial_weight)
    growth = jnp.maximum(jnp.abs(outward_share) - config.growth_share, 0)
    scale_limit = state.scale_limit * (1 + config.growth_rate * growth)

    # The damping falls while the steps oscillate, and otherwise returns to 1. Uphill
    # steps against an outward gradient are a weight decay's, and no oscillation.
    cosine = annealing * safe_divide(slope, jnp.maximum(grad_norm, grad_rms))
    cosine += jnp.maximum(outward_share, 0) ** 2
    # An amplified step lowers it too, unless the updates are needed to turn that step.
    damping_change = jnp.where(
        _detect_amplification(config, state, record),
        -config.amplified_damping_rate * (slope > 0).astype(slope.dtype),
        config.damping_rate * (cosine + config.overshoot_cosine),
    )

    # The direction's mean size, and its peak.
    old_square, old_abs_sum = state.mean_direction_square, state.mean_direction_abs_sum
    square = update_mean(old_square, record.direction_square, weight)
    abs_sum = update_mean(old_abs_sum, record.direction_abs_sum, weight)
    size, old_size = safe_divide(square, abs_sum), safe_divide(old_square, old_abs_sum)
    peak_size = state.peak_size * (1 - config.peak_decay / (config.decay_steps + count))
    peak_size *= safe_divide(size, old_size, 1) ** (1 - annealing)

    update_norm = record.multiplier * record.rate * safe_sqrt(record.direction_square)
    return BoundState(
        sample_count=count + 1,
        decay_count=state.decay_count * jnp.exp(-restart) + annealing,
        last_multiplier=jnp.broadcast_to(record.multiplier, count.shape),
        last_update_norm=update_norm,
        log_warmup=jnp.minimum(state.log_warmup + excess, 0),
        slope_sum=slope_sum - excess,
        log_damping=jnp.minimum(state.log_damping + damping_change, 0),
        scale_limit=jnp.minimum(scale_limit, config.max_scale_limit),
        mean_outward_share=outward_share,
        last_grad_norm=jnp.where(grad_norm > 0, grad_norm, last_norm),
        mean_norm_product=update_mean(state.mean_norm_product, product, weight),
        mean_norm_square=update_mean(state.mean_norm_square, norm_square, weight),
        mean_slope_square=slope_square,
        mean_grad_square=mean_grad_square,
        mean_direction_square=square,
        mean_direction_abs_sum=abs_sum,
        peak_size=jnp.maximum(peak_size, size),
    )
