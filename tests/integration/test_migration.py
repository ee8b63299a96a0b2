"""`migrate_state` on earlier formats inside chains, from Flax and from Orbax."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_fractional as of
from tests.integration.test_stored_states import (
    FORMAT_1_DIRECTORY,
    UNCHANGED_NAMES,
    read_checkpoint,
)
from tests.support import noisy_regression
from tests.support.cases import CASES_BY_NAME
from tests.support.training import train
from tests.support.trees import assert_trees_close, get_types

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized")]

LATE_RUNS = [
    "ap_fogdl",
    "ap_fogdl_adam",
    "format_2/ap_fogdl",
    "format_2/ap_fogdl_adam",
    "format_2/ap_fogdl_muon",
]
parametrize_names = pytest.mark.parametrize("name", LATE_RUNS)


def read_late_run(name):
    """Returns the arguments of `migrate_state`, and the checkpoint."""
    stored = read_checkpoint(FORMAT_1_DIRECTORY / "late_in_a_chain", name)
    optimizer = noisy_regression.make_chain(getattr(of, name.rpartition("/")[2]))
    return (stored["state"], optimizer, stored["params"]), stored


@pytest.mark.parametrize(
    ("name", "renamed_fields"),
    [
        ("ap_fogdl", {"prev_grads": "prev_grads"}),
        ("ap_fogdl_adam", {"first_moment": "mu", "second_moment": "nu"}),
        ("format_2/ap_fogdl", {"prev_grads": "prev_grads"}),
        ("format_2/ap_fogdl_adam", {"mu": "mu", "nu": "nu", "memory": "memory"}),
        ("format_2/ap_fogdl_muon", {"mu": "mu"}),
    ],
)
def test_arrays_and_counts_are_kept_exactly(name, renamed_fields):
    (stored, optimizer, params), _ = read_late_run(name)
    state = of.migrate_state(stored, optimizer, params)
    assert get_types(state) == get_types(optimizer.init(params))
    for old, new in (renamed_fields | {"prev_params": "prev_params"}).items():
        assert_trees_close(optax.tree.get(state, new), optax.tree.get(stored, old))
    assert optax.tree.get(state, "step_count") == noisy_regression.STORED_STEP_COUNT


@parametrize_names
def test_the_run_continues_at_its_step_length_with_no_jump_in_the_loss(name):
    (stored, optimizer, params), checkpoint = read_late_run(name)
    lengths, losses = train(
        optimizer,
        params,
        noisy_regression.compute_gradient,
        noisy_regression.STORED_STEP_COUNT + jnp.arange(50),
        state=of.migrate_state(stored, optimizer, params),
        record=lambda step: (
            optax.tree.norm(step.updates),
            noisy_regression.compute_loss(step.params),
        ),
    ).records
    assert 0.5 < np.mean(lengths) / np.mean(checkpoint["later_lengths"]) < 1.5
    assert np.max(losses) < 1.05 * np.max(checkpoint["later_losses"])


def test_muon_keeps_the_row_and_column_sums_of_its_second_moment():
    arguments, checkpoint = read_late_run("format_2/ap_fogdl_muon")
    nu = optax.tree.get(checkpoint["state"], "nu")
    expected = np.hstack([nu["bias"], nu["kernel"].sum(1), nu["kernel"].sum(0)])
    actual = optax.tree.get(of.migrate_state(*arguments), "nu")
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_other_layouts_need_the_overrides():
    (stored, _, params), _ = read_late_run("format_2/ap_fogdl_muon")
    layout = of.LeafLayout("vector", stack_axes=(0,), output_axes=(1,))
    options = {"weight_dimension_numbers": {"kernel": layout}}
    factory = functools.partial(of.ap_fogdl_muon, **options)
    optimizer = noisy_regression.make_chain(factory)
    with pytest.raises(ValueError, match="weight_dimension_numbers"):
        of.migrate_state(stored, optimizer, params)
    state = of.migrate_state(stored, optimizer, params, **options)
    assert get_types(state) == get_types(optimizer.init(params))


def convert_to_lists(node):
    """Returns Flax's state dictionary as Orbax stores it: with lists and `None`."""
    if not isinstance(node, dict):
        return node
    children = {key: convert_to_lists(child) for key, child in node.items()}
    return [children[key] for key in sorted(node)] if "0" in node else children or None


@parametrize_names
def test_a_state_that_orbax_reads_without_a_target_migrates(name, tmp_path):
    (stored, optimizer, params), _ = read_late_run(name)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", convert_to_lists(stored))
        restored = checkpointer.restore(tmp_path / "state")
    chex.assert_trees_all_equal(
        of.migrate_state(restored, optimizer, params),
        of.migrate_state(stored, optimizer, params),
    )


@pytest.mark.parametrize("name", UNCHANGED_NAMES)
def test_an_unchanged_layout_is_copied(name):
    stored = read_checkpoint(FORMAT_1_DIRECTORY, name)
    optimizer = CASES_BY_NAME[name].optimizer
    state = of.migrate_state(stored["state"], optimizer, stored["params"])
    assert_trees_close(
        sorted(jax.tree.leaves(state), key=np.sum),
        sorted(jax.tree.leaves(stored["state"]), key=np.sum),
    )


def test_injected_hyperparameters_are_kept_and_new_ones_take_their_defaults():
    checkpoint = read_checkpoint(FORMAT_1_DIRECTORY, "ap_fogdl_adam")
    stored = {
        "count": np.int32(6),
        "hyperparams": {"b2": np.float32(0.98)},
        "hyperparams_states": {},
        "inner_state": checkpoint["state"],
    }
    optimizer = optax.inject_hyperparams(of.ap_fogdl_adam)()
    state = of.migrate_state(stored, optimizer, checkpoint["params"])
    assert state.hyperparams["b2"] == np.float32(0.98)
    assert state.hyperparams["memory_weight"] == 3
    assert optax.tree.get(state, "step_count") == 6


def test_another_state_is_rejected_with_the_path():
    (stored, optimizer, params), _ = read_late_run("ap_fogdl_adam")
    migrate = functools.partial(of.migrate_state, optimizer=optimizer, params=params)

    def expect_error(text):
        return pytest.raises(ValueError, match=re.escape(text))

    with expect_error("stored['notfinite_count'] is missing"):
        migrate(None)
    with expect_error("stored['inner_state']['1']['0']['bound'] is missing"):
        migrate(read_late_run("ap_fogdl")[0][0])
    with expect_error("['prev_params']['bias'] must be an array of shape (5,)"):
        migrate(stored, params=params | {"bias": np.zeros(5, np.float32)})
    with expect_error("['prev_params']['bias'] holds data"):
        migrate(stored, params={"kernel": params["kernel"]})
    with expect_error("only to ap_fogdl_adam"):
        migrate(stored, optimizer=noisy_regression.make_chain(of.ap_fogdl_muon))
