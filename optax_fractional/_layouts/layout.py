"""The role of each axis of a parameter."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Literal

KINDS = ("vector", "matrix", "table")


@dataclasses.dataclass(frozen=True)
class LeafLayout:
    """What a parameter is. The three sorted tuples partition its axes.

    Attributes:
        kind: A "matrix" is orthogonalized. A "table" has rows and columns but keeps
            Adam's direction, as does a "vector": a bias, a scale or a scalar.
        stack_axes: The axes that index independent slices, such as scanned layers and
            experts.
        input_axes: The axes that are flattened into the rows. A vector has none.
        output_axes: The axes that are flattened into the columns.

    Examples:
        >>> from optax_fractional import LeafLayout
        >>> LeafLayout("vector", stack_axes=(0,), output_axes=(1,))
        LeafLayout(kind='vector', stack_axes=(0,), input_axes=(), output_axes=(1,))
    """

    kind: Literal["vector", "matrix", "table"]
    stack_axes: tuple[int, ...] = ()
    input_axes: tuple[int, ...] = ()
    output_axes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"Got kind={self.kind!r}. Pass one of {KINDS}.")
        axes: list[int] = []
        for name in "stack_axes", "input_axes", "output_axes":
            value = getattr(self, name)
            if not isinstance(value, Iterable):
                raise ValueError(f"Got {name}={value!r}. Pass a tuple of axes.")
            object.__setattr__(self, name, tuple(sorted(value)))
            axes += getattr(self, name)
        if sorted(axes) != list(range(len(axes))):
            raise ValueError(
                f"Got {self!r}. Pass each axis from 0 to ndim − 1 exactly once."
            )
        has_both_sides = self.input_axes and self.output_axes
        if self.input_axes if self.kind == "vector" else not has_both_sides:
            raise ValueError(
                f"Got {self!r}. A vector has no input_axes; a matrix or a table needs "
                "both input_axes and output_axes."
            )


def make_vector_layout(rank: int, stack_rank: int) -> LeafLayout:
    axes = tuple(range(rank))
    return LeafLayout("vector", axes[:stack_rank], (), axes[stack_rank:])


def make_matrix_layout(
    shape: Sequence[int], input_axes: Iterable[int], output_axes: Iterable[int]
) -> LeafLayout:
    """Stacks over the remaining axes. A single row or column is a vector."""
    inputs, outputs = tuple(input_axes), tuple(output_axes)
    stack = tuple(axis for axis in range(len(shape)) if axis not in inputs + outputs)
    if any(math.prod(shape[axis] for axis in side) == 1 for side in (inputs, outputs)):
        return LeafLayout("vector", stack, (), inputs + outputs)
    return LeafLayout("matrix", stack, inputs, outputs)


def convert_to_table(layout: LeafLayout) -> LeafLayout:
    """Returns a layout with the same axes that is not orthogonalized."""
    is_matrix = layout.kind == "matrix"
    return dataclasses.replace(layout, kind="table") if is_matrix else layout
