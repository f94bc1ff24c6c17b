"""What llama.cpp does besides plain decoding gives the same results under Ork."""

import json

import gguf
import numpy as np
import pytest

import families
from comparison import (
    EXACT,
    PROMPT_TOKENS,
    ROUNDING_RATIO,
    TOLERANCE,
    assert_ran_whole,
    decode_both_ways,
    decode_singly,
    exact_logits,
    median_error,
    over,
    tokens,
    worst_error,
)
from driver import DecodeError
from harness import CLIENT, Daemon, execute, plugin_messages, serving, through_ork

Q8_0 = gguf.GGMLQuantizationType.Q8_0
ABORTED = 2


def ask_once(program, path, body, ork=None, report=None):
    """The reply of a new llama-server. Under Ork, it must leave nothing to ggml."""
    launcher = [CLIENT, "run", *ork, "--report", report, "--"] if ork else []
    with serving([*launcher, *program, "-t", 1, "-c", 256]) as server:
        reply = server.ask(path, body)
        assert plugin_messages(server.log.read_text(errors="replace")) == []
    if ork:
        counts = json.loads(report.read_text())
        assert counts["calls"] > 0
        assert counts["declined"] == {}
    return reply


@pytest.fixture
def ask_both(precise, tmp_path):
    """Gives llama-server's reply alone, and under Ork."""
    return lambda *request: (ask_once(*request), ask_once(*request, precise, tmp_path / "report"))


def test_cancelling_stops_a_graph_and_the_next_one_is_right(each_load, smollm2, tmp_path):
    # The plug-in polls every 100 ms, so the graph must take seconds on any machine.
    prompt, sizes = tokens(2048), {"batch": 2048, "context": 2304}
    with (
        Daemon(tmp_path, "cpu.threads = 1") as daemon,
        each_load(smollm2, daemon.options, cancellable=True, **sizes) as driver,
    ):
        expected = driver.decode(prompt[:8])
        products_per_graph = daemon.products()
        driver.clear()
        # ggml's CPU backend polls too, for each of the few nodes of the embedding's look-up.
        driver.cancel(after_polls=5)
        with pytest.raises(DecodeError) as failure:
            driver.decode(prompt, outputs=False)
        assert failure.value.args[0] == ABORTED
        assert daemon.products() < 1.8 * products_per_graph
        driver.cancel(after_polls=None)

        assert np.array_equal(driver.decode(prompt[:8]), expected)
    assert driver.outcome.messages == []


def after_a_shift(driver):
    driver.decode(tokens(PROMPT_TOKENS))
    driver.shift(4, 21)
    return decode_singly(driver)


@over(families.llama3, families.qwen3, families.phi2, families.gpt_oss, families.deepseek2)
def test_context_shift(each_load, files, precise, family):
    with each_load(files.get(family), **EXACT) as alone:
        expected = after_a_shift(alone)
    with each_load(files.get(family), precise) as driver:
        assert worst_error(after_a_shift(driver), expected) < TOLERANCE

    # Layers with a sliding window have a cache of their own, which another graph shifts.
    driver.graphs += family is families.gpt_oss
    assert_ran_whole(driver)


def test_context_shift_of_a_quantised_cache(each_load, files, precise):
    rows = []
    for ork, settings in [(None, EXACT), (None, {"cache": Q8_0}), (precise, {"cache": Q8_0})]:
        with each_load(files.get(families.llama), ork, **settings) as driver:
            rows.append(after_a_shift(driver))
    exact, alone, through = rows

    assert median_error(through, exact) < ROUNDING_RATIO * median_error(alone, exact)
    assert driver.outcome.report["declined"] == {}


@over(families.llama, families.gemma3, families.qwen35, families.lfm2, families.mamba2)
def test_a_saved_state_can_be_restored_with_or_without_ork(load, files, precise, tmp_path, family):
    model, by_ork, by_llama = files.get(family), tmp_path / "by-ork", tmp_path / "by-llama"
    with load(model, **EXACT) as exact:
        exact.decode(tokens(PROMPT_TOKENS))
        expected = decode_singly(exact)
    with load(model) as alone, load(model, precise) as driver:
        for saver, state in [(alone, by_llama), (driver, by_ork)]:
            saver.decode(tokens(PROMPT_TOKENS))
            saver.save(state)
        uninterrupted = decode_singly(driver)

        def restored(restorer, state):
            restorer.clear()
            restorer.restore(state, PROMPT_TOKENS)
            return decode_singly(restorer)

        assert np.array_equal(restored(driver, by_ork), uninterrupted)
        assert worst_error(restored(driver, by_llama), expected) < TOLERANCE
        assert worst_error(restored(alone, by_ork), expected) < TOLERANCE
    assert_ran_whole(driver)


@pytest.mark.parametrize("is_similar", [True, False], ids=["quantised", "gemma2"])
def test_speculative_decoding(build, files, ask_both, is_similar):
    draft = files.get(families.llama, "Q4_0") if is_similar else files.get(families.gemma2)
    program = [build / "llama-server", "-m", files.get(families.llama), "-md", draft, "-np", 1]
    program += ["--spec-type", "draft-simple", "--spec-draft-p-min", 0, "--spec-draft-n-max", 4]
    # An F16 cache would now and then change the choice between two nearly equal logits.
    program += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    body = {"prompt": "Hello there", "n_predict": 24, "temperature": 0, "return_tokens": True}
    # The server refuses to send text that is not UTF-8.
    body["logit_bias"] = [[token, False] for token in [*range(3 + 32), *range(3 + 127, 259)]]
    alone, through = ask_both(program, "/completion", body)

    assert len(alone["tokens"]) == 24
    assert through["tokens"] == alone["tokens"]
    assert is_similar <= through["timings"]["draft_n_accepted"] < through["timings"]["draft_n"]


def test_a_lora_adapter(each_load, files, precise):
    model, adapter = files.get(families.llama, "Q8_0"), files.get(families.llama_adapter)
    with each_load(files.dequantised(model), adapter=adapter, **EXACT) as alone:
        expected = decode_both_ways(alone)
    with each_load(model, precise, adapter=adapter) as driver:
        assert worst_error(decode_both_ways(driver), expected) < TOLERANCE

    assert_ran_whole(driver)
    assert worst_error(exact_logits(each_load, files.dequantised(model)), expected) > 0.1


@over(families.llama, families.qwen3moe)
def test_an_importance_matrix(each_build, files, precise, tmp_path, family):
    text = tmp_path / "text"
    text.write_text("".join(chr(ord("a") + token % 26) for token in tokens(140)))
    program = [each_build / "llama-imatrix", "-m", files.get(family), "-f", text, "-t", 1]
    program += ["-c", 64, "-b", 64, "--chunks", 2, "-o"]
    execute([*program, tmp_path / "alone.gguf"])
    outcome = through_ork(precise, [*program, tmp_path / "ork.gguf"])

    alone, through = (
        {tensor.name: tensor.data.reshape(1, -1) for tensor in gguf.GGUFReader(path).tensors}
        for path in [tmp_path / "alone.gguf", tmp_path / "ork.gguf"]
    )
    assert through.keys() == alone.keys()
    assert len(alone) >= 2 * 2 * 7
    assert max(worst_error(through[name], alone[name]) for name in alone) < TOLERANCE
    assert outcome.products >= 2 * 2 * 7
    assert outcome.report["declined"] == {}


@pytest.mark.parametrize(
    ("family", "pooling"),
    [(families.bert, "cls"), (families.bert, "mean"), (families.qwen3, "last")],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_embeddings(build, files, ask_both, family, pooling):
    program = [
        build / "llama-server",
        "-m",
        files.get(family),
        "--embeddings",
        "--pooling",
        pooling,
    ]
    alone, through = (
        np.array([each["embedding"] for each in reply["data"]])
        for reply in ask_both(program, "/v1/embeddings", {"input": ["A cat", "Two small dogs"]})
    )

    assert alone.shape == (2, families.SMALL.width)
    assert worst_error(through, alone) < TOLERANCE


def test_reranking(build, files, ask_both):
    program = [build / "llama-server", "-m", files.get(families.bert_reranker), "--rerank"]
    body = {"query": "Pets?", "documents": ["A cat", "Two small dogs", "Income tax", "Rain"]}
    alone, through = (
        {each["index"]: each["relevance_score"] for each in reply["results"]}
        for reply in ask_both(program, "/rerank", body)
    )

    # A score is a sum whose size is about 1, however near 0 it happens to be.
    assert max(abs(through[index] - alone[index]) for index in range(4)) < TOLERANCE
    assert np.std(list(alone.values())) > 10 * TOLERANCE


@pytest.mark.parametrize("mmap", [True, False], ids=["mmap", "no-mmap"])
@over(families.bitnet, families.scaled_experts)
def test_matrices_with_scale_vectors(load, files, precise, family, mmap):
    model = files.get(family)
    with load(model, precise, mmap=mmap) as driver:
        assert worst_error(decode_both_ways(driver), exact_logits(load, model)) < TOLERANCE

    # BitNet multiplies by the embedding table itself, which llama.cpp always keeps on the host.
    outputs = {"MUL_MAT": driver.graphs} if family is families.bitnet else {}
    report = driver.outcome.report
    assert (report["calls"], report["declined"]) == (driver.graphs, outputs)


def test_the_rotation_of_a_quantised_cache_is_not_a_dense_product(load, files, ork):
    def arithmetic(**settings):
        with load(files.get(families.qwen3, "Q8_0"), ork, **settings) as driver:
            driver.decode(tokens(PROMPT_TOKENS))
        assert_ran_whole(driver)
        return sum(driver.outcome.report["arithmetic"].values())

    # Multiplying Q, K, V and the result by Hadamard matrices would add about a tenth.
    assert arithmetic(cache=Q8_0) < 1.03 * arithmetic()
