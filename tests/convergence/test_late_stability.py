"""Runs that must not spike or drift after they have converged."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks.problems import data
from benchmarks.problems.problem import (
    compute_cross_entropy,
    compute_squared_error,
    make_mlp,
    make_supervised_problem,
)
from tests.convergence.checks import assert_below, restrict_optimizers
from tests.convergence.networks import apply_mlp, evaluate_runs, init_mlp
from tests.convergence.supervised import (
    compute_loss,
    fit,
    init_params,
    make_digits_problem,
)
from tests.support.training import train


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def record_losses(make_optimizer, loss_fn, start, step_count):
    """Returns the final parameters and the loss after each full-batch step."""
    params, _, losses = train(
        make_optimizer(),
        start,
        lambda params, _: jax.grad(loss_fn)(params),
        step_count,
        record=lambda step: loss_fn(step.params),
    )
    return params, losses


def test_stays_at_optimum_of_interpolating_network(make_optimizer):
    model, arrays = make_mlp(16, 10, activation=nn.tanh), data.load_digits(300)
    problem = make_supervised_problem(model, compute_cross_entropy, arrays)
    loss_fn = functools.partial(compute_loss, problem)
    starts = [problem.init(jax.random.key(seed)) for seed in range(4)]
    runs = [record_losses(make_optimizer, loss_fn, x, 3000)[1] for x in starts]
    assert_below(np.array(runs)[:, 500:].max(), 1e-3, "maximum late loss")


@restrict_optimizers("ap_fogdl_adam", "ap_fogdl_muon")
@pytest.mark.parametrize("drop_steps", [1, 1000])
def test_stays_at_optimum_after_schedule_levels_off(make_optimizer, drop_steps):
    arrays = data.load_digits(300)
    problem = make_supervised_problem(make_mlp(32, 10), compute_cross_entropy, arrays)
    multiplier = np.interp(np.arange(4000), [100, 100 + drop_steps], [1, 0.3])
    losses = fit(
        make_optimizer, problem, 4000, multiplier=multiplier, record_loss=True
    ).records
    assert_below(np.max(losses[2000:]), 1e-3, "maximum late loss")


def test_separable_logistic_regression_stays_finite(make_optimizer):
    x = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
    x *= np.sign(x[:, :1])

    def compute_logistic_loss(params):
        return jax.nn.softplus(-x @ params).mean()

    params, losses = record_losses(
        make_optimizer, compute_logistic_loss, jnp.zeros(5), 100_000
    )
    assert np.isfinite(params).all(), f"The parameters are {params}"
    assert_below(np.max(losses[5000:]), 1e-4, "maximum late loss")


@pytest.mark.parametrize("weight_scale", [1.0, 0.01])
def test_fits_relu_network_on_exact_gradients(make_optimizer, weight_scale):
    """ReLU's discontinuous gradient shrinks secant rates. The least norm is 0.04."""
    x = np.random.default_rng(0).uniform(-2, 2, (128, 2))
    arrays = x, np.sin(2 * x[:, 0]) * np.cos(x[:, 1])
    problem = make_supervised_problem(make_mlp(32, 1), compute_squared_error, arrays)

    def compute_rescaled_loss(params):
        return compute_loss(problem, optax.tree.scale(1 / weight_scale, params))

    start = optax.tree.scale(weight_scale, init_params(problem))
    _, losses = record_losses(make_optimizer, compute_rescaled_loss, start, 1500)
    assert_below(np.median(losses[-100:]), 0.015, "median final loss")


def test_full_batch_relu_regression_can_stop_at_any_late_step(make_optimizer):
    """Predicting the mean has a loss of 1. Adam's maximum after step 200 is 0.31."""
    x, y = data.load_table("diabetes")
    y = (y - y.mean()) / y.std()

    def compute_regression_loss(params):
        return compute_squared_error(apply_mlp(params, x), y)

    starts = [init_mlp(seed, [10, 32, 1]) for seed in range(2)]
    runs = [
        record_losses(make_optimizer, compute_regression_loss, start, 1000)[1]
        for start in starts
    ]
    assert_below(np.array(runs)[:, 200:].max(), 0.5, "maximum late loss")


def compute_pinn_losses(make_optimizer):
    """Solves u″ = −π²·sin(πx), u(±1) = 0. The loss of u = 0 is about 1."""
    points = jnp.linspace(-1, 1, 32)
    source = -(np.pi**2) * jnp.sin(np.pi * points)

    def compute_residual_loss(params):
        def predict(x):
            return apply_mlp(params, x[None], jnp.tanh)[0]

        residual = jax.vmap(jax.jacfwd(jax.jacfwd(predict)))(points) - source
        boundary = jax.vmap(predict)(jnp.array([-1.0, 1.0]))
        return (jnp.mean(residual**2) + jnp.sum(boundary**2)) / jnp.mean(source**2)

    starts = [init_mlp(seed, [1, 16, 16, 1]) for seed in range(2)]
    runs = [
        record_losses(make_optimizer, compute_residual_loss, start, 3000)[1]
        for start in starts
    ]
    return np.array(runs)


def test_pinn_can_stop_at_any_late_step(make_optimizer):
    """Adam at rate 0.01 has a median of 4e-6 and a maximum of 5e-4."""
    losses = compute_pinn_losses(make_optimizer)[:, 1500:]
    assert_below(np.median(losses), 1e-4, "median late loss")
    assert_below(losses.max(), 1e-2, "maximum late loss")


@pytest.mark.parametrize("normalization", ["batch_norm", "layer_norm"])
def test_long_run_of_normalized_network_keeps_improving(make_optimizer, normalization):
    """Compares step 30,000 with step 2,000."""
    problem = make_digits_problem(normalization)

    def compute_sampled_loss(params, key, _):
        indices = jax.random.randint(key, (32,), 0, len(problem.data[0]))
        return problem.loss(params, *(array[indices] for array in problem.data))

    def compute_loss_and_norm(params):
        return jnp.stack([compute_loss(problem, params), optax.tree.norm(params)])

    losses, norms = evaluate_runs(
        make_optimizer(),
        [init_params(problem)],
        compute_sampled_loss,
        compute_loss_and_norm,
        30_000,
        15,
    )[0].T
    assert_below(losses[-1], losses[0], "final loss")
    assert_below(norms[-1], 10 * norms[0], "final parameter norm")
