"""The training loop of the fine-tuning example."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from .fine_tuning_problems import Problem

LOG_INTERVAL = 10

# Takes the initial parameters and scalar hyperparameters. It is called under jit, so
# that all hyperparameter values share one program and a terminal is not a constant.
OptimizerFactory = Callable[..., optax.GradientTransformation]


def sample_batch_indices(
    row_count: int, step_count: int, batch_size: int, seed: int
) -> np.ndarray:
    """Returns the row indices of each step's batch, reshuffling in each epoch."""
    rng = np.random.default_rng(seed)
    index_count = step_count * batch_size
    epochs = [rng.permutation(row_count) for _ in range(0, index_count, row_count)]
    return np.concatenate(epochs)[:index_count].reshape(step_count, batch_size)


class Trainer:
    """Fine-tunes copies of one model, compiling one step per optimizer factory."""

    def __init__(self, problem: Problem, step_count: int) -> None:
        self.problem = problem
        self.step_count = step_count
        self.graph, _, self.frozen = problem.split_model(rngs=nnx.Rngs(0))

    def initialize_params(self, seed: int) -> nnx.State:
        """Returns the trainable parameters; `seed` sets those that are new."""
        return self.problem.split_model(rngs=nnx.Rngs(seed))[1]

    def fine_tune(
        self,
        initial_params: nnx.State,
        build_optimizer: OptimizerFactory,
        hyperparameters: dict[str, float],
        seed: int,
        description: str,
    ) -> nnx.State:
        """Returns the trained parameters; `seed` sets the order of the batches."""
        arrays = self.problem.train_arrays
        params = jax.tree.map(jnp.copy, initial_params)
        state = build_optimizer(initial_params, **hyperparameters).init(params)
        batches = sample_batch_indices(
            len(arrays[0]), self.step_count, self.problem.batch_size, seed
        )
        progress = tqdm(batches, desc=description, unit="step")
        for step, indices in enumerate(progress):
            params, state, loss = self._run_step(
                build_optimizer,
                hyperparameters,
                initial_params,
                self.frozen,
                params,
                state,
                [array[indices] for array in arrays],
            )
            if step % LOG_INTERVAL == 0:
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
        return params

    def compute_metric(self, params: nnx.State) -> float:
        arrays = self.problem.validation_arrays
        return float(self._evaluate_model(params, self.frozen, arrays))

    @functools.partial(
        jax.jit, static_argnums=(0, 1), donate_argnames=("params", "state")
    )
    def _run_step(
        self,
        build_optimizer: OptimizerFactory,
        hyperparameters: dict[str, float],
        initial_params: nnx.State,
        frozen: nnx.State,
        params: nnx.State,
        state: optax.OptState,
        batch: list[jax.Array],
    ) -> tuple[nnx.State, optax.OptState, jax.Array]:
        def compute_loss(params: nnx.State) -> jax.Array:
            model = nnx.merge(self.graph, params, frozen)
            return self.problem.compute_loss(model, *batch)

        loss, grads = jax.value_and_grad(compute_loss)(params)
        optimizer = build_optimizer(initial_params, **hyperparameters)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    @functools.partial(jax.jit, static_argnums=0)
    def _evaluate_model(
        self, params: nnx.State, frozen: nnx.State, arrays: tuple[jax.Array, ...]
    ) -> jax.Array:
        model = nnx.merge(self.graph, params, frozen)
        return self.problem.compute_metric(model, *arrays)
