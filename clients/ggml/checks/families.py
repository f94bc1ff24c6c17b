"""A small model of each family, with the tensors and settings that choose its operators.

Windows, caps and original contexts are far smaller than a real model's, so that a prompt of a few
dozen tokens is affected by them.
"""

from collections.abc import Callable
from dataclasses import replace

import gguf
import numpy as np

from random_model import RandomModel, Sizes

SMALL, DEEP = Sizes(), Sizes(width=512, feed_forward=1024, layers=4, heads=8, kv_heads=4)
EXPERTS, EXPERTS_USED, EXPERT_WIDTH = 8, 2, 256
WINDOW = 16


def decoder(architecture: str, sizes: Sizes = SMALL, tied: bool = False) -> RandomModel:
    """The embedding and the output, with no layers yet."""
    model = RandomModel(architecture, sizes)
    model.normal("token_embd.weight", sizes.vocabulary, sizes.width)
    model.norm("output_norm")
    if not tied:
        model.matrix("output", sizes.vocabulary, sizes.width)
    return model


def attention(model: RandomModel, layer: str, bias: bool = False, head_norms: bool = False) -> None:
    sizes = model.sizes
    for name, heads in [("q", sizes.heads), ("k", sizes.kv_heads), ("v", sizes.kv_heads)]:
        model.matrix(f"{layer}.attn_{name}", heads * sizes.head, sizes.width, bias=bias)
    model.matrix(f"{layer}.attn_output", sizes.width, sizes.heads * sizes.head)
    if head_norms:
        model.norm(f"{layer}.attn_q_norm", sizes.head)
        model.norm(f"{layer}.attn_k_norm", sizes.head)


def gated(model: RandomModel, layer: str, suffix: str = "", inner: int | None = None) -> None:
    width, inner = model.sizes.width, inner or model.sizes.feed_forward
    model.matrix(f"{layer}.ffn_gate{suffix}", inner, width)
    model.matrix(f"{layer}.ffn_up{suffix}", inner, width)
    model.matrix(f"{layer}.ffn_down{suffix}", width, inner)


def ungated(model: RandomModel, layer: str) -> None:
    model.matrix(f"{layer}.ffn_up", model.sizes.feed_forward, model.sizes.width, bias=True)
    model.matrix(f"{layer}.ffn_down", model.sizes.width, model.sizes.feed_forward, bias=True)


def experts(model: RandomModel, layer: str, bias: bool = False, gain: float = 1) -> None:
    width = model.sizes.width
    model.keys |= {
        "expert_count": EXPERTS,
        "expert_used_count": EXPERTS_USED,
        "expert_feed_forward_length": EXPERT_WIDTH,
    }
    model.matrix(f"{layer}.ffn_gate_inp", EXPERTS, width, bias=bias)
    model.matrix(f"{layer}.ffn_gate_exps", EXPERTS, EXPERT_WIDTH, width, bias=bias, gain=gain)
    model.matrix(f"{layer}.ffn_up_exps", EXPERTS, EXPERT_WIDTH, width, bias=bias, gain=gain)
    model.matrix(f"{layer}.ffn_down_exps", EXPERTS, width, EXPERT_WIDTH, bias=bias, gain=gain**-2)


def norms(model: RandomModel, layer: str, *names: str, bias: bool = False) -> None:
    for name in names:
        model.norm(f"{layer}.{name}", bias=bias)


def rope_factors(model: RandomModel, name: str, largest: float) -> None:
    pairs = model.sizes.head // 2
    model.tensors[f"{name}.weight"] = np.linspace(1, largest, pairs, dtype=np.float32)


def decay_rates(model: RandomModel, name: str, *shape: int) -> None:
    """Negative, and small enough that a recurrent state remembers the prompt."""
    rates = np.geomspace(-0.02, -0.5, shape[0], dtype=np.float32)
    model.tensors[name] = rates.reshape(shape)


def dense(
    architecture: str, sizes: Sizes, tied: bool = False, **attention_options: bool
) -> RandomModel:
    model = decoder(architecture, sizes, tied)
    for layer in model.layers:
        norms(model, layer, "attn_norm", "ffn_norm")
        attention(model, layer, **attention_options)
        gated(model, layer)
    return model


def llama(sizes: Sizes = SMALL, tied: bool = False) -> RandomModel:
    return dense("llama", sizes, tied)


def llama3() -> RandomModel:
    model = llama()
    model.keys["rope.freq_base"] = 500_000.0
    rope_factors(model, "rope_freqs", 8)
    return model


def deep_llama() -> RandomModel:
    """Its 37 MiB of F32 weights are enough to try a memory budget with."""
    return llama(DEEP)


def qwen2() -> RandomModel:
    """Like Qwen2.5-0.5B, it has an odd number of query heads for each KV head."""
    return dense("qwen2", replace(SMALL, width=384, heads=6), bias=True)


def qwen3() -> RandomModel:
    return dense("qwen3", replace(SMALL, head=128), head_norms=True)


def qwen3moe() -> RandomModel:
    model = decoder("qwen3moe")
    for layer in model.layers:
        norms(model, layer, "attn_norm", "ffn_norm")
        attention(model, layer, head_norms=True)
        experts(model, layer)
    return model


def qwen35() -> RandomModel:
    """Two layers of the gated delta rule, and one of gated attention."""
    model = decoder("qwen35", replace(SMALL, layers=3))
    width, head, key_heads, value_heads, taps = SMALL.width, SMALL.head, 2, 4, 4
    values, channels = value_heads * head, (2 * key_heads + value_heads) * head
    model.keys |= {
        "full_attention_interval": 3,
        "rope.dimension_count": head // 2,
        "rope.dimension_sections": [6, 5, 5, 0],
        "ssm.conv_kernel": taps,
        "ssm.group_count": key_heads,
        "ssm.inner_size": values,
        "ssm.state_size": head,
        "ssm.time_step_rank": value_heads,
    }
    for layer in model.layers:
        norms(model, layer, "attn_norm", "post_attention_norm")
        gated(model, layer)
    *recurrent, full = model.layers
    for layer in recurrent:
        model.matrix(f"{layer}.attn_qkv", channels, width)
        model.matrix(f"{layer}.attn_gate", values, width)
        model.matrix(f"{layer}.ssm_conv1d", channels, taps)
        model.matrix(f"{layer}.ssm_alpha", value_heads, width)
        model.matrix(f"{layer}.ssm_beta", value_heads, width)
        model.normal(f"{layer}.ssm_dt.bias", value_heads)
        decay_rates(model, f"{layer}.ssm_a", value_heads)
        model.norm(f"{layer}.ssm_norm", head)
        model.matrix(f"{layer}.ssm_out", width, values)
    attention(model, full, head_norms=True)
    model.matrix(f"{full}.attn_q", 2 * SMALL.heads * head, width)
    model.matrix(f"{full}.attn_output", width, SMALL.heads * head, gain=3)
    return model


def gemma(architecture: str, head_norms: bool) -> RandomModel:
    """One layer with a sliding window, and one without."""
    model = dense(architecture, SMALL, tied=True, head_norms=head_norms)
    # Gemma multiplies the embedding by the root of the width.
    model.matrix("token_embd", SMALL.vocabulary, SMALL.width)
    model.keys |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
    for layer in model.layers:
        norms(model, layer, "post_attention_norm", "post_ffw_norm")
    return model


def gemma2() -> RandomModel:
    model = gemma("gemma2", head_norms=False)
    model.keys |= {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    return model


def gemma3() -> RandomModel:
    model = gemma("gemma3", head_norms=True)
    model.keys |= {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return model


def phi2() -> RandomModel:
    """Its heads have Phi-2's 80 channels, of which 32 are rotated."""
    sizes = replace(SMALL, width=320, kv_heads=4, head=80)
    model = decoder("phi2", sizes)
    model.keys["rope.dimension_count"] = 32
    model.norm("output_norm", bias=True)
    model.matrix("output", sizes.vocabulary, sizes.width, bias=True)
    for layer in model.layers:
        norms(model, layer, "attn_norm", bias=True)
        model.matrix(f"{layer}.attn_qkv", 3 * sizes.width, sizes.width, bias=True)
        model.matrix(f"{layer}.attn_output", sizes.width, sizes.width, bias=True)
        ungated(model, layer)
    return model


def phi3() -> RandomModel:
    sizes = replace(SMALL, width=384, head=96)
    model = decoder("phi3", sizes)
    model.keys |= {"rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 1.2}
    rope_factors(model, "rope_factors_long", 8)
    rope_factors(model, "rope_factors_short", 2)
    for layer in model.layers:
        norms(model, layer, "attn_norm", "ffn_norm")
        joint = (sizes.heads + 2 * sizes.kv_heads) * sizes.head
        model.matrix(f"{layer}.attn_qkv", joint, sizes.width)
        model.matrix(f"{layer}.attn_output", sizes.width, sizes.width)
        model.matrix(f"{layer}.ffn_up", 2 * sizes.feed_forward, sizes.width)
        model.matrix(f"{layer}.ffn_down", sizes.width, sizes.feed_forward)
    return model


def gpt_oss() -> RandomModel:
    model = decoder("gpt-oss")
    model.keys |= {
        "attention.sliding_window": WINDOW,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 512,
    }
    for layer in model.layers:
        norms(model, layer, "attn_norm", "post_attention_norm")
        attention(model, layer, bias=True)
        model.matrix(f"{layer}.attn_output", SMALL.width, SMALL.width, bias=True)
        model.normal(f"{layer}.attn_sinks.weight", SMALL.heads, mean=2)
        # The gain takes some inputs of the activation past its clamp at 7.
        experts(model, layer, bias=True, gain=4)
    return model


def bert(pooling: gguf.PoolingType = gguf.PoolingType.NONE) -> RandomModel:
    sizes = replace(SMALL, kv_heads=SMALL.heads, context=512)
    model = RandomModel("bert", sizes)
    model.keys |= {"attention.causal": False, "pooling_type": int(pooling)}
    model.general["tokenizer.ggml.token_type_count"] = 2
    model.normal("token_embd.weight", sizes.vocabulary, sizes.width)
    model.normal("token_types.weight", 2, sizes.width, deviation=0.3)
    model.normal("position_embd.weight", sizes.context, sizes.width, deviation=0.5)
    model.norm("token_embd_norm", bias=True)
    for layer in model.layers:
        norms(model, layer, "attn_output_norm", "layer_output_norm", bias=True)
        attention(model, layer, bias=True)
        model.matrix(f"{layer}.attn_output", sizes.width, sizes.width, bias=True)
        ungated(model, layer)
    return model


def bert_mean() -> RandomModel:
    return bert(gguf.PoolingType.MEAN)


def bert_reranker() -> RandomModel:
    """It gives eight scores: the relative error of a single one, which may be near 0, is noise."""
    model = bert(gguf.PoolingType.RANK)
    labels = [f"label{number}" for number in range(8)]
    model.keys["classifier.output_labels"] = labels
    model.matrix("cls", SMALL.width, SMALL.width, bias=True)
    model.matrix("cls.output", len(labels), SMALL.width, bias=True)
    return model


def t5() -> RandomModel:
    model = RandomModel("t5", replace(SMALL, kv_heads=SMALL.heads))
    width, buckets = SMALL.width, 32
    model.keys |= {"attention.relative_buckets_count": buckets, "decoder_start_token_id": 0}
    model.normal("token_embd.weight", SMALL.vocabulary, width)
    model.matrix("output", SMALL.vocabulary, width)
    for stack, attentions in [("enc", ["attn"]), ("dec", ["attn", "cross_attn"])]:
        model.norm(f"{stack}.output_norm")
        model.normal(f"{stack}.blk.0.attn_rel_b.weight", buckets, SMALL.heads)
        for layer in (f"{stack}.{layer}" for layer in model.layers):
            for name in attentions:
                model.norm(f"{layer}.{name}_norm")
                # T5 does not scale the product of Q and K.
                model.matrix(f"{layer}.{name}_q", width, width, gain=SMALL.head**-0.5)
                for part in "kvo":
                    model.matrix(f"{layer}.{name}_{part}", width, width)
            model.norm(f"{layer}.ffn_norm")
            gated(model, layer)
    # Without a gate a layer uses RELU, as the first T5 did, and with one GEGLU, as Flan-T5 does.
    del model.tensors["enc.blk.0.ffn_gate.weight"], model.tensors["dec.blk.0.ffn_gate.weight"]
    return model


def lfm2() -> RandomModel:
    """A layer of attention between two of short convolutions."""
    model = decoder("lfm2", replace(SMALL, layers=3))
    width, taps = SMALL.width, 3
    model.tensors["token_embd_norm.weight"] = model.tensors.pop("output_norm.weight")
    model.keys |= {"attention.head_count_kv": [0, SMALL.kv_heads, 0], "shortconv.l_cache": taps}
    for layer in model.layers:
        norms(model, layer, "attn_norm", "ffn_norm")
        gated(model, layer)
    attention(model, model.layers[1], head_norms=True)
    for layer in model.layers[::2]:
        model.matrix(f"{layer}.shortconv.in_proj", 3 * width, width)
        model.matrix(f"{layer}.shortconv.conv", width, taps)
        model.matrix(f"{layer}.shortconv.out_proj", width, width)
    return model


def mamba2() -> RandomModel:
    width, heads, groups, state, taps = SMALL.width, 8, 2, 32, 4
    # Real files have no attention heads, but build 9222 sizes `ssm_in` by their number.
    model = decoder("mamba2", replace(SMALL, feed_forward=0, heads=heads, kv_heads=0))
    inner = 2 * width
    channels = inner + 2 * groups * state
    model.keys |= {
        "ssm.conv_kernel": taps,
        "ssm.group_count": groups,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": heads,
    }
    for layer in model.layers:
        norms(model, layer, "attn_norm")
        model.matrix(f"{layer}.ssm_in", inner + channels + heads, width)
        model.matrix(f"{layer}.ssm_conv1d", channels, taps, bias=True)
        model.normal(f"{layer}.ssm_dt.bias", heads, mean=-1)
        decay_rates(model, f"{layer}.ssm_a", heads, 1)
        model.normal(f"{layer}.ssm_d", heads, 1)
        model.norm(f"{layer}.ssm_norm", groups, inner // groups)
        model.matrix(f"{layer}.ssm_out", width, inner)
    return model


def deepseek2() -> RandomModel:
    """Latent attention with a matrix for each head, a dense layer, and one of experts."""
    model = decoder("deepseek2", replace(SMALL, kv_heads=1))
    width, heads, head, rotated, latent = SMALL.width, SMALL.heads, SMALL.head, 32, 128
    model.keys |= {
        "attention.key_length": latent + rotated,
        "attention.key_length_mla": head + rotated,
        "attention.kv_lora_rank": latent,
        "attention.q_lora_rank": latent,
        "attention.value_length": latent,
        "attention.value_length_mla": head,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "leading_dense_block_count": 1,
        "rope.dimension_count": rotated,
    }
    for layer in model.layers:
        norms(model, layer, "attn_norm", "ffn_norm")
        model.matrix(f"{layer}.attn_q_a", latent, width)
        model.norm(f"{layer}.attn_q_a_norm", latent)
        model.matrix(f"{layer}.attn_q_b", heads * (head + rotated), latent)
        model.matrix(f"{layer}.attn_kv_a_mqa", latent + rotated, width)
        model.norm(f"{layer}.attn_kv_a_norm", latent)
        model.matrix(f"{layer}.attn_k_b", heads, latent, head, gain=(head / latent) ** 0.5)
        model.matrix(f"{layer}.attn_v_b", heads, head, latent)
        model.matrix(f"{layer}.attn_output", width, heads * head)
    first, second = model.layers
    gated(model, first)
    experts(model, second)
    gated(model, second, "_shexp", EXPERT_WIDTH)
    model.normal(f"{second}.exp_probs_b.bias", EXPERTS, deviation=0.1)
    return model


def bitnet() -> RandomModel:
    """Every matrix has a `.scale` of one element."""
    model = dense("bitnet", SMALL, tied=True)
    model.matrix("token_embd", SMALL.vocabulary, SMALL.width)
    for name in list(model.tensors):
        if name.startswith("blk.") and "norm" not in name:
            model.normal(name.replace(".weight", ".scale"), 1, mean=0.8, deviation=0.1)
    for layer in model.layers:
        model.norm(f"{layer}.attn_sub_norm")
        model.norm(f"{layer}.ffn_sub_norm", SMALL.feed_forward)
    return model


def scaled_experts() -> RandomModel:
    """Experts with a `.scale` each, as Gemma 4's have."""
    model = qwen3moe()
    for layer in model.layers:
        model.normal(f"{layer}.ffn_down_exps.scale", EXPERTS, mean=1, deviation=0.3)
    return model


def apertus() -> RandomModel:
    """Its activation, XIELU, is an operator that Ork lacks."""
    model = dense("apertus", SMALL, head_norms=True)
    for name, value in [("alpha_n", 0.8), ("alpha_p", 0.3), ("beta", 0.5), ("eps", -1e-6)]:
        model.general[f"xielu.{name}"] = [value] * SMALL.layers
    for layer in model.layers:
        del model.tensors[f"{layer}.ffn_gate.weight"]
    return model


def llama_adapter(sizes: Sizes = SMALL, rank: int = 8) -> RandomModel:
    """A LoRA adapter for every matrix in the layers of `llama(sizes)`."""
    adapter = RandomModel("llama", sizes)
    adapter.general |= {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(rank),
    }
    for name, tensor in llama(sizes).tensors.items():
        if name.startswith("blk.") and tensor.ndim == 2:
            outputs, inputs = tensor.shape
            adapter.normal(f"{name}.lora_a", rank, inputs, deviation=inputs**-0.5)
            adapter.normal(f"{name}.lora_b", outputs, rank, deviation=0.3 * rank**-0.5)
    return adapter


Family = Callable[[], RandomModel]

DECODERS: list[Family] = [
    *(llama, llama3, qwen2, qwen3, qwen3moe, qwen35, gemma2, gemma3, phi2, phi3),
    *(gpt_oss, lfm2, mamba2, deepseek2),
]
ENCODERS: list[Family] = [bert, bert_mean, bert_reranker]
FAMILIES: list[Family] = [*DECODERS, *ENCODERS, t5]
