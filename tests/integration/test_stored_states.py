"""Optimizer state that a release saved restores whole, and its run continues.

`stored_states` holds format 1, and its subdirectories format 2 and the present
format 3. Never rewrite these files. `python -m tests.integration.test_stored_states`
adds missing ones.
"""

import pathlib

import jax
import numpy as np
import optax
import pytest
from flax import serialization

from optax_fractional import migrate_state
from tests.support.cases import CASES_BY_NAME, FACTORY_CASES
from tests.support.quadratic import (
    compute_loss,
    make_initial_params,
    make_optimum,
    run_compiled_steps,
)
from tests.support.trees import assert_converged, assert_trees_close, index_tree

pytestmark = pytest.mark.usefixtures("unoptimized")

FORMAT_1_DIRECTORY = pathlib.Path(__file__).parents[1] / "stored_states"
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY / "format_2"
FORMAT_3_DIRECTORY = FORMAT_1_DIRECTORY / "format_3"
UNCHANGED_NAMES = [
    "ap_fogdl_certified",
    "fogd",
    "fogd-momentum",
    "scale_by_caputo",
    "scale_by_riemann_liouville",
]
MIGRATED_NAMES = ["ap_fogdl", "ap_fogdl_adam", "scale_by_ap_fogdl"]
RATE_NAMES = [case.name for case in FACTORY_CASES if case.has_estimated_rate]
OTHER_NAMES = [case.name for case in FACTORY_CASES if not case.has_estimated_rate]
STEPS_BEFORE, STEPS_AFTER = 6, 3


def read_checkpoint(directory, name):
    return serialization.msgpack_restore((directory / f"{name}.msgpack").read_bytes())


@pytest.mark.parametrize(
    ("directory", "name"),
    [(FORMAT_1_DIRECTORY, name) for name in UNCHANGED_NAMES]
    + [(FORMAT_2_DIRECTORY, name) for name in OTHER_NAMES]
    + [(FORMAT_3_DIRECTORY, name) for name in RATE_NAMES + OTHER_NAMES],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_stored_run_continues_without_migration(directory, name):
    optimizer, stored = CASES_BY_NAME[name].optimizer, read_checkpoint(directory, name)
    template = optimizer.init(make_initial_params())
    state = serialization.from_state_dict(template, stored["state"])
    assert_trees_close(serialization.to_state_dict(state), stored["state"])
    steps = run_compiled_steps(optimizer, stored["params"], state=state)
    later_params = index_tree(steps.params, STEPS_AFTER - 1)
    assert_trees_close(later_params, stored["later_params"], atol=1e-4)


@pytest.mark.parametrize(
    ("directory", "name"),
    [(FORMAT_1_DIRECTORY, name) for name in MIGRATED_NAMES]
    + [(FORMAT_2_DIRECTORY, name) for name in RATE_NAMES]
    + [(FORMAT_3_DIRECTORY, name) for name in RATE_NAMES],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_stored_run_continues_after_migration(directory, name):
    optimizer, stored = CASES_BY_NAME[name].optimizer, read_checkpoint(directory, name)
    state = migrate_state(stored["state"], optimizer, stored["params"])
    steps = run_compiled_steps(optimizer, stored["params"], state=state)
    distance, stored_distance = (
        optax.tree.norm(optax.tree.sub(params, stored["params"]))
        for params in (
            index_tree(steps.params, STEPS_AFTER - 1),
            stored["later_params"],
        )
    )
    assert 0.25 < distance / stored_distance < 2
    assert np.max(steps.value[1:]) < compute_loss(stored["params"], make_optimum())
    assert_converged(steps.value)


def write_checkpoint(case, path):
    steps = run_compiled_steps(case.optimizer)
    params, state = index_tree((steps.params, steps.state), STEPS_BEFORE - 1)
    later_params = index_tree(steps.params, STEPS_BEFORE + STEPS_AFTER - 1)
    run = {"params": params, "state": state, "later_params": later_params}
    path.write_bytes(serialization.to_bytes(jax.tree.map(np.asarray, run)))


if __name__ == "__main__":
    FORMAT_3_DIRECTORY.mkdir(exist_ok=True)
    for case in FACTORY_CASES:
        if not (path := FORMAT_3_DIRECTORY / f"{case.name}.msgpack").exists():
            write_checkpoint(case, path)
