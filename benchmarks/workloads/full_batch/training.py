"""Full-batch runs that record the training loss at every step."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.problems.problem import Problem

SEED_COUNT = 3

# Maps the keyword argument `learning_rate`, which is traced, to the optimizer.
OptimizerFactory = Callable[..., optax.GradientTransformation]


class Curves(NamedTuple):
    """The losses by seed and step, from step 0; NaN is stored as infinity."""

    losses: np.ndarray
    seconds_per_step: float


def compile_runs(
    problem: Problem,
    run_seed: Callable[[optax.Params, tuple, Any], jax.Array],
    example: Any = 1.0,
) -> Callable[[Any], Curves]:
    """`run_seed` maps the initial parameters, the data and the rate to the losses.

    The rate is traced, and may be any tree like `example`.
    """
    initialize_params = jax.jit(
        lambda seed: problem.init(jax.random.split(jax.random.key(seed))[0])
    )
    starts = [initialize_params(seed) for seed in range(SEED_COUNT)]
    compiled = jax.jit(run_seed).lower(starts[0], problem.data, example).compile()

    def run_seeds(rate: float) -> Curves:
        losses, seconds = [], []
        for params in starts:
            start_time = time.perf_counter()
            losses.append(np.array(compiled(params, problem.data, rate), float))
            seconds.append(time.perf_counter() - start_time)
        return Curves(
            np.where(np.isnan(losses), np.inf, losses),
            float(np.median(seconds)) / (problem.steps + 1),
        )

    return run_seeds


def compile_optimizer(
    problem: Problem, create_optimizer: OptimizerFactory, example: Any = 1.0
) -> Callable[[Any], Curves]:
    """Returns a function from the learning rate to the curves of all seeds."""

    def run_seed(params: optax.Params, data: tuple, rate: jax.Array) -> jax.Array:
        optimizer = optax.with_extra_args_support(create_optimizer(learning_rate=rate))

        def run_step(carry: tuple, _: None) -> tuple[tuple, jax.Array]:
            params, state = carry
            loss, grads = jax.value_and_grad(problem.loss)(params, *data)
            updates, state = optimizer.update(grads, state, params, value=loss)
            return (optax.apply_updates(params, updates), state), loss

        carry = params, optimizer.init(params)
        return jax.lax.scan(run_step, carry, length=problem.steps + 1)[1]

    return compile_runs(problem, run_seed, example)


def run_lbfgs(problem: Problem) -> Curves:
    """Counts each gradient of the line search as a step; a loss is the best so far."""
    optimizer = optax.lbfgs()

    def run_seed(params: optax.Params, data: tuple, rate: jax.Array) -> jax.Array:
        def compute_loss(params: optax.Params) -> jax.Array:
            return problem.loss(params, *data)

        def run_iteration(carry: tuple) -> tuple:
            step, params, state, losses = carry
            value_and_grad = optax.value_and_grad_from_state(compute_loss)
            value, grad = value_and_grad(params, state=state)
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=compute_loss
            )
            return (
                step + optax.tree.get(state, "num_linesearch_steps"),
                optax.apply_updates(params, updates),
                state,
                losses.at[step].set(value),
            )

        carry = 0, params, optimizer.init(params), jnp.full(problem.steps + 1, jnp.inf)
        return jax.lax.while_loop(
            lambda carry: carry[0] <= problem.steps, run_iteration, carry
        )[-1]

    losses, seconds_per_step = compile_runs(problem, run_seed)(1.0)
    return Curves(np.minimum.accumulate(losses, axis=1), seconds_per_step)
