"""Runs in which a projection or a decay changes the parameters after each step."""

import numpy as np
import pytest

from tests.convergence.baselines import assert_near_adam
from tests.convergence.checks import assert_median_below, without_muon
from tests.convergence.quadratic import (
    OPTIMA,
    compute_final_errors,
    compute_relative_errors,
    minimize_quadratic,
)
from tests.convergence.supervised import make_digits_problem


@pytest.mark.parametrize("bounds", [(0.0, np.inf), (-0.5, 0.5)], ids=str)
@without_muon
def test_reaches_optimum_under_projection(make_optimizer, bounds):
    start = min(2.0, bounds[1])
    iterates = minimize_quadratic(make_optimizer, 1000, start=start, bounds=bounds)
    errors = compute_relative_errors(iterates, np.clip(OPTIMA, *bounds))[:, -1]
    assert_median_below(errors, 0.01, "relative error")


@without_muon
def test_stays_at_optimum_under_shrinkage(make_optimizer):
    errors = compute_final_errors(make_optimizer, 5000, shrink_factor=0.999)
    assert_median_below(errors, 0.02, "relative error")


def test_trains_network_under_shrinkage(make_optimizer):
    problem = make_digits_problem().replace(shrink_factor=0.999)
    assert_near_adam(make_optimizer, problem, 0.01, 1.2)
