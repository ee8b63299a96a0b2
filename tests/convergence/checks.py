"""Marks that select optimizers, and assertions on one value per start.

A NaN in any start fails each assertion.
"""

import numpy as np
import pytest

RIEMANN_LIOUVILLE = "ap_fogdl-riemann_liouville"


def restrict_optimizers(*names):
    """Returns a mark that runs a test on the named optimizers only."""
    return pytest.mark.parametrize("optimizer_name", names, indirect=True)


without_muon = restrict_optimizers("ap_fogdl", "ap_fogdl_adam")
per_leaf_only = restrict_optimizers("ap_fogdl_adam", "ap_fogdl_muon")


def _describe_starts(values, label):
    assert np.ndim(values) == 1, f"{label} has the shape {np.shape(values)}"
    return f"{label} by start: [{', '.join(f'{value:.4g}' for value in values)}]"


def assert_median_below(values, threshold, label):
    description, median = _describe_starts(values, label), np.median(values)
    assert median < threshold, (
        f"{description}; the median is {median:.4g}, expected < {threshold:.4g}"
    )


def assert_median_above(values, threshold, label):
    description, median = _describe_starts(values, label), np.median(values)
    assert median > threshold, (
        f"{description}; the median is {median:.4g}, expected > {threshold:.4g}"
    )


def assert_all_below(values, threshold, label):
    description = _describe_starts(values, label)
    assert np.max(values) < threshold, f"{description}; expected all < {threshold:.4g}"
