"""Reads each leaf's rate from an optimizer state."""

import operator
from typing import Any

import jax
import optax

from optax_fractional import _trees
from optax_fractional._rates.diagnostics import LeafDiagnostics
from optax_fractional._transforms.scalar_rate import ScaleByApFogdlState
from optax_fractional._transforms.wrapper import WrapWithApFogdlState


def _has_rate(node: Any) -> bool:
    return isinstance(node, ScaleByApFogdlState | WrapWithApFogdlState)


def get_diagnostics(state: optax.OptState) -> dict[str, LeafDiagnostics]:
    """Returns the rate and the step of the last update for each leaf. Works under jit.

    Args:
        state: A state that contains the state of `ap_fogdl`, `ap_fogdl_adam`,
            `ap_fogdl_muon`, `wrap_with_ap_fogdl` or `scale_by_ap_fogdl`, at any depth.
            Under NNX, pass `optimizer.opt_state`.

    Returns:
        A dictionary from each leaf's path, such as `"dense/kernel"`, to its scalars.
        If two optimizers have a path in common, every path starts with that of its
        optimizer in `state`. The batch axes of a state from `jax.vmap` are kept.

    Raises:
        ValueError: If `state` contains no such state.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_fractional import ap_fogdl_adam, get_diagnostics
        >>> optimizer, params = ap_fogdl_adam(), {"dense": {"bias": jnp.ones(2)}}
        >>> _, state = optimizer.update(params, optimizer.init(params), params)
        >>> print(get_diagnostics(state)["dense/bias"].damping)
        1.0
    """
    nodes = jax.tree.leaves_with_path(_trees.unbox_variables(state), _has_rate)
    rate_states = [(prefix, node) for prefix, node in nodes if _has_rate(node)]
    if not rate_states:
        raise ValueError(
            f"Got a `state` of type {type(state).__name__} that contains no adaptive "
            "rate. Pass the state of ap_fogdl, ap_fogdl_adam, ap_fogdl_muon or "
            "wrap_with_ap_fogdl, or of a chain that contains one."
        )
    rows = [
        (prefix, path, jax.tree.map(operator.itemgetter((..., index)), x.diagnostics))
        for prefix, x in rate_states
        for index, (path, _) in enumerate(jax.tree.leaves_with_path(x.prev_params))
    ]
    diagnostics = {_trees.format_path(path): leaf for _, path, leaf in rows}
    if len(diagnostics) == len(rows):
        return diagnostics
    return {_trees.format_path(prefix + path): leaf for prefix, path, leaf in rows}
