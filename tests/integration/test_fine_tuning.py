"""The fine-tuning example, on a tiny random BERT and GPT-2, and generated text."""

import json
import re
import sys
from unittest import mock

import fine_tuning
import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from common import bert, checkpoints, docstring_task, gpt2, weight_changes
from flax import nnx

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized")]

WIDTH = 16
HEAD_COUNT = 2
WORDS = {
    "first_package": ["array", "matrix", "vector", "scalar"],
    "second_package": ["file", "socket", "stream", "buffer"],
}
VOCABULARY = ["[PAD]", "[UNK]", *WORDS["first_package"], *WORDS["second_package"]]
CONFIG = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "vocab_size": len(VOCABULARY),
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": HEAD_COUNT,
    "max_position_embeddings": 32,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 0,
}
TOKENIZER = {
    "version": "1.0",
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordLevel",
        "unk_token": "[UNK]",
        "vocab": {word: index for index, word in enumerate(VOCABULARY)},
    },
}
WEIGHT_SHAPES = {
    "embeddings.word_embeddings": (len(VOCABULARY), WIDTH),
    "embeddings.position_embeddings": (32, WIDTH),
    "embeddings.token_type_embeddings": (2, WIDTH),
    "embeddings.LayerNorm": (WIDTH,),
    "encoder.layer.0.attention.self.query": (WIDTH, WIDTH),
    "encoder.layer.0.attention.self.key": (WIDTH, WIDTH),
    "encoder.layer.0.attention.self.value": (WIDTH, WIDTH),
    "encoder.layer.0.attention.output.dense": (WIDTH, WIDTH),
    "encoder.layer.0.attention.output.LayerNorm": (WIDTH,),
    "encoder.layer.0.intermediate.dense": (2 * WIDTH, WIDTH),
    "encoder.layer.0.output.dense": (WIDTH, 2 * WIDTH),
    "encoder.layer.0.output.LayerNorm": (WIDTH,),
}


GPT2_CONFIG = {
    "model_type": "gpt2",
    "vocab_size": len(VOCABULARY),
    "n_positions": 8,
    "n_embd": WIDTH,
    "n_layer": 1,
    "n_head": HEAD_COUNT,
    "layer_norm_epsilon": 1e-12,
}
GPT2_WEIGHT_SHAPES = {
    "transformer.wte": (len(VOCABULARY), WIDTH),
    "transformer.wpe": (8, WIDTH),
    "transformer.h.0.ln_1": (WIDTH,),
    "transformer.h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
    "transformer.h.0.attn.c_proj": (WIDTH, WIDTH),
    "transformer.h.0.ln_2": (WIDTH,),
    "transformer.h.0.mlp.c_fc": (WIDTH, 4 * WIDTH),
    "transformer.h.0.mlp.c_proj": (4 * WIDTH, WIDTH),
    "transformer.ln_f": (WIDTH,),
}


def write_checkpoint(directory, config, weight_shapes, output_axis):
    """Writes a float16 checkpoint with Hugging Face's tensor names."""
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in weight_shapes.items():
        tensors[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.25, shape)
        if not name.endswith(("_embeddings", "wte", "wpe")):
            tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[output_axis])
    directory.mkdir()
    safetensors.numpy.save_file(
        {name: tensor.astype(np.float16) for name, tensor in tensors.items()},
        directory / "model.safetensors",
    )
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return directory


@pytest.fixture
def model_directory(tmp_path):
    return write_checkpoint(tmp_path / "model", CONFIG, WEIGHT_SHAPES, output_axis=0)


@pytest.fixture
def gpt2_directory(tmp_path):
    return write_checkpoint(
        tmp_path / "gpt2", GPT2_CONFIG, GPT2_WEIGHT_SHAPES, output_axis=-1
    )


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """Two packages with disjoint words, duplicate sentences and one shared sentence."""
    rng = np.random.default_rng(0)
    for package, words in WORDS.items():
        sentences = [f"A {' '.join(rng.choice(words, 5))}." for _ in range(80)]
        docstring = " ".join([*sentences, *sentences, "A file array file array."])
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(
            f'class Reader:\n    def read(self):\n        """{docstring}"""\n'
        )
    monkeypatch.syspath_prepend(tmp_path)
    return list(WORDS)


@pytest.fixture
def run_example(model_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        command = ["fine_tuning.py", "--model", str(model_directory), *arguments]
        monkeypatch.setattr(sys, "argv", command)
        fine_tuning.main()
        return capsys.readouterr()

    return run


def parse_table(output):
    """Returns the mean in each cell, by optimizer and column."""
    (_, *columns), _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in re.findall(r"(?m)^\|.*", output)
    )
    return {
        name: {
            column: float(cell.split("±")[0])
            for column, cell in zip(columns, cells, strict=True)
        }
        for name, *cells in rows
    }


def compute_reference_norm(tensors, name, inputs):
    scores = (inputs - inputs.mean(1, keepdims=True)) / inputs.std(1, keepdims=True)
    return scores * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]


def compute_reference_attention(projections, logit_offsets=0):
    """Multi-head attention on one sequence's queries, keys and values."""
    split = [np.split(projection, HEAD_COUNT, axis=1) for projection in projections]
    scale = np.sqrt(HEAD_COUNT / WIDTH)
    heads = [
        scipy.special.softmax(scale * query @ key.T + logit_offsets, 1) @ value
        for query, key, value in zip(*split, strict=True)
    ]
    return np.hstack(heads)


def compute_reference_logits(tensors, token_ids):
    """GPT-2's forward pass in NumPy, for one sequence."""

    def apply_linear(name, inputs):
        name = f"transformer.h.0.{name}"
        return inputs @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def apply_norm(name, inputs):
        return compute_reference_norm(tensors, f"transformer.{name}", inputs)

    embedding = tensors["transformer.wte.weight"].astype(np.float64)
    hidden = embedding[token_ids] + tensors["transformer.wpe.weight"][: len(token_ids)]
    fused = apply_linear("attn.c_attn", apply_norm("h.0.ln_1", hidden))
    causal_offsets = np.triu(np.full((len(token_ids),) * 2, -np.inf), 1)
    attended = compute_reference_attention(np.split(fused, 3, axis=1), causal_offsets)
    hidden += apply_linear("attn.c_proj", attended)
    x = apply_linear("mlp.c_fc", apply_norm("h.0.ln_2", hidden))
    gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return apply_norm("ln_f", hidden + apply_linear("mlp.c_proj", gelu)) @ embedding.T


def compute_reference_embedding(tensors, token_ids):
    """BERT's forward pass and mean pooling in NumPy, for one unpadded sequence."""

    def apply_linear(name, inputs):
        name = f"encoder.layer.0.{name}"
        return inputs @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def apply_norm(name, inputs):
        return compute_reference_norm(tensors, f"{name}.LayerNorm", inputs)

    hidden = apply_norm(
        "embeddings",
        tensors["embeddings.word_embeddings.weight"][token_ids].astype(np.float64)
        + tensors["embeddings.position_embeddings.weight"][: len(token_ids)]
        + tensors["embeddings.token_type_embeddings.weight"][0],
    )
    attended = compute_reference_attention(
        apply_linear(f"attention.self.{name}", hidden)
        for name in ("query", "key", "value")
    )
    hidden += apply_linear("attention.output.dense", attended)
    hidden = apply_norm("encoder.layer.0.attention.output", hidden)
    expanded = apply_linear("intermediate.dense", hidden)
    hidden += apply_linear("output.dense", expanded * scipy.special.ndtr(expanded))
    return apply_norm("encoder.layer.0.output", hidden).mean(0)


def test_encoder_matches_numpy_reference_and_ignores_padding(model_directory):
    tensors = safetensors.numpy.load_file(model_directory / "model.safetensors")
    encoder = bert.load_encoder(model_directory)
    token_ids = np.array([[2, 7, 3, 9, 1], [5, 4, 0, 0, 0]])
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(lambda token_ids: encoder(token_ids))(token_ids)
    expected = [compute_reference_embedding(tensors, row[row > 0]) for row in token_ids]
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("lora_rank", "expected_names"),
    [
        (None, {"embedding", "kernel", "bias", "scale"}),
        (2, {"lora_a", "lora_b"}),
    ],
)
def test_trainable_parameters(model_directory, lora_rank, expected_names):
    encoder = bert.load_encoder(model_directory)
    _, params, frozen = bert.split_trainable(
        encoder, 2, lora_rank=lora_rank, rngs=nnx.Rngs(0)
    )
    names = {path[-1] for path, _ in nnx.to_flat_state(params["encoder"])}
    assert names == expected_names
    assert set(params["head"]) == {"kernel", "bias"}
    assert bool(frozen) == bool(lora_rank)


def test_gpt2_matches_numpy_reference(gpt2_directory):
    tensors = safetensors.numpy.load_file(gpt2_directory / "model.safetensors")
    model = gpt2.load_model(gpt2_directory)
    token_ids = np.array([[2, 7, 3, 9, 1], [5, 4, 0, 0, 8]])
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(lambda token_ids: model(token_ids))(token_ids)
    expected = [compute_reference_logits(tensors, row) for row in token_ids]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("checkpoint", [bert.MINILM, gpt2.DISTILGPT2])
def test_download_requests_a_commit_hash(checkpoint):
    with mock.patch.object(
        checkpoints.huggingface_hub, "snapshot_download", return_value="snapshot"
    ) as download:
        checkpoint.download()
    assert re.fullmatch("[0-9a-f]{40}", download.call_args.kwargs["revision"])


@pytest.mark.parametrize(
    "options",
    [pytest.param([], marks=pytest.mark.slow), ["--lora"]],
    ids=["whole", "lora"],
)
def test_gpt2_learns_a_text(run_example, gpt2_directory, tmp_path, options):
    words = VOCABULARY[2:]
    (tmp_path / "text.txt").write_text(" ".join(100 * words))
    output, _ = run_example("--model=gpt2", "--text=text.txt", "--steps=200", *options)
    initial, final = (row["Validation loss"] for row in parse_table(output).values())
    # A model that ignores the context has a loss of at least log(len(words)).
    assert final < np.log(len(words)) / 2 < initial


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"array file", "--model gpt2", "has 2 tokens; fine-tuning needs at least 90"),
        (b"", "--model gpt2", "has 0 tokens"),
        (b"\xff", "--model gpt2", "text.txt is not UTF-8 text"),
        (b"array", "--model model", "must be 'gpt2'; got 'bert'"),
        (b"array", "--alpha 0.5", "not allowed with --text"),
        (b"array", "--text missing.txt", "text file missing.txt does not exist"),
    ],
)
def test_invalid_text_input(
    run_example, gpt2_directory, tmp_path, capsys, content, arguments, message
):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        run_example("--text", "text.txt", *arguments.split())
    assert message in capsys.readouterr().err


def test_task_is_balanced_and_has_no_duplicate_rows(model_directory, packages):
    task = docstring_task.build_task(model_directory / "tokenizer.json", packages)
    token_ids = np.concatenate([task.train_token_ids, task.validation_token_ids])
    labels = np.concatenate([task.train_labels, task.validation_labels])
    assert len(np.unique(token_ids, axis=0)) == len(token_ids) > 140
    assert task.train_labels.mean() == task.validation_labels.mean() == 0.5
    # The sentence that both packages contain would fail this comparison.
    is_second_package = token_ids.max(axis=1) >= VOCABULARY.index("file")
    np.testing.assert_array_equal(is_second_package, labels)


def test_comparison_on_saved_task(run_example, model_directory, packages):
    run_example("--packages", *packages, "--save-task", "task.npz")
    (model_directory / "tokenizer.json").unlink()
    output, progress = run_example(
        "--task", "task.npz", "--compare", "--steps=100", "--seeds=2"
    )

    table = parse_table(output)
    assert table.pop("ap_fogdl_adam()")["Accuracy"] >= 0.95
    names = list(table)
    (best_name,) = (name for name in names if name.endswith("(best)"))
    assert best_name in names[2:-2]
    assert table[best_name]["Accuracy"] == max(
        row["Accuracy"] for row in table.values()
    )
    assert "ap_fogdl_adam(), seed 1: 100%" in progress


def test_lora_learns(run_example, packages):
    output, _ = run_example("--packages", *packages, "--lora", "--steps", "100")
    assert parse_table(output)["ap_fogdl_adam()"]["Accuracy"] >= 0.95


def test_pretrained_terminal_changes_fewer_weights(run_example, packages):
    output, _ = run_example("--packages", *packages, "--alpha", "0.1", "--steps", "100")
    default, terminal = parse_table(output).values()
    assert 0 < terminal["Changed fraction"] < default["Changed fraction"]
    assert terminal["Accuracy"] >= 0.9
    assert "Accuracy, top 0.1% kept" in terminal


def test_reset_threshold_is_relative_to_each_leaf():
    pretrained = {"large": np.full(2, 100.0), "small": np.ones(2), "zero": np.zeros(1)}
    params = {
        "large": np.array([101.0, 50.0]),
        "small": np.array([2.0, 1.0625]),
        "zero": np.zeros(1),
    }
    actual = weight_changes.reset_small_changes(params, pretrained, 0.1)
    expected = {"large": [100, 50], "small": [2, 1], "zero": [0]}
    assert {name: leaf.tolist() for name, leaf in actual.items()} == expected


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors", "text", "is not a safetensors file"),
        ("config.json", "text", "is not valid JSON"),
        ("config.json", {"model_type": "gpt2"}, "must be 'bert'; got 'gpt2'"),
        ("config.json", {"num_hidden_layers": 2}, "has no tensor encoder.layer.1."),
        ("config.json", {"hidden_size": 8}, "does not match config.json"),
    ],
)
def test_invalid_model_file(
    run_example, model_directory, capsys, file_name, content, message
):
    path = model_directory / file_name
    if content is None:
        path.unlink()
    elif isinstance(content, dict):
        path.write_text(json.dumps(CONFIG | content))
    else:
        path.write_text(content)
    with pytest.raises(SystemExit, match="2"):
        run_example()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model missing", "model directory missing does not exist"),
        ("--task missing.npz", "No such file or directory: 'missing.npz'"),
        ("--task model/config.json", "model/config.json is not a saved task"),
        ("--packages missing json", "'missing' is not an installed package"),
        ("--packages json", "needs at least two names"),
        ("--packages json json", "'json' has 0 unique sentences"),
        ("--steps 0", "must be a positive integer; got 0"),
        ("--alpha 3", "3.0"),
        ("--alpha 0.5 --lora", "not allowed with"),
    ],
)
def test_invalid_arguments(run_example, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run_example(*arguments.split())
    assert message in capsys.readouterr().err


def test_task_from_another_vocabulary_is_rejected(run_example, tmp_path, capsys):
    token_ids, labels = np.full((2, 4), 99), np.arange(2)
    task = docstring_task.Task(np.array(list(WORDS)), *2 * [token_ids, labels])
    docstring_task.save_task(task, tmp_path / "task.npz")
    with pytest.raises(SystemExit, match="2"):
        run_example("--task", "task.npz")
    assert "token id 99, but the model's `vocab_size` is 10" in capsys.readouterr().err
