"""Every transform trains, also on gradients that are zero, huge or tiny."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_fractional as of
from tests.support.cases import CASES, FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    SMOOTHNESS,
    STEP_COUNT,
    UpdateInput,
    apply_quadratic_step,
    make_initial_params,
    make_optimum,
    make_update_inputs,
    replay_updates,
    run_compiled_steps,
    run_eager_steps,
)
from tests.support.trees import (
    STATISTIC_NAMES,
    assert_converged,
    assert_trees_close,
    flatten_tree,
    get_statistics,
    index_tree,
)

pytestmark = pytest.mark.usefixtures("strict_promotion")
parametrize_loss_scales = pytest.mark.parametrize(
    "loss_scale", [2.0**-40, 2.0**40], ids=["tiny", "huge"]
)


def test_the_cases_cover_every_public_factory():
    public = (getattr(of, name) for name in of.__all__)
    functions = {x for x in public if callable(x) and not isinstance(x, type)}
    factories = functions - {of.get_diagnostics, of.get_leaf_layouts, of.migrate_state}
    # It has no fractional factor and no state; `test_orthogonal` covers it.
    factories.remove(of.scale_by_orthogonalization)
    assert {case.factory for case in FACTORY_CASES} == factories


@parametrize_cases(CASES)
def test_converges(case):
    assert isinstance(case.build_transform(), optax.GradientTransformationExtraArgs)
    steps = run_compiled_steps(case.optimizer)
    assert_converged(steps.value, rtol=1e-5)
    chex.assert_tree_all_finite(steps.state)


@parametrize_cases(CASES, where=lambda case: case.needs_params)
def test_prev_params_is_the_previous_iterate(case):
    steps = run_compiled_steps(case.optimizer)
    prev_params = optax.tree.get(steps.state, "prev_params")
    assert_trees_close(index_tree(prev_params, 0), make_initial_params())
    assert_trees_close(
        index_tree(prev_params, np.s_[1:]), index_tree(steps.params, np.s_[:-1])
    )


@parametrize_cases(
    CASES,
    # A decoupled weight decay is not part of `step_length`.
    where=lambda c: c.is_adaptive and not (c.has_leaf_rates and c.has_weight_decay),
)
def test_step_length_is_the_norm_of_the_update(case):
    steps = run_compiled_steps(case.optimizer_without_diffusion_decay)
    for index in range(3):
        step = index_tree(steps, index)
        statistics = get_statistics(step.state)
        assert all(statistics[name] > 0 for name in STATISTIC_NAMES)
        expected = np.linalg.norm(flatten_tree(step.updates))
        np.testing.assert_allclose(statistics["step_length"], expected, rtol=1e-5)


@parametrize_cases(FACTORY_CASES, where=lambda c: c.has_parameter("learning_rate"))
def test_learning_rate_multiplies_the_step_at_once_late_in_a_run(case):
    params, state, *_ = index_tree(run_compiled_steps(case.optimizer), -1)
    # At the old optimum, both updates could be zero.
    new_optimum = make_initial_params(seed=2)

    def compute_updates(learning_rate):
        # The diffusion decay is quadratic in the step.
        arguments = case.select_arguments(diffusion_decay=0.0)
        optimizer = case.build_optimizer(learning_rate=learning_rate, **arguments)
        return apply_quadratic_step(optimizer, params, state, new_optimum).updates

    expected = optax.tree.scale(0.1, compute_updates(1.0))
    assert flatten_tree(expected).all()
    assert_trees_close(compute_updates(0.1), expected, rtol=1e-5)


@parametrize_cases(FACTORY_CASES)
@pytest.mark.slow
def test_tree_with_every_kind_of_leaf_trains(case):
    def make_tree(real, imaginary):
        return {
            "kernel": jnp.full((2, 3), real, jnp.bfloat16),
            "scalar": jnp.complex64(real + 1j * imaginary),
            "empty": jnp.zeros((0, 2), jnp.float32),
            "none": None,
            "masked": optax.MaskedNode(),
        }

    params, optimum = make_tree(0.5, -0.5), make_tree(-0.125, 0.25)
    steps = run_compiled_steps(case.optimizer, params, optimum)
    chex.assert_trees_all_equal_structs(steps.updates, params)
    chex.assert_tree_all_finite(steps.state)
    assert_converged(steps.value)


@parametrize_cases(CASES, where=lambda case: not case.has_weight_decay)
@pytest.mark.parametrize("zero_steps", [np.s_[:3], np.s_[5:8]], ids=["first", "later"])
def test_training_resumes_after_zero_gradients(case, zero_steps):
    loss_scales = np.ones(STEP_COUNT)
    loss_scales[zero_steps] = 0
    steps = run_compiled_steps(case.optimizer, loss_scales=loss_scales)
    if zero_steps.start is None or not case.has_gradient_memory:
        assert not flatten_tree(index_tree(steps.updates, zero_steps)).any()
    chex.assert_tree_all_finite(steps.state)
    assert_converged(steps.value)


@parametrize_cases(FACTORY_CASES)
def test_updates_stay_finite_while_the_gradient_underflows(case):
    """In this range the squares of g, and then those of g / `eps`, flush to 0."""
    for seed in range(2, 5):
        grads = make_initial_params(seed=seed)
        for loss_scale in 1e-19, 2e-19, 1e-27, 1.5e-27, 2e-27, 3e-27, 1e-37:
            scaled = optax.tree.scale(loss_scale, grads)
            inputs = [UpdateInput(scaled, make_initial_params(), loss_scale)]
            chex.assert_tree_all_finite(replay_updates(case.optimizer, inputs))


@parametrize_cases(CASES, where=lambda case: case.needs_value)
def test_zero_gradient_gives_no_update_at_a_positive_loss(case):
    zeros = optax.tree.zeros_like(make_initial_params())
    inputs = [x._replace(grads=zeros) for x in make_update_inputs()]
    history, state = replay_updates(case.build_transform(), inputs)
    assert not flatten_tree(history).any()
    chex.assert_tree_all_finite(state)


@parametrize_cases(
    CASES, where=lambda c: c.has_estimated_rate and not c.has_weight_decay
)
@parametrize_loss_scales
@pytest.mark.slow
def test_an_estimated_rate_is_invariant_to_the_loss_scale(case, loss_scale):
    optimizer = case.optimizer
    if case.has_parameter("eps"):
        # Adam's `eps` has the gradient's unit, so it is scaled too.
        optimizer = case.build_optimizer(eps=1e-7 * loss_scale)
    steps = run_compiled_steps(optimizer, loss_scales=np.full(STEP_COUNT, loss_scale))
    chex.assert_tree_all_finite(steps.state)
    assert_converged(steps.value)
    if not case.needs_value:
        paths = steps.params, run_compiled_steps(case.optimizer).params
        assert_trees_close(*index_tree(paths, np.s_[:50]), atol=1e-4)


@parametrize_cases(CASES, where=lambda case: not case.has_estimated_rate)
@parametrize_loss_scales
def test_a_given_rate_is_equivariant_to_the_loss_scale(case, loss_scale):
    def compute_updates(scale):
        inputs = [
            UpdateInput(optax.tree.scale(scale, grads), params, scale * value)
            for grads, params, value in make_update_inputs()
        ]
        arguments = case.select_arguments(
            smoothness=SMOOTHNESS * scale, weight_decay=0.1 * scale
        )
        history, _ = replay_updates(case.build_transform(**arguments), inputs)
        return history if case.is_certified else optax.tree.scale(1 / scale, history)

    assert_trees_close(compute_updates(loss_scale), compute_updates(1.0), rtol=1e-5)


@parametrize_cases(CASES)
@pytest.mark.parametrize("entry", [np.nan, np.inf])
def test_a_non_finite_gradient_propagates_to_the_update(case, entry):
    first, second, _ = make_update_inputs()
    kernel = second.grads["kernel"].at[0, 0].set(entry)
    non_finite = second._replace(grads=second.grads | {"kernel": kernel})
    for inputs in [non_finite], [first, non_finite]:
        history, _ = replay_updates(case.build_transform(), inputs)
        assert not np.isfinite(history[-1]["kernel"][0, 0])


@parametrize_cases(FACTORY_CASES)
@pytest.mark.slow
def test_debug_nans_is_silent_on_finite_input(case):
    params = make_initial_params() | {"bias": jnp.zeros((4, 3))}
    with jax.debug_nans(True), jax.disable_jit():
        steps = run_eager_steps(case.optimizer, params, make_optimum(), [0, 1, 1, 0])
    chex.assert_tree_all_finite(steps)
