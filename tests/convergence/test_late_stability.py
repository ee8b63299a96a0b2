"""Runs that must not spike or drift after they have converged."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

from benchmarks.problems import data
from tests.convergence.checks import (
    assert_all_below,
    assert_median_below,
    per_leaf_only,
    restrict_optimizers,
    without_muon,
)
from tests.convergence.networks import apply_mlp, init_mlp
from tests.convergence.problem import (
    CHUNK_LENGTH,
    Problem,
    evaluate_starts,
    fit,
    stack_starts,
)
from tests.convergence.supervised import (
    load_noisy_digits,
    make_loss_fn,
    make_mlp_problem,
    record_loss,
    sample_rows,
)

pytestmark = pytest.mark.slow


def apply_tanh_mlp(layers, x):
    return apply_mlp(layers, x, jnp.tanh)


def compute_late_losses(make_optimizer, problem, first_step):
    """Returns the loss on all examples, with the axes (start, step)."""
    return fit(make_optimizer, record_loss(problem)).records[:, first_step:]


def test_stays_at_optimum_of_interpolating_network(make_optimizer):
    problem = make_mlp_problem(
        data.load_digits(300),
        [64, 16, 10],
        3000,
        batch_size=None,
        apply_fn=apply_tanh_mlp,
    )
    losses = compute_late_losses(make_optimizer, problem, 500)
    assert_median_below(losses.max(1), 1e-3, "maximum late loss")


@pytest.mark.parametrize("drop_steps", [1, 1000])
@per_leaf_only
def test_stays_at_optimum_after_schedule_levels_off(make_optimizer, drop_steps):
    problem = make_mlp_problem(data.load_digits(300), [64, 32, 10], 4000, start_count=3)
    multiplier = np.interp(np.arange(4000), [100, 100 + drop_steps], [1, 0.3])
    problem = problem.replace(multiplier=multiplier)
    losses = compute_late_losses(make_optimizer, problem, 2000)
    assert_median_below(losses.max(1), 1e-3, "maximum late loss")


def compute_logistic_loss(x, params, _=None):
    return jax.nn.softplus(-x @ params).mean()


@without_muon
def test_separable_logistic_regression_stays_finite(make_optimizer):
    x = np.random.default_rng(0).normal(size=(40, 5))
    loss_fn = Partial(compute_logistic_loss, x * np.sign(x[:, :1]))
    starts = stack_starts(lambda rng: rng.normal(scale=0.5, size=5))
    run = fit(make_optimizer, record_loss(Problem(loss_fn, starts, 100_000)))
    assert_all_below(np.abs(run.params).max(1), np.inf, "maximum magnitude")
    assert_median_below(run.records[:, 5000:].max(1), 1e-4, "maximum late loss")


def test_full_batch_relu_regression_can_stop_at_any_late_step(make_optimizer):
    """Predicting the mean has a loss of 1."""
    x, y = data.load_table("diabetes")
    arrays = x, (y - y.mean()) / y.std()
    problem = make_mlp_problem(arrays, [10, 32, 1], batch_size=None)
    losses = compute_late_losses(make_optimizer, problem, 200)
    assert_median_below(losses.max(1), 0.5, "maximum late loss")


def compute_pinn_loss(params, _=None):
    """Solves u″ = −π²·sin(πx), u(±1) = 0. The loss of u = 0 is about 1."""
    points = jnp.linspace(-1, 1, 32)
    source = -(np.pi**2) * jnp.sin(np.pi * points)

    def predict_value(x):
        return apply_tanh_mlp(params, x[None])[0]

    residual = jax.vmap(jax.jacfwd(jax.jacfwd(predict_value)))(points) - source
    boundary = jax.vmap(predict_value)(jnp.array([-1.0, 1.0]))
    return (jnp.mean(residual**2) + jnp.sum(boundary**2)) / jnp.mean(source**2)


def test_pinn_can_stop_at_any_late_step(make_optimizer):
    """Adam at rate 0.01 meets both thresholds."""
    starts = stack_starts(lambda rng: init_mlp(rng, [1, 16, 16, 1]), 3)
    problem = Problem(compute_pinn_loss, starts, 3000)
    losses = compute_late_losses(make_optimizer, problem, 1500)
    assert_median_below(np.median(losses, 1), 1e-4, "median late loss")
    assert_median_below(losses.max(1), 1e-2, "maximum late loss")


def init_normalized_network(rng):
    norm = {"scale": np.ones(16), "bias": np.zeros(16)}
    return {"layers": init_mlp(rng, [64, 16, 10]), "norm": norm}


def apply_normalized_network(params, x):
    """Batch normalization makes the loss invariant to each hidden unit's scale."""

    def normalize_and_activate(hidden):
        hidden = jax.nn.standardize(hidden, axis=0)
        return jax.nn.relu(params["norm"]["scale"] * hidden + params["norm"]["bias"])

    return apply_mlp(params["layers"], x, normalize_and_activate)


@restrict_optimizers("ap_fogdl", "ap_fogdl_muon")
def test_long_run_of_normalized_network_keeps_improving(make_optimizer):
    """Compares step 20,000 with step 2,000."""
    arrays = load_noisy_digits()
    problem = Problem(
        make_loss_fn(arrays, apply_normalized_network),
        stack_starts(init_normalized_network, 3),
        sample_rows(len(arrays[0]), 20_000, start_count=3),
    )
    run = fit(make_optimizer, problem)
    early_params = run.checkpoints[2000 // CHUNK_LENGTH - 1]
    loss_ratios, norm_ratios = (
        evaluate_starts(fn, run.params) / evaluate_starts(fn, early_params)
        for fn in (problem.loss_fn, optax.tree.norm)
    )
    assert_median_below(loss_ratios, 1, "final loss ÷ early loss")
    assert_median_below(norm_ratios, 10, "final norm ÷ early norm")
