"""Devices share the orthogonalization, and reproduce the result of one device."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

from benchmarks import traffic
from optax_fractional import scale_by_orthogonalization

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("strict_promotion"),
    pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices"),
]
parametrize_axis_types = pytest.mark.parametrize(
    "axis_type", traffic.AXIS_TYPES, ids=str
)

AXES = ("data", "model")
# Each tree gives the shape and the spec of every leaf.
TREES = {
    "mixed": {
        "bias": ((16,), jax.P("data")),
        "query": ((16, 2, 8), jax.P("data", "model")),
        "out": ((2, 8, 16), jax.P("model", None, "data")),
        "scanned": ((2, 16, 16), jax.P(None, ("model", "data"))),
        "split_short_side": ((8, 45), jax.P(AXES)),
        "replicated": ((2, 21, 5), jax.P()),
        "experts": ((2, 4, 8, 24), jax.P(None, "data", None, "model")),
    },
    "blocks": {
        **{f"square_{i}": ((32, 32), jax.P(*AXES)) for i in range(12)},
        **{f"up_{i}": ((32, 128), jax.P(*AXES)) for i in range(2)},
        **{f"down_{i}": ((128, 32), jax.P(*AXES)) for i in range(2)},
    },
    "replicated": {"layers": ((8, 32, 32), jax.P())},
    "experts": {"experts": ((2, 8, 16, 32), jax.P(None, AXES))},
}


def sample_grads(name):
    rng = np.random.default_rng(0)
    return {key: np.float32(rng.normal(size=x[0])) for key, x in TREES[name].items()}


def get_specs(name):
    return {key: spec for key, (_, spec) in TREES[name].items()}


def orthogonalize(grads, **options):
    return scale_by_orthogonalization(**options).update(grads, optax.EmptyState())[0]


def shard_grads(grads, specs, axis_types):
    mesh = jax.make_mesh((4, 2), AXES, axis_types)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return mesh, jax.device_put(grads, shardings)


@functools.cache
def compile_program(name, axis_type=None):
    """Returns the compiled orthogonalization and its argument; None is one device."""
    function, grads, specs = orthogonalize, sample_grads(name), get_specs(name)
    if axis_type == AxisType.Manual:
        mesh, grads = shard_grads(grads, specs, (AxisType.Auto,) * 2)
        local = functools.partial(orthogonalize, axis_name=AXES, param_specs=specs)
        function = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=specs)
    elif axis_type is not None:
        _, grads = shard_grads(grads, specs, (axis_type,) * 2)
    return jax.jit(function).lower(grads).compile(), grads


def assert_matches_one_device(name, result):
    program, grads = compile_program(name)
    chex.assert_trees_all_close(*jax.device_get((result, program(grads))), atol=1e-3)


@parametrize_axis_types
@pytest.mark.parametrize("name", TREES)
def test_result_matches_one_device_and_keeps_its_sharding(name, axis_type):
    program, grads = compile_program(name, axis_type)
    result = program(grads)
    assert_matches_one_device(name, result)
    for key, leaf in result.items():
        assert leaf.sharding.is_equivalent_to(grads[key].sharding, leaf.ndim), key


@parametrize_axis_types
@pytest.mark.parametrize("name", ["blocks", "replicated", "experts"])
def test_devices_share_the_work_with_bounded_traffic(name, axis_type):
    program, grads = compile_program(name, axis_type)
    total = traffic.count_matmul_flops(compile_program(name)[0])
    assert 0 < total / 8 <= traffic.count_matmul_flops(program) <= 1.5 * total / 8
    assert traffic.count_received_elements(program) <= 2 * optax.tree.size(grads)


@parametrize_axis_types
def test_experts_stay_on_their_devices(axis_type):
    program, _ = compile_program("experts", axis_type)
    assert not re.search(traffic.COLLECTIVE_PATTERN, program.as_text())


@pytest.mark.parametrize(
    "axis_types",
    [
        (AxisType.Auto,) * 2,
        (AxisType.Explicit,) * 2,
        (AxisType.Explicit, AxisType.Auto),
    ],
    ids=["automatic", "explicit", "mixed"],
)
@pytest.mark.parametrize("mapped_axis", [None, "data"])
def test_vmap_and_derivatives_match_one_device(axis_types, mapped_axis):
    def compute_loss(grads):
        result = orthogonalize(grads)
        return jnp.sum(result**3), result

    def run(grads):
        derivatives = jax.vmap(jax.grad(compute_loss, has_aux=True))(grads)
        return derivatives, jax.vmap(orthogonalize)(grads)

    grads = np.float32(np.random.default_rng(0).normal(size=(4, 8, 12)))
    expected = jax.device_get(jax.jit(run)(grads))
    mesh, grads = shard_grads(grads, jax.P(mapped_axis, "model"), axis_types)
    with jax.set_mesh(mesh):
        result = jax.device_get(jax.jit(run)(grads))
    chex.assert_trees_all_close(result, expected, atol=1e-2)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_eager_update_matches_one_device(axis_type):
    _, grads = compile_program("replicated", axis_type)
    assert_matches_one_device("replicated", orthogonalize(grads))


@pytest.mark.parametrize("other_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_shard_map_over_part_of_the_mesh_matches_one_device(other_type):
    mesh, grads = shard_grads(
        sample_grads("blocks"), get_specs("blocks"), (other_type,) * 2
    )
    function = jax.shard_map(
        functools.partial(orthogonalize, axis_name="data"),
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
        axis_names={"data"},
    )
    with jax.set_mesh(mesh):
        result = jax.jit(function)(grads)
    assert_matches_one_device("blocks", result)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_host_arrays_use_the_current_mesh(axis_type):
    grads = sample_grads("replicated")
    with jax.set_mesh(jax.make_mesh((4, 2), AXES, (axis_type,) * 2)):
        result = jax.jit(orthogonalize)(grads)
        program = jax.jit(orthogonalize, in_shardings=jax.P()).lower(grads).compile()
    assert_matches_one_device("replicated", result)
    assert_matches_one_device("replicated", program(grads))
    total = traffic.count_matmul_flops(compile_program("replicated")[0])
    assert traffic.count_matmul_flops(program) == total / 8


def test_pmap_matches_one_device():
    shards = {
        k: x.reshape(8, -1, x.shape[1]) for k, x in sample_grads("blocks").items()
    }
    result = jax.pmap(functools.partial(orthogonalize, axis_name="i"), "i")(shards)
    assert_matches_one_device("blocks", jax.tree.map(np.vstack, jax.device_get(result)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis_name": "modle"}, "axis_name='modle'"),
        ({"axis_name": "i", "param_specs": "i"}, "param_specs='i'"),
    ],
)
def test_invalid_axes_are_rejected_inside_pmap(options, message):
    with pytest.raises(ValueError, match=message):
        jax.pmap(functools.partial(orthogonalize, **options), "i")(np.ones((8, 2, 4)))
