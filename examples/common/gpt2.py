"""GPT-2 in Flax NNX that loads Hugging Face checkpoints. It has no dropout."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from flax import nnx

from . import checkpoints

DISTILGPT2 = checkpoints.Checkpoint(
    "distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa"
)
VALIDATION_BATCH_SIZE = 16

# The values of `config.json` that `GPT2` implements.
REQUIRED_VALUES = {"model_type": "gpt2"}
DEFAULT_VALUES = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
CHECKPOINT_NAMES = {
    "token_embedding": "wte",
    "position_embedding": "wpe",
    "layers": "h",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "intermediate": "mlp.c_fc",
    "output": "mlp.c_proj",
    "final_norm": "ln_f",
}


@dataclasses.dataclass(frozen=True)
class GPT2Config:
    """The hyperparameters of the model, named as in `config.json`."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float


class GPT2Layer(nnx.Module):
    """Causal self-attention and an MLP, each after a LayerNorm."""

    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        width, epsilon = config.n_embd, config.layer_norm_epsilon
        self.head_count = config.n_head
        self.attention_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.attention_output = nnx.Linear(width, width, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.intermediate = nnx.Linear(width, 4 * width, rngs=rngs)
        self.output = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        fused = self.qkv(self.attention_norm(hidden))
        heads = fused.reshape(*hidden.shape[:-1], 3 * self.head_count, -1)
        attended = jax.nn.dot_product_attention(
            *jnp.split(heads, 3, axis=-2), is_causal=True
        )
        hidden += self.attention_output(attended.reshape(hidden.shape))
        expanded = self.intermediate(self.mlp_norm(hidden))
        return hidden + self.output(jax.nn.gelu(expanded, approximate=True))


class GPT2(nnx.Module):
    """Maps token ids to the logits of each next token."""

    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        width, epsilon = config.n_embd, config.layer_norm_epsilon
        self.config = config
        self.token_embedding = nnx.Embed(config.vocab_size, width, rngs=rngs)
        self.position_embedding = nnx.Embed(config.n_positions, width, rngs=rngs)
        self.layers = nnx.List(
            [GPT2Layer(config, rngs=rngs) for _ in range(config.n_layer)]
        )
        self.final_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        hidden = self.token_embedding(token_ids)
        hidden += self.position_embedding.embedding[: token_ids.shape[-1]]
        for layer in self.layers:
            hidden = layer(hidden)
        return self.token_embedding.attend(self.final_norm(hidden))


def split_trainable(
    pretrained: GPT2, *, lora_rank: int | None, rngs: nnx.Rngs
) -> tuple[nnx.GraphDef, nnx.State, nnx.State]:
    """Returns the graph, the trainable and the frozen parameters of a copy.

    With `lora_rank`, each fused QKV projection gets a low-rank adapter, and only the
    adapters are trainable; without, nothing is frozen.
    """
    model, width = nnx.clone(pretrained), pretrained.config.n_embd
    if lora_rank is None:
        return nnx.split(model, nnx.Param, ...)
    for layer in model.layers:
        layer.qkv = nnx.LoRA(
            width, lora_rank, 3 * width, base_module=layer.qkv, rngs=rngs
        )
    return nnx.split(model, nnx.LoRAParam, ...)


def split_windows(tokens: np.ndarray, context_length: int) -> np.ndarray:
    """Returns consecutive rows of `context_length` + 1 tokens, less the remainder."""
    row_count = len(tokens) // (context_length + 1)
    return tokens[: row_count * (context_length + 1)].reshape(-1, context_length + 1)


def compute_loss(model: GPT2, windows: jax.Array) -> jax.Array:
    """Returns the mean cross-entropy of each token given those before it."""
    windows = windows.astype(jnp.int32)
    logits, labels = model(windows[..., :-1]), windows[..., 1:]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def compute_validation_loss(model: GPT2, windows: jax.Array) -> jax.Array:
    """Equals `compute_loss`, but holds the logits of only one batch at a time."""
    losses = jax.lax.map(
        lambda window: compute_loss(model, window),
        windows,
        batch_size=VALIDATION_BATCH_SIZE,
    )
    return losses.mean()


def load_model(model_directory: Path) -> GPT2:
    """Loads a `GPT2Model` or `GPT2LMHeadModel` checkpoint as float32."""
    config = checkpoints.read_config(
        model_directory, GPT2Config, REQUIRED_VALUES, DEFAULT_VALUES
    )
    return checkpoints.load_module(
        model_directory,
        lambda: GPT2(config, rngs=nnx.Rngs(0)),
        CHECKPOINT_NAMES,
        name_prefix="transformer.",
    )


def encode_text(model_directory: Path, text: str) -> np.ndarray:
    """Returns the token ids of `text` under the checkpoint's tokenizer."""
    path = checkpoints.find_model_file(model_directory, checkpoints.TOKENIZER_FILE)
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.padding = tokenizer.truncation = None
    return np.array(tokenizer.compile().encode(text).ids, np.int32)
