"""Optax's own optimizer tests, run from the installed package on our optimizers.

Their decorators read the lists of optimizers while the test class is defined. So each
module is executed afresh, and its lists are replaced just before its class.
"""

import ast
import importlib.util
import os
from pathlib import Path
from unittest import mock

import jax
import pytest

import optax_fractional as of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized")]

# These are about particular optimizers of Optax, or about none.
NOT_APPLICABLE = ("test_explicit_dtype", "test_eps_underflow", "test_microbatch")
# `AliasTest` and `ContribTest` both define these, so only the latter runs them.
DUPLICATED = (
    "test_optimizers_accept_extra_args",
    "test_optimizers_can_be_wrapped_in_inject_hyperparams",
    "test_preserve_dtype",
    "test_gradient_accumulation",
)

# `fogd` and `ap_fogdl_certified` have no default for their first argument. These values
# suit the hardest of Optax's problems, Rosenbrock's function.
ARGUMENTS = {
    "ap_fogdl": {},
    "ap_fogdl_adam": {},
    "ap_fogdl_muon": {},
    "fogd": {"learning_rate": 1e-3, "momentum": 0.9},
    "ap_fogdl_certified": {"smoothness": 1800.0},
}
OPTIMIZERS = [{"opt_name": k, "opt_kwargs": v} for k, v in ARGUMENTS.items()]
UNWRAPPED = [x | {"wrapper_name": None, "wrapper_kwargs": None} for x in OPTIMIZERS]
# A rate certified by a global bound needs more steps on the complex Rosenbrock
# function than `AliasTest` allows. `ContribTest` covers that optimizer.
UNCERTIFIED = [x for x in OPTIMIZERS if x["opt_name"] != "ap_fogdl_certified"]


def load_test_class(module_name, class_name, excluded=(), **replacements):
    """Returns a test class of Optax, defined with `replacements` as globals."""
    file = Path(importlib.util.find_spec(module_name).origin)
    statements = ast.parse(file.read_bytes()).body
    class_index = [getattr(x, "name", None) for x in statements].index(class_name)
    namespace = {"__name__": module_name}

    def execute_statements(body):
        exec(compile(ast.Module(body, type_ignores=[]), file, "exec"), namespace)

    # The sharding tests overwrite XLA_FLAGS, so let JAX read it first.
    jax.devices()
    with mock.patch.dict(os.environ):
        execute_statements(statements[:class_index])
    missing = replacements.keys() - namespace.keys()
    assert not missing, f"{module_name} no longer defines {missing}"
    namespace.update(replacements)
    execute_statements([statements[class_index]])

    test_class = namespace[class_name]
    for name in list(vars(test_class)):
        if name.startswith(NOT_APPLICABLE + excluded):
            delattr(test_class, name)
    return test_class


TestAlias = load_test_class(
    "optax._src.alias_test",
    "AliasTest",
    excluded=DUPLICATED,
    _OPTIMIZERS_UNDER_TEST=UNCERTIFIED,
    _get_opt=lambda _, name: getattr(of, name),
)
TestContrib = load_test_class(
    "optax.contrib._common_test",
    "ContribTest",
    _MAIN_OPTIMIZERS_UNDER_TEST=UNWRAPPED,
    _ALL_OPTIMIZERS_UNDER_TEST=UNWRAPPED,
    _get_opt_factory=lambda name: getattr(of, name),
)
TestSharding = load_test_class(
    "optax._src.sharding_test",
    "ShardingTest",
    OPTIMIZERS={name: getattr(of, name)(**x) for name, x in ARGUMENTS.items()},
)
pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices")(TestSharding)
