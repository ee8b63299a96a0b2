"""PPO (Schulman et al., 2017) on the cart-pole system of Barto et al. (1983)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

from tests.convergence.networks import apply_mlp, init_mlp
from tests.convergence.problem import stack_starts
from tests.support.training import train

START_COUNT = 3
ENVIRONMENT_COUNT = 16
ROLLOUT_LENGTH = 64
ITERATION_COUNT = 80
EPOCH_COUNT = 4
BATCH_SIZE = 256
MAX_EPISODE_LENGTH = 500
DISCOUNT = 0.99
GAE_LAMBDA = 0.95
CLIP_RANGE = 0.2


class Transition(NamedTuple):
    observation: jax.Array
    action: jax.Array
    log_probability: jax.Array
    is_terminal: jax.Array


def _reset(key):
    return random.uniform(key, (ENVIRONMENT_COUNT, 4), minval=-0.05, maxval=0.05)


def _simulate_step(observation, action):
    """Returns the state 0.02 s later, and whether it ends the episode."""
    _, velocity, angle, angular_velocity = observation.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (20.0 * action - 10 + 0.05 * angular_velocity**2 * sin) / 1.1
    angular_acceleration = (9.8 * sin - cos * push) / (2 / 3 - 0.05 * cos**2 / 1.1)
    acceleration = push - 0.05 * angular_acceleration * cos / 1.1
    derivatives = [velocity, acceleration, angular_velocity, angular_acceleration]
    observation += 0.02 * jnp.stack(derivatives, 1)
    return observation, (abs(observation[:, 0]) > 2.4) | (abs(observation[:, 2]) > 0.21)


def _compute_logits(params, observation):
    return apply_mlp(params["actor"], observation, jnp.tanh)


def _compute_value(params, observation):
    return apply_mlp(params["critic"], observation, jnp.tanh)[..., 0]


def _compute_log_probability(logits, action):
    return -optax.softmax_cross_entropy_with_integer_labels(logits, action)


def _collect_rollout(params, observation, key, length):
    def run_step(observation, key):
        action_key, reset_key = random.split(key)
        logits = _compute_logits(params, observation)
        action = random.categorical(action_key, logits)
        successor, is_terminal = _simulate_step(observation, action)
        successor = jnp.where(is_terminal[:, None], _reset(reset_key), successor)
        log_probability = _compute_log_probability(logits, action)
        return successor, Transition(observation, action, log_probability, is_terminal)

    return jax.lax.scan(run_step, observation, random.split(key, length))


def _estimate_advantages(values, last_value, is_terminal):
    """Generalized advantage estimation, with a reward of 1 at each step."""

    def run_step(carry, inputs):
        (next_advantage, next_value), (value, is_terminal) = carry, inputs
        bootstrap = DISCOUNT * (next_value + GAE_LAMBDA * next_advantage)
        advantage = 1 + jnp.where(is_terminal, 0, bootstrap) - value
        return (advantage, value), advantage

    carry = jnp.zeros_like(last_value), last_value
    return jax.lax.scan(run_step, carry, (values, is_terminal), reverse=True)[1]


def _compute_loss(params, batch):
    transition, advantage, value_target = batch
    logits = _compute_logits(params, transition.observation)
    log_probability = _compute_log_probability(logits, transition.action)
    ratio = jnp.exp(log_probability - transition.log_probability)
    clipped_ratio = jnp.clip(ratio, 1 - CLIP_RANGE, 1 + CLIP_RANGE)
    advantage = jax.nn.standardize(advantage)
    surrogate = jnp.minimum(ratio * advantage, clipped_ratio * advantage)
    value_error = _compute_value(params, transition.observation) - value_target
    entropy = optax.softmax_cross_entropy(logits, jax.nn.softmax(logits))
    return jnp.mean(0.25 * value_error**2 - surrogate - 0.01 * entropy)


def _run_ppo(make_optimizer, params, key):
    optimizer = make_optimizer()

    def run_iteration(carry, key):
        params, state, observation = carry
        rollout_key, shuffle_key = random.split(key)
        observation, rollout = _collect_rollout(
            params, observation, rollout_key, ROLLOUT_LENGTH
        )
        values = _compute_value(params, rollout.observation)
        last_value = _compute_value(params, observation)
        advantages = _estimate_advantages(values, last_value, rollout.is_terminal)
        samples = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2),
            (rollout, advantages, advantages + values),
        )
        indices = jnp.tile(jnp.arange(values.size), (EPOCH_COUNT, 1))
        indices = random.permutation(shuffle_key, indices, 1, independent=True)
        batches = jax.tree.map(lambda x: x[indices.reshape(-1, BATCH_SIZE)], samples)
        result = train(optimizer, params, jax.grad(_compute_loss), batches, state=state)
        return (result.params, result.state, observation), None

    keys = random.split(key, ITERATION_COUNT + 1)
    carry = params, optimizer.init(params), _reset(keys[0])
    return jax.lax.scan(run_iteration, carry, keys[1:])[0][0]


def _evaluate_policy(params, key):
    reset_key, rollout_key = random.split(key)
    start = _reset(reset_key)
    _, rollout = _collect_rollout(params, start, rollout_key, MAX_EPISODE_LENGTH)
    return jnp.sum(rollout.is_terminal.cumsum(0) == 0, axis=0).mean()


def _init_agent(rng):
    actor = init_mlp(rng, [4, 32, 32, 2])
    actor[-1]["kernel"] *= 0.01
    return {"actor": actor, "critic": init_mlp(rng, [4, 32, 32, 1])}


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def _train_and_evaluate(make_optimizer, params, seed):
    training_key, evaluation_key = random.split(random.key(seed))
    params = _run_ppo(make_optimizer, params, training_key)
    return _evaluate_policy(params, evaluation_key)


def compute_ppo_returns(make_optimizer):
    """Returns each start's mean episode length. A random policy gets about 22."""
    starts = stack_starts(_init_agent, START_COUNT)
    return np.array(_train_and_evaluate(make_optimizer, starts, np.arange(START_COUNT)))
