"""The Caputo and Riemann–Liouville directions, and their order and terminal."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_fractional import _trees, _validation
from optax_fractional._numerics import cast_to_real, evaluate_schedule

type DerivativeName = Literal["caputo", "riemann_liouville"]
# A number, a schedule, or a prefix of the parameter tree whose leaves are those.
type Order = Any
# None, a number, or a prefix of the parameter tree whose leaves are those or arrays.
type Terminal = Any

FIXED_RATE_ALPHA = 0.9
ADAPTIVE_RATE_ALPHA = 0.99
DELTA = 1e-4
# At a small δ the Riemann–Liouville direction is mostly the gradient's sign, whose mean
# over minibatches does not vanish at the optimum.
RIEMANN_LIOUVILLE_DELTA = 1.0
# Replaces a δ that a cast to float16 has rounded to 0: the smallest positive float16.
_MIN_FLOAT16_DELTA = 2.0**-24


@dataclasses.dataclass(frozen=True)
class Derivative:
    """A fractional derivative with validated arguments."""

    name: DerivativeName
    alpha: Order
    delta: ArrayLike
    f_min: ArrayLike = 0.0
    terminal: Terminal = None

    def __post_init__(self) -> None:
        if self.name == "caputo":
            check_order = functools.partial(
                _validation.check_number,
                is_valid=lambda x: 0 < x < 2,
                expected="an order in (0, 2), such as 0.9",
            )
        elif self.name == "riemann_liouville":
            check_order = functools.partial(
                _validation.check_number,
                is_valid=lambda x: 0 < x <= 1,
                expected="an order in (0, 1]: with the Riemann–Liouville derivative, "
                "`alpha` > 1 can give an ascent direction",
            )
        else:
            raise ValueError(
                f"Got derivative={self.name!r}. Pass 'caputo' or 'riemann_liouville'."
            )
        # Training changes an NNX variable in place, so its value is read once.
        object.__setattr__(self, "terminal", _trees.unbox_variables(self.terminal))
        if self.alpha is None:
            check_order("alpha", None)
        for path, order in jax.tree.leaves_with_path(self.alpha):
            name = f"alpha{jax.tree_util.keystr(path)}"
            check_order(name + "(0)" * callable(order), _get_initial_order(order))
        for path, terminal in jax.tree.leaves_with_path(self.terminal):
            if not getattr(terminal, "shape", ()):
                name = f"terminal{jax.tree_util.keystr(path)}"
                _validation.check_number(
                    name, terminal, lambda _: True, "None, a finite number or an array"
                )
        _validation.check_positive("delta", self.delta)
        _validation.check_number(
            "f_min", self.f_min, lambda _: True, "a finite lower bound on the loss"
        )

    @property
    def is_scheduled(self) -> bool:
        return any(map(callable, jax.tree.leaves(self.alpha)))

    def compute_directions(
        self,
        grads: optax.Updates,
        params: optax.Params,
        steps: optax.Params,
        value: Any,
        step_count: ArrayLike,
    ) -> tuple[optax.Updates, optax.Params, list[jax.Array]]:
        """Returns the trees of d and of the metric P = h^(1−α) / Γ(2−α).

        The third result has (1−α)·|g| for each leaf with a fixed terminal. At a small
        α, that is the relative change of P in a step of rate 1.
        """
        if self.name == "riemann_liouville":
            _validation.check_loss_value(value)
        paths, structure = jax.tree.flatten_with_path(params)

        @functools.cache
        def evaluate_scalars(index: int, dtype: Any) -> tuple[Any, ...]:
            """Returns α, log Γ(2−α), δ and f − f_min, once for all leaves."""
            alpha = evaluate_schedule(orders[index], step_count, dtype)
            delta = cast_to_real(self.delta, dtype)
            delta = jnp.where(delta <= 0, _MIN_FLOAT16_DELTA, delta)
            gap = None
            if self.name == "riemann_liouville":
                gap = cast_to_real(value, dtype) - cast_to_real(self.f_min, dtype)
            return alpha, jax.lax.lgamma(2 - alpha), delta, gap

        orders, order_structure = jax.tree.flatten(self.alpha)
        order_indices = jax.tree.unflatten(order_structure, range(len(orders)))
        directions, metrics, sensitivities = [], [], []
        for (path, param), grad, step, order_index, terminal in zip(
            paths,
            jax.tree.leaves(grads),
            jax.tree.leaves(steps),
            _trees.broadcast_prefix("alpha", order_indices, params),
            _trees.broadcast_prefix("terminal", self.terminal, params),
            strict=True,
        ):
            if order_index is None:
                name = f"alpha{jax.tree_util.keystr(path)}"
                raise ValueError(f"Got {name}=None for an array. Pass its order.")
            if jnp.ndim(terminal if terminal is not None else 0):
                _validation.check_shape("terminal", path, terminal, param)
            offset = (
                step if terminal is None else param - jnp.asarray(terminal, step.dtype)
            )
            scalars = evaluate_scalars(order_index, param.real.dtype)
            direction, metric = _compute_direction(grad, offset, *scalars)
            directions.append(direction)
            metrics.append(metric)
            if terminal is not None:
                sensitivities.append((1 - scalars[0]) * jnp.abs(grad))
        return (
            jax.tree.unflatten(structure, directions),
            jax.tree.unflatten(structure, metrics),
            sensitivities,
        )


@jax.jit
def _compute_direction(
    grad: jax.Array,
    offset: jax.Array,
    alpha: jax.Array,
    log_gamma: jax.Array,
    delta: jax.Array,
    gap: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns d and P for one leaf. `gap` is None for the Caputo derivative."""
    distance = jnp.abs(offset) + delta
    # On a CPU, exp and log are faster than a power.
    metric = jnp.exp((1 - alpha) * jnp.log(distance) - log_gamma)
    if gap is not None:
        # h^(−α) / Γ(1−α) = P·(1−α)/h, which has no pole at α = 1.
        slope = (1 - alpha) * jnp.maximum(gap, 0) / distance
        grad = alpha * grad + slope * jnp.sign(grad)
    return metric * grad, metric


def _get_initial_order(order: Any) -> Any:
    return order(jnp.zeros((), jnp.int32)) if callable(order) else order
