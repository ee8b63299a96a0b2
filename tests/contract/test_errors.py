"""Each mistake gets an error that names the argument, echoes it and gives the fix."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_fractional as of
from tests.support.cases import CASES, FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    make_initial_params,
    make_update_inputs,
    map_update_inputs,
    replay_updates,
)

pytestmark = pytest.mark.usefixtures("strict_promotion")

INVALID_VALUES = {
    "alpha": [0, 2.0, 3.0, -0.5, np.nan, np.float32(3), "0.9", None, 1j],
    "order": [-1.0, 1.0, np.nan, None],
    "delta": [0.0, -1e-4, np.inf],
    "terminal": [np.nan, "zero"],
    "amplification": [0.0, 2.0],
    "derivative": ["grunwald", None],
    "direction": [optax.scale_by_lion, None],
    "f_min": [np.nan, -np.inf],
    "learning_rate": [-1.0, np.nan, None],
    "weight_decay": [-0.1],
    "momentum": [-0.1, 1.0],
    "b1": [-0.1, 1.0],
    "b2": [1.0],
    "eps": [-1e-8],
    "memory_weight": [-1.0],
    "mu_dtype": [jnp.int32, "half precision"],
    "diffusion_decay": [-1.0],
    "smoothness": [0.0, np.inf, abs],
    "max_step": [0.0],
}


def generate_invalid_arguments(case):
    for name in filter(case.has_parameter, INVALID_VALUES):
        for value in INVALID_VALUES[name]:
            yield name, value


def expect_rejection(name, value, remedy="Pass "):
    argument = re.escape(f"{name}={value!r}")
    return pytest.raises(ValueError, match=f"(?s){argument}.*{re.escape(remedy)}")


def replay_nested_tree(case, **overrides):
    inputs = map_update_inputs(lambda tree: {"layer": tree}, make_update_inputs())
    return replay_updates(case.build_transform(**overrides), inputs)


@parametrize_cases(CASES)
def test_an_invalid_argument_is_rejected(case):
    for name, value in generate_invalid_arguments(case):
        with expect_rejection(name, value):
            case.build_transform(**{name: value})


@parametrize_cases(CASES)
def test_a_concrete_jax_scalar_is_validated_like_a_python_number(case):
    for name, value in generate_invalid_arguments(case):
        if isinstance(value, float):
            with expect_rejection(name, jnp.float32(value)):
                case.build_transform(**{name: jnp.float32(value)})


@parametrize_cases(FACTORY_CASES, where=lambda c: c.has_parameter("amplification"))
def test_only_the_certified_rate_accepts_an_amplification_below_one(case):
    if case.is_certified:
        chex.assert_tree_all_finite(replay_nested_tree(case, amplification=0.5))
    else:
        with expect_rejection("amplification", 0.5):
            case.build_transform(amplification=0.5)


@parametrize_cases(CASES, where=lambda case: case.has_parameter("alpha"))
def test_only_caputo_accepts_an_order_above_one(case):
    if case.needs_value:
        with expect_rejection("alpha", 1.5):
            case.build_transform(alpha=1.5)
    else:
        chex.assert_tree_all_finite(replay_nested_tree(case, alpha=1.5))


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_parameter("alpha"))
def test_an_order_out_of_range_is_rejected_with_its_path(case):
    with expect_rejection("alpha['layer']['kernel']", 2.5):
        case.build_transform(alpha={"layer": {"bias": 0.5, "kernel": 2.5}})


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_parameter("alpha"))
def test_a_tree_of_another_structure_is_rejected_with_its_path(case):
    for name in filter(case.has_parameter, ["alpha", "terminal"]):
        for subtree in {"bias": 0.5}, {"bias": 0.5, "weight": 0.5}, [0.5, 0.9]:
            with pytest.raises(ValueError, match=rf"(?s){name}.*\['layer'\]"):
                replay_nested_tree(case, **{name: {"layer": subtree}})


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_parameter("terminal"))
def test_a_terminal_of_another_shape_is_rejected_with_its_path(case):
    terminal = {"layer": make_initial_params() | {"kernel": jnp.zeros((3, 4))}}
    with pytest.raises(ValueError, match=r"(?s)terminal.*\['layer'\]\['kernel'\]"):
        replay_nested_tree(case, terminal=terminal)


@pytest.mark.parametrize("factory", [of.ap_fogdl, of.ap_fogdl_adam, of.ap_fogdl_muon])
def test_a_positional_learning_rate_is_rejected(factory):
    with pytest.raises(TypeError, match="positional"):
        factory(1e-3)


@parametrize_cases(CASES)
def test_missing_params_are_rejected_where_needed(case):
    transform, grads = case.build_transform(), make_initial_params()
    state = transform.init(grads)
    if case.needs_params:
        with expect_rejection("params", None, remedy="update(grads, state, params"):
            transform.update(grads, state, value=1.0)
    else:
        chex.assert_tree_all_finite(transform.update(grads, state))


@parametrize_cases(CASES)
def test_only_riemann_liouville_needs_a_scalar_value(case):
    transform, params = case.build_transform(), make_initial_params()
    state, losses = transform.init(params), jnp.ones(3)
    if case.needs_value:
        with expect_rejection("value", None, remedy="value=loss"):
            transform.update(params, state, params)
        with expect_rejection("value", losses, remedy="value=loss"):
            transform.update(params, state, params, value=losses)
    else:
        chex.assert_tree_all_finite(transform.update(params, state, params))


@parametrize_cases(CASES)
def test_an_integer_or_float0_leaf_is_rejected_with_its_path(case):
    def make_tree(leaf):
        return {"bias": {"count": leaf}, "kernel": jnp.ones((4, 3))}

    def expect_masked_hint(dtype):
        path = re.escape("['bias']['count']")
        return pytest.raises(ValueError, match=rf"{path}.*{dtype}.*optax\.masked")

    transform, params = case.build_transform(), make_tree(jnp.ones((4, 3)))
    with expect_masked_hint("int32"):
        transform.init(make_tree(jnp.arange(2)))
    grads = make_tree(np.zeros((4, 3), jax.dtypes.float0))
    with expect_masked_hint("float0"):
        transform.update(grads, transform.init(params), params, value=1.0)


@parametrize_cases(FACTORY_CASES, where=lambda case: case.is_adaptive)
def test_an_axis_name_that_names_no_axis_is_rejected(case):
    transform = case.build_transform(axis_name="modle")

    def compute_updates(params):
        return transform.update(params, transform.init(params), params, value=1.0)[0]

    with pytest.raises(ValueError, match="axis_name='modle'"):
        jax.pmap(compute_updates, "model")(jnp.ones((1, 4)))
