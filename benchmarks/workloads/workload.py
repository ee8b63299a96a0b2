"""The interface between a workload's definition and the benchmark."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from .data import DataSource

SIZES = ("quick", "small", "large")
QUICK_STEP_COUNT = 16


class Problem(NamedTuple):
    """A model and its data. The functions are pure, and take `data` as an argument.

    Attributes:
        data: A tree of arrays, which stays on the device.
        initialize_params: Maps (data, key) to the parameters.
        compute_batch_loss: Maps (params, data, key) to the loss on a random batch.
        compute_validation_loss: Maps (params, data) to the score of a run.
    """

    data: Any
    initialize_params: Callable[[Any, jax.Array], optax.Params]
    compute_batch_loss: Callable[[optax.Params, Any, jax.Array], jax.Array]
    compute_validation_loss: Callable[[optax.Params, Any], jax.Array]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A problem in each of `SIZES`.

    Attributes:
        create_problem: Maps the size and the data source to the problem.
        step_counts: The reference length of the sizes "small" and "large".
        rate_exponents: The base-2 logarithm of the rate at which AdamW's grid starts,
            for the same sizes.
        is_held_out: Whether the workload is excluded from every choice of defaults.
        recommended_method: The optimizer that the README recommends for this kind of
            workload.
    """

    create_problem: Callable[[str, DataSource], Problem]
    step_counts: dict[str, int]
    rate_exponents: dict[str, int]
    is_held_out: bool = False
    recommended_method: str = "ap_fogdl_muon"

    def get_step_count(self, size: str) -> int:
        return QUICK_STEP_COUNT if size == "quick" else self.step_counts[size]

    def get_rate_exponent(self, size: str) -> int:
        return self.rate_exponents["small" if size == "quick" else size]
