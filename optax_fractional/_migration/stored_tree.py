"""Reads arrays from a checkpoint that was restored without a target."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax


class StoredNode(NamedTuple):
    """A node of the stored state, with its path for error messages."""

    value: Any
    path: str

    def list_children(self) -> dict[str, Any]:
        """Flax stores a sequence as a dictionary, and Orbax stores it as a list."""
        if isinstance(self.value, Mapping):
            return {str(key): child for key, child in self.value.items()}
        if isinstance(self.value, list | tuple):
            return {str(key): child for key, child in enumerate(self.value)}
        return {}

    def get_child(self, *keys: str) -> Self:
        node = self
        for key in keys:
            children, path = node.list_children(), f"{node.path}[{key!r}]"
            if key not in children:
                raise ValueError(
                    f"{path} is missing, so `stored` is not a state of this optimizer. "
                    f"{node.path} has the keys {list(children)}."
                )
            node = type(self)(children[key], path)
        return node

    def read_array(self, like: Any) -> jax.Array:
        """Returns the array with the dtype and the sharding of `like`."""
        if list(self.list_children()) == ["value"]:  # An NNX variable.
            return self.get_child("value").read_array(like)
        is_array = isinstance(
            self.value, jax.Array | np.ndarray | np.generic | int | float
        )
        if not is_array or np.shape(self.value) != np.shape(like):
            found = (
                f"shape {np.shape(self.value)}"
                if is_array
                else type(self.value).__name__
            )
            raise ValueError(
                f"{self.path} must be an array of shape {np.shape(like)}; got {found}."
            )
        array = jnp.array(self.value, jnp.result_type(like))
        return jax.device_put(array, like.sharding) if like.committed else array


def read_tree(
    node: StoredNode,
    like: Any,
    convert: Callable[[StoredNode, Any], Any] = lambda node, like: None,
) -> Any:
    """Reads a tree like `like`, in which `convert` may replace any subtree."""
    if (converted := convert(node, like)) is not None:
        return converted
    if isinstance(like, optax.InjectStatefulHyperparamsState):
        # A hyperparameter that the stored run lacks takes the optimizer's value.
        stored = node.get_child("hyperparams").list_children()
        hyperparams = {k: stored.get(k, v) for k, v in like.hyperparams.items()}
        node = node._replace(value=node.list_children() | {"hyperparams": hyperparams})
    if isinstance(like, jax.Array):
        return node.read_array(like)
    if not jax.tree.leaves(like):
        _check_is_empty(node)
        return like
    children, structure = jax.tree.flatten_with_path(like, lambda x: x is not like)
    names = [jax.tree_util.keystr(path, simple=True) for path, _ in children]
    for name in node.list_children().keys() - names:
        _check_is_empty(node.get_child(name))
    subtrees = (
        read_tree(node.get_child(name), child, convert)
        if jax.tree.leaves(child) or name in node.list_children()
        else child
        for name, (_, child) in zip(names, children, strict=True)
    )
    return jax.tree.unflatten(structure, subtrees)


def _check_is_empty(node: StoredNode) -> None:
    if jax.tree.leaves(node.value):
        raise ValueError(
            f"{node.path} holds data for which this optimizer's state has no field. "
            "Pass the optimizer and the parameters of the stored run."
        )
