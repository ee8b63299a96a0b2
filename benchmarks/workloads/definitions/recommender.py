"""Click prediction from large user and item tables, on generated interactions.

Users and items have Zipf frequencies, so a few rows have a gradient in every batch and
most in almost none. A click's log-odds are the inner product of hidden factors, plus a
bias of the user and one of the item. Every batch is a new sample.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from ..data import Arrays, DataSource
from ..workload import Problem

HIDDEN_RANK = 8
INTERACTION_STD = 1.5
BIAS_STD = 0.5
MEAN_LOG_ODDS = -2.0
VALIDATION_BATCH_COUNT = 32


class Recommender(nn.Module):
    """Maps users and items to logits: a matrix factorization plus an MLP."""

    user_count: int
    item_count: int
    width: int

    @nn.compact
    def __call__(self, users: jax.Array, items: jax.Array) -> jax.Array:
        users = nn.Embed(self.user_count, self.width, name="user_embedding")(users)
        items = nn.Embed(self.item_count, self.width, name="item_embedding")(items)
        hidden = nn.relu(nn.Dense(self.width)(jnp.hstack([users, items])))
        return (users * items).sum(axis=-1) + nn.Dense(1, name="head")(hidden)[:, 0]


MODELS = {
    "quick": Recommender(64, 32, 8),
    "small": Recommender(100_000, 20_000, 16),
    "large": Recommender(1_000_000, 200_000, 32),
}
BATCH_SIZES = {"quick": 32, "small": 2048, "large": 16_384}


def generate_hidden_model(model: Recommender) -> Arrays:
    rng = np.random.default_rng(0)
    factor_std = (INTERACTION_STD**2 / HIDDEN_RANK) ** 0.25
    arrays = {}
    for name, count in [("user", model.user_count), ("item", model.item_count)]:
        arrays[f"{name}_factors"] = rng.normal(0, factor_std, (count, HIDDEN_RANK))
        arrays[f"{name}_biases"] = rng.normal(MEAN_LOG_ODDS / 2, BIAS_STD, count)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def sample_zipf(key: jax.Array, id_count: int, sample_count: int) -> jax.Array:
    """Returns ids below `id_count`; the probability of i is ∝ log(1 + 1 / (i + 1))."""
    ranks = (id_count + 1) ** jax.random.uniform(key, (sample_count,))
    return jnp.minimum(ranks.astype(jnp.int32), id_count) - 1


def create_problem(size: str, source: DataSource) -> Problem:
    model, batch_size = MODELS[size], BATCH_SIZES[size]

    def initialize_params(data: Arrays, key: jax.Array) -> optax.Params:
        ids = jnp.zeros(1, jnp.int32)
        return model.init(key, ids, ids)["params"]

    def compute_loss(
        params: optax.Params, data: Arrays, pair_count: int, key: jax.Array
    ) -> jax.Array:
        user_key, item_key, click_key = jax.random.split(key, 3)
        users = sample_zipf(user_key, model.user_count, pair_count)
        items = sample_zipf(item_key, model.item_count, pair_count)
        log_odds = (
            (data["user_factors"][users] * data["item_factors"][items]).sum(axis=-1)
            + data["user_biases"][users]
            + data["item_biases"][items]
        )
        clicks = jax.random.bernoulli(click_key, nn.sigmoid(log_odds))
        logits = model.apply({"params": params}, users, items)
        return optax.sigmoid_binary_cross_entropy(logits, clicks).mean()

    return Problem(
        generate_hidden_model(model),
        initialize_params,
        lambda params, data, key: compute_loss(params, data, batch_size, key),
        lambda params, data: compute_loss(
            params, data, VALIDATION_BATCH_COUNT * batch_size, jax.random.key(0)
        ),
    )
