"""Small supervised problems, each with a few randomly drawn nuisances.

The problems of one `Family` have equal shapes, so they share one compiled program.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

FEATURE_COUNT = 8
WIDTH = 16
CLASS_COUNT = 4
VOCABULARY_SIZE = 128
ROW_COUNT = 16_384
MAX_BATCH_SIZE = 32
SCHEDULES = ("constant", "linear", "warmup_cosine", "inverse_sqrt")
# The distance between the teachers of a warm start and of its problem, over their norm.
TEACHER_SHIFT = 0.3


class Family(NamedTuple):
    model: str
    task: str


FAMILIES = (
    Family("linear", "regression"),
    Family("linear", "binary"),
    Family("relu", "regression"),
    Family("relu", "classes"),
    Family("layer_norm", "binary"),
    Family("layer_norm", "classes"),
    Family("embedding", "regression"),
    Family("embedding", "binary"),
)


class Settings(NamedTuple):
    """The nuisances of one problem. Each has its default in most problems.

    Attributes:
        feature_spread: The ratio of the largest feature's unit to the smallest's.
        noise_skew: The deviation of the noise's logarithm, if that is not 0.
        noise_tail: The reciprocal of the degrees of freedom of Student's t noise.
        prevalence: The odds of the first class, relative to each other class.
        outlier_scale: The factor on one gradient, at a third of the run.
    """

    feature_scale: float = 1.0
    feature_spread: float = 1.0
    feature_mean: float = 0.0
    target_scale: float = 1.0
    target_mean: float = 0.0
    noise: float = 0.0
    noise_skew: float = 0.0
    noise_tail: float = 0.0
    prevalence: float = 1.0
    init_scale: float = 1.0
    outlier_scale: float = 1.0
    batch_size: int = MAX_BATCH_SIZE
    is_full_batch: bool = False
    is_warm_start: bool = False
    schedule: str = "constant"

    def __str__(self) -> str:
        return " ".join(
            f"{name}={value:.2g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self._asdict().items()
            if value != self._field_defaults[name]
        )


class Problem(NamedTuple):
    """The arrays of one problem, or of several along a leading axis.

    Attributes:
        best_outputs: The teacher's outputs, which have the least expected loss.
        source_targets: The targets of a nearby teacher, on which a warm start trains.
    """

    params: Any
    inputs: np.ndarray
    targets: np.ndarray
    best_outputs: np.ndarray
    source_targets: np.ndarray
    batch_size: np.ndarray
    is_full_batch: np.ndarray
    outlier_scale: np.ndarray
    schedule_index: np.ndarray


def sample_settings(rng: np.random.Generator, family: Family) -> Settings:
    is_regression, is_dense = family.task == "regression", family.model != "embedding"
    # The probability of each nuisance, and the range of its base-10 logarithm.
    distributions = {
        "feature_scale": (0.25 * is_dense, -1, 2),
        "feature_spread": (0.25 * is_dense, 0.5, 2),
        "feature_mean": (0.25 * is_dense, -0.5, 0.5),
        "target_scale": (0.3 * is_regression, -2, 3),
        "target_mean": (0.25 * is_regression, 0, 2),
        "noise": (0.85 * is_regression, -2, 0),
        "noise_skew": (0.25 * is_regression, 0, 0.3),
        "noise_tail": (0.25 * is_regression, -0.6, -0.33),
        "prevalence": (0.5 * (not is_regression), -2.5, -1),
        "init_scale": (0.3, -2, 0.5),
        "outlier_scale": (0.15, 2, 6),
    }
    return Settings(
        batch_size=int(rng.choice([4, 16, 32, 32])),
        is_full_batch=is_regression and is_dense and rng.random() < 0.2,
        is_warm_start=rng.random() < 0.2,
        schedule=str(rng.choice(SCHEDULES, p=[0.45, 0.3, 0.15, 0.1])),
        **{
            name: 10 ** rng.uniform(low, high)
            for name, (probability, low, high) in distributions.items()
            if rng.random() < probability
        },
    )


def _standardize(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / x.std(0)


def _sample_inputs(
    rng: np.random.Generator, family: Family, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the model's inputs, and the standard normal features of the teacher."""
    if family.model == "embedding":
        frequencies = 1 / np.arange(1, VOCABULARY_SIZE + 1)
        tokens = rng.choice(
            VOCABULARY_SIZE, (ROW_COUNT, 2), p=frequencies / frequencies.sum()
        )
        table = rng.normal(size=(VOCABULARY_SIZE, FEATURE_COUNT // 2))
        return tokens.astype(np.int32), table[tokens].reshape(ROW_COUNT, -1)
    features = rng.normal(size=(ROW_COUNT, FEATURE_COUNT))
    exponents = np.linspace(-0.5, 0.5, FEATURE_COUNT)
    units = settings.feature_scale * settings.feature_spread**exponents
    return np.float32(units * (features + settings.feature_mean)), features


def _sample_targets(
    rng: np.random.Generator, family: Family, settings: Settings, hidden: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets, and the teacher's outputs for its units `hidden`."""
    activations = hidden if family.model == "linear" else np.sin(hidden + 1)
    signal = _standardize(activations.sum(-1))
    if family.task == "regression":
        noise = rng.normal(size=signal.shape)
        if settings.noise_skew:
            noise = np.exp(settings.noise_skew * noise)
        if settings.noise_tail:
            noise += rng.standard_t(1 / settings.noise_tail, signal.shape)
        noise = settings.noise * (not settings.is_full_batch) * _standardize(noise)
        means = settings.target_scale * (signal + settings.target_mean)
        return np.float32(means + settings.target_scale * noise), np.float32(means)
    logits = 1.5 * signal
    logits[:, 0] += np.log(settings.prevalence)
    if family.task == "binary":
        targets = rng.random(logits.shape) < special.expit(logits)
    else:
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        targets = np.eye(CLASS_COUNT)[labels]
    return np.float32(targets), np.float32(logits)


def _sample_params(
    rng: np.random.Generator, family: Family, init_scale: float, output_count: int
) -> Any:
    hidden_count = {"linear": 0, "embedding": 1}.get(family.model, 2)
    sizes = [FEATURE_COUNT, *[WIDTH] * hidden_count, output_count]
    layers = [
        {"kernel": init_scale * rng.normal(size=(m, n)) / m**0.5, "bias": np.zeros(n)}
        for m, n in itertools.pairwise(sizes)
    ]
    if family.model == "layer_norm":
        for layer in layers[:-1]:
            layer["scale"] = np.ones(WIDTH)
    params = {"layers": layers}
    if family.model == "embedding":
        shape = VOCABULARY_SIZE, FEATURE_COUNT // 2
        params["embedding"] = init_scale * rng.normal(size=shape) / shape[1] ** 0.5
    return jax.tree.map(np.float32, params)


def sample_problem(
    rng: np.random.Generator, family: Family, settings: Settings
) -> Problem:
    output_count = CLASS_COUNT if family.task == "classes" else 1
    inputs, features = _sample_inputs(rng, family, settings)
    teacher, shift = rng.normal(size=(2, FEATURE_COUNT, output_count, 3))
    (targets, best_outputs), (source_targets, _) = (
        _sample_targets(
            rng, family, settings, np.tensordot(features, w, 1) / FEATURE_COUNT**0.5
        )
        for w in (teacher, teacher + TEACHER_SHIFT * shift)
    )
    return Problem(
        _sample_params(rng, family, settings.init_scale, output_count),
        inputs,
        targets,
        best_outputs,
        source_targets,
        np.int32(MAX_BATCH_SIZE if settings.is_full_batch else settings.batch_size),
        np.bool_(settings.is_full_batch),
        np.float32(settings.outlier_scale),
        np.int32(SCHEDULES.index(settings.schedule)),
    )


def apply_model(family: Family, params: Any, x: jax.Array) -> jax.Array:
    if family.model == "embedding":
        x = params["embedding"][x].reshape(len(x), -1)
    *hidden_layers, head = params["layers"]
    for layer in hidden_layers:
        x = x @ layer["kernel"] + layer["bias"]
        if family.model == "layer_norm":
            x = jax.nn.standardize(x) * layer["scale"]
        x = jax.nn.relu(x)
    return x @ head["kernel"] + head["bias"]


def compute_losses(family: Family, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the loss of each row."""
    if family.task == "classes":
        return optax.softmax_cross_entropy(outputs, targets)
    if family.task == "binary":
        return optax.sigmoid_binary_cross_entropy(outputs, targets)[:, 0]
    return optax.squared_error(outputs, targets)[:, 0]


def compute_error(
    family: Family, outputs: jax.Array, best_outputs: jax.Array
) -> jax.Array:
    """Returns the excess expected loss, over that of the best constant output."""
    link, inverse_link = {
        "regression": (jnp.asarray, jnp.asarray),
        "binary": (jax.scipy.special.logit, jax.nn.sigmoid),
        "classes": (jnp.log, jax.nn.softmax),
    }[family.task]
    means = inverse_link(best_outputs)
    constant = jnp.broadcast_to(link(means.mean(0)), means.shape)
    loss, constant_loss, best_loss = (
        compute_losses(family, x, means).mean()
        for x in (outputs, constant, best_outputs)
    )
    return (loss - best_loss) / (constant_loss - best_loss)
