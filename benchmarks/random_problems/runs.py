"""Trains an optimizer on all problems of a seed, and compares it with a baseline."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from . import problems
from .problems import FAMILIES, MAX_BATCH_SIZE, ROW_COUNT, Family, Problem, Settings

# Maps a schedule with a peak of 1, and an argument that is traced, to an optimizer.
OptimizerFactory = Callable[[optax.Schedule, Any], optax.GradientTransformation]

# Each family has one group of problems for each entry.
STEP_COUNTS = (100, 100, 300, 300, 1000, 1000, 1000, 3000, 3000, 20_000)
GROUP_SIZE = 3
EVALUATION_COUNT = 3
TEST_ROW_COUNT = 512
WARM_START_STEP_COUNT = 1000
WARM_START_RATE = 0.02
ROW_STRIDE = 9973  # A prime, so that consecutive batches are unrelated.
RATE_EXPONENTS = {"adam": np.arange(-4, 1, 0.5), "sgd": np.arange(-7, 1.1, 0.5)}
FAILURE_MARGIN, SEVERE_MARGIN = 0.1, 0.3
REPORT_SEED = 100  # The constants were chosen on seed 0.
CACHE_DIRECTORY = Path("results/random_problems")


class Group(NamedTuple):
    """Problems that run together under `jax.vmap`."""

    family: Family
    step_count: int
    settings: list[Settings]
    arrays: Problem


class Summary(NamedTuple):
    """`error_ratio` is the geometric mean of the error over the baseline's."""

    failure_count: int
    severe_count: int
    error_ratio: float

    def __str__(self) -> str:
        return f"{self.failure_count} ({self.severe_count}), {self.error_ratio:.2f}"


def _train(
    make_optimizer: OptimizerFactory,
    family: Family,
    problem: Problem,
    step_count: jax.Array,
    argument: Any,
) -> tuple[Any, jax.Array]:
    """Returns the final parameters, and the mean error over the run's last tenth."""

    def schedule(count: jax.Array) -> jax.Array:
        fraction = count / step_count
        cosine = jnp.minimum(20 * fraction, 0.5 + 0.5 * jnp.cos(jnp.pi * fraction))
        values = [1.0, 1 - fraction, cosine, jax.lax.rsqrt(1 + count / 10)]
        return jnp.array(values)[problem.schedule_index]

    def select_rows(array: jax.Array, start: ArrayLike, count: int) -> jax.Array:
        fixed_rows = array[np.arange(count) % MAX_BATCH_SIZE]
        rows = jax.lax.dynamic_slice_in_dim(array, start, count)
        return jnp.where(problem.is_full_batch, fixed_rows, rows)

    def compute_batch_loss(params: Any, step: jax.Array) -> jax.Array:
        start = step * ROW_STRIDE % (ROW_COUNT - MAX_BATCH_SIZE)
        inputs = select_rows(problem.inputs, start, MAX_BATCH_SIZE)
        targets = select_rows(problem.targets, start, MAX_BATCH_SIZE)
        outputs = problems.apply_model(family, params, inputs)
        losses = problems.compute_losses(family, outputs, targets)
        scale = jnp.where(step == step_count // 3, problem.outlier_scale, 1)
        return scale * losses.mean(where=np.arange(MAX_BATCH_SIZE) < problem.batch_size)

    def run_step(step: jax.Array, carry: tuple) -> tuple:
        params, state = carry
        value, grads = jax.value_and_grad(compute_batch_loss)(params, step)
        updates, state = optimizer.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    def run_interval(carry: tuple, limits: jax.Array) -> tuple[tuple, jax.Array]:
        carry = jax.lax.fori_loop(limits[0], limits[1], run_step, carry)
        inputs = select_rows(problem.inputs, 0, TEST_ROW_COUNT)
        best_outputs = select_rows(problem.best_outputs, 0, TEST_ROW_COUNT)
        outputs = problems.apply_model(family, carry[0], inputs)
        return carry, problems.compute_error(family, outputs, best_outputs)

    optimizer = optax.with_extra_args_support(make_optimizer(schedule, argument))
    spacing = step_count // (10 * EVALUATION_COUNT)
    ends = step_count - spacing * np.arange(EVALUATION_COUNT)[::-1]
    intervals = jnp.stack([jnp.append(0, ends[:-1]), ends], axis=1)
    carry = problem.params, optimizer.init(problem.params)
    (params, _), errors = jax.lax.scan(run_interval, carry, intervals)
    return params, jnp.nan_to_num(errors.mean(), nan=jnp.inf, posinf=jnp.inf)


@functools.cache
def _compile_family(make_optimizer: OptimizerFactory, family: Family) -> Callable:
    train = functools.partial(_train, make_optimizer, family)
    return jax.jit(jax.vmap(train, (0, None, None)))


@functools.cache
def _get_baseline_factory(name: str) -> OptimizerFactory:
    return lambda schedule, rate: getattr(optax, name)(lambda t: rate * schedule(t))


def _sample_group(rng: np.random.Generator, family: Family, step_count: int) -> Group:
    settings = [problems.sample_settings(rng, family) for _ in range(GROUP_SIZE)]
    rows = (problems.sample_problem(rng, family, row) for row in settings)
    arrays = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    source = arrays._replace(
        targets=arrays.source_targets,
        outlier_scale=np.ones_like(arrays.outlier_scale),
        schedule_index=np.full_like(
            arrays.schedule_index, problems.SCHEDULES.index("linear")
        ),
    )
    train = _compile_family(_get_baseline_factory("adam"), family)
    trained, _ = train(source, WARM_START_STEP_COUNT, np.float32(WARM_START_RATE))
    is_warm = [row.is_warm_start for row in settings]
    params = jax.tree.map(
        lambda warm, cold: np.where(is_warm, warm.T, cold.T).T, trained, arrays.params
    )
    arrays = jax.device_put(arrays._replace(params=params))
    return Group(family, step_count, settings, arrays)


@functools.cache
def sample_groups(seed: int) -> list[Group]:
    rng = np.random.default_rng(seed)
    return [
        _sample_group(rng, family, step_count)
        for family in FAMILIES
        for step_count in STEP_COUNTS
    ]


def compute_errors(
    make_optimizer: OptimizerFactory, groups: list[Group], argument: Any = None
) -> np.ndarray:
    """Returns each problem's error: 0 at the least loss, and 1 at a constant's."""
    return np.concatenate(
        [
            _compile_family(make_optimizer, family)(arrays, step_count, argument)[1]
            for family, step_count, _, arrays in groups
        ]
    )


def compute_baseline_errors(name: str, groups: list[Group]) -> np.ndarray:
    """Returns the error of `optax.adam` or `optax.sgd` at each problem's best rate."""
    factory, rates = _get_baseline_factory(name), np.float32(10 ** RATE_EXPONENTS[name])
    return np.min([compute_errors(factory, groups, rate) for rate in rates], axis=0)


def load_baseline_errors(
    name: str, seed: int, cache_directory: Path = CACHE_DIRECTORY
) -> np.ndarray:
    """Delete `cache_directory` after changing the problems."""
    path = cache_directory / f"{name}_{seed}.npy"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(path, compute_baseline_errors(name, sample_groups(seed)))
    return np.load(path)


def summarize_errors(errors: np.ndarray, baseline: np.ndarray) -> Summary:
    # The limits keep one exact fit or one divergence from dominating the mean.
    ratios = (np.minimum(errors, 10) + 1e-3) / (np.minimum(baseline, 10) + 1e-3)
    return Summary(
        int(np.sum(errors > baseline + FAILURE_MARGIN)),
        int(np.sum(errors > baseline + SEVERE_MARGIN)),
        float(np.exp(np.log(ratios).mean())),
    )
