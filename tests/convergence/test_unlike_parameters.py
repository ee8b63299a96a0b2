"""Runs with temperatures, length scales or positions beside ordinary weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from sklearn import datasets

from benchmarks.problems.problem import compute_cross_entropy
from tests.convergence.checks import (
    assert_median_above,
    assert_median_below,
    per_leaf_only,
    without_muon,
)
from tests.convergence.problem import (
    START_COUNT,
    Problem,
    compute_final_metrics,
    compute_late_metrics,
    make_linear_decay,
    stack_starts,
)

pytestmark = pytest.mark.slow

ITEM_COUNT = 256
PAIR_COUNT = 32
CENTERS = np.linspace(-1, 1, 8, dtype=np.float32)
IMAGE_SIZE = 32
SPLAT_COUNT = 64
SPLAT_ADAM_RATES = {"positions": 0.01, "log_scales": 0.1, "colors": 0.27}


def compute_contrastive_loss(is_logarithm, params, pairs):
    left, right = (
        x / jnp.linalg.norm(x, axis=1, keepdims=True)
        for x in (params["left"][pairs[0]], params["right"][pairs[1]])
    )
    temperature = params["temperature"]
    temperature = jnp.where(is_logarithm, jnp.exp(temperature), temperature)
    return compute_cross_entropy(left @ right.T / temperature, jnp.arange(PAIR_COUNT))


def compute_mean_loss(loss_fn, batches, params):
    return jax.vmap(loss_fn, (None, 0))(params, batches).mean()


@functools.cache
def make_contrastive_problem(is_logarithm, max_offset):
    """Matches each item's N(0, 1) embedding to that of one within `max_offset`."""
    rng = np.random.default_rng(0)

    def sample_pairs(*shape):
        items = rng.integers(ITEM_COUNT, size=(*shape, PAIR_COUNT))
        offsets = rng.integers(-max_offset, max_offset + 1, items.shape)
        return items, (items + offsets) % ITEM_COUNT

    def init_params(rng):
        left, right = rng.normal(size=(2, ITEM_COUNT, 16))
        temperature = np.log(0.07) if is_logarithm else 0.07
        return {"left": left, "right": right, "temperature": temperature}

    loss_fn = Partial(compute_contrastive_loss, is_logarithm)
    return Problem(
        loss_fn,
        stack_starts(init_params, 3),
        sample_pairs(3, 3000),
        metric_fn=Partial(compute_mean_loss, loss_fn, sample_pairs(64)),
    )


@pytest.mark.parametrize(
    ("is_logarithm", "max_offset", "max_loss"),
    [
        pytest.param(True, 8, 1.25, id="logarithm"),
        pytest.param(False, 8, 1.25, id="direct"),
        pytest.param(False, 0, 0.1, id="direct_with_exact_pairs"),
    ],
)
@per_leaf_only
def test_learns_temperature_from_0_07(
    make_optimizer, is_logarithm, max_offset, max_loss
):
    """Adam at rate 0.01 reaches 1.15, 1.14 and 0.08. Chance is log(32) = 3.47.

    One rate for all leaves, as in SGD and `ap_fogdl`, does not train the tables.
    """
    problem = make_contrastive_problem(is_logarithm, max_offset)
    losses = compute_late_metrics(make_optimizer, problem, 2000)
    assert_median_below(losses.max(1), max_loss, "maximum late loss")


def apply_radial_basis(params, x):
    offsets = (x[:, None] - CENTERS[None]) * jnp.exp(-params["log_length_scale"])
    return jnp.exp(-(offsets**2) / 2) @ params["weights"]


def compute_radial_basis_loss(truth, params, batch):
    x, noise = batch
    errors = apply_radial_basis(params, x) - apply_radial_basis(truth, x)
    return jnp.mean((errors - noise) ** 2)


@functools.cache
def make_length_scale_problem():
    """Weights near 100, a length scale of 0.1, and noise with a variance of 25."""
    rng, shape = np.random.default_rng(0), (START_COUNT, 4000, 32)
    weights = 100 * rng.normal(size=len(CENTERS))
    truth = {"weights": weights, "log_length_scale": np.log(0.1)}

    def init_params(rng):
        factors = rng.uniform(0.4, 0.6, len(CENTERS))
        return {"weights": factors * weights, "log_length_scale": np.log(0.15)}

    loss_fn = Partial(compute_radial_basis_loss, truth)
    return Problem(
        loss_fn,
        stack_starts(init_params),
        (rng.uniform(-1, 1, shape), rng.normal(scale=5, size=shape)),
        metric_fn=Partial(
            compute_radial_basis_loss, truth, batch=(np.linspace(-1, 1, 200), 0.0)
        ),
    )


@without_muon
def test_learns_length_scale_beside_large_weights(make_optimizer, baseline_name):
    """Adam at rate 0.1 reaches 1.3, and SGD, with one rate for all leaves, 12.6."""
    errors = compute_late_metrics(make_optimizer, make_length_scale_problem(), 3000)
    threshold = {"sgd": 15, "adam": 1.5}[baseline_name]
    ratios = 1 + errors.max(1) / 25
    assert_median_below(ratios, threshold, "maximum late loss ÷ noise variance")


def compute_splat_loss(image, params, _=None):
    """Renders the sum of axis-aligned Gaussians on the unit square."""
    pixels = jnp.linspace(0, 1, IMAGE_SIZE)[:, None, None]
    offsets = (pixels - params["positions"]) * jnp.exp(-params["log_scales"])
    rows, columns = jnp.unstack(jnp.exp(-(offsets**2) / 2), axis=-1)
    rendered = jnp.einsum("in,jn,nc->ijc", rows, columns, params["colors"])
    return jnp.mean((rendered - image) ** 2)


def init_splats(rng):
    return {
        "positions": rng.uniform(size=(SPLAT_COUNT, 2)),
        "log_scales": np.full((SPLAT_COUNT, 2), np.log(0.07)),
        "colors": rng.uniform(0, 0.5, (SPLAT_COUNT, 3)),
    }


@functools.cache
def make_splat_problem():
    pixels = datasets.load_sample_image("china.jpg")[:416, :416] / 255
    image = pixels.reshape(IMAGE_SIZE, 13, IMAGE_SIZE, 13, 3).mean((1, 3))
    return Problem(
        Partial(compute_splat_loss, image),
        stack_starts(init_splats),
        1000,
        multiplier=make_linear_decay(1000),
    )


def make_group_adam(rates, learning_rate):
    scale_groups = optax.stateless(lambda x, _: jax.tree.map(jnp.multiply, rates, x))
    return optax.chain(optax.adam(learning_rate), scale_groups)


@per_leaf_only
def test_fits_gaussian_splats_in_tables(make_optimizer):
    """The PSNR may be 0.5 dB below Adam's 26.5 dB with a tuned rate for each table."""
    actual, baseline = (
        -10 * np.log10(compute_final_metrics(factory, make_splat_problem()))
        for factory in (make_optimizer, Partial(make_group_adam, SPLAT_ADAM_RATES))
    )
    assert_median_above(actual, np.median(baseline) - 0.5, "PSNR")
