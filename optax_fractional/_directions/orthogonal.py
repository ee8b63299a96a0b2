"""Replaces each matrix of a direction by its polar factor, at the same norm."""

import collections
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from optax_fractional import _trees
from optax_fractional._directions import gathering
from optax_fractional._numerics import safe_divide, safe_sqrt, square_modulus, widen

# The coefficients of x, x³ and x⁵ in each Newton–Schulz step. Each polynomial is the
# minimax fit of 1 on the range of the one before, as in Amsel et al.'s Polar Express.
# Together they map [0.03, 1.01] into [0.95, 1.05].
NEWTON_SCHULZ_COEFFICIENTS = (
    (7.300, -20.171, 14.454),
    (2.907, -2.137, 0.456),
    (2.043, -1.411, 0.381),
)
# A matrix that exceeds both is an embedding table or a head. Orthogonalizing it could
# cost more than the gradient, of which few rows may be nonzero.
MAX_SIDE = 8192
MAX_ASPECT_RATIO = 8


def guess_dimension_numbers(
    path: jax.tree_util.KeyPath, shape: tuple[int, ...]
) -> MuonDimensionNumbers | None:
    """Returns the matrix axes of a Flax kernel. Other leading axes index a stack."""
    if len(shape) < 2:
        return None
    names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    if len(shape) >= 3 and "out" in names and shape[-3] * shape[-2] == shape[-1]:
        return MuonDimensionNumbers((-3, -2), -1)  # (heads, head width, width)
    if len(shape) >= 4 and shape[-4] == shape[-3]:
        return MuonDimensionNumbers((-4, -3, -2), -1)  # (k, k, inputs, outputs)
    if len(shape) >= 3 and shape[-3] > shape[-2] and shape[-3] >= shape[-1]:
        return MuonDimensionNumbers(-3, (-2, -1))  # (width, heads, head width)
    short_side, long_side = sorted(shape[-2:])
    if long_side > max(MAX_SIDE, MAX_ASPECT_RATIO * short_side):
        return None
    return MuonDimensionNumbers(-2, -1)


def _group_axes(
    path: jax.tree_util.KeyPath, shape: tuple[int, ...], numbers: MuonDimensionNumbers
) -> list[list[int]]:
    """Returns the axes of the stack, of the shorter side and of the longer side."""
    sides = [np.atleast_1d(axes).tolist() for axes in numbers]
    axes, rank = sides[0] + sides[1], len(shape)
    if not all(-rank <= a < rank for a in axes) or len({a % rank for a in axes}) < len(
        axes
    ):
        raise ValueError(
            f"Got weight_dimension_numbers{jax.tree_util.keystr(path)}={numbers!r} for "
            f"a parameter of shape {shape}. Pass distinct axes of that shape, or None."
        )
    sides = [[axis % rank for axis in side] for side in sides]
    stack = [axis for axis in range(rank) if axis not in sides[0] + sides[1]]
    return [stack, *sorted(sides, key=lambda side: math.prod(shape[a] for a in side))]


def _compute_norms(x: jax.Array) -> jax.Array:
    return safe_sqrt(square_modulus(widen(x)).sum((1, 2), keepdims=True))


def _iterate_newton_schulz(x: jax.Array) -> jax.Array:
    # ‖x·xᴴ‖ bounds the largest singular value more tightly than ‖x‖² does.
    gram = x @ x.mT.conj()
    factor = safe_divide(1, _compute_norms(gram))
    x, gram = (x * safe_sqrt(factor)).astype(x.dtype), (gram * factor).astype(x.dtype)
    for a, b, c in NEWTON_SCHULZ_COEFFICIENTS:
        x = a * x + (b * gram + c * (gram @ gram)) @ x
        gram = x @ x.mT.conj()  # The compiler removes the last one.
    return x


def orthogonalize(matrices: jax.Array) -> jax.Array:
    """Equalizes the singular values of each wide matrix in a stack.

    Optax exports its iteration only inside `scale_by_muon`, which adds a momentum
    buffer and has a NaN derivative at zero.
    """

    def iterate_in_bfloat16(x: jax.Array) -> jax.Array:
        dtype = jnp.bfloat16 if x.dtype == jnp.float32 else x.dtype
        return _iterate_newton_schulz(x.astype(dtype)).astype(x.dtype)

    # Squares that underflow would leave a norm at which the iteration diverges.
    unit = jax.lax.stop_gradient(jnp.abs(matrices).max((1, 2), keepdims=True))
    unit = jnp.maximum(unit, jnp.finfo(matrices.dtype).tiny)
    matrices /= unit
    polar = jax.lax.platform_dependent(
        matrices, cpu=_iterate_newton_schulz, default=iterate_in_bfloat16
    )
    return polar * safe_divide(unit * _compute_norms(matrices), _compute_norms(polar))


def _list_dimension_numbers(
    weight_dimension_numbers: Any, tree: optax.Updates
) -> list[MuonDimensionNumbers | None]:
    if weight_dimension_numbers is None:
        leaves = jax.tree.leaves_with_path(tree)
        return [guess_dimension_numbers(path, leaf.shape) for path, leaf in leaves]
    if callable(weight_dimension_numbers):
        weight_dimension_numbers = weight_dimension_numbers(tree)
    return _trees.broadcast_prefix(
        "weight_dimension_numbers",
        weight_dimension_numbers,
        tree,
        is_leaf=lambda node: node is None or isinstance(node, MuonDimensionNumbers),
    )


def _orthogonalize_tree(
    tree: optax.Updates, weight_dimension_numbers: Any
) -> optax.Updates:
    """Orthogonalizes all matrices of one shape and dtype in one batched iteration."""
    paths_and_leaves, structure = jax.tree.flatten_with_path(tree)
    all_numbers = _list_dimension_numbers(weight_dimension_numbers, tree)
    results = [leaf for _, leaf in paths_and_leaves]
    batches: dict[Hashable, list] = collections.defaultdict(list)
    for index, (path, leaf) in enumerate(paths_and_leaves):
        if (numbers := all_numbers[index]) is None:
            continue
        groups = _group_axes(path, leaf.shape, numbers)
        shape = [math.prod(leaf.shape[axis] for axis in group) for group in groups]
        if shape[1] > 1 and leaf.size:
            order = [axis for group in groups for axis in group]
            stack = leaf.transpose(order).reshape(shape)
            batches[jax.typeof(stack).update(shape=(1, *shape[1:]))].append(
                (index, order, stack)
            )

    for batch in batches.values():
        stacks = [stack for *_, stack in batch]
        offsets = np.cumsum([len(stack) for stack in stacks[:-1]], dtype=int)
        polars = jnp.split(orthogonalize(jnp.concatenate(stacks)), offsets)
        for (index, order, _), polar in zip(batch, polars, strict=True):
            shape = [results[index].shape[axis] for axis in order]
            results[index] = polar.reshape(shape).transpose(np.argsort(order))
    return jax.tree.unflatten(structure, results)


def scale_by_orthogonalization(
    weight_dimension_numbers: Any, axis_name: Any, param_specs: Any
) -> optax.GradientTransformation:
    """A stateless transform; `ap_fogdl_muon` describes the arguments."""

    def update_fn(updates: optax.Updates, params: optax.Params) -> optax.Updates:
        del params
        for path, leaf in jax.tree.leaves_with_path(updates):
            if leaf.ndim > 1 and any(map(jax.export.is_symbolic_dim, leaf.shape)):
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has the symbolic shape "
                    f"{leaf.shape}, but orthogonalization needs concrete sizes."
                )
        return gathering.apply_to_whole_matrices(
            lambda tree: _orthogonalize_tree(tree, weight_dimension_numbers),
            updates,
            axis_name,
            param_specs,
        )

    return optax.stateless(update_fn)
