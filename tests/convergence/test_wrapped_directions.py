"""Runs of `wrap_with_ap_fogdl` on directions other than Adam's and Muon's."""

import optax
import pytest
from jax.tree_util import Partial

from tests.convergence.baselines import assert_near_tuned
from tests.convergence.chains import select_transform
from tests.convergence.checks import restrict_optimizers
from tests.convergence.supervised import (
    make_deep_digits_problem,
    make_digits_problem,
    make_far_regression,
)

DIRECTIONS = {
    "lion": optax.scale_by_lion(),
    "adafactor": optax.scale_by_factored_rms(min_dim_size_to_factor=16),
    "momentum": optax.trace(0.9),
}


def wrap_direction(make_optimizer, direction_index, **options):
    return make_optimizer(select_transform(DIRECTIONS, direction_index), **options)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("make_problem", "max_ratio"),
    [
        pytest.param(make_digits_problem, 1.25, id="shallow"),
        pytest.param(make_deep_digits_problem, 1.5, id="deep", marks=pytest.mark.slow),
        pytest.param(make_far_regression, 1.2, id="far", marks=pytest.mark.slow),
    ],
)
@restrict_optimizers("wrap_with_ap_fogdl")
def test_wrapped_direction_trains(make_optimizer, make_problem, max_ratio, direction):
    factory = Partial(wrap_direction, make_optimizer, list(DIRECTIONS).index(direction))
    assert_near_tuned(factory, make_problem(), "sgd", max_ratio)
