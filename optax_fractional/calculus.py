"""The Caputo and Riemann–Liouville derivatives of a scalar function, by quadrature.

The optimizers use the leading terms of these derivatives. This module evaluates the
defining integrals themselves.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

__all__ = ["caputo", "riemann_liouville"]

_Function = Callable[..., Any]
_MARGIN = 16  # How far above its background a value must stand to count as real.


def caputo(
    f: Callable[..., ArrayLike],
    alpha: ArrayLike,
    terminal: ArrayLike = 0.0,
    *,
    n: int | None = None,
    num_nodes: int = 401,
) -> Callable[..., jax.Array]:
    """Creates the Caputo derivative of order `alpha` of a scalar function.

    With c the terminal and n − 1 < α < n, it is

        1/Γ(n−α) · ∫ f⁽ⁿ⁾(τ) · |x − τ|^(n−α−1) dτ    over the interval between c and x.

    An integer order gives the ordinary derivative, on either side of the terminal.
    For other orders the result at x = c is 0, or NaN if f⁽ⁿ⁾(c) is not finite.

    Args:
        f: A real function of a real scalar, smooth between the terminal and x. At
            the terminal itself f⁽ⁿ⁻¹⁾ need only be continuous, as `x**0.5` is at 0.
        alpha: The order α, a positive number.
        terminal: The point c at which the derivative's memory starts.
        n: α rounded up. Needed only when `alpha` is traced, because it sets how
            often `f` is differentiated. A traced α outside (n − 1, n] gives NaN.
        num_nodes: The number of quadrature nodes. Raise it if `f` has dozens of
            oscillations, or a narrow peak, between the terminal and x.

    Returns:
        A function of a scalar x that passes any further arguments on to `f`. It
        computes in the precision of x and the terminal, and in at least float32.

    Examples:
        >>> from optax_fractional import calculus
        >>> half_derivative = calculus.caputo(lambda x: x + 5, alpha=0.5)
        >>> print(f"{half_derivative(1.0):.4f}")  # 2/√π
        1.1284
    """
    return _differentiate(_caputo, f, alpha, terminal, n, num_nodes)


def riemann_liouville(
    f: Callable[..., ArrayLike],
    alpha: ArrayLike,
    terminal: ArrayLike = 0.0,
    *,
    n: int | None = None,
    num_nodes: int = 401,
) -> Callable[..., jax.Array]:
    """Creates the Riemann–Liouville derivative of order `alpha` of a scalar function.

    With c the terminal and n − 1 < α < n, it is the n-th derivative by x of

        1/Γ(n−α) · ∫ f(τ) · |x − τ|^(n−α−1) dτ    over the interval between c and x.

    An integer order gives the ordinary derivative, on either side of the terminal.
    For other orders the result at x = c is NaN: it has a pole there unless f(c) = 0.

    Args:
        f: A real function of a real scalar, smooth between the terminal and x. At
            the terminal itself it need only be bounded; at a terminal of 0 it may
            grow like `x**-0.5`.
        alpha: The order α, a positive number.
        terminal: The point c at which the derivative's memory starts.
        n: α rounded up. Needed only when `alpha` is traced, because it sets how
            often `f` is differentiated. A traced α outside (n − 1, n] gives NaN.
        num_nodes: The number of quadrature nodes. Raise it if `f` has dozens of
            oscillations, or a narrow peak, between the terminal and x.

    Returns:
        A function of a scalar x that passes any further arguments on to `f`. It
        computes in the precision of x and the terminal, and in at least float32.

    Examples:
        >>> from optax_fractional import calculus
        >>> half_derivative = calculus.riemann_liouville(lambda x: 1.0, alpha=0.5)
        >>> print(f"{half_derivative(1.0):.4f}")  # 1/√π: not 0 for a constant
        0.5642
    """
    return _differentiate(_riemann_liouville, f, alpha, terminal, n, num_nodes)


def _differentiate(
    rule: _Function,
    f: _Function,
    alpha: Any,
    terminal: ArrayLike,
    n: int | None,
    num_nodes: int,
) -> Callable[..., jax.Array]:
    """Checks the arguments and wraps `rule` as a function of x."""
    if not callable(f):
        raise ValueError(f"`f` must be a function, got {f!r}. Pass it uncalled.")
    if not isinstance(num_nodes, numbers.Integral) or num_nodes < 3:
        raise ValueError(
            f"`num_nodes` must be an integer of at least 3, got {num_nodes!r}. "
            "The default suits most functions."
        )
    _check_scalar("terminal", terminal)
    _check_scalar("alpha", alpha)
    traced = isinstance(alpha, jax.core.Tracer)
    if not traced:
        alpha = float(alpha)
    order = _integer_order(alpha, n)

    def derivative(x: ArrayLike, *args: Any, **kwargs: Any) -> jax.Array:
        _check_scalar("x", x)
        dtype = jnp.promote_types(jnp.result_type(x, terminal, float), jnp.float32)
        x, start = jnp.asarray(x, dtype), jnp.asarray(terminal, dtype)
        derivatives = [lambda t: jnp.asarray(f(t, *args, **kwargs), dtype)]
        for _ in range(order):
            derivatives.append(jax.grad(derivatives[-1]))
        if not traced and alpha == order:
            return derivatives[-1](x)
        beta = jnp.asarray(order - alpha, dtype)
        result = rule(derivatives, beta, start, x, _tanh_sinh(num_nodes, dtype))
        return jnp.where((order - 1 < alpha) & (alpha <= order), result, jnp.nan)

    return derivative


def _check_scalar(name: str, value: Any) -> None:
    numeric = isinstance(value, (numbers.Real, np.ndarray, jax.Array))
    if not numeric or np.ndim(value) or np.iscomplexobj(value):
        raise ValueError(
            f"`{name}` must be a real scalar, got {value!r}. "
            "Use `jax.vmap` to evaluate several values."
        )


def _integer_order(alpha: Any, n: int | None) -> int:
    """Returns the n with n − 1 < α ≤ n."""
    if isinstance(alpha, jax.core.Tracer):
        if not isinstance(n, numbers.Integral) or n < 1:
            raise ValueError(
                f"`n` must be a positive integer when `alpha` is traced, got {n!r}. "
                "Pass alpha rounded up, for example n=1 for 0 < alpha <= 1."
            )
        return int(n)
    if not 0 < alpha < math.inf:
        raise ValueError(
            f"`alpha` must be positive and finite, got {alpha!r}. "
            "Use 0.5 for the half derivative, for example."
        )
    if n not in (None, math.ceil(alpha)):
        raise ValueError(
            f"`n` must be alpha={alpha!r} rounded up, got {n!r}. Leave it out."
        )
    return math.ceil(alpha)


@functools.cache
def _tanh_sinh(num_nodes: int, dtype: Any) -> tuple[np.ndarray, ...]:
    """Returns nodes u in (0, 1), 1 − u without cancellation, and the weights."""
    # Stopping eps² short of each end integrates u^(−1/2) to working precision.
    end = math.asinh(-2 * math.log(jnp.finfo(dtype).eps) / math.pi)
    t, spacing = np.linspace(-end, end, num_nodes, retstep=True)
    nodes = 1 / (1 + np.exp(-math.pi * np.sinh(t)))
    weights = spacing * math.pi * np.cosh(t) * nodes * nodes[::-1]
    return tuple(array.astype(dtype) for array in (nodes, nodes[::-1], weights))


def _sample(f: _Function, start: jax.Array, end: jax.Array, nodes: Any) -> jax.Array:
    """Evaluates f at the nodes, but never at `start`, where it may be singular."""
    points = start + (end - start) * nodes
    return jax.vmap(f)(jnp.where(points == start, end, points))


def _power(step: jax.Array, beta: jax.Array) -> jax.Array:
    """Returns |step|^β / Γ(1+β), the kernel's integral."""
    return jnp.abs(step) ** beta * jnp.exp(-gammaln(1 + beta))


def _caputo(
    derivatives: list[_Function],
    beta: jax.Array,
    terminal: jax.Array,
    x: jax.Array,
    quadrature: tuple[np.ndarray, ...],
) -> jax.Array:
    """Evaluates the derivative of order n − β from f, f′, …, f⁽ⁿ⁾."""
    nodes, remaining, weights = quadrature
    *_, primitive, integrand = derivatives
    step = x - terminal

    # The kernel is integrated exactly against the integrand's value at x. What is
    # left is bounded at x, even as β → 0.
    at_x = integrand(x)
    deviation = _sample(integrand, terminal, x, nodes) - at_x
    correction = jnp.sum(weights * remaining ** (beta - 1) * deviation)

    # An integrand with a pole has mass closer to the terminal than any node, and its
    # primitive tells how much. Without a pole the difference is only rounding error.
    primitive_at_x = primitive(x)
    captured = step * (at_x + jnp.sum(weights * deviation))
    missed = primitive_at_x - primitive(terminal) - captured
    size = jnp.abs(deviation)
    has_pole = size.max() > _MARGIN * jnp.sum(weights * size)
    resolved = jnp.abs(missed) > _MARGIN * jnp.finfo(x.dtype).eps * abs(primitive_at_x)
    missed = jnp.where(has_pole & resolved & (beta > 0), missed, 0)
    correction += missed / jnp.where(step == 0, 1, step)

    return _power(step, beta) * (at_x + beta * correction)


def _riemann_liouville(
    derivatives: list[_Function],
    beta: jax.Array,
    terminal: jax.Array,
    x: jax.Array,
    quadrature: tuple[np.ndarray, ...],
) -> jax.Array:
    """Evaluates the derivative of order n − β from f, f′, …, f⁽ⁿ⁾.

    The interval is split in two. On the half by the terminal the kernel is smooth
    and takes the n derivatives. On the half by x, f is smooth and takes them, which
    gives a Caputo derivative and n boundary terms at the middle.
    """
    nodes, remaining, weights = quadrature
    middle = (terminal + x) / 2
    half = x - middle
    result = _caputo(derivatives, beta, middle, x, quadrature)

    # `kernel` runs through the derivatives of |s|^β / Γ(1+β) at s = half.
    kernel = _power(half, beta)
    for k, lower in enumerate(reversed(derivatives[:-1])):
        kernel *= (beta - k) / half
        result += kernel * lower(middle)

    minus_alpha = beta - (len(derivatives) - 1)
    width = (middle - terminal) / half  # 1, but for the rounding of `middle`
    decay = (1 + width * remaining) ** (minus_alpha - 1)
    values = _sample(derivatives[0], terminal, middle, nodes)
    result += kernel * minus_alpha * width * jnp.sum(weights * decay * values)
    return jnp.where((half == 0) & (beta == 0), derivatives[-1](x), result)
