"""The time and memory that one step takes, beside Adam's and Prodigy's.

python -m benchmarks.step_cost [--quick] [--cases COUNT,LEAVES,DTYPE,API,BATCH ...]
"""

import argparse
import json
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import optax
from tqdm import tqdm

from benchmarks.harness import interfaces, torch_peers
from benchmarks.harness.formatting import format_number
from benchmarks.harness.timing import time_interleaved
from examples.common.tables import format_table
from optax_fractional import ap_fogdl, ap_fogdl_adam, ap_fogdl_muon, fogd

OPTIMIZERS = {
    "Adam": optax.adam(1e-4),
    "Prodigy": optax.contrib.prodigy(),
    "fogd": fogd(1e-3),
    "ap_fogdl": ap_fogdl(),
    "ap_fogdl_adam": ap_fogdl_adam(),
    "ap_fogdl_muon": ap_fogdl_muon(),
}


class Case(NamedTuple):
    parameters: float
    leaves: int = 16
    dtype: str = "float32"
    interface: str = "jit"
    batch_size: int = 32

    @classmethod
    def parse(cls, text: str) -> Self:
        count, leaves, dtype, interface, batch_size = text.split(",")
        if interface not in interfaces.INTERFACES:
            raise ValueError(interface)
        return cls(float(count), int(leaves), dtype, interface, int(batch_size))


CASES = [
    *(Case(count, interface="update") for count in (1e3, 1e5, 1e7, 1e8)),
    Case(1e7, dtype="bfloat16", interface="update"),
    Case(2.5e6, leaves=124, interface="update"),
    Case(1e7, leaves=500, interface="update"),
    *(Case(count) for count in (1e3, 1e5, 1e7, 1e8)),
    Case(1e7, batch_size=256),
    Case(1e7, dtype="bfloat16"),
    *(Case(1e7, interface=name) for name in ("scan", "TrainState", "nnx")),
]
QUICK_CASES = [Case(1e3, 2, interface=name) for name in ("update", "scan")]


def _count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _make_step(function: Callable, carry: Any, *inputs: Any) -> Callable[[], None]:
    def run_step() -> None:
        nonlocal carry
        carry = jax.block_until_ready(function(carry, *inputs))

    return run_step


def measure_case(case: Case, names: Sequence[str]) -> dict[str, dict[str, float]]:
    params = interfaces.make_params(case.parameters, case.leaves, case.dtype)
    size, results, steps, lengths = _count_bytes(params), {}, {}, {}
    for name in names:
        optimizer = OPTIMIZERS[name]
        make_program = interfaces.INTERFACES[case.interface]
        program = make_program(optimizer, params, case.batch_size)
        start_time = time.perf_counter()
        compiled = program.jitted.lower(program.carry, *program.inputs).compile()
        results[name] = {
            "compile_seconds": time.perf_counter() - start_time,
            "state": _count_bytes(jax.eval_shape(optimizer.init, params)) / size,
            "temporaries": compiled.memory_analysis().temp_size_in_bytes / size,
        }
        steps[name] = _make_step(program.jitted, program.carry, *program.inputs)
        lengths[name] = program.step_count
    if case == Case(1e7, interface="update"):
        steps |= torch_peers.make_steps(jax.tree.leaves(params))
    # Reading and writing the parameters in place measures the memory's bandwidth.
    negate = jax.jit(lambda tree: jax.tree.map(jax.lax.neg, tree), donate_argnums=0)
    times = time_interleaved(steps | {"stream": _make_step(negate, params)})
    stream = times.pop("stream")
    for name, seconds in times.items():
        result = results.setdefault(name, {})
        result["seconds"] = seconds / lengths.get(name, 1)
        if "state" in result and case.interface == "update":
            # At least: read the gradients, and read and write the params and the state.
            result["bandwidth"] = (1.5 + result["state"]) * stream / seconds
    return results


def format_tables(results: list[tuple[Case, dict]]) -> str:
    text = ""
    for key, title, unit in [
        ("seconds", "Milliseconds a step", 1e3),
        ("compile_seconds", "Seconds to compile", 1),
        ("state", "State ÷ parameters", 1),
        ("temporaries", "Temporaries ÷ parameters", 1),
        ("bandwidth", "Per cent of the memory's bandwidth", 100),
    ]:
        found = [(case, r) for case, r in results if any(key in x for x in r.values())]
        if not found:
            continue
        names = list(dict.fromkeys(n for _, r in found for n in r if key in r[n]))
        rows = (
            [
                f"{c.interface}, {c.parameters:.2g}, {c.leaves} leaves, {c.dtype}"
                + f", batch {c.batch_size}" * (c.interface != "update"),
                *(format_number(unit * r[n][key]) if n in r else "" for n in names),
            ]
            for c, r in found
        )
        text += f"### {title}\n\n{format_table(['', *names], rows)}\n\n"
    return text


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="check that it all runs")
    parser.add_argument("--cases", nargs="+", type=Case.parse, metavar="CASE")
    parser.add_argument(
        "--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS)
    )
    parser.add_argument("--output", type=pathlib.Path, default="results")
    args = parser.parse_args(argv)
    cases = args.cases or (QUICK_CASES if args.quick else CASES)

    args.output.mkdir(parents=True, exist_ok=True)
    results = []
    for case in tqdm(cases, "cases", disable=None):
        results.append((case, measure_case(case, args.optimizers)))
        (args.output / "step_cost.json").write_text(json.dumps(results))
    text = format_tables(results)
    (args.output / "step_cost.md").write_text(text)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n\n{text}")


if __name__ == "__main__":
    main()
