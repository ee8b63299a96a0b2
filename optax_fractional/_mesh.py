"""How leaves are split over the manual axes of `shard_map` and `pmap`."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from optax_fractional import _trees

# For each dimension of a leaf, the manual axes that split it.
type ManualSpec = tuple[tuple[Hashable, ...], ...]


def convert_to_axes(names: Any) -> tuple[Hashable, ...]:
    """Returns an `axis_name`, or an entry of a `PartitionSpec`, as a tuple."""
    if names is None:
        return ()
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def _is_bound(axis: Hashable) -> bool:
    try:
        jax.lax.axis_size(axis)
    except NameError:
        return False
    return True


def get_bound_axes(axis_name: Any) -> tuple[Hashable, ...]:
    """Returns the names in `axis_name`, or none outside of `shard_map` and `pmap`."""
    axes = convert_to_axes(axis_name)
    if all(map(_is_bound, axes)):
        return axes
    if manual_axes := jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            f"Got axis_name={axis_name!r}, but the enclosing shard_map or pmap has the "
            f"axes {manual_axes}. Pass those over which the parameters are split."
        )
    return ()


def get_split_axes(leaf: jax.Array, axes: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Returns those of `axes` over which `leaf` is split and not replicated.

    Under `pmap` or `check_vma=False`, JAX does not track this, and all count as split.
    """

    def is_varying(x: jax.Array, axis: Hashable) -> bool:
        return axis in jax.typeof(x).manual_axis_type.varying

    return tuple(
        axis
        for axis in axes
        if is_varying(leaf, axis) or not is_varying(jax.lax.axis_index(axis), axis)
    )


def list_manual_specs(tree: Any, axis_name: Any, param_specs: Any) -> list[ManualSpec]:
    """Returns the spec of each leaf. By default only first dimensions are split."""
    axes = get_bound_axes(axis_name)
    specs = _trees.broadcast_prefix("param_specs", param_specs if axes else None, tree)

    def make_spec(path: jax.tree_util.KeyPath, leaf: Any, spec: Any) -> ManualSpec:
        rank = jnp.ndim(leaf)
        if spec is None:
            spec = jax.P(get_split_axes(leaf, axes)) if rank else jax.P()
        if not isinstance(spec, jax.P) or len(spec) > rank:
            raise ValueError(
                f"Got param_specs{jax.tree_util.keystr(path)}={spec!r} for a parameter "
                f"with {rank} dimensions. Pass the PartitionSpec that splits it."
            )
        entries = [*spec, *[None] * (rank - len(spec))]
        return tuple(tuple(filter(_is_bound, convert_to_axes(x))) for x in entries)

    pairs = zip(jax.tree.leaves_with_path(tree), specs, strict=True)
    return [make_spec(path, leaf, spec) for (path, leaf), spec in pairs]


def count_devices(axes: tuple[Hashable, ...]) -> int:
    """Returns the product of the sizes of the manual `axes`."""
    return math.prod(map(jax.lax.axis_size, axes))


def get_global_shapes(tree: Any, specs: list[ManualSpec]) -> Any:
    """Returns a `ShapeDtypeStruct` of the whole array for each shard in `tree`."""

    def get_shape(leaf: Any, spec: ManualSpec) -> jax.ShapeDtypeStruct:
        pairs = zip(jnp.shape(leaf), spec, strict=True)
        shape = [size * count_devices(axes) for size, axes in pairs]
        return jax.ShapeDtypeStruct(shape, jnp.result_type(leaf))

    leaves, structure = jax.tree.flatten(tree)
    shapes = [get_shape(*pair) for pair in zip(leaves, specs, strict=True)]
    return jax.tree.unflatten(structure, shapes)
