"""What an estimated rate reports about its last step. No update reads it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_fractional._numerics import safe_sqrt
from optax_fractional._rates.bound import BoundState
from optax_fractional._reductions import SliceReducer


class LeafDiagnostics(NamedTuple):
    """The last step of one leaf, before `learning_rate` and the weight decays.

    For a stack, each field is a mean over the slices.

    Attributes:
        rate: The rate η that multiplied the fractional direction d. Where it differs
            between elements, the step's norm over that of d.
        step_rms: The root mean square of the step.
        gain: The warm-up factor. It rises to 1 while gradients ask for longer steps.
        boost: The mean scale of the elements that moved, over the leaf's initial scale.
            It exceeds 1 once they have grown, as toward a distant optimum.
        damping: Below 1 while the steps oscillate.
    """

    rate: jax.Array
    step_rms: jax.Array
    gain: jax.Array
    boost: jax.Array
    damping: jax.Array


def summarize_step(
    reducer: SliceReducer,
    bound: BoundState,
    *,
    rate: jax.Array,
    step_square: jax.Array,
    boost: jax.Array,
) -> LeafDiagnostics:
    """Maps scalars, or vectors over the slices, to vectors over the leaves."""

    def average(values: jax.Array) -> jax.Array:
        return reducer.average_slices(values + jnp.zeros_like(reducer.sizes))

    return LeafDiagnostics(
        rate=average(rate),
        step_rms=safe_sqrt(average(reducer.average(step_square))),
        gain=average(jnp.exp(bound.log_warmup)),
        boost=average(boost),
        damping=average(jnp.exp(bound.log_damping)),
    )


def init_diagnostics(reducer: SliceReducer, bound: BoundState) -> LeafDiagnostics:
    zeros = jnp.zeros_like(reducer.sizes)
    return summarize_step(
        reducer, bound, rate=zeros, step_square=zeros, boost=zeros + 1
    )
