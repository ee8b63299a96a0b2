"""The parts that several transforms share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_fractional import _trees, _validation
from optax_fractional._derivatives import Derivative
from optax_fractional._numerics import is_constant_zero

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
    params = _trees.align_tree("params", params, updates, jnp.zeros_like)
    flags = jax.tree.unflatten(jax.tree.structure(params), evaluate_mask(mask, params))
    if is_constant_zero(weight_decay):
        return updates
    return jax.tree.map(
        lambda update, param, flag: update + weight_decay * flag * param,
        updates,
        params,
        flags,
    )


def evaluate_mask(mask: Mask, params: optax.Params) -> list[Any]:
    """Returns whether `mask` selects each leaf of `params`, as in `optax.masked`."""
    mask = True if mask is None else _trees.evaluate_option(mask, params)
    flags = _trees.broadcast_prefix("weight_decay_mask", mask, params)
    for (path, _), flag in zip(jax.tree.leaves_with_path(params), flags, strict=True):
        _validation.check_flag(f"weight_decay_mask{jax.tree_util.keystr(path)}", flag)
    return flags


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
