"""Runs in which the objective or the settings change after the rate has adapted."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from tests.convergence import transfer
from tests.convergence.baselines import make_baseline_factory
from tests.convergence.cartpole import compute_ppo_returns
from tests.convergence.checks import (
    assert_median_above,
    assert_median_below,
    restrict_optimizers,
    without_muon,
)
from tests.convergence.gan import count_covered_modes, make_gan_adam
from tests.convergence.networks import init_matrix
from tests.convergence.problem import (
    START_COUNT,
    Problem,
    fit,
    stack_starts,
)
from tests.convergence.quadratic import (
    OPTIMA,
    compute_final_errors,
    minimize_quadratic,
)


def make_moving_optimum(shift, move_step, step_count):
    """Returns the optimum at each step: `OPTIMA`, plus `shift` from `move_step` on."""
    return OPTIMA + shift * (np.arange(step_count) >= move_step)[:, None]


@pytest.mark.parametrize("move_step", [500, 2000])
@pytest.mark.parametrize("shift", [0.01, 1.0, 100.0])
@without_muon
def test_tracks_exact_optimum_that_moves(make_optimizer, shift, move_step):
    step_count = move_step + 1000
    optimum = make_moving_optimum(shift, move_step, step_count)
    iterates = minimize_quadratic(make_optimizer, step_count, optimum=optimum)
    errors = abs(iterates - optimum)[:, -1].max(1)
    assert_median_below(errors, 0.02 * shift, "maximum error")


@without_muon
def test_tracks_optimum_that_moves_under_noise(make_optimizer):
    optimum = make_moving_optimum(30, 1500, 3000)
    errors = compute_final_errors(make_optimizer, 3000, optimum, noise_std=1.0)
    assert_median_below(errors, 0.1, "relative error")


@pytest.mark.slow
@pytest.mark.parametrize("noise_std", [0.0, 0.1])
@pytest.mark.parametrize("distance", [100, 1000])
@without_muon
def test_tracks_optimum_that_moves_far_and_late(make_optimizer, distance, noise_std):
    """Adam at rate 1 or 10 meets the threshold."""
    optimum = make_moving_optimum(distance * OPTIMA[..., ::-1], 20_000, 23_000)
    errors = compute_final_errors(make_optimizer, 23_000, optimum, noise_std=noise_std)
    assert_median_below(errors, 0.01, "relative error")


def compute_online_loss(params, batch):
    x, targets = batch
    return jnp.mean((x @ params - targets) ** 2)


@pytest.mark.slow
@without_muon
def test_tracks_late_distribution_shift(make_optimizer):
    """Online regression whose true weights change after 50,000 steps."""
    rng, step_count = np.random.default_rng(0), 50_500
    old, new = rng.standard_normal((2, START_COUNT, 1, 10), np.float32)
    weights = np.where(np.arange(step_count)[:, None] < 50_000, old, new)
    x = rng.standard_normal((START_COUNT, step_count, 8, 10), np.float32)
    noise = 0.1 * rng.standard_normal(x.shape[:-1], np.float32)
    batches = x, np.einsum("stbi,sti->stb", x, weights) + noise
    problem = Problem(compute_online_loss, np.zeros_like(old[:, 0]), batches)
    errors = np.sum((fit(make_optimizer, problem).params - new[:, 0]) ** 2, 1)
    assert_median_below(errors, 0.1, "squared error")


@functools.cache
def train_to_convergence(make_optimizer):
    return fit(make_optimizer, transfer.make_transfer_problem(5000))


@functools.cache
def get_tuned_adam_factory():
    return make_baseline_factory("adam", transfer.ADAM_RATE)


def retrain_last_layer(make_optimizer):
    """Returns the held-out errors 1,000 steps after the layer is reinitialized."""
    run, width = train_to_convergence(make_optimizer), transfer.WIDTH
    last_layers = stack_starts(lambda rng: init_matrix(rng, width, width))
    problem = transfer.make_transfer_problem()
    problem = problem.replace(starts=[run.params[0], last_layers])
    return problem.compute_metrics(fit(make_optimizer, problem, run.state).params)


@pytest.mark.slow
def test_retrains_reinitialized_layer_with_old_state(make_optimizer):
    baseline = np.median(retrain_last_layer(get_tuned_adam_factory()))
    errors = retrain_last_layer(make_optimizer)
    assert_median_below(errors, 2 * baseline, "held-out error")


@pytest.mark.slow
def test_lower_multiplier_takes_effect_after_resuming(make_optimizer):
    """With a fixed rate, `learning_rate=0.1` makes the steps 10 times shorter."""
    run = train_to_convergence(make_optimizer)

    def compute_step_lengths(multiplier):
        problem = transfer.make_transfer_problem(200)
        problem = problem.replace(starts=run.params, multiplier=multiplier)
        steps = np.diff(fit(make_optimizer, problem, run.state).records[:, 20:], axis=1)
        return np.linalg.norm(steps, axis=2).mean(1)

    reduced, default = compute_step_lengths(0.1), compute_step_lengths(1.0)
    assert_median_above(default, 0, "step length at learning_rate=1")
    assert_median_below(reduced / default, 0.3, "step length at 0.1 ÷ that at 1")


@pytest.mark.slow
@restrict_optimizers("ap_fogdl_adam")
def test_ppo_solves_cartpole(make_optimizer):
    """The maximum return is 500. Adam at rate 3e-3 meets the threshold."""
    assert_median_above(compute_ppo_returns(make_optimizer), 300, "return")


def remove_memory(make_optimizer, **options):
    return make_optimizer(memory_weight=0.0, **options)


@pytest.mark.slow
@restrict_optimizers("ap_fogdl_adam")
def test_gan_recipe_covers_as_many_modes_as_adam(make_optimizer):
    """The median may be one mode below Adam's."""
    make_optimizer = Partial(remove_memory, make_optimizer)
    baseline = np.median(count_covered_modes(Partial(make_gan_adam)))
    assert_median_above(count_covered_modes(make_optimizer), baseline - 1.5, "modes")
