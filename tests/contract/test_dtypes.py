"""Every transform on half-precision, double-precision and complex parameters."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support.cases import CASES, FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    make_initial_params,
    make_optimum,
    make_update_inputs,
    map_update_inputs,
    replay_updates,
    run_compiled_steps,
)
from tests.support.trees import (
    assert_converged,
    assert_trees_close,
    get_statistics,
    get_types,
)

pytestmark = pytest.mark.usefixtures("strict_promotion")

HALF_DTYPES = ["bfloat16", "float16"]
ROUNDING_OPERATIONS = "exponential|log|power|divide|r?sqrt|reduce|dot_general"


def make_tree(bias_dtype, *kernel_dtypes):
    kernels = [jnp.ones((4, 3), dtype) for dtype in kernel_dtypes]
    return {"bias": jnp.ones(3, bias_dtype), "kernel": kernels}


@parametrize_cases(CASES)
@pytest.mark.parametrize(
    ("make_params", "enable_x64"),
    [
        pytest.param(lambda: make_tree(*HALF_DTYPES), False, id="half"),
        pytest.param(lambda: make_tree("float32", "complex64"), True, id="single-x64"),
        pytest.param(
            lambda: make_tree("float64", "bfloat16", "complex128"), True, id="mixed"
        ),
        pytest.param(
            lambda: {"bias": jnp.asarray(1.0), "kernel": None}, False, id="weak"
        ),
    ],
)
def test_types_are_stable(case, make_params, enable_x64):
    """Equal input and output types let `jit`, `scan` and `cond` trace once."""
    with jax.enable_x64(enable_x64):
        transform, params = case.build_transform(), make_params()
        state = transform.init(params)
        traced = jax.jit(transform.update).trace(params, state, params, value=1.0)
        updates, new_state = traced.out_info

    def describe_leaves(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)

    assert describe_leaves(new_state) == describe_leaves(state)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    is_double = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(params))
    for value in get_statistics(new_state).values():
        assert value.dtype == (np.float64 if is_double else np.float32)


@parametrize_cases(FACTORY_CASES)
@pytest.mark.slow
def test_half_precision_trains(case):
    """At 1, the first step of an estimated rate is below the resolution."""
    dtypes = dict(zip(["bias", "kernel"], HALF_DTYPES, strict=True))
    optimum = {name: make_optimum()[name].astype(dtypes[name]) for name in dtypes}
    steps = run_compiled_steps(case.optimizer, optax.tree.ones_like(optimum), optimum)
    chex.assert_tree_all_finite(steps.state)
    assert_converged(steps.value, rtol=1e-2)


@parametrize_cases(CASES)
def test_no_operation_that_rounds_is_in_half_precision(case):
    transform, params = case.build_transform(), make_tree("float16", *HALF_DTYPES)
    state, value = transform.init(params), jnp.bfloat16(1)
    lowered = jax.jit(transform.update).lower(params, state, params, value=value)
    operations = ROUNDING_OPERATIONS if case.needs_params else "multiply|add"
    lines = re.findall(rf"stablehlo\.(?:{operations})\b.*", lowered.as_text())
    assert lines
    assert not [line for line in lines if "f16" in line.rpartition("->")[2]]


@parametrize_cases(CASES, where=lambda case: not case.has_estimated_rate)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_updates_are_rounded_once(case, dtype):
    transform, inputs = case.build_transform(), make_update_inputs(jnp.dtype(dtype))
    expected, _ = replay_updates(transform, optax.tree.cast(inputs, jnp.float32))
    history, _ = replay_updates(transform, inputs)
    assert_trees_close(history, optax.tree.cast(expected, dtype))


@parametrize_cases(CASES)
def test_updates_have_the_dtype_of_the_gradients(case):
    transform, params = case.build_transform(), make_initial_params(jnp.bfloat16)
    state, grads = transform.init(params), make_initial_params(jnp.float32)
    result = jax.eval_shape(transform.update, grads, state, params, value=1.0)
    assert get_types(result) == get_types((grads, state))


@parametrize_cases(CASES)
@pytest.mark.slow
def test_complex_updates_are_equivariant_to_a_phase(case):
    """They would not be if h took the real and the imaginary part separately."""
    phase = np.complex64(0.6 + 0.8j)

    def rotate_tree(tree):
        return jax.tree.map(lambda leaf: phase * leaf.astype(jnp.complex64), tree)

    transform, inputs = case.build_transform(), make_update_inputs()
    expected, real_state = replay_updates(transform, inputs)
    history, state = replay_updates(transform, map_update_inputs(rotate_tree, inputs))
    assert_trees_close(history, rotate_tree(expected), rtol=1e-3)
    assert get_types(get_statistics(state)) == get_types(get_statistics(real_state))
