"""What a tree shows of each parameter: its names, its shape and its neighbors."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath, SequenceKey

# A symbolic size is read as a distinct size from here on: no window or head count.
SYMBOLIC_SIZE = 1024

LAYER_WEIGHT_PATTERN = r"kernel|weights?|w"
WEIGHT_PATTERN = rf"{LAYER_WEIGHT_PATTERN}|lora"
BIAS_PATTERN = r"bias(es)?|b"


def split_words(name: str) -> tuple[str, ...]:
    """Splits "RMSNorm_0" into ("rms", "norm", "0")."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    return tuple(word.lower() for word in words)


def has_word(words: Iterable[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words)


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """A parameter in its tree.

    Attributes:
        path: Its key path, without the attribute of a Flax variable that boxes it.
        shape: Its shape, with concrete sizes.
        module: The node that holds it, such as a dictionary or an Equinox layer.
        subtrees: The leaves under each prefix of a path, shared by the whole tree.
    """

    path: KeyPath
    shape: tuple[int, ...]
    module: Any
    subtrees: dict[KeyPath, list[Self]] = dataclasses.field(repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def words(self) -> tuple[str, ...]:
        """The words of the leaf's own name."""
        return _split_keys(self.path[-1:])

    @functools.cached_property
    def path_words(self) -> tuple[str, ...]:
        return _split_keys(self.path)

    @functools.cached_property
    def layer_path(self) -> KeyPath:
        """The path of "query" for both "query/kernel" and a bare array "query"."""
        is_generic = re.fullmatch(LAYER_WEIGHT_PATTERN, "".join(self.words))
        return self.path[:-1] if is_generic else self.path

    @functools.cached_property
    def layer_words(self) -> tuple[str, ...]:
        """The words of the layer's name and, in Equinox, of its class."""
        words = _split_keys(self.layer_path[-1:])
        if self.layer_path != self.path and isinstance(self.path[-1], GetAttrKey):
            words += split_words(type(self.module).__name__)
        return words

    @property
    def neighbors(self) -> list[Self]:
        """The leaves of the block that holds this leaf's layer, itself included."""
        return self.subtrees[self.layer_path[:-1]]

    @functools.cached_property
    def siblings(self) -> list[Self]:
        """The other leaves that `module` holds directly."""
        leaves = self.subtrees[self.path[:-1]]
        return [x for x in leaves if x is not self and len(x.path) == len(self.path)]

    @functools.cached_property
    def bias(self) -> Self | None:
        """The "bias" of a "kernel", the "b1" of a "w1", or b in a pair (W, b)."""
        if self.path and isinstance(self.path[-1], SequenceKey):
            is_pair = len(self.siblings) == 1 and self.siblings[0].rank < self.rank
            return self.siblings[0] if is_pair else None
        if not has_word(self.words, LAYER_WEIGHT_PATTERN):
            return None
        stem = _remove_words(self.words, LAYER_WEIGHT_PATTERN)
        for sibling in self.siblings:
            if sibling.bias_stem == stem:
                return sibling
        return None

    @functools.cached_property
    def bias_stem(self) -> tuple[str, ...] | None:
        """The other words in the name of a bias."""
        is_bias = has_word(self.words, BIAS_PATTERN)
        return _remove_words(self.words, BIAS_PATTERN) if is_bias else None


def _split_keys(path: KeyPath) -> tuple[str, ...]:
    return split_words(jax.tree_util.keystr(path, simple=True, separator="/"))


def _remove_words(words: tuple[str, ...], pattern: str) -> tuple[str, ...]:
    return tuple(word for word in words if not re.fullmatch(pattern, word))


def list_leaves(params: Any) -> list[Leaf]:
    """Describes the leaves of `params`, in their order."""
    nodes: dict[KeyPath, Any] = {}

    def record_node(path: KeyPath, node: Any) -> bool:
        nodes[path] = node
        return False

    sizes: dict[Any, int] = {}
    subtrees: dict[KeyPath, list[Leaf]] = collections.defaultdict(list)
    for path, array in jax.tree.leaves_with_path(
        params, record_node, is_leaf_takes_path=True
    ):
        while path and any(
            hasattr(nodes[path[:-1]], x) for x in ("get_value", "unbox")
        ):
            path = path[:-1]
        shape = tuple(
            sizes.setdefault(size, SYMBOLIC_SIZE + len(sizes))
            if jax.export.is_symbolic_dim(size)
            else size
            for size in (array.shape if hasattr(array, "shape") else jnp.shape(array))
        )
        leaf = Leaf(path, shape, nodes[path[:-1]], subtrees)
        for length in range(len(path) + 1):
            subtrees[path[:length]].append(leaf)
    return subtrees[()]
