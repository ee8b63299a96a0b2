"""Transformers, whose leaves differ widely in scale."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

from benchmarks.problems import data
from tests.convergence import transformer
from tests.convergence.baselines import (
    assert_near_adam,
    compute_baseline_metric,
    make_baseline_factory,
)
from tests.convergence.checks import (
    assert_median_above,
    assert_median_below,
    restrict_optimizers,
)
from tests.convergence.problem import (
    Problem,
    compute_final_metrics,
    fit,
    make_linear_decay,
    stack_starts,
)
from tests.convergence.supervised import make_loss_fn, sample_rows

pytestmark = pytest.mark.slow

START_COUNT = 3
TOPIC_COUNT = 16
WORDS_PER_TOPIC = 16
MASK_TOKEN = TOPIC_COUNT * WORDS_PER_TOPIC
GPT_STEP_COUNT = 600


def sample_sentences(seed, count, word_range):
    """Returns sentences that start with `MASK_TOKEN`, the masked words and the topics.

    A word is from the sentence's topic with probability 0.8, and else from a random
    one. Its index within that topic lies in `word_range`.
    """
    rng, shape = np.random.default_rng(seed), (count, transformer.CONTEXT)
    topics = rng.integers(TOPIC_COUNT, size=count)
    random_topics = rng.integers(TOPIC_COUNT, size=shape)
    word_topics = np.where(rng.random(shape) < 0.8, topics[:, None], random_topics)
    words = WORDS_PER_TOPIC * word_topics + rng.integers(*word_range, size=shape)
    return np.c_[np.full(count, MASK_TOKEN), words[:, 1:]], words[:, 0], topics


def predict_masked_words(params, tokens):
    return transformer.apply_bert(params, tokens) @ params["tokens"].T


def pretrain_bert():
    """Returns the weights after masked-word prediction on the whole vocabulary."""
    examples = sample_sentences(0, 50_000, (0, WORDS_PER_TOPIC))[:2]
    problem = Problem(
        make_loss_fn(examples, predict_masked_words),
        stack_starts(lambda rng: transformer.init_transformer(rng, MASK_TOKEN + 1), 1),
        sample_rows(50_000, 1000, 64, start_count=1),
        multiplier=make_linear_decay(1000),
    )
    params = fit(make_baseline_factory("adam", 5e-3), problem).params
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], params)


def classify_topics(params, tokens):
    return transformer.apply_bert(params["body"], tokens) @ params["head"]


def compute_topic_accuracy(tokens, topics, params):
    return jnp.mean(classify_topics(params, tokens).argmax(1) == topics)


@functools.cache
def make_topic_problem():
    """Fine-tunes on half of the words and tests on the others.

    Without the pretrained features the accuracy is 1 / `TOPIC_COUNT`.
    """
    body, split = pretrain_bert(), WORDS_PER_TOPIC // 2

    def init_params(rng):
        head = rng.normal(size=(transformer.WIDTH, TOPIC_COUNT))
        return {"body": body, "head": transformer.WEIGHT_STD * head}

    tokens, _, topics = sample_sentences(1, 2000, (0, split))
    test_tokens, _, test_topics = sample_sentences(2, 2000, (split, WORDS_PER_TOPIC))
    return Problem(
        make_loss_fn((tokens, topics), classify_topics),
        stack_starts(init_params, START_COUNT),
        sample_rows(2000, 200, 16, START_COUNT),
        metric_fn=Partial(compute_topic_accuracy, test_tokens, test_topics),
    )


@restrict_optimizers("ap_fogdl_adam")
def test_fine_tuning_preserves_pretrained_bert_features(make_optimizer):
    baseline = compute_baseline_metric("adam", 3e-3, make_topic_problem())
    accuracies = compute_final_metrics(make_optimizer, make_topic_problem())
    assert_median_above(accuracies, max(baseline - 0.1, 0.4), "accuracy")


@functools.cache
def make_gpt_problem():
    """Pretrains on the words of Python's reference, with a linear decay."""

    def init_params(rng):
        return transformer.init_transformer(rng, 256, projection_std=0.0)

    arrays = data.load_text(r"\w+|\S", vocabulary=256, context=transformer.CONTEXT)
    return Problem(
        make_loss_fn(arrays, transformer.apply_gpt),
        stack_starts(init_params, START_COUNT),
        sample_rows(len(arrays[0]), GPT_STEP_COUNT, 16, START_COUNT),
        metric_fn=make_loss_fn([x[:1000] for x in arrays], transformer.apply_gpt),
        multiplier=make_linear_decay(GPT_STEP_COUNT),
    )


@restrict_optimizers("ap_fogdl_muon")
def test_pretrains_gpt_with_small_weights_and_tied_embedding(make_optimizer):
    assert_near_adam(make_optimizer, make_gpt_problem(), 3e-3, 1.03)


class PostNormTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(48, 32)(tokens) + nn.Embed(8, 32)(jnp.arange(8))[None]
        mask = nn.make_causal_mask(tokens)
        for _ in range(4):
            x = nn.LayerNorm()(x + nn.MultiHeadAttention(2)(x, mask=mask))
            x = nn.LayerNorm()(x + nn.Dense(32)(nn.gelu(nn.Dense(64)(x))))
        return nn.Dense(48)(x)


@functools.cache
def make_post_norm_problem():
    """Returns the problem and the entropy of its targets."""
    arrays = [x[:4000] for x in data.load_text(".", vocabulary=48, context=8)]
    model, keys = (
        PostNormTransformer(),
        jax.random.split(jax.random.key(0), START_COUNT),
    )
    init_params = jax.jit(model.init)
    starts = [init_params(key, arrays[0][:1]) for key in keys]
    problem = Problem(
        make_loss_fn(arrays, model.apply),
        jax.tree.map(lambda *leaves: np.stack(leaves), *starts),
        sample_rows(4000, 600, 8, START_COUNT),
        metric_fn=make_loss_fn([x[:1000] for x in arrays], model.apply),
    )
    return problem, stats.entropy(np.bincount(arrays[1][:1000].ravel()))


@restrict_optimizers("ap_fogdl_adam")
def test_trains_post_norm_transformer_without_warmup(make_optimizer):
    """Long early steps collapse the model to the unigram distribution."""
    problem, unigram_entropy = make_post_norm_problem()
    losses = compute_final_metrics(make_optimizer, problem)
    assert_median_below(losses, 0.92 * unigram_entropy, "loss")
