"""Runs whose gradients are not independent samples of one distribution."""

import numpy as np
import pytest

from benchmarks.problems import data
from tests.convergence.checks import assert_median_below
from tests.convergence.problem import compute_final_metrics
from tests.convergence.supervised import (
    STEP_COUNT,
    assert_fits_changed_digits,
    make_clean_digits_problem,
    make_digits_problem,
    make_loss_fn,
    sample_rows,
)

STEPS = np.arange(STEP_COUNT)


@pytest.mark.parametrize("outlier_step", [0, 5, 300])
def test_recovers_from_one_huge_gradient(make_optimizer, outlier_step):
    loss_scale = np.where(outlier_step == STEPS, 1e6, 1)
    assert_fits_changed_digits(make_optimizer, 1.25, loss_scale=loss_scale)


def test_trains_after_gradient_scale_drops(make_optimizer):
    loss_scale = np.where(STEPS < 30, 1, 0.01)
    assert_fits_changed_digits(make_optimizer, 1.3, loss_scale=loss_scale)


@pytest.mark.parametrize("repeat_count", [2, 20])
def test_trains_after_first_batch_is_repeated(make_optimizer, repeat_count):
    """As when a step is compiled or timed before the training loop."""
    batches = make_digits_problem().batches[:, np.where(repeat_count > STEPS, 0, STEPS)]
    assert_fits_changed_digits(make_optimizer, 1.2, batches=batches)


def test_trains_on_two_alternating_data_sources(make_optimizer):
    """Random batches of digits 0 to 4 alternate with those of digits 5 to 9.

    Adam at rate 0.01 meets the threshold.
    """
    is_low = data.load_digits()[1] < 5
    sources = np.stack([np.flatnonzero(mask)[:890] for mask in (is_low, ~is_low)])
    batches = sources[np.arange(2000)[:, None] % 2, sample_rows(890, 2000)]
    problem = make_clean_digits_problem().replace(batches=batches)
    assert_median_below(compute_final_metrics(make_optimizer, problem), 0.2, "loss")


@pytest.mark.parametrize("batch_count", [2, 3, 8])
def test_trains_on_few_batches_in_fixed_order(make_optimizer, batch_count):
    """Adam at rate 0.01 meets the threshold."""
    problem, row_count = make_clean_digits_problem(2000), 32 * batch_count
    rows = np.arange(2000 * 32).reshape(2000, 32) % row_count
    problem = problem.replace(
        batches=np.broadcast_to(rows, problem.batches.shape),
        metric_fn=make_loss_fn(data.load_digits(row_count)),
    )
    assert_median_below(compute_final_metrics(make_optimizer, problem), 0.05, "loss")
