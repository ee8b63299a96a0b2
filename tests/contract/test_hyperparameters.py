"""Hyperparameters as numbers, arrays, schedules and trees, and injected by Optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support.cases import CASES, FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    make_initial_params,
    make_update_inputs,
    replay_updates,
)
from tests.support.trees import (
    assert_trees_close,
    flatten_tree,
    get_statistics,
    get_types,
)

pytestmark = pytest.mark.usefixtures("strict_promotion")


def compute_history(case, inputs=None, **overrides):
    inputs = inputs or make_update_inputs()
    return replay_updates(case.build_transform(**overrides), inputs)[0]


def make_zero_gradient_inputs():
    zeros = optax.tree.zeros_like(make_initial_params())
    return [x._replace(grads=zeros) for x in make_update_inputs()]


@parametrize_cases(FACTORY_CASES, where=lambda c: c.has_parameter("learning_rate"))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_type_of_learning_rate_gives_the_same_updates(case, dtype):
    inputs = make_update_inputs(jnp.dtype(dtype))[:2]
    expected = compute_history(case, inputs, learning_rate=0.3)
    for rate in np.float64(0.3), jnp.float32(0.3), optax.constant_schedule(0.3):
        history = compute_history(case, inputs, learning_rate=rate)
        assert optax.tree.dtype(history) == dtype
        assert_trees_close(history, expected, rtol=1e-6)


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_parameter("alpha"))
def test_every_type_of_order_gives_the_same_updates(case):
    expected = compute_history(case, alpha=0.6)
    for alpha in optax.constant_schedule(0.6), {"bias": 0.6, "kernel": 0.6}:
        assert_trees_close(compute_history(case, alpha=alpha), expected, rtol=1e-4)


@parametrize_cases(
    FACTORY_CASES, where=lambda c: c.step_size and c.needs_params and not c.is_adaptive
)
def test_each_leaf_and_step_uses_its_own_order(case):
    orders = [0.2, 0.5, 0.8]
    alpha = {"bias": 1.0, "kernel": lambda count: jnp.array(orders)[count]}
    inputs = make_update_inputs()
    for index, updates in enumerate(compute_history(case, alpha=alpha)):
        kernel = compute_history(case, alpha=orders[index])[index]["kernel"]
        expected = inputs[index].grads | {"kernel": kernel}
        assert_trees_close(updates, expected, rtol=1e-5)


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_parameter("terminal"))
def test_a_number_and_a_tree_give_the_same_terminal(case):
    terminal = optax.tree.full_like(make_initial_params(), 0.25)
    expected = compute_history(case, alpha=0.6, terminal=0.25)
    history = compute_history(case, alpha=0.6, terminal=terminal)
    assert_trees_close(history, expected, rtol=1e-5)
    default = compute_history(case, alpha=0.6)
    assert not np.allclose(flatten_tree(history), flatten_tree(default), rtol=1e-2)


@parametrize_cases(CASES)
def test_unknown_keywords_are_ignored(case):
    transform, inputs = case.build_transform(), make_update_inputs()[:2]
    extra_args = {"grad": inputs[0].grads, "value_fn": sum, "batch": "anything"}
    assert_trees_close(
        replay_updates(transform, inputs, **extra_args),
        replay_updates(transform, inputs),
    )


@parametrize_cases(CASES, where=lambda case: case.has_weight_decay)
def test_weight_decay_follows_its_mask(case):
    inputs = make_zero_gradient_inputs()[:1]
    for mask in case.arguments["weight_decay_mask"], {"bias": False, "kernel": True}:
        (updates,) = compute_history(case, inputs, weight_decay_mask=mask)
        assert not updates["bias"].any()
        assert (updates["kernel"] * inputs[0].params["kernel"] < 0).all()


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_leaf_rates)
def test_weight_decay_is_proportional_to_its_coefficient(case):
    inputs = make_zero_gradient_inputs()
    strong = compute_history(case, inputs, weight_decay=0.1)
    weak = compute_history(case, inputs, weight_decay=1e-6)
    assert flatten_tree(strong).all()
    assert_trees_close(weak, optax.tree.scale(1e-5, strong), rtol=1e-4)


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_leaf_rates)
def test_weight_decay_follows_its_schedule(case):
    inputs = make_zero_gradient_inputs()
    constant = compute_history(case, inputs, weight_decay=0.1)
    history = compute_history(case, inputs, weight_decay=lambda count: 0.1 * count)
    expected = [optax.tree.scale(count, x) for count, x in enumerate(constant)]
    assert_trees_close(history, expected, rtol=1e-4)


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_parameter("nesterov"))
def test_nesterov_changes_the_updates(case):
    first, second, _ = make_update_inputs()
    # Along a constant gradient, the two momenta have the same direction.
    inputs = [first, second._replace(grads=make_initial_params(seed=2))]
    plain, nesterov = (compute_history(case, inputs, nesterov=x) for x in (False, True))
    assert not np.allclose(flatten_tree(plain), flatten_tree(nesterov), rtol=1e-2)


@parametrize_cases(FACTORY_CASES, where=lambda case: case.has_parameter("mu_dtype"))
def test_mu_dtype_applies_to_the_first_moment_alone(case):
    transform = case.build_transform(mu_dtype=jnp.bfloat16)
    history, state = replay_updates(transform, make_update_inputs())
    assert get_types(state) == get_types(transform.init(make_initial_params()))
    assert optax.tree.dtype(optax.tree.get(state, "mu")) == jnp.bfloat16
    assert optax.tree.dtype((optax.tree.get(state, "nu"), history)) == jnp.float32
    expected = flatten_tree(compute_history(case))
    error = np.linalg.norm(flatten_tree(history) - expected)
    assert error < 1e-2 * np.linalg.norm(expected)


@parametrize_cases(CASES)
def test_injected_hyperparameters_give_the_same_updates(case):
    history, _ = replay_updates(case.inject_hyperparams(), make_update_inputs())
    assert_trees_close(history, compute_history(case), rtol=1e-4)


@parametrize_cases(FACTORY_CASES)
def test_an_order_changed_in_the_state_takes_effect(case):
    inputs = make_update_inputs()[:2]
    overrides = case.select_arguments(alpha=jnp.float32(0.5), order=jnp.float32(0.5))
    injected = case.inject_hyperparams()
    state = injected.init(inputs[0].params)
    state.hyperparams.update(overrides)
    for grads, params, value in inputs:
        updates, state = injected.update(grads, state, params, value=value)
    history, plain_state = replay_updates(case.build_transform(**overrides), inputs)
    assert_trees_close(
        (updates, get_statistics(state)),
        (history[-1], get_statistics(plain_state)),
        rtol=1e-4,
    )


@parametrize_cases(FACTORY_CASES)
@pytest.mark.parametrize(
    ("dtype", "use_jit"),
    [
        ("bfloat16", False),
        ("bfloat16", True),
        ("float16", False),
        ("float16", True),
        ("complex64", False),
    ],
)
@pytest.mark.slow
def test_injected_hyperparameters_in_the_dtype_of_the_parameters(case, dtype, use_jit):
    """float16 rounds `delta` and `eps` to 0, and bfloat16 rounds `b2` to 1."""
    overrides = case.select_arguments(delta=1e-8, eps=1e-8, b2=0.999) | case.arguments
    optimizer = case.make_optimizer(case.inject_hyperparams(**overrides))
    if use_jit:
        optimizer = optimizer._replace(update=jax.jit(optimizer.update))
    inputs = make_update_inputs(jnp.dtype(dtype))[:2]
    history, state = replay_updates(optimizer, inputs)
    assert optax.tree.dtype(history) == dtype
    chex.assert_tree_all_finite((history, state))
    # Stochastic rounding can make the first update 0.
    first, second = (
        np.vdot(flatten_tree(x.grads), flatten_tree(updates)).real
        for x, updates in zip(inputs, history, strict=True)
    )
    assert first <= 0
    assert second < 0
    assert get_types(state) == get_types(optimizer.init(inputs[0].params))
