"""Language models on the GNU Collaborative International Dictionary of English."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from examples.common import gpt

from ..data import GENERATED_VOCABULARY_SIZE, Arrays, DataSource
from ..workload import Problem
from .llama import Llama

TRANSFORMER_OPTIONS = {
    "quick": {
        "layer_count": 1,
        "width": 16,
        "head_count": 2,
        "context_length": 8,
        "vocabulary_size": GENERATED_VOCABULARY_SIZE,
    },
    "small": {"layer_count": 2, "width": 96, "head_count": 4, "context_length": 64},
    "large": {
        "layer_count": 8,
        "width": 1024,
        "head_count": 16,
        "context_length": 256,
        "dtype": jnp.bfloat16,
    },
}
BATCH_SIZES = {"quick": 8, "small": 16, "large": 32}


def create_problem(model: nn.Module, batch_size: int, source: DataSource) -> Problem:
    """`model` has a `context_length`, and maps token ids to next-token logits."""

    def compute_batch_loss(
        params: optax.Params, data: Arrays, key: jax.Array
    ) -> jax.Array:
        windows = gpt.sample_windows(model, data["train"], batch_size, key)
        return gpt.compute_loss(model, params, windows)

    return Problem(
        source.load_tokens(),
        lambda data, key: gpt.initialize_params(model, key),
        compute_batch_loss,
        lambda params, data: gpt.compute_validation_loss(
            model, params, data["validation"]
        ),
    )


def create_gpt_problem(
    size: str,
    source: DataSource,
    *,
    initialization: gpt.Initialization,
    batch_multiplier: int = 1,
) -> Problem:
    model = gpt.GPT(initialization=initialization, **TRANSFORMER_OPTIONS[size])
    return create_problem(model, batch_multiplier * BATCH_SIZES[size], source)


def create_llama_problem(size: str, source: DataSource) -> Problem:
    return create_problem(Llama(**TRANSFORMER_OPTIONS[size]), BATCH_SIZES[size], source)
