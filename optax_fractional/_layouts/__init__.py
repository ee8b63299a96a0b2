"""Decides what each parameter is: a vector, a matrix or a table, or a stack of them."""

from optax_fractional._layouts.layout import LeafLayout
from optax_fractional._layouts.overrides import get_leaf_layouts, list_layouts

__all__ = ["LeafLayout", "get_leaf_layouts", "list_layouts"]
