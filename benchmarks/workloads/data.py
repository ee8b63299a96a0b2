"""The data sets: prepared once from their sources, or generated for the quick size."""

import collections
import dataclasses
import gzip
import re
import uuid
from collections.abc import Callable
from pathlib import Path

import numpy as np
from flax import nnx

from examples.common import bert, checkpoints, docstring_task, gpt, gpt2

Arrays = dict[str, np.ndarray]

GCIDE_PATH = Path("/usr/share/dictd/gcide.dict.dz")
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")

TOKEN_COUNTS = {"validation": 65_536, "train": 4_000_000}
GPT2_TOKEN_COUNTS = {"validation": 65_536, "train": 1_000_000}
GPT2_CHARACTER_COUNT = 5_000_000
WORD_COUNTS = {"validation": 65_536, "train": 1_500_000}
IMAGE_COUNTS = {"validation": 2_000, "train": 10_000}
WORD_VOCABULARY_SIZE = 50_000
STOP_WORD_COUNT = 100
IMAGE_SHAPE = (28, 28, 1)
IMAGE_CLASS_COUNT = 10

GENERATED_ROW_COUNTS = {"validation": 64, "train": 256}
GENERATED_VOCABULARY_SIZE = 32
GENERATED_BERT_CONFIG = bert.BertConfig(
    vocab_size=GENERATED_VOCABULARY_SIZE,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=8,
    type_vocab_size=1,
    layer_norm_eps=1e-12,
    pad_token_id=0,
)
GENERATED_GPT2_CONFIG = gpt2.GPT2Config(
    vocab_size=GENERATED_VOCABULARY_SIZE,
    n_positions=8,
    n_embd=16,
    n_layer=1,
    n_head=2,
    layer_norm_epsilon=1e-5,
)


def read_package_file(path: Path, package: str) -> bytes:
    """Decompresses `path`, which the Debian package `package` installs."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; run `apt install {package}`")
    return gzip.decompress(path.read_bytes())


def read_gcide() -> str:
    """Returns the dictionary's entries in random order, one on each line."""
    text = read_package_file(GCIDE_PATH, "dict-gcide").decode(errors="ignore")
    entries = re.split(r"\n\n(?=\S)", text.replace("[1913 Webster]", ""))
    np.random.default_rng(0).shuffle(entries)
    return "\n".join(" ".join(entry.split()) for entry in entries)


def split_sequence(sequence: np.ndarray, counts: dict[str, int]) -> Arrays:
    """Returns consecutive slices of `sequence`, with the lengths in `counts`."""
    slices = np.split(sequence, np.cumsum(list(counts.values())))
    return dict(zip(counts, slices[:-1], strict=True))


def prepare_tokens() -> Arrays:
    text = read_gcide()
    tokens = gpt.encode_text(gpt.train_tokenizer(text), text[: len(text) // 2])
    return split_sequence(tokens, TOKEN_COUNTS)


def prepare_words() -> Arrays:
    """Returns word indices, without the stop words and the rarest words."""
    words = re.findall(r"[a-z]{2,}", re.sub(r"\\.*?\\", "", read_gcide().lower()))
    counts = collections.Counter(words).most_common()[STOP_WORD_COUNT:]
    indices = {word: i for i, (word, _) in enumerate(counts[:WORD_VOCABULARY_SIZE])}
    sequence = np.array([indices[word] for word in words if word in indices], np.uint16)
    return split_sequence(sequence, WORD_COUNTS)


def prepare_images() -> Arrays:
    def read_idx(file_name: str, header_size: int) -> np.ndarray:
        path = FASHION_MNIST_DIRECTORY / file_name
        content = read_package_file(path, "dataset-fashion-mnist")
        return np.frombuffer(content, np.uint8, offset=header_size)

    arrays = {}
    for split, prefix in [("train", "train"), ("validation", "t10k")]:
        images = read_idx(f"{prefix}-images-idx3-ubyte.gz", 16)
        labels = read_idx(f"{prefix}-labels-idx1-ubyte.gz", 8)
        row_count = IMAGE_COUNTS[split]
        arrays[f"{split}_images"] = images.reshape(-1, *IMAGE_SHAPE)[:row_count]
        arrays[f"{split}_labels"] = labels[:row_count]
    return arrays


def prepare_photograph() -> Arrays:
    # The import takes a second, which a job that reads prepared data need not spend.
    from sklearn import datasets

    return {"image": datasets.load_sample_image("flower.jpg")}


def generate_sequences() -> Arrays:
    """Returns a random walk over the vocabulary, with increments of 1 or 2."""
    length = sum(GENERATED_ROW_COUNTS.values())
    increments = np.random.default_rng(0).integers(1, 3, length)
    sequence = (increments.cumsum() % GENERATED_VOCABULARY_SIZE).astype(np.uint16)
    return split_sequence(sequence, GENERATED_ROW_COUNTS)


def generate_classes(input_name: str, shape: tuple[int, ...], limit: int) -> Arrays:
    """Returns noisy copies of one array for each class, with values in [1, limit)."""
    rng = np.random.default_rng(0)
    prototypes = rng.integers(1, limit // 2, (IMAGE_CLASS_COUNT, *shape))
    arrays = {}
    for split, row_count in GENERATED_ROW_COUNTS.items():
        labels = rng.integers(0, IMAGE_CLASS_COUNT, row_count)
        noise = rng.integers(0, limit // 8, (row_count, *shape))
        arrays[f"{split}_{input_name}"] = prototypes[labels] + noise
        arrays[f"{split}_labels"] = labels
    return arrays


@dataclasses.dataclass(frozen=True)
class DataSource:
    """Loads prepared data from `directory`, and prepares what is missing there.

    Attributes:
        directory: Contains one `.npz` file for each data set.
        model_directory: Contains MiniLM; None downloads it.
        is_generated: Generate all data and weights, and read no file.
        gpt2_directory: Contains DistilGPT2; None downloads it.
    """

    directory: Path
    model_directory: Path | None = None
    is_generated: bool = False
    gpt2_directory: Path | None = None

    def load_tokens(self) -> Arrays:
        if self.is_generated:
            return generate_sequences()
        return self._load_arrays("gcide_tokens", prepare_tokens)

    def load_gpt2_tokens(self) -> Arrays:
        if self.is_generated:
            return generate_sequences()
        return self._load_arrays("gcide_gpt2_tokens", self._prepare_gpt2_tokens)

    def load_words(self) -> Arrays:
        if self.is_generated:
            return generate_sequences()
        return self._load_arrays("gcide_words", prepare_words)

    def load_images(self) -> Arrays:
        if self.is_generated:
            return generate_classes("images", IMAGE_SHAPE, 256)
        return self._load_arrays("fashion_mnist", prepare_images)

    def load_photograph(self) -> np.ndarray:
        if self.is_generated:
            return 8 * np.indices((16, 16, 3)).sum(axis=0).clip(max=31)
        return self._load_arrays("photograph", prepare_photograph)["image"]

    def load_sentences(self) -> Arrays:
        if self.is_generated:
            shape = (GENERATED_BERT_CONFIG.max_position_embeddings,)
            return generate_classes("token_ids", shape, GENERATED_VOCABULARY_SIZE)
        arrays = self._load_arrays("docstrings", self._prepare_sentences)
        del arrays["class_names"]
        return arrays

    def load_encoder(self) -> bert.BertEncoder:
        if self.is_generated:
            return bert.BertEncoder(GENERATED_BERT_CONFIG, rngs=nnx.Rngs(0))
        return bert.load_encoder(self._get_minilm_directory())

    def load_gpt2(self) -> gpt2.GPT2:
        if self.is_generated:
            return gpt2.GPT2(GENERATED_GPT2_CONFIG, rngs=nnx.Rngs(0))
        return gpt2.load_model(self._get_gpt2_directory())

    def _get_gpt2_directory(self) -> Path:
        return self.gpt2_directory or gpt2.DISTILGPT2.download()

    def _prepare_gpt2_tokens(self) -> Arrays:
        text = read_gcide()[:GPT2_CHARACTER_COUNT]
        tokens = gpt2.encode_text(self._get_gpt2_directory(), text)
        return split_sequence(tokens, GPT2_TOKEN_COUNTS)

    def _get_minilm_directory(self) -> Path:
        return self.model_directory or bert.MINILM.download()

    def _prepare_sentences(self) -> Arrays:
        path = checkpoints.find_model_file(
            self._get_minilm_directory(), checkpoints.TOKENIZER_FILE
        )
        return docstring_task.build_task(path)._asdict()

    def _load_arrays(self, name: str, prepare: Callable[[], Arrays]) -> Arrays:
        path = self.directory / f"{name}.npz"
        if not path.exists():
            # The rename is atomic, so a parallel job never reads a partial file.
            self.directory.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_stem(uuid.uuid4().hex)
            np.savez_compressed(temporary_path, **prepare())
            temporary_path.replace(path)
        with np.load(path) as arrays:
            return dict(arrays)
