"""The minibatch run behind the checkpoints in `stored_states/late_in_a_chain`.

Commit 5419c5e, and dcd893c for the subdirectory `format_2`, trained `make_chain` for
`STORED_STEP_COUNT` steps from zero weights.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

STORED_STEP_COUNT = 600
BATCH_SIZE = 16
_RNG = np.random.default_rng(0)
INPUTS = np.float32(_RNG.normal(size=(256, 8)))
TARGETS = np.float32(INPUTS @ _RNG.normal(size=(8, 4)) + 3 + _RNG.normal(size=(256, 4)))


def make_chain(make_optimizer):
    schedule = optax.linear_schedule(1.0, 0.5, 2 * STORED_STEP_COUNT)
    chain = optax.chain(
        optax.clip_by_global_norm(100.0), make_optimizer(learning_rate=schedule)
    )
    return optax.apply_if_finite(chain, max_consecutive_errors=3)


def compute_loss(params, rows=slice(None)):
    outputs = jnp.asarray(INPUTS)[rows] @ params["kernel"] + params["bias"]
    return optax.squared_error(outputs, jnp.asarray(TARGETS)[rows]).mean()


def compute_gradient(params, step_index):
    rows = jax.random.choice(jax.random.key(step_index), len(INPUTS), (BATCH_SIZE,))
    return jax.grad(compute_loss)(params, rows)
