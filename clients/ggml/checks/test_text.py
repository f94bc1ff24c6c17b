"""SmolLM2 through `ork-client run`. One llama.cpp thread keeps a loaded machine responsive."""

import pytest

from harness import Daemon, through_ork

PRODUCTS_PER_TOKEN = 30 * 7 + 1
TOKENS = 4


def complete(build, model, *options):
    prompt = ["-p", "The capital of France is", "-n", TOKENS, "--temp", 0, "-no-cnv", "--no-warmup"]
    return [build / "llama-completion", "-m", model, "-t", 1, "-c", 256, *prompt, *options]


def test_the_daemon_does_every_product(each_build, smollm2, daemon):
    outcome = through_ork(daemon.options, complete(each_build, smollm2))

    assert "The capital of France is Paris." in outcome.stdout
    total = sum(outcome.ops.values())
    assert total >= TOKENS * PRODUCTS_PER_TOKEN
    assert total % PRODUCTS_PER_TOKEN == 0
    assert total == sum(outcome.tactics.values())
    assert f"{total} operations ran on Ork" in outcome.stderr
    status = daemon.status()
    assert {backend["name"]: backend["ops"] for backend in status["backends"]} == outcome.ops
    assert "stay with ggml" not in outcome.stderr


@pytest.mark.parametrize("options", [["--no-mmap"], ["-t", 2], ["-fa", "off"]], ids=str)
def test_usual_options_with_a_private_daemon(build, smollm2, options):
    outcome = through_ork(["--standalone"], complete(build, smollm2, *options))

    assert "Paris." in outcome.stdout
    assert sum(outcome.ops.values()) >= TOKENS * PRODUCTS_PER_TOKEN


def test_a_model_twice_the_budget_is_shared_with_ggml(each_build, smollm2, tmp_path):
    budget = smollm2.stat().st_size // 2
    with Daemon(tmp_path, f"[limits]\nmemory = {budget}\n") as daemon:
        outcome = through_ork(daemon.options, complete(each_build, smollm2))

    assert "Paris." in outcome.stdout
    assert outcome.stderr.count("stay with ggml") == 1
    assert 0.2 < sum(outcome.ops.values()) / (TOKENS * PRODUCTS_PER_TOKEN) < 0.8


def test_without_a_daemon_llama_cpp_runs_alone(each_build, smollm2, tmp_path):
    outcome = through_ork(["--socket", tmp_path / "absent"], complete(each_build, smollm2))

    assert "Paris." in outcome.stdout
    assert outcome.stderr.count("ork: not in use: cannot connect") == 1
    assert "warning: no operation ran on Ork" in outcome.stderr
    assert outcome.ops == {"npu": 0, "vulkan": 0, "cpu": 0}
