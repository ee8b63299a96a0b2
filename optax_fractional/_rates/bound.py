"""The bound on a step's relative size, which both rates share.

`docs/method.md` has the equations. The functions are elementwise: the per-leaf rate
passes vectors with one entry per leaf, and the scalar rate passes scalars.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_fractional._numerics import safe_divide, safe_sqrt, widen
from optax_fractional._reductions import LeafReducer


@dataclasses.dataclass(frozen=True)
class BoundConfig:
    """The constants that both rates share.

    Attributes:
        min_scale: Lower bound on the scale of a leaf of size n, in units of n^(−1/4).
        initial_gain: The gain at the first step, small enough for a pretrained model.
        vote_step: The largest change of a logarithmic factor in one step.
        vote_margin: Subtracted from each vote, so that noise does not raise the rate.
        min_evidence: Lower bound on the sum of the votes.
        overshoot_cosine: Damping starts below the negative of this mean cosine.
        decay_steps: The step count at which the bound starts to decay.
        decay_power: The exponent of that decay.
        horizon_ratio: A running mean at step t spans at most about t / this steps.
        min_averaging_weight: The weight of the newest value in a late running mean.
        max_growth: The largest ratio of one step's size to the running mean's. Its
            square bounds what one outlier adds to a running mean or peak.
        max_peak_ratio: The factor by which a shrinking direction can raise the rate.
    """

    min_scale: float = 0.45
    initial_gain: float = 0.005
    vote_step: float = 0.15
    vote_margin: float = 0.25
    min_evidence: float = -2.0
    overshoot_cosine: float = 0.2
    decay_steps: float = 100.0
    decay_power: float = 0.5
    horizon_ratio: float = 8.0
    min_averaging_weight: float = 0.03
    max_growth: float = 2.0
    max_peak_ratio: float = 3.5


class BoundState(NamedTuple):
    """The factors of the bound, and the statistics of the direction's size."""

    log_gain: jax.Array
    evidence: jax.Array  # The sum of the votes since it was last positive.
    log_boost: jax.Array  # Only its positive part has an effect.
    log_damping: jax.Array
    mean_agreement: jax.Array
    mean_radial_cosine: jax.Array
    mean_size: jax.Array
    peak_size: jax.Array
    last_multiplier: jax.Array
    peak_multiplier: jax.Array

    @property
    def boost(self) -> jax.Array:
        return jnp.exp(jnp.maximum(self.log_boost, 0))

    @property
    def attenuation(self) -> jax.Array:
        """The product of the gain and the damping."""
        return jnp.exp(self.log_gain + self.log_damping)


class LeafDiagnostics(NamedTuple):
    """The last step of one leaf, before `learning_rate` and the weight decays.

    A boosted per-leaf rate differs between elements. `rate` and `step_rms` are then
    estimates, which give every element the leaf's RMS.

    Attributes:
        rate: The rate η that multiplied the fractional direction.
        step_rms: The root mean square of the step.
        gain: The warm-up factor. It rises to 1 while gradients ask for longer steps.
        boost: Above 1 while they still do at a gain of 1, as for a distant optimum.
        damping: Below 1 while the steps oscillate.
    """

    rate: jax.Array
    step_rms: jax.Array
    gain: jax.Array
    boost: jax.Array
    damping: jax.Array


def init_bound(config: BoundConfig, zeros: jax.Array) -> BoundState:
    state = BoundState(*(jnp.zeros_like(zeros) for _ in BoundState._fields))
    log_gain = jnp.log(jnp.full_like(zeros, config.initial_gain))
    return state._replace(log_gain=log_gain)


def summarize_step(
    state: BoundState, rate: jax.Array, step_rms: jax.Array
) -> LeafDiagnostics:
    """Returns the diagnostics as vectors with one entry per leaf."""
    fields = (
        rate,
        step_rms,
        jnp.exp(state.log_gain),
        state.boost,
        jnp.exp(state.log_damping),
    )
    return LeafDiagnostics(*(field + jnp.zeros_like(step_rms) for field in fields))


def compute_min_scales(config: BoundConfig, reducer: LeafReducer) -> jax.Array:
    return config.min_scale * jnp.maximum(reducer.sizes, 1) ** -0.25


def init_scales(
    config: BoundConfig, params: optax.Params, reducer: LeafReducer
) -> jax.Array:
    """Returns each leaf's geometric mean magnitude, which an outlier barely changes."""
    min_scales = compute_min_scales(config, reducer)

    def compute_log_ratio(param: jax.Array, min_scale: jax.Array) -> jax.Array:
        return jnp.log(jnp.maximum(jnp.abs(widen(param)) / min_scale, 1))

    with jax.numpy_dtype_promotion("standard"):
        sums = reducer.sum_leaves(compute_log_ratio, params, vectors=(min_scales,))
    return min_scales * jnp.exp(reducer.average(sums))


def shrink_scales(
    config: BoundConfig, scales: jax.Array, param_rms: jax.Array, reducer: LeafReducer
) -> jax.Array:
    """Never raises a scale, since noise alone makes the weights grow."""
    return jnp.maximum(
        jnp.minimum(scales, param_rms), compute_min_scales(config, reducer)
    )


def compute_averaging_weight(
    horizon_ratio: float, count: jax.Array, min_weight: ArrayLike
) -> jax.Array:
    """Returns the weight of value number `count` + 1 in a running mean.

    It starts at 1, so the mean has no bias, and early values fade as a high power of
    the count, so a huge first value is soon forgotten.
    """
    return jnp.maximum(horizon_ratio / (horizon_ratio + count), min_weight)


def compute_short_weight(config: BoundConfig, count: jax.Array) -> jax.Array:
    """Returns the weight of a running mean whose horizon is capped."""
    return compute_averaging_weight(
        config.horizon_ratio, count, config.min_averaging_weight
    )


def compute_long_weight(config: BoundConfig, count: jax.Array) -> jax.Array:
    """Returns the weight of a running mean that spans a fixed fraction of the run."""
    return config.horizon_ratio / (config.decay_steps + count)


def compute_decay(config: BoundConfig, count: Any) -> jax.Array:
    return (1 + count / config.decay_steps) ** -config.decay_power


def record_agreement(
    config: BoundConfig,
    state: BoundState,
    *,
    agreement: jax.Array,
    radial_cosine: jax.Array,
    multiplier: jax.Array,
    count: jax.Array,
    peak_decay: ArrayLike,
    gain_bias: ArrayLike = 0.0,
    damping_weight: ArrayLike = 1.0,
) -> BoundState:
    """Updates the gain, the boost and the damping.

    `agreement` is a cosine that is positive if the new gradient asks for more of the
    last step; exactly 0 is an abstention. `radial_cosine` is cos(θ, Δ). `gain_bias` is
    added to the gain's vote, and `damping_weight` multiplies the damping's agreement.
    """
    # Without this limit, votes for longer steps would cancel a decaying schedule.
    max_vote = safe_sqrt(safe_divide(state.last_multiplier, state.peak_multiplier))

    def add_vote(total: jax.Array, vote: jax.Array, bias: ArrayLike = 0.0) -> jax.Array:
        vote = jnp.minimum(vote, max_vote) + bias
        change = config.vote_step * (vote - config.vote_margin)
        total += jnp.where(agreement == 0, 0, change)
        return jnp.maximum(total, config.min_evidence)

    evidence = add_vote(state.evidence, jnp.sign(agreement), gain_bias)
    surplus = jnp.maximum(evidence, 0)

    # After a momentum all gradients agree, so the boost needs an agreement that is
    # above its usual level, or steps along the weights, as toward a distant optimum.
    mean, radial = state.mean_agreement, state.mean_radial_cosine
    mean += compute_long_weight(config, count) * (agreement - mean)
    radial += compute_short_weight(config, count) * (radial_cosine - radial)
    log_boost = add_vote(
        state.log_boost, agreement - (1 - radial**2) * jnp.maximum(mean, 0)
    )

    # A network that long steps flatten agrees too, but barely.
    peak_decay *= (state.log_gain == 0) * jnp.minimum(agreement / config.vote_margin, 1)
    damping_change = config.vote_step * (
        damping_weight * agreement + config.overshoot_cosine
    )
    return state._replace(
        log_gain=jnp.minimum(state.log_gain + surplus, 0),
        evidence=evidence - surplus,
        log_boost=jnp.where(state.log_gain == 0, log_boost, 0),
        log_damping=jnp.minimum(state.log_damping + damping_change, 0),
        mean_agreement=mean,
        mean_radial_cosine=radial,
        peak_size=state.peak_size * jnp.exp(-surplus * peak_decay),
        last_multiplier=jnp.broadcast_to(multiplier, agreement.shape),
        peak_multiplier=jnp.maximum(state.peak_multiplier, multiplier),
    )


def limit_boost(state: BoundState, max_boost: jax.Array) -> BoundState:
    max_log_boost = jnp.maximum(
        jnp.log(jnp.maximum(max_boost, 1)) + state.log_damping, 0
    )
    return state._replace(log_boost=jnp.minimum(state.log_boost, max_log_boost))


def record_size(
    config: BoundConfig,
    state: BoundState,
    size: jax.Array,
    usual_size: jax.Array,
    count: jax.Array,
    peak_tracking: ArrayLike = 0.0,
) -> BoundState:
    """Adds the direction's `size` to its running mean and peak.

    An outlier counts as a multiple of `usual_size`. The peak changes by the mean's
    factor to the power `peak_tracking`.
    """
    mean, weight = state.mean_size, compute_short_weight(config, count)
    limited = jnp.minimum(size, config.max_growth**2 * usual_size)
    mean = jnp.where(mean > 0, mean + weight * (limited - mean), size)
    peak = state.peak_size * safe_divide(mean, state.mean_size, 1) ** peak_tracking
    return state._replace(mean_size=mean, peak_size=jnp.maximum(peak, mean))


def compute_reference_size(
    config: BoundConfig, state: BoundState, peak_weight: ArrayLike = 1.0
) -> jax.Array:
    """Returns the size that divides the rate.

    The peak lets steps shrink with the direction once the data is fitted.
    """
    peak_size = peak_weight * state.peak_size / config.max_peak_ratio
    return jnp.maximum(state.mean_size, peak_size)
