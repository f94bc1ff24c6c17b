"""A program that embeds libllama, and uses it from several processes or threads."""

from pathlib import Path

import pytest

from harness import execute, through_ork

PRODUCTS_PER_TEXT = 4 * (30 * 7 + 1)


@pytest.fixture(scope="module")
def embedder(build, tmp_path_factory):
    program, prefix = tmp_path_factory.mktemp("embedder") / "embedder", build.parent
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fanalyzer"]
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama", "-lggml", "-pthread"]
    source = Path(__file__).with_name("embedder.c")
    execute(["cc", *warnings, "-isystem", prefix / "include", source, *libraries, "-o", program])
    return program


def test_forked_workers_and_their_parent_each_get_their_own_text(
    build, embedder, smollm2, daemon, tmp_path
):
    # With Q8_0 weights llama.cpp rounds activations, which changes its choice in near ties.
    as_f32 = tmp_path / "F32.gguf"
    execute([build / "llama-quantize", "--allow-requantize", smollm2, as_f32, "F32", 1])
    expected = set(execute([embedder, "fork", as_f32]).stdout.splitlines())
    outcome = through_ork([*daemon.options, "--precision", "high"], [embedder, "fork", smollm2])

    texts = outcome.stdout.splitlines()
    assert len(set(texts)) == 4
    assert set(texts) == expected
    assert "ork:" not in outcome.stderr
    assert sum(outcome.ops.values()) == len(texts) * PRODUCTS_PER_TEXT


def test_two_threads_that_load_one_model_keep_no_copy_of_it(embedder, smollm2, daemon):
    outcome = through_ork(daemon.options, [embedder, "threads", smollm2])

    first, second, memory = outcome.stdout.splitlines()
    assert first == second
    assert sum(outcome.ops.values()) == 2 * PRODUCTS_PER_TEXT
    assert int(memory.split()[1]) * 1024 < smollm2.stat().st_size / 2
