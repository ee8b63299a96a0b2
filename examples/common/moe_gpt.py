"""A GPT in Flax Linen whose scanned layers each have a mixture of experts."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding

from . import gpt

EXPERT_COUNT = 8
ACTIVE_EXPERT_COUNT = 2
STACK_OPTIONS = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


class Expert(nn.Module):
    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        width = hidden.shape[-1]
        up = nn.Dense(width, kernel_init=gpt.GPT2_INITIALIZER, name="up")
        down = nn.Dense(width, kernel_init=nn.initializers.zeros, name="down")
        return down(nn.gelu(up(hidden)))


class MixtureOfExperts(nn.Module):
    """Routes each token to its best experts. For brevity, every expert is evaluated."""

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        logits = nn.Dense(EXPERT_COUNT, use_bias=False, name="router")(hidden)
        threshold = jnp.sort(jax.lax.stop_gradient(logits))[..., -ACTIVE_EXPERT_COUNT]
        weights = nn.softmax(logits, where=logits >= threshold[..., None])
        experts = nn.vmap(Expert, in_axes=None, axis_size=EXPERT_COUNT, **STACK_OPTIONS)
        return jnp.einsum("bte,ebtw->btw", weights, experts(name="experts")(hidden))


class Layer(nn.Module):
    head_count: int

    @nn.compact
    def __call__(self, hidden: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        attention = nn.MultiHeadDotProductAttention(
            self.head_count,
            kernel_init=gpt.GPT2_INITIALIZER,
            out_kernel_init=nn.initializers.zeros,
            use_bias=False,
            name="attention",
        )
        hidden += attention(nn.RMSNorm()(hidden), mask=mask)
        return hidden + MixtureOfExperts(name="mixture")(nn.RMSNorm()(hidden)), None


class MixtureGPT(gpt.GPT):
    """Has the sizes of `gpt.GPT`, and always its "gpt2" initialization and float32."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        options = {"features": self.width, "embedding_init": gpt.GPT2_INITIALIZER}
        embedding = nn.Embed(self.vocabulary_size, name="token_embedding", **options)
        position_embedding = nn.Embed(
            self.context_length, name="position_embedding", **options
        )
        positions = jnp.arange(tokens.shape[-1])[None]
        hidden = embedding(tokens) + position_embedding(positions)
        layers = nn.scan(
            Layer, in_axes=nn.broadcast, length=self.layer_count, **STACK_OPTIONS
        )
        mask = nn.make_causal_mask(positions)
        hidden, _ = layers(self.head_count, name="layers")(hidden, mask)
        return embedding.attend(nn.RMSNorm()(hidden))


def shard_params(params: optax.Params, mesh: Mesh) -> optax.Params:
    """Splits the experts between the devices, and other leaves along their width."""

    def shard_leaf(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        if "experts" in jax.tree_util.keystr(path):
            axis = 1  # The first axis indexes the layers.
        else:
            axis = leaf.shape.index(params["token_embedding"]["embedding"].shape[1])
        spec = jax.P(*[None] * axis, mesh.axis_names)
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map_with_path(shard_leaf, params)
