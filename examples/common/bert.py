"""A BERT encoder in Flax NNX that loads Hugging Face checkpoints. It has no dropout."""

import dataclasses
from pathlib import Path

import jax
import optax
from flax import nnx

from . import checkpoints

MINILM = checkpoints.Checkpoint(
    "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
)

# The values of `config.json` that `BertEncoder` implements.
REQUIRED_VALUES = {"model_type": "bert", "hidden_act": "gelu"}
DEFAULT_VALUES = {"position_embedding_type": "absolute"}
# The checkpoint's name for each attribute of the modules below, where they differ.
CHECKPOINT_NAMES = {
    "word_embeddings": "embeddings.word_embeddings",
    "position_embeddings": "embeddings.position_embeddings",
    "token_type_embeddings": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "intermediate": "intermediate.dense",
    "output": "output.dense",
    "output_norm": "output.LayerNorm",
}


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """The hyperparameters of the encoder, named as in `config.json`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    type_vocab_size: int
    layer_norm_eps: float
    pad_token_id: int


class BertLayer(nnx.Module):
    """A transformer layer with normalization after each residual connection."""

    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        width, epsilon = config.hidden_size, config.layer_norm_eps
        self.head_count = config.num_attention_heads
        self.query = nnx.Linear(width, width, rngs=rngs)
        self.key = nnx.Linear(width, width, rngs=rngs)
        self.value = nnx.Linear(width, width, rngs=rngs)
        self.attention_output = nnx.Linear(width, width, rngs=rngs)
        self.attention_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.intermediate = nnx.Linear(width, config.intermediate_size, rngs=rngs)
        self.output = nnx.Linear(config.intermediate_size, width, rngs=rngs)
        self.output_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)

    def __call__(self, hidden: jax.Array, token_mask: jax.Array) -> jax.Array:
        query, key, value = (
            projection(hidden).reshape(*hidden.shape[:-1], self.head_count, -1)
            for projection in (self.query, self.key, self.value)
        )
        attended = jax.nn.dot_product_attention(
            query, key, value, mask=token_mask[..., None, None, :]
        ).reshape(hidden.shape)
        hidden = self.attention_norm(hidden + self.attention_output(attended))
        expanded = jax.nn.gelu(self.intermediate(hidden), approximate=False)
        return self.output_norm(hidden + self.output(expanded))


class BertEncoder(nnx.Module):
    """Maps padded token ids to the mean of their last hidden states."""

    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        self.config = config
        self.word_embeddings = nnx.Embed(config.vocab_size, width, rngs=rngs)
        self.position_embeddings = nnx.Embed(
            config.max_position_embeddings, width, rngs=rngs
        )
        self.token_type_embeddings = nnx.Embed(config.type_vocab_size, width, rngs=rngs)
        self.embedding_norm = nnx.LayerNorm(
            width, epsilon=config.layer_norm_eps, rngs=rngs
        )
        self.layers = nnx.List(
            [BertLayer(config, rngs=rngs) for _ in range(config.num_hidden_layers)]
        )

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        token_mask = token_ids != self.config.pad_token_id
        hidden = self.embedding_norm(
            self.word_embeddings(token_ids)
            + self.position_embeddings.embedding[: token_ids.shape[-1]]
            + self.token_type_embeddings.embedding[0]
        )
        for layer in self.layers:
            hidden = layer(hidden, token_mask)
        return hidden.mean(axis=-2, where=token_mask[..., None])


class BertClassifier(nnx.Module):
    """A copy of `encoder` with a new linear head; maps token ids to logits.

    With `lora_rank`, each query and value projection gets a low-rank adapter.
    """

    def __init__(
        self,
        encoder: BertEncoder,
        class_count: int,
        *,
        lora_rank: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        width = encoder.config.hidden_size
        self.encoder = nnx.clone(encoder)
        self.head = nnx.Linear(width, class_count, rngs=rngs)
        if lora_rank is not None:
            for layer in self.encoder.layers:
                layer.query, layer.value = (
                    nnx.LoRA(width, lora_rank, width, base_module=base, rngs=rngs)
                    for base in (layer.query, layer.value)
                )

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        return self.head(self.encoder(token_ids))


def split_trainable(
    encoder: BertEncoder, class_count: int, *, lora_rank: int | None, rngs: nnx.Rngs
) -> tuple[nnx.GraphDef, nnx.State, nnx.State]:
    """Returns the graph, the trainable and the frozen parameters of a new classifier.

    With adapters, only they and the head are trainable; without, nothing is frozen.
    """
    classifier = BertClassifier(encoder, class_count, lora_rank=lora_rank, rngs=rngs)
    encoder_filter = nnx.Param if lora_rank is None else nnx.LoRAParam
    return nnx.split(classifier, (encoder_filter, nnx.PathContains("head")), ...)


def compute_loss(
    classifier: BertClassifier, token_ids: jax.Array, labels: jax.Array
) -> jax.Array:
    logits = classifier(token_ids)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def load_encoder(model_directory: Path) -> BertEncoder:
    """Loads a `BertModel` checkpoint of float32 or float16 tensors as float32."""
    config = checkpoints.read_config(
        model_directory, BertConfig, REQUIRED_VALUES, DEFAULT_VALUES
    )
    return checkpoints.load_module(
        model_directory,
        lambda: BertEncoder(config, rngs=nnx.Rngs(0)),
        CHECKPOINT_NAMES,
        has_transposed_kernels=True,
    )
