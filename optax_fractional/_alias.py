"""The optimizers, as compositions of directions, derivatives and rates."""

from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_fractional import _constants
from optax_fractional._derivatives import (
    ADAPTIVE_RATE_ALPHA,
    DELTA,
    FIXED_RATE_ALPHA,
    RIEMANN_LIOUVILLE_DELTA,
    Derivative,
    DerivativeName,
    Order,
    Terminal,
)
from optax_fractional._directions.adam import scale_by_adam_with_memory
from optax_fractional._directions.orthogonal import scale_by_orthogonalization
from optax_fractional._directions.second_moment import FactoredMoment, FullMoment
from optax_fractional._reductions import Placement
from optax_fractional._transforms import chaining
from optax_fractional._transforms.certified import scale_by_certified_rate
from optax_fractional._transforms.common import Mask
from optax_fractional._transforms.fractional import scale_by_derivative
from optax_fractional._transforms.scalar_rate import scale_by_scalar_rate
from optax_fractional._transforms.wrapper import wrap_with_leaf_rate
from optax_fractional.smoothness import Smoothness


def _get_delta(delta: ArrayLike | None, derivative: DerivativeName) -> ArrayLike:
    default = DELTA if derivative == "caputo" else RIEMANN_LIOUVILLE_DELTA
    return default if delta is None else delta


def _make_placement(axis_name: Any, param_specs: Any) -> Placement:
    """Without `param_specs`, `axis_name` may split any dimension of a stack."""
    has_slices = axis_name is None or param_specs is not None
    return Placement(axis_name, param_specs, has_slices=has_slices)


def ap_fogdl(
    *,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    alpha: Order = ADAPTIVE_RATE_ALPHA,
    delta: ArrayLike | None = None,
    terminal: Terminal = None,
    amplification: ArrayLike = _constants.AMPLIFICATION,
    derivative: DerivativeName = "caputo",
    f_min: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    axis_name: Any = None,
    param_specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional-order gradient descent that finds its own rate (AP-FOGDL).

        θ_{t+1} = θ_t − η_t · d_t,   d_t = g_t · (|θ_t − c| + δ)^(1−α) / Γ(2−α)

    η_t is one scalar for the whole tree: a Barzilai–Borwein rate while the gradient is
    exact, and under noise a bound on the step relative to the weights. Read it with
    `optax.tree.get(state, "adaptive_rate")`.

    Args:
        learning_rate: A multiplier or schedule on the step. Keep its peak at 1.
        alpha: The order α, in (0, 2); at most 1 for Riemann–Liouville. 1 gives the
            plain gradient. It may also be a schedule, or a tree of orders like the
            parameters (or a prefix of it).
        delta: The minimum distance δ, which lets a coordinate leave its terminal. The
            default is 1e-4, or 1 for Riemann–Liouville.
        terminal: The lower terminal c: `None` for the previous iterate, a number, or a
            tree like the parameters (or a prefix of it).
        amplification: The factor γ, in [1, 2), on the bound.
        derivative: `"caputo"`, or `"riemann_liouville"`, which needs the loss:
            `update(grads, state, params, value=loss)`.
        f_min: A lower bound on the loss, for Riemann–Liouville.
        weight_decay: Adds `weight_decay * params` to the gradient. It may be a
            schedule.
        weight_decay_mask: A tree of booleans, or a function from the parameters to
            one, that is true where weights decay.
        axis_name: Inside `shard_map` or `pmap`, the axes that parameters are split
            over. Omit it if all parameters are replicated.
        param_specs: With `axis_name`, the `PartitionSpec`s by which the parameters are
            split. Without them, the layers of a stack share their statistics.

    Returns:
        An optimizer whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> from optax_fractional import ap_fogdl
        >>> def loss(params):
        ...     return jnp.sum((params - 3) ** 2)
        >>> optimizer, params = ap_fogdl(), jnp.zeros(2)
        >>> state = optimizer.init(params)
        >>> update = jax.jit(optimizer.update)
        >>> for _ in range(50):
        ...     updates, state = update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(loss(params) < 1e-9)
        True

    References:
        Ma, Chen and Zheng, "Novel adaptive parameter fractional-order gradient descent
        learning for stock selection decision support systems", 2025, for the update.
        The rate and the Riemann–Liouville rule are this library's own.
    """
    return scale_by_scalar_rate(
        _constants.SCALAR_BOUND,
        _constants.SECANT,
        Derivative(derivative, alpha, _get_delta(delta, derivative), f_min, terminal),
        _make_placement(axis_name, param_specs),
        sign=-1,
        amplification=amplification,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
    )


def scale_by_ap_fogdl(
    *,
    alpha: Order = ADAPTIVE_RATE_ALPHA,
    delta: ArrayLike | None = None,
    terminal: Terminal = None,
    amplification: ArrayLike = _constants.AMPLIFICATION,
    derivative: DerivativeName = "caputo",
    f_min: ArrayLike = 0.0,
    axis_name: Any = None,
    param_specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Turns gradients into the fractional direction d times the estimated rate η.

    This is `ap_fogdl` without its weight decay, its multiplier and its minus sign.

    Args:
        alpha: As in `ap_fogdl`.
        delta: As in `ap_fogdl`.
        terminal: As in `ap_fogdl`.
        amplification: As in `ap_fogdl`.
        derivative: As in `ap_fogdl`.
        f_min: As in `ap_fogdl`.
        axis_name: As in `ap_fogdl`.
        param_specs: As in `ap_fogdl`.

    Returns:
        A transform that emits +η·d. Its `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> from optax_fractional import scale_by_ap_fogdl
        >>> optimizer = optax.chain(scale_by_ap_fogdl(), optax.scale(-1.0))
        >>> params = jnp.ones(3)
        >>> state = optimizer.init(params)
        >>> update = jax.jit(optimizer.update)
        >>> for _ in range(50):
        ...     updates, state = update(2 * params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(jnp.abs(params).max() < 1e-6)
        True
    """
    return scale_by_scalar_rate(
        _constants.SCALAR_BOUND,
        _constants.SECANT,
        Derivative(derivative, alpha, _get_delta(delta, derivative), f_min, terminal),
        _make_placement(axis_name, param_specs),
        sign=1,
        amplification=amplification,
    )


def wrap_with_ap_fogdl(
    direction: optax.GradientTransformation,
    *,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    alpha: Order = ADAPTIVE_RATE_ALPHA,
    delta: ArrayLike = DELTA,
    terminal: Terminal = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    axis_name: Any = None,
    param_specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer with no learning rate from any direction u.

        θ_{t+1} = θ_t − η_t · u_t · (|θ_t − c| + δ)^(1−α) / Γ(2−α)

    Each leaf has its own rate η_t, which bounds the step by a fraction of the leaf's
    scale. The bound starts small and rises while the raw gradient asks for longer
    steps. `get_diagnostics` shows it.

    Args:
        direction: A transform from gradients to an ascent direction, with no learning
            rate and no minus sign: `optax.scale_by_lion()`, not `optax.lion(...)`.
        learning_rate: A multiplier or schedule on the step. Keep its peak at 1. While
            it falls, the rate's own decay pauses.
        alpha: As in `scale_by_caputo`.
        delta: As in `scale_by_caputo`.
        terminal: As in `scale_by_caputo`.
        weight_decay: Decoupled, as in `optax.adamw`: each step shrinks the weights by
            this number times the relative bound on the step. It may be a schedule.
        weight_decay_mask: As in `ap_fogdl`.
        axis_name: As in `ap_fogdl`.
        param_specs: As in `ap_fogdl`.

    Returns:
        An optimizer whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> from optax_fractional import wrap_with_ap_fogdl
        >>> optimizer, params = wrap_with_ap_fogdl(optax.trace(0.9)), jnp.ones(2)
        >>> state = optimizer.init(params)
        >>> update = jax.jit(optimizer.update)
        >>> for _ in range(200):
        ...     updates, state = update(2 * params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(jnp.abs(params).max() < 0.01)
        True
    """
    return wrap_with_leaf_rate(
        _constants.WRAPPER_BOUND,
        direction,
        Derivative("caputo", alpha, delta, terminal=terminal),
        _make_placement(axis_name, param_specs),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
    )


def ap_fogdl_adam(
    *,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    alpha: Order = ADAPTIVE_RATE_ALPHA,
    delta: ArrayLike = DELTA,
    terminal: Terminal = None,
    b1: ArrayLike = 0.6,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-7,
    nesterov: bool = True,
    mu_dtype: DTypeLike | None = None,
    memory_weight: ArrayLike = 3.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    diffusion_decay: ArrayLike = 2.0,
    axis_name: Any = None,
    param_specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`wrap_with_ap_fogdl` on Adam's direction, to which a long memory is added.

        u = (mu + memory_weight · memory) / (√nu + eps)

    The memory weights the gradient of step s by about (s/t)^7, over at most 200 steps.

    Args:
        learning_rate: As in `wrap_with_ap_fogdl`.
        alpha: As in `wrap_with_ap_fogdl`.
        delta: As in `wrap_with_ap_fogdl`.
        terminal: As in `wrap_with_ap_fogdl`.
        b1: The decay of the first moment `mu`. At step t it is at most t / (t + 8).
        b2: The decay of the second moment `nu`, with the same limit.
        eps: Added to the denominator.
        nesterov: Whether `mu` is Nesterov's momentum.
        mu_dtype: The dtype in which `mu` is stored. The default is at least float32.
        memory_weight: The weight of the memory. 0 also removes its buffer.
        weight_decay: As in `wrap_with_ap_fogdl`.
        weight_decay_mask: As in `wrap_with_ap_fogdl`.
        diffusion_decay: Each step shrinks an element of a matrix by this number times
            the square of its relative step, which offsets part of the growth that noise
            causes. It vanishes with the steps, and obeys `weight_decay_mask`.
        axis_name: As in `wrap_with_ap_fogdl`.
        param_specs: As in `wrap_with_ap_fogdl`.

    Returns:
        An optimizer whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> from optax_fractional import ap_fogdl_adam
        >>> optimizer, params = ap_fogdl_adam(), jnp.ones(2)
        >>> state = optimizer.init(params)
        >>> update = jax.jit(optimizer.update)
        >>> for _ in range(200):
        ...     updates, state = update(2 * params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(jnp.abs(params).max() < 0.01)
        True
    """
    direction = scale_by_adam_with_memory(
        _constants.ADAM_DIRECTION,
        FullMoment(),
        b1=b1,
        b2=b2,
        eps=eps,
        nesterov=nesterov,
        mu_dtype=mu_dtype,
        memory_weight=memory_weight,
    )
    return wrap_with_leaf_rate(
        _constants.ADAM_BOUND,
        direction,
        Derivative("caputo", alpha, delta, terminal=terminal),
        _make_placement(axis_name, param_specs),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        diffusion_decay=diffusion_decay,
    )


def ap_fogdl_muon(
    *,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    alpha: Order = ADAPTIVE_RATE_ALPHA,
    delta: ArrayLike = DELTA,
    terminal: Terminal = None,
    b1: ArrayLike = 0.92,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-7,
    nesterov: bool = True,
    mu_dtype: DTypeLike | None = None,
    memory_weight: ArrayLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    diffusion_decay: ArrayLike = 2.0,
    weight_dimension_numbers: Any = None,
    axis_name: Any = None,
    param_specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`ap_fogdl_adam` with each matrix of its direction orthogonalized, as in Muon.

    Adam's denominator comes first, so embeddings and heads need no labels. It is
    factored into rows and columns, so the state is twice the parameters.
    `get_leaf_layouts` shows which leaves are matrices, and along which axes.

    Args:
        learning_rate: As in `ap_fogdl_adam`.
        alpha: As in `ap_fogdl_adam`.
        delta: As in `ap_fogdl_adam`.
        terminal: As in `ap_fogdl_adam`.
        b1: As in `ap_fogdl_adam`.
        b2: As in `ap_fogdl_adam`.
        eps: As in `ap_fogdl_adam`.
        nesterov: As in `ap_fogdl_adam`.
        mu_dtype: As in `ap_fogdl_adam`.
        memory_weight: As in `ap_fogdl_adam`. With `None` there is no memory, also under
            `optax.inject_hyperparams`.
        weight_decay: As in `ap_fogdl_adam`.
        weight_decay_mask: As in `ap_fogdl_adam`.
        diffusion_decay: As in `ap_fogdl_adam`.
        weight_dimension_numbers: Overrides of what each leaf is, as in
            `get_leaf_layouts`.
        axis_name: As in `ap_fogdl`.
        param_specs: With `axis_name`, the `PartitionSpec`s by which the parameters are
            split. The default assumes that only first dimensions are split.

    Returns:
        An optimizer whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> from optax_fractional import ap_fogdl_muon
        >>> optimizer, params = ap_fogdl_muon(), jnp.eye(2)
        >>> state = optimizer.init(params)
        >>> update = jax.jit(optimizer.update)
        >>> for _ in range(200):
        ...     updates, state = update(2 * params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(jnp.abs(params).max() < 0.01)
        True
    """
    placement = Placement(axis_name, param_specs, weight_dimension_numbers, True)
    direction = optax.chain(
        scale_by_adam_with_memory(
            _constants.ADAM_DIRECTION,
            FactoredMoment(placement),
            b1=b1,
            b2=b2,
            eps=eps,
            nesterov=nesterov,
            mu_dtype=mu_dtype,
            memory_weight=0.0 if memory_weight is None else memory_weight,
        ),
        scale_by_orthogonalization(
            weight_dimension_numbers=weight_dimension_numbers,
            axis_name=axis_name,
            param_specs=param_specs,
        ),
    )
    return wrap_with_leaf_rate(
        _constants.MUON_BOUND,
        direction,
        Derivative("caputo", alpha, delta, terminal=terminal),
        placement,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        diffusion_decay=diffusion_decay,
    )


def ap_fogdl_certified(
    smoothness: ArrayLike | Smoothness,
    *,
    alpha: Order = FIXED_RATE_ALPHA,
    delta: ArrayLike = DELTA,
    terminal: Terminal = None,
    amplification: ArrayLike = 1.9,
    max_step: ArrayLike = 1.0,
    derivative: DerivativeName = "caputo",
    f_min: ArrayLike = 0.0,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Mask = None,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """AP-FOGDL with a rate under which the loss provably never rises.

    With the slope s = ⟨g, d⟩/‖d‖, each step has the length

        ℓ = min(ρ, γ · s / L(‖θ‖ + ρ)),

    and lowers the loss by at least (1 − γ/2)·ℓ·s. The proof needs exact gradients and
    no later change to the step, so there is no `learning_rate`.

    Args:
        smoothness: A Lipschitz constant L of the gradient, or a bound L(B) over
            ‖θ‖ ≤ B from `optax_fractional.smoothness`. Such a bound must see every
            weight: freeze some with `optax.freeze` before it in a chain, not with
            `optax.masked` or `optax.partition`.
        alpha: The order α, in (0, 2); at most 1 for Riemann–Liouville.
        delta: The minimum distance δ.
        terminal: As in `ap_fogdl`.
        amplification: The factor γ, in (0, 2).
        max_step: The longest step ρ.
        derivative: As in `ap_fogdl`.
        f_min: As in `ap_fogdl`.
        weight_decay: Adds w·θ to the gradient and w to L. The guarantee is then for
            the loss plus w/2 times the squared norm of the weights that decay.
        weight_decay_mask: As in `ap_fogdl`.
        axis_name: As in `ap_fogdl`.

    Returns:
        An optimizer whose `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from optax_fractional import ap_fogdl_certified
        >>> optimizer, params = ap_fogdl_certified(2.0, amplification=1.0), jnp.ones(1)
        >>> updates, _ = optimizer.update(2 * params, optimizer.init(params), params)
        >>> print(updates.round(3))  # straight to the minimum of θ²
        [-1.]
    """
    fractional = Derivative(derivative, alpha, delta, f_min, terminal)
    return chaining.chain_in_wide_dtype(
        chaining.decay_weights(weight_decay, weight_decay_mask),
        scale_by_certified_rate(
            smoothness, fractional, amplification, max_step, weight_decay, axis_name
        ),
        chaining.scale_by_learning_rate(1.0),
    )


def fogd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    alpha: Order = FIXED_RATE_ALPHA,
    delta: ArrayLike = DELTA,
    terminal: Terminal = None,
    derivative: DerivativeName = "caputo",
    f_min: ArrayLike = 0.0,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Fractional-order gradient descent at a rate that you give.

    At α = 1 this is `optax.sgd`.

    Args:
        learning_rate: The rate η, or a schedule for it.
        alpha: The order α, in (0, 2); at most 1 for Riemann–Liouville.
        delta: The minimum distance δ.
        terminal: As in `ap_fogdl`.
        derivative: As in `ap_fogdl`.
        f_min: As in `ap_fogdl`.
        momentum: The decay of a momentum on the fractional direction, if any.
        nesterov: Whether that momentum is Nesterov's.

    Returns:
        An optimizer whose `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_fractional import fogd
        >>> optimizer, params = fogd(0.1, alpha=0.5, delta=0.25), jnp.ones(())
        >>> updates, _ = optimizer.update(2 * params, optimizer.init(params), params)
        >>> print(f"{updates:.3f}")
        -0.113
    """
    return chaining.chain_in_wide_dtype(
        scale_by_derivative(Derivative(derivative, alpha, delta, f_min, terminal)),
        optax.identity() if momentum is None else chaining.trace(momentum, nesterov),
        chaining.scale_by_learning_rate(learning_rate),
    )
