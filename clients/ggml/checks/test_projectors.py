"""llama.cpp's vision and audio encoders run in one call, and give its own embeddings."""

from functools import cache

import numpy as np
import pytest
from gguf import GGMLQuantizationType

import families
import projectors
from comparison import TOLERANCE, over, worst_error
from harness import compile_against, execute, through_ork

F32, F16, Q8_0 = (GGMLQuantizationType[name] for name in ["F32", "F16", "Q8_0"])
# How much more Ork's error may be by default than llama.cpp's own in Q8_0. That keeps convolutions
# and Gemma's projection in F16, and Ork rounds those to 8 bits too.
ROUNDING_RATIO = 2


class Encoders:
    def __init__(self, command, folder):
        self.command, self.folder = command, folder
        self.output = folder / "embeddings"
        self.alone = cache(self._alone)

    def file(self, family, kind=F16):
        path = self.folder / f"{family.__name__}-{kind.name}.gguf"
        if not path.exists():
            projectors.stored_as(kind, family()).write(path)
        return path

    def error(self, family, options, attention="flash"):
        """The worst row's error under Ork, and the report."""
        exact = self.alone(family, F32)
        outcome = through_ork(options, [*self.command, self.file(family), attention, self.output])
        report = outcome.report
        assert outcome.messages == []
        assert (report["calls"], report["declined"]) == (outcome.stdout.count("encoded"), {})
        return worst_error(self._rows(), exact), report

    def rounding_limit(self, family):
        return ROUNDING_RATIO * worst_error(self.alone(family, Q8_0), self.alone(family, F32))

    def _alone(self, family, kind):
        execute([*self.command, self.file(family, kind), "plain", self.output])
        return self._rows()

    def _rows(self):
        return np.fromfile(self.output, np.float32).reshape(-1, projectors.TEXT_WIDTH)


@pytest.fixture(scope="module")
def encoders(build, files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("projectors")
    program = compile_against(build.parent, "projector", folder, libraries=["mtmd"])
    return Encoders([program, files.get(families.llama)], folder)


@over(*projectors.PROJECTORS)
def test_high_precision_gives_the_exact_result(encoders, precise, family):
    assert encoders.error(family, precise)[0] < TOLERANCE


def test_without_flash_attention(encoders, precise):
    assert encoders.error(projectors.qwen25_vl, precise, "plain")[0] < TOLERANCE


@over(*projectors.PROJECTORS)
def test_the_default_precision_is_near_llama_cpps_8_bits(encoders, ork, family):
    error, report = encoders.error(family, ork)
    assert error < encoders.rounding_limit(family)
    assert report["ops"]["cpu"] > 6


@over(projectors.gemma3, projectors.qwen25_vl, projectors.qwen2_audio)
def test_on_the_simulated_npu(encoders, on_npu, family):
    error, report = encoders.error(family, on_npu)
    assert error < encoders.rounding_limit(family)
    assert report["ops"]["npu"] > 6 * projectors.SIZES.layers and report["ops"]["cpu"] == 0
    assert report["tactics"]["npu-attention"] == projectors.SIZES.layers * report["calls"]


def test_a_stock_program_describes_a_picture_as_it_does_alone(
    each_build, files, encoders, precise, tmp_path
):
    picture = tmp_path / "picture.ppm"
    picture.write_bytes(b"P6 64 48 255\n" + np.random.default_rng(0).bytes(64 * 48 * 3))
    command = [each_build / "llama-mtmd-cli", "-m", files.get(families.llama), "-t", 2]
    command += ["--mmproj", encoders.file(projectors.gemma3), "--image", picture]
    command += ["--chat-template", "vicuna", "-p", "What is it?", "-n", 6, "--temp", 0]
    outcome = through_ork(precise, command)

    assert outcome.stdout.strip() and outcome.stdout == execute(command).stdout
    assert (outcome.messages, outcome.report["declined"]) == ([], {})
