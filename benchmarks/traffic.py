"""The traffic and the share of work of each of 8 simulated devices, for a sharded GPT.

python -m benchmarks.traffic
"""

import functools
import math
import re

import jax
import optax
from jax.sharding import AxisType, NamedSharding

import optax_fractional
from examples.common import gpt
from examples.common.tables import format_table

DEVICE_COUNT = 8
AXIS_NAME = "devices"
AXIS_TYPES = AxisType.Auto, AxisType.Explicit, AxisType.Manual
MODEL = gpt.GPT(layer_count=4, width=256, head_count=8)
COLLECTIVE_PATTERN = r"= (.*?) (?:all-[\w-]+|reduce-scatter|collective-\w+)\("


def compile_update(
    optimizer: optax.GradientTransformation, shapes: optax.Params, axis_type: AxisType
) -> jax.stages.Compiled:
    """Compiles one update, with each leaf split along its first dimension.

    For `AxisType.Manual`, the optimizer needs `axis_name=AXIS_NAME`.
    """
    is_manual = axis_type == AxisType.Manual
    mesh_type = AxisType.Auto if is_manual else axis_type
    mesh = jax.make_mesh((DEVICE_COUNT,), (AXIS_NAME,), (mesh_type,))
    spec = jax.P(AXIS_NAME)
    with jax.set_mesh(mesh):
        params = jax.device_put(
            optax.tree.zeros_like(shapes), NamedSharding(mesh, spec)
        )
        if not is_manual:
            state = optimizer.init(params)
            return jax.jit(optimizer.update).lower(params, state, params).compile()

        # Each device keeps its own state, so no spec depends on the state's layout.
        map_shards = functools.partial(
            jax.shard_map, in_specs=spec, out_specs=spec, check_vma=False
        )
        add_axis = functools.partial(jax.tree.map, lambda leaf: leaf[None])

        def run_local_update(
            grads: optax.Updates, state: optax.OptState, params: optax.Params
        ) -> tuple[optax.Updates, optax.OptState]:
            state = jax.tree.map(lambda leaf: leaf[0], state)
            updates, state = optimizer.update(grads, state, params)
            return updates, add_axis(state)

        init = map_shards(lambda params: add_axis(optimizer.init(params)))
        state = jax.eval_shape(init, params)
        update = jax.jit(map_shards(run_local_update))
        return update.lower(params, state, params).compile()


def count_received_elements(program: jax.stages.Compiled) -> int:
    """Returns the size of one device's results of all collectives."""
    results = " ".join(re.findall(COLLECTIVE_PATTERN, program.as_text()))
    return sum(
        math.prod(map(int, re.findall(r"\d+", shape)))
        for shape in re.findall(r"\[([\d,]*)\]", results)
    )


def measure_traffic(
    optimizer: optax.GradientTransformation, shapes: optax.Params, axis_type: AxisType
) -> float:
    """Returns the elements that one device receives, over those of `shapes`."""
    program = compile_update(optimizer, shapes, axis_type)
    return count_received_elements(program) / sum(
        leaf.size for leaf in jax.tree.leaves(shapes)
    )


def count_matmul_flops(program: jax.stages.Compiled) -> int:
    """Returns one device's FLOPs in matrix products, for a program without loops."""
    text = program.as_text()
    shapes = {
        name: list(map(int, re.findall(r"\d+", shape)))
        for name, shape in re.findall(r"(%\S+) = \w+\[([\d,]*)\]", text)
    }
    pattern = r"(%\S+) = \S+ dot\((%[^,]+),.*?lhs_contracting_dims=\{(\d+)\}"
    return sum(
        2 * math.prod(shapes[result]) * shapes[operand][int(axis)]
        for result, operand, axis in re.findall(pattern, text)
    )


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    jax.config.update("jax_platforms", "cpu")
    shapes = jax.eval_shape(lambda: gpt.initialize_params(MODEL, jax.random.key(0)))
    rows = []
    for name in "ap_fogdl", "ap_fogdl_adam", "ap_fogdl_muon":
        optimizer = getattr(optax_fractional, name)(axis_name=AXIS_NAME)
        ratios = [measure_traffic(optimizer, shapes, x) for x in AXIS_TYPES]
        rows.append([f"{name}: received ÷ parameters", *(f"{x:.2g}" for x in ratios)])

    transform = optax_fractional.scale_by_orthogonalization(axis_name=AXIS_NAME)
    programs = [compile_update(transform, shapes, x) for x in AXIS_TYPES]
    update = jax.jit(transform.update)
    total = count_matmul_flops(update.lower(shapes, optax.EmptyState()).compile())
    shares = [f"{count_matmul_flops(x) / total * DEVICE_COUNT:.2f}/8" for x in programs]
    rows.append(["ap_fogdl_muon: share of Newton–Schulz FLOPs", *shares])
    print(format_table(["One device", "Automatic", "Explicit", "shard_map"], rows))


if __name__ == "__main__":
    main()
