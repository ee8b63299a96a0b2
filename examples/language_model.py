"""Trains a GPT with scanned layers and experts on a text file, with nothing to tune.

    python examples/language_model.py book.txt
    python examples/language_model.py book.txt --devices 8 --compare

The script learns a BPE vocabulary, trains on the first 90% of the tokens, prints the
loss on the rest, and generates a sample. The parameters need no labels. With several
devices, the parameters and the batch are split between them.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from common import gpt, moe_gpt
from common.rate_search import find_best_exponent
from jax.sharding import AxisType, Mesh, NamedSharding
from tqdm import trange

import optax_fractional

BATCH_SIZE = 16
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_TOKEN_COUNT = 65_536
SAMPLE_TOKEN_COUNT = 100
SAMPLE_TEMPERATURE = 0.8
ADAMW_INITIAL_EXPONENT = -8
ADAMW_WARMUP_FRACTION = 0.1


def train_model(
    model: gpt.GPT,
    params: optax.Params,
    optimizer: optax.GradientTransformation,
    tokens: jax.Array,
    step_count: int,
    mesh: Mesh,
) -> optax.Params:
    shardings = jax.tree.map(lambda leaf: leaf.sharding, params)

    @functools.partial(jax.jit, donate_argnums=1)
    def run_step(
        params: optax.Params, state: optax.OptState, tokens: jax.Array, step: int
    ) -> tuple[optax.Params, optax.OptState, jax.Array]:
        key = jax.random.fold_in(jax.random.key(1), step)
        windows = gpt.sample_windows(model, tokens, BATCH_SIZE, key)
        windows = jax.lax.with_sharding_constraint(
            windows, NamedSharding(mesh, jax.P(mesh.axis_names))
        )
        loss, grads = jax.value_and_grad(gpt.compute_loss, 1)(model, params, windows)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return jax.lax.with_sharding_constraint(params, shardings), state, loss

    with jax.set_mesh(mesh):
        state = optimizer.init(params)
    with trange(step_count, desc="Training") as steps:
        for step in steps:
            params, state, loss = run_step(params, state, tokens, step)
            steps.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return params


def tune_adamw(
    measure_loss: Callable[[optax.GradientTransformation], float], step_count: int
) -> tuple[float, float]:
    """Returns the best peak rate among the powers of two, and its validation loss."""
    warmup_count = int(ADAMW_WARMUP_FRACTION * step_count)

    @functools.cache
    def measure_rate(exponent: int) -> float:
        rate = 2.0**exponent
        warmup = optax.linear_schedule(0.0, rate, warmup_count)
        decay = optax.linear_schedule(rate, 0.0, step_count - warmup_count)
        schedule = optax.join_schedules([warmup, decay], [warmup_count])
        adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.1, mask=select_matrices)
        loss = measure_loss(optax.chain(optax.clip_by_global_norm(1.0), adamw))
        print(f"AdamW with the peak rate {rate:.2g}: {loss:.3f}")
        return loss

    exponent = find_best_exponent(measure_rate, ADAMW_INITIAL_EXPONENT, margin=1)
    return 2.0**exponent, measure_rate(exponent)


def select_matrices(params: optax.Params) -> optax.Params:
    """Returns a mask that excludes biases and scales, also where they are stacked."""
    layouts = optax_fractional.get_leaf_layouts(params).values()
    mask = [layout.kind != "vector" for layout in layouts]
    return jax.tree.unflatten(jax.tree.structure(params), mask)


def make_mesh(device_count: int) -> Mesh:
    """Uses the accelerators if there are enough, or simulates devices on a CPU."""
    if device_count > 1 and jax.config.jax_num_cpu_devices < device_count:
        jax.config.update("jax_num_cpu_devices", device_count)
    devices = jax.devices(None if jax.device_count() >= device_count else "cpu")
    return Mesh(devices[:device_count], ("devices",), (AxisType.Auto,))


@functools.partial(jax.jit, static_argnums=0)
def generate_tokens(
    model: gpt.GPT, params: optax.Params, context: jax.Array
) -> jax.Array:
    """Samples the `SAMPLE_TOKEN_COUNT` tokens that follow `context`."""

    def append_token(context: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model.apply({"params": params}, context[None])[0, -1]
        token = jax.random.categorical(key, logits / SAMPLE_TEMPERATURE)
        return jnp.append(context[1:], token), token

    keys = jax.random.split(jax.random.key(2), SAMPLE_TOKEN_COUNT)
    return jax.lax.scan(append_token, context, keys)[1]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text_file", type=Path, help="UTF-8 text")
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument(
        "--optimizer",
        choices=["ap_fogdl_muon", "ap_fogdl_adam"],
        default="ap_fogdl_muon",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--devices",
        type=int,
        choices=[1, 2, 4, 8],
        default=1,
        help="number of devices, simulated if there are fewer (default: %(default)s)",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also train with AdamW for the same steps, and tune its learning rate",
    )
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1; got {arguments.steps}")
    try:
        text = arguments.text_file.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text_file} as UTF-8 text: {error}")
    if not text.strip():
        parser.error(f"{arguments.text_file} contains no text")

    mesh = make_mesh(arguments.devices)
    tokenizer = gpt.train_tokenizer(text)
    tokens = jnp.asarray(gpt.encode_text(tokenizer, text), jnp.int32)
    model = moe_gpt.MixtureGPT(vocabulary_size=tokenizer.vocab_size())
    validation_count = int(VALIDATION_FRACTION * len(tokens))
    validation_count = min(validation_count, MAX_VALIDATION_TOKEN_COUNT)
    if validation_count <= model.context_length:
        min_count = round((model.context_length + 1) / VALIDATION_FRACTION)
        parser.error(
            f"{arguments.text_file} has {len(tokens)} tokens; "
            f"training needs at least {min_count}"
        )
    train_tokens, validation_tokens = jnp.split(
        tokens, [len(tokens) - validation_count]
    )

    decay = optax.linear_schedule(1.0, 0.0, arguments.steps)
    optimizer = getattr(optax_fractional, arguments.optimizer)(learning_rate=decay)
    initial_params = gpt.initialize_params(model, jax.random.key(0))

    def train(optimizer: optax.GradientTransformation) -> optax.Params:
        """Returns the trained parameters on the host."""
        params = moe_gpt.shard_params(initial_params, mesh)
        return jax.device_get(
            train_model(model, params, optimizer, train_tokens, arguments.steps, mesh)
        )

    def validate(params: optax.Params) -> float:
        return float(gpt.compute_validation_loss(model, params, validation_tokens))

    params = train(optimizer)
    initial_loss, final_loss = validate(initial_params), validate(params)
    print(f"Validation loss per token: {initial_loss:.3f} -> {final_loss:.3f}")
    if arguments.compare:
        rate, loss = tune_adamw(lambda adamw: validate(train(adamw)), arguments.steps)
        print(
            f"Tuned AdamW (peak rate {rate:.2g}): {loss:.3f}; "
            f"untuned {arguments.optimizer}: {final_loss:.3f}"
        )

    sample = generate_tokens(model, params, validation_tokens[: model.context_length])
    print(f"Sample:\n{tokenizer.decode(sample.tolist())}")


if __name__ == "__main__":
    main()
