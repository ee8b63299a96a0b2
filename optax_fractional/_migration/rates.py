"""Restarts an estimated rate of an earlier format at the length of its last step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_fractional import _constants
from optax_fractional._directions.adam import ScaleByApFogdlAdamState
from optax_fractional._directions.second_moment import FactoredMoment, FullMoment
from optax_fractional._migration import formats
from optax_fractional._migration.formats import StoredRun
from optax_fractional._migration.stored_tree import StoredNode, read_tree
from optax_fractional._numerics import safe_divide, safe_sqrt, square_modulus, widen
from optax_fractional._rates import bound
from optax_fractional._rates.bound import BoundConfig, BoundState
from optax_fractional._reductions import Placement, SliceReducer
from optax_fractional._transforms.scalar_rate import ScaleByApFogdlState
from optax_fractional._transforms.wrapper import WrapWithApFogdlState

type RateState = WrapWithApFogdlState | ScaleByApFogdlState


def _select_config(state: RateState) -> BoundConfig:
    """Returns the constants of the optimizer that has this kind of state."""
    if isinstance(state, ScaleByApFogdlState):
        config = _constants.SCALAR_BOUND
        step = _constants.AMPLIFICATION * config.max_relative_step
        return config._replace(max_relative_step=step)
    if isinstance(state.direction_state, ScaleByApFogdlAdamState):
        return _constants.ADAM_BOUND
    is_muon = optax.tree.get(state.direction_state, "moment_count") is not None
    return _constants.MUON_BOUND if is_muon else _constants.WRAPPER_BOUND


def _convert_moments(
    factored: FactoredMoment | None, node: StoredNode, like: Any
) -> Any:
    """Factors `nu` for `ap_fogdl_muon`, and adds or drops the slow mean."""
    if not isinstance(like, ScaleByApFogdlAdamState):
        return None
    nu = read_tree(
        node.get_child("nu"), FullMoment().init(jax.tree.map(widen, like.mu))
    )
    # A slow mean that starts at zero leaves the direction continuous.
    memory = like.memory
    if memory is not None and jax.tree.leaves(node.list_children().get("memory")):
        memory = read_tree(node.get_child("memory"), memory)
    return ScaleByApFogdlAdamState(
        moment_count=node.get_child("moment_count").read_array(like.moment_count),
        mu=read_tree(node.get_child("mu"), like.mu),
        nu=factored.compress(nu) if factored else nu,
        memory=memory,
    )


def _read_slice_vector(
    node: StoredNode, reducer: SliceReducer, params: Any
) -> jax.Array:
    """Reads one value for each leaf, and repeats it for the leaf's slices."""
    like = jnp.zeros(len(jax.tree.leaves(params)), reducer.dtype)
    return reducer.repeat(node.read_array(like))


def _compute_step_terms(param: jax.Array, grad: jax.Array) -> tuple[jax.Array, ...]:
    return jnp.abs(widen(param)), square_modulus(widen(grad)), jnp.abs(widen(grad))


def _measure_relative_step(
    config: BoundConfig, run: StoredRun, state: RateState, reducer: SliceReducer
) -> jax.Array:
    """Returns the size of the last stored step over the new scale."""
    params = state.prev_params
    magnitudes, squares, abs_sums = reducer.sum_terms(
        _compute_step_terms, params, getattr(state, "prev_grads", params)
    )
    max_scales = state.scales * state.bound_state.scale_limit
    scales = bound.compute_scales(
        config, reducer.average(magnitudes), state.scales, max_scales
    )
    if isinstance(state, ScaleByApFogdlState):
        # The step had about the shape of the stored gradient.
        size = state.step_length * safe_divide(safe_sqrt(squares.sum()), abs_sums.sum())
        return safe_divide(size * squares.sum(), jnp.sum(scales * squares))
    if run.leaf_rates is None or run.leaf_sizes is None:
        # Format 1 moved all elements by about the same distance.
        return safe_divide(state.step_length, safe_sqrt(reducer.sizes.sum())) / scales
    rates = _read_slice_vector(run.leaf_rates, reducer, params)
    return rates * _read_slice_vector(run.leaf_sizes, reducer, params) / scales


def _restart_bound(
    config: BoundConfig, fresh: BoundState, decay_count: jax.Array, step: jax.Array
) -> BoundState:
    """Returns a state with empty running means, whose bound is `step` if it can be.

    A shorter step lowers the warm-up factor, and a longer one the decay's count.
    """
    count = fresh.decay_count + decay_count
    decay = bound.compute_decay(config, fresh._replace(decay_count=count))
    ratio = step / (config.max_relative_step * decay)
    excess = jnp.maximum(ratio, 1)
    count = (config.decay_steps + count) / excess**2 - config.decay_steps
    return fresh._replace(
        decay_count=jnp.maximum(count, 0),
        log_warmup=jnp.where(ratio > 0, jnp.log(ratio / excess), fresh.log_warmup),
        slope_sum=jnp.full_like(count, config.min_slope_sum),
    )


def convert_rate(weight_dimension_numbers: Any, node: StoredNode, like: Any) -> Any:
    """Returns the state `like` of a rate of an earlier format, and otherwise None."""
    is_rate = isinstance(like, WrapWithApFogdlState | ScaleByApFogdlState)
    if not is_rate or "bound_state" in node.list_children():
        return None
    config, params = _select_config(like), like.prev_params
    is_muon = config is _constants.MUON_BOUND
    placement = Placement(
        weight_dimension_numbers=weight_dimension_numbers if is_muon else None,
        has_slices=like.scales.size != like.diagnostics.rate.size,
    )
    reducer = SliceReducer(params, placement)

    nodes: dict[str, Any]
    if isinstance(like, ScaleByApFogdlState):
        run = formats.locate_scalar_run(node)
        nodes = {"prev_grads": run.fields.get_child("prev_grads")}
    else:
        run = formats.locate_leaf_run(node, is_adam=config is _constants.ADAM_BOUND)
        nodes = {"direction_state": run.direction_state}
    nodes = {"prev_params": run.fields.get_child("prev_params")} | nodes
    nodes["step_count"] = run.step_count
    for name in "adaptive_rate", "step_length", "distance_bound":
        nodes[name] = run.summary.get_child(name)
    factored = FactoredMoment(placement) if is_muon else None
    convert = functools.partial(_convert_moments, factored)
    state = like._replace(
        **{name: read_tree(nodes[name], getattr(like, name), convert) for name in nodes}
    )
    if (reducer.sizes.size, optax.tree.size(state)) != (
        like.scales.size,
        optax.tree.size(like),
    ):
        raise ValueError(
            f"The leaves of {node.path} have other layouts than the optimizer's. Pass "
            "its `weight_dimension_numbers` to migrate_state too."
        )

    if run.leaf_rates is None:
        decay_count = run.decay_count.read_array(like.step_length)
    else:
        decay_count = _read_slice_vector(run.decay_count, reducer, params)
    step = _measure_relative_step(config, run, state, reducer)
    bound_state = _restart_bound(config, like.bound_state, decay_count, step)
    return state._replace(bound_state=bound_state)
