"""The time, the compile time and the memory of one step, beside Optax's optimizers.

python -m benchmarks.step_cost [--suites step compile memory] [--optimizers NAME ...]
python -m benchmarks.step_cost --suites step --cases 1e7,16,float32,jit,32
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

from benchmarks import step_programs
from benchmarks.timing import time_interleaved
from examples.common.tables import format_table
from optax_fractional import ap_fogdl, ap_fogdl_adam, ap_fogdl_muon, fogd

OPTIMIZERS = {
    "Adam": optax.adam(1e-4),
    "AdamW": optax.adamw(1e-4),
    "Prodigy": optax.contrib.prodigy(),
    "Muon": optax.contrib.muon(1e-4),
    "fogd": fogd(1e-3),
    "ap_fogdl": ap_fogdl(),
    "ap_fogdl_adam": ap_fogdl_adam(),
    "ap_fogdl_muon": ap_fogdl_muon(),
}
ELEMENTWISE_NAMES = ("Adam", "Prodigy", "fogd", "ap_fogdl", "ap_fogdl_adam")
MUON_NAMES = ("Adam", "Muon", "ap_fogdl_muon")
# The title of each measurement's table.
TITLES = {
    "milliseconds": "Milliseconds per step",
    "compile_seconds": "Seconds to trace and compile",
    "state": "State ÷ parameters",
    "temporaries": "Temporaries ÷ parameters",
}

# By optimizer, then by a key of `TITLES`.
Measurements = dict[str, dict[str, float]]


def count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def measure_compilation(
    program: step_programs.Program, name: str, params: optax.Params
) -> dict[str, float]:
    start_time = time.perf_counter()
    compiled = program.jitted.lower(program.carry, *program.inputs).compile()
    seconds, size = time.perf_counter() - start_time, count_bytes(params)
    return {
        "compile_seconds": seconds,
        "state": count_bytes(jax.eval_shape(OPTIMIZERS[name].init, params)) / size,
        "temporaries": compiled.memory_analysis().temp_size_in_bytes / size,
    }


def create_step(program: step_programs.Program) -> Callable[[], None]:
    carry = program.carry

    def run_step() -> None:
        nonlocal carry
        carry = jax.block_until_ready(program.jitted(carry, *program.inputs))

    return run_step


class StepCase(NamedTuple):
    """A training step of an MLP, which is compiled and timed."""

    parameter_count: float
    leaf_count: int = 16
    dtype: str = "float32"
    interface: str = "jit"
    batch_size: int = 32
    optimizer_names: Sequence[str] = ELEMENTWISE_NAMES

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            count, leaves, dtype, interface, batch_size = text.split(",")
            case = cls(float(count), int(leaves), dtype, interface, int(batch_size))
        except ValueError:
            case = None
        if not (
            case
            and case.interface in step_programs.INTERFACES
            and case.dtype in ("float32", "bfloat16", "float16")
            and case.parameter_count >= case.leaf_count >= 2
            and case.batch_size >= 1
        ):
            raise argparse.ArgumentTypeError(
                "expected PARAMETERS,LEAVES,DTYPE,INTERFACE,BATCH such as "
                "1e7,16,float32,jit,32, with at least 2 leaves and an interface in "
                f"{list(step_programs.INTERFACES)}; got {text!r}"
            )
        return case

    @property
    def label(self) -> str:
        return (
            f"{self.interface}, {self.parameter_count:.2g}, {self.leaf_count} leaves, "
            f"{self.dtype}, batch {self.batch_size}"
        )

    def measure(self, names: Sequence[str]) -> Measurements:
        params = step_programs.make_mlp_params(
            self.parameter_count, self.leaf_count, self.dtype
        )
        make_program = step_programs.INTERFACES[self.interface]
        programs = {
            name: make_program(OPTIMIZERS[name], params, self.batch_size)
            for name in names
        }
        results = {n: measure_compilation(programs[n], n, params) for n in names}
        times = time_interleaved({name: create_step(programs[name]) for name in names})
        for name, seconds in times.items():
            results[name]["milliseconds"] = 1000 * seconds / programs[name].step_count
        return results


class UpdateCase(NamedTuple):
    """The update alone for the shapes in `params`, which is compiled but not run."""

    label: str
    params: optax.Params
    optimizer_names: Sequence[str]

    def measure(self, names: Sequence[str]) -> Measurements:
        make_program = step_programs.make_abstract_update_program
        return {
            name: measure_compilation(
                make_program(OPTIMIZERS[name], self.params), name, self.params
            )
            for name in names
        }


SUITES: dict[str, list[StepCase | UpdateCase]] = {
    "step": [
        *(StepCase(1e7, interface=name) for name in step_programs.INTERFACES),
        StepCase(1e7, batch_size=256),
        # On a CPU, the orthogonalization of 1e7 parameters takes seconds.
        *(
            StepCase(1e6, interface=name, batch_size=1024, optimizer_names=MUON_NAMES)
            for name in step_programs.INTERFACES
        ),
    ],
    "compile": [
        UpdateCase(
            "update, a transformer's 128 leaves",
            step_programs.make_transformer_params(layer_count=8, width=256),
            ("AdamW", "ap_fogdl_adam", "Muon", "ap_fogdl_muon"),
        )
    ],
    "memory": [
        UpdateCase(
            "update, 24 matrices of 512 × 512",
            step_programs.make_matrix_params(matrix_count=24, width=512),
            ("AdamW", "Muon", "ap_fogdl_muon"),
        )
    ],
}


def format_tables(results: dict[str, Measurements]) -> str:
    """Returns one table for each measurement, with one row for each case."""
    tables = []
    for key, title in TITLES.items():
        cells = {
            label: {name: f"{row[name][key]:,.2f}" for name in row if key in row[name]}
            for label, row in results.items()
        }
        names = [name for name in OPTIMIZERS if any(name in r for r in cells.values())]
        rows = [
            [label, *(row.get(name, "") for name in names)]
            for label, row in cells.items()
            if row
        ]
        if rows:
            tables.append(f"### {title}\n\n{format_table(['Case', *names], rows)}\n")
    return "\n".join(tables)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument(
        "--cases",
        nargs="+",
        type=StepCase.parse,
        metavar="PARAMETERS,LEAVES,DTYPE,INTERFACE,BATCH",
        help="replace the cases of the suite `step`",
    )
    parser.add_argument(
        "--optimizers",
        nargs="+",
        choices=OPTIMIZERS,
        help="replace each case's own optimizers",
    )
    parser.add_argument("--output", type=pathlib.Path, default="results")
    arguments = parser.parse_args(argv)
    suites = SUITES | {"step": arguments.cases or SUITES["step"]}
    cases = [case for name in arguments.suites for case in suites[name]]

    arguments.output.mkdir(parents=True, exist_ok=True)
    results = {}
    for case in tqdm(cases, "Measuring", unit="case"):
        results[case.label] = case.measure(arguments.optimizers or case.optimizer_names)
        text = format_tables(results)
        (arguments.output / "step_cost.json").write_text(json.dumps(results))
        (arguments.output / "step_cost.md").write_text(text, encoding="utf-8")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n\n{text}")


if __name__ == "__main__":
    main()
