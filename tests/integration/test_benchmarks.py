"""The benchmarks run and count correctly. No test depends on a measured time."""

import shutil
from unittest import mock

import jax
import numpy as np
import pytest

from benchmarks import ablation, convergence, step_cost, traffic
from benchmarks.harness import methods, training, tuning
from benchmarks.harness.results import load_results
from benchmarks.problems.registry import PROBLEMS
from optax_fractional import ap_fogdl_adam, ap_fogdl_muon

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.fixture(scope="module")
def quick_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("quick")
    convergence.main(["--quick", "--output", str(directory)])
    return directory


def test_steps_to_target_is_first_step_at_or_below_it():
    losses = np.array([[3.0, 2.0, 1.0, 5.0], [3.0, 3.0, 3.0, 3.0]])
    steps = tuning.count_steps_to_target(losses, np.array([0, 10, 20, 30]), [1.0, 1.0])
    np.testing.assert_array_equal(steps, [20, np.inf])


def test_quick_run_writes_results_tables_and_plots(quick_directory):
    results = load_results(quick_directory / "convergence.json")
    exact, noisy = results["least_squares"], results["noisy_least_squares"]
    assert set(exact.methods) == set(convergence.QUICK_METHODS)
    assert exact.compute_steps("ap_fogdl") < exact.compute_steps("SGD")
    assert noisy.count_misses("Prodigy") == 0
    lines = (quick_directory / "convergence.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert ["ap_fogdl", "1.00 / –", "1.00 / –", "0 / –"] in rows
    plots = {path.stem for path in quick_directory.glob("*.png")}
    assert plots == {"full_batch", "minibatch"}


def test_later_run_trains_only_the_selected_method(quick_directory, tmp_path):
    path = shutil.copy(
        quick_directory / "convergence.json", tmp_path / "convergence.json"
    )
    expected = load_results(path)
    selection = ["--problems", "noisy_least_squares", "--methods", "Adam"]
    with mock.patch.object(training, "train", wraps=training.train) as train:
        convergence.main(["--quick", "--output", str(tmp_path), *selection])
    assert [call.args[1] for call in train.call_args_list] == [methods.TUNED["Adam"]]
    actual = load_results(path)
    del actual["noisy_least_squares"].methods["Adam"]
    assert actual == expected


def test_results_with_another_budget_are_discarded(quick_directory):
    previous = load_results(quick_directory / "convergence.json")["least_squares"]
    result = convergence.run_problem("least_squares", ["SGD"], previous)
    assert list(result.methods) == ["SGD"]


@pytest.mark.parametrize("name", convergence.QUICK_PROBLEMS)
def test_tuning_reproduces_cached_sgd_rate_and_target(name, monkeypatch):
    monkeypatch.setattr(methods, "TUNED", {"SGD": methods.TUNED["SGD"]})
    problem = PROBLEMS[name].make_problem()
    expected = tuning.load_tuning(name, problem, convergence.SEEDS)
    actual = tuning.tune_baselines(problem, convergence.SEEDS)
    assert actual.rates["SGD"] == expected.rates["SGD"]
    assert (actual.target or []) == pytest.approx(expected.target or [], rel=1e-4)


def test_riemann_liouville_reaches_minimum_above_f_min():
    """Near that minimum its direction is mostly the gradient's sign."""
    method = "ap_fogdl, Riemann–Liouville"
    assert convergence.run_problem("softmax", [method]).count_misses(method) == 0


def test_quick_step_cost_reports_size_of_each_state():
    results = step_cost.measure_case(
        step_cost.Case(1e4, leaves=2, interface="update"),
        ["fogd", "ap_fogdl", "ap_fogdl_adam"],
    )
    for name, copies in {"fogd": 1, "ap_fogdl": 2, "ap_fogdl_adam": 4}.items():
        assert copies <= results[name]["state"] <= copies + 0.05
    assert "ap_fogdl_adam" in step_cost.format_tables([(step_cost.Case(1e4), results)])


@pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices")
def test_traffic_counts_one_gather_of_each_orthogonalized_matrix():
    shapes = {"kernel": jax.ShapeDtypeStruct((64, 64), np.float32)}
    muon, adam = (
        traffic.measure_traffic(optimizer, shapes, jax.sharding.AxisType.Explicit)
        for optimizer in (ap_fogdl_muon(), ap_fogdl_adam())
    )
    assert muon == pytest.approx(1, abs=0.01)
    assert 0 < adam < 0.01


def test_an_ablation_changes_only_the_setting_that_it_names():
    changes = {"initial_gain": [0.005], "calibration_steps": [0]}
    table = ablation.run_ablation("ap_fogdl", ["least_squares"], changes)
    unchanged, slower = (row.split("|")[2].split()[0] for row in table.splitlines()[2:])
    assert float(unchanged) == 1
    assert float(slower) > 2
