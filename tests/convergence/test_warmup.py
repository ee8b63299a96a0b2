"""Runs in which the rate's own warm-up can end too late, or never."""

import numpy as np

from benchmarks.problems import data
from tests.convergence.baselines import assert_near_adam
from tests.convergence.checks import without_muon
from tests.convergence.problem import make_linear_decay
from tests.convergence.supervised import make_mlp_problem

pytestmark = without_muon


def make_digits_problem(step_count=1000, weight_std=0.15):
    return make_mlp_problem(
        data.load_digits(),
        [64, 16, 10],
        step_count,
        batch_size=16,
        weight_std=weight_std,
    )


def test_trains_network_with_weight_std_of_0_01(make_optimizer):
    assert_near_adam(make_optimizer, make_digits_problem(weight_std=0.01), 1e-3, 2)


def test_trains_under_inverse_square_root_schedule(make_optimizer):
    problem = make_digits_problem().replace(multiplier=np.arange(1, 1001) ** -0.5)
    assert_near_adam(make_optimizer, problem, 1e-2, 2)


def test_trains_in_100_steps_under_linear_decay(make_optimizer):
    problem = make_digits_problem(100).replace(multiplier=make_linear_decay(100))
    assert_near_adam(make_optimizer, problem, 1e-2, 1.2)
