"""The stock selection, bankruptcy and sparse recovery examples."""

import os
import pathlib

import bankruptcy
import flax.linen as nn
import numpy as np
import optax
import pytest
import sparse_recovery
import stock_selection
from common import comparison, order_sweep, sparse_problems, uci
from common.comparison import DEFAULT_METHOD, TUNED_ADAM, Dataset, Method, Split, Task
from sparse_recovery import L1_SOLVER, RECIPE

from tests.support import uci_files
from tests.support.markdown import parse_table

pytestmark = pytest.mark.slow

DATA_DIRECTORY = pathlib.Path(os.environ.get("OPTAX_FRACTIONAL_DATA", "")).resolve()
requires_real_data = pytest.mark.skipif(
    not os.environ.get("OPTAX_FRACTIONAL_DATA"),
    reason="OPTAX_FRACTIONAL_DATA does not name a directory with the UCI files",
)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs an example in an empty directory, and returns its standard output."""

    def run_main(example, *arguments):
        monkeypatch.chdir(tmp_path)
        example.main([str(argument) for argument in arguments])
        output = capsys.readouterr().out
        plot_path = tmp_path / f"{example.__name__}.png"
        if "--table" in arguments:
            assert all(line.startswith("|") for line in output.splitlines())
            assert not plot_path.exists()
        else:
            assert plot_path.read_bytes().startswith(b"\x89PNG")
        return output

    return run_main


@pytest.fixture
def select_methods(monkeypatch):
    """Restricts an example to some of its optimizers, to save their compilation."""

    def patch_methods(example, attribute, *names):
        methods = getattr(example, attribute)
        monkeypatch.setattr(example, attribute, {name: methods[name] for name in names})

    return patch_methods


@pytest.fixture
def workbook_path(tmp_path):
    return uci_files.write_workbook(tmp_path / "book.xlsx", uci_files.make_sheets())


@pytest.fixture
def arff_path(tmp_path):
    """A file of 300 firms and 3 duplicate rows."""
    x, y = uci_files.make_firms()
    indices = [*range(len(y)), 0, 0, 299]
    path = tmp_path / "firms.arff"
    path.write_text(uci_files.format_arff(x[indices], y[indices]))
    return path


def parse_mean(cell):
    return float(cell.split()[0])


def parse_scores(output):
    """Returns the last column of the first table, by method."""
    rows = parse_table(output)
    return {row["method"]: parse_mean(list(row.values())[-1]) for row in rows}


def parse_summary_score(output):
    line = output.splitlines()[-1]
    assert line.startswith(DEFAULT_METHOD)
    return float(line.split()[-1])


def fit_scalar_model(method, early_stopping=False):
    """Trains y = θ·x on the target 1, validates on 0.5, and returns the fit and θ."""
    model = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
    task = Task(model, optax.squared_error, 200, early_stopping=early_stopping)
    one = np.ones((1, 1))
    held_out = Dataset(one, one / 2)
    splits = comparison.stack_splits([Split(0, Dataset(one, one), held_out, held_out)])
    fit = comparison.fit_method(task, splits, method)
    return fit, comparison.predict_outputs(task, fit, splits.test.x).item()


@pytest.mark.parametrize(("early_stopping", "expected"), [(True, 0.5), (False, 1.0)])
def test_early_stopping_returns_the_best_parameters(early_stopping, expected):
    method = Method(optax.sgd, hyperparameters={"learning_rate": 0.02})
    _, weight = fit_scalar_model(method, early_stopping)
    assert weight == pytest.approx(expected, abs=0.05)


def test_tuning_selects_the_rate_with_the_lowest_validation_loss():
    fit, weight = fit_scalar_model(Method(optax.sgd, initial_exponent=-7))
    assert fit.rate_exponent == -9
    assert weight == pytest.approx(1 - (1 - 2 * 2**-9) ** 200, rel=1e-4)


@pytest.mark.parametrize("example", [stock_selection, bankruptcy])
@pytest.mark.parametrize("content", [None, b"", b"a,b\n1,2\n", b"\xd0\xcf\x11\xe0"])
def test_missing_or_invalid_file_names_the_source(example, content, tmp_path):
    path = tmp_path / "data"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"Cannot use .*data: .+\nExpected .*https://"):
        example.main([str(path)])


@pytest.mark.parametrize(
    ("example", "arguments", "message"),
    [
        (stock_selection, [], "https://"),
        (bankruptcy, [], "https://"),
        (bankruptcy, ["data", "--steps", "7"], "multiple of 50, got 7"),
        (bankruptcy, ["data", "--plot", "missing/plot.png"], "existing directory"),
        (stock_selection, ["data", "--risk-aversion", "inf"], "must be finite"),
        (sparse_recovery, ["--table=times", "--problems=small-init"], "needs a linear"),
    ],
)
def test_invalid_arguments_state_the_expected_ones(example, arguments, message, capsys):
    with pytest.raises(SystemExit):
        example.main(arguments)
    assert message in capsys.readouterr().err


def test_folds_are_disjoint_and_test_each_portfolio_once_per_seed():
    expected = list(range(uci.PORTFOLIO_COUNT))
    test_indices = {seed: [] for seed in comparison.SEEDS}
    for seed, train, validation, test in stock_selection.generate_folds():
        assert sorted([*train, *validation, *test]) == expected
        test_indices[seed].extend(test)
    assert all(sorted(indices) == expected for indices in test_indices.values())


def test_stock_selection_reports_gains_and_losses(
    run_example, select_methods, workbook_path
):
    select_methods(stock_selection, "METHODS", DEFAULT_METHOD, "Prodigy")
    arguments = workbook_path, "--steps", 50, "--risk-aversion", 0
    output = run_example(stock_selection, *arguments)
    assert parse_summary_score(output) == parse_scores(output)[DEFAULT_METHOD] > 0.9
    # The first concept alone returns 16% or 4%, where equal weights return 11% or 9%.
    excess_returns = [parse_mean(row[DEFAULT_METHOD]) for row in parse_table(output, 2)]
    assert excess_returns == pytest.approx([5, -5, -1], abs=0.1)


def test_risk_aversion_trades_return_for_risk(workbook_path):
    period = uci.read_workbook(workbook_path)["1st period"]
    period["Total Risk"] = period["Large B/P"]
    measures = period[uci.MEASURES].to_numpy()
    # Omitting the first concept removes 1 point of return and 16.7 of risk.
    utility = stock_selection.compute_excess_utility(measures, period, 1)
    assert utility == pytest.approx(15.7, abs=0.1)


def test_normalization_depends_only_on_the_training_set():
    x, y = uci_files.make_firms()
    train, validation, test = bankruptcy.split_indices(y, seed=0)
    assert sorted([*train, *validation, *test]) == list(range(len(y)))
    other_x, other_y = x.copy(), y.copy()
    other_x[validation], other_x[test] = 1e6, np.nan
    other_y[test] = 1 - y[test]
    np.testing.assert_array_equal(
        bankruptcy.normalize_ratios(x, y, train)[train],
        bankruptcy.normalize_ratios(other_x, other_y, train)[train],
    )


def test_normalization_drops_only_empty_and_label_leaking_ratios():
    x, y = uci_files.make_firms()
    x[::10, 30] = np.nan  # equally frequent in both classes
    x[:, 40] = np.nan
    normalized = bankruptcy.normalize_ratios(x, y, np.arange(len(y)))
    assert np.isfinite(normalized).all()
    assert np.flatnonzero(~normalized.any(0)).tolist() == [20, 40]


def test_bankruptcy_trains_on_unique_firms_without_label_leakage(
    run_example, select_methods, arff_path
):
    names = DEFAULT_METHOD, "fogd, Riemann–Liouville, tuned"
    select_methods(bankruptcy, "OPTIMIZERS", *names)
    output = run_example(bankruptcy, arff_path, "--steps", 200)
    assert "300 firms, 100 bankrupt, without 3 duplicate rows" in output
    aucs = parse_scores(output)
    assert aucs.pop("missingness alone") == 0.5
    assert parse_summary_score(output) == aucs[DEFAULT_METHOD]
    assert set(aucs) > set(names)
    assert min(aucs.values()) > 0.8


@pytest.mark.parametrize(
    ("example", "path_fixture"),
    [(stock_selection, "workbook_path"), (bankruptcy, "arff_path")],
)
def test_order_sweep_has_a_row_per_order(
    example, path_fixture, run_example, select_methods, request, monkeypatch
):
    name = "fogd, tuned" if example is stock_selection else "ap_fogdl"
    select_methods(example, "SWEEP_METHODS", name)
    monkeypatch.setattr(order_sweep, "ORDERS", (0.5, 1.0))
    path = request.getfixturevalue(path_fixture)
    rows = parse_table(run_example(example, path, "--steps", 200, "--table", "orders"))
    assert [row.pop("α") for row in rows] == ["0.5", "1"]
    assert rows[0] != rows[1]
    assert all(parse_mean(cell) > 0.8 for row in rows for cell in row.values())


@pytest.mark.parametrize(
    ("problem", "step_count"),
    [("independent", 5000), ("ar-0.5", 500), ("ar-0.8", 500), ("ar-0.8", 5000)],
)
def test_recipe_matches_cross_validated_lasso(
    problem, step_count, run_example, select_methods
):
    select_methods(sparse_recovery, "OPTIMIZERS", RECIPE)
    output = run_example(sparse_recovery, "--problems", problem, "--steps", step_count)
    errors, input_counts = parse_table(output)
    assert parse_mean(errors[RECIPE]) <= parse_mean(errors[L1_SOLVER])
    assert parse_mean(input_counts[RECIPE]) == 5


def test_recipe_matches_the_error_rate_of_l1_logistic_regression(select_methods):
    select_methods(sparse_recovery, "OPTIMIZERS", RECIPE)
    error_rates = sparse_recovery.solve_problem("logistic", 500).metrics["error rate"]
    assert error_rates[RECIPE].mean() < error_rates[L1_SOLVER].mean() + 0.05


def test_recipe_keeps_a_network_sparse_in_its_inputs(select_methods):
    select_methods(sparse_recovery, "OPTIMIZERS", RECIPE, TUNED_ADAM)
    metrics = sparse_recovery.solve_problem("small-init", step_count=200).metrics
    input_counts, losses = metrics["active inputs"], metrics["log loss"]
    assert input_counts[RECIPE].mean() < input_counts[TUNED_ADAM].mean() / 5
    assert losses[RECIPE].mean() < losses[TUNED_ADAM].mean() / 2


def test_timing_table_has_a_row_per_linear_problem(run_example, monkeypatch):
    monkeypatch.setattr(sparse_recovery, "SEEDS", [0])
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # Other tests need them.
    arguments = "--table", "times", "--problems", "independent", "small-init"
    (row,) = parse_table(run_example(sparse_recovery, *arguments))
    assert row["problem"] == "independent"
    assert row[RECIPE].endswith(" s")
    assert row[L1_SOLVER].endswith(" s")


def test_correlated_features_have_the_requested_correlation():
    x = sparse_problems.make_regression_split(0, correlation=0.8).test.x
    assert np.mean(x**2) == pytest.approx(1, abs=0.02)
    assert np.mean(x[:, 1:] * x[:, :-1]) == pytest.approx(0.8, abs=0.02)


@requires_real_data
def test_stock_selection_on_real_data(run_example):
    path = DATA_DIRECTORY / "stock_portfolio_performance.xlsx"
    scores = parse_scores(run_example(stock_selection, path))
    assert scores[DEFAULT_METHOD] >= max(0.65, scores[TUNED_ADAM] - 0.03)


@requires_real_data
def test_bankruptcy_on_real_data(run_example):
    aucs = parse_scores(run_example(bankruptcy, DATA_DIRECTORY / "polish_5year.arff"))
    assert aucs[DEFAULT_METHOD] >= max(0.85, aucs[TUNED_ADAM] - 0.01)
    assert aucs["missingness alone"] < 0.53
