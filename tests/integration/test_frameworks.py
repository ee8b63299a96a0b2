"""Every factory trains a model through each framework's usual loop."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

from optax_fractional import get_diagnostics
from tests.support.cases import CASES, FACTORY_CASES, parametrize_cases
from tests.support.trees import STATISTIC_NAMES, assert_converged, get_statistics

pytestmark = pytest.mark.usefixtures("unoptimized")

STEP_COUNT = 300
INPUTS = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
TARGETS = INPUTS @ np.float32([[0.5], [-1.0], [0.25]]) + 0.5


def compute_loss(predictions):
    return optax.l2_loss(predictions, TARGETS).mean()


def assert_statistics_are_readable(case, state):
    statistics = get_statistics(state)
    assert tuple(statistics) == (STATISTIC_NAMES if case.is_adaptive else ())
    chex.assert_tree_has_only_ndarrays(statistics)


def assert_diagnostics_are_readable(case, state, paths):
    if case.has_estimated_rate:
        diagnostics = get_diagnostics(state)
        assert set(diagnostics) == paths
        # The rate of `ap_fogdl` is 0 once the gradient is.
        assert all(leaf.rate >= 0 and leaf.gain > 0 for leaf in diagnostics.values())


def create_train_state(case):
    model = nn.Dense(1)
    params = model.init(jax.random.key(0), INPUTS)
    return TrainState.create(apply_fn=model.apply, params=params, tx=case.optimizer)


@jax.jit
def run_linen_step(state):
    value, grads = jax.value_and_grad(
        lambda params: compute_loss(state.apply_fn(params, INPUTS))
    )(state.params)
    return state.apply_gradients(grads=grads), value


@parametrize_cases(CASES, where=lambda c: not c.needs_value and "-" not in c.name)
def test_linen_train_state(case):
    state, losses = create_train_state(case), []
    for _ in range(STEP_COUNT):
        state, value = run_linen_step(state)
        losses.append(value)
    assert_converged(jax.device_get(losses), rtol=1e-2)
    assert_statistics_are_readable(case, state.opt_state)
    paths = {"params/bias", "params/kernel"}
    assert_diagnostics_are_readable(case, state.opt_state, paths)


@parametrize_cases(CASES, where=lambda case: case.needs_value)
def test_linen_train_state_forwards_no_value(case):
    with pytest.raises(ValueError, match="value=loss"):
        run_linen_step(create_train_state(case))


@parametrize_cases(FACTORY_CASES)
def test_nnx_optimizer(case):
    @nnx.jit
    def run_step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: compute_loss(m(INPUTS)))(model)
        optimizer.update(model, grads, value=value)
        return value

    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, case.optimizer, wrt=nnx.Param)
    losses = [run_step(model, optimizer) for _ in range(STEP_COUNT)]
    assert_converged(jax.device_get(losses), rtol=1e-2)
    assert_statistics_are_readable(case, nnx.as_pure(optimizer.opt_state))
    for state in optimizer.opt_state, nnx.as_pure(optimizer.opt_state):
        assert_diagnostics_are_readable(case, state, {"bias", "kernel"})


@parametrize_cases(FACTORY_CASES)
def test_equinox_with_an_unfiltered_model(case):
    @eqx.filter_jit
    def run_step(model, state):
        value, grads = eqx.filter_value_and_grad(
            lambda model: compute_loss(jax.vmap(model)(jnp.asarray(INPUTS)))
        )(model)
        updates, state = case.optimizer.update(grads, state, model, value=value)
        return eqx.apply_updates(model, updates), state, value

    # The activation functions are leaves of the model, and their gradients are `None`.
    model = eqx.nn.MLP(3, 1, width_size=0, depth=0, key=jax.random.key(0))
    state, losses = case.optimizer.init(eqx.filter(model, eqx.is_array)), []
    for _ in range(STEP_COUNT):
        model, state, value = run_step(model, state)
        losses.append(value)
    assert_converged(jax.device_get(losses), rtol=1e-2)
    assert_statistics_are_readable(case, state)
    assert_diagnostics_are_readable(case, state, {"layers/0/bias", "layers/0/weight"})
