"""Generated models give the same logits with and without Ork."""

import numpy as np
import pytest

from harness import execute, through_ork
from models import RandomModel

MIXTURE = RandomModel(width=256, feed_forward=512, experts=8, experts_used=2)
DENSE = RandomModel(width=256, feed_forward=512)
QWEN3_WIDTHS = RandomModel(width=2048, feed_forward=6144)
PROMPT = "The quick brown fox jumps over the lazy dog"


@pytest.fixture
def compare(build, tmp_path):
    """Gives the relative RMS difference of the last token's logits, and Ork's outcome."""

    def program(name, model, options):
        saving = ["--save-logits", "--logits-output-dir", tmp_path / name]
        return [build / "llama-debug", "-m", model, "-t", 1, "-p", PROMPT, *saving, *options]

    def logits(name, model):
        return np.fromfile(tmp_path / name / f"llamacpp-{model.stem}.bin", np.float32)

    def run(model, ork_options, *options):
        execute(program("alone", model, options))
        outcome = through_ork(ork_options, program("ork", model, options))
        alone, ork = logits("alone", model), logits("ork", model)
        assert len(alone) == 259
        return np.linalg.norm(ork - alone) / np.linalg.norm(alone), outcome

    return run


@pytest.mark.parametrize("tokens_at_once", [512, 1])
@pytest.mark.parametrize(
    ("quantisation", "precision", "tolerance"), [(None, "high", 2e-3), ("Q8_0", "auto", 2e-2)]
)
def test_mixture_of_experts(
    compare, make_model, tokens_at_once, quantisation, precision, tolerance
):
    model = make_model(MIXTURE.write, quantisation)
    options = ["--standalone", "--precision", precision]
    difference, outcome = compare(model, options, "-ub", tokens_at_once)

    assert difference < tolerance
    attention, router, experts = 4, 1, 3
    assert sum(outcome.ops.values()) >= 2 * (attention + router + experts) + 1
    assert "stay with ggml" not in outcome.stderr


def test_qwen3_widths_on_the_simulated_npu(compare, make_model):
    model = make_model(QWEN3_WIDTHS.write, "Q8_0")
    options = ["--standalone", "--simulate", "rk3588", "--backend", "npu"]
    difference, outcome = compare(model, options)

    print(f"relative RMS difference: {difference:.4f}")
    assert difference < 4e-2
    assert outcome.ops["npu"] >= 2 * 7 + 1
    assert outcome.ops["cpu"] == outcome.ops["vulkan"] == 0
    assert outcome.tactics["full-k"] > 0
    assert outcome.tactics["k-split"] > 0


def test_a_lora_adapter(compare, make_model):
    model, adapter = make_model(DENSE.write), make_model(DENSE.write_adapter)
    options = ["--standalone", "--precision", "high"]
    _, plain = compare(model, options)
    difference, adapted = compare(model, options, "--lora", adapter)

    assert difference < 2e-3
    assert sum(adapted.ops.values()) > sum(plain.ops.values())


def test_a_type_that_ork_lacks_stays_with_ggml(compare, make_model):
    difference, outcome = compare(make_model(DENSE.write, "IQ3_S"), ["--standalone"])

    assert difference < 2e-2
    assert outcome.stderr.count("Ork has no kernel for GGUF type 21") == 1
