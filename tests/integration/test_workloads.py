"""The workload benchmark: its searches, its tables and its quick size."""

import functools
import json
import math
import os
from unittest import mock

import jax
import matplotlib.image
import numpy as np
import pytest

from benchmarks import timing
from benchmarks.workloads import cache, methods, plot, report, search, speedups
from benchmarks.workloads.__main__ import main
from benchmarks.workloads.data import DataSource
from benchmarks.workloads.definitions import (
    WORKLOADS,
    gated_convolution,
    llama,
    recommender,
)
from benchmarks.workloads.definitions.convolution import convolve_patches
from benchmarks.workloads.results import Result

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized")]

REFERENCE_LENGTH = 1000
LENGTHS = search.list_lengths(REFERENCE_LENGTH)


def test_quick_size_trains_times_reports_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "STOP_CONDITIONS", [(1, 0.0)])
    monkeypatch.setattr("benchmarks.workloads.timing.MIN_SAMPLE_SECONDS", 0.01)
    argv = [
        "--size=quick",
        f"--output-directory={tmp_path}",
        "--workloads=skip_gram",
        "--vectorize",
        "--curves",
        "--methods",
        "ap_fogdl_adam",
    ]
    plot_option = f"--plot={tmp_path / 'quick.png'}"
    with pytest.raises(SystemExit, match=r"no complete runs .* for skip_gram"):
        main([*argv, "--timeout=0", plot_option])
    assert "2 of 2 tasks are incomplete" in capsys.readouterr().err

    main([*argv, plot_option])
    assert "ap_fogdl_adam where recommended" in capsys.readouterr().out
    document = json.loads((tmp_path / "quick.json").read_text())
    results = document["workloads"]["skip_gram"]["methods"]
    assert list(results) == ["adamw", "ap_fogdl_adam"]
    assert all(result["seconds_per_step"] for result in results.values())
    assert all(set(run["losses"]) >= {"2", "4", "8"} for run in results.values())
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

    # A workload that was trained with fewer seeds is reported with those.
    main([*argv, "--stages=report", "--seeds=5"])
    assert json.loads((tmp_path / "quick.json").read_text()) == document


def test_parallel_jobs_complete_their_tasks(tmp_path, capsys):
    options = (
        "--size=quick --workloads=skip_gram --methods=schedule_free --jobs=2 --seeds=1"
    )
    with mock.patch.dict(os.environ):
        main([*options.split(), f"--output-directory={tmp_path}", "--stages=train"])
    assert "incomplete" not in capsys.readouterr().err
    records = cache.read_records(tmp_path / cache.BASELINE_RUNS_FILE)
    assert {record["method"] for record in records} == {"adamw", "schedule_free"}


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


@pytest.mark.parametrize(
    "model",
    [
        llama.Llama(1, 16, 2, 8, 32),
        gated_convolution.GatedConvolutionNetwork(2, 8, 8, 32),
    ],
    ids=["llama", "gated_convolution"],
)
def test_language_model_is_causal(model):
    tokens = np.array([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 5, 6]])
    logits, _ = jax.jit(model.init_with_output)(jax.random.key(0), tokens)
    is_changed = np.abs(logits[0] - logits[1]).max(axis=-1) > 1e-6
    np.testing.assert_array_equal(is_changed, np.arange(6) >= 3)


def test_rotary_scores_depend_only_on_the_position_offset():
    vectors = np.random.default_rng(0).normal(size=(2, 1, 1, 8)).astype(np.float32)
    query, key = jax.jit(llama.apply_rotary_positions)(vectors.repeat(5, axis=1))
    scores = np.inner(query[:, 0], key[:, 0])
    np.testing.assert_allclose(scores[1:, 1:], scores[:-1, :-1], atol=1e-5)
    assert np.ptp(scores[0]) > 0.1


def test_recommender_ids_have_zipf_frequencies():
    ids = recommender.sample_zipf(jax.random.key(0), 7, 100_000)
    expected = np.diff(np.log(np.arange(1, 9))) / np.log(8)
    np.testing.assert_allclose(np.bincount(ids) / len(ids), expected, rtol=0.05)


def test_muon_baseline_orthogonalizes_exactly_the_hidden_kernels():
    shapes = {
        "token_embedding": (8, 4),
        "head": (4, 8),
        "norm": (4,),
        "conv": (3, 3, 4, 4),
        "conv_1d": (3, 4, 4),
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
        "conv_1d": ((0, 1), (2,)),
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
    """Returns a result with steps from a GPU, and a step time from a CPU."""
    reference = search.Run(None, REFERENCE_LENGTH, 1.0)
    shortest = step_count and search.Run(None, step_count, 1.0)
    losses = {500: 2.0, REFERENCE_LENGTH: 1.0}
    return Result(reference, shortest, losses, 3, ["GPU"], {"CPU": seconds_per_step})


def parse_speedups(text, title):
    """Returns the development and held-out cells, by method and baseline."""
    table = text.split(f"### {title}\n\n")[1].split("\n\n")[0]
    rows = [map(str.strip, line.split("|")[1:-1]) for line in table.splitlines()[2:]]
    return {(method, baseline): cells for method, baseline, *cells in rows}


def test_report_compares_the_recommended_method_of_each_workload():
    row = {
        "adamw": make_result(1000),
        "prodigy": make_result(None),
        "schedule_free": make_result(1500),
        "ap_fogdl_muon": make_result(250, seconds_per_step=2.0),
        "ap_fogdl_adam": make_result(1000),
    }
    text = report.format_report(
        dict.fromkeys(["llama", "minilm", "siren"], row), "small"
    )
    steps = parse_speedups(text, "Speedup in steps")
    times = parse_speedups(text, "Speedup in wall time, CPU")
    assert steps["recommended", "tuned AdamW"] == [
        "2.00 (1.00), n = 2",
        "4.00 (4.00), n = 1",
    ]
    assert times["ap_fogdl_muon where recommended", "the better untuned peer"] == [
        "3.00 (3.00), n = 1",
        "3.00 (3.00), n = 1",
    ]
    assert ("recommended", "tuned Muon") not in steps
    assert "2,000 (miss)" in text


@pytest.mark.parametrize(
    ("method_cost", "baseline_cost", "expected"),
    [
        ((False, 250), (False, 1000), "2.00 (1.00), n = 2"),
        ((True, 4000), (False, 1000), "<0.50 (<0.25), n = 2, 1 missed"),
        ((False, 500), (True, 2000), ">2.00 (1.00), n = 2"),
    ],
)
def test_summary_marks_a_mean_with_a_miss_as_a_bound(
    method_cost, baseline_cost, expected
):
    costs = {
        "first": {"a": speedups.Cost(*method_cost), "b": speedups.Cost(*baseline_cost)},
        "second": dict.fromkeys("ab", speedups.Cost(False, 100)),
        "incomplete": {"a": speedups.Cost(False, 1)},
    }
    assert speedups.summarize_speedups(costs, "a", ["b"]) == expected


def test_plot_multiplies_steps_by_the_step_time_of_the_chosen_hardware():
    results = {"llama": {"adamw": make_result(1000, seconds_per_step=0.5)}}
    (axes,) = plot.draw_losses(results, "CPU").axes
    assert axes.lines[-1].get_xydata().tolist() == [[250, 2], [500, 1]]
    with pytest.raises(ValueError, match="step times on 'TPU' for llama"):
        plot.draw_losses(results, "TPU")
