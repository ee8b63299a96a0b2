"""A Llama-style decoder: RMSNorm, rotary positions, a gated MLP and a fused QKV."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from examples.common import gpt

INITIALIZER = nn.initializers.normal(0.02)
ROTARY_BASE = 10_000


def apply_rotary_positions(heads: jax.Array) -> jax.Array:
    """Rotates pairs of features of `heads` (batch, position, head, feature)."""
    pair_count = heads.shape[-1] // 2
    frequencies = ROTARY_BASE ** -(jnp.arange(pair_count) / pair_count)
    angles = jnp.outer(jnp.arange(heads.shape[1]), frequencies)[None, :, None]
    cos, sin = jnp.cos(angles).astype(heads.dtype), jnp.sin(angles).astype(heads.dtype)
    real, imag = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([real * cos - imag * sin, real * sin + imag * cos], axis=-1)


class LlamaBlock(nn.Module):
    """Causal self-attention and a SwiGLU MLP, each after an RMSNorm."""

    head_count: int
    dtype: Any

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        width = hidden.shape[-1]
        dense = functools.partial(
            nn.Dense, use_bias=False, kernel_init=INITIALIZER, dtype=self.dtype
        )
        fused = dense(3 * width, name="qkv")(nn.RMSNorm(dtype=self.dtype)(hidden))
        heads = fused.reshape(*hidden.shape[:2], 3 * self.head_count, -1)
        query, key, value = jnp.split(heads, 3, axis=2)
        attended = jax.nn.dot_product_attention(
            apply_rotary_positions(query),
            apply_rotary_positions(key),
            value,
            is_causal=True,
        )
        hidden += dense(width, name="out")(attended.reshape(hidden.shape))

        # Three matrices of this width have the size of two of 4 * width.
        mlp_width = 8 * (width // 3)
        normalized = nn.RMSNorm(dtype=self.dtype)(hidden)
        gate = nn.silu(dense(mlp_width, name="gate")(normalized))
        expanded = gate * dense(mlp_width, name="up")(normalized)
        return hidden + dense(width, name="down")(expanded)


class Llama(nn.Module):
    """Maps token ids to the logits of each next token; the fields are `gpt.GPT`'s."""

    layer_count: int = 2
    width: int = 96
    head_count: int = 4
    context_length: int = 64
    vocabulary_size: int = gpt.VOCABULARY_SIZE
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        hidden = nn.Embed(
            self.vocabulary_size,
            self.width,
            embedding_init=INITIALIZER,
            dtype=self.dtype,
            name="token_embedding",
        )(tokens)
        for _ in range(self.layer_count):
            hidden = LlamaBlock(self.head_count, self.dtype)(hidden)
        return nn.Dense(
            self.vocabulary_size,
            use_bias=False,
            kernel_init=INITIALIZER,
            dtype=self.dtype,
            name="head",
        )(nn.RMSNorm(dtype=self.dtype)(hidden))
