"""A model of each family runs in one call a batch, and gives llama.cpp's logits."""

from contextlib import ExitStack

import numpy as np
import pytest
from gguf import GGMLQuantizationType

import families
from comparison import (
    EXACT,
    PROMPT_TOKENS,
    ROUNDING_RATIO,
    SINGLE_TOKENS,
    TOLERANCE,
    assert_ran_whole,
    decode_both_ways,
    median_error,
    over,
    tokens,
    worst_error,
)
from families import DECODERS, ENCODERS, FAMILIES
from harness import Daemon

# The NPU rounds both operands of every product: to fp16, or to int8 with one scale for a row.
NPU_TOLERANCE = {"high": TOLERANCE, "auto": 4e-2}


def usual_file(files, family):
    return files.get(family, "MXFP4_MOE" if family is families.gpt_oss else "Q8_0")


def run(load, family, model, ork=None, **settings):
    return run_and_report(load, family, model, ork, **settings)[0]


def run_and_report(load, family, model, ork, prompt=PROMPT_TOKENS, **settings):
    """A model's logits, or an encoder's embeddings. Under Ork, every batch must be one call."""
    sequences = settings.get("sequences", 1)
    with load(model, ork, embeddings=family in ENCODERS, **settings) as driver:
        if family in ENCODERS:
            rows = driver.encode(*(tokens(prompt, seed) for seed in range(sequences)))
        else:
            if family is families.t5:
                driver.encode(tokens(prompt + 7, seed=99))
            rows = decode_both_ways(driver, sequences, prompt)
    if ork:
        assert_ran_whole(driver)
    return rows, driver.outcome.report if ork else None


@pytest.fixture
def precise_error(files, precise):
    def measure(load, family, model=None, **settings):
        model = model or usual_file(files, family)
        exact = run(load, family, files.dequantised(model), **settings | EXACT)
        return worst_error(run(load, family, model, precise, **settings), exact)

    return measure


@over(*FAMILIES)
def test_high_precision_gives_the_exact_result(each_load, precise_error, family):
    assert precise_error(each_load, family) < TOLERANCE


@over(*FAMILIES)
def test_the_default_precision_is_as_close_as_llama_cpp(each_load, files, ork, family):
    model = usual_file(files, family)
    # With BLAS, llama.cpp does not round the activations of 32 tokens or more.
    short = {"prompt": 24}
    exact = run(each_load, family, files.dequantised(model), **short | EXACT)
    alone = run(each_load, family, model, **short)
    rows = run(each_load, family, model, ork, **short)

    # One row of a few scores is too small a sample for a close ratio.
    allowed = ROUNDING_RATIO if len(rows) > 1 else 2
    assert median_error(rows, exact) < allowed * median_error(alone, exact)
    if len(rows) > 1:
        single = slice(-SINGLE_TOKENS, None)
        assert median_error(rows[single], exact[single]) < 2 * median_error(alone, exact)


@over(*(family for family in FAMILIES if family not in [families.mamba2, families.t5]))
def test_without_flash_attention(load, precise_error, family):
    assert precise_error(load, family, flash_attention=False) < TOLERANCE


@pytest.mark.parametrize("unified", [False, True], ids=["separate", "unified"])
@over(*DECODERS)
def test_several_sequences(load, precise_error, family, unified):
    assert precise_error(load, family, sequences=3, unified=unified, context=768) < TOLERANCE


@over(*ENCODERS)
def test_several_texts_to_embed_or_rank(each_load, precise_error, family):
    assert precise_error(each_load, family, sequences=3, unified=True) < TOLERANCE


@over(families.llama, families.qwen3, families.gemma3, families.qwen35)
def test_a_long_prompt(load, precise_error, family):
    assert precise_error(load, family, prompt=1100, batch=1100, context=1280) < TOLERANCE


@pytest.mark.parametrize(
    "quantisation", ["F32", "F16", "BF16", "Q4_0", "Q4_K_M", "IQ4_XS", "IQ3_S"]
)
def test_other_types_of_weight(load, files, precise_error, quantisation):
    model = files.get(families.qwen3, quantisation)
    assert precise_error(load, families.qwen3, model) < TOLERANCE


@pytest.mark.parametrize("cache", ["BF16", "Q8_0", "Q4_0"])
@over(families.llama, families.qwen3, families.gemma2, families.gpt_oss)
def test_a_smaller_cache_is_as_close_as_llama_cpp(each_load, files, precise, family, cache):
    model, setting = usual_file(files, family), {"cache": GGMLQuantizationType[cache]}
    exact = run(each_load, family, files.dequantised(model), **EXACT)
    alone = run(each_load, family, files.dequantised(model), **setting)
    rows = run(each_load, family, model, precise, **setting)

    assert median_error(rows, exact) < ROUNDING_RATIO * median_error(alone, exact)
    single = slice(-SINGLE_TOKENS, None)
    assert median_error(rows[single], exact[single]) < 2 * median_error(alone, exact)


def test_an_f32_cache(load, precise_error):
    assert precise_error(load, families.llama, cache=GGMLQuantizationType.F32) < TOLERANCE


@pytest.fixture(scope="module")
def daemons_by_threads(tmp_path_factory):
    with ExitStack() as stack:
        yield [
            stack.enter_context(Daemon(tmp_path_factory.mktemp("daemon"), f"cpu.threads = {count}"))
            for count in [1, 2, 5]
        ]


@over(*FAMILIES)
def test_the_daemons_thread_count_changes_no_bit(load, files, daemons_by_threads, family):
    model = usual_file(files, family)
    # Past 512 cells, so that attention has a context to split among threads.
    sizes = {"prompt": 600, "batch": 640, "context": 768} if family in DECODERS else {}
    first, *others = [
        run(load, family, model, each.options, **sizes) for each in daemons_by_threads
    ]

    for rows in others:
        assert np.array_equal(rows, first)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        (families.llama, "rope.freq_base", 11_000.0),
        (families.llama, "attention.layer_norm_rms_epsilon", 1e-5),
        (families.qwen35, "rope.dimension_count", 30),
        (families.gemma2, "attn_logit_softcapping", 50.0),
        (families.gemma3, "attention.sliding_window", families.WINDOW + 1),
        (families.gemma3, "rope.scaling.factor", 7.0),
        (families.phi2, "attention.layer_norm_epsilon", 1e-5),
        (families.phi3, "rope.scaling.attn_factor", 1.15),
        (families.gpt_oss, "rope.scaling.original_context_length", 1024),
        (families.bert, "attention.layer_norm_epsilon", 1e-12),
        (families.deepseek2, "expert_weights_scale", 2.4),
    ],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_the_tolerance_would_show_a_small_mistake(load, files, tmp_path, family, key, value):
    mistaken = family()
    mistaken.keys[key] = value
    mistaken.write(tmp_path / "mistaken.gguf")
    right, wrong = (run(load, family, m) for m in [files.get(family), tmp_path / "mistaken.gguf"])

    assert worst_error(wrong, right) > 3 * TOLERANCE


@pytest.fixture(scope="module", params=["rk3588", "rk3588-rocket"])
def npu(request, tmp_path_factory):
    """The options of `ork-client run` for a simulated NPU, on the vendor kernel and on mainline."""
    with Daemon(tmp_path_factory.mktemp("daemon"), flags=["--simulate", request.param]) as daemon:
        yield [*daemon.options, "--backend", "npu"]


@over(*FAMILIES)
def test_high_precision_and_attention_on_the_npu(load, files, npu, family):
    model = usual_file(files, family)
    exact = run(load, family, files.dequantised(model), **EXACT)
    rows, report = run_and_report(load, family, model, [*npu, "--precision", "high"])

    assert worst_error(rows, exact) < NPU_TOLERANCE["high"]
    assert report["ops"]["npu"] > 0
    assert ("npu-attention" in report["tactics"]) == (family is not families.mamba2)


@over(*FAMILIES)
def test_a_prompt_in_bands_on_the_npu(load, files, npu, family):
    model = usual_file(files, family)
    sizes = {"prompt": 150, "sequences": 2, "context": 1024, "unified": family in ENCODERS}
    sizes = {} if family is families.t5 else sizes
    exact = run(load, family, files.dequantised(model), **sizes | EXACT)
    rows, report = run_and_report(load, family, model, npu, **sizes)

    assert median_error(rows, exact) < NPU_TOLERANCE["auto"]
    assert report["banded_steps"] > 0
    assert ("npu-attention" in report["tactics"]) == (family is not families.mamba2)


def test_qwen3_widths_on_the_simulated_npu(load, files):
    def wide():
        return families.llama(families.Sizes(2048, 6144, heads=16, kv_heads=8, head=128))

    model = files.get(wide, "Q8_0")
    with load(model) as alone:
        expected = alone.decode(tokens(PROMPT_TOKENS))
    with load(model, ["--standalone", "--simulate", "rk3588", "--backend", "npu"]) as driver:
        rows = driver.decode(tokens(PROMPT_TOKENS))

    assert worst_error(rows, expected) < NPU_TOLERANCE["auto"]
    assert_ran_whole(driver)
    report = driver.outcome.report
    assert report["ops"] == {"npu": 2 * 7 + 1, "vulkan": 0, "cpu": 0}
    assert report["tactics"]["full-k"] > 0
    assert report["tactics"]["k-split"] > 0
