"""Applies `weight_dimension_numbers` to the inferred layouts."""

from typing import Any

import jax
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from optax_fractional import _trees
from optax_fractional._layouts.inference import infer_layouts
from optax_fractional._layouts.layout import (
    LeafLayout,
    convert_to_table,
    make_matrix_layout,
)
from optax_fractional._layouts.leaves import Leaf, list_leaves


def _is_override(node: Any) -> bool:
    return node is None or isinstance(node, MuonDimensionNumbers | LeafLayout)


def _list_names(params: optax.Params) -> list[str]:
    leaves = jax.tree.leaves_with_path(_trees.unbox_variables(params))
    return [_trees.format_path(path) for path, _ in leaves]


def _list_overrides(
    option: Any, params: optax.Params, layouts: list[LeafLayout]
) -> list[Any]:
    option = _trees.evaluate_option(option, params)
    if isinstance(option, dict) and all(map(_is_override, option.values())):
        names = _list_names(params)
        unknown = option.keys() - set(names)
        if not unknown:
            return [option.get(*pair) for pair in zip(names, layouts, strict=True)]
        if not (isinstance(params, dict) and option.keys() == params.keys()):
            raise ValueError(
                f"`weight_dimension_numbers` has the keys {sorted(map(str, unknown))}, "
                "which are not paths of leaves. Pass paths from get_leaf_layouts, or "
                "a tree that matches the structure of the parameters."
            )
    return _trees.broadcast_prefix(
        "weight_dimension_numbers", option, params, is_leaf=_is_override
    )


def _apply_override(leaf: Leaf, layout: LeafLayout, override: Any) -> LeafLayout:
    if override is None:
        return convert_to_table(layout)
    rank = leaf.rank
    if isinstance(override, LeafLayout):
        axes = override.stack_axes + override.input_axes + override.output_axes
        if len(axes) == rank:
            return override
    elif isinstance(override, MuonDimensionNumbers):
        inputs, outputs = (tuple(np.atleast_1d(side).tolist()) for side in override)
        axes = inputs + outputs
        valid_axes = {axis % rank for axis in axes if axis in range(-rank, rank)}
        if len(valid_axes) == len(axes):
            sides = ([axis % rank for axis in side] for side in (inputs, outputs))
            return make_matrix_layout(leaf.shape, *sides)
    raise ValueError(
        f"Got weight_dimension_numbers{jax.tree_util.keystr(leaf.path)}={override!r} "
        f"for a parameter of shape {leaf.shape}. Pass MuonDimensionNumbers with "
        "distinct axes of that shape, a LeafLayout with all of its axes, or None."
    )


def list_layouts(
    params: optax.Params, weight_dimension_numbers: Any = None
) -> list[LeafLayout]:
    """Returns the layouts in the order of the leaves, which need only global shapes."""
    leaves = list_leaves(params)
    layouts = infer_layouts(leaves)
    if weight_dimension_numbers is None or not leaves:
        return layouts
    overrides = _list_overrides(weight_dimension_numbers, params, layouts)
    return [_apply_override(*x) for x in zip(leaves, layouts, overrides, strict=True)]


def get_leaf_layouts(
    params: optax.Params, weight_dimension_numbers: Any = None
) -> dict[str, LeafLayout]:
    """Returns what the optimizers take each parameter to be.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`.
        weight_dimension_numbers: Overrides. Each is a `LeafLayout`, an
            `optax.contrib.MuonDimensionNumbers`, or `None` to keep Adam's direction.
            Pass a dictionary from some leaves' paths to overrides, a tree (or prefix)
            of overrides, or a function from the parameters to either.

    Returns:
        A dictionary from each leaf's path, such as `"dense/kernel"`, to its layout.

    Raises:
        ValueError: If an override fits no leaf, or not the shape of its leaf.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_fractional import get_leaf_layouts
        >>> params = {"conv": {"kernel": jnp.ones((5, 4, 8)), "bias": jnp.ones(8)}}
        >>> get_leaf_layouts(params)["conv/kernel"]
        LeafLayout(kind='matrix', stack_axes=(), input_axes=(0, 1), output_axes=(2,))
        >>> get_leaf_layouts(params, {"conv/kernel": None})["conv/kernel"].kind
        'table'
    """
    layouts = list_layouts(params, weight_dimension_numbers)
    return dict(zip(_list_names(params), layouts, strict=True))
