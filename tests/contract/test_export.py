"""Every transform exports for accelerators and with symbolic shapes."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import optax_fractional as of
from tests.support.cases import CASES, FACTORY_CASES, parametrize_cases
from tests.support.quadratic import (
    UpdateInput,
    make_update_inputs,
    map_update_inputs,
    replay_updates,
)
from tests.support.trees import assert_trees_close

pytestmark = pytest.mark.usefixtures("strict_promotion")

HOST_QUERIES = ["default_backend", "device_count", "local_device_count", "devices"]


def export_update(case, inputs, **options):
    """Exports `init` and the first `update` as one function of `inputs`."""
    replay = jax.jit(functools.partial(replay_updates, case.build_transform()))
    return jax.export.export(replay, **options)(inputs)


def export_for_accelerators(case):
    params = {"bias": jnp.ones(3, "float32"), "kernel": jnp.ones((4, 3), "bfloat16")}
    inputs = [UpdateInput(params, params, jnp.float32(1))]
    return export_update(case, inputs, platforms=["cuda", "tpu"]).mlir_module()


@parametrize_cases(CASES)
def test_exports_for_cuda_and_tpu_without_querying_the_host(case, monkeypatch):
    for name in HOST_QUERIES:
        monkeypatch.delattr(jax, name)
    module = export_for_accelerators(case)
    assert "callback" not in re.sub(r"(?m)^#loc.*", "", module)
    assert "f64>" not in module


@parametrize_cases(FACTORY_CASES)
@pytest.mark.usefixtures("x64")
def test_x64_adds_no_float64_operation(case):
    """Only under x64 can a NumPy constant or a default dtype become float64."""
    pattern = r"(?m)= \"?(\w+\.\w+).*f64>+(?: loc\S*)?$"
    operations = re.findall(pattern, export_for_accelerators(case))
    # Python numbers are lowered as float64 scalars and converted before any use.
    assert set(operations) <= {"stablehlo.constant"}


@parametrize_cases(FACTORY_CASES)
def test_exports_with_symbolic_shapes(case):
    # A "bias" of two dimensions is a stack, and the state depends on its length.
    inputs = map_update_inputs(lambda x: [x["kernel"]], make_update_inputs()[:1])
    shape = jax.export.symbolic_shape("rows, columns")
    specs = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(shape if leaf.ndim else (), leaf.dtype),
        inputs,
    )
    if case.factory is of.ap_fogdl_muon:
        with pytest.raises(ValueError, match="symbolic"):
            export_update(case, specs)
    else:
        expected = replay_updates(case.build_transform(), inputs)
        assert_trees_close(export_update(case, specs).call(inputs), expected, rtol=1e-5)
