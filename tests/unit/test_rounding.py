"""Stochastic rounding keeps steps below a half-precision weight's resolution."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_fractional._rounding import round_updates

each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def apply_rounded_update(params, update, count):
    updates = jnp.full(params.shape, update, jnp.float32)
    rounded = round_updates(updates, params.astype(jnp.float32), params, count)
    return optax.apply_updates(params, rounded.astype(params.dtype))


@each_dtype
@pytest.mark.parametrize("update", [5e-5, -5e-5])
def test_small_steps_add_up(dtype, update):
    start = jnp.asarray(np.random.default_rng(0).uniform(-2, 2, 2000), dtype)
    params = jax.lax.fori_loop(
        0, 2000, lambda count, x: apply_rounded_update(x, update, count), start
    )
    mean_step = np.mean(np.float64(params) - np.float64(start)) / 2000
    np.testing.assert_allclose(mean_step, update, rtol=0.05)


@each_dtype
def test_a_zero_update_changes_no_weight(dtype):
    params = jnp.array([0, 1, -1, 0.5, 3e-6, 1 / 3, -1000], dtype)
    counts = jnp.arange(20_000)
    results = jax.vmap(lambda count: apply_rounded_update(params, 0, count))(counts)
    assert (results == params[None]).all()
