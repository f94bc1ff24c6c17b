"""What Ork cannot take is left to ggml, with one line that says so.

The models are F32, so that ggml's results are as exact as Ork's.
"""

import numpy as np
import pytest

import families
from comparison import (
    EXACT,
    PROMPT_TOKENS,
    TOLERANCE,
    decode_both_ways,
    decode_singly,
    exact_logits,
    over,
    tokens,
    worst_error,
)
from harness import Daemon, plugin_messages

HIGH = ["--precision", "high"]
PRODUCTS_PER_GRAPH = families.DEEP.layers * 7 + 1


def test_an_unknown_operator(each_load, files, precise):
    model = files.get(families.apertus)
    with each_load(model, precise) as driver:
        assert worst_error(decode_both_ways(driver), exact_logits(each_load, model)) < TOLERANCE

    [message] = driver.outcome.messages
    assert "XIELU" in message
    assert driver.outcome.report["declined"] == {"XIELU": families.SMALL.layers * driver.graphs}
    assert driver.outcome.products == (families.SMALL.layers * 6 + 1) * driver.graphs


@pytest.mark.parametrize("mmap", [True, False], ids=["mmap", "no-mmap"])
def test_a_model_twice_the_budget(each_load, files, tmp_path, mmap):
    model = files.get(families.deep_llama)
    with (
        Daemon(tmp_path, f"limits.memory = {model.stat().st_size // 2}") as daemon,
        each_load(model, [*daemon.options, *HIGH], mmap=mmap) as driver,
    ):
        assert worst_error(decode_both_ways(driver), exact_logits(each_load, model)) < TOLERANCE

    [message] = driver.outcome.messages
    assert "limits.memory" in message
    products = driver.graphs * PRODUCTS_PER_GRAPH
    assert 0.2 < driver.outcome.products / products < 0.8
    assert driver.outcome.report["declined"]["MUL_MAT"] == products - driver.outcome.products
    # A layer that ggml multiplies has one call, for attention. The graph's ends may add two.
    assert driver.outcome.report["calls"] <= driver.graphs * (families.DEEP.layers + 2)


@pytest.mark.parametrize("limit", ["memory", "region_memory"])
def test_a_budget_with_room_for_almost_nothing(load, files, tmp_path, limit):
    model = files.get(families.deep_llama)
    with (
        Daemon(tmp_path, f'limits.{limit} = "1 MiB"') as daemon,
        load(model, [*daemon.options, *HIGH]) as driver,
    ):
        assert worst_error(decode_both_ways(driver), exact_logits(load, model)) < TOLERANCE

    [message] = driver.outcome.messages
    assert f"limits.{limit}" in message


def test_an_adapter_for_a_model_that_fills_the_budget(load, files, tmp_path):
    def deep_adapter():
        return families.llama_adapter(families.DEEP, rank=128)

    model, adapter = files.get(families.deep_llama), files.get(deep_adapter)
    with load(model, adapter=adapter, **EXACT) as alone:
        expected = decode_both_ways(alone)
    with (
        Daemon(tmp_path, f"limits.memory = {model.stat().st_size}") as daemon,
        load(model, [*daemon.options, *HIGH], adapter=adapter) as driver,
    ):
        assert worst_error(decode_both_ways(driver), expected) < TOLERANCE

    assert len(driver.outcome.messages) == 1
    assert driver.outcome.products > driver.graphs * PRODUCTS_PER_GRAPH / 2


@over(families.llama, families.qwen3moe, families.qwen35, families.mamba2, families.deepseek2)
def test_a_restart_between_tokens_changes_no_bit(load, files, daemon, family):
    with load(files.get(family, "Q8_0"), daemon.options) as driver:
        expected = decode_both_ways(driver)
        driver.clear()
        prompt = driver.decode(tokens(PROMPT_TOKENS))
        daemon.restart()

        assert np.array_equal(np.concatenate([prompt, decode_singly(driver)]), expected)
    assert daemon.products() > 0
    assert driver.outcome.report["declined"] == {}


def test_a_restart_while_a_model_larger_than_the_budget_loads(load, files, tmp_path):
    model = files.get(families.deep_llama)
    with (
        Daemon(tmp_path, f"limits.memory = {model.stat().st_size * 2 // 3}") as daemon,
        load(model, [*daemon.options, *HIGH], pause=True) as driver,
    ):
        daemon.restart()
        driver.resume_loading()

        assert worst_error(decode_both_ways(driver), exact_logits(load, model)) < TOLERANCE
        assert daemon.products() > 0


def test_a_daemon_that_stays_away(load, files, daemon):
    """Qwen 3.5 has both a KV cache and a recurrent state, which ggml must go on from."""
    model = files.get(families.qwen35)
    with load(model, [*daemon.options, *HIGH]) as driver:
        prompt = driver.decode(tokens(PROMPT_TOKENS))
        daemon.kill()
        rows = np.concatenate([prompt, decode_singly(driver)])

        assert worst_error(rows, exact_logits(load, model)) < TOLERANCE
        assert len([line for line in plugin_messages(driver.log()) if "ggml" in line]) == 1
    assert driver.outcome.report["calls"] == 1
    assert driver.outcome.report["declined"]["MUL_MAT"] > 0
