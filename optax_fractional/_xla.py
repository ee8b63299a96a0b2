"""Work-arounds for XLA that a benchmark justifies. None changes a result."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# Above this many elements, copying a leaf into a stack slows a step on a CPU.
MAX_BATCHED_SIZE = 2**14


def batch_small_leaves(
    rows: list[tuple[jax.Array, ...]], keys: Sequence[Hashable]
) -> list[list[int]]:
    """Groups the indices of those `rows` of leaves that have equal types and `keys`.

    Each sum over a leaf adds kernels, and the compile time grows faster than their
    number. Leaves on a mesh stay apart, since stacking could move them between devices.
    """
    batches: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, leaves in enumerate(rows):
        types = tuple(map(jax.typeof, leaves))
        is_batched = all(
            x.sharding.mesh.empty
            and not jax.export.is_symbolic_dim(x.size)
            and x.size <= MAX_BATCHED_SIZE
            for x in types
        )
        batches[(types, keys[index]) if is_batched else index].append(index)
    return list(batches.values())


def slice_vectors(vectors: Any, start: int, size: int) -> Any:
    """Slices each leaf along its first axis, at an index that XLA cannot inline.

    An inlined index would make each slice's kernel distinct, so that none could share
    machine code.
    """
    return _slice_dynamically(vectors, jnp.asarray(start, jnp.uint32), size)


@jax.jit(static_argnames="size")
def _slice_dynamically(vectors: Any, start: jax.Array, size: int) -> Any:
    start = jax.lax.optimization_barrier(start)
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), vectors)


def unstack_tree(tree: Any, count: int) -> list[Any]:
    """Splits each leaf into its `count` rows."""
    rows = (slice_vectors(tree, index, 1) for index in range(count))
    return [jax.tree.map(lambda x: jax.lax.squeeze(x, [0]), row) for row in rows]


def schedule_after(array: jax.Array, square: jax.Array) -> jax.Array:
    """Returns `array`, which XLA can then compute only after the non-negative `square`.

    The CPU's scheduler runs each operation as early as it can, and ignores barriers. It
    would hold the last steps of all leaves in memory before the first gradient exists.
    """
    return jnp.where(square < 0, 0, array)
