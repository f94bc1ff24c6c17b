"""Writes a GGUF model with seeded random weights. `families.py` says which tensors it has.

A wrong operator must change the logits. So no norm is all ones and no bias is zero, and every
matrix keeps the size of its input, which lets each layer add as much as the embedding does.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# Large enough that leaving it out of a norm shows.
EPSILON = 0.02


@dataclass(frozen=True)
class Sizes:
    width: int = 256
    feed_forward: int = 512
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head: int = 64
    vocabulary: int = len(SPECIAL_TOKENS + BYTE_TOKENS)
    context: int = 2048


class RandomModel:
    """A model's metadata and tensors. Shapes are numpy's, so a matrix is outputs by inputs."""

    def __init__(self, architecture: str, sizes: Sizes) -> None:
        self.architecture, self.sizes = architecture, sizes
        self.layers = [f"blk.{index}" for index in range(sizes.layers)]
        self.tensors: dict[str, Array] = {}
        self.quantised: dict[str, tuple[NDArray[np.uint8], gguf.GGMLQuantizationType]] = {}
        self.general: dict[str, Any] = {}
        self.keys: dict[str, Any] = {
            "block_count": sizes.layers,
            "context_length": sizes.context,
            "embedding_length": sizes.width,
            "feed_forward_length": sizes.feed_forward,
            "attention.head_count": sizes.heads,
            "attention.head_count_kv": sizes.kv_heads,
            "attention.key_length": sizes.head,
            "attention.value_length": sizes.head,
            "attention.layer_norm_epsilon": EPSILON,
            "attention.layer_norm_rms_epsilon": EPSILON,
        }

    def normal(self, name: str, *shape: int, mean: float = 0, deviation: float = 1) -> None:
        # Seeded by name, so that adding a tensor to a model leaves the others as they were.
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        self.tensors[name] = values * np.float32(deviation) + np.float32(mean)

    def matrix(self, name: str, *shape: int, bias: bool = False, gain: float = 1) -> None:
        self.normal(f"{name}.weight", *shape, deviation=gain * shape[-1] ** -0.5)
        if bias:
            self.normal(f"{name}.bias", *shape[:-1], deviation=0.3)

    def norm(self, name: str, *shape: int, bias: bool = False) -> None:
        shape = shape or (self.sizes.width,)
        self.normal(f"{name}.weight", *shape, mean=1, deviation=0.2)
        if bias:
            self.normal(f"{name}.bias", *shape, deviation=0.2)

    def write(self, output: Path) -> None:
        writer = gguf.GGUFWriter(output, self.architecture)
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        for key, value in (own | self.general).items():
            add: dict[type, Callable[[str, Any], None]] = {
                bool: writer.add_bool,
                int: writer.add_uint32,
                float: writer.add_float32,
                str: writer.add_string,
                list: writer.add_array,
            }
            add[type(value)](key, value)
        self._add_tokenizer(writer)
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor)
        for name, (blocks, kind) in self.quantised.items():
            writer.add_tensor(name, blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _add_tokenizer(self, writer: gguf.GGUFWriter) -> None:
        """Text becomes one token for each byte. The rest of a large vocabulary is never chosen."""
        tokens = SPECIAL_TOKENS + BYTE_TOKENS
        spare = [f"<spare{number}>" for number in range(self.sizes.vocabulary - len(tokens))]
        kind = gguf.TokenType
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens + spare)
        writer.add_token_types(
            [kind.UNKNOWN, kind.CONTROL, kind.CONTROL]
            + [kind.BYTE] * len(BYTE_TOKENS)
            + [kind.NORMAL] * len(spare)
        )
