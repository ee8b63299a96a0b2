"""A training problem with several starts, and the compiled program that runs it.

Factories and loss functions are `jax.tree_util.Partial` objects, whose bound arguments
are traced. Runs with the same functions and shapes therefore share one program,
whatever their data, rates, schedules and step counts.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from tests.support.training import train

START_COUNT = 5
CHUNK_LENGTH = 50
MAX_SCHEDULE_LENGTH = 5000


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A loss, its starts and its batches.

    Attributes:
        loss_fn: Maps `(params, batch)` to the loss.
        starts: The initial parameters, stacked on the first axis.
        batches: Arrays with the leading axes (start, step), or the step count of a run
            whose `batch` is `None`. The step count is a multiple of `CHUNK_LENGTH`.
        metric_fn: Maps `params` to the judged value. The default is `loss_fn(params)`.
        record_fn: Maps `params` to the array to record after each step.
        multiplier: The `learning_rate`. If it has a step axis, its last value persists.
        loss_scale: A factor on the loss, which may have a step axis.
        shrink_factor: A factor on the parameters after each step.
        bounds: The limits to which the parameters are then clipped.
    """

    loss_fn: Callable
    starts: Any
    batches: Any
    metric_fn: Callable | None = None
    record_fn: Callable | None = None
    multiplier: Any = 1.0
    loss_scale: Any = 1.0
    shrink_factor: float = 1.0
    bounds: tuple[float, float] = (-np.inf, np.inf)

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def compute_metrics(self, params):
        """Returns the metric of each start's `params`."""
        return evaluate_starts(self.metric_fn or self.loss_fn, params)


class Run(NamedTuple):
    """The results of `fit`. Each array's first axis is the start.

    `checkpoints` lists the parameters after every `CHUNK_LENGTH` steps.
    """

    params: Any
    state: Any
    records: Any
    checkpoints: list


def stack_starts(init_fn, start_count=START_COUNT):
    """Stacks `init_fn(rng)`, in float32, over one NumPy generator per start."""
    starts = [init_fn(np.random.default_rng([1, i])) for i in range(start_count)]
    return jax.tree.map(lambda *leaves: np.float32(leaves), *starts)


def make_linear_decay(step_count):
    return np.linspace(1, 0, step_count, endpoint=False)


def _as_pytree(fn):
    return fn if fn is None or isinstance(fn, Partial) else Partial(fn)


@jax.jit
def _evaluate_starts(metric_fn, params):
    return jax.vmap(metric_fn)(params)


def evaluate_starts(metric_fn, params):
    return np.array(_evaluate_starts(_as_pytree(metric_fn), params))


def _apply_schedule(make_optimizer, multipliers):
    def get_multiplier(count):
        return jnp.take(multipliers, count, mode="clip")

    return optax.with_extra_args_support(make_optimizer(learning_rate=get_multiplier))


@jax.jit
def _init_states(make_optimizer, multipliers, starts):
    return jax.vmap(_apply_schedule(make_optimizer, multipliers).init)(starts)


@jax.jit
def _run_chunk(settings, params, state, inputs):
    make_optimizer, multipliers, loss_fn, record_fn, shrink_factor, bounds = settings

    def compute_scaled_loss(params, step_input):
        batch, loss_scale = step_input
        return loss_scale * loss_fn(params, batch)

    def edit_leaf(leaf):
        return jnp.clip(shrink_factor * leaf, *bounds).astype(leaf.dtype)

    def run_start(params, state, inputs):
        return train(
            _apply_schedule(make_optimizer, multipliers),
            params,
            jax.value_and_grad(compute_scaled_loss),
            inputs,
            state=state,
            has_value=True,
            edit=lambda params: jax.tree.map(edit_leaf, params),
            record=record_fn and (lambda step: record_fn(step.params)),
        )

    return jax.vmap(run_start)(params, state, inputs)


def _split_into_chunks(problem):
    """Yields the batches and the loss scales of every `CHUNK_LENGTH` steps."""
    if isinstance(problem.batches, int):
        batches, step_count = None, problem.batches
    else:
        batches = problem.batches
        step_count = jax.tree.leaves(batches)[0].shape[1]
    if step_count % CHUNK_LENGTH:
        raise ValueError(f"{step_count=} is not a multiple of {CHUNK_LENGTH=}")
    shape = len(jax.tree.leaves(problem.starts)[0]), step_count
    inputs = batches, np.broadcast_to(np.float32(problem.loss_scale), shape)
    for end in range(CHUNK_LENGTH, step_count + 1, CHUNK_LENGTH):
        yield jax.tree.map(lambda x, end=end: x[:, end - CHUNK_LENGTH : end], inputs)


def fit(make_optimizer, problem, state=None):
    """Returns the `Run` from all starts. `state` resumes an earlier run."""
    multipliers = np.atleast_1d(np.float32(problem.multiplier))
    padding = 0, MAX_SCHEDULE_LENGTH - len(multipliers)
    multipliers = np.pad(multipliers, padding, mode="edge")
    functions = _as_pytree(problem.loss_fn), _as_pytree(problem.record_fn)
    edits = np.float32(problem.shrink_factor), np.float32(problem.bounds)
    settings = jax.device_put((make_optimizer, multipliers, *functions, *edits))

    params, records, checkpoints = jax.device_put(problem.starts), [], []
    if state is None:
        state = _init_states(*settings[:2], params)
    for inputs in _split_into_chunks(problem):
        params, state, chunk_records = _run_chunk(settings, params, state, inputs)
        records.append(chunk_records)
        checkpoints.append(params)
    records = jax.tree.map(lambda *chunks: np.concatenate(chunks, 1), *records)
    return Run(params, state, records, checkpoints)


def compute_final_metrics(make_optimizer, problem):
    """Returns each start's metric after training."""
    return problem.compute_metrics(fit(make_optimizer, problem).params)


def compute_late_metrics(make_optimizer, problem, first_step):
    """Returns the metrics after `first_step`, with the axes (start, checkpoint)."""
    checkpoints = fit(make_optimizer, problem).checkpoints[first_step // CHUNK_LENGTH :]
    return np.stack([problem.compute_metrics(params) for params in checkpoints], 1)
