"""Runs a function of local shards on arrays with explicit or automatic mesh axes."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding

from optax_fractional._mesh import ManualSpec, convert_to_axes

type Arrays = list[jax.Array]
# Takes each array's spec, the mesh axes and the shards; returns arrays like the shards.
type ShardFunction = Callable[[list[ManualSpec], tuple[Hashable, ...], Arrays], Arrays]


def _convert_spec(spec: jax.P, rank: int) -> ManualSpec:
    return tuple(map(convert_to_axes, [*spec, *[None] * (rank - len(spec))]))


def _map_explicit_axes(
    function: ShardFunction,
    mesh: AbstractMesh,
    manual_specs: list[ManualSpec],
    manual_axes: tuple[Hashable, ...],
    arrays: Arrays,
) -> Arrays:
    specs = [jax.typeof(array).sharding.spec for array in arrays]
    merged_specs = [
        tuple(
            x + y for x, y in zip(outer, _convert_spec(spec, len(outer)), strict=True)
        )
        for outer, spec in zip(manual_specs, specs, strict=True)
    ]

    def call_shards(shards: Arrays) -> Arrays:
        # An explicit axis that an enclosing `vmap` maps over does not become manual.
        bound_axes = jax.sharding.get_abstract_mesh().manual_axes
        axes = tuple(axis for axis in mesh.explicit_axes if axis in bound_axes)
        return function(merged_specs, manual_axes + axes, shards)

    options: dict[str, Any] = {}
    if mesh.explicit_axes != mesh.axis_names:
        names = {x for spec in specs for entry in spec for x in convert_to_axes(entry)}
        if not names:
            return function(manual_specs, manual_axes, arrays)
        options["axis_names"] = names
    return jax.shard_map(
        call_shards, mesh=mesh, in_specs=(specs,), out_specs=specs, **options
    )(arrays)


def _map_automatic_axes(function: ShardFunction, arrays: Arrays) -> Arrays:
    """The compiler chooses the shardings, and passes them to `partition`.

    A sharding constraint would instead propagate to the state and the parameters.
    """

    def call_whole(*arrays: jax.Array) -> Arrays:
        return function([((),) * array.ndim for array in arrays], (), list(arrays))

    def partition(mesh: jax.sharding.Mesh, shapes: Sequence[Any], _: Any) -> tuple:
        if mesh.empty:  # No argument or constraint of the program names the mesh.
            replicated = [shape.sharding for shape in shapes]
            if all(sharding.is_fully_replicated for sharding in replicated):
                return mesh, call_whole, replicated, tuple(replicated)
        shardings: list[NamedSharding] = []
        specs = []
        for shape in shapes:
            # A dimension that its mesh axes do not divide is gathered.
            spec = tuple(
                axes if size % math.prod(mesh.shape[x] for x in axes) == 0 else ()
                for size, axes in zip(
                    shape.shape,
                    _convert_spec(shape.sharding.spec, shape.ndim),
                    strict=True,
                )
            )
            specs.append(spec)
            shardings.append(NamedSharding(mesh, jax.P(*spec)))

        def call_shards(*shards: jax.Array) -> Arrays:
            return function(specs, mesh.axis_names, list(shards))

        return mesh, call_shards, shardings, tuple(shardings)

    factors = ", ".join(
        " ".join(f"x{index}_{axis}" for axis in range(array.ndim))
        for index, array in enumerate(arrays)
    )
    partitioned = custom_partitioning(call_whole)
    partitioned.def_partition(partition, sharding_rule=f"{factors} -> {factors}")

    # `custom_partitioning` has no rules for `vmap` and derivatives.
    batchable = jax.custom_batching.custom_vmap(lambda *xs: partitioned(*xs))

    @batchable.def_vmap
    def batch(size: int, is_batched: list[bool], *arrays: jax.Array) -> tuple:
        axes = tuple(0 if x else None for x in is_batched)
        return jax.vmap(call_whole, axes, axis_size=size)(*arrays), [True] * len(arrays)

    differentiable = jax.custom_jvp(lambda *xs: batchable(*xs))
    differentiable.defjvp(functools.partial(jax.jvp, call_whole))
    return differentiable(*arrays)


def map_shards(
    function: ShardFunction,
    manual_specs: list[ManualSpec],
    manual_axes: tuple[Hashable, ...],
    arrays: Arrays,
) -> Arrays:
    """Calls `function` on the shards of `arrays`, and keeps their shardings."""
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    mesh = max(*meshes, jax.sharding.get_abstract_mesh(), key=lambda mesh: mesh.size)
    if mesh.size > 1 and mesh.explicit_axes:
        return _map_explicit_axes(function, mesh, manual_specs, manual_axes, arrays)
    if mesh.size > 1 and not mesh.manual_axes and not manual_axes:
        return _map_automatic_axes(function, arrays)
    return function(manual_specs, manual_axes, arrays)
