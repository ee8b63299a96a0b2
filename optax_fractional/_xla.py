"""Work-arounds for XLA that a benchmark justifies. None changes a result."""

import collections
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Above this many elements, copying a leaf into a stack slows a step on a CPU.
MAX_BATCHED_SIZE = 2**14


def batch_small_leaves(rows: list[tuple[jax.Array, ...]]) -> list[list[int]]:
    """Groups the indices of those `rows` of leaves that can share their kernels.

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
        batches[types if is_batched else index].append(index)
    return list(batches.values())


def unstack_tree(tree: Any, count: int) -> list[Any]:
    """Splits each leaf into `count` slices, by indices that XLA cannot inline.

    An inlined index would make each slice's kernel distinct, so that none could share
    machine code.
    """
    take = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False)
    indices = map(jax.lax.optimization_barrier, np.arange(count, dtype=np.uint32))
    return [jax.tree.map(functools.partial(take, index=i), tree) for i in indices]


def schedule_after(array: jax.Array, square: jax.Array) -> jax.Array:
    """Returns `array`, which XLA can then compute only after the non-negative `square`.

    The CPU's scheduler runs each operation as early as it can, and ignores barriers. It
    would hold the last steps of all leaves in memory before the first gradient exists.
    """
    return jnp.where(square < 0, 0, array)
