"""Runs in which another transform precedes the optimizer in a chain.

`test_boundedness` has the chains that need not come near a tuned baseline.
"""

import functools

import numpy as np
import pytest

from tests.convergence.baselines import assert_near_tuned
from tests.convergence.chains import make_chain_factory
from tests.convergence.checks import (
    RIEMANN_LIOUVILLE,
    assert_all_below,
    assert_median_below,
    restrict_optimizers,
)
from tests.convergence.problem import Problem, compute_final_metrics, fit
from tests.convergence.quadratic import (
    DIMENSION,
    compute_relative_errors,
    minimize_quadratic,
)
from tests.convergence.supervised import (
    make_clean_digits_problem,
    make_deep_digits_problem,
    make_diabetes_problem,
    make_digits_problem,
    make_far_regression,
)

MAX_SGD_RATIO = 2.0
QUADRATIC_START_COUNT = 24
ILL_CONDITIONED_CURVATURES = np.logspace(-4, 0, 100, dtype=np.float32)
PROBLEMS = {
    "shallow": make_digits_problem,
    "clean": make_clean_digits_problem,
    "deep": make_deep_digits_problem,
    "far": make_far_regression,
    "diabetes": functools.partial(make_diabetes_problem, "targets"),
}

both_derivatives = restrict_optimizers("ap_fogdl", RIEMANN_LIOUVILLE)
slow_case = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "transform",
    [
        "clipping",
        "trace_0.9",
        "trace_0.99",
        "scale_by_adam",
        "scale_by_lion",
        "orthogonalized",
    ],
)
@pytest.mark.parametrize("problem_name", ["shallow", *map(slow_case, ["deep", "far"])])
@both_derivatives
def test_trains_after_transform(make_optimizer, problem_name, transform):
    make_chain = make_chain_factory(make_optimizer, transform)
    assert_near_tuned(make_chain, PROBLEMS[problem_name](), "sgd", MAX_SGD_RATIO)


@pytest.mark.parametrize(
    ("problem_name", "transform"),
    [
        ("clean", "scale_by_adam"),
        ("clean", "scale_by_lion"),
        ("clean", "orthogonalized"),
        slow_case("diabetes", "scale_by_adam"),
        slow_case("deep", "trace_0.5"),
        slow_case("deep", "nesterov"),
    ],
)
@restrict_optimizers("ap_fogdl")
def test_trains_other_networks_after_transform(make_optimizer, problem_name, transform):
    make_chain = make_chain_factory(make_optimizer, transform)
    assert_near_tuned(make_chain, PROBLEMS[problem_name](), "sgd", MAX_SGD_RATIO)


@pytest.mark.parametrize("transform", ["clipping", "scale_by_rms"])
@pytest.mark.parametrize(
    ("problem_name", "max_ratio"), [("shallow", 1.25), slow_case("far", 1.1)]
)
@restrict_optimizers("ap_fogdl")
def test_matches_sgd_after_rescaling(
    make_optimizer, problem_name, max_ratio, transform
):
    make_chain = make_chain_factory(make_optimizer, transform)
    assert_near_tuned(make_chain, PROBLEMS[problem_name](), "sgd", max_ratio)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "max_error"),
    [("trace_0.5", 0.3), ("trace_0.9", 0.15), ("scale_by_adam", 0.3)],
)
@restrict_optimizers("ap_fogdl")
def test_converges_on_quadratic_after_momentum(make_optimizer, transform, max_error):
    shape = 2, QUADRATIC_START_COUNT, 1, DIMENSION
    start, optimum = np.random.default_rng(0).normal(size=shape)
    make_chain = make_chain_factory(make_optimizer, transform)
    iterates = minimize_quadratic(make_chain, 2000, start=start, optimum=optimum)
    errors = compute_relative_errors(iterates, optimum)[:, 1000:]
    assert_median_below(np.median(errors, 1), 0.05, "median late error")
    assert_median_below(errors.max(1), max_error, "maximum late error")
    assert_all_below(errors.max(1), 0.3, "maximum late error")


def compute_ill_conditioned_loss(params, _=None):
    return ILL_CONDITIONED_CURVATURES @ (params - 1) ** 2


@pytest.mark.slow
@restrict_optimizers("ap_fogdl")
def test_is_stable_on_ill_conditioned_quadratic_after_momentum(make_optimizer):
    shape = QUADRATIC_START_COUNT, len(ILL_CONDITIONED_CURVATURES)
    starts = np.random.default_rng(0).standard_normal(shape, np.float32)
    loss_fn = compute_ill_conditioned_loss
    problem = Problem(loss_fn, starts, 1500, record_fn=loss_fn)
    losses = fit(make_chain_factory(make_optimizer, "trace_0.9"), problem).records
    ratios = losses[:, -100:].max(1) / problem.compute_metrics(starts)
    assert_all_below(ratios, 0.02, "maximum late loss ÷ initial loss")


def test_trains_on_gradients_from_apply_every(make_optimizer):
    """Every other gradient is zero. Adam at rate 0.01 meets the threshold."""
    make_chain = make_chain_factory(make_optimizer, "apply_every")
    losses = compute_final_metrics(make_chain, make_clean_digits_problem(2000))
    assert_median_below(losses, 0.2, "loss")
