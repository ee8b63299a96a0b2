"""`ap_fogdl_muon` orthogonalizes the matrices that each kind of kernel holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optax.contrib import MuonDimensionNumbers

from optax_fractional import ap_fogdl_adam, ap_fogdl_muon
from optax_fractional._directions.orthogonal import _iterate_newton_schulz

# Each leaf's shape, and that of its stack of matrices.
KERNELS = {
    "dense": ((8, 12), (1, 8, 12)),
    "embedding": ((40, 8), (1, 40, 8)),
    "conv": ((3, 3, 2, 8), (1, 18, 8)),
    "query": ((12, 2, 4), (1, 12, 8)),
    "out": ((2, 4, 8), (1, 8, 8)),
    "scanned_dense": ((4, 8, 32), (4, 8, 32)),
    "scanned_query": ((3, 12, 2, 4), (3, 12, 8)),
    "scanned_conv": ((2, 3, 3, 2, 8), (2, 18, 8)),
}


def compute_first_updates(optimizer, shapes):
    """Returns the updates for gradients that have a dominant singular value."""
    rng = np.random.default_rng(0)
    grads = {
        name: {"kernel": np.float32(rng.normal(size=shape) + 0.8)}
        for name, shape in shapes.items()
    }
    params = jax.tree.map(np.zeros_like, grads)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    return {name: np.array(leaf["kernel"]) for name, leaf in updates.items()}


def compute_spread(matrices):
    """Returns each matrix's largest singular value over its median one."""
    singular_values = np.linalg.svdvals(matrices)
    return singular_values[:, 0] / np.median(singular_values, axis=1)


def test_each_kernel_is_orthogonalized_in_its_own_shape():
    shapes = {name: shape for name, (shape, _) in KERNELS.items()}
    muon = compute_first_updates(ap_fogdl_muon(), shapes)
    adam = compute_first_updates(ap_fogdl_adam(), shapes)
    for name, (_, stack_shape) in KERNELS.items():
        assert compute_spread(muon[name].reshape(stack_shape)).max() < 1.6, name
        assert compute_spread(adam[name].reshape(stack_shape)).min() > 1.8, name


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("rank", [1, 32])
def test_the_iteration_equalizes_singular_values_in_each_dtype(dtype, rank):
    """Only accelerators select bfloat16, so this calls the iteration itself."""
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(8, 64, 96)), full_matrices=False)
    matrices = (left[..., :rank] * np.geomspace(1, 0.05, rank)) @ right[:, :rank]
    polar = jax.jit(_iterate_newton_schulz)(jnp.asarray(matrices, dtype))
    singular_values = np.linalg.svdvals(np.array(polar, np.float32))[:, :rank]
    np.testing.assert_allclose(singular_values, 1, atol=0.15)


def test_vectors_and_huge_tables_keep_adams_direction():
    shapes = {"bias": (8,), "column": (8, 1), "table": (9000, 4)}
    muon = compute_first_updates(ap_fogdl_muon(), shapes)
    for name, expected in compute_first_updates(ap_fogdl_adam(), shapes).items():
        np.testing.assert_allclose(muon[name], expected, rtol=1e-5)


def test_weight_dimension_numbers_override_the_guess():
    shapes = {"first": (8, 3, 12), "second": (8, 12)}
    numbers = {"first": MuonDimensionNumbers(0, 2), "second": None}
    adam = compute_first_updates(ap_fogdl_adam(), shapes)
    for argument in numbers, lambda params: numbers:
        muon = compute_first_updates(
            ap_fogdl_muon(weight_dimension_numbers=argument), shapes
        )
        assert compute_spread(muon["first"].swapaxes(0, 1)).max() < 1.6
        np.testing.assert_allclose(muon["second"], adam["second"], rtol=1e-5)


@pytest.mark.parametrize("axes", [(0, 0), (0, 2)])
def test_invalid_dimension_numbers_are_rejected_with_the_path(axes):
    optimizer = ap_fogdl_muon(weight_dimension_numbers=MuonDimensionNumbers(*axes))
    with pytest.raises(ValueError, match=r"numbers\['dense'\]\['kernel'\]"):
        compute_first_updates(optimizer, {"dense": (8, 12)})
