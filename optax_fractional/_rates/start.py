"""The scales and the first warm-up factors, from the initial parameters."""

import math

import jax
import jax.numpy as jnp
import optax

from optax_fractional._numerics import safe_divide, safe_sqrt, square_modulus, widen
from optax_fractional._rates.bound import BoundConfig, BoundState, init_bound
from optax_fractional._reductions import GlobalLeaf, SliceReducer


def _compute_moments(param: jax.Array) -> tuple[jax.Array, ...]:
    param = widen(param)
    return square_modulus(param), jnp.real(param), jnp.imag(param)


@jax.jit(static_argnums=(0, 1))
def _measure_dispersion(
    leaf: GlobalLeaf, slice_count: int, param: jax.Array
) -> jax.Array:
    """Returns the variance of the rows' and columns' squared norms, over a Gaussian's.

    It is at most about 1 for independent elements, and about 6 or more for each matrix
    of MiniLM and DistilGPT2. It is infinite where it cannot be measured.
    """
    layout, shape = leaf.layout, leaf.elements.shape
    is_whole = slice_count == leaf.keep_dimensions(layout.stack_axes).size
    if layout.kind == "vector" or not is_whole or 0 in shape:
        return jnp.full(slice_count, jnp.inf, square_modulus(widen(param)).dtype)

    def measure_side(side: tuple[int, ...], other: tuple[int, ...]) -> jax.Array:
        reduction = leaf.keep_dimensions(layout.stack_axes + side)
        sums = reduction.sum(square_modulus(widen(param))).reshape(reduction.shape)
        shares = safe_divide(sums, sums.mean(side, keepdims=True))
        length = jnp.asarray(math.prod(shape[axis] for axis in other), sums.dtype)
        return shares.var(side).ravel() * length / 2

    rows, columns = layout.input_axes, layout.output_axes
    return (measure_side(rows, columns) + measure_side(columns, rows)) / 2


@jax.numpy_dtype_promotion("standard")
def measure_scales(
    config: BoundConfig, params: optax.Params, reducer: SliceReducer
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each slice's scale σ, its RMS, and a matrix's standard deviation."""
    moments = reducer.sum_terms(_compute_moments, params)
    square, real, imaginary = map(reducer.average, moments)
    deviation = reducer.is_matrix * safe_sqrt(square - real**2 - imaginary**2)
    usual = config.shape_scale * jnp.maximum(reducer.sizes, 1) ** -0.25
    return jnp.maximum(usual, deviation), safe_sqrt(square), deviation


@jax.numpy_dtype_promotion("standard")
def init_leaf_bounds(
    config: BoundConfig, params: optax.Params, reducer: SliceReducer
) -> tuple[jax.Array, BoundState]:
    """Returns each slice's scale σ and the first state of its bound.

    The warm-up stops at the step that is best for the next loss. That protects trained
    weights, but untrained ones gain from longer steps, so they start with those.
    """
    scales, rms, deviation = measure_scales(config, params, reducer)
    arrays, counts = reducer.list_leaves(params), reducer.slice_counts.tolist()
    rows = zip(reducer.leaves, counts, arrays, strict=True)
    dispersions = jnp.concatenate([_measure_dispersion(*row) for row in rows])
    fresh = config.fresh_warmup * jnp.where(rms > 0, deviation / scales, 1)
    fresh *= dispersions < config.max_fresh_dispersion
    scale_limit = jnp.maximum(rms / scales, config.initial_scale_limit)
    return scales, init_bound(jnp.maximum(fresh, config.initial_warmup), scale_limit)
