"""Downloads a real model, and converts it to an F16 GGUF file.

python models.py smollm2|gpt2 OUTPUT.gguf
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 of SmolLM2's file)
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

Array = NDArray[Any]
Tensors = Iterator[tuple[str, Array]]


def download(repository: str) -> Path:
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    # By name, since not every mirror of the hub can list a repository's files.
    [folder] = {Path(hf_hub_download(repository, file)).parent for file in files}
    return folder


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def add_bpe_tokenizer(writer: gguf.GGUFWriter, folder: Path, splitter: str) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def finish(writer: gguf.GGUFWriter, tensors: Tensors) -> None:
    """Writes matrices as F16, and as F32 what llama.cpp's own converter keeps so."""
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for name, tensor in tensors:
        exact = tensor.ndim == 1 or "position_embd" in name
        writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32 if exact else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def renamed(folder: Path, architecture: gguf.MODEL_ARCH, layers: int) -> Tensors:
    names = gguf.get_tensor_name_map(architecture, layers)
    for source, tensor in load_file(folder / "model.safetensors").items():
        # GPT-2's `attn.bias` is a causal mask, not a weight.
        if not source.endswith(".attn.bias"):
            name = names.get_name(source, try_suffixes=(".weight", ".bias"))
            assert name, f"{source} has no GGUF name"
            yield name, tensor


def smollm2(output: Path) -> None:
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = read_json(folder / "config.json")
    head = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_name("SmolLM2-135M-Instruct")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_bpe_tokenizer(writer, folder, "smollm")

    def tensors() -> Tensors:
        for name, tensor in renamed(folder, gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]):
            if "attn_q" in name or "attn_k" in name:
                # ggml rotates neighbouring channels; the checkpoint pairs each head's halves.
                halves = tensor.reshape(-1, 2, head // 2, tensor.shape[1])
                yield name, halves.swapaxes(1, 2).reshape(tensor.shape)
            else:
                yield name, tensor

    finish(writer, tensors())


def gpt2(output: Path) -> None:
    folder = download("openai-community/gpt2")
    config = read_json(folder / "config.json")
    writer = gguf.GGUFWriter(output, "gpt2")
    writer.add_name("GPT-2")
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    add_bpe_tokenizer(writer, folder, "gpt-2")
    # Its layers are Conv1D modules, which store the matrix transposed.
    tensors = renamed(folder, gguf.MODEL_ARCH.GPT2, config["n_layer"])
    finish(writer, ((name, t.T if name.startswith("blk.") else t) for name, t in tensors))


if __name__ == "__main__":
    converters = {"smollm2": smollm2, "gpt2": gpt2}
    parser = argparse.ArgumentParser(description="Converts a test model to an F16 GGUF.")
    parser.add_argument("model", choices=converters)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    converters[arguments.model](arguments.output)
