"""A language model of gated causal convolutions, with no attention."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from examples.common import gpt

from ..data import GENERATED_VOCABULARY_SIZE, DataSource
from ..workload import Problem
from . import language

WINDOW_LENGTH = 3
DILATIONS = (1, 2, 4, 8)


class CausalConv(nn.Module):
    """`nn.Conv` with causal padding and no bias, as one matrix product."""

    features: int
    dilation: int

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        _, length, width = inputs.shape
        shape = WINDOW_LENGTH, width, self.features
        kernel = self.param("kernel", nn.linear.default_kernel_init, shape)
        offsets = range(0, WINDOW_LENGTH * self.dilation, self.dilation)
        padded = jnp.pad(inputs, [(0, 0), (offsets[-1], 0), (0, 0)])
        windows = [padded[:, offset : offset + length] for offset in offsets]
        return jnp.concatenate(windows, axis=-1) @ kernel.reshape(-1, self.features)


class GatedConvolutionNetwork(nn.Module):
    """Maps token ids to the logits of each next token."""

    layer_count: int
    width: int
    context_length: int
    vocabulary_size: int = gpt.VOCABULARY_SIZE

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embedding = nn.Embed(self.vocabulary_size, self.width, name="token_embedding")
        hidden = embedding(tokens)
        for index in range(self.layer_count):
            conv = CausalConv(2 * self.width, DILATIONS[index % len(DILATIONS)])
            hidden += nn.glu(conv(nn.LayerNorm()(hidden)))
        return nn.Dense(self.vocabulary_size, name="head")(nn.LayerNorm()(hidden))


MODELS = {
    "quick": GatedConvolutionNetwork(1, 8, 8, GENERATED_VOCABULARY_SIZE),
    "small": GatedConvolutionNetwork(4, 64, 32),
    "large": GatedConvolutionNetwork(8, 256, 64),
}
BATCH_SIZES = {"quick": 8, "small": 16, "large": 16}


def create_problem(size: str, source: DataSource) -> Problem:
    return language.create_problem(MODELS[size], BATCH_SIZES[size], source)
