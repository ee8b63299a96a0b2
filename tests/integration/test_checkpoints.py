"""A run that is saved and restored continues bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from tests.support.cases import FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    make_initial_params,
    make_update_inputs,
    replay_updates,
    run_compiled_steps,
)
from tests.support.trees import assert_trees_close, get_types, index_tree

# Other tests compile these programs unoptimized, and optimization changes rounding.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("strict_promotion", "unoptimized"),
]

CHECKPOINT_STEP = 7  # Early, while every statistic still changes.


def round_trip_orbax(tree, template, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "checkpoint", template)


def round_trip_flax(tree, template, directory):
    path = directory / "checkpoint.msgpack"
    path.write_bytes(serialization.to_bytes(tree))
    return serialization.from_bytes(template, path.read_bytes())


@parametrize_cases(FACTORY_CASES)
@pytest.mark.parametrize("round_trip", [round_trip_orbax, round_trip_flax])
def test_resumed_run_is_identical(case, round_trip, tmp_path):
    uninterrupted = run_compiled_steps(case.optimizer)
    saved = jax.device_put(index_tree(uninterrupted[:2], CHECKPOINT_STEP - 1))
    other_params = make_initial_params(seed=2)
    template = other_params, case.optimizer.init(other_params)
    params, state = jax.device_get(round_trip(saved, template, tmp_path))
    resumed = run_compiled_steps(case.optimizer, params, state=state)
    assert_trees_close(
        index_tree(resumed[:3], np.s_[:-CHECKPOINT_STEP]),
        index_tree(uninterrupted[:3], np.s_[CHECKPOINT_STEP:]),
    )


@parametrize_cases(FACTORY_CASES)
def test_restored_half_precision_state_updates_eagerly(case, tmp_path):
    """`flax.serialization` restores NumPy arrays, which promote by other rules."""
    transform = case.build_transform()
    *inputs, (grads, params, value) = make_update_inputs(jnp.bfloat16)
    _, state = replay_updates(transform, inputs)
    restored = round_trip_flax(state, transform.init(params), tmp_path)
    expected = transform.update(grads, state, params, value=value)
    actual = transform.update(grads, restored, params, value=value)
    assert get_types(actual) == get_types(expected)
    assert_trees_close(actual, expected)
