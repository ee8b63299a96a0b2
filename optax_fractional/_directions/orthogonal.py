"""Replaces each matrix of a direction by its polar factor, at the same norm."""

import functools
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_fractional import _layouts, _mesh, _validation
from optax_fractional._directions import distribution, partitioning
from optax_fractional._directions.newton_schulz import NewtonSchulz
from optax_fractional._numerics import widen

NS_DTYPES = ("bfloat16", "float16", "float32", "float64")


def _make_iteration(ns_steps: Any, ns_dtype: Any) -> NewtonSchulz:
    if isinstance(ns_steps, jax.Array):
        raise ValueError(
            f"Got the array ns_steps={ns_steps!r}. Pass a Python integer; under "
            "optax.inject_hyperparams, list 'ns_steps' in static_args."
        )
    if not isinstance(ns_steps, numbers.Integral) or ns_steps is True or ns_steps < 1:
        raise ValueError(f"Got ns_steps={ns_steps!r}. Pass an integer of at least 1.")
    if ns_dtype is None:
        return NewtonSchulz(int(ns_steps), None)
    try:
        name = jnp.dtype(ns_dtype).name
    except TypeError:
        name = None
    if name not in NS_DTYPES:
        raise ValueError(f"Got ns_dtype={ns_dtype!r}. Pass None or one of {NS_DTYPES}.")
    return NewtonSchulz(int(ns_steps), name)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _orthogonalize_leaves(
    iteration: NewtonSchulz,
    layouts: tuple[_layouts.LeafLayout, ...],
    specs: tuple[_mesh.ManualSpec, ...],
    axes: tuple[Hashable, ...],
    leaves: list[jax.Array],
) -> list[jax.Array]:
    function = functools.partial(distribution.orthogonalize_shards, iteration, layouts)
    arrays = list(map(widen, leaves))
    results = partitioning.map_shards(function, list(specs), axes, arrays)
    return [x.astype(leaf.dtype) for x, leaf in zip(results, leaves, strict=True)]


def scale_by_orthogonalization(
    *,
    weight_dimension_numbers: Any = None,
    ns_steps: int = 3,
    ns_dtype: DTypeLike | None = None,
    axis_name: Any = None,
    param_specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Equalizes the singular values of each matrix, and keeps its norm.

    With the singular value decomposition G = U·S·Vᴴ of each slice of a stack,

        update ≈ U·Vᴴ · ‖G‖ / ‖U·Vᴴ‖.

    Vectors and tables pass unchanged, and zero rows and columns stay zero. The
    transform has no state. On a mesh, each matrix is processed by one device or by one
    group of devices.

    Args:
        weight_dimension_numbers: Overrides of the layouts, as in `get_leaf_layouts`.
        ns_steps: The number of Newton–Schulz steps. Three equalize, within 5%, the
            singular values above 0.03·(Σσ⁴)^¼. Each further step lowers that threshold
            threefold, down to 0.001.
        ns_dtype: The dtype of the iteration on real matrices. With `None`, float32
            matrices are processed in bfloat16 on accelerators and in float32 on a CPU.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the parameters are
            split or replicated. The devices along them share the work.
        param_specs: With `axis_name`, the `PartitionSpec`s by which the parameters are
            split. The default assumes that only first dimensions are split.

    Returns:
        A transform whose `update` ignores `params`.

    Raises:
        ValueError: If `ns_steps` is not a positive integer, or `ns_dtype` is not a real
            floating-point dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_fractional import scale_by_orthogonalization
        >>> transform = scale_by_orthogonalization(ns_steps=8, ns_dtype=jnp.float32)
        >>> grads = {"kernel": jnp.diag(jnp.array([7.0, 1.0])), "bias": jnp.ones(2)}
        >>> updates, _ = transform.update(grads, transform.init(grads))
        >>> print(updates["kernel"].round(2))
        [[5. 0.]
         [0. 5.]]
    """
    iteration = _make_iteration(ns_steps, ns_dtype)

    def update_fn(updates: optax.Updates, params: optax.Params | None) -> optax.Updates:
        del params
        _validation.check_leaf_dtypes("updates", updates)
        specs = _mesh.list_manual_specs(updates, axis_name, param_specs)
        shapes = _mesh.get_global_shapes(updates, specs)
        layouts = _layouts.list_layouts(shapes, weight_dimension_numbers)
        leaves, structure = jax.tree.flatten(updates)
        indices = []
        for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(updates)):
            if layouts[index].kind != "matrix":
                continue
            if any(map(jax.export.is_symbolic_dim, leaf.shape)):
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has the symbolic shape "
                    f"{leaf.shape}, but orthogonalization needs concrete sizes."
                )
            if leaf.size:
                indices.append(index)
        if not indices:
            return updates
        results = _orthogonalize_leaves(
            iteration,
            tuple(layouts[index] for index in indices),
            tuple(specs[index] for index in indices),
            _mesh.get_bound_axes(axis_name),
            [leaves[index] for index in indices],
        )
        for index, result in zip(indices, results, strict=True):
            leaves[index] = result
        return jax.tree.unflatten(structure, leaves)

    return optax.with_extra_args_support(optax.stateless(update_fn))
