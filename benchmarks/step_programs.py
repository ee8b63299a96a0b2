"""One step of an optimizer, through each interface that users call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

SCAN_LENGTH = 4

type Optimizer = optax.GradientTransformation


class Program(NamedTuple):
    """`jitted(carry, *inputs)` donates the carry and runs `step_count` steps."""

    jitted: Any
    carry: Any
    inputs: tuple
    step_count: int = 1


def make_mlp_params(
    count: float, leaf_count: int, dtype: str
) -> list[dict[str, jax.Array]]:
    """Square layers with about `count` parameters in all."""
    layers, rng = leaf_count // 2, np.random.default_rng(0)
    width = round((count / layers) ** 0.5)

    def sample_leaf(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) / width**0.5, dtype)

    return [
        {"kernel": sample_leaf(width, width), "bias": sample_leaf(width)}
        for _ in range(layers)
    ]


def make_transformer_params(layer_count: int, width: int) -> list[dict]:
    """Returns the shapes of BERT's layers, which have 16 leaves each."""

    def make_layer(name: str, *shape: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(shape, jnp.float32),
            "bias": jax.ShapeDtypeStruct(shape[-1:], jnp.float32),
        }

    attention_names = "query", "key", "value", "attention_output"
    return layer_count * [
        {name: make_layer("kernel", width, width) for name in attention_names}
        | {name: make_layer("scale", width) for name in ("attention_norm", "mlp_norm")}
        | {
            "intermediate": make_layer("kernel", width, 4 * width),
            "output": make_layer("kernel", 4 * width, width),
        }
    ]


def make_matrix_params(matrix_count: int, width: int) -> list[dict]:
    """Returns the shapes of equal square kernels."""
    return matrix_count * [
        {"kernel": jax.ShapeDtypeStruct((width, width), jnp.float32)}
    ]


def _make_batch(params: optax.Params, batch_size: int) -> jax.Array:
    bias = params[0]["bias"]
    return jax.random.normal(jax.random.key(0), (batch_size, len(bias)), bias.dtype)


def _compute_loss(params: optax.Params, x: jax.Array) -> jax.Array:
    y = x
    for layer in params:
        y = y + jnp.tanh(y @ layer["kernel"] + layer["bias"]) / len(params)
    return optax.squared_error(y, x[::-1]).mean()


def _copy_buffers(tree: Any) -> Any:
    """Prodigy's first state shares its buffers with the parameters."""
    return jax.tree.map(jnp.copy, tree)


def _apply_update(optimizer: Optimizer, carry: tuple, grads: optax.Updates) -> tuple:
    params, state = carry
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _run_train_step(optimizer: Optimizer, carry: tuple, x: jax.Array) -> tuple:
    return _apply_update(optimizer, carry, jax.grad(_compute_loss)(carry[0], x))


def _make_program(
    step: Callable,
    optimizer: Optimizer,
    params: optax.Params,
    data: Any,
    step_count: int = 1,
) -> Program:
    jitted = jax.jit(functools.partial(step, optimizer), donate_argnums=0)
    return Program(
        jitted, _copy_buffers((params, optimizer.init(params))), (data,), step_count
    )


def make_abstract_update_program(optimizer: Optimizer, params: optax.Params) -> Program:
    """Returns the update alone, on shapes: it can be compiled, but not run."""
    jitted = jax.jit(functools.partial(_apply_update, optimizer), donate_argnums=0)
    return Program(jitted, (params, jax.eval_shape(optimizer.init, params)), (params,))


def make_jit_program(
    optimizer: Optimizer, params: optax.Params, batch_size: int
) -> Program:
    return _make_program(
        _run_train_step, optimizer, params, _make_batch(params, batch_size)
    )


def make_scan_program(
    optimizer: Optimizer, params: optax.Params, batch_size: int
) -> Program:
    def run_steps(optimizer: Optimizer, carry: tuple, xs: jax.Array) -> tuple:
        return jax.lax.scan(
            lambda c, x: (_run_train_step(optimizer, c, x), None), carry, xs
        )[0]

    batches = jnp.stack([_make_batch(params, batch_size)] * SCAN_LENGTH)
    return _make_program(run_steps, optimizer, params, batches, SCAN_LENGTH)


def make_linen_program(
    optimizer: Optimizer, params: optax.Params, batch_size: int
) -> Program:
    def run_step(state: TrainState, x: jax.Array) -> TrainState:
        return state.apply_gradients(grads=jax.grad(_compute_loss)(state.params, x))

    state = TrainState.create(apply_fn=None, params=params, tx=optimizer)
    state = _copy_buffers(state.replace(step=jnp.zeros((), jnp.int32)))
    return Program(
        jax.jit(run_step, donate_argnums=0), state, (_make_batch(params, batch_size),)
    )


def make_nnx_program(
    optimizer: Optimizer, params: optax.Params, batch_size: int
) -> Program:
    class Model(nnx.Module):
        def __init__(self) -> None:
            self.layers = nnx.data(jax.tree.map(nnx.Param, _copy_buffers(params)))

    def compute_model_loss(model: Model, x: jax.Array) -> jax.Array:
        return _compute_loss(nnx.as_pure(model.layers), x)

    def run_step(carry: tuple, x: jax.Array) -> tuple:
        model, trainer = carry
        trainer.update(model, nnx.grad(compute_model_loss)(model, x))
        return carry

    model = Model()
    trainer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    nnx.update(trainer, _copy_buffers(nnx.state(trainer)))
    return Program(
        nnx.jit(run_step, donate_argnums=0),
        (model, trainer),
        (_make_batch(params, batch_size),),
    )


INTERFACES = {
    "jit": make_jit_program,
    "scan": make_scan_program,
    "TrainState": make_linen_program,
    "nnx": make_nnx_program,
}
