"""Converts optimizer states of formats 1 and 2 to the present layout."""

import functools
from typing import Any

import optax

from optax_fractional._migration.rates import convert_rate
from optax_fractional._migration.stored_tree import StoredNode, read_tree


def migrate_state(
    stored: Any,
    optimizer: optax.GradientTransformation,
    params: optax.Params,
    *,
    weight_dimension_numbers: Any = None,
) -> optax.OptState:
    """Converts a state of `optimizer` in any released format to the present layout.

    θ_{t−1}, the gradients, the moments and the step counts are kept exactly, except
    that `ap_fogdl_muon` factors its second moment and keeps its slow mean only at a
    nonzero `memory_weight`. The rate restarts at about the length of the last stored
    step. The states of other transforms in a chain are copied.

    Args:
        stored: The state as nested dictionaries and lists, as returned by
            `flax.serialization.msgpack_restore`, or by Orbax without a target.
        optimizer: The optimizer of the stored run, with its chain and wrappers.
        params: The parameters that were stored with the state.
        weight_dimension_numbers: That argument of `ap_fogdl_muon`, if it has one.

    Returns:
        A state like `optimizer.init(params)`.

    Raises:
        ValueError: If `stored` is not such a state. The message names the path.
    """
    convert = functools.partial(convert_rate, weight_dimension_numbers)
    return read_tree(StoredNode(stored, "stored"), optimizer.init(params), convert)
