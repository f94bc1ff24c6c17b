"""SmolLM2 through `ork-client run`. One llama.cpp thread keeps a loaded machine responsive."""

import re
import sys

import pytest

from harness import Daemon, execute, through_ork

PRODUCTS_PER_TOKEN = 30 * 7 + 1
TOKENS = 4


def complete(build, model, *options):
    prompt = ["-p", "The capital of France is", "-n", TOKENS, "--temp", 0, "-no-cnv", "--no-warmup"]
    return [build / "llama-completion", "-m", model, "-t", 1, "-c", 256, *prompt, *options]


def test_a_token_is_one_call(each_build, smollm2, daemon):
    outcome = through_ork(daemon.options, complete(each_build, smollm2))

    assert "The capital of France is Paris." in outcome.stdout
    assert outcome.messages == []
    report = outcome.report
    assert (report["calls"], report["declined"]) == (TOKENS, {})
    assert outcome.products == TOKENS * PRODUCTS_PER_TOKEN == sum(report["tactics"].values())
    assert f"{outcome.products} operations ran on Ork" in outcome.stderr
    backends = daemon.status()["backends"]
    assert {backend["name"]: backend["ops"] for backend in backends} == report["ops"]
    # Nine tokens at most pass through 135 million weights, and the last four through all of them.
    assert 4 * 134e6 < report["arithmetic"]["cpu"] < 9 * 135e6


@pytest.mark.parametrize(
    "options",
    [["--no-mmap"], ["-t", 2], ["-fa", "off"], ["-ctk", "q8_0", "-ctv", "q8_0"]],
    ids=str,
)
def test_usual_options_with_a_private_daemon(build, smollm2, options):
    outcome = through_ork(["--standalone"], complete(build, smollm2, *options))

    assert "Paris." in outcome.stdout
    assert (outcome.report["calls"], outcome.report["declined"]) == (TOKENS, {})


def test_layers_that_are_not_offloaded_stay_with_llama_cpp(build, smollm2, ork):
    outcome = through_ork(ork, complete(build, smollm2, "-ngl", 10))

    assert "Paris." in outcome.stdout
    # The output counts as one of the ten.
    assert outcome.products == TOKENS * (9 * 7 + 1)


@pytest.mark.parametrize("options", [["-nkvo"], ["--device", "none"]], ids=str)
def test_options_against_other_gpus_are_left_out(build, smollm2, ork, options):
    outcome = through_ork(ork, complete(build, smollm2, *options))

    assert "Paris." in outcome.stdout
    assert f"leaving out `{' '.join(options)}`" in outcome.stderr
    assert (outcome.report["calls"], outcome.report["declined"]) == (TOKENS, {})


def test_offloading_no_layer_turns_ork_off(build, smollm2, ork):
    outcome = through_ork(ork, complete(build, smollm2, "-ngl", 0))

    assert "Paris." in outcome.stdout
    assert outcome.products == 0
    assert "warning: `-ngl 0` leaves Ork unused" in outcome.stderr


def test_a_model_twice_the_budget_is_shared_with_ggml(each_build, smollm2, tmp_path):
    with Daemon(tmp_path, f"limits.memory = {smollm2.stat().st_size // 2}") as daemon:
        outcome = through_ork(daemon.options, complete(each_build, smollm2))

    assert "Paris." in outcome.stdout
    assert len(outcome.messages) <= 1
    assert 0.2 < outcome.products / (TOKENS * PRODUCTS_PER_TOKEN) < 0.8


def test_without_a_daemon_llama_cpp_runs_alone(each_build, smollm2, tmp_path):
    outcome = through_ork(["--socket", tmp_path / "absent"], complete(each_build, smollm2))

    assert "Paris." in outcome.stdout
    [message] = outcome.messages
    assert message.startswith("ork: not in use: cannot connect")
    assert "warning: no operation ran on Ork" in outcome.stderr
    assert outcome.report["ops"] == {"npu": 0, "vulkan": 0, "cpu": 0}


def test_a_ggml_between_the_tested_releases_is_served(build, smollm2, ork, tmp_path):
    """A build between releases reports a version that says little about its interface."""
    library = build.parent / "lib/libggml-base.so.0"
    relabelled, count = re.subn(rb"\b0\.1\d\.\d\x00", b"0.25.1\x00", library.read_bytes(), count=1)
    assert count == 1
    copy = tmp_path / library.name
    copy.write_bytes(relabelled)
    version = (
        "import ctypes; f = ctypes.CDLL(None).ggml_version; f.restype = ctypes.c_char_p; print(f())"
    )
    preload = ["env", f"LD_PRELOAD={copy}", f"LD_LIBRARY_PATH={library.parent}"]
    assert execute([*preload, sys.executable, "-c", version]).stdout == "b'0.25.1'\n"
    outcome = through_ork(ork, [*preload, *complete(build, smollm2)])

    assert "Paris." in outcome.stdout
    assert (outcome.report["calls"], outcome.report["declined"]) == (TOKENS, {})
