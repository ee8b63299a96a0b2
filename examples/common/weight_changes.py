"""How many of a BERT encoder's weights fine-tuning has changed."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .fine_tuning_trainer import Trainer

# A weight counts as changed if it moved by more than this fraction of its leaf's RMS.
CHANGE_THRESHOLD = 0.01
KEPT_FRACTIONS = (0.1, 0.01, 0.001)


@jax.jit
def compute_relative_changes(params: nnx.State, pretrained: nnx.State) -> nnx.State:
    """Returns |θ − θ₀| / rms(θ₀) for each leaf."""

    def compute_change(leaf: jax.Array, initial: jax.Array) -> jax.Array:
        rms = jnp.sqrt(jnp.square(initial).mean())
        return jnp.abs(leaf - initial) / jnp.maximum(rms, jnp.finfo(rms.dtype).eps)

    return jax.tree.map(compute_change, params, pretrained)


@jax.jit
def reset_small_changes(
    params: nnx.State, pretrained: nnx.State, threshold: float
) -> nnx.State:
    """Restores each weight whose relative change is at most `threshold`."""
    return jax.tree.map(
        lambda change, leaf, initial: jnp.where(change <= threshold, initial, leaf),
        compute_relative_changes(params, pretrained),
        params,
        pretrained,
    )


def measure_sparsity(
    trainer: Trainer, params: nnx.State, initial_params: nnx.State
) -> dict[str, float]:
    """Returns the encoder's changed fraction and the accuracy at `KEPT_FRACTIONS`."""
    trained, pretrained = params["encoder"], initial_params["encoder"]
    leaves = jax.tree.leaves(compute_relative_changes(trained, pretrained))
    changes = np.concatenate([np.ravel(np.asarray(leaf)) for leaf in leaves])
    metrics = {"Changed fraction": float(np.mean(changes > CHANGE_THRESHOLD))}
    thresholds = np.quantile(changes, 1 - np.array(KEPT_FRACTIONS))
    for fraction, threshold in zip(KEPT_FRACTIONS, thresholds, strict=True):
        encoder = reset_small_changes(trained, pretrained, threshold)
        metrics[f"Accuracy, top {100 * fraction:g}% kept"] = trainer.compute_metric(
            nnx.State({"encoder": encoder, "head": params["head"]})
        )
    return metrics
