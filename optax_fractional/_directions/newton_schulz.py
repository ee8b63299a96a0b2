"""The Newton–Schulz iteration, on one device or on a group that shares a matrix."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optax_fractional._directions.device_group import DeviceGroup
from optax_fractional._numerics import square_modulus, widen

type Coefficients = tuple[float, float, float]

# Three steps map singular values in [0.03, 1] into [0.95, 1.05]. Each further step
# divides the lower end by 3, down to 0.001, and narrows the result.
LOWER_BOUND = 0.03
MIN_LOWER_BOUND = 0.001
# Each step is fitted on a wider range than it receives, which absorbs rounding errors.
UPPER_MARGIN = 1.01
# The Gram matrix squares the condition number, so it is recomputed after these steps.
MAX_GRAM_STEP_COUNT = 3
# From this ratio of the sides on, iterating on the Gram matrix takes fewer operations.
MIN_GRAM_ASPECT_RATIO = 1.6
# Keeps zero matrices finite. All others have an element of modulus 1.
EPSILON = 1e-12


def _fit_polynomial(lower: float, upper: float) -> np.ndarray:
    """Returns the minimax fit of 1 by a·x + b·x³ + c·x⁵, by the Remez algorithm."""
    points = np.linspace(lower, upper, 4)
    for _ in range(20):
        system = np.stack([points, points**3, points**5, [1, -1, 1, -1]], axis=1)
        a, b, c, _ = np.linalg.solve(system, np.ones(4))
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return np.array([a, b, c])


@functools.cache
def compute_coefficients(step_count: int) -> tuple[Coefficients, ...]:
    """Returns the coefficients of x, x³ and x⁵ in each step.

    Each polynomial is the minimax fit of 1 on the range of the one before, as in Amsel
    et al.'s Polar Express.
    """
    lower, upper = max(LOWER_BOUND * 3.0 ** (3 - step_count), MIN_LOWER_BOUND), 1.0
    steps = []
    for _ in range(step_count):
        upper *= UPPER_MARGIN
        # A fit on a wider range would map some large singular values to nearly zero.
        fit_lower = max(lower, LOWER_BOUND * upper / UPPER_MARGIN)
        a, b, c = _fit_polynomial(fit_lower, upper).tolist()
        steps.append((a, b, c))
        lower, upper = (a * x + b * x**3 + c * x**5 for x in (lower, upper))
    return tuple(steps)


def _multiply(x: jax.Array, y: jax.Array, formula: str = "sij,sjk->sik") -> jax.Array:
    """Returns x·y in at least float32, without an accelerator's implicit rounding."""
    dtype = jnp.dtype("float32") if x.itemsize < 4 else x.dtype
    precision = "highest" if dtype == x.dtype else None
    return jnp.einsum(formula, x, y, precision=precision, preferred_element_type=dtype)


def _apply_steps(
    x: jax.Array,
    gram: jax.Array,
    factor: jax.Array,
    steps: Sequence[Coefficients],
    group: DeviceGroup,
) -> jax.Array:
    """Applies `steps` to factor·x, whose Gram matrix is `gram`, touching x once.

    A step multiplies x by Z = a + b·gram + c·gram², and so turns gram into Z·gram·Z.
    Each device of `group` computes its own columns of every product.
    """
    dtype = x.dtype
    identity = jnp.eye(x.shape[1], dtype=gram.dtype)[None]

    def make_step(
        gram: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, Callable]:
        """Returns this device's columns of Z, and a function that multiplies by Z."""
        a, b, c = coefficients
        rounded = gram.astype(dtype)
        square = _multiply(rounded, group.take_columns(rounded))
        z = group.take_columns(a * identity + b * gram) + c * square
        if group.size == 1:
            return z, lambda y: _multiply(z.astype(dtype), y.astype(dtype))

        # Horner's rule needs no other device's columns of Z.
        def multiply_by_z(y: jax.Array) -> jax.Array:
            inner = b * widen(y) + c * _multiply(rounded, y.astype(dtype))
            return a * widen(y) + _multiply(rounded, inner.astype(dtype))

        return z, multiply_by_z

    product, multiply_by_z = make_step(gram, steps[0])
    if len(steps) == 1 and group.size > 1:
        return multiply_by_z(factor * widen(x))
    for coefficients in steps[1:]:
        gram = multiply_by_z(multiply_by_z(group.take_columns(gram)))
        gram = group.gather_columns(gram)
        _, multiply_by_z = make_step(gram, coefficients)
        product = multiply_by_z(product)
    return _multiply(group.gather_columns((factor * product).astype(dtype)), x)


def _orthogonalize_in_dtype(
    x: jax.Array, *, dtype: DTypeLike, step_count: int, group: DeviceGroup
) -> jax.Array:
    """Returns the polar factors of `x`, at the norms of `x`."""
    _, row_count, column_count = x.shape
    is_wide = column_count * group.size >= MIN_GRAM_ASPECT_RATIO * row_count
    is_precise = jnp.finfo(dtype).bits >= 32
    period = MAX_GRAM_STEP_COUNT if is_wide and is_precise else 1
    steps = compute_coefficients(step_count)

    def compute_gram(x: jax.Array) -> jax.Array:
        return group.compute_sum(_multiply(x, x.conj(), "sij,skj->sik"))

    def compute_squares(x: jax.Array) -> jax.Array:
        return square_modulus(x).sum((1, 2), keepdims=True) + EPSILON

    polar = x.astype(dtype)
    gram = compute_gram(polar)
    # ‖x·xᴴ‖ bounds the largest singular value more tightly than ‖x‖² does.
    factor = (compute_squares(gram) ** -0.25).astype(gram.dtype)
    gram *= factor**2
    for start in range(0, step_count, period):
        if start:
            polar = polar.astype(dtype)
            gram, factor = compute_gram(polar), jnp.ones((), gram.dtype)
        polar = _apply_steps(polar, gram, factor, steps[start : start + period], group)
    polar = polar.astype(x.dtype)
    input_squares, polar_squares = (
        group.gather_columns(compute_squares(y)).sum(2, keepdims=True)
        for y in (x, polar)
    )
    return polar * jnp.sqrt(input_squares / polar_squares).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class NewtonSchulz:
    """The options of the iteration; `scale_by_orthogonalization` describes them."""

    step_count: int
    dtype: DTypeLike | None

    @functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
    def orthogonalize(self, matrices: jax.Array, group: DeviceGroup) -> jax.Array:
        """Equalizes the singular values of each wide matrix in a stack, at its norm.

        Optax exports its iteration only inside `scale_by_muon`, which adds a momentum
        buffer and has a NaN derivative at zero.

        Args:
            matrices: Of shape (stack, rows, columns), in at least float32.
            group: The devices over which the columns are split.
        """

        def iterate_in(dtype: DTypeLike) -> Callable[[jax.Array], jax.Array]:
            return functools.partial(
                _orthogonalize_in_dtype,
                dtype=dtype,
                step_count=self.step_count,
                group=group,
            )

        # Squares that underflow would leave a norm at which the iteration diverges.
        maxima = jax.lax.stop_gradient(jnp.abs(matrices)).max((1, 2), keepdims=True)
        maxima = group.gather_columns(maxima).max(2, keepdims=True)
        normalizer = jnp.where(maxima < jnp.finfo(maxima.dtype).tiny, 1, maxima)
        normalizer = normalizer.astype(matrices.dtype)
        x = matrices / normalizer
        if self.dtype is None and x.dtype == jnp.float32:
            x = jax.lax.platform_dependent(
                x, cpu=iterate_in(x.dtype), default=iterate_in(jnp.bfloat16)
            )
        elif self.dtype is None or jnp.iscomplexobj(x):
            x = iterate_in(x.dtype)(x)
        else:
            x = iterate_in(jax.dtypes.canonicalize_dtype(self.dtype))(x)
        return x * normalizer
