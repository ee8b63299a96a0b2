"""Distributes the matrices of local shards over the devices of manual mesh axes.

The devices that hold parts or copies of the same slices of a stack share the work on
them; slices never leave those devices. The order of a matrix's rows and columns does
not affect its polar factor, and neither does padding it with zeros.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_fractional._directions.device_group import DeviceGroup
from optax_fractional._directions.newton_schulz import NewtonSchulz
from optax_fractional._layouts import LeafLayout
from optax_fractional._mesh import ManualSpec, count_devices

type Axes = tuple[Hashable, ...]

# A batch holds at most this fraction of all matrix elements, or one matrix for each
# device. Its iteration needs about four times its size in temporaries.
MAX_BATCH_FRACTION = 0.25


def _pad_to_multiple(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths) if widths[axis][1] else x


def _exchange(x: jax.Array, axes: Axes, split_axis: int, concat_axis: int) -> jax.Array:
    if not axes:
        return x
    return jax.lax.all_to_all(x, axes, split_axis, concat_axis, tiled=True)


@dataclasses.dataclass(frozen=True)
class _ShardView:
    """Views a shard as wide matrices whose columns are split over all sharing devices.

    Attributes:
        order: The leaf's axes: those of the stack, the shorter and the longer side.
        shape: The shard's number of matrices, rows and columns.
        row_axes: The mesh axes that split the shorter side.
        replica_axes: The mesh axes that do not split the leaf.
        shared_axes: All mesh axes that do not split the stack.
    """

    order: tuple[int, ...]
    shape: tuple[int, ...]
    row_axes: Axes
    replica_axes: Axes
    shared_axes: Axes

    def split_columns(self, shard: jax.Array) -> jax.Array:
        x = shard.transpose(self.order).reshape(self.shape)
        x = _pad_to_multiple(x, 2, count_devices(self.row_axes + self.replica_axes))
        x = DeviceGroup(
            self.replica_axes, count_devices(self.replica_axes)
        ).take_columns(x)
        return _exchange(x, self.row_axes, 2, 1)

    def restore_shard(self, x: jax.Array, like: jax.Array) -> jax.Array:
        x = _exchange(x, self.row_axes, 1, 2)
        if self.replica_axes:
            x = jax.lax.all_gather(
                x, self.replica_axes, axis=2, tiled=True, to="invarying"
            )
        x = x[..., : self.shape[2]].reshape([like.shape[axis] for axis in self.order])
        return x.transpose(np.argsort(self.order))


def _make_view(
    shard: jax.Array, layout: LeafLayout, spec: ManualSpec, axes: Axes
) -> _ShardView:
    def get_size(side: tuple[int, ...]) -> int:
        return math.prod(shard.shape[axis] for axis in side)

    def get_mesh_axes(side: tuple[int, ...]) -> Axes:
        return tuple(name for name in axes if any(name in spec[axis] for axis in side))

    # Of a square matrix, the side that is split more becomes the columns.
    rows, columns = sorted(
        (layout.input_axes, layout.output_axes),
        key=lambda x: (get_size(x) * count_devices(get_mesh_axes(x)), -get_size(x)),
    )
    order = layout.stack_axes + rows + columns
    return _ShardView(
        order,
        shape=tuple(map(get_size, (layout.stack_axes, rows, columns))),
        row_axes=get_mesh_axes(rows),
        replica_axes=tuple(x for x in axes if x not in get_mesh_axes(order)),
        shared_axes=tuple(x for x in axes if x not in get_mesh_axes(layout.stack_axes)),
    )


def _generate_batch_sizes(count: int, device_count: int, limit: float) -> Iterator[int]:
    """Partitions `count` matrices into multiples and divisors of `device_count`."""
    round_count, remainder = divmod(count, device_count)
    batch_count = math.ceil(round_count / max(limit // device_count, 1))
    for index in range(batch_count):
        yield (round_count + index) // batch_count * device_count
    while remainder:
        size = max(n for n in range(1, remainder + 1) if device_count % n == 0)
        yield size
        remainder -= size


def _regroup_stacks(
    stacks: list[jax.Array], sizes: Iterable[int]
) -> list[list[jax.Array]]:
    """Returns the slices of `stacks` that make up consecutive groups of `sizes`."""
    offsets = np.cumsum([0, *map(len, stacks)])[:-1].tolist()
    return [
        [
            stack[max(start - offset, 0) : stop - offset]
            for stack, offset in zip(stacks, offsets, strict=True)
            if start - len(stack) < offset < stop
        ]
        for start, stop in itertools.pairwise(np.cumsum([0, *sizes]).tolist())
    ]


def _orthogonalize_batch(
    iteration: NewtonSchulz, batch: jax.Array, axes: Axes
) -> jax.Array:
    """Moves each matrix to one device, or to one group if there are fewer matrices."""
    count, row_count, column_count = batch.shape
    group = DeviceGroup(axes, max(count_devices(axes) // count, 1))
    x = _pad_to_multiple(batch, 1, group.size)
    if count == 1:  # Its columns are already split over the group.
        return iteration.orthogonalize(x, group)[:, :row_count]
    x = _pad_to_multiple(x, 2, group.size)
    shape = count, x.shape[1], group.size, x.shape[2] // group.size
    x = x.reshape(shape).swapaxes(1, 2).reshape(count * group.size, shape[1], shape[3])
    x = _exchange(iteration.orthogonalize(_exchange(x, axes, 0, 2), group), axes, 2, 0)
    x = x.reshape(count, group.size, shape[1], shape[3]).swapaxes(1, 2)
    return x.reshape(count, shape[1], -1)[:, :row_count, :column_count]


def _schedule_after(arrays: list[jax.Array], previous: jax.Array) -> list[jax.Array]:
    """Returns `arrays`, which XLA can then compute only after `previous`.

    The CPU's scheduler ignores barriers, and would hold the temporaries of all batches.
    """
    has_overflowed = previous[0, 0, 0] == jnp.inf
    return [jnp.where(has_overflowed, jnp.nan, array) for array in arrays]


def orthogonalize_shards(
    iteration: NewtonSchulz,
    layouts: Sequence[LeafLayout],
    specs: Sequence[ManualSpec],
    axes: Axes,
    shards: Sequence[jax.Array],
) -> list[jax.Array]:
    """Orthogonalizes matrices that `specs` split over `axes`, which may be empty."""
    axes = tuple(axis for axis in axes if count_devices((axis,)) > 1)
    views = [_make_view(*x, axes) for x in zip(shards, layouts, specs, strict=True)]
    stacks = [view.split_columns(x) for view, x in zip(views, shards, strict=True)]
    max_batch_size = MAX_BATCH_FRACTION * sum(stack.size for stack in stacks)
    pools: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, stack in enumerate(stacks):
        matrix_type = jax.typeof(stack).update(shape=(1, *stack.shape[1:]))
        pools[matrix_type, views[index].shared_axes].append(index)

    for indices in pools.values():
        shared_axes = views[indices[0]].shared_axes
        pool = [stacks[index] for index in indices]
        counts = [len(stack) for stack in pool]
        limit = max_batch_size / math.prod(pool[0].shape[1:])
        sizes = _generate_batch_sizes(sum(counts), count_devices(shared_axes), limit)
        results: list[jax.Array] = []
        for slices in _regroup_stacks(pool, sizes):
            if results:
                slices = _schedule_after(slices, results[-1])
            batch = jnp.concatenate(slices)
            results.append(_orthogonalize_batch(iteration, batch, shared_axes))
        parts = _regroup_stacks(results, counts)
        for index, part in zip(indices, parts, strict=True):
            stacks[index] = jnp.concatenate(part)
    return [
        view.restore_shard(stack, shard)
        for view, stack, shard in zip(views, stacks, shards, strict=True)
    ]
