"""The random problems score runs correctly, and each constant has an ablation."""

import numpy as np
import optax
import pytest

from benchmarks import ablation
from benchmarks.random_problems import problems, runs
from optax_fractional import _constants


@pytest.mark.parametrize("family", problems.FAMILIES, ids="-".join)
def test_the_teacher_has_no_error_and_a_constant_at_least_one(family):
    rng = np.random.default_rng(0)
    best = problems.sample_problem(rng, family, problems.Settings()).best_outputs
    assert problems.compute_error(family, best, best) == 0
    assert problems.compute_error(family, np.zeros_like(best), best) > 0.999


def test_failures_are_errors_well_above_the_baseline():
    summary = runs.summarize_errors(
        np.array([0.25, 0.35, 0.6, np.inf]), np.full(4, 0.2)
    )
    assert summary[:2] == (3, 2)


@pytest.mark.slow
def test_an_untrained_model_fails_more_often_than_ap_fogdl_adam(monkeypatch):
    monkeypatch.setattr(runs, "FAMILIES", problems.FAMILIES[:1])
    monkeypatch.setattr(runs, "STEP_COUNTS", (1000, 1000))
    groups = runs.sample_groups.__wrapped__(0)
    baseline = runs.compute_baseline_errors("adam", groups)

    def count_failures(make_optimizer, values):
        errors = runs.compute_errors(make_optimizer, groups, values)
        return runs.summarize_errors(errors, baseline).failure_count

    def make_adaptive(schedule, values):
        return ablation.create_optimizer("ap_fogdl_adam", schedule, values)

    assert count_failures(make_adaptive, ablation.get_defaults("ap_fogdl_adam")) <= 1
    assert count_failures(lambda *_: optax.set_to_zero(), None) >= 3


def test_each_constant_has_an_ablation_row():
    configs = _constants.ADAM_BOUND, _constants.ADAM_DIRECTION, _constants.SECANT
    changed = {name for study in ablation.STUDIES.values() for name in study.changes}
    assert {name for config in configs for name in config._fields} <= changed
