"""Real modules get the right layouts with no labels, alone and in a stack.

A layout is written as its kind and one letter for each axis: stack, input or output.
"""

import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers

from optax_fractional import LeafLayout, get_leaf_layouts

KEY = jax.random.key(0)


def format_layouts(params, overrides=None):
    def format_layout(layout):
        groups = zip("sio", dataclasses.astuple(layout)[1:], strict=True)
        pairs = sorted((axis, letter) for letter, axes in groups for axis in axes)
        return f"{layout.kind} {''.join(letter for _, letter in pairs)}"

    layouts = get_leaf_layouts(params, overrides)
    return {path: format_layout(layout) for path, layout in layouts.items()}


def make_shapes(**shapes):
    return {name: jax.ShapeDtypeStruct(x, jnp.float32) for name, x in shapes.items()}


def init_linen(module, *shape):
    return jax.eval_shape(module.init, KEY, jnp.ones(shape))["params"]


def init_nnx(cls, *args, **kwargs):
    def init():
        return nnx.state(cls(*args, rngs=nnx.Rngs(0), **kwargs), nnx.Param)

    return jax.eval_shape(init)


def init_equinox(cls, *args, **kwargs):
    return jax.eval_shape(lambda: eqx.filter(cls(*args, **kwargs), eqx.is_array))


def add_stack_axis(params, size):
    def stack_leaf(leaf):
        return jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype)

    return jax.tree.map(stack_leaf, params)


def assert_layouts(params, expected, stack_sizes=(2, 3, 8, 64)):
    """`expected` has some or all of the paths. A stack keeps the layout of each."""
    layouts = format_layouts(params)
    assert {path: layouts[path] for path in expected} == expected
    stacked = {path: layout.replace(" ", " s") for path, layout in layouts.items()}
    for size in stack_sizes:
        assert format_layouts(add_stack_axis(params, size)) == stacked, size


WINDOWS = [(5,), (1,), (3, 3), (1, 1), (1, 7), (7, 1), (4, 4), (3, 3, 3), (1, 3, 3)]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_flax_convolutions(name, window):
    expected = {"kernel": f"matrix {'i' * len(window)}io", "bias": "vector o"}
    assert_layouts(init_linen(getattr(nn, name)(24, window), 1, *window, 12), expected)
    assert_layouts(init_nnx(getattr(nnx, name), 12, 24, window), expected)


class ConvolutionBlock(nn.Module):
    window: tuple

    @nn.compact
    def __call__(self, x):
        return nn.LayerNorm()(nn.Conv(x.shape[-1], self.window, use_bias=False)(x))


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_flax_convolutions_without_a_bias(window):
    expected = {"Conv_0/kernel": f"matrix {'i' * len(window)}io"}
    assert_layouts(init_linen(ConvolutionBlock(window), 1, *window, 12), expected)


@pytest.mark.parametrize(
    ("window", "expected"),
    [((3, 3), "iiio"), ((1, 7), "iiio"), ((3, 3, 3), "iiiio"), ((4, 4), "ssio")],
)
def test_a_kernel_without_bias_or_name_is_read_by_its_window(window, expected):
    params = init_nnx(nnx.Conv, 12, 24, window, use_bias=False)
    assert_layouts(params, {"kernel": f"matrix {expected}"}, stack_sizes=(2, 8))


def test_a_transposed_kernel_has_its_outputs_before_its_inputs():
    params = init_nnx(nnx.ConvTranspose, 12, 24, (3, 3), transpose_kernel=True)
    assert_layouts(params, {"kernel": "matrix iioi"})


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("cls", [eqx.nn.Conv, eqx.nn.ConvTranspose])
@pytest.mark.parametrize("use_bias", [True, False])
def test_equinox_convolutions(cls, window, use_bias):
    params = init_equinox(cls, len(window), 48, 16, window, use_bias=use_bias, key=KEY)
    expected = {"weight": f"matrix oi{'i' * len(window)}"}
    if use_bias:
        expected["bias"] = f"vector o{'o' * len(window)}"
    assert_layouts(params, expected)


def test_depthwise_kernels_are_tables():
    linen = init_linen(nn.Conv(16, (7, 7), feature_group_count=16), 1, 7, 7, 16)
    assert_layouts(linen, {"kernel": "table iiio"})
    equinox = init_equinox(eqx.nn.Conv1d, 16, 16, 4, groups=16, key=KEY)
    assert_layouts(equinox, {"weight": "table oii"})


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize(("head_count", "inner_width"), [(4, 32), (2, 8), (2, 128)])
def test_flax_attention(head_count, inner_width, use_bias):
    options = {"qkv_features": inner_width, "use_bias": use_bias, "decode": False}
    expected = {f"{name}/kernel": "matrix ioo" for name in ("query", "key", "value")}
    expected["out/kernel"] = "matrix iio"
    if use_bias:
        expected |= {"query/bias": "vector oo", "out/bias": "vector o"}
    module = nn.MultiHeadDotProductAttention(head_count, normalize_qk=True, **options)
    assert_layouts(init_linen(module, 1, 5, 32), expected)
    assert_layouts(
        init_nnx(nnx.MultiHeadAttention, head_count, 32, **options), expected
    )


class Projections(nn.Module):
    """The layers of an attention block with 4 heads of width 6, and no biases."""

    names: tuple
    features: tuple

    @nn.compact
    def __call__(self, x):
        for name, features in zip(self.names, self.features, strict=False):
            nn.DenseGeneral(features, use_bias=False, name=name)(x)
        output = nn.DenseGeneral(32, (-2, -1), use_bias=False, name=self.names[-1])
        return output(jnp.ones((1, 4, 6)))


@pytest.mark.parametrize(
    ("names", "features"),
    [
        (("q_proj", "k_proj", "v_proj", "o_proj"), ((4, 6), (2, 6), (1, 6))),
        (("qkv", "proj"), ((3, 4, 6),)),
        (("qkv", "out"), ((72,),)),
        (("first", "second"), ((4, 18),)),
    ],
    ids=["grouped", "fused", "fused_dense", "unnamed"],
)
def test_custom_attention(names, features):
    expected = {
        f"{name}/kernel": f"matrix i{'o' * len(sizes)}"
        for name, sizes in zip(names, features, strict=False)
    }
    expected[f"{names[-1]}/kernel"] = "matrix iio"
    assert_layouts(init_linen(Projections(names, features), 1, 32), expected)


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("expert_count", [3, 64])
def test_experts(expert_count, use_bias):
    cls = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
    params = {
        "router": init_linen(nn.Dense(expert_count, use_bias=False), 32),
        "up": init_linen(cls(8, use_bias=use_bias), expert_count, 32),
        "out": init_linen(cls(32, use_bias=use_bias), expert_count, 8),
    }
    expected = {"router/kernel": "matrix io", "up/kernel": "matrix sio"}
    assert_layouts(params, expected | {"out/kernel": "matrix sio"})


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        for name in "query", "key", "value", "out":
            x = nn.Dense(16, use_bias=False, name=name)(x)
        x *= self.param("gate", nn.initializers.zeros, ())
        x *= self.param("decay", nn.initializers.zeros, (16,))
        init = nn.with_partitioning(nn.initializers.zeros, (None, "model"))
        return nn.Dense(16, kernel_init=init)(nn.RMSNorm()(x)), None


def test_scan_stacks_matrices_vectors_and_scalars():
    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    options["metadata_params"] = {nn.PARTITION_NAME: None}
    module = nn.scan(Block, length=6, **options)()
    params = jax.eval_shape(module.init, KEY, jnp.ones(16), None)["params"]
    expected = {
        "query/kernel": "matrix sio",
        "out/kernel": "matrix sio",
        "Dense_0/kernel/value": "matrix sio",
        "Dense_0/bias": "vector so",
        "RMSNorm_0/scale": "vector so",
        "decay": "vector so",
        "gate": "vector s",
    }
    assert_layouts(params, expected, stack_sizes=(2,))


@pytest.mark.parametrize(
    ("cls", "arguments", "expected"),
    [
        (eqx.nn.Linear, (12, 3), {"weight": "matrix oi", "bias": "vector o"}),
        (eqx.nn.Linear, (12, 1), {"weight": "vector oo", "bias": "vector o"}),
        (eqx.nn.Embedding, (100, 8), {"weight": "matrix io"}),
        (eqx.nn.Embedding, (50_000, 64), {"weight": "table io"}),
        (eqx.nn.GRUCell, (4, 8), {"weight_hh": "matrix oi", "bias_n": "vector o"}),
        (eqx.nn.MultiheadAttention, (2, 16), {"query_proj/weight": "matrix oi"}),
    ],
)
def test_equinox_layers(cls, arguments, expected):
    assert_layouts(init_equinox(cls, *arguments, key=KEY), expected)


@pytest.mark.parametrize("cls", [eqx.nn.LayerNorm, eqx.nn.RMSNorm])
@pytest.mark.parametrize("use_bias", [True, False])
def test_equinox_norms(cls, use_bias):
    assert_layouts(init_equinox(cls, 16, use_bias=use_bias), {"weight": "vector o"})


@pytest.mark.parametrize(
    ("cls", "arguments", "expected"),
    [
        (nnx.Embed, (100, 8), {"embedding": "matrix io"}),
        (nnx.Embed, (50_000, 64), {"embedding": "table io"}),
        (nnx.Linear, (64, 50_000), {"kernel": "table io"}),
        (nnx.Linear, (64, 3), {"kernel": "matrix io"}),
        (nnx.LoRA, (16_384, 2, 64), {"lora_a": "matrix io", "lora_b": "matrix io"}),
    ],
)
def test_embeddings_heads_and_lora_factors(cls, arguments, expected):
    assert_layouts(init_nnx(cls, *arguments), expected)


def test_points_are_tables():
    params = make_shapes(means=(500, 2), scales=(500, 3), turns=(500, 4), alpha=(500,))
    expected = dict.fromkeys(params, "table io") | {"alpha": "vector o"}
    assert_layouts(params, expected)


def test_arrays_without_names():
    def make_pair(*shapes):
        return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)

    params = [
        make_pair((5, 4, 16), (16,)),
        make_pair((16, 4, 3, 3), (16,)),
        make_pair((16, 3), (3,)),
        *make_pair((16, 16), (16, 8, 3, 3), (6, 16, 16)),
    ]
    expected = {"0/0": "matrix iio", "1/0": "matrix oiii", "2/0": "matrix io"}
    expected |= {"3": "matrix io", "4": "matrix oiii", "5": "matrix sio"}
    assert_layouts(params, expected, stack_sizes=(2, 8))


def test_trees_without_arrays_and_symbolic_shapes():
    assert format_layouts({"a": None, "b": optax.MaskedNode()}) == {}
    assert format_layouts([1.0, None]) == {"0": "vector "}
    shape = jax.export.symbolic_shape("rows, columns")
    assert format_layouts(make_shapes(w=shape)) == {"w": "matrix io"}


PARAMS = {"a": make_shapes(kernel=(8, 3, 12)), "b": make_shapes(kernel=(8, 12))}
NUMBERS = MuonDimensionNumbers(0, -1)


@pytest.mark.parametrize(
    "overrides",
    [
        {"a": NUMBERS, "b": None},
        lambda params: {"a": NUMBERS, "b": {"kernel": None}},
        {"a/kernel": LeafLayout("matrix", [1], [0], [2]), "b/kernel": None},
    ],
    ids=["prefix", "function", "paths"],
)
def test_overrides_replace_the_inferred_layouts(overrides):
    expected = {"a/kernel": "matrix iso", "b/kernel": "table io"}
    assert format_layouts(PARAMS, overrides) == expected


def test_an_override_of_one_path_keeps_the_other_layouts():
    expected = {"a/kernel": "matrix sio", "b/kernel": "table io"}
    assert format_layouts(PARAMS, {"b/kernel": None}) == expected


def test_overrides_may_be_an_equinox_module_or_an_nnx_state():
    for params in (
        init_equinox(eqx.nn.MLP, 4, 4, 8, 1, key=KEY),
        init_nnx(nnx.Linear, 4, 8),
    ):
        overrides = jax.tree.map(lambda x: NUMBERS if x.ndim == 2 else None, params)
        assert set(format_layouts(params, overrides).values()) == {
            "matrix io",
            "vector o",
        }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (MuonDimensionNumbers(0, 0), r"numbers\['a'\]\['kernel'\]"),
        (MuonDimensionNumbers(0, 2), r"numbers\['b'\]\['kernel'\]"),
        ({"b/kernel": LeafLayout("vector")}, r"shape \(8, 12\)"),
        ({"b/kernal": None}, "b/kernal"),
        ("table", "='table'"),
    ],
)
def test_invalid_overrides_are_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        get_leaf_layouts(PARAMS, overrides)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tensor",), "kind='tensor'"),
        (("matrix", (), 0, 1), "input_axes=0"),
        (("matrix", (), (0,), (-1,)), "exactly once"),
        (("matrix", (0,), (), (1,)), "needs both"),
        (("vector", (), (0,), (1,)), "no input_axes"),
    ],
)
def test_invalid_layouts_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        LeafLayout(*arguments)
