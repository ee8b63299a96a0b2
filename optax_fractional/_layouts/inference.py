"""Infers each parameter's layout from names and shapes; docs/layouts.md has the rules.

By default the last two axes are a matrix and the others index a stack, which cannot mix
independent slices. More axes join a matrix only on evidence: a bias, a convolution's
window, or attention heads.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable

from jax.tree_util import GetAttrKey, KeyPath

from optax_fractional._layouts.layout import (
    LeafLayout,
    convert_to_table,
    make_matrix_layout,
    make_vector_layout,
)
from optax_fractional._layouts.leaves import WEIGHT_PATTERN, Leaf, has_word

# A matrix that exceeds both is an embedding table or a head. Orthogonalizing it could
# cost more than the gradient, of which few rows may be nonzero.
MAX_SIDE = 8192
MAX_ASPECT_RATIO = 8
MIN_POINT_COUNT = 8
MAX_CHANNEL_COUNT = 4  # Of an image, or of a point's attribute such as a quaternion.
MAX_WINDOW_SIZE = 11

VECTOR_PATTERN = r"bias(es)?|scales?|offset|shift|gain|gamma|beta|slope"
NORM_PATTERN = r"[a-z]*norm|ln|bn|gn"
EMBEDDING_PATTERN = r"emb(ed(ding|der)?s?)?|wte|wpe"
CONVOLUTION_PATTERN = r"[a-z]*conv(olution)?s?|depthwise|filters?"
QKV_PATTERN = r"query|key|value|w?(q|k|v|kv|qk|qkv)"
OUTPUT_PATTERN = r"out(put)?|w?o|proj"
EXPERT_PATTERN = r"experts?|moe"
STACK_PATTERN = r"scan(ned)?|vmap(ped)?|stacked"


def _count_common_axes(leaves: Iterable[Leaf]) -> int:
    """Returns the number of leading axes whose sizes all `leaves` share."""
    axes = zip(*(leaf.shape for leaf in leaves), strict=False)
    return len(list(itertools.takewhile(lambda sizes: len(set(sizes)) == 1, axes)))


def _is_output_first(leaf: Leaf) -> bool:
    """Whether the leaf is an Equinox weight: (outputs, inputs, *window)."""
    is_weight = "weight" in leaf.words and isinstance(leaf.path[-1], GetAttrKey)
    return is_weight and "embedding" not in leaf.layer_words


def _is_weight(leaf: Leaf) -> bool:
    """Whether the name says that the leaf multiplies an input."""
    is_factor = {leaf.words, *(x.words for x in leaf.siblings[:2])} == {("a",), ("b",)}
    return is_factor or has_word(leaf.words, rf"{WEIGHT_PATTERN}|w[a-z]")


def _is_vector(leaf: Leaf) -> bool:
    """Whether the name says that the leaf acts elementwise."""
    if "kernel" in leaf.words:
        return False
    if leaf.bias is not None and leaf.bias.shape == leaf.shape:
        return True
    words = [word for word in leaf.layer_words if not word.isdecimal()]
    if has_word(words[-1:], NORM_PATTERN):
        return True
    return has_word(leaf.words, VECTOR_PATTERN) and not _is_weight(leaf)


def _make_layout(leaf: Leaf, stack_rank: int, output_rank: int = 1) -> LeafLayout:
    """Returns the layout (*stack, *inputs, *outputs)."""
    split = leaf.rank - output_rank
    inputs, outputs = range(stack_rank, split), range(split, leaf.rank)
    return make_matrix_layout(leaf.shape, inputs, outputs)


def _make_output_first_layout(leaf: Leaf, stack_rank: int) -> LeafLayout:
    """Returns the layout (*stack, outputs, *inputs)."""
    inputs = range(stack_rank + 1, leaf.rank)
    return make_matrix_layout(leaf.shape, inputs, [stack_rank])


def _read_equinox_layer(leaf: Leaf) -> LeafLayout | None:
    if not _is_output_first(leaf):
        return None
    is_linear = hasattr(leaf.module, "in_features")
    window_rank = getattr(leaf.module, "num_spatial_dims", 0 if is_linear else None)
    if not isinstance(window_rank, int) or leaf.rank < window_rank + 2:
        return None
    return _make_output_first_layout(leaf, leaf.rank - window_rank - 2)


def _read_bias(leaf: Leaf) -> LeafLayout | None:
    """A bias has the stack axes and the output axes of its weight, and no others."""
    if leaf.bias is None or not 0 < leaf.bias.rank < leaf.rank:
        return None
    shape, bias = leaf.shape, leaf.bias.shape
    if len(bias) == 1 and leaf.rank == 3 and has_word(leaf.path_words, EXPERT_PATTERN):
        return None  # The experts share one bias.
    layouts = [
        _make_layout(leaf, stack_rank, len(bias) - stack_rank)
        for stack_rank in reversed(range(len(bias)))
        if bias == shape[:stack_rank] + shape[stack_rank - len(bias) :]
    ]
    last = len(bias) - 1
    if "kernel" in leaf.words:
        if leaf.rank > last + 2 and bias == (*shape[:last], shape[-2]):
            # Flax's `transpose_kernel=True` gives (*window, outputs, inputs).
            inputs = [*range(last, leaf.rank - 2), leaf.rank - 1]
            layouts.append(make_matrix_layout(shape, inputs, [leaf.rank - 2]))
    else:
        while last > 0 and bias[last] == 1 and bias[last] != shape[last]:
            last -= 1  # A convolution's bias may be (outputs, 1, 1).
        if bias[: last + 1] == shape[: last + 1]:
            index = 0 if "weight" in leaf.words else len(layouts)
            layouts.insert(index, _make_output_first_layout(leaf, last))
    return layouts[0] if layouts else None


def _is_mirrored(projection: Leaf, output: Leaf) -> bool:
    """Whether these are (*stack, width, …, heads, n) and (*stack, heads, n, width)."""
    axis = output.rank - 3
    return (
        0 <= axis <= projection.rank - 3
        and projection.shape[: axis + 1] == (*output.shape[:axis], output.shape[-1])
        and projection.shape[axis] > max(projection.shape[-2], output.shape[axis])
        and projection.shape[-1] % max(output.shape[-2], 1) == 0
    )


def _find_width_axis(leaf: Leaf) -> int | None:
    """Returns the input axis of a query, key or value projection."""
    if leaf.rank < 2 or _is_output_first(leaf) or _is_vector(leaf):
        return None
    if has_word(leaf.layer_words, QKV_PATTERN):
        # The block's other weights show which leading axes are a stack.
        weights = [x for x in leaf.neighbors if x.rank > 1 and not _is_vector(x)]
        start = 0
        if not all(has_word(x.layer_words, QKV_PATTERN) for x in weights):
            start = min(_count_common_axes(weights), *(x.rank - 2 for x in weights))
        return max(reversed(range(start, leaf.rank - 1)), key=leaf.shape.__getitem__)
    if leaf.rank > 2:
        for neighbor in _list_peers(leaf):
            if _is_mirrored(leaf, neighbor):
                return neighbor.rank - 3
    return None


def _list_peers(leaf: Leaf) -> list[Leaf]:
    """Returns the weights of the other layers in the same block."""
    depth = len(leaf.layer_path)
    return [x for x in leaf.neighbors if x is not leaf and len(x.layer_path) == depth]


def _read_attention(
    leaf: Leaf, find_width_axis: Callable[[Leaf], int | None]
) -> LeafLayout | None:
    if (axis := find_width_axis(leaf)) is not None:
        return _make_layout(leaf, axis, leaf.rank - axis - 1)
    axis = leaf.rank - 3
    for peer in _list_peers(leaf) if axis >= 0 else ():
        if (
            find_width_axis(peer) == axis
            and peer.shape[:axis] == leaf.shape[:axis]
            and peer.shape[-1] % max(leaf.shape[-2], 1) == 0
            and math.prod(peer.shape[axis + 1 :]) >= math.prod(leaf.shape[axis:-1])
            and (peer.rank >= leaf.rank or has_word(leaf.layer_words, OUTPUT_PATTERN))
        ):
            return _make_layout(leaf, axis)  # (heads, head width, width)
    return None


def _is_window(sizes: tuple[int, ...], may_be_even: bool) -> bool:
    """Whether two or three sizes are like (3, 3), (1, 7) or (1, 3, 3)."""
    if sizes[0] != 1 and len(set(sizes[1:])) > 1 and sizes != sizes[:1] * 2 + (1,):
        return False
    is_usual = all(size % 2 == 1 and size <= MAX_WINDOW_SIZE for size in sizes)
    if len(set(sizes)) == 1:
        return is_usual or may_be_even
    is_factorized = len(set(sizes) - {1}) == 1
    return is_usual and is_factorized and (len(sizes) == 2 or sizes[0] == 1)


def _read_convolution(leaf: Leaf, stack_rank: int) -> LeafLayout | None:
    """Reads a kernel with no bias, of which at least `stack_rank` axes are a stack."""
    is_named = has_word(leaf.layer_words, CONVOLUTION_PATTERN)
    if not is_named and has_word(leaf.path_words, EXPERT_PATTERN):
        return None
    stack_rank = max(stack_rank, has_word(leaf.path_words, STACK_PATTERN))
    shape = leaf.shape[stack_rank:]
    if len(shape) < 3:
        return None
    is_window_last = "kernel" not in leaf.words and (
        (is_named and "weight" in leaf.words)
        or max(shape[-2:]) < max(shape[-4:-2]) > MAX_WINDOW_SIZE
    )
    sizes = shape[2:] if is_window_last else shape[:-2]
    may_be_even = is_named or (not is_window_last and shape[-2] <= MAX_CHANNEL_COUNT)
    ranks = [
        n for n in (2, 3) if n <= len(sizes) and _is_window(sizes[-n:], may_be_even)
    ]
    window_rank = max(ranks, default=int(is_named))
    # Three scanned 3×3 kernels are square, and share their first axis with their block.
    is_square = shape[-2] == shape[-1] and not is_window_last
    if window_rank == 3 and is_square:
        window_rank -= _count_common_axes(leaf.neighbors) > leaf.rank - 5
    if not window_rank:
        return None
    make_layout = _make_output_first_layout if is_window_last else _make_layout
    return make_layout(leaf, leaf.rank - window_rank - 2)


def _has_coordinates(leaf: Leaf) -> bool:
    is_embedding = has_word(leaf.layer_words, EMBEDDING_PATTERN)
    return (
        leaf.rank > 1
        and leaf.shape[-1] in (2, 3)
        and leaf.shape[-2] >= MIN_POINT_COUNT
        and (is_embedding or not _is_weight(leaf))
        and "kernel" not in leaf.words
    )


def _read_points(leaf: Leaf) -> LeafLayout | None:
    """Reads (N, 2) and (N, 3), and narrow attributes of the same N points."""
    if leaf.rank < 2 or leaf.shape[-1] > MAX_CHANNEL_COUNT:
        return None
    tables = [leaf] if _is_weight(leaf) else [leaf, *leaf.siblings]
    ranks = [
        table.rank
        for table in filter(_has_coordinates, tables)
        if table.rank <= leaf.rank and table.shape[:-1] == leaf.shape[: table.rank - 1]
    ]
    if not ranks:
        return None
    stack_rank = min(ranks) - 2
    return convert_to_table(_make_layout(leaf, stack_rank, leaf.rank - stack_rank - 1))


def _read_default(leaf: Leaf, stack_rank: int) -> LeafLayout:
    if leaf.rank - stack_rank < 2:
        return make_vector_layout(leaf.rank, stack_rank)
    make_layout = _make_output_first_layout if _is_output_first(leaf) else _make_layout
    return make_layout(leaf, leaf.rank - 2)


def _exclude_tables(leaf: Leaf, layout: LeafLayout) -> LeafLayout:
    """Turns depthwise kernels and very large embeddings into tables."""
    inputs = [leaf.shape[axis] for axis in layout.input_axes]
    outputs = [leaf.shape[axis] for axis in layout.output_axes]
    if len(inputs) > 1:
        is_output_first = layout.output_axes < layout.input_axes
        is_table = inputs[0 if is_output_first else -1] == 1
    elif len(inputs) == len(outputs) == 1 and "lora" not in leaf.path_words:
        short_side, long_side = sorted(inputs + outputs)
        is_table = long_side > max(MAX_SIDE, MAX_ASPECT_RATIO * short_side)
    else:
        is_table = False
    return convert_to_table(layout) if is_table else layout


def _read_layers(leaves: list[Leaf]) -> dict[Leaf, LeafLayout]:
    """Returns the layouts that do not depend on an enclosing stack."""
    layouts: dict[Leaf, LeafLayout] = {}
    find_width_axis = functools.cache(_find_width_axis)
    weights = [leaf for leaf in leaves if leaf.rank > 1 and not _is_vector(leaf)]
    for leaf in weights:
        if layout := _read_equinox_layer(leaf) or _read_bias(leaf):
            layouts[leaf] = layout
            if (bias := leaf.bias) is not None:
                stack_rank = min(len(layout.stack_axes), bias.rank)
                layouts[bias] = make_vector_layout(bias.rank, stack_rank)
    for leaf in leaves:
        if leaf in layouts:
            continue
        if _is_vector(leaf):
            layout = _read_points(leaf)
            layout = layout or make_vector_layout(leaf.rank, max(leaf.rank - 1, 0))
            if leaf.rank > 1:
                layouts[leaf] = layout
        elif layout := _read_attention(leaf, find_width_axis) or _read_points(leaf):
            layouts[leaf] = layout
        elif leaf.rank == 2 and _is_weight(leaf) and "weights" not in leaf.words:
            layouts[leaf] = _read_default(leaf, 0)
    return layouts


def infer_layouts(leaves: list[Leaf]) -> list[LeafLayout]:
    """Returns the layout of each leaf of one tree."""
    known = _read_layers(leaves)

    def read_leaf(leaf: Leaf, stack_rank: int) -> LeafLayout:
        if leaf in known:
            return known[leaf]
        if _is_weight(leaf) and leaf.rank > 1:
            stack_rank = min(stack_rank, leaf.rank - 2)
        return _read_convolution(leaf, stack_rank) or _read_default(leaf, stack_rank)

    @functools.cache
    def count_stack_axes(path: KeyPath) -> int:
        """Returns the number of stack axes that all leaves under `path` share."""
        members = leaves[0].subtrees[path]
        max_rank = max(leaf.rank for leaf in members)
        anchors = [
            leaf
            for leaf in members
            if leaf in known or _is_weight(leaf) or leaf.rank == max_rank
        ]
        if not (common_count := _count_common_axes(members)):
            return 0
        # A kernel that may be a convolution does not overrule a stacked scale.
        anchors = [x for x in anchors if x in known or x.rank < 4] or anchors
        return min(common_count, *(len(read_leaf(x, 0).stack_axes) for x in anchors))

    layouts = []
    for leaf in leaves:
        blocks = (leaf.path[:length] for length in range(len(leaf.path)))
        stack_rank = max(map(count_stack_axes, blocks), default=0)
        layouts.append(_exclude_tables(leaf, read_leaf(leaf, stack_rank)))
    return layouts
