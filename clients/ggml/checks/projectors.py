"""A small vision or audio encoder of each family, as llama.cpp's `--mmproj` takes it."""

from collections.abc import Callable
from dataclasses import replace

import gguf
import numpy as np

from families import SMALL, norms, ungated
from random_model import EPSILON, RandomModel

# Vision models' heads are often no power of two.
SIZES = replace(SMALL, width=288, heads=4, head=72, feed_forward=416)
WIDTH, TEXT_WIDTH = SIZES.width, SMALL.width
PATCH, PATCHES = 14, 12
MEL_BINS, FRAMES = 128, 1500


def encoder(kind: str, modality: str, key_bias: bool = True) -> RandomModel:
    """The transformer's layers, with nothing yet before or after them."""
    model = RandomModel("clip", SIZES)
    model.layers = [f"{modality[0]}.{layer}" for layer in model.layers]
    own = {
        "block_count": SIZES.layers,
        "embedding_length": WIDTH,
        "feed_forward_length": SIZES.feed_forward,
        "projection_dim": TEXT_WIDTH,
        "attention.head_count": SIZES.heads,
        "attention.layer_norm_epsilon": EPSILON,
    }
    model.keys = {f"{modality}.{key}": value for key, value in own.items()}
    model.keys |= {"projector_type": kind, f"has_{modality}_encoder": True}
    for layer in model.layers:
        norms(model, layer, "ln1", "ln2", bias=True)
        for name in ["q", "k", "v", "out"]:
            model.matrix(f"{layer}.attn_{name}", WIDTH, WIDTH, bias=key_bias or name != "k")
        ungated(model, layer)
    return model


def kernel(model: RandomModel, name: str, *shape: int) -> None:
    model.normal(name, WIDTH, *shape, deviation=float(np.prod(shape)) ** -0.5)


def vision(kind: str, positions: int = PATCHES**2) -> RandomModel:
    model = encoder(kind, "vision")
    model.keys |= {
        "vision.image_size": PATCH * PATCHES,
        "vision.patch_size": PATCH,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.25] * 3,
    }
    kernel(model, "v.patch_embd.weight", 3, PATCH, PATCH)
    if positions:
        model.normal("v.position_embd.weight", positions, WIDTH)
    model.norm("v.post_ln", bias=True)
    return model


def siglip(kind: str) -> RandomModel:
    model = vision(kind)
    model.keys |= {"use_gelu": True, "vision.projector.scale_factor": 2}
    model.normal("v.patch_embd.bias", WIDTH)
    return model


def gemma3() -> RandomModel:
    model = siglip("gemma3")
    model.norm("mm.soft_emb_norm")
    model.matrix("mm.input_projection", WIDTH, TEXT_WIDTH)
    return model


def smolvlm() -> RandomModel:
    model = siglip("idefics3")
    model.keys["vision.preproc_image_size"] = PATCH * PATCHES
    model.matrix("mm.model.fc", TEXT_WIDTH, 4 * WIDTH)
    return model


def llava() -> RandomModel:
    model = vision("mlp", positions=PATCHES**2 + 1)
    model.normal("v.class_embd", WIDTH)
    model.norm("v.pre_ln", bias=True)
    model.matrix("mm.0", TEXT_WIDTH, WIDTH, bias=True)
    model.matrix("mm.2", TEXT_WIDTH, TEXT_WIDTH, bias=True)
    return model


def qwen25_vl() -> RandomModel:
    model = vision("qwen2.5vl_merger", positions=0)
    model.keys |= {"use_silu": True, "vision.n_wa_pattern": 2}
    kernel(model, "v.patch_embd.weight.1", 3, PATCH, PATCH)
    for layer in model.layers:
        model.matrix(f"{layer}.ffn_gate", SIZES.feed_forward, WIDTH, bias=True)
    model.matrix("mm.0", 4 * WIDTH, 4 * WIDTH, bias=True)
    model.matrix("mm.2", TEXT_WIDTH, 4 * WIDTH, bias=True)
    return model


def audio(kind: str) -> RandomModel:
    model = encoder(kind, "audio", key_bias=False)
    model.keys["audio.num_mel_bins"] = MEL_BINS
    for number, channels in [(1, MEL_BINS), (2, WIDTH)]:
        kernel(model, f"a.conv1d.{number}.weight", channels, 3)
        model.normal(f"a.conv1d.{number}.bias", WIDTH, 1, deviation=0.3)
    model.normal("a.position_embd.weight", FRAMES, WIDTH)
    model.norm("a.post_ln", bias=True)
    return model


def qwen2_audio() -> RandomModel:
    model = audio("qwen2a")
    model.matrix("mm.a.fc", TEXT_WIDTH, WIDTH, bias=True)
    return model


def ultravox() -> RandomModel:
    model = audio("ultravox")
    model.keys["audio.projector.stack_factor"] = 4
    model.norm("mm.a.norm_pre", 4 * WIDTH)
    model.matrix("mm.a.mlp.1", 2 * WIDTH, 4 * WIDTH)
    model.norm("mm.a.norm_mid", WIDTH)
    model.matrix("mm.a.mlp.2", TEXT_WIDTH, WIDTH)
    return model


def stored_as(kind: gguf.GGMLQuantizationType, model: RandomModel) -> RandomModel:
    """Rounds what converters store as F16, and then gives the matrices among that this type."""
    for name, tensor in list(model.tensors.items()):
        if tensor.ndim > 1 and ".weight" in name and "position" not in name:
            rounded = model.tensors.pop(name).astype(np.float16).astype(np.float32)
            is_product = tensor.ndim == 2 and "input_projection" not in name
            own = kind if is_product else gguf.GGMLQuantizationType.F16
            model.quantised[name] = (gguf.quantize(rounded, own).view(np.uint8), own)
    return model


PROJECTORS: list[Callable[[], RandomModel]] = [
    gemma3,
    smolvlm,
    llava,
    qwen25_vl,
    qwen2_audio,
    ultravox,
]
