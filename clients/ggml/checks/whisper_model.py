"""Downloads one of OpenAI's Whisper models, and writes it in whisper.cpp's format, in F16.

python whisper_model.py tiny|base|small OUTPUT.bin
"""

import argparse
from pathlib import Path
from typing import BinaryIO

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from models import Array, read_json

MAGIC = 0x67676D6C
SIZES = [
    "vocab_size",
    "max_source_positions",
    "d_model",
    "encoder_attention_heads",
    "encoder_layers",
    "max_target_positions",
    "d_model",
    "decoder_attention_heads",
    "decoder_layers",
    "num_mel_bins",
]
F32, F16 = 0, 1

# whisper.cpp's word for each part of a tensor's name in the checkpoint.
WORDS = {
    "layers": "blocks",
    "self_attn": "attn",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn": "cross_attn",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_tokens": "token_embedding",
}


def tensor_name(original: str) -> str:
    _, side, *words = original.split(".")
    if words[0] == "embed_positions":
        return f"{side}.positional_embedding"
    own = WORDS | {"layer_norm": "ln_post" if side == "encoder" else "ln"}
    return ".".join([side, *(own.get(word, word) for word in words)])


def token_bytes(token: str) -> bytes:
    """GPT-2's vocabulary writes each unprintable byte as a character from U+0100 on."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return bytes(code if code < 0x100 else unprintable[code - 0x100] for code in map(ord, token))


def write_integers(file: BinaryIO, *numbers: int) -> None:
    file.write(np.array(numbers, "<i4").tobytes())


def write_tensor(file: BinaryIO, name: str, tensor: Array) -> None:
    is_half = tensor.ndim > 1 and not name.endswith("positional_embedding")
    if ".conv" in name and name.endswith("bias"):
        tensor = tensor.reshape(-1, 1)
    write_integers(file, tensor.ndim, len(name), F16 if is_half else F32, *reversed(tensor.shape))
    file.write(name.encode())
    file.write(tensor.astype("<f2" if is_half else "<f4").tobytes())


def write(size: str, output: Path) -> None:
    def fetch(name: str) -> Path:
        return Path(hf_hub_download(f"openai/whisper-{size}", name))

    config, vocabulary = read_json(fetch("config.json")), read_json(fetch("vocab.json"))
    filters = np.array(read_json(fetch("preprocessor_config.json"))["mel_filters"], "<f4")
    with output.open("wb") as file:
        write_integers(file, MAGIC, *(config[key] for key in SIZES), F16, *filters.shape)
        file.write(filters.tobytes())
        write_integers(file, len(vocabulary))
        for text in map(token_bytes, sorted(vocabulary, key=vocabulary.get)):
            write_integers(file, len(text))
            file.write(text)
        for name, tensor in load_file(fetch("model.safetensors")).items():
            write_tensor(file, tensor_name(name), tensor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Converts a Whisper model for whisper.cpp.")
    parser.add_argument("size", choices=["tiny", "base", "small"])
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    write(arguments.size, arguments.output)
