"""Settings for the whole suite. Precision stays at JAX's default, float32."""

import os

import jax
import pytest

pytest.register_assert_rewrite("tests.support")

# Compilation dominates the suite's time, and takes a quarter less at this level.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")

# This has no effect on an array that is not sharded over a mesh.
jax.config.update("jax_num_cpu_devices", 8)

THIRD_PARTY_WARNINGS = [
    "jax.sharding.SingleDeviceSharding is deprecated:DeprecationWarning:orbax",
    "Specifying a key will be required:UserWarning:optax.transforms._adding",
]


def pytest_addoption(parser):
    parser.addoption(
        "--untrained",
        action="store_true",
        help="substitute optax.set_to_zero() for the optimizer in tests/convergence, "
        "and require an AssertionError from each test there",
    )


def pytest_configure(config):
    for warning in THIRD_PARTY_WARNINGS:
        # Unlike `-W`, this setting matches the module as a regular expression.
        config.addinivalue_line("filterwarnings", f"ignore:{warning}.*")


@pytest.fixture
def strict_promotion():
    """Makes implicit rank promotion and implicit dtype promotion errors."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def unoptimized():
    """Halves the time of tests whose runs are tiny."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
