"""Makes the GGUF files that the checks run: two real models, and random ones of chosen shapes.

python models.py smollm2|gpt2 OUTPUT.gguf
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 of SmolLM2's file)
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

Array = NDArray[Any]
Tensors = Iterator[tuple[str, Array]]


def download(repository: str) -> Path:
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=files))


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
        exact = tensor.ndim == 1 or "position_embd" in name or "ffn_gate_inp" in name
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


@dataclass(frozen=True)
class RandomModel:
    """A llama-architecture model with seeded random weights, whose tokens are bytes."""

    width: int
    feed_forward: int
    layers: int = 2
    experts: int = 0
    experts_used: int = 0
    seed: int = 0

    def write(self, output: Path) -> None:
        tokens = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
        types = [gguf.TokenType.UNKNOWN] + 2 * [gguf.TokenType.CONTROL]
        writer = gguf.GGUFWriter(output, "llama")
        writer.add_block_count(self.layers)
        writer.add_context_length(2048)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.width // 128)
        writer.add_head_count_kv(self.width // 256)
        writer.add_layer_norm_rms_eps(1e-5)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.experts_used)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types(types + 256 * [gguf.TokenType.BYTE])
        finish(writer, self._tensors(len(tokens)))

    def write_adapter(self, output: Path) -> None:
        """A LoRA adapter of rank 8 for the first layer's query and output projections."""
        generator = np.random.default_rng(self.seed + 1)
        writer = gguf.GGUFWriter(output, "llama")
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8)
        factors = (
            (f"blk.0.{name}.weight.lora_{factor}", generator.standard_normal(shape) / 8)
            for name in ["attn_q", "attn_output"]
            for factor, shape in [("a", (8, self.width)), ("b", (self.width, 8))]
        )
        finish(writer, factors)

    def _tensors(self, vocabulary: int) -> Tensors:
        generator = np.random.default_rng(self.seed)
        width, norm = self.width, np.ones(self.width)

        def matrix(*shape: int) -> Array:
            return generator.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)

        yield "token_embd.weight", matrix(vocabulary, width) * width**0.5
        yield "output_norm.weight", norm
        yield "output.weight", matrix(vocabulary, width)
        stack, suffix = ((self.experts,), "_exps") if self.experts else ((), "")
        for layer in (f"blk.{index}" for index in range(self.layers)):
            yield f"{layer}.attn_norm.weight", norm
            yield f"{layer}.attn_q.weight", matrix(width, width)
            yield f"{layer}.attn_k.weight", matrix(width // 2, width)
            yield f"{layer}.attn_v.weight", matrix(width // 2, width)
            yield f"{layer}.attn_output.weight", matrix(width, width)
            yield f"{layer}.ffn_norm.weight", norm
            if self.experts:
                yield f"{layer}.ffn_gate_inp.weight", matrix(self.experts, width)
            yield f"{layer}.ffn_gate{suffix}.weight", matrix(*stack, self.feed_forward, width)
            yield f"{layer}.ffn_up{suffix}.weight", matrix(*stack, self.feed_forward, width)
            yield f"{layer}.ffn_down{suffix}.weight", matrix(*stack, width, self.feed_forward)


if __name__ == "__main__":
    converters = {"smollm2": smollm2, "gpt2": gpt2}
    parser = argparse.ArgumentParser(description="Converts a test model to an F16 GGUF.")
    parser.add_argument("model", choices=converters)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    converters[arguments.model](arguments.output)
