"""What is fine-tuned: BERT as a classifier, or GPT-2 as a language model."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from . import bert, docstring_task, gpt2

CLASSIFICATION_BATCH_SIZE = 16
PREDICTION_BATCH_SIZE = 128
TEXT_BATCH_SIZE = 4
CONTEXT_LENGTH = 64
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_WINDOW_COUNT = 128


class Problem(NamedTuple):
    """A pretrained model, its data, and its metric.

    Attributes:
        split_model: Maps `rngs` to the graph, the trainable and the frozen parameters
            of a new copy of the model.
        train_arrays: Arrays with one row for each training example.
        validation_arrays: The same for the validation examples.
        batch_size: The number of rows in a training batch.
        compute_loss: Maps the model and a batch of each array to the training loss.
        compute_metric: Maps the model and `validation_arrays` to the metric.
        metric_name: The metric's column in the table of results.
        is_metric_maximized: Whether a higher metric is better.
    """

    split_model: Callable[..., tuple[nnx.GraphDef, nnx.State, nnx.State]]
    train_arrays: tuple[np.ndarray, ...]
    validation_arrays: tuple[np.ndarray, ...]
    batch_size: int
    compute_loss: Callable[..., jax.Array]
    compute_metric: Callable[..., jax.Array]
    metric_name: str
    is_metric_maximized: bool


def check_token_ids(config: Any, *token_ids: np.ndarray) -> None:
    largest_id = max(ids.max() for ids in token_ids)
    if largest_id >= config.vocab_size:
        raise ValueError(
            f"the data has token id {largest_id}, but the model's `vocab_size` is "
            f"{config.vocab_size}; encode the data with this model's tokenizer"
        )


def compute_accuracy(
    classifier: bert.BertClassifier, token_ids: jax.Array, labels: jax.Array
) -> jax.Array:
    predictions = jax.lax.map(
        lambda row: classifier(row).argmax(),
        token_ids,
        batch_size=PREDICTION_BATCH_SIZE,
    )
    return (predictions == labels).mean()


def create_classification_problem(
    encoder: bert.BertEncoder, task: docstring_task.Task, lora_rank: int | None
) -> Problem:
    check_token_ids(encoder.config, task.train_token_ids, task.validation_token_ids)
    return Problem(
        split_model=functools.partial(
            bert.split_trainable, encoder, len(task.class_names), lora_rank=lora_rank
        ),
        train_arrays=(task.train_token_ids, task.train_labels),
        validation_arrays=(task.validation_token_ids, task.validation_labels),
        batch_size=CLASSIFICATION_BATCH_SIZE,
        compute_loss=bert.compute_loss,
        compute_metric=compute_accuracy,
        metric_name="Accuracy",
        is_metric_maximized=True,
    )


def create_text_problem(
    model_directory: Path, text_path: Path, lora_rank: int | None
) -> Problem:
    """The end of the text is the validation set, and the rest the training set."""
    try:
        text = text_path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(f"{text_path} is not UTF-8 text: {error}") from error
    model = gpt2.load_model(model_directory)
    tokens = gpt2.encode_text(model_directory, text)
    context_length = min(CONTEXT_LENGTH, model.config.n_positions)
    windows = gpt2.split_windows(tokens, context_length)
    validation_count = min(
        int(VALIDATION_FRACTION * len(windows)), MAX_VALIDATION_WINDOW_COUNT
    )
    if validation_count == 0:
        raise ValueError(
            f"{text_path} has {len(tokens)} tokens; fine-tuning needs at least "
            f"{round((context_length + 1) / VALIDATION_FRACTION)}"
        )
    check_token_ids(model.config, windows)
    return Problem(
        split_model=functools.partial(gpt2.split_trainable, model, lora_rank=lora_rank),
        train_arrays=(windows[:-validation_count],),
        validation_arrays=(windows[-validation_count:],),
        batch_size=TEXT_BATCH_SIZE,
        compute_loss=gpt2.compute_loss,
        compute_metric=gpt2.compute_validation_loss,
        metric_name="Validation loss",
        is_metric_maximized=False,
    )
