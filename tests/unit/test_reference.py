"""The optimizers against NumPy, the directions against mpmath, α = 1 against Optax."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from jax.extend import core

import optax_fractional as of
from tests.support import reference
from tests.support.cases import GrowingBound

pytestmark = pytest.mark.usefixtures("x64")

RL = {"derivative": "riemann_liouville"}
PAIRS = {
    "fogd": (
        lambda: of.fogd(0.05, alpha=0.6),
        lambda: reference.FixedRate(0.05, alpha=0.6),
    ),
    "fogd, momentum": (
        lambda: of.fogd(0.01, momentum=0.5),
        lambda: reference.FixedRate(0.01, momentum=0.5),
    ),
    "fogd, rl": (
        lambda: of.fogd(1e-3, delta=0.1, **RL),
        lambda: reference.FixedRate(1e-3, delta=0.1),
    ),
    "ap_fogdl": (of.ap_fogdl, reference.ScalarRate),
    "ap_fogdl, other settings": (
        lambda: of.ap_fogdl(alpha=0.4, delta=1e-6, amplification=1.2),
        lambda: reference.ScalarRate(0.4, 1e-6, 1.2),
    ),
    "ap_fogdl, rl": (
        lambda: of.ap_fogdl(**RL),
        lambda: reference.ScalarRate(delta=1.0),
    ),
    "ap_fogdl_adam": (of.ap_fogdl_adam, reference.LeafRateOnAdam),
    "ap_fogdl_adam, decay": (
        lambda: of.ap_fogdl_adam(weight_decay=0.1),
        lambda: reference.LeafRateOnAdam(0.1),
    ),
    "certified": (
        lambda: of.ap_fogdl_certified(GrowingBound()),
        lambda: reference.CertifiedRate(GrowingBound().within),
    ),
    "certified, rl": (
        lambda: of.ap_fogdl_certified(3.0, **RL),
        lambda: reference.CertifiedRate(lambda _: 3.0),
    ),
}


class Setting(NamedTuple):
    noise: float
    multiplier: Callable = lambda t: 1.0  # what a later transform does to each step
    distance: float = 10.0


SETTINGS = {
    "exact": Setting(0.0),
    "noisy": Setting(0.3),
    "warm-up and decay": Setting(0.3, lambda t: min((t + 1) / 20, 40 / (t + 1), 1.0)),
    "amplified": Setting(0.3, lambda t: 4.0 if t % 30 < 3 else 0.9),
    "far": Setting(30.0, distance=1e3),
}


@functools.cache
def compile_optimizer(name):
    optimizer = PAIRS[name][0]()
    return optimizer.init, jax.jit(optimizer.update)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", PAIRS)
def test_every_step_agrees_with_numpy(name, setting):
    (init, update), compute_expected = compile_optimizer(name), PAIRS[name][1]()
    (noise, multiplier, distance), rng = SETTINGS[setting], np.random.default_rng(0)
    curvatures, optimum = np.logspace(-3, 0, 12), distance * rng.normal(size=12)
    theta = previous = rng.normal(size=12)
    state = init(theta)
    for t in range(120):
        error = theta - optimum
        value = curvatures @ error**2 / 2 + np.sum(1 + np.cos(theta)) / 10
        g = curvatures * error - np.sin(theta) / 10 + noise * rng.normal(size=12)
        g *= 30 if noise and t in (0, 50) else 1
        actual, state = update(g, state, theta, value=value)
        gap = value if "rl" in name else None
        expected = compute_expected(g, theta, theta - previous, gap)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=f"step {t}")
        theta, previous = theta + multiplier(t) * expected, theta
        if t > 2 and np.linalg.norm(g) < 1e-7:
            break  # From here on, rounding determines the secants.


@pytest.mark.parametrize("alpha", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("slope", [2.5, -0.7])
def test_directions_are_the_fractional_derivatives_of_an_affine_loss(alpha, slope):
    previous, theta, delta, value, f_min = 1.0, 1.3, 0.01, 4.0, 0.5
    h, sign = theta - previous + delta, np.sign(slope)

    def compute_exact(f):
        """With the terminal h downhill of θ, mirrored where the slope is negative."""
        return sign * float(mpmath.differint(f, h, alpha, 0).real)

    def compute_direction(transform):
        state = transform.init(jnp.array(previous))
        return transform.update(jnp.array(slope), state, jnp.array(theta), value=value)[
            0
        ]

    # Caputo's derivative is Riemann–Liouville's of f less its value at the terminal.
    with mpmath.workdps(25):
        caputo = compute_exact(lambda x: abs(slope) * x)
        liouville = compute_exact(lambda x: value - f_min + abs(slope) * (x - h))
    np.testing.assert_allclose(
        compute_direction(of.scale_by_caputo(alpha, delta)), caputo, 1e-10
    )
    transform = of.scale_by_riemann_liouville(alpha, delta, f_min)
    np.testing.assert_allclose(compute_direction(transform), liouville, 1e-10)


def compute_updates(optimizer):
    rng, params = np.random.default_rng(0), jnp.ones(3)
    optimizer, history = optax.with_extra_args_support(optimizer), []
    state = optimizer.init(params)
    for grads in rng.normal(size=(5, 3)):
        updates, state = optimizer.update(grads, state, params, value=1.0)
        params, history = params + updates, [*history, updates]
    return np.array(history)


@pytest.mark.parametrize("derivative", ["caputo", "riemann_liouville"])
@pytest.mark.parametrize("momentum", [{}, {"momentum": 0.9, "nesterov": True}])
def test_order_one_is_sgd(derivative, momentum):
    ours = compute_updates(of.fogd(0.1, alpha=1, derivative=derivative, **momentum))
    np.testing.assert_allclose(ours, compute_updates(optax.sgd(0.1, **momentum)), 1e-12)


def count_min_and_max_operations(jaxpr):
    names = "min", "max", "reduce_min", "reduce_max", "clamp"
    own_count = sum(equation.primitive.name in names for equation in jaxpr.eqns)
    return own_count + sum(map(count_min_and_max_operations, core.subjaxprs(jaxpr)))


@pytest.mark.parametrize("make_optimizer", [of.ap_fogdl, of.ap_fogdl_adam])
def test_an_update_has_at_most_32_min_and_max_operations(make_optimizer):
    """Each is a branch of the rule that a reader has to follow."""
    optimizer, params = make_optimizer(), jnp.ones((4, 3))
    traced = jax.make_jaxpr(optimizer.update)(params, optimizer.init(params), params)
    assert 0 < count_min_and_max_operations(traced.jaxpr) <= 32
