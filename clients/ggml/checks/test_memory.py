"""A program needs about as much memory with Ork as without."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import families
from comparison import assert_ran_whole, decode_both_ways, tokens, worst_error
from harness import Daemon, execute, proportional_size, through_ork
from shaped_model import Shape, shaped_model

QWEN3_VOCABULARY = 151_669


def large_embedding():
    """Its tied embedding is 79 of its 85 MiB."""
    sizes = replace(families.DEEP, layers=2, vocabulary=QWEN3_VOCABULARY, context=8192)
    return shaped_model(Shape("llama", sizes), "Q8_0")


def test_two_programs_share_one_copy_in_a_budget_too_small_for_two(load, files, tmp_path):
    model = files.get(families.deep_llama)
    size = model.stat().st_size
    with (
        Daemon(tmp_path, f"limits.memory = {size * 5 // 4}") as daemon,
        load(model, daemon.options) as first,
        load(model, daemon.options) as second,
    ):
        assert worst_error(decode_both_ways(second), decode_both_ways(first)) == 0
        assert 0.9 * size < daemon.status()["memory"]["used_bytes"] < 1.25 * size

    assert_ran_whole(first)
    assert_ran_whole(second)


def test_a_compute_buffer_larger_than_the_limit_on_regions(load, files, tmp_path):
    """llama.cpp reserves 4.6 GiB for the logits of a whole batch, and touches little of it."""
    model, sizes = files.get(large_embedding), {"context": 8192, "batch": 8192}
    with load(model, **sizes) as alone:
        expected = decode_both_ways(alone)
    with (
        Daemon(tmp_path, 'limits.region_memory = "4 GiB"') as daemon,
        load(model, daemon.options, **sizes) as driver,
    ):
        assert worst_error(decode_both_ways(driver), expected) < 3e-2
        assert (
            proportional_size(driver.process.pid) + proportional_size(daemon.process.pid) < 1 << 29
        )


@pytest.mark.parametrize("setting", [{}, {"mlock": True}, {"mmap": False}], ids=str)
@pytest.mark.parametrize("has_large_embedding", [False, True], ids=["smollm2", "large_embedding"])
def test_client_and_daemon_hold_little_more_than_llama_cpp(
    load, files, smollm2, daemon, has_large_embedding, setting
):
    model = files.get(large_embedding) if has_large_embedding else smollm2

    def size_after_decoding(driver):
        driver.decode(tokens(8))
        return proportional_size(driver.process.pid)

    with load(model, **setting) as driver:
        alone = size_after_decoding(driver)
    with load(model, daemon.options, **setting) as driver:
        together = size_after_decoding(driver) + proportional_size(daemon.process.pid)

    assert together < 1.3 * alone
    assert_ran_whole(driver)


def test_fit_counts_the_weights_that_the_daemon_holds(build, smollm2, ork):
    total = int(re.findall(r"MemTotal: +(\d+)", Path("/proc/meminfo").read_text())[0]) >> 10
    program = [build / "llama-fit-params", "-m", smollm2, "--fit-target", total - 230]
    # A build with BLAS counts its compute buffer twice, so that is kept small.
    program += ["--fit-ctx", 256, "-ub", 32]
    alone, through = (
        int(re.findall(r"-c (\d+)", done.stdout)[0])
        for done in [execute(program), through_ork(ork, program)]
    )

    assert 256 < alone < 8192
    assert 0.8 * alone <= through <= 1.25 * alone


def test_the_copies_for_a_refused_prompt_go_once_the_daemon_has_taken_over(load, files, tmp_path):
    model = files.get(families.deep_llama)
    with (
        Daemon(tmp_path, "limits.per_user.queued_work = 100_000_000") as daemon,
        load(model, daemon.options, context=2048) as driver,
    ):
        driver.decode(tokens(64))
        driver.advance(4, 1)
        with_copies = proportional_size(driver.process.pid)
        driver.advance(600, 1)
        freed = with_copies - proportional_size(driver.process.pid)

    assert "queued_work" in driver.outcome.messages[0]
    assert freed > 0.6 * model.stat().st_size
