"""The parts that several transforms share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_fractional import _trees
from optax_fractional._derivatives import Derivative

type Mask = Any | Callable[[optax.Params], Any] | None


def make_transform(
    init_fn: Callable[[optax.Params], Any], update_fn: Callable[..., tuple[Any, Any]]
) -> optax.GradientTransformationExtraArgs:
    """Lets `update_fn` promote dtypes, and casts its results to those of its inputs."""

    @functools.wraps(update_fn)
    def update_and_cast(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        with jax.numpy_dtype_promotion("standard"):
            new_updates, new_state = update_fn(updates, state, params, **extra_args)
        return _trees.cast_like(new_updates, updates), _trees.cast_like(
            new_state, state
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_and_cast)


def add_weight_decay(
    updates: optax.Updates, params: optax.Params, weight_decay: Any, mask: Mask
) -> optax.Updates:
    """Adds `weight_decay * params` where `mask` is true, with no state."""
    if isinstance(weight_decay, float) and weight_decay == 0:
        return updates

    params = _trees.align_tree("params", params, updates, jnp.zeros_like)
    add = optax.stateless_with_tree_map(
        lambda update, param: update + weight_decay * param
    )
    add = add if mask is None else optax.masked(add, mask)
    return add.update(updates, add.init(params), params)[0]


def evaluate_mask(mask: Mask, params: optax.Params) -> list[bool]:
    """Returns whether `mask` selects each leaf of `params`, as in `optax.masked`."""
    if mask is None:
        return [True] * len(jax.tree.leaves(params))
    # An Equinox module of booleans is callable too.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    return _trees.broadcast_prefix("weight_decay_mask", mask, params)


class ScheduledOrderState(NamedTuple):
    """State of a transform that counts steps only because its order is a schedule."""

    step_count: jax.Array
    inner_state: optax.OptState


def count_steps_if_scheduled(
    derivative: Derivative,
    init_fn: Callable[[optax.Params], Any],
    update_fn: Callable[..., tuple[Any, Any]],
) -> optax.GradientTransformationExtraArgs:
    """Like `make_transform`, for an `update_fn` whose first argument is the count."""
    if not derivative.is_scheduled:
        return make_transform(init_fn, functools.partial(update_fn, 0))

    def init_with_count(params: optax.Params) -> ScheduledOrderState:
        return ScheduledOrderState(jnp.zeros((), jnp.int32), init_fn(params))

    def update_with_count(
        updates: optax.Updates, state: ScheduledOrderState, *args: Any, **kwargs: Any
    ) -> tuple[optax.Updates, ScheduledOrderState]:
        step_count, inner_state = state
        updates, inner_state = update_fn(
            step_count, updates, inner_state, *args, **kwargs
        )
        return updates, ScheduledOrderState(
            optax.safe_increment(step_count), inner_state
        )

    return make_transform(init_with_count, update_with_count)
