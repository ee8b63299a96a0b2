"""The parts of the per-leaf rate that the NumPy reference's one vector cannot show."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_fractional import ap_fogdl_adam, ap_fogdl_muon, get_diagnostics
from tests.support.training import train
from tests.support.trees import assert_trees_close

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=(4, 6)) for name in "ac"} | {
    name: RNG.normal(size=5) for name in "bd"
}


def run_quadratic(optimizer, params, step_count=60):
    def compute_gradient(params, step):
        return jax.tree.map(lambda x: x - 3 + jnp.sin(step + 7 * x), params)

    return jax.jit(train, static_argnums=(0, 2, 3))(
        optimizer, params, compute_gradient, step_count
    )


def test_stacked_leaves_train_as_they_do_alone():
    optimizer = ap_fogdl_muon(weight_decay=0.1)
    expected = {
        name: run_quadratic(optimizer, x, 30).params for name, x in PARAMS.items()
    }
    assert_trees_close(run_quadratic(optimizer, PARAMS, 30).params, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        pytest.param(0.3, 900, id="constant"),
        pytest.param(optax.linear_schedule(0.1, 1.0, 900), 900, id="warmup"),
        pytest.param(optax.linear_schedule(1.0, 0.0, 900), 92, id="decay"),
        pytest.param(lambda t: jnp.where(t < 50, 1, 0.5), 899, id="one drop"),
    ],
)
def test_decay_counts_only_steps_that_no_schedule_anneals(schedule, expected):
    state = run_quadratic(ap_fogdl_adam(learning_rate=schedule), PARAMS["b"], 900).state
    assert state.rate_state.decay_count == pytest.approx([expected], abs=1)


def test_constant_leaf_gets_the_steps_of_a_zero_leaf():
    optimizer, params = ap_fogdl_adam(), {"scale": np.ones(64), "bias": np.zeros(64)}
    grads = optax.tree.ones_like(params)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    np.testing.assert_allclose(updates["scale"], updates["bias"])


def test_diffusion_decay_shrinks_unmasked_matrices_by_their_squared_relative_step():
    mask = {"a": True, "b": True, "c": False, "d": False}

    @jax.jit
    def compute_updates(coefficient):
        optimizer = ap_fogdl_muon(diffusion_decay=coefficient, weight_decay_mask=mask)
        return optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS)

    (plain, state), (decayed, _) = compute_updates(0.0), compute_updates(3.0)
    scale = state.leaf_scales[0]
    relative_step = get_diagnostics(state)["a"].step_rms / scale
    shrinkage = 3 * relative_step**2 * np.clip(PARAMS["a"], -4 * scale, 4 * scale)
    expected = optax.tree.zeros_like(PARAMS) | {"a": shrinkage}
    assert_trees_close(optax.tree.sub(plain, decayed), expected, rtol=1e-6)
