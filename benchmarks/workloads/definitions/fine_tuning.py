"""Fine-tuning: MiniLM on docstring sentences, and DistilGPT2 on GCIDE."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from examples.common import bert, gpt2

from ..data import Arrays, DataSource
from ..workload import Problem

MINILM_BATCH_SIZES = {"quick": 8, "small": 16, "large": 64}
GPT2_BATCH_SIZES = {"quick": 8, "small": 4, "large": 16}
GPT2_CONTEXT_LENGTHS = {"quick": 7, "small": 32, "large": 128}
GPT2_VALIDATION_WINDOW_COUNTS = {"quick": 8, "small": 128, "large": 496}

# A model's graph, its trainable parameters and its frozen parameters.
SplitModel = tuple[nnx.GraphDef, nnx.State, nnx.State]


def flatten_state(state: nnx.State) -> dict[str, jax.Array]:
    """Returns the arrays of `state` by path, in the order of its leaves."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def create_problem(
    pretrained: nnx.Module,
    arrays: Arrays,
    split_trainable: Callable[..., SplitModel],
    compute_batch_loss: Callable[[nnx.Module, Arrays, jax.Array], jax.Array],
    compute_validation_loss: Callable[[nnx.Module, Arrays], jax.Array],
) -> Problem:
    """`split_trainable` maps `pretrained` and `rngs` to the model that is trained."""
    pretrained_graph, pretrained_state = nnx.split(pretrained)

    def split_new_model(data: dict[str, Any], key: jax.Array) -> SplitModel:
        pretrained = nnx.merge(pretrained_graph, data["pretrained"], copy=True)
        return split_trainable(pretrained, rngs=nnx.Rngs(key))

    def merge_model(params: optax.Params, data: dict[str, Any]) -> nnx.Module:
        graph, template, frozen = split_new_model(data, jax.random.key(0))
        leaves = [params[path] for path in flatten_state(template)]
        trainable = jax.tree.unflatten(jax.tree.structure(template), leaves)
        return nnx.merge(graph, trainable, frozen)

    return Problem(
        arrays | {"pretrained": pretrained_state},
        lambda data, key: flatten_state(split_new_model(data, key)[1]),
        lambda params, data, key: compute_batch_loss(
            merge_model(params, data), data, key
        ),
        lambda params, data: compute_validation_loss(merge_model(params, data), data),
    )


def create_minilm_problem(
    size: str, source: DataSource, *, lora_rank: int | None = None
) -> Problem:
    sentences = source.load_sentences()
    class_count = int(sentences["train_labels"].max()) + 1

    def compute_batch_loss(
        model: bert.BertClassifier, data: Arrays, key: jax.Array
    ) -> jax.Array:
        token_ids, labels = data["train_token_ids"], data["train_labels"]
        rows = jax.random.choice(key, len(labels), (MINILM_BATCH_SIZES[size],))
        return bert.compute_loss(model, token_ids[rows], labels[rows])

    return create_problem(
        source.load_encoder(),
        sentences,
        functools.partial(
            bert.split_trainable, class_count=class_count, lora_rank=lora_rank
        ),
        compute_batch_loss,
        lambda model, data: bert.compute_loss(
            model, data["validation_token_ids"], data["validation_labels"]
        ),
    )


def create_gpt2_problem(
    size: str, source: DataSource, *, lora_rank: int | None = None
) -> Problem:
    windows = {
        split: gpt2.split_windows(tokens, GPT2_CONTEXT_LENGTHS[size])
        for split, tokens in source.load_gpt2_tokens().items()
    }
    windows["validation"] = windows["validation"][: GPT2_VALIDATION_WINDOW_COUNTS[size]]
    return create_problem(
        source.load_gpt2(),
        windows,
        functools.partial(gpt2.split_trainable, lora_rank=lora_rank),
        lambda model, data, key: gpt2.compute_loss(
            model, jax.random.choice(key, data["train"], (GPT2_BATCH_SIZES[size],))
        ),
        lambda model, data: gpt2.compute_validation_loss(model, data["validation"]),
    )
