"""Per-leaf sums over all devices, as vectors with one entry per leaf."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_fractional import _xla
from optax_fractional._numerics import get_statistics_dtype


def get_bound_axes(axis_name: Any) -> tuple[Hashable, ...]:
    """Returns the names in `axis_name`, or none outside of `shard_map` and `pmap`."""
    if axis_name is None:
        return ()
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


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


class LeafReducer:
    """Reduces trees that are shaped and split like `params`.

    Attributes:
        dtype: The dtype of the results.
        sizes: The number of elements of each leaf, over all devices.
    """

    def __init__(self, params: optax.Params, axis_name: Any) -> None:
        self.dtype = get_statistics_dtype(params)
        self._axes = axes = get_bound_axes(axis_name)
        leaves = jax.tree.leaves(params)
        self._shard_counts = [
            math.prod(map(jax.lax.axis_size, get_split_axes(leaf, axes)))
            for leaf in leaves
        ]
        self.sizes = jnp.array(self._shard_counts, self.dtype) * jnp.array(
            [x.size for x in leaves], self.dtype
        )

    def map_leaves(
        self, function: Callable[..., tuple[Any, Any]], vectors: Any, *trees: Any
    ) -> tuple[list[Any], Any]:
        """Calls `function(compute_sum, scalars, *leaves)` for each leaf.

        `compute_sum` sums an array like the leaf over all devices, and `scalars` has
        the leaf's entry of each vector in `vectors`. `function` returns arrays like the
        leaf, and scalars.

        Returns:
            A list with the arrays of each leaf, and the scalars as vectors.
        """
        rows = list(zip(*map(jax.tree.leaves, trees), strict=True))
        if not rows:
            call = jax.vmap(functools.partial(function, jnp.sum))
            return [], call(vectors, *(self.sizes for _ in trees))[1]

        batches = _xla.batch_small_leaves(rows)
        scalars = _xla.unstack_tree(vectors, len(rows))

        def map_batch(indices: list[int]) -> tuple[list[Any], Any]:
            first = indices[0]
            call = functools.partial(function, functools.partial(self._sum_leaf, first))
            if len(indices) == 1:
                arrays, results = call(scalars[first], *rows[first])
                return [arrays], results
            entries = jax.tree.map(lambda vector: vector[np.array(indices)], vectors)
            stacks = map(jnp.stack, zip(*(rows[i] for i in indices), strict=True))
            arrays, results = jax.vmap(call)(entries, *stacks)
            return _xla.unstack_tree(arrays, len(indices)), results

        array_lists, results = zip(*map(map_batch, batches), strict=True)
        arrays = list(itertools.chain(*array_lists))
        order = np.argsort(np.concatenate(batches))
        return [arrays[index] for index in order], jax.tree.map(
            lambda *parts: jnp.hstack(parts, dtype=self.dtype)[order], *results
        )

    def sum_leaves[T](
        self, compute_terms: Callable[..., T], *trees: Any, vectors: tuple = ()
    ) -> T:
        """Sums, within each leaf, every array of `compute_terms(*leaves, *scalars)`."""

        def compute_sums(compute_sum: Callable, scalars: tuple, *leaves: Any) -> tuple:
            return None, jax.tree.map(compute_sum, compute_terms(*leaves, *scalars))

        return self.map_leaves(compute_sums, vectors, *trees)[1]

    def compute_max(self, arrays: list[jax.Array]) -> jax.Array:
        """Returns the largest element, and at least 0. Its derivative is 0."""
        maxima = [jnp.max(array, initial=0) for array in arrays]
        result = jax.lax.stop_gradient(jnp.array([0, *maxima], self.dtype).max())
        return jax.lax.pmax(result, get_split_axes(result, self._axes))

    def average(self, sums: jax.Array) -> jax.Array:
        """Divides per-leaf sums by the sizes; an empty leaf has a mean of 0."""
        return sums / jnp.maximum(self.sizes, 1)

    def _sum_leaf(self, index: int, terms: jax.Array) -> jax.Array:
        total = jnp.sum(terms)
        if not (axes := get_split_axes(total, self._axes)):
            return total
        return self._shard_counts[index] * jax.lax.pmean(total, axes)
