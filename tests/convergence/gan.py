"""A GAN on a ring of 8 Gaussians, which loses modes if an optimizer lags."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

from tests.convergence.networks import apply_mlp, init_mlp
from tests.convergence.problem import START_COUNT, stack_starts
from tests.support.training import apply_step

STEP_COUNT = 4000
BATCH_SIZE = 128
LATENT_SIZE = 8
MODE_STD = 0.1
_ANGLES = np.arange(8) * np.pi / 4
CENTERS = np.float32(2 * np.c_[np.cos(_ANGLES), np.sin(_ANGLES)])


def make_gan_adam(learning_rate):
    """Adam with the rate and the momentum that suit this problem."""
    return optax.adam(lambda count: 3e-3 * learning_rate(count), b1=0.5)


def _init_networks(rng):
    return init_mlp(rng, [LATENT_SIZE, 32, 32, 2]), init_mlp(rng, [2, 32, 32, 1])


def _apply_network(layers, x):
    return apply_mlp(layers, x, lambda hidden: jax.nn.leaky_relu(hidden, 0.2))


def _compute_critic_loss(critic, samples):
    real, fake = (_apply_network(critic, x) for x in samples)
    return jnp.mean(jax.nn.softplus(-real) + jax.nn.softplus(fake))


def _compute_generator_loss(generator, inputs):
    critic, latents = inputs
    logits = _apply_network(critic, _apply_network(generator, latents))
    return jax.nn.softplus(-logits).mean()


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def _train_and_count_modes(make_optimizer, networks, seed):
    optimizer = make_optimizer(
        learning_rate=optax.linear_schedule(1.0, 0.0, STEP_COUNT)
    )

    def update_network(loss_fn, network, inputs):
        """`network` holds the parameters and the optimizer's state."""
        return apply_step(optimizer, *network, jax.grad(loss_fn), inputs)[:2]

    def run_step(carry, key):
        generator, critic = carry
        noise = random.normal(key, (BATCH_SIZE, 2 * LATENT_SIZE + 2))
        *latents, offsets = jnp.split(noise, [LATENT_SIZE, 2 * LATENT_SIZE], 1)
        real = np.resize(CENTERS, (BATCH_SIZE, 2)) + MODE_STD * offsets
        fake = _apply_network(generator[0], latents[0])
        critic = update_network(_compute_critic_loss, critic, (real, fake))
        inputs = critic[0], latents[1]
        generator = update_network(_compute_generator_loss, generator, inputs)
        return (generator, critic), None

    keys = random.split(random.key(seed), STEP_COUNT + 1)
    carry = tuple((params, optimizer.init(params)) for params in networks)
    ((generator, _), _), _ = jax.lax.scan(run_step, carry, keys[1:])
    samples = _apply_network(generator, random.normal(keys[0], (2000, LATENT_SIZE)))
    distances = jnp.linalg.norm(samples[:, None] - CENTERS[None], axis=-1)
    return jnp.sum(jnp.mean(distances < 3 * MODE_STD, 0) > 0.02)


def count_covered_modes(make_optimizer):
    """Returns, for each start, how many modes get over 2% of the generated samples."""
    starts, seeds = stack_starts(_init_networks), np.arange(START_COUNT)
    return np.array(_train_and_count_modes(make_optimizer, starts, seeds))
