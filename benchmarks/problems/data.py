"""Real data sets from scikit-learn and Python's documentation."""

import collections
import re
from pydoc_data import topics

import numpy as np
from sklearn import datasets


def load_table(name: str, *, standardize: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Features and targets of one of scikit-learn's bundled tables."""
    options = {"scaled": False} if name == "diabetes" else {}
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    return ((x - x.mean(0)) / x.std(0) if standardize else x), y


def load_digits(row_count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Handwritten digits as 64 pixels in [0, 1], and their labels."""
    x, y = load_table("digits", standardize=False)
    return x[:row_count] / 16, y[:row_count]


def load_photograph() -> np.ndarray:
    """A 107 × 160 grey photograph with values in [0, 1]."""
    return datasets.load_sample_image("china.jpg")[::4, ::4].mean(-1) / 255


def load_text(
    pattern: str, vocabulary: int, context: int
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled windows of Python's language reference, and the tokens that follow.

    Tokens match `pattern`; all but the `vocabulary` most frequent are dropped.
    """
    tokens = re.findall(pattern, " ".join(" ".join(topics.topics.values()).split()))
    common = collections.Counter(tokens).most_common(vocabulary)
    index = {token: i for i, (token, _) in enumerate(common)}
    stream = np.array([index[token] for token in tokens if token in index])
    windows = np.lib.stride_tricks.sliding_window_view(stream, context + 1)
    windows = np.random.default_rng(0).permutation(windows)[:50_000]
    return windows[:, :-1], windows[:, 1:]
