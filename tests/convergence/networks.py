"""Networks without Flax, whose initialization needs no compilation."""

import itertools

import jax
import numpy as np


def init_matrix(rng, row_count, column_count, std=None):
    """The default `std` is LeCun's."""
    return rng.normal(scale=std or row_count**-0.5, size=(row_count, column_count))


def init_mlp(rng, sizes, std=None):
    return [
        {"kernel": init_matrix(rng, *shape, std), "bias": np.zeros(shape[1])}
        for shape in itertools.pairwise(sizes)
    ]


def apply_mlp(layers, x, activation=jax.nn.relu):
    for layer in layers[:-1]:
        x = activation(x @ layer["kernel"] + layer["bias"])
    return x @ layers[-1]["kernel"] + layers[-1]["bias"]
