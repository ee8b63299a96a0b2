"""Trees of options that are Equinox modules or NNX states work like plain trees."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from tests.support.cases import FACTORY_CASES, parametrize_cases
from tests.support.trees import assert_trees_close

OPTION_VALUES = {"alpha": 0.7, "terminal": 0.25, "weight_decay_mask": True}


def compute_first_updates(case, params, make_tree):
    """`make_tree` maps an option's value to a tree of it."""
    options = {name: make_tree(value) for name, value in OPTION_VALUES.items()}
    arguments = case.select_arguments(weight_decay=0.1, **options)
    transform = case.build_transform(**arguments)
    return transform.update(params, transform.init(params), params, value=1.0)[0]


@parametrize_cases(FACTORY_CASES, where=lambda case: case.needs_params)
def test_options_as_equinox_modules(case):
    """The module is callable, and its activations are `None`."""
    model = eqx.nn.MLP(3, 4, 4, 0, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    actual = compute_first_updates(
        case, params, lambda value: jax.tree.map(lambda _: value, params)
    )
    assert_trees_close(actual, compute_first_updates(case, params, lambda value: value))


@parametrize_cases(FACTORY_CASES, where=lambda case: case.needs_params)
@pytest.mark.parametrize("is_pure", [False, True], ids=["variables", "arrays"])
def test_options_as_nnx_states(case, is_pure):
    state = nnx.state(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.Param)
    params = nnx.as_pure(state) if is_pure else state
    actual = compute_first_updates(
        case, params, lambda value: jax.tree.map(lambda _: value, state)
    )
    assert_trees_close(actual, compute_first_updates(case, params, lambda value: value))


@parametrize_cases(FACTORY_CASES, where=lambda c: c.has_parameter("weight_decay_mask"))
@pytest.mark.parametrize(
    "flag", ["decay", None, jnp.ones(3, bool)], ids=["string", "none", "array"]
)
def test_a_mask_of_other_values_is_rejected_with_the_path(case, flag):
    params = {"bias": jnp.ones(3)}
    transform = case.build_transform(weight_decay=0.1, weight_decay_mask={"bias": flag})
    with pytest.raises(
        ValueError, match=r"weight_decay_mask\['bias'\]=.*True or False"
    ):
        transform.update(params, transform.init(params), params, value=1.0)


@parametrize_cases(FACTORY_CASES, where=lambda case: case.needs_params)
def test_a_missing_order_is_rejected_with_the_path(case):
    params = {"bias": jnp.ones(3), "kernel": jnp.ones(3)}
    transform = case.build_transform(alpha={"bias": None, "kernel": 0.5})
    with pytest.raises(ValueError, match=r"alpha\['bias'\]=None"):
        transform.update(params, transform.init(params), params, value=1.0)


@parametrize_cases(FACTORY_CASES)
def test_state_of_an_empty_group_has_no_empty_array(case):
    """Orbax refuses to save one."""
    groups = {"used": optax.sgd(0.1), "empty": case.build_transform()}
    state = optax.partition(groups, {"bias": "used"}).init({"bias": jnp.ones(3)})
    assert all(leaf.size for leaf in jax.tree.leaves(state))
