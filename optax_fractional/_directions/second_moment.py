"""The running mean of the squared gradients, in full or as a product of two factors."""

import dataclasses
import functools
import itertools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from optax_fractional import _xla
from optax_fractional._numerics import (
    get_statistics_dtype,
    multiply_conjugate,
    safe_divide,
    square_modulus,
    update_mean,
)
from optax_fractional._reductions import GlobalLeaf, Placement, Reduction


class SecondMoment(Protocol):
    def init(self, params: optax.Params) -> Any:
        """Returns the stored form `nu` of a mean of 0."""

    def update(
        self, grads: optax.Updates, nu: Any, weight: jax.Array
    ) -> tuple[optax.Updates, Any]:
        """Adds |`grads`|² with `weight`. Returns each element's mean, and `nu`."""


@jax.jit
def _average_square(grad: jax.Array, mean: jax.Array, weight: jax.Array) -> jax.Array:
    # The rate sums |grad|² too, and XLA would store a shared square in a temporary.
    return (1 - weight) * mean + multiply_conjugate(grad, weight * grad)


class FullMoment:
    """`nu` is a tree like the parameters."""

    def init(self, params: optax.Params) -> optax.Updates:
        return optax.tree.zeros_like(optax.tree.real(params))

    def update(
        self, grads: optax.Updates, nu: optax.Updates, weight: jax.Array
    ) -> tuple[optax.Updates, optax.Updates]:
        nu = jax.tree.map(functools.partial(_average_square, weight=weight), grads, nu)
        return nu, nu


def _list_factors(leaf: GlobalLeaf) -> list[Reduction]:
    """Returns the sums of the rows and of the columns, or a vector's elements."""
    layout = leaf.layout
    if layout.kind == "vector":
        return [leaf.elements]
    # The order of the sides is that of the axes, whichever is the input.
    sides = sorted([layout.input_axes, layout.output_axes])
    return [leaf.keep_dimensions(layout.stack_axes + side) for side in sides]


def _replicate(vector: jax.Array) -> jax.Array:
    """Stops the compiler from sharing a sharding between leaves through `vector`."""
    mesh = jax.typeof(vector).sharding.mesh
    if not mesh.are_all_axes_auto:
        return vector
    sharding = jax.sharding.NamedSharding(mesh, jax.P())
    return jax.lax.with_sharding_constraint(vector, sharding)


def _sum_factors(leaf: GlobalLeaf, squares: jax.Array) -> list[jax.Array]:
    return [factor.sum(squares) for factor in _list_factors(leaf)]


@jax.jit(static_argnames="leaf")
def _update_factors(
    leaf: GlobalLeaf, grad: jax.Array, stored: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array]:
    sums = jnp.concatenate(_sum_factors(leaf, square_modulus(grad)))
    stored = _replicate(update_mean(stored, sums, weight))
    if leaf.layout.kind == "vector":
        return leaf.elements.broadcast(stored), stored
    rows, columns = _list_factors(leaf)
    row_sums = stored[: rows.size].reshape(rows.shape)
    totals = row_sums.sum(
        leaf.layout.input_axes + leaf.layout.output_axes, keepdims=True
    )
    row_shares = rows.broadcast(safe_divide(row_sums, totals))
    return row_shares * columns.broadcast(stored[rows.size :]), stored


@dataclasses.dataclass(frozen=True)
class FactoredMoment:
    """A matrix's mean is its row sums times its column sums, over their total.

    This is Adafactor's estimate. `nu` is one vector with the sums of all leaves, so it
    is replicated like the other statistics, however the parameters are split.
    """

    placement: Placement

    def init(self, params: optax.Params) -> jax.Array:
        sizes = list(map(self._count_entries, self.placement.describe_leaves(params)))
        return jnp.zeros(sum(sizes or [1]), get_statistics_dtype(params))

    def update(
        self, grads: optax.Updates, nu: jax.Array, weight: jax.Array
    ) -> tuple[optax.Updates, jax.Array]:
        arrays, structure = jax.tree.flatten(grads)
        leaves = self.placement.describe_leaves(grads)
        sizes = list(map(self._count_entries, leaves))
        starts = list(itertools.accumulate(sizes, initial=0))[:-1]
        results = [
            _update_factors(leaf, grad, _xla.slice_vectors(nu, start, size), weight)
            for leaf, grad, size, start in zip(
                leaves, arrays, sizes, starts, strict=True
            )
        ]
        means = jax.tree.unflatten(structure, [mean for mean, _ in results])
        return means, _replicate(jnp.concatenate([x for _, x in results] or [nu]))

    def compress(self, full_nu: optax.Updates) -> jax.Array:
        """Returns the `nu` that stands for that of `FullMoment`."""
        leaves = self.placement.describe_leaves(full_nu)
        pairs = zip(leaves, jax.tree.leaves(full_nu), strict=True)
        sums = [factor for pair in pairs for factor in _sum_factors(*pair)]
        return jnp.concatenate(sums) if sums else self.init(full_nu)

    @staticmethod
    def _count_entries(leaf: GlobalLeaf) -> int:
        return sum(factor.size for factor in _list_factors(leaf))
