"""Runs that start from trained weights. `test_transformers` has one more."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

from tests.convergence import transfer
from tests.convergence.baselines import (
    make_baseline_factory,
)
from tests.convergence.checks import assert_median_below, without_muon
from tests.convergence.problem import (
    Problem,
    fit,
    stack_starts,
)
from tests.convergence.supervised import (
    make_clean_digits_problem,
    make_digits_problem,
    sample_rows,
)
from tests.convergence.transfer import WIDTH

pytestmark = pytest.mark.slow

ADAPTER_RANK = 4
TABLE_ROW_COUNT = 500
BASE_WEIGHTS = jax.tree.map(
    np.float32, transfer.init_pretrained_weights(np.random.default_rng(1))
)


@functools.cache
def pretrain_digits_networks():
    decay = optax.cosine_decay_schedule(1.0, 4000)(np.arange(4000))
    problem = make_digits_problem(4000).replace(multiplier=decay)
    return fit(make_baseline_factory("adam", 0.03), problem).params


@pytest.mark.parametrize(
    "multiplier", [1.0, np.linspace(0, 1, 101)], ids=["constant", "warmup"]
)
def test_fine_tuning_preserves_loss_and_learns_new_labels(make_optimizer, multiplier):
    """The run has 300 steps on the pretraining labels, then 500 on corrected ones."""

    def compute_loss_ratios(problem, starts, state=None):
        problem = problem.replace(starts=starts, multiplier=multiplier)
        run = fit(make_optimizer, problem, state)
        ratios = problem.compute_metrics(run.params) / problem.compute_metrics(starts)
        return ratios, run

    pretrained = pretrain_digits_networks()
    ratios, run = compute_loss_ratios(make_digits_problem(300), pretrained)
    assert_median_below(ratios, 1.1, "loss ÷ pretrained loss")
    ratios, _ = compute_loss_ratios(
        make_clean_digits_problem(500), run.params, run.state
    )
    assert_median_below(ratios, 0.75, "loss on the new labels ÷ its initial value")


def init_adapters(rng):
    return {
        "down": rng.normal(size=(2, WIDTH, ADAPTER_RANK)) / (3 * WIDTH) ** 0.5,
        "up": np.zeros((2, ADAPTER_RANK, WIDTH)),
    }


def compute_adapter_loss(base, adapters, *batch):
    factors = zip(base, adapters["down"], adapters["up"], strict=True)
    weights = [w + down @ up for w, down, up in factors]
    return transfer.compute_teacher_loss(weights, *batch)


@functools.cache
def make_lora_problem():
    loss_fn = Partial(compute_adapter_loss, BASE_WEIGHTS)
    return Problem(loss_fn, stack_starts(init_adapters), transfer.sample_batches(1000))


def test_trains_lora_on_noisy_targets(make_optimizer):
    transfer.assert_adapts(make_optimizer, make_lora_problem(), max_ratio=2)


def compute_unfrozen_loss(params, batch=None):
    """The inputs are rows of a table, and all parameters have gradients."""
    batch = () if batch is None else [(params["table"][batch[0]], batch[1])]
    return compute_adapter_loss(params["base"], params["adapters"], *batch)


def make_freezing_chain(make_optimizer, **options):
    freeze = optax.freeze({"table": True, "base": True, "adapters": False})
    return optax.chain(make_optimizer(**options), freeze)


@without_muon
def test_frozen_parameters_do_not_inflate_rate(make_optimizer):
    """The optimizer sees all gradients; `optax.freeze` zeroes updates after it."""

    def init_params(rng):
        table = rng.normal(size=(TABLE_ROW_COUNT, WIDTH))
        return {"table": table, "base": BASE_WEIGHTS, "adapters": init_adapters(rng)}

    rows = sample_rows(TABLE_ROW_COUNT, 1000, transfer.BATCH_SIZE)
    batches = rows, transfer.sample_batches(1000)[1]
    transfer.assert_adapts(
        make_optimizer,
        Problem(compute_unfrozen_loss, stack_starts(init_params), batches),
        max_ratio=3,
        wrap_factory=functools.partial(Partial, make_freezing_chain),
    )
