"""`scale_by_orthogonalization` equalizes the singular values of each matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

from optax_fractional import (
    ap_fogdl_muon,
    scale_by_orthogonalization,
    wrap_with_ap_fogdl,
)
from optax_fractional._directions.newton_schulz import compute_coefficients

pytestmark = pytest.mark.usefixtures("unoptimized")

# Each leaf's shape, and that of its stack of matrices.
KERNELS = {
    "dense": ((8, 18), (1, 8, 18)),
    "conv": ((3, 3, 2, 8), (1, 18, 8)),
    "query": ((18, 2, 4), (1, 18, 8)),
    "scanned_dense": ((4, 8, 18), (4, 8, 18)),
    "scanned_conv": ((2, 3, 3, 2, 8), (2, 18, 8)),
}


def sample_array(*shape):
    """Returns an array whose matrices have a dominant singular value."""
    return np.float32(np.random.default_rng(0).normal(size=shape) + 0.8)


def orthogonalize(grads, **options):
    transform = scale_by_orthogonalization(**options)
    return transform.update(grads, transform.init(grads))[0]


def test_each_slice_is_orthogonalized_at_its_own_norm():
    grads = {name: {"kernel": sample_array(*x[0])} for name, x in KERNELS.items()}
    updates = orthogonalize(grads)
    for name, (_, shape) in KERNELS.items():
        grad, update = (np.reshape(x[name]["kernel"], shape) for x in (grads, updates))
        assert np.linalg.cond(update).max() < 1.2 < np.linalg.cond(grad).min(), name
        norms = (np.linalg.matrix_norm(x) for x in (update, grad))
        np.testing.assert_allclose(*norms, rtol=1e-5)


@pytest.mark.parametrize(
    ("ns_dtype", "ns_steps"),
    [("float32", 3), ("float32", 7), ("bfloat16", 3), ("bfloat16", 7), ("float16", 3)],
)
@pytest.mark.parametrize("column_count", [32, 96])
def test_singular_values_are_equalized_in_each_dtype(ns_dtype, ns_steps, column_count):
    left, _, right = np.linalg.svd(sample_array(8, 32, column_count), False)
    grads = np.float32(left * np.geomspace(1, 0.05, 32)) @ right
    updates = orthogonalize(grads, ns_dtype=ns_dtype, ns_steps=ns_steps)
    assert updates.dtype == jnp.float32
    singular_values = np.einsum("sij,sik,sjk->sj", left, updates, right)
    np.testing.assert_allclose(singular_values, singular_values.mean(), rtol=0.1)


def test_complex_matrices_are_orthogonalized():
    real, imaginary = sample_array(2, 4, 12)
    assert np.linalg.cond(orthogonalize(real + 1j * imaginary)) < 1.2


@pytest.mark.parametrize(("ns_steps", "lower"), [(2, 0.09), (3, 0.03), (6, 0.0012)])
def test_polynomials_map_their_interval_close_to_one(ns_steps, lower):
    x = np.geomspace(lower, 1, 1000)
    for a, b, c in compute_coefficients(ns_steps):
        x = a * x + b * x**3 + c * x**5
    np.testing.assert_allclose(x, 1, atol=0.05 if ns_steps > 2 else 0.1)


@pytest.mark.parametrize("ns_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(40, 8), (8, 40)])
def test_zero_rows_stay_exactly_zero(shape, ns_dtype):
    grads = sample_array(*shape)
    grads[::2] = 0
    updates = orthogonalize(grads, ns_dtype=ns_dtype)
    assert not updates[::2].any()
    assert updates[1::2].all()


def test_result_is_proportional_to_the_input_from_zero_to_huge_scales():
    scales = np.float32([1, 0, 2**-80, 2**80])[:, None, None]
    updates = orthogonalize(scales * sample_array(4, 6))
    np.testing.assert_allclose(updates, scales * updates[0], rtol=1e-4)


def test_derivative_at_zero_is_finite():
    for differentiate in jax.jacfwd, jax.jacrev:
        assert np.isfinite(differentiate(orthogonalize)(jnp.zeros((2, 3)))).all()


def test_vectors_and_tables_pass_unchanged():
    shapes = {"bias": (6, 8), "column": (8, 1), "table": (9000, 8), "points": (50, 3)}
    grads = {name: sample_array(*shape) for name, shape in shapes.items()}
    jax.tree.map(np.testing.assert_array_equal, orthogonalize(grads), grads)


def test_ap_fogdl_muon_obeys_weight_dimension_numbers():
    grads = {"first": sample_array(8, 3, 24), "second": sample_array(8, 24)}
    numbers = {"first": MuonDimensionNumbers(0, 2), "second": None}
    optimizer = ap_fogdl_muon(weight_dimension_numbers=numbers)
    params = optax.tree.zeros_like(grads)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    assert np.linalg.cond(updates["first"].swapaxes(0, 1)).max() < 1.2
    assert np.linalg.cond(updates["second"]) > 2


@pytest.mark.parametrize("is_stacked", [False, True])
def test_temporaries_are_below_twice_the_matrices(is_stacked):
    matrices = np.zeros((24, 64, 64), np.float32)
    program = jax.jit(orthogonalize).lower(matrices if is_stacked else [*matrices])
    assert program.compile().memory_analysis().temp_size_in_bytes < 2 * matrices.nbytes


def test_bfloat16_iteration_trains_like_float32():
    """Accelerators iterate in bfloat16. The student fits an ill-conditioned teacher."""

    def predict(params, inputs):
        return jnp.tanh(inputs @ params[0]) @ params[1]

    def train(ns_dtype, key):
        keys = jax.random.split(key, 3)
        inputs = jax.random.normal(keys[0], (256, 16)) * jnp.geomspace(1, 0.1, 16)[None]
        shapes = [jnp.zeros((16, 32)), jnp.zeros((32, 8))]
        teacher, params = (
            optax.tree.scale(0.2, optax.tree.random_like(k, shapes)) for k in keys[1:]
        )
        direction = optax.chain(
            optax.scale_by_adam(), scale_by_orthogonalization(ns_dtype=ns_dtype)
        )
        schedule = optax.linear_schedule(1.0, 0.0, 300)
        optimizer = wrap_with_ap_fogdl(direction, learning_rate=schedule)

        def compute_loss(params):
            return jnp.mean((predict(params, inputs) - predict(teacher, inputs)) ** 2)

        def run_step(carry, _):
            params, state = carry
            loss, grads = jax.value_and_grad(compute_loss)(params)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), loss

        _, losses = jax.lax.scan(run_step, (params, optimizer.init(params)), length=300)
        return losses[-1] / losses[0]

    keys = jax.random.split(jax.random.key(0), 3)
    ratio, expected = (
        np.median(jax.jit(jax.vmap(functools.partial(train, dtype)))(keys))
        for dtype in (jnp.bfloat16, jnp.float32)
    )
    assert ratio < min(2 * expected, 0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_steps": 0}, "ns_steps=0"),
        ({"ns_steps": 2.5}, "ns_steps=2.5"),
        ({"ns_steps": jnp.int32(3)}, "static_args"),
        ({"ns_dtype": "int8"}, "ns_dtype='int8'"),
        ({"ns_dtype": "bf16"}, "ns_dtype='bf16'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        scale_by_orthogonalization(**options)
