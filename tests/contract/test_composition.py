"""Every transform inside Optax's chains and wrappers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support.cases import CASES, CASES_BY_NAME, FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    STEP_COUNT,
    UpdateInput,
    compute_loss,
    compute_value_and_grad,
    make_initial_params,
    make_optimum,
    make_update_inputs,
    replay_updates,
    run_compiled_steps,
    select_leaf,
)
from tests.support.training import train
from tests.support.trees import (
    STATISTIC_NAMES,
    assert_converged,
    assert_trees_close,
    flatten_tree,
    get_statistics,
    index_tree,
)

# For each neighbor in the chain: the value at which it is the identity, and the value
# under test. Both are traced, so all chains of one case are one compiled program.
NEIGHBOR_SETTINGS = {
    "clip_before": (1e30, 0.5),
    "decay_before": (0.0, 1e-2),
    "momentum_before": (0.0, 0.9),
    "schedule_before": (False, True),
    "clip_after": (1e30, 0.05),
    "decay_after": (0.0, -1e-3),
    "momentum_after": (0.0, 0.9),
    "schedule_after": (False, True),
    "lower_bound": (-1e30, 0.0),
}


def build_neighbors(settings, side):
    warmup_steps = STEP_COUNT // 10
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps, STEP_COUNT)
    is_scheduled, decay = settings[f"schedule_{side}"], settings[f"decay_{side}"]
    return optax.chain(
        optax.clip_by_global_norm(settings[f"clip_{side}"]),
        optax.stateless_with_tree_map(lambda update, param: update + decay * param),
        optax.trace(settings[f"momentum_{side}"]),
        optax.scale_by_schedule(lambda t: jnp.where(is_scheduled, schedule(t), 1.0)),
    )


@functools.partial(jax.jit, static_argnums=0)
def run_chain(optimizer, settings):
    """Returns by step the parameters, `prev_params` and the excess loss."""

    def project_params(params):
        return jax.tree.map(lambda x: jnp.maximum(x, settings["lower_bound"]), params)

    def compute_excess_and_grad(params, _):
        value, grads = compute_value_and_grad(params, optimum=optimum)
        return value - compute_loss(project_params(optimum), optimum), grads

    def record_step(step):
        return step.params, optax.tree.get(step.state, "prev_params"), step.value

    optimum = make_optimum()
    before, after = (build_neighbors(settings, side) for side in ("before", "after"))
    return train(
        optax.chain(before, optimizer, after),
        project_params(make_initial_params()),
        compute_excess_and_grad,
        STEP_COUNT,
        has_value=True,
        edit=project_params,
        record=record_step,
    ).records


def generate_chain_parameters():
    for case in FACTORY_CASES:
        # A second momentum would need a smaller fixed rate.
        case = CASES_BY_NAME["fogd"] if "momentum" in case.arguments else case
        for neighbor in NEIGHBOR_SETTINGS:
            # The certified step is at the stability limit: nothing may lengthen it.
            if not (case.is_certified and neighbor == "momentum_after"):
                yield pytest.param(case, neighbor, id=f"{case.name}-{neighbor}")


@pytest.mark.parametrize(("case", "neighbor"), list(generate_chain_parameters()))
@pytest.mark.slow
def test_converges_in_a_chain(case, neighbor):
    settings = {
        name: active if name == neighbor else identity
        for name, (identity, active) in NEIGHBOR_SETTINGS.items()
    }
    params, prev_params, excess = jax.device_get(run_chain(case.optimizer, settings))
    if case.needs_params:
        assert_trees_close(
            index_tree(prev_params, np.s_[1:]), index_tree(params, np.s_[:-1])
        )
    rtol = 1e-2
    if case.has_leaf_rates and neighbor.startswith("momentum"):
        rtol = 0.5  # A second momentum need only leave the loss below its start.
    if (case.name, neighbor) == ("ap_fogdl_muon", "lower_bound"):
        rtol = 5e-2  # The polar factor mixes blocked elements into the free ones.
    assert_converged(excess, rtol=rtol)


@parametrize_cases(CASES)
def test_field_names_do_not_clash_with_optax(case):
    transform, params = case.build_transform(), make_initial_params()
    injected = optax.inject_hyperparams(optax.scale_by_learning_rate)(learning_rate=0.5)
    state = optax.chain(transform, injected).init(params)
    assert optax.tree.get(state, "learning_rate") == 0.5
    expected_params = params if case.needs_params else None
    assert_trees_close(optax.tree.get(state, "prev_params"), expected_params)
    assert tuple(get_statistics(state)) == (STATISTIC_NAMES if case.is_adaptive else ())

    counter = optax.scale_by_schedule(optax.constant_schedule(1.0))
    assert optax.tree.get(optax.chain(transform, counter).init(params), "count") == 0


@parametrize_cases(FACTORY_CASES)
@pytest.mark.slow
def test_apply_if_finite_skips_a_non_finite_step(case):
    optimizer = optax.apply_if_finite(case.optimizer, max_consecutive_errors=1)
    expected = index_tree(run_compiled_steps(optimizer).params, np.s_[:-1])
    for index, loss_scale in [(0, np.nan), (5, np.nan), (5, np.inf)]:
        is_finite = np.arange(STEP_COUNT) != index
        loss_scales = np.where(is_finite, 1, loss_scale)
        steps = run_compiled_steps(optimizer, loss_scales=loss_scales)
        assert not flatten_tree(index_tree(steps.updates, index)).any()
        assert_trees_close(index_tree(steps.params, is_finite), expected)


@parametrize_cases(FACTORY_CASES)
@pytest.mark.slow
def test_multi_steps_equals_one_step_on_the_mean_gradient(case):
    transform, inputs = case.build_transform(), make_update_inputs()
    multi_steps = optax.MultiSteps(transform, every_k_schedule=2)
    jitted = optax.GradientTransformation(multi_steps.init, jax.jit(multi_steps.update))
    micro_inputs = [
        UpdateInput(optax.tree.scale(grad_scale, grads), params, value_scale * value)
        for grads, params, value in inputs
        # Only the last micro-step's `value` reaches the transform.
        for grad_scale, value_scale in [(0.5, 100), (1.5, 1)]
    ]
    history, _ = replay_updates(jitted, micro_inputs)
    assert not flatten_tree(history[::2]).any()
    assert_trees_close(history[1::2], replay_updates(transform, inputs)[0], rtol=1e-4)


def replay_single_leaf(case, name):
    """Returns the updates and statistics on a tree whose only leaf is `name`."""
    inputs = select_leaf(make_update_inputs(), name)
    history, state = replay_updates(case.build_transform(), inputs)
    return [updates[name] for updates in history], get_statistics(state)


@parametrize_cases(CASES)
@pytest.mark.usefixtures("strict_promotion")
def test_masked_excludes_an_integer_leaf(case):
    float0_grad = np.zeros(2, jax.dtypes.float0)
    inputs = [
        UpdateInput(grads | {"bias": float0_grad}, params | {"bias": jnp.arange(2)}, f)
        for grads, params, f in make_update_inputs()
    ]
    masked = optax.masked(case.build_transform(), {"bias": False, "kernel": True})
    history, state = replay_updates(masked, inputs)
    assert all(updates["bias"] is float0_grad for updates in history)
    actual = [updates["kernel"] for updates in history], get_statistics(state)
    assert_trees_close(actual, replay_single_leaf(case, "kernel"))


@parametrize_cases(CASES)
@pytest.mark.usefixtures("strict_promotion")
def test_partition_keeps_statistics_for_each_group(case):
    groups = dict.fromkeys(["bias", "kernel", "empty"], case.build_transform())
    optimizer = optax.partition(groups, {"bias": "bias", "kernel": "kernel"})
    history, state = replay_updates(optimizer, make_update_inputs())
    chex.assert_tree_all_finite(state)
    for name in "bias", "kernel":
        statistics = get_statistics(state.inner_states[name])
        actual = [updates[name] for updates in history], statistics
        assert_trees_close(actual, replay_single_leaf(case, name))
