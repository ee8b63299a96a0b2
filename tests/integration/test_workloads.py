"""The workload benchmark: its searches, its tables and its quick size."""

import functools
import json
import math

import jax
import matplotlib.image
import numpy as np
import pytest

from benchmarks.workloads import cache, methods, report, search
from benchmarks.workloads.__main__ import main
from benchmarks.workloads.data import DataSource
from benchmarks.workloads.definitions import WORKLOADS
from benchmarks.workloads.definitions.convolution import convolve_patches
from benchmarks.workloads.results import Result

pytestmark = pytest.mark.usefixtures("unoptimized")

REFERENCE_LENGTH = 1000
LENGTHS = search.list_lengths(REFERENCE_LENGTH)


def test_quick_size_trains_times_reports_and_resumes(tmp_path, capsys):
    argv = [
        "--size=quick",
        f"--output-directory={tmp_path}",
        "--workloads=pinn",
        "--vectorize",
        "--methods",
        "ap_fogdl_muon",
    ]
    main([*argv, "--timeout=0"])
    assert "2 of 2 tasks are incomplete" in capsys.readouterr().err

    main(argv)
    assert "1 of 6 workloads" in capsys.readouterr().out
    document = json.loads((tmp_path / "quick.json").read_text())
    results = document["workloads"]["pinn"]["methods"]
    assert list(results) == ["adamw", "ap_fogdl_muon"]
    assert all(result["seconds_per_step"] for result in results.values())
    assert matplotlib.image.imread(tmp_path / "quick.png").std() > 0

    # The target is the lowest mean over three distinct seeds, inside the grid.
    runs_path = tmp_path / cache.BASELINE_RUNS_FILE
    reference = results["adamw"]["reference_run"]
    grid = cache.read_records(runs_path, step_count=reference["step_count"])
    assert len(set(grid[0]["losses"])) == 3
    losses = {run["rate_exponent"]: np.mean(run["losses"]) for run in grid}
    assert reference["loss"] == pytest.approx(min(losses.values()))
    assert min(losses) < reference["rate_exponent"] < max(losses)

    # A resumed command computes only the run that is missing from the cache.
    content = runs_path.read_text()
    runs_path.write_text("".join(content.splitlines(keepends=True)[:-1]))
    main(argv)
    assert runs_path.read_text() == content


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_has_scalar_losses_and_a_gradient(name, tmp_path):
    source = DataSource(tmp_path, is_generated=True)
    problem = WORKLOADS[name].create_problem("quick", source)
    data, key = problem.data, jax.random.key(0)
    params = jax.eval_shape(problem.initialize_params, data, key)
    grads = jax.eval_shape(jax.grad(problem.compute_batch_loss), params, data, key)
    assert jax.tree.structure(grads) == jax.tree.structure(params)
    assert jax.eval_shape(problem.compute_validation_loss, params, data).shape == ()


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (4, 2), (1, 2)])
def test_patch_convolution_equals_xla_convolution(window, stride):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, 7, 6, 3)).astype(np.float32)
    kernel = rng.normal(size=(window, window, 3, 4)).astype(np.float32)
    options = {"padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    with jax.default_matmul_precision("highest"):
        actual, expected = (
            jax.jit(functools.partial(convolve, **options), static_argnums=2)(
                images, kernel, (stride, stride)
            )
            for convolve in (convolve_patches, jax.lax.conv_general_dilated)
        )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_muon_baseline_orthogonalizes_exactly_the_hidden_kernels():
    shapes = {
        "token_embedding": (8, 4),
        "head": (4, 8),
        "norm": (4,),
        "conv": (3, 3, 4, 4),
        "query": (4, 2, 2),
        "out": (2, 2, 4),
    }
    params = {name: {"kernel": np.zeros(shape)} for name, shape in shapes.items()}
    axes = methods.get_muon_dimension_numbers(params)
    assert {name: layer["kernel"] for name, layer in axes.items()} == {
        "token_embedding": None,
        "head": None,
        "norm": None,
        "conv": ((0, 1, 2), (3,)),
        "query": ((0,), (1, 2)),
        "out": ((0, 1), (2,)),
    }


def find_shortest_run(compute_loss, exponent, target):
    reference = search.tune_rate(compute_loss, exponent, REFERENCE_LENGTH)
    return search.find_shortest_run(compute_loss, reference, target)


@pytest.mark.parametrize("expected", LENGTHS)
def test_search_finds_each_length_in_few_runs(expected):
    compute_loss = functools.cache(lambda exponent, length: 1 / length)
    assert find_shortest_run(compute_loss, None, 1 / expected).step_count == expected
    assert compute_loss.cache_info().currsize <= 6


@pytest.mark.parametrize("loss", [2.0, math.nan])
def test_search_reports_a_miss(loss):
    assert find_shortest_run(lambda exponent, length: loss, None, 1.0) is None


def test_search_tunes_the_rate_again_for_a_shorter_run():
    def compute_loss(exponent, length):
        best_exponent = -7 if length > 600 else -6
        return (1 + abs(exponent - best_exponent)) / length

    assert find_shortest_run(compute_loss, -10, 1 / 250) == (-6, 250, 1 / 250)


def make_result(step_count, seconds_per_step=1.0):
    reference = search.Run(None, REFERENCE_LENGTH, 1.0)
    shortest = step_count and search.Run(None, step_count, 1.0)
    return Result(reference, shortest, {}, ["GPU"], {"GPU": seconds_per_step})


@pytest.mark.parametrize(
    ("step_counts", "hardware", "expected"),
    [
        ((250, 250, 250), None, "4.00 (4.00); met"),
        ((250, 250, 250), "GPU", "1.00 (1.00); not met"),
        ((100, 100, 1250), None, "4.31 (0.80); not met"),
        ((100, 100, None), None, "<3.68 (<0.50); misses: 1; not met"),
        ((250, 250), None, "4.00 (4.00); 2 of 3 workloads"),
        ((250, 250, 250), "TPU", "not run"),
    ],
)
def test_summary_counts_misses_and_the_worst_workload(step_counts, hardware, expected):
    names = [name for name, workload in WORKLOADS.items() if workload.is_held_out]
    results = {
        name: {"adamw": make_result(1000), "ap_fogdl_muon": make_result(count, 4.0)}
        for name, count in zip(names, step_counts, strict=False)
    }
    summary = report.summarize_comparison(
        results, report.GOALS[0], hardware, is_held_out=True
    )
    assert summary == expected
