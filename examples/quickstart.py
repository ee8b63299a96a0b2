"""Trains an autoencoder on scikit-learn's digits, with no learning rate.

    python examples/quickstart.py

Runs AP-FOGDL to a target validation loss beside Prodigy, and beside Adam at its best
rate, from the same weights on the same batches. Writes quickstart.png into the current
directory.
"""

import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from common.rate_search import find_best_exponent
from common.tables import format_table
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

from optax_fractional import ap_fogdl_muon

TARGET_LOSS = 0.007
MAX_EPOCH_COUNT = 200
BATCH_SIZE = 256
PLOT_PATH = Path("quickstart.png")


class Run(NamedTuple):
    losses: list[float]  # On the validation images, after each epoch.
    seconds: list[float]  # Likewise, since the end of compilation.
    compile_seconds: float


def make_model() -> nnx.Module:
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(64, 128, rngs=rngs),
        nnx.gelu,
        nnx.Linear(128, 16, rngs=rngs),
        nnx.Linear(16, 128, rngs=rngs),
        nnx.gelu,
        nnx.Linear(128, 64, rngs=rngs),
    )


@nnx.jit
def compute_loss(model: nnx.Module, images: jax.Array) -> jax.Array:
    return optax.squared_error(model(images), images).mean()


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, images: jax.Array) -> None:
    optimizer.update(model, nnx.grad(compute_loss)(model, images))


def train(name: str, tx: optax.GradientTransformation) -> Run:
    """Trains until the loss is at most `TARGET_LOSS`, or for `MAX_EPOCH_COUNT`."""
    pixels = (load_digits().data / 16).astype(np.float32)
    images, validation_images = train_test_split(pixels, random_state=0)
    row_count, rng = len(images) // BATCH_SIZE * BATCH_SIZE, np.random.default_rng(0)
    model = make_model()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    start = time.perf_counter()
    train_step(*nnx.clone((model, optimizer)), images[:BATCH_SIZE])
    compute_loss(model, validation_images).block_until_ready()
    compile_seconds = time.perf_counter() - start

    losses, seconds, start = [], [], time.perf_counter()
    for _ in trange(MAX_EPOCH_COUNT, desc=name, unit="epoch", leave=False):
        for batch in rng.permutation(images)[:row_count].reshape(-1, BATCH_SIZE, 64):
            train_step(model, optimizer, batch)
        losses.append(float(compute_loss(model, validation_images)))
        seconds.append(time.perf_counter() - start)
        if losses[-1] <= TARGET_LOSS:
            break
    return Run(losses, seconds, compile_seconds)


def tune_adam() -> dict[str, Run]:
    """Returns the run at the power of two that reaches the target in fewest epochs."""
    runs = {}

    def compute_score(exponent: int) -> tuple[int, float]:
        run = runs[exponent] = train(f"Adam at 2^{exponent}", optax.adam(2.0**exponent))
        return len(run.losses), run.losses[-1]

    exponent = find_best_exponent(compute_score, -7, margin=1)
    return {f"Adam, tuned to 2^{exponent}": runs[exponent]}


def plot_runs(runs: dict[str, Run]) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        left.semilogy(range(1, len(run.losses) + 1), run.losses, label=name)
        right.semilogy(run.seconds, run.losses)
    left.set(xlabel="epoch", ylabel="validation loss")
    right.set(xlabel="seconds")
    left.legend()
    figure.savefig(PLOT_PATH, dpi=120)


def main() -> None:
    optimizers = {"AP-FOGDL": ap_fogdl_muon(), "Prodigy": optax.contrib.prodigy()}
    runs = {name: train(name, tx) for name, tx in optimizers.items()} | tune_adam()

    header = ["Optimizer", "Loss", "Epochs", "Seconds", "Seconds to compile"]
    rows = [
        [
            name,
            f"{run.losses[-1]:.4f}",
            str(len(run.losses)),
            f"{run.seconds[-1]:.2f}",
            f"{run.compile_seconds:.2f}",
        ]
        for name, run in runs.items()
    ]
    print(f"To a validation loss of {TARGET_LOSS}:\n\n{format_table(header, rows)}")
    plot_runs(runs)
    print(f"\nSaved the losses to {PLOT_PATH}")


if __name__ == "__main__":
    main()
