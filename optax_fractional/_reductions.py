"""Sums over all devices, as vectors with one entry for each slice of each leaf.

A slice is one layer or expert of a stack. Any other leaf is a single slice.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_fractional import _mesh, _xla
from optax_fractional._layouts import LeafLayout, list_layouts
from optax_fractional._numerics import get_statistics_dtype


class Reduction(NamedTuple):
    """A sum over some dimensions of a leaf, which may be a shard.

    Attributes:
        shape: The global shape of the leaf, with 1 for each summed dimension.
        spec: The manual axes that split each other dimension.
        manual_axes: The axes that may split the leaf.
        shard_count: The number of distinct shards of the leaf.
    """

    shape: tuple[int, ...]
    spec: _mesh.ManualSpec
    manual_axes: tuple[Hashable, ...]
    shard_count: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def sum(self, terms: jax.Array) -> jax.Array:
        """Returns a vector of `size` sums, which is the same on all devices."""
        dimensions = [index for index, size in enumerate(self.shape) if size == 1]
        total = jnp.sum(terms, dimensions, keepdims=True)
        if any((sharding := jax.typeof(total).sharding).spec):
            total = jax.sharding.reshard(total, sharding.update(spec=jax.P()))
        if any(self.spec):
            zeros = jnp.zeros(self.shape, total.dtype)
            total = jax.lax.dynamic_update_slice(zeros, total, self._locate_shard()[0])
        if axes := _mesh.get_split_axes(total, self.manual_axes):
            total = self.shard_count * jax.lax.pmean(total, axes)
        return total.ravel()

    def broadcast(self, vector: jax.Array) -> jax.Array:
        """Reshapes `size` values so that they broadcast against the leaf."""
        array = vector.reshape(self.shape)
        if any(self.spec):
            return jax.lax.dynamic_slice(array, *self._locate_shard())
        return array

    def _locate_shard(self) -> tuple[list[jax.Array], list[int]]:
        """Returns the start indices and the sizes of this device's sums."""
        pairs = list(zip(self.shape, self.spec, strict=True))
        sizes = [size // _mesh.count_devices(axes) for size, axes in pairs]
        indices = [jax.lax.axis_index(x) if x else jnp.int32(0) for x in self.spec]
        return [index * size for index, size in zip(indices, sizes, strict=True)], sizes


class GlobalLeaf(NamedTuple):
    """A leaf's layout, and a reduction that keeps all of its dimensions."""

    layout: LeafLayout
    elements: Reduction

    def keep_dimensions(self, dimensions: tuple[int, ...]) -> Reduction:
        shape, spec = self.elements.shape, self.elements.spec
        return self.elements._replace(
            shape=tuple(x if i in dimensions else 1 for i, x in enumerate(shape)),
            spec=tuple(x if i in dimensions else () for i, x in enumerate(spec)),
        )


class Placement(NamedTuple):
    """The arguments of an optimizer that describe its leaves and their sharding.

    Attributes:
        has_slices: Whether each slice of a stack has its own statistics, which needs
            the manual axes of each dimension.
    """

    axis_name: Any = None
    param_specs: Any = None
    weight_dimension_numbers: Any = None
    has_slices: bool = False

    def describe_leaves(self, params: optax.Params) -> list[GlobalLeaf]:
        axes = _mesh.get_bound_axes(self.axis_name)
        specs = _mesh.list_manual_specs(params, self.axis_name, self.param_specs)
        shapes = _mesh.get_global_shapes(params, specs)
        layouts = list_layouts(shapes, self.weight_dimension_numbers)

        def count_shards(leaf: jax.Array) -> int:
            return _mesh.count_devices(_mesh.get_split_axes(leaf, axes))

        leaves = map(jax.tree.leaves, (params, shapes))
        return [
            GlobalLeaf(layout, Reduction(whole.shape, spec, axes, count_shards(leaf)))
            for layout, spec, leaf, whole in zip(layouts, specs, *leaves, strict=True)
        ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_cached(function: Callable, reduction: Reduction, *args: Any) -> Any:
    """Traces `function` once for all leaves of one shape."""
    return function(reduction, *args)


class SliceReducer:
    """Reduces trees that are shaped and split like `params`.

    A tree with no leaves has one empty slice, since Orbax saves no empty array.

    Attributes:
        dtype: The dtype of the results.
        leaves: The description of each leaf.
        slice_counts: The number of slices of each leaf.
        sizes: The number of elements of each slice, over all devices.
        is_matrix: 0 for each slice that is a vector, and 1 for the others.
    """

    def __init__(self, params: optax.Params, placement: Placement) -> None:
        self.dtype = get_statistics_dtype(params)
        self._structure = jax.tree.structure(params)
        arrays = self.list_leaves(params)
        self._leaf_count = len(jax.tree.leaves(params))
        if not self._leaf_count:
            params, placement = arrays, Placement()
        self.leaves = leaves = placement.describe_leaves(params)

        def select_reduction(leaf: GlobalLeaf) -> Reduction:
            slices = leaf.keep_dimensions(leaf.layout.stack_axes)
            is_countable = not jax.export.is_symbolic_dim(slices.size) and slices.size
            is_split = placement.has_slices and is_countable
            return slices if is_split else leaf.keep_dimensions(())

        self._reductions = list(map(select_reduction, leaves))
        self.slice_counts = np.array([x.size for x in self._reductions])
        self._leaf_sizes = jnp.array([x.size for x in arrays], self.dtype) * jnp.array(
            [x.shard_count for x in self._reductions], self.dtype
        )
        self.sizes = self.repeat(
            self._leaf_sizes / self.slice_counts.astype(self.dtype)
        )
        self.is_matrix = self.repeat([x.layout.kind != "vector" for x in leaves])

    def repeat(self, leaf_values: Any) -> jax.Array:
        """Gives each slice the value of its leaf."""
        vector = jnp.array(leaf_values if len(leaf_values) else [0], self.dtype)
        indices = np.repeat(np.arange(len(vector)), self.slice_counts)
        return vector if len(indices) == len(vector) else vector[indices]

    def average_slices(self, vector: jax.Array) -> jax.Array:
        """Returns each leaf's mean over its slices."""
        counts = self.slice_counts
        if counts.max() == 1:
            return vector
        indices = np.repeat(np.arange(len(counts)), counts)
        sums = jax.ops.segment_sum(vector, indices, len(counts))
        return sums / counts.astype(self.dtype)

    def average(self, sums: jax.Array) -> jax.Array:
        """Divides `sums` by the sizes; an empty slice has a mean of 0."""
        return sums / jnp.where(self.sizes > 0, self.sizes, 1)

    def map_leaves(
        self,
        function: Callable[..., tuple[tuple, Any]],
        vectors: Any,
        *trees: Any,
        shared: Any = None,
    ) -> tuple[list[Any], Any]:
        """Calls `function(reduction, shared, entries, *leaves)` for each leaf.

        `entries` has the leaf's part of each vector in `vectors`. `function` returns a
        tuple of arrays like the leaf, and a tree of results of `reduction.sum`. It is
        compiled, so it must be a function of a module, and not a closure.

        Returns:
            A tree like the parameters for each array, and the sums as vectors.
        """
        rows = list(zip(*map(self.list_leaves, trees), strict=True))
        ends = np.cumsum(self.slice_counts)
        ranges = list(itertools.starmap(np.arange, itertools.pairwise([0, *ends])))

        def map_batch(indices: list[int]) -> tuple[list[tuple], Any]:
            reduction = self._reductions[first := indices[0]]
            call = functools.partial(_call_cached, function, reduction, shared)
            if len(indices) == 1:
                entries = _xla.slice_vectors(vectors, ranges[first][0], reduction.size)
                arrays, sums = call(entries, *rows[first])
                return [arrays], sums
            batch_ranges = np.stack([ranges[index] for index in indices])
            entries = jax.tree.map(lambda vector: vector[batch_ranges], vectors)
            stacks = map(jnp.stack, zip(*(rows[i] for i in indices), strict=True))
            arrays, sums = jax.vmap(call)(entries, *stacks)
            return _xla.unstack_tree(arrays, len(indices)), jax.tree.map(
                jnp.ravel, sums
            )

        batches = _xla.batch_small_leaves(rows, self._reductions)
        array_lists, sums = zip(*map(map_batch, batches), strict=True)
        leaf_order, arrays = np.concatenate(batches), [*itertools.chain(*array_lists)]
        columns = zip(*(arrays[index] for index in np.argsort(leaf_order)), strict=True)
        order = np.argsort(np.concatenate([ranges[index] for index in leaf_order]))
        results = [
            jax.tree.unflatten(self._structure, x[: self._leaf_count]) for x in columns
        ]
        return results, jax.tree.map(
            lambda *x: jnp.concatenate(x, dtype=self.dtype)[order], *sums
        )

    def sum_terms[T](self, compute_terms: Callable[..., T], *trees: Any) -> T:
        """Sums each array of `compute_terms(*leaves)`, a function of a module."""
        return self.map_leaves(_make_summation(compute_terms), None, *trees)[1]

    def compute_max(self, arrays: list[jax.Array]) -> jax.Array:
        """Returns the largest element, and at least 0. Its derivative is 0."""
        maxima = [jnp.max(array, initial=0) for array in arrays]
        result = jax.lax.stop_gradient(jnp.array(maxima, self.dtype).max())
        axes = _mesh.get_split_axes(result, self._reductions[0].manual_axes)
        return jax.lax.pmax(result, axes)

    def list_leaves(self, tree: Any) -> list[jax.Array]:
        return jax.tree.leaves(tree) or [jnp.zeros(0, self.dtype)]


@functools.cache
def _make_summation(compute_terms: Callable) -> Callable:
    def sum_terms(reduction: Reduction, _: None, __: None, *leaves: jax.Array) -> tuple:
        return (), jax.tree.map(reduction.sum, compute_terms(*leaves))

    return sum_terms
