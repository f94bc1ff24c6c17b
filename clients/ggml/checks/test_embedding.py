"""A program that embeds libllama, and uses it from several processes or threads."""

import pytest

import families
from comparison import tokens
from harness import compile_against, execute, through_ork

CALLS_PER_TEXT = 4


@pytest.fixture(scope="module")
def embedder(build, tmp_path_factory):
    return compile_against(build.parent, "embedder", tmp_path_factory.mktemp("embedder"))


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
    assert outcome.messages == []
    assert (outcome.report["calls"], outcome.report["declined"]) == (
        len(texts) * CALLS_PER_TEXT,
        {},
    )


def test_two_threads_that_load_one_model_keep_no_copy_of_it(embedder, smollm2, daemon):
    outcome = through_ork(daemon.options, [embedder, "threads", smollm2])

    first, second, memory = outcome.stdout.splitlines()
    assert first == second
    assert (outcome.report["calls"], outcome.report["declined"]) == (2 * CALLS_PER_TEXT, {})
    assert int(memory.split()[1]) * 1024 < smollm2.stat().st_size / 2


@pytest.mark.parametrize("family", [families.bert, families.gemma2], ids=lambda each: each.__name__)
def test_the_programs_openmp_settings_are_left_alone(each_load, files, ork, monkeypatch, family):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")

    def settings(options):
        is_encoder = family is families.bert
        with each_load(files.get(family, "Q8_0"), options, embeddings=is_encoder) as driver:
            seen = [driver.openmp_settings()]
            for count in [16, 1, 1]:
                (driver.encode if is_encoder else driver.decode)(tokens(count))
                seen.append(driver.openmp_settings())
        assert options is None or driver.outcome.report["calls"] == 3
        return seen

    assert settings(ork) == settings(None)
