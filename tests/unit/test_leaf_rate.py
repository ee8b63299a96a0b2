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


def test_leaves_of_one_shape_train_as_they_do_alone():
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
    optimizer = ap_fogdl_adam(learning_rate=schedule)
    state = train(optimizer, PARAMS["b"], lambda x, _: 0 * x, 900).state
    assert state.bound_state.decay_count == pytest.approx([expected], abs=1)


@pytest.mark.parametrize("make_optimizer", [ap_fogdl_adam, ap_fogdl_muon])
def test_slices_of_a_stack_train_as_separate_layers(make_optimizer):
    layers = [
        {"kernel": factor * PARAMS[kernel], "bias": RNG.normal(size=6)}
        for factor, kernel in [(1, "a"), (30, "c"), (0, "a")]
    ]

    def stack_layers(layers):
        return {"layers": jax.tree.map(lambda *leaves: np.stack(leaves), *layers)}

    optimizer = make_optimizer()
    expected = stack_layers(run_quadratic(optimizer, layers, 15).params)
    actual = run_quadratic(optimizer, stack_layers(layers), 15).params
    assert_trees_close(actual, expected, rtol=1e-6)


def test_only_an_untrained_matrix_starts_with_long_steps():
    gaussian = RNG.normal(size=(64, 48))
    params = {
        "gaussian": gaussian,
        "tiny": 1e-4 * gaussian,
        "trained": gaussian * RNG.uniform(0.5, 1.5, (64, 1)),
        "vector": gaussian[0],
        "zero": 0 * gaussian,
    }
    diagnostics = get_diagnostics(ap_fogdl_muon().init(params))
    gains = [leaf.gain for leaf in diagnostics.values()]
    np.testing.assert_allclose(gains, [0.4, 0.03, 0.03, 0.03, 0.4])


def test_constant_vector_gets_the_scale_of_a_zero_vector():
    state = ap_fogdl_adam().init({"scale": np.ones(64), "bias": np.zeros(64)})
    np.testing.assert_allclose(state.scales, 0.45 * 64**-0.25)


def test_diffusion_decay_shrinks_unmasked_matrices_by_their_squared_relative_step():
    mask = {"a": True, "b": True, "c": False, "d": False}

    @jax.jit
    def compute_updates(coefficient):
        optimizer = ap_fogdl_muon(diffusion_decay=coefficient, weight_decay_mask=mask)
        return optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS)

    (plain, state), (decayed, _) = compute_updates(0.0), compute_updates(3.0)
    scale = state.scales[0]
    relative_steps = plain["a"] / np.maximum(scale, 0.4 * abs(PARAMS["a"]))
    clipped = np.clip(PARAMS["a"], -scale / 0.4, scale / 0.4)
    expected = optax.tree.zeros_like(PARAMS) | {"a": 3 * relative_steps**2 * clipped}
    assert_trees_close(optax.tree.sub(plain, decayed), expected, rtol=1e-6)


def test_factored_second_moment_is_exact_for_gradients_of_rank_one():
    grads = {"embedding": np.outer(RNG.normal(size=9), RNG.normal(size=4))}
    optimizer = ap_fogdl_muon(weight_dimension_numbers={"embedding": None}, eps=0.0)
    params = optax.tree.zeros_like(grads)
    updates, state = optimizer.update(grads, optimizer.init(params), params)
    assert optax.tree.get(state, "nu").shape == (9 + 4,)
    ratios = updates["embedding"] / np.sign(grads["embedding"])
    np.testing.assert_allclose(ratios, ratios.mean())
