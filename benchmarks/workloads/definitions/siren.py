"""A SIREN that maps the coordinates of a photograph to its colors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from ..data import Arrays, DataSource
from ..workload import Problem

FREQUENCY = 30.0
VALIDATION_FRACTION = 0.1


class Siren(nn.Module):
    """An MLP of sines with the initialization of Sitzmann et al. (2020)."""

    layer_count: int
    width: int

    @nn.compact
    def __call__(self, coordinates: jax.Array) -> jax.Array:
        def create_layer(width: int, limit: float, name: str | None = None) -> nn.Dense:
            def initialize(key: jax.Array, shape: tuple, dtype: jnp.dtype) -> jax.Array:
                return jax.random.uniform(key, shape, dtype, -limit, limit)

            return nn.Dense(width, kernel_init=initialize, name=name)

        input_limit = 1 / coordinates.shape[-1]
        hidden_limit = (6 / self.width) ** 0.5 / FREQUENCY
        input_layer = create_layer(self.width, input_limit, "input_embedding")
        hidden = jnp.sin(FREQUENCY * input_layer(coordinates))
        for _ in range(self.layer_count - 1):
            hidden = jnp.sin(FREQUENCY * create_layer(self.width, hidden_limit)(hidden))
        return create_layer(3, hidden_limit, "head")(hidden)


MODELS = {"quick": Siren(2, 8), "small": Siren(4, 96), "large": Siren(5, 256)}
BATCH_SIZES = {"quick": 32, "small": 1024, "large": 16_384}


def split_pixels(image: np.ndarray) -> Arrays:
    """Returns rows of two coordinates and three colors, each in [−1, 1]."""
    axes = (np.linspace(-1, 1, length) for length in image.shape[:2])
    rows = np.dstack([*np.meshgrid(*axes, indexing="ij"), image / 127.5 - 1])
    rows = np.random.default_rng(0).permutation(rows.reshape(-1, 5).astype(np.float32))
    validation_count = int(VALIDATION_FRACTION * len(rows))
    return {"validation": rows[:validation_count], "train": rows[validation_count:]}


def create_problem(size: str, source: DataSource) -> Problem:
    model = MODELS[size]

    def compute_loss(params: optax.Params, rows: jax.Array) -> jax.Array:
        colors = model.apply({"params": params}, rows[:, :2])
        return optax.squared_error(colors, rows[:, 2:]).mean()

    return Problem(
        split_pixels(source.load_photograph()),
        lambda data, key: model.init(key, data["train"][:1, :2])["params"],
        lambda params, data, key: compute_loss(
            params, jax.random.choice(key, data["train"], (BATCH_SIZES[size],))
        ),
        lambda params, data: compute_loss(params, data["validation"]),
    )
