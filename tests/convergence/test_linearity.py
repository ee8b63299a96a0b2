"""The property that an optimizer follows the mean gradient, not the typical one."""

import hypothesis
import numpy as np
from hypothesis import strategies

from tests.convergence.checks import assert_median_below
from tests.convergence.noisy_quadratic import DIMENSION, MATRIX_SIZE, compute_iterates
from tests.convergence.problem import START_COUNT

PHASE_LENGTH = 2000
MAX_RELATIVE_BIAS = 0.5


def sample_skewed_noise(rng, probability, phase_count):
    """Returns standardized Bernoulli noise whose mean is exactly 0 in each phase."""
    is_event = np.arange(PHASE_LENGTH) < round(probability * PHASE_LENGTH)
    values = (is_event - is_event.mean()) / is_event.std()
    shape = START_COUNT, phase_count, PHASE_LENGTH, DIMENSION
    noise = rng.permuted(np.broadcast_to(values[:, None], shape), axis=2)
    return noise.reshape(START_COUNT, -1, DIMENSION)


@hypothesis.settings(
    max_examples=6,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.differing_executors,
    ],
)
@hypothesis.given(
    probability=strategies.floats(0.01, 0.2),
    sign=strategies.sampled_from([-1, 1]),
    scale=strategies.floats(0.3, 3),
    matrix_dimension=strategies.integers(1, MATRIX_SIZE),
    vector_dimension=strategies.integers(1, DIMENSION - MATRIX_SIZE),
)
@hypothesis.example(
    probability=0.01, sign=1, scale=1, matrix_dimension=16, vector_dimension=8
)
def test_stays_centered_on_optimum_under_skewed_noise(
    make_optimizer, probability, sign, scale, matrix_dimension, vector_dimension
):
    """The bias is relative to that of sign descent, which finds the noise's median.

    The run starts at the optimum, and the second phase is judged. The optimum then
    moves, and the fourth phase shows that the optimizer has not merely stopped.
    """
    rng, indices = np.random.default_rng(0), np.arange(DIMENSION)
    is_active = np.where(
        indices < MATRIX_SIZE,
        indices < matrix_dimension,
        indices < MATRIX_SIZE + vector_dimension,
    )
    starts = rng.normal(scale=0.5, size=(START_COUNT, DIMENSION))
    noise = sign * scale * sample_skewed_noise(rng, probability, 4)
    shifts = np.repeat([0, scale], 2 * PHASE_LENGTH)[:, None]
    optimum = starts[:, None] + shifts

    iterates = compute_iterates(
        make_optimizer, starts, is_active, optimum, is_active * noise
    )
    offsets = (iterates - optimum)[..., is_active].reshape(START_COUNT, 4, -1).mean(2)
    relative_biases = abs(offsets[:, 1] / np.median(noise))
    assert_median_below(relative_biases, MAX_RELATIVE_BIAS, "bias ÷ the noise's median")
    assert_median_below(abs(offsets[:, 3]) / scale, 0.5, "remaining part of the shift")
