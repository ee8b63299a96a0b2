"""The GPT, its tokenizer, and the example that trains it on a text file."""

import functools
import re

import jax
import jax.numpy as jnp
import language_model
import numpy as np
import pytest
from common import gpt, moe_gpt

from optax_fractional import get_leaf_layouts

pytestmark = pytest.mark.slow

WORDS = ["gradient", "order", "rate", "step", "memory", "bound", "leaf", "tree"]


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text(" ".join(np.random.default_rng(0).choice(WORDS, 3000)))
    return str(path)


@pytest.fixture
def narrow_model(monkeypatch):
    cls = functools.partial(moe_gpt.MixtureGPT, width=16, context_length=8)
    monkeypatch.setattr(moe_gpt, "MixtureGPT", cls)


@pytest.mark.usefixtures("narrow_model")
def test_example_lowers_the_validation_loss_and_generates_text(text_file, capsys):
    language_model.main([text_file, "--steps=120"])

    summary, sample = capsys.readouterr().out.split("Sample:")
    initial_loss, final_loss = map(float, re.findall(r"\d+\.\d+", summary))
    # The words are independent, so a loss below their entropy would show a leak.
    assert 0.9 * np.log(len(WORDS)) < final_loss < initial_loss - 1
    assert set(sample.split()) & set(WORDS)


@pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices")
@pytest.mark.usefixtures("narrow_model")
def test_eight_devices_reach_the_loss_of_one(text_file, capsys):
    for device_count in 1, 8:
        language_model.main([text_file, "--steps=40", f"--devices={device_count}"])
    pairs = re.findall(r"per token: (\S+) -> (\S+)", capsys.readouterr().out)
    (initial_loss, expected), (_, loss) = np.array(pairs, float)
    assert abs(loss - expected) < 0.05 * (initial_loss - expected)


def test_adamw_is_tuned_to_the_rate_with_the_lowest_loss():
    def measure_loss(optimizer):
        """The first step has the length of the peak rate, and 1/32 is best."""
        params = {"bias": jnp.zeros(1)}
        updates, _ = optimizer.update(
            {"bias": jnp.ones(1)}, optimizer.init(params), params
        )
        return float(abs(updates["bias"][0] + 1 / 32))

    rate, loss = language_model.tune_adamw(measure_loss, step_count=5)
    assert rate == 1 / 32
    assert loss < 1e-6


def test_layers_and_experts_are_read_as_stacks():
    model = moe_gpt.MixtureGPT()
    params = jax.eval_shape(lambda: gpt.initialize_params(model, jax.random.key(0)))
    for path, layout in get_leaf_layouts(params).items():
        assert len(layout.stack_axes) == ("layers" in path) + ("experts" in path), path
        assert (layout.kind == "vector") == path.endswith(("bias", "scale")), path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"\xff\xfe", "as UTF-8 text"),
        (b" \n", "contains no text"),
        (b"A short text.", "training needs at least 650"),
    ],
)
def test_example_rejects_an_unusable_file(content, message, tmp_path, capsys):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit):
        language_model.main([str(path)])
    assert message in capsys.readouterr().err


def test_tokenizer_round_trips_one_long_line_with_a_large_alphabet():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 3000))) + "  two spaces\n"
    tokenizer = gpt.train_tokenizer(text)
    assert tokenizer.decode(gpt.encode_text(tokenizer, text).tolist()) == text


@pytest.mark.parametrize("cls", [gpt.GPT, moe_gpt.MixtureGPT])
def test_logits_do_not_depend_on_later_tokens(cls):
    model = cls(1, 8, 2, context_length=4)
    shapes = jax.eval_shape(lambda: gpt.initialize_params(model, jax.random.key(0)))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), shapes)
    tokens = jnp.array([[1, 2, 3, 4], [1, 2, 3, 5]])
    first, second = jax.jit(model.apply)({"params": params}, tokens)
    np.testing.assert_allclose(first[:-1], second[:-1], atol=1e-6)
    assert not np.allclose(first[-1], second[-1])
