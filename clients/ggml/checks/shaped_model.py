"""Writes a quantised model with a real one's shapes and random weights, to be timed.

Quantising billions of weights takes minutes, so the blocks are random bytes with chosen scales.
Each matrix has the type that llama-quantize would give it.
"""

import zlib
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from random_model import RandomModel, Sizes

QUANTISATIONS = ["Q8_0", "Q4_0", "Q4_K_M", "F16"]


@dataclass(frozen=True)
class Shape:
    architecture: str
    sizes: Sizes


SHAPES = {
    "qwen3-1.7b": Shape("qwen3", Sizes(2048, 6144, 28, 16, 8, 128, 151_936, 32_768)),
    "smollm2-135m": Shape("llama", Sizes(576, 1536, 30, 9, 3, 64, 49_152, 16_384)),
    "tiny": Shape("qwen3", Sizes(256, 512, 2, 4, 2, 128, 1024, 32_768)),
}


def random_blocks(name: str, rows: int, columns: int, kind: Type) -> NDArray[np.uint8]:
    """A matrix whose weights have a mean of 0, and which keeps the size of its input."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // weights
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    if kind == Type.F16:
        sample_rows = generator.standard_normal((min(rows, 1021), columns)) / columns**0.5
        return np.resize(sample_rows.astype(np.float16), (rows, columns)).view(np.uint8)
    words = generator.bit_generator.random_raw(-(-count * size // 8))
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    halves = blocks.view(np.float16)
    signs = generator.choice(np.array([-1, 1], np.float32), count)

    def set_scales(chosen: slice, scale: float) -> None:
        halves[chosen, -1 if kind == Type.Q6_K else 0] = signs[chosen] * scale
        if kind == Type.Q4_K:
            # The minimums' own scale, which puts the middle of the four bits at about 0.
            halves[chosen, 1] = signs[chosen] * scale * 7.5

    sample = slice(1024)
    set_scales(sample, 1)
    deviation = float(gguf.dequantize(blocks[sample], kind).std())
    set_scales(slice(None), 1 / deviation / columns**0.5)
    return blocks.reshape(rows, -1)


def matrix_type(quantisation: str, sizes: Sizes, name: str, layer: int) -> Type:
    if quantisation in ["Q8_0", "F16"]:
        return Type[quantisation]
    if name == "token_embd":
        return Type.Q6_K if sizes.width % 256 == 0 else Type.Q8_0
    if quantisation == "Q4_0":
        return Type.Q4_0
    eighth = sizes.layers // 8
    has_more_bits = not eighth <= layer < 7 * sizes.layers // 8 or (layer - eighth) % 3 == 2
    return Type.Q6_K if has_more_bits and name in ["attn_v", "ffn_down"] else Type.Q4_K


def shaped_model(shape: Shape, quantisation: str) -> RandomModel:
    """Its output is tied to its embedding."""
    sizes = shape.sizes
    model = RandomModel(shape.architecture, sizes)
    model.keys["attention.layer_norm_rms_epsilon"] = 1e-6

    def matrix(prefix: str, name: str, rows: int, columns: int, layer: int = 0) -> None:
        kind, full_name = matrix_type(quantisation, sizes, name, layer), f"{prefix}{name}.weight"
        model.quantised[full_name] = random_blocks(full_name, rows, columns, kind), kind

    matrix("", "token_embd", sizes.vocabulary, sizes.width)
    model.norm("output_norm")
    queries, keys = sizes.heads * sizes.head, sizes.kv_heads * sizes.head
    for index, layer in enumerate(model.layers):
        model.norm(f"{layer}.attn_norm")
        model.norm(f"{layer}.ffn_norm")
        if shape.architecture == "qwen3":
            model.norm(f"{layer}.attn_q_norm", sizes.head)
            model.norm(f"{layer}.attn_k_norm", sizes.head)
        for name, rows, columns in [
            ("attn_q", queries, sizes.width),
            ("attn_k", keys, sizes.width),
            ("attn_v", keys, sizes.width),
            ("attn_output", sizes.width, queries),
            ("ffn_gate", sizes.feed_forward, sizes.width),
            ("ffn_up", sizes.feed_forward, sizes.width),
            ("ffn_down", sizes.width, sizes.feed_forward),
        ]:
            matrix(f"{layer}.", name, rows, columns, index)
    return model
