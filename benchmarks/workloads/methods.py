"""The optimizers under comparison. Their rate and run length may be traced."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_fractional

WARMUP_FRACTION = 0.1
WEIGHT_DECAY = 0.1
ADAM_B2 = 0.99


@dataclasses.dataclass(frozen=True)
class Method:
    """An optimizer with a schedule that is fitted to the run length.

    Attributes:
        create_optimizer: Maps the rate and the run length to the optimizer.
        is_baseline: Whether its runs are independent of this library's code.
        is_tuned: Whether the rate is searched; other methods ignore it.
        is_timed: Whether the tables report its wall time.
        weight_dtype: The dtype in which the weights are stored between steps.
        get_evaluation_params: Maps the final state and parameters to those scored.
    """

    create_optimizer: Callable[[jax.Array, jax.Array], optax.GradientTransformation]
    is_baseline: bool = False
    is_tuned: bool = False
    is_timed: bool = True
    weight_dtype: str = "float32"
    get_evaluation_params: Callable[[optax.OptState, optax.Params], optax.Params] = (
        lambda state, params: params
    )


# Optax's own schedules compare their lengths with zero, so those cannot be traced.
def create_warmup(rate: jax.Array | float, warmup_steps: jax.Array) -> optax.Schedule:
    return lambda count: rate * jnp.minimum((count + 1) / warmup_steps, 1)


def create_decay(step_count: jax.Array) -> optax.Schedule:
    return lambda count: 1 - count / step_count


def create_warmup_decay(
    rate: jax.Array | float, step_count: jax.Array
) -> optax.Schedule:
    warmup = create_warmup(1.0, WARMUP_FRACTION * step_count)
    decay = create_decay(step_count)
    return lambda count: (
        rate * jnp.minimum(warmup(count), decay(count) / (1 - WARMUP_FRACTION))
    )


def get_muon_dimension_numbers(params: optax.Params) -> Any:
    """Selects every hidden kernel; Adam updates vectors, input layers and heads."""

    def select_axes(
        path: jax.tree_util.KeyPath, param: jax.Array
    ) -> optax.contrib.MuonDimensionNumbers | None:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if param.ndim < 2 or "embedding" in name or "head" in name:
            return None
        axes = tuple(range(param.ndim))
        # These attention kernels have the shape (width, heads, head width).
        is_input_projection = param.ndim == 3 and name.endswith(
            ("query/kernel", "key/kernel", "value/kernel")
        )
        split = 1 if is_input_projection else -1
        return optax.contrib.MuonDimensionNumbers(axes[:split], axes[split:])

    return jax.tree.map_with_path(select_axes, params)


def select_matrices(params: optax.Params) -> Any:
    return jax.tree.map(lambda param: param.ndim > 1, params)


def create_adamw(
    rate: jax.Array, step_count: jax.Array
) -> optax.GradientTransformation:
    return optax.adamw(
        create_warmup_decay(rate, step_count),
        b2=ADAM_B2,
        weight_decay=WEIGHT_DECAY,
        mask=select_matrices,
    )


def create_muon(rate: jax.Array, step_count: jax.Array) -> optax.GradientTransformation:
    return optax.contrib.muon(
        create_warmup_decay(rate, step_count),
        weight_decay=WEIGHT_DECAY,
        adam_b2=ADAM_B2,
        adam_weight_decay=WEIGHT_DECAY,
        muon_weight_dimension_numbers=get_muon_dimension_numbers,
        consistent_rms=0.2,
    )


def create_prodigy(
    rate: jax.Array, step_count: jax.Array
) -> optax.GradientTransformation:
    schedule = create_warmup_decay(1.0, step_count)
    # With the default b2 of 0.999, the bias correction delays the estimate's growth.
    return optax.contrib.prodigy(schedule, (0.9, ADAM_B2), safeguard_warmup=True)


def create_schedule_free(
    rate: jax.Array, step_count: jax.Array
) -> optax.GradientTransformation:
    """Uses the settings of Schedule-Free AdamW's self-tuning entry in AlgoPerf."""
    schedule = create_warmup(0.0025, 0.02 * step_count)
    return optax.contrib.schedule_free_adamw(
        schedule, b1=0.9, b2=0.9955, weight_decay=0.0812
    )


def define_fractional_method(
    name: str, *, has_decay: bool = True, **options: Any
) -> Method:
    """Returns this library's optimizer `name`, with defaults except for `options`."""

    def create_optimizer(
        rate: jax.Array, step_count: jax.Array
    ) -> optax.GradientTransformation:
        multiplier = create_decay(step_count) if has_decay else 1.0
        return getattr(optax_fractional, name)(learning_rate=multiplier, **options)

    return Method(create_optimizer, is_timed=has_decay and not options)


REFERENCE_METHOD = "adamw"

# Tasks start in this order, so a timeout drops the ablations first.
METHODS = {
    REFERENCE_METHOD: Method(create_adamw, is_baseline=True, is_tuned=True),
    "ap_fogdl_muon": define_fractional_method("ap_fogdl_muon"),
    "muon": Method(create_muon, is_baseline=True, is_tuned=True),
    "ap_fogdl_adam": define_fractional_method("ap_fogdl_adam"),
    "prodigy": Method(create_prodigy, is_baseline=True),
    "schedule_free": Method(
        create_schedule_free,
        is_baseline=True,
        get_evaluation_params=optax.contrib.schedule_free_eval_params,
    ),
    "ap_fogdl_muon_constant": define_fractional_method(
        "ap_fogdl_muon", has_decay=False
    ),
    "ap_fogdl_adam_constant": define_fractional_method(
        "ap_fogdl_adam", has_decay=False
    ),
    "ap_fogdl_adam_alpha_1": define_fractional_method("ap_fogdl_adam", alpha=1.0),
    "ap_fogdl_muon_alpha_1": define_fractional_method("ap_fogdl_muon", alpha=1.0),
    "ap_fogdl_muon_bfloat16": dataclasses.replace(
        define_fractional_method("ap_fogdl_muon"),
        is_timed=False,
        weight_dtype="bfloat16",
    ),
}
