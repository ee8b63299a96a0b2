"""Runs each test on each untuned optimizer, or on one that does not train."""

import functools
import re

import optax
import pytest
from jax.tree_util import Partial

import optax_fractional
from tests.convergence.checks import RIEMANN_LIOUVILLE
from tests.convergence.known_faults import KNOWN_FAULTS

OPTIMIZER_NAMES = ["ap_fogdl", "ap_fogdl_adam", "ap_fogdl_muon"]


def make_zero_optimizer(*_args, **_options):
    return optax.set_to_zero()


@functools.cache
def get_factory(name):
    if name == RIEMANN_LIOUVILLE:
        return Partial(
            functools.partial(optax_fractional.ap_fogdl, derivative="riemann_liouville")
        )
    return Partial(getattr(optax_fractional, name))


@pytest.fixture(params=OPTIMIZER_NAMES)
def optimizer_name(request):
    return request.param


@pytest.fixture
def make_optimizer(optimizer_name, pytestconfig):
    """The factory, as a pytree that can be an argument of a jitted function."""
    if pytestconfig.getoption("untrained"):
        return Partial(make_zero_optimizer)
    return get_factory(optimizer_name)


@pytest.fixture
def baseline_name(optimizer_name):
    """SGD for `ap_fogdl`, which also has one rate for all leaves, and else Adam."""
    return "sgd" if optimizer_name == "ap_fogdl" else "adam"


@pytest.fixture(autouse=True)
def mark_known_faults(request):
    for pattern, reason in KNOWN_FAULTS.items():
        if re.search(pattern, request.node.name):
            request.applymarker(
                pytest.mark.xfail(reason=reason, raises=AssertionError, strict=False)
            )


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Inverts each test's outcome under `--untrained`."""
    if not pyfuncitem.config.getoption("untrained"):
        return (yield)
    with pytest.raises(AssertionError):
        yield
    return True
