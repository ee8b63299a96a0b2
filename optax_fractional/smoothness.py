"""Smoothness bounds for `ap_fogdl_certified`, computed from the training data.

Each function bounds the curvature of one loss of one model, over the whole data set.
Call it once, outside `jax.jit`. The bounds are derived in `docs/proof.md`.
"""

import dataclasses
import math
import numbers
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import ArrayLike

__all__ = ["Smoothness", "least_squares", "logistic_regression", "sigmoid_network"]

_MAX_BEND = 1 / (6 * math.sqrt(3))  # The largest |σ″| of the sigmoid σ.
_MAX_SLOPE_AND_BEND = 0.0866  # The largest σ′² + ½·|σ″|, rounded up.
_NUM_ARCS = 64  # Ways to share the radius between two layers; overstates it by < 1.3%.


@runtime_checkable
class Smoothness(Protocol):
    """A bound on a loss's curvature that may depend on the size of the weights.

    Any object with a `within` method qualifies. Do not make it callable:
    `optax.inject_hyperparams` would take it for a schedule.

    Examples:
        >>> from optax_fractional import smoothness
        >>> class Quartic:  # for the loss sum(θ**4)
        ...     def within(self, radius):
        ...         return 12 * radius**2
        >>> isinstance(Quartic(), smoothness.Smoothness)
        True
    """

    def within(self, radius: ArrayLike) -> jax.Array:
        """Returns a Lipschitz constant of the gradient on the ball ‖θ‖ ≤ `radius`.

        ‖θ‖ is the Euclidean norm of all parameters together. `radius` may be traced.
        """
        ...


@dataclasses.dataclass(frozen=True)
class _GlobalBound:
    value: float

    def within(self, radius: ArrayLike) -> jax.Array:
        return jnp.full_like(_as_float(radius), self.value)


@dataclasses.dataclass(frozen=True)
class _SigmoidNetworkBound:
    """The comments give each quantity's symbol in `docs/proof.md`."""

    factor: float  # 2·scale/k
    hidden_size: int  # m
    use_bias: bool  # b
    input_moment: float  # λ
    weighted_moment: float  # μ
    largest_input: float  # X
    target_size: float  # Y

    def within(self, radius: ArrayLike) -> jax.Array:
        radius = _as_float(radius)
        # On each arc of the quarter circle, take both layers at their largest.
        angles = np.linspace(0, np.pi / 2, _NUM_ARCS + 1)[1:]
        shares = jnp.asarray(np.sin(angles), radius.dtype)
        first, second = jnp.outer(radius, shares), jnp.outer(radius, shares[::-1])
        return self._bound(first, second).max(axis=1).reshape(radius.shape)

    def _bound(self, first: jax.Array, second: jax.Array) -> jax.Array:
        """Bounds the Hessian's norm, given the norms w and v of the two layers."""
        input_size = math.sqrt(self.input_moment)
        typical = self._activation_norm(first * input_size)  # S
        largest = self._activation_norm(first * self.largest_input)  # S_max
        bend = _MAX_SLOPE_AND_BEND + _MAX_BEND * (largest / 2 - 1 / 4)  # K

        outer = typical**2  # H₂₂
        mixed = input_size * (2 * second * typical + self.target_size) / 4  # H₁₂
        inner = second * (  # H₁₁
            second * self.input_moment * bend + _MAX_BEND * self.weighted_moment
        )
        return self.factor * (
            (inner + outer) / 2 + jnp.hypot((inner - outer) / 2, mixed)
        )

    def _activation_norm(self, preactivation_norm: jax.Array) -> jax.Array:
        saturated = math.sqrt(self.hidden_size)
        hidden = jnp.minimum(saturated, saturated / 2 + preactivation_norm / 4)
        return jnp.sqrt(hidden**2 + self.use_bias)


def least_squares(
    inputs: npt.ArrayLike,
    targets: npt.ArrayLike,
    *,
    use_bias: bool = True,
    scale: float = 1.0,
) -> Smoothness:
    """Bounds the curvature of a linear model's mean squared error, exactly.

    The model is one `Dense` layer. The loss has no factor ½ and averages over rows
    and outputs alike:

        scale * optax.squared_error(inputs @ kernel + bias, targets).mean()

    Args:
        inputs: The training inputs, of shape (rows, features).
        targets: The training targets, of shape (rows,) or (rows, outputs).
        use_bias: Whether the layer has a bias.
        scale: The loss's multiplier: 0.5 for `optax.l2_loss(...).mean()`, the number
            of outputs for a sum over outputs, `targets.size` for a sum over all.

    Returns:
        A bound that is the same for every radius.

    Examples:
        >>> from optax_fractional import smoothness
        >>> bound = smoothness.least_squares([[2.0], [-2.0]], [1.0, 0.0])
        >>> print(bound.within(10.0))
        8.0
    """
    design = _design_matrix(inputs, use_bias)
    num_outputs = _columns("targets", targets, len(design)).shape[1]
    return _GlobalBound(2 * _check_scale(scale) * _moment(design) / num_outputs)


def logistic_regression(
    inputs: npt.ArrayLike,
    labels: npt.ArrayLike,
    *,
    softmax: bool | None = None,
    use_bias: bool = True,
    scale: float = 1.0,
) -> Smoothness:
    """Bounds the curvature of a linear classifier's mean cross-entropy.

    The model is one `Dense` layer, `logits = inputs @ kernel + bias`. The loss is

        scale * optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    which averages over rows and outputs alike, or with `softmax=True` one of

        scale * optax.softmax_cross_entropy(logits, labels).mean()
        scale * optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    Args:
        inputs: The training inputs, of shape (rows, features).
        labels: Probabilities of shape (rows,) or (rows, outputs), or for a softmax
            class indices of shape (rows,).
        softmax: Whether the loss is a softmax cross-entropy, even of two classes.
            It defaults to False for one column of labels and is required for more.
        use_bias: Whether the layer has a bias.
        scale: The loss's multiplier, such as the number of rows for a sum over rows.

    Returns:
        A bound that is the same for every radius. The sigmoid loss attains it at 0.

    Examples:
        >>> from optax_fractional import smoothness
        >>> bound = smoothness.logistic_regression([[2.0], [-2.0]], [1, 0])
        >>> print(bound.within(10.0))
        1.0
    """
    design = _design_matrix(inputs, use_bias)
    columns = _columns("labels", labels, len(design))
    num_outputs = columns.shape[1]
    if softmax is None and num_outputs > 1:
        raise ValueError(
            f"`softmax` is required for labels of shape {columns.shape}, got None. "
            "Pass True for a softmax cross-entropy or False for one sigmoid a column."
        )
    if softmax and num_outputs == 1:
        curvature = 1 / 2
    elif columns.min() < 0 or columns.max() > 1:
        raise ValueError(
            f"`labels` must lie in [0, 1], got values from {columns.min():g} to "
            f"{columns.max():g}. Map ±1 to 0 and 1, or pass softmax=True with a "
            "vector of class indices."
        )
    elif softmax:
        curvature = max(1.0, float(columns.sum(axis=1).max())) / 2
    else:
        curvature = 1 / (4 * num_outputs)
    return _GlobalBound(_check_scale(scale) * curvature * _moment(design))


def sigmoid_network(
    inputs: npt.ArrayLike,
    targets: npt.ArrayLike,
    hidden_size: int,
    *,
    use_bias: bool = True,
    scale: float = 1.0,
) -> Smoothness:
    """Bounds the curvature of a one-hidden-layer network's mean squared error.

    The model is `Dense(hidden_size)`, a sigmoid, and `Dense(outputs)` with no
    activation after it. The loss has no factor ½ and averages over rows and outputs
    alike:

        hidden = jax.nn.sigmoid(inputs @ kernel_1 + bias_1)
        scale * optax.squared_error(hidden @ kernel_2 + bias_2, targets).mean()

    The radius must count both layers, so the optimizer must be given every weight. To
    freeze some, chain `optax.freeze` before it; `optax.masked` would hide them from it.

    Args:
        inputs: The training inputs, of shape (rows, features).
        targets: The training targets, of shape (rows,) or (rows, outputs).
        hidden_size: The number of hidden units.
        use_bias: Whether either layer has a bias.
        scale: The loss's multiplier: 0.5 for `optax.l2_loss(...).mean()`, the number
            of outputs for a sum over outputs, `targets.size` for a sum over all.

    Returns:
        A bound that grows with the square of the radius, as the curvature does.

    Examples:
        >>> from optax_fractional import smoothness
        >>> bound = smoothness.sigmoid_network([[2.0], [-2.0]], [1.0, 0.0], 8)
        >>> print(f"{bound.within(1.0):.0f} {bound.within(10.0):.0f}")
        10 181
    """
    design = _design_matrix(inputs, use_bias)
    columns = _columns("targets", targets, len(design))
    if not isinstance(hidden_size, numbers.Integral) or hidden_size < 1:
        raise ValueError(
            f"`hidden_size` must be a positive integer, got {hidden_size!r}. "
            "Pass the width of the network's one hidden layer."
        )
    target_norms = np.linalg.norm(columns, axis=1, keepdims=True)
    return _SigmoidNetworkBound(
        factor=2 * _check_scale(scale) / columns.shape[1],
        hidden_size=int(hidden_size),
        use_bias=bool(use_bias),
        input_moment=_moment(design),
        weighted_moment=_moment(np.sqrt(target_norms) * design),
        largest_input=float(np.linalg.norm(design, axis=1).max()),
        target_size=math.sqrt(np.mean(target_norms**2)),
    )


def _moment(design: np.ndarray) -> float:
    """Returns the largest eigenvalue of the mean of x·xᵀ over the rows x."""
    return float(np.linalg.norm(design, ord=2) ** 2 / len(design))


def _as_float(radius: ArrayLike) -> jax.Array:
    dtype = jnp.promote_types(jnp.result_type(radius, float), jnp.float32)
    return jnp.asarray(radius, dtype)


def _check_scale(scale: float) -> float:
    if np.ndim(scale) or not 0 < scale < math.inf:
        raise ValueError(
            f"`scale` must be a positive finite number, got {scale!r}. "
            "Pass the factor by which your loss exceeds the mean, or leave it out."
        )
    return float(scale)


def _design_matrix(inputs: npt.ArrayLike, use_bias: bool) -> np.ndarray:
    """Returns the inputs, with a column of ones for the bias."""
    design = _finite_array("inputs", inputs)
    if design.ndim != 2 or design.size == 0:
        raise ValueError(
            f"`inputs` must be a non-empty matrix, got shape {design.shape}. "
            "Reshape it to (rows, features)."
        )
    if use_bias:
        return np.column_stack([design, np.ones(len(design))])
    if not design.any():
        raise ValueError(
            "`inputs` are all 0 and use_bias=False, so there is nothing to fit. "
            "Pass the training inputs."
        )
    return design


def _columns(name: str, values: npt.ArrayLike, rows: int) -> np.ndarray:
    """Returns targets or labels as a matrix with one column for each output."""
    array = _finite_array(name, values)
    if array.ndim not in (1, 2) or len(array) != rows or array.size == 0:
        raise ValueError(
            f"`{name}` must have shape ({rows},) or ({rows}, outputs), got "
            f"{array.shape}. Pass one row for each row of `inputs`."
        )
    return array.reshape(rows, -1)


def _finite_array(name: str, values: npt.ArrayLike) -> np.ndarray:
    try:
        if np.iscomplexobj(values):
            raise TypeError("The values are complex.")
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a dense array of real numbers, got {values!r:.80}. "
            "Convert it to one, and compute the bound outside `jax.jit`."
        ) from error
    if not np.isfinite(array).all():
        index = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise ValueError(
            f"`{name}` must be finite, got {array[index]} at index {index}. "
            "Drop or impute the missing values."
        )
    return array
