"""Downloads Hugging Face checkpoints, and loads them into Flax NNX modules."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.json"


class Checkpoint(NamedTuple):
    """A repository on the Hugging Face Hub, at the commit `revision`."""

    repository: str
    revision: str

    def download(self) -> Path:
        """Returns the model's directory in the Hugging Face cache."""
        directory = huggingface_hub.snapshot_download(
            self.repository,
            revision=self.revision,
            allow_patterns=[CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE],
        )
        return Path(directory)


def find_model_file(model_directory: Path, file_name: str) -> Path:
    """Returns the path of `file_name` in `model_directory`, which must contain it."""
    if not model_directory.is_dir():
        raise FileNotFoundError(f"model directory {model_directory} does not exist")
    path = model_directory / file_name
    if not path.is_file():
        raise FileNotFoundError(f"model directory {model_directory} has no {file_name}")
    return path


def read_config[Config](
    model_directory: Path,
    config_class: type[Config],
    required_values: dict[str, Any],
    default_values: dict[str, Any],
) -> Config:
    """Reads the fields of the dataclass `config_class` from `config.json`.

    The file must have the `required_values`. It may omit the `default_values`, but not
    set them to anything else.
    """
    path = find_model_file(model_directory, CONFIG_FILE)
    try:
        values = default_values | json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    for name, expected in (required_values | default_values).items():
        if values.get(name) != expected:
            raise ValueError(
                f"{path}: unsupported architecture: `{name}` must be {expected!r}; "
                f"got {values.get(name)!r}"
            )
    names = [field.name for field in dataclasses.fields(config_class)]
    if missing_names := [name for name in names if name not in values]:
        raise ValueError(f"{path} has no value for {', '.join(missing_names)}")
    return config_class(**{name: values[name] for name in names})


def load_module[Module: nnx.Module](
    model_directory: Path,
    create_module: Callable[[], Module],
    checkpoint_names: dict[str, str],
    *,
    name_prefix: str = "",
    has_transposed_kernels: bool = False,
) -> Module:
    """Returns `create_module()` with the checkpoint's tensors, as float32.

    Args:
        model_directory: Contains `model.safetensors`.
        create_module: Is only traced, so it allocates no parameters.
        checkpoint_names: The checkpoint's name for each attribute, where they differ.
        name_prefix: Is removed from each tensor name that starts with it.
        has_transposed_kernels: Whether a kernel is stored as (fan_out, fan_in).
    """
    weights_path = find_model_file(model_directory, WEIGHTS_FILE)
    try:
        stored = safetensors.numpy.load_file(weights_path)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{weights_path} is not a safetensors file: {error}"
        ) from error
    tensors = {name.removeprefix(name_prefix): stored[name] for name in stored}
    names = dict.fromkeys(["embedding", "kernel", "scale"], "weight") | checkpoint_names

    module = nnx.eval_shape(create_module)
    for path, param in nnx.to_flat_state(nnx.state(module)):
        name = ".".join(names.get(part, str(part)) for part in path)
        if name not in tensors:
            raise ValueError(f"{weights_path} has no tensor {name}")
        is_transposed = has_transposed_kernels and path[-1] == "kernel"
        tensor = tensors[name].T if is_transposed else tensors[name]
        if tensor.shape != param.shape:
            raise ValueError(
                f"{weights_path}: the shape {tensors[name].shape} of tensor {name} "
                f"does not match {CONFIG_FILE}"
            )
        param.set_value(jnp.asarray(tensor.astype(np.float32, order="C")))
    return module
