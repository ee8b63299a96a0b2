"""`get_diagnostics` finds each leaf's rate under `jit` and inside Optax's wrappers."""

import chex
import jax
import numpy as np
import optax
import pytest

from optax_fractional import get_diagnostics
from tests.support.cases import FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    make_update_inputs,
    map_update_inputs,
    replay_updates,
    select_leaf,
)
from tests.support.trees import assert_trees_close

pytestmark = pytest.mark.usefixtures("strict_promotion")
parametrize_estimated_rates = parametrize_cases(
    FACTORY_CASES, where=lambda case: case.has_estimated_rate
)


def replay_diagnostics(optimizer):
    return get_diagnostics(replay_updates(optimizer, make_update_inputs())[1])


@parametrize_estimated_rates
def test_diagnostics_describe_the_last_update_of_each_leaf(case):
    inputs = map_update_inputs(lambda tree: {"layers": [tree]}, make_update_inputs())
    history, state = replay_updates(case.optimizer_without_diffusion_decay, inputs)
    diagnostics = get_diagnostics(state)
    assert list(diagnostics) == ["layers/0/bias", "layers/0/kernel"]
    chex.assert_tree_shape(diagnostics, ())
    updates = jax.tree.leaves(history[-1])
    for leaf, update in zip(diagnostics.values(), updates, strict=True):
        assert min(leaf.rate, leaf.gain, leaf.boost) > 0
        np.testing.assert_allclose(leaf.step_rms, np.mean(update**2) ** 0.5, rtol=1e-5)


@parametrize_estimated_rates
def test_diagnostics_under_jit(case):
    _, state = replay_updates(case.optimizer, make_update_inputs())
    assert_trees_close(jax.jit(get_diagnostics)(state), get_diagnostics(state), 1e-6)


@parametrize_estimated_rates
def test_diagnostics_inside_a_chain_and_inject_hyperparams(case):
    chain = optax.chain(optax.clip(1e30), case.inject_hyperparams(), optax.scale(0.5))
    expected = replay_diagnostics(case.optimizer)
    assert_trees_close(replay_diagnostics(chain), expected, rtol=1e-4)


@parametrize_estimated_rates
def test_diagnostics_inside_partition(case):
    expected = {}
    for name in "bias", "kernel":
        inputs = select_leaf(make_update_inputs(), name)
        expected |= get_diagnostics(replay_updates(case.optimizer, inputs)[1])
    labels = {"bias": "bias", "kernel": "kernel"}
    groups = dict.fromkeys(["bias", "kernel", "empty"], case.optimizer)
    actual = replay_diagnostics(optax.partition(groups, labels))
    assert_trees_close(actual, expected, rtol=1e-5)

    actual = replay_diagnostics(
        optax.partition(groups | {"bias": optax.sgd(1)}, labels)
    )
    assert_trees_close(actual, {"kernel": expected["kernel"]}, rtol=1e-5)


def test_a_state_without_an_estimated_rate_is_rejected():
    with pytest.raises(ValueError, match=r"`state`.*ap_fogdl_adam"):
        replay_diagnostics(optax.sgd(0.1))


@parametrize_estimated_rates
def test_diagnostics_of_a_batched_state_keep_the_batch_axis(case):
    _, state = replay_updates(case.optimizer, make_update_inputs())
    states = [case.optimizer.init(make_update_inputs()[0].params), state, state]
    batched = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    expected = jax.tree.map(lambda *x: np.stack(x), *map(get_diagnostics, states))
    assert_trees_close(get_diagnostics(batched), expected)


@parametrize_estimated_rates
def test_equal_paths_of_two_optimizers_get_their_prefixes(case):
    state = case.build_transform().init(make_update_inputs()[0].params)
    paths = list(get_diagnostics({"actor": state, "critic": state}))
    assert paths == ["actor/bias", "actor/kernel", "critic/bias", "critic/kernel"]
