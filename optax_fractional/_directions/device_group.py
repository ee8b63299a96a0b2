"""Collectives among the devices that share one matrix."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from optax_fractional import _mesh


@dataclasses.dataclass(frozen=True)
class DeviceGroup:
    """Each `size` consecutive devices along the manual `axes`.

    The arrays are stacks of matrices. `size` divides the sides of a square one.
    """

    axes: tuple[Hashable, ...] = ()
    size: int = 1

    @property
    def _options(self) -> dict[str, Any]:
        indices = np.arange(_mesh.count_devices(self.axes)).reshape(-1, self.size)
        groups = indices.tolist() if len(indices) > 1 else None
        return {"axis_name": self.axes, "axis_index_groups": groups}

    def take_columns(self, x: jax.Array) -> jax.Array:
        """Returns this device's columns of whole matrices."""
        if self.size == 1:
            return x
        count = x.shape[2] // self.size
        start = jax.lax.axis_index(self.axes) % self.size * count
        return jax.lax.dynamic_slice_in_dim(x, start, count, axis=2)

    def gather_columns(self, x: jax.Array) -> jax.Array:
        if self.size == 1:
            return x
        return jax.lax.all_gather(x, axis=2, tiled=True, **self._options)

    def compute_sum(self, x: jax.Array) -> jax.Array:
        """Sums square matrices in two steps: `check_vma` rejects groups in `psum`."""
        if self.size == 1:
            return x
        x = jax.lax.psum_scatter(x, scatter_dimension=2, tiled=True, **self._options)
        return self.gather_columns(x)
