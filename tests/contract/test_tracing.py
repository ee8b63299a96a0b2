"""Every transform under `jit`, donation, `vmap` and `grad`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support.cases import CASES, FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    apply_quadratic_step,
    make_initial_params,
    make_optimum,
    make_update_inputs,
    run_eager_steps,
)
from tests.support.trees import (
    assert_trees_close,
    flatten_tree,
    get_statistics,
    get_types,
    index_tree,
)

pytestmark = pytest.mark.usefixtures("strict_promotion")

apply_updates_in_place = jax.jit(optax.apply_updates, donate_argnums=0)


def get_buffer_pointers(tree):
    return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)]


def build_with_order(case, order, delta):
    arguments = case.select_arguments(alpha=order, order=order - 0.5, delta=delta)
    return case.build_optimizer(**arguments)


@parametrize_cases(FACTORY_CASES)
@pytest.mark.slow
def test_donated_steps_trace_once(case):
    chex.clear_trace_counter()

    @jax.jit(donate_argnums=(0, 1))
    @chex.assert_max_traces(n=1)
    def run_step(params, state):
        return apply_quadratic_step(case.optimizer, params, state, make_optimum())[:2]

    params = make_initial_params()
    state = case.optimizer.init(params)
    for _ in range(3):
        expected = jax.tree.map(lambda leaf: np.array(leaf.copy()), params)
        donated, (params, state) = params, run_step(params, state)
        assert donated["kernel"].is_deleted()
        if case.needs_params:
            assert_trees_close(optax.tree.get(state, "prev_params"), expected)


@parametrize_cases(CASES)
def test_eager_state_shares_no_buffer(case):
    transform, params = case.build_transform(), make_initial_params()
    state = transform.init(params)
    pointers = get_buffer_pointers((params, state))
    assert len(set(pointers)) == len(pointers)
    for grads, _, value in make_update_inputs():
        updates, state = transform.update(grads, state, params, value=value)
        pointers = get_buffer_pointers(state)
        assert len(set(pointers)) == len(pointers)
        assert set(pointers).isdisjoint(get_buffer_pointers((params, grads, updates)))
        params = apply_updates_in_place(params, updates)
        chex.assert_tree_all_finite(state)


@parametrize_cases(CASES)
def test_init_accepts_abstract_params(case):
    transform, params = case.build_transform(), make_initial_params()
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    assert get_types(transform.init(shapes)) == get_types(transform.init(params))


@parametrize_cases(FACTORY_CASES)
@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_vmap_equals_separate_runs(case):
    def run_steps(order, delta, params):
        optimizer = build_with_order(case, order, delta)
        *_, step = run_eager_steps(optimizer, params, make_optimum(float), [1, 1, 1])
        return step.updates, get_statistics(step.state)

    runs = [
        (0.4, 0.3, make_initial_params(float, seed=1)),
        (1.0, 1e-3, make_initial_params(float, seed=2)),
    ]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)
    batched = jax.device_get(jax.vmap(run_steps)(*stacked))
    for index, run in enumerate(runs):
        assert_trees_close(index_tree(batched, index), run_steps(*run), rtol=1e-8)


@parametrize_cases(FACTORY_CASES)
@pytest.mark.parametrize(
    ("param_scale", "loss_scales"),
    [(1.0, [1, 1, 0]), (0.0, [0, 1])],
    ids=["zero-gradient-later", "zero-gradient-and-params-first"],
)
@pytest.mark.slow
def test_derivatives_of_the_updates_are_finite(case, param_scale, loss_scales):
    def sum_updates(params, order, delta):
        optimizer = build_with_order(case, order, delta)
        steps = run_eager_steps(optimizer, params, make_optimum(), loss_scales)
        return optax.tree.sum([step.updates for step in steps])

    params = optax.tree.scale(param_scale, make_initial_params())
    derivatives = jax.grad(sum_updates, argnums=(0, 1, 2))(params, 0.9, 0.5)
    chex.assert_tree_all_finite(derivatives)
    assert flatten_tree(derivatives).any()
