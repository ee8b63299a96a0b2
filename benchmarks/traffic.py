"""The data that one update moves between 8 simulated devices, for a sharded GPT.

python -m benchmarks.traffic
"""

import math
import re

import jax
import optax
from jax.sharding import AxisType, NamedSharding

from examples.common import gpt
from examples.common.tables import format_table
from optax_fractional import ap_fogdl, ap_fogdl_adam, ap_fogdl_muon

DEVICE_COUNT = 8
MODEL = gpt.GPT(layer_count=4, width=256, head_count=8)
COLLECTIVE_PATTERN = r"= (.*?) (?:all-[\w-]+|reduce-scatter|collective-\w+)\("


def measure_traffic(
    optimizer: optax.GradientTransformation, shapes: optax.Params, axis_type: AxisType
) -> float:
    """Returns the size of one device's results of collectives, over that of `shapes`.

    Each leaf is split along its first dimension.
    """
    mesh = jax.make_mesh((DEVICE_COUNT,), ("devices",), (axis_type,))
    sharding = NamedSharding(mesh, jax.P("devices"))
    with jax.set_mesh(mesh):
        params = jax.device_put(optax.tree.zeros_like(shapes), sharding)
        state = optimizer.init(params)
        program = jax.jit(optimizer.update).lower(params, state, params).compile()
    results = " ".join(re.findall(COLLECTIVE_PATTERN, program.as_text()))
    element_count = sum(
        math.prod(map(int, re.findall(r"\d+", shape)))
        for shape in re.findall(r"\[([\d,]*)\]", results)
    )
    return element_count / optax.tree.size(params)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    jax.config.update("jax_platforms", "cpu")
    shapes = jax.eval_shape(lambda: gpt.initialize_params(MODEL, jax.random.key(0)))
    rows = [
        [factory.__name__]
        + [
            f"{measure_traffic(factory(), shapes, axis_type):.2g}"
            for axis_type in (AxisType.Auto, AxisType.Explicit)
        ]
        for factory in (ap_fogdl, ap_fogdl_adam, ap_fogdl_muon)
    ]
    print(format_table(["Received ÷ parameters", "Automatic axes", "Explicit"], rows))


if __name__ == "__main__":
    main()
