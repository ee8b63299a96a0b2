"""A two-block transformer with the initial weight scales of BERT or of GPT-2."""

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 32
HEAD_COUNT = 2
BLOCK_COUNT = 2
CONTEXT = 8
WEIGHT_STD = 0.02


def init_transformer(rng, vocabulary_size, projection_std=WEIGHT_STD):
    """`projection_std` is for the matrices that write to the residual stream."""

    def init_matrix(*shape, std=WEIGHT_STD):
        return np.float32(std * rng.normal(size=shape))

    def init_norm():
        return {"scale": np.ones(WIDTH, "f4"), "bias": np.zeros(WIDTH, "f4")}

    def init_block():
        return {
            "attention_norm": init_norm(),
            "qkv": init_matrix(WIDTH, 3 * WIDTH),
            "attention_output": init_matrix(WIDTH, WIDTH, std=projection_std),
            "mlp_norm": init_norm(),
            "mlp_input": init_matrix(WIDTH, 2 * WIDTH),
            "mlp_output": init_matrix(2 * WIDTH, WIDTH, std=projection_std),
        }

    return {
        "tokens": init_matrix(vocabulary_size, WIDTH),
        "positions": init_matrix(CONTEXT, WIDTH),
        "norm": init_norm(),
        "blocks": [init_block() for _ in range(BLOCK_COUNT)],
    }


def _normalize(norm, x):
    return norm["scale"] * jax.nn.standardize(x) + norm["bias"]


def _attend(block, x, is_causal):
    heads = (x @ block["qkv"]).reshape(*x.shape[:2], 3 * HEAD_COUNT, -1)
    mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=is_causal)
    return mixed.reshape(x.shape) @ block["attention_output"]


def _apply_mlp(block, x):
    return jax.nn.gelu(x @ block["mlp_input"]) @ block["mlp_output"]


def apply_bert(params, tokens):
    """Returns the features of the first position, from post-norm blocks."""
    x = _normalize(params["norm"], params["tokens"][tokens] + params["positions"][None])
    for block in params["blocks"]:
        x = _normalize(block["attention_norm"], x + _attend(block, x, is_causal=False))
        x = _normalize(block["mlp_norm"], x + _apply_mlp(block, x))
    return x[:, 0]


def apply_gpt(params, tokens):
    """Returns next-token logits, from pre-norm blocks and a tied embedding."""
    x = params["tokens"][tokens] + params["positions"][None]
    for block in params["blocks"]:
        x += _attend(block, _normalize(block["attention_norm"], x), is_causal=True)
        x += _apply_mlp(block, _normalize(block["mlp_norm"], x))
    return _normalize(params["norm"], x) @ params["tokens"].T
