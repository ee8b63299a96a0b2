"""Matches the trees that a transform receives to the tree that its state holds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_fractional import _validation
from optax_fractional._numerics import widen


def is_none(node: Any) -> bool:
    return node is None


def format_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def unbox_variables(tree: Any) -> Any:
    """Replaces each NNX variable by its present value.

    `nnx.Optimizer` passes bare arrays to Optax, while `nnx.state` returns variables.
    """

    def is_variable(node: Any) -> bool:
        return hasattr(node, "get_value")

    return jax.tree.map(
        lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable
    )


def evaluate_option(option: Any, params: optax.Params) -> Any:
    """Calls a function of the parameters, but not an Equinox module of options."""
    is_function = callable(option) and type(option) is not type(params)
    return option(params) if is_function else option


def copy_params(params: optax.Params) -> optax.Params:
    """Returns `params` in new buffers, with zeros for leaves that are only shapes."""
    _validation.check_leaf_dtypes("params", params)

    def copy_leaf(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jnp.zeros_like(leaf)
        return jnp.array(leaf, jnp.result_type(leaf))

    return jax.tree.map(copy_leaf, params)


def make_wide_zeros(params: optax.Params) -> optax.Params:
    """Returns zeros like `params`, in at least float32."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(widen(leaf)), copy_params(params))


def broadcast_prefix(
    name: str, prefix: Any, params: Any, is_leaf: Callable[[Any], bool] = is_none
) -> list[Any]:
    """Returns the leaf of `prefix` that applies to each leaf of `params`."""
    prefix, params = unbox_variables(prefix), unbox_variables(params)
    leaves, structure = jax.tree.flatten(prefix, is_leaf)
    try:
        indices = jax.tree.broadcast(
            jax.tree.unflatten(structure, range(len(leaves))), params
        )
    except ValueError as error:
        raise ValueError(
            f"`{name}` does not match the structure of the parameters: {error}"
        ) from None
    return [leaves[index] for index in jax.tree.leaves(indices)]


def align_tree(name: str, tree: Any, like: Any, fill: Callable[[Any], Any]) -> Any:
    """Returns the leaves of `tree` in the structure of `like`, in at least float32.

    As in Optax, `tree` may have `None` where `like` has an array: `fill` then replaces
    it. It may also have leaves that `like` lacks, as an unfiltered Equinox model does.
    """
    paths, structure = jax.tree.flatten_with_path(like)

    def align_leaf(path: jax.tree_util.KeyPath, leaf: Any, template: Any) -> jax.Array:
        leaf = fill(template) if leaf is None else leaf
        _validation.check_shape(name, path, leaf, template)
        return widen(leaf)

    pairs = zip(paths, broadcast_prefix(name, tree, like), strict=True)
    return jax.tree.unflatten(
        structure, [align_leaf(path, x, y) for (path, y), x in pairs]
    )


def align_grads(grads: optax.Updates, like: optax.Params) -> optax.Updates:
    """Like `align_tree`, but rejects a gradient for which the state has no leaf."""
    _validation.check_leaf_dtypes("grads", grads)
    aligned = align_tree("grads", grads, like, jnp.zeros_like)
    known_paths = {path for path, _ in jax.tree.leaves_with_path(like)}
    for path, _ in jax.tree.leaves_with_path(grads):
        if path not in known_paths:
            raise ValueError(
                f"grads{jax.tree_util.keystr(path)} is not a leaf of the parameters "
                "that were passed to `init`."
            )
    return aligned


def align_inputs(
    grads: optax.Updates, params: optax.Params | None, prev_params: optax.Params
) -> tuple[optax.Updates, optax.Params, optax.Params]:
    """Returns g, θ and Δ = θ − θ_{t−1}, as trees like `prev_params`."""
    _validation.check_has_params(params)
    grads = align_grads(grads, prev_params)
    params = align_tree("params", params, prev_params, lambda prev: prev)
    steps = jax.tree.map(lambda x, prev: x - widen(prev), params, prev_params)
    return grads, params, steps


def cast_like(tree: Any, like: Any) -> Any:
    """Casts to the dtypes of `like`, and returns `None` wherever that has `None`."""

    def cast_leaf(template: Any, leaf: Any) -> Any:
        if template is None or leaf is None:
            return None
        return jnp.asarray(leaf, jnp.result_type(template))

    return jax.tree.map(cast_leaf, like, tree, is_leaf=is_none)


def store_params(params: optax.Params, prev_params: optax.Params) -> optax.Params:
    """Returns the next `prev_params`, which shares no buffer with `params`."""
    return jax.tree.map(lambda x, prev: jnp.array(x, prev.dtype), params, prev_params)
