"""The full-batch and step-cost benchmarks. No test depends on a measured time."""

import dataclasses
import json
from unittest import mock

import jax
import numpy as np
import pytest

from benchmarks import step_cost, step_programs, timing, traffic
from benchmarks.workloads import cache
from benchmarks.workloads.full_batch import protocol, training
from benchmarks.workloads.full_batch.__main__ import main as run_full_batch
from optax_fractional import ap_fogdl_adam, ap_fogdl_muon

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized")]


def test_cost_is_the_geometric_mean_of_first_steps_and_penalized_misses():
    losses = np.array([[3.0, 2.0, 1.0, 5.0, 1.0], [3.0, 3.0, 3.0, 3.0, 2.0]])
    assert protocol.compute_cost(losses, [1, 2]) == (False, pytest.approx(8**0.5))
    assert protocol.compute_cost(losses, [1, 1]) == (True, pytest.approx(4))


def test_target_is_sgd_loss_unless_sgd_closes_the_gap():
    sgd_losses = np.array([[101.0, 5.0], [101.0, 1.0]])
    target = protocol.compute_target(sgd_losses, np.array([[101.0, 1.0]] * 2))
    assert target == pytest.approx([5, 1 + 100 * protocol.GAP_FRACTION], rel=1e-5)


def test_full_batch_command_reports_and_resumes(tmp_path, monkeypatch):
    problem = dataclasses.replace(protocol.PROBLEMS["least_squares"](), steps=400)
    monkeypatch.setitem(protocol.PROBLEMS, "least_squares", lambda: problem)
    argv = [f"--output-directory={tmp_path}", "--problems=least_squares"]
    run_full_batch([*argv, "--methods=ap_fogdl"])
    records = protocol.load_records("least_squares", ["ap_fogdl"], tmp_path)
    is_miss, steps = zip(*(record["cost"] for record in records.values()), strict=True)
    steps = dict(zip(records, steps, strict=True))
    assert not any(is_miss)
    assert max(steps["ap_fogdl"], steps["lbfgs"]) < steps["sgd"] <= 400
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert f"{steps['sgd'] / steps['ap_fogdl']:.2f} (" in report

    # Only the run that is missing from the cache is computed.
    (tmp_path / cache.FRACTIONAL_RUNS_FILE).unlink()
    curves = training.Curves(np.zeros((training.SEED_COUNT, 401)), 1.0)
    with mock.patch.object(protocol, "compile_optimizer") as compile_optimizer:
        compile_optimizer.return_value.return_value = curves
        run_full_batch([*argv, "--methods=ap_fogdl"])
    compile_optimizer.assert_called_once_with(problem, protocol.METHODS["ap_fogdl"])


def test_riemann_liouville_approaches_minimum_above_f_min():
    """Near that minimum its direction is mostly the gradient's sign."""
    problem = protocol.PROBLEMS["softmax"]()
    lbfgs_losses = training.run_lbfgs(dataclasses.replace(problem, steps=500)).losses
    create_optimizer = protocol.METHODS["ap_fogdl_riemann_liouville"]
    losses = training.compile_optimizer(problem, create_optimizer)(1.0).losses
    gaps = losses - lbfgs_losses[:, -1:]
    assert np.all(gaps[:, -1] < 1e-4 * gaps[:, 0])


@pytest.mark.parametrize("interface", step_programs.INTERFACES)
def test_step_cost_times_each_interface(interface, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "STOP_CONDITIONS", [(1, 0.0)])
    case = f"1e4,2,float32,{interface},4"
    step_cost.main(
        [
            "--suites=step",
            f"--cases={case}",
            "--optimizers=Adam",
            f"--output={tmp_path}",
        ]
    )
    (results,) = json.loads((tmp_path / "step_cost.json").read_text()).values()
    assert results["Adam"].keys() == step_cost.TITLES.keys()
    assert results["Adam"]["state"] == pytest.approx(2, abs=0.01)
    assert "Milliseconds per step" in capsys.readouterr().out


def test_update_case_measures_memory_without_running():
    case = step_cost.UpdateCase("update", step_programs.make_matrix_params(2, 64), [])
    results = case.measure(["AdamW", "Muon"])
    assert results["AdamW"]["state"] == pytest.approx(2, abs=0.01)
    assert results["Muon"]["state"] == pytest.approx(1, abs=0.01)
    assert results["Muon"]["temporaries"] > 0
    assert "Milliseconds" not in step_cost.format_tables({case.label: results})


@pytest.mark.parametrize(("suite", "leaf_count"), [("compile", 128), ("memory", 24)])
def test_update_case_has_the_leaves_that_its_label_states(suite, leaf_count):
    (case,) = step_cost.SUITES[suite]
    assert len(jax.tree.leaves(case.params)) == leaf_count
    assert f" {leaf_count} " in case.label


@pytest.mark.parametrize(
    "case", ["1e4", "1e4,0,float32,jit,4", "1e4,2,int8,jit,4", "1e4,2,float32,pmap,4"]
)
def test_invalid_step_case_is_rejected(case, capsys):
    with pytest.raises(SystemExit, match="2"):
        step_cost.main([f"--cases={case}"])
    assert f"got {case!r}" in capsys.readouterr().err


@pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices")
def test_traffic_of_orthogonalization_is_below_twice_the_parameters():
    shapes = [jax.ShapeDtypeStruct((64, 64), np.float32)] * 8
    muon, adam = (
        traffic.measure_traffic(optimizer, shapes, jax.sharding.AxisType.Explicit)
        for optimizer in (ap_fogdl_muon(), ap_fogdl_adam())
    )
    assert 0.1 < muon < 2
    assert 0 < adam < 0.01
