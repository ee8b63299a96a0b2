"""Parameters split over 8 devices follow the same path as on one device.

Paths are compared in float64, because the devices sum in another order and the secants
amplify the rounding error.
"""

import functools
import math
import re

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import optax_fractional as of
from tests.support.cases import (
    CASES,
    CASES_BY_NAME,
    FACTORY_CASES,
    RATE_CASES,
    parametrize_cases,
)
from tests.support.quadratic import apply_quadratic_step, compute_value_and_grad
from tests.support.training import train
from tests.support.trees import (
    assert_trees_close,
    get_statistics,
    get_types,
    index_tree,
)

pytestmark = [
    pytest.mark.usefixtures("strict_promotion", "x64"),
    pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices"),
]

MUON_CASE = CASES_BY_NAME["ap_fogdl_muon"]
STEP_COUNT = 20
AXES = ("rows", "columns")
SHAPES = {"bias": [(512,), (320,)], "kernel": [(128, 64)]}
# One leaf is split over one axis, one is replicated, and one is split over both axes.
SPECS = {"bias": [jax.P("rows"), jax.P()], "kernel": [jax.P(*AXES)]}
ROW_SPECS = SPECS | {"kernel": [jax.P("rows")]}
# Scalars may be packed in one vector. Every shard is larger than this.
MAX_PACKED_SIZE = 32
# `init` also sums the rows and the columns of each matrix.
MAX_INIT_SIZE = 1024
COLLECTIVES = r"all-\w+|reduce-scatter|collective-\w+"


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4, 2), AXES, axis_types=(axis_type, axis_type))


def sample_tree(seed):
    rng = np.random.default_rng(seed)
    return {
        name: [rng.uniform(-0.04, 0.04, shape) for shape in shapes]
        for name, shapes in SHAPES.items()
    }


PARAMS, OPTIMUM = sample_tree(1), sample_tree(0)


def shard_tree(tree, mesh):
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS)
    return jax.device_put(tree, shardings)


def run_steps(optimizer, params, optimum, specs=None):
    """Returns the final parameters and statistics; `specs` names the manual axes."""
    centers, structure = jax.tree.flatten(optimum)
    axes = [()] * len(centers) if specs is None else jax.tree.leaves(specs)

    def compute_global_value_and_grad(params, _):
        # The gradient of a shard's whole loss would sum replicated leaves over devices.
        total, grads = 0, []
        for leaf, center, names in zip(
            jax.tree.leaves(params), centers, axes, strict=True
        ):
            value, grad = compute_value_and_grad(leaf, optimum=center)
            total, grads = total + jax.lax.psum(value, tuple(names)), [*grads, grad]
        return total, structure.unflatten(grads)

    result = train(
        optimizer, params, compute_global_value_and_grad, STEP_COUNT, has_value=True
    )
    return result.params, get_statistics(result.state)


@functools.cache
def run_on_one_device(case):
    return jax.jit(run_steps, static_argnums=0)(case.optimizer, PARAMS, OPTIMUM)


def assert_same_path(case, result):
    assert_trees_close(result, run_on_one_device(case), rtol=1e-6, atol=1e-12)


def assert_only_sums_are_communicated(case, compiled, max_size=MAX_PACKED_SIZE):
    pattern = rf"= (.*?) ({COLLECTIVES})(?:-start)?\("
    collectives = re.findall(pattern, compiled.as_text())
    assert collectives or not case.is_adaptive, "An adaptive rate needs a reduction."
    if case.factory is of.ap_fogdl_muon:
        return  # Orthogonalization multiplies sharded matrices.
    for result, operation in collectives:
        assert operation == "all-reduce"
        for shape in re.findall(r"\[([\d,]+)\]", result):
            assert math.prod(map(int, shape.split(","))) <= max_size, result


def assert_sharded_like_params(state, params):
    """Each leaf is sharded like the parameter of its shape, or else replicated."""
    shardings = {leaf.shape: leaf.sharding for leaf in jax.tree.leaves(params)}
    for leaf in jax.tree.leaves(state):
        if leaf.shape in shardings:
            assert leaf.sharding.is_equivalent_to(shardings[leaf.shape], leaf.ndim)
        else:
            assert leaf.sharding.is_fully_replicated
            # The largest is the factored second moment.
            assert leaf.size <= 512 + 320 + 128 + 64


@pytest.mark.parametrize(
    ("case", "axis_type"),
    [(case, AxisType.Auto) for case in FACTORY_CASES]
    + [(case, AxisType.Explicit) for case in [*RATE_CASES, MUON_CASE]],
    ids=lambda value: value.name,
)
@pytest.mark.slow
def test_sharded_over_a_mesh(case, axis_type):
    mesh = make_mesh(axis_type)
    params, optimum = shard_tree(PARAMS, mesh), shard_tree(OPTIMUM, mesh)
    with jax.set_mesh(mesh):
        state = case.optimizer.init(params)
        assert_sharded_like_params(state, optimum)
        run_step = functools.partial(apply_quadratic_step, case.optimizer)
        # A compiled function rejects inputs whose sharding has changed.
        lowered = jax.jit(run_step, donate_argnums=1).lower(params, state, optimum)
        compiled = lowered.compile()
        for _ in range(STEP_COUNT):
            params, state, *_ = jax.block_until_ready(compiled(params, state, optimum))
    assert_sharded_like_params((params, state), optimum)
    assert_only_sums_are_communicated(case, compiled)
    assert_same_path(case, (params, get_statistics(state)))


@parametrize_cases(RATE_CASES)
@pytest.mark.slow
def test_sharded_by_jit_alone(case):
    """The optimizer is traced without a mesh, and one leaf is large."""
    sharding = NamedSharding(make_mesh(), jax.P(AXES))
    params = {"bias": np.zeros(512), "table": np.zeros((1024, 512))}
    run = jax.jit(functools.partial(run_steps, case.optimizer), in_shardings=sharding)
    assert_only_sums_are_communicated(
        case, run.lower(params, params).compile(), MAX_INIT_SIZE
    )


@parametrize_cases(CASES)
def test_explicit_shardings_are_stable_and_survive_an_abstract_init(case):
    def get_specs(tree):
        return jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, tree)

    mesh, transform = make_mesh(AxisType.Explicit), case.build_transform()
    params = shard_tree(PARAMS, mesh)
    with jax.set_mesh(mesh):
        state = transform.init(params)
        shapes = jax.eval_shape(lambda tree: tree, params)
        assert get_types(transform.init(shapes)) == get_types(state)
        result = jax.eval_shape(transform.update, params, state, params, value=1.0)
        assert get_specs(result) == get_specs((params, state))


def build_with_axis_name(case, axis_name, param_specs=None):
    arguments = case.select_arguments(axis_name=axis_name, param_specs=param_specs)
    return case.build_optimizer(**arguments)


def jit_shard_map(function, in_specs, out_specs):
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return jax.jit(jax.shard_map(function, mesh=make_mesh(), check_vma=True, **specs))


@parametrize_cases(FACTORY_CASES)
@pytest.mark.slow
def test_axis_name_under_shard_map_with_split_and_replicated_leaves(case):
    run = functools.partial(
        run_steps, build_with_axis_name(case, AXES, SPECS), specs=SPECS
    )
    arguments = shard_tree(PARAMS, make_mesh()), shard_tree(OPTIMUM, make_mesh())
    mapped = jit_shard_map(run, (SPECS, SPECS), (SPECS, jax.P()))
    compiled = mapped.lower(*arguments).compile()
    assert_only_sums_are_communicated(case, compiled, MAX_INIT_SIZE)
    assert_same_path(case, compiled(*arguments))


@parametrize_cases(CASES)
@pytest.mark.parametrize("specs", [SPECS, ROW_SPECS], ids=["both_axes", "one_axis"])
def test_state_initialized_outside_passes_through_shard_map(case, specs):
    """`check_vma` rejects this unless every statistic is the same on all devices."""
    optimizer = build_with_axis_name(case, AXES, specs)
    state = jax.eval_shape(optimizer.init, PARAMS)
    state_specs = optax.tree.map_params(
        optimizer,
        lambda _, spec: spec,
        state,
        specs,
        transform_non_params=lambda _: jax.P(),
    )
    update = functools.partial(optimizer.update, value=1.0)
    mapped = jit_shard_map(update, (specs, state_specs, specs), (specs, state_specs))
    _, new_state = jax.eval_shape(mapped, PARAMS, state, PARAMS)
    chex.assert_trees_all_equal_shapes(new_state, state)


@parametrize_cases(FACTORY_CASES, where=lambda case: case.is_adaptive)
def test_replicated_parameters_need_no_axis_name(case):
    mapped = jit_shard_map(
        functools.partial(run_steps, case.optimizer), jax.P(), jax.P()
    )
    assert "all_reduce" not in mapped.lower(PARAMS, OPTIMUM).as_text()


@parametrize_cases([*RATE_CASES, MUON_CASE])
@pytest.mark.slow
def test_axis_name_under_pmap(case):
    def split_leaf(leaf):
        return leaf.reshape(8, -1, *leaf.shape[1:])

    specs = jax.tree.map(lambda _: jax.P("i"), PARAMS)
    run = functools.partial(run_steps, build_with_axis_name(case, "i"), specs=specs)
    shards = jax.tree.map(split_leaf, (PARAMS, OPTIMUM))
    params, statistics = jax.device_get(jax.pmap(run, "i")(*shards))
    params = jax.tree.map(np.concatenate, params)
    for device in range(8):
        assert_same_path(case, (params, index_tree(statistics, device)))
