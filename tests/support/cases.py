"""The public factories, with the arguments under which the contract tests run them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
import optax
import pytest

import optax_fractional as of
from tests.support.quadratic import SMOOTHNESS


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A public factory with its arguments.

    Attributes:
        name: The test ID.
        factory: The function that builds the transform.
        arguments: The keyword arguments of `factory`.
        step_size: For a `scale_by_*` transform, the size of the descent step that
            `make_optimizer` chains after it.
    """

    name: str
    factory: Callable
    arguments: dict = dataclasses.field(default_factory=dict)
    step_size: float | None = None

    def build_transform(self, **overrides):
        return self.factory(**self.arguments | overrides)

    def inject_hyperparams(self, **overrides):
        """Returns the transform under `inject_hyperparams`; only a mask is static."""
        static_args = self.arguments.keys() & {"weight_decay_mask"}
        factory = optax.inject_hyperparams(self.factory, static_args=static_args)
        return factory(**self.arguments | overrides)

    def make_optimizer(self, transform):
        if self.step_size is None:
            return transform
        return optax.chain(transform, optax.scale(-self.step_size))

    def build_optimizer(self, **overrides):
        return self.make_optimizer(self.build_transform(**overrides))

    @functools.cached_property
    def optimizer(self):
        """Always the same object, so that tests share its compiled programs."""
        return self.build_optimizer()

    @property
    def optimizer_without_diffusion_decay(self):
        """The diagnostics exclude that decay, as they do a weight decay."""
        arguments = self.select_arguments(diffusion_decay=0.0)
        return self.build_optimizer(**arguments) if arguments else self.optimizer

    def has_parameter(self, name):
        return name in inspect.signature(self.factory).parameters

    def select_arguments(self, **arguments):
        """Returns those of `arguments` that the factory accepts."""
        return {k: v for k, v in arguments.items() if self.has_parameter(k)}

    @property
    def needs_params(self):
        return self.factory is not of.scale_by_grunwald_letnikov

    @property
    def needs_value(self):
        return (
            self.factory is of.scale_by_riemann_liouville
            or self.arguments.get("derivative") == "riemann_liouville"
        )

    @property
    def is_adaptive(self):
        return self.has_parameter("axis_name")

    @property
    def is_certified(self):
        return self.factory is of.ap_fogdl_certified

    @property
    def has_estimated_rate(self):
        return self.is_adaptive and not self.is_certified

    @property
    def has_leaf_rates(self):
        return self.has_parameter("b1") or self.has_parameter("direction")

    @property
    def has_gradient_memory(self):
        return (
            self.has_leaf_rates or "momentum" in self.arguments or not self.needs_params
        )

    @property
    def has_weight_decay(self):
        return "weight_decay" in self.arguments


class GrowingBound:
    """A bound on the curvature of the quadratic loss that grows with the radius."""

    def within(self, radius):
        return SMOOTHNESS + 0.01 * radius


def make_kernel_mask(params):
    def is_kernel(path, _):
        return "kernel" in jax.tree_util.keystr(path)

    return jax.tree.map_with_path(is_kernel, params)


_RL = {"derivative": "riemann_liouville"}
# At a fixed rate, the first Riemann–Liouville step grows as δ^−α.
_LARGE_DELTA = {"delta": 0.5}
_FIXED_RATE = {"learning_rate": 0.1}
_BOUND = {"smoothness": SMOOTHNESS}
_DECAY = {"weight_decay": 1e-3, "weight_decay_mask": make_kernel_mask}

# Each factory once, for the tests that compile a program of their own.
FACTORY_CASES = [
    Case("ap_fogdl", of.ap_fogdl),
    Case("ap_fogdl_adam", of.ap_fogdl_adam),
    Case("ap_fogdl_muon", of.ap_fogdl_muon),
    Case("wrap_with_ap_fogdl", of.wrap_with_ap_fogdl, {"direction": optax.trace(0.9)}),
    Case("ap_fogdl_certified-rl", of.ap_fogdl_certified, _BOUND | _RL),
    Case("fogd-momentum", of.fogd, _FIXED_RATE | {"momentum": 0.5, "nesterov": True}),
    Case("scale_by_ap_fogdl-rl", of.scale_by_ap_fogdl, _RL, step_size=1.0),
    Case("scale_by_caputo", of.scale_by_caputo, step_size=0.1),
    Case(
        "scale_by_riemann_liouville",
        of.scale_by_riemann_liouville,
        _LARGE_DELTA,
        step_size=0.1,
    ),
    Case(
        "scale_by_grunwald_letnikov",
        of.scale_by_grunwald_letnikov,
        {"order": -0.1},
        step_size=0.1,
    ),
]
CASES = [
    *FACTORY_CASES,
    Case("ap_fogdl-rl", of.ap_fogdl, _RL),
    Case("ap_fogdl-decay", of.ap_fogdl, _DECAY),
    Case("ap_fogdl-terminal", of.ap_fogdl, {"alpha": 0.7, "terminal": 0.0}),
    Case("ap_fogdl_adam-decay", of.ap_fogdl_adam, _DECAY),
    # A test that runs this case needs a tree with exactly these two keys at its root.
    Case(
        "ap_fogdl_adam-orders",
        of.ap_fogdl_adam,
        {"alpha": {"bias": 1.0, "kernel": 0.9}},
    ),
    Case("ap_fogdl_certified", of.ap_fogdl_certified, _BOUND),
    Case(
        "ap_fogdl_certified-decay",
        of.ap_fogdl_certified,
        {"smoothness": GrowingBound()} | _DECAY,
    ),
    Case("fogd", of.fogd, _FIXED_RATE),
    Case("fogd-rl", of.fogd, _FIXED_RATE | _LARGE_DELTA | _RL),
    Case("scale_by_ap_fogdl", of.scale_by_ap_fogdl, step_size=1.0),
]
CASES_BY_NAME = {case.name: case for case in CASES}
# Each implementation of an adaptive rate once, for variants of a test that is run on
# `FACTORY_CASES`.
RATE_CASES = [
    CASES_BY_NAME[name]
    for name in ["ap_fogdl", "ap_fogdl_adam", "ap_fogdl_certified-rl"]
]


def parametrize_cases(cases, where=lambda case: True):
    """Runs a test for each `case` for which `where` holds."""
    selected = [case for case in cases if where(case)]
    assert selected, "`where` selects no case."
    return pytest.mark.parametrize("case", selected, ids=lambda case: case.name)
