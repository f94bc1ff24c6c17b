"""Stock whisper.cpp transcribes real speech, with every graph in one call.

WHISPER_CPP_BUILD is the folder of its programs. The recording is `speech/jfk.wav` in ORK_VECTORS.
"""

import os
from pathlib import Path

import pytest

import whisper_model
from harness import (
    CLIENT,
    Daemon,
    execute,
    plugin_messages,
    proportional_size,
    serving,
    through_ork,
)
from measure_whisper import words

BUILD = Path(os.environ["WHISPER_CPP_BUILD"])
RECORDING = Path(os.environ["ORK_VECTORS"], "speech/jfk.wav")
SPEECH = (
    "and so my fellow americans ask not what your country can do for you "
    "ask what you can do for your country"
)
LAYERS = 4
# The two convolutions, the encoder's layers and the decoder's keys and values.
ENCODER_PRODUCTS = 2 + 6 * LAYERS + 2 * LAYERS


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    files = {kind: folder / f"{kind}.bin" for kind in ["f16", "q8_0", "q5_1"]}
    whisper_model.write("tiny", files["f16"])
    for kind in ["q8_0", "q5_1"]:
        execute([BUILD / "whisper-quantize", files["f16"], files[kind], kind])
    return files


def transcribe(options, model, *flags):
    outcome = through_ork(options, [BUILD / "whisper-cli", "-m", model, *flags, RECORDING])
    assert words(outcome.stdout) == SPEECH
    return outcome


def assert_ran_whole(outcome):
    """The encoder is three graphs, and the decoder one for each token or so."""
    assert (outcome.messages, outcome.report["declined"]) == ([], {})
    assert 3 + 20 < outcome.report["calls"] < 3 + 40


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q5_1"])
def test_on_the_cpu(tiny, ork, kind):
    outcome = transcribe(ork, tiny[kind])
    assert_ran_whole(outcome)
    assert outcome.report["ops"]["cpu"] > ENCODER_PRODUCTS + 20 * 8 * LAYERS


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_on_the_simulated_npu(tiny, on_npu, kind):
    outcome = transcribe(on_npu, tiny[kind])
    assert_ran_whole(outcome)
    report = outcome.report
    # The CPU has only each token's embedding to look up.
    assert report["ops"]["cpu"] == report["calls"] - 3
    assert report["ops"]["npu"] > ENCODER_PRODUCTS + 20 * 8 * LAYERS
    assert report["tactics"]["npu-attention"] == LAYERS and report["banded_steps"] > 0


@pytest.mark.parametrize(
    "flags",
    [
        ["--no-flash-attn", "--dtw", "tiny", "--output-txt", "--output-file", "-"],
        ["--audio-ctx", 768, "--beam-size", 1],
    ],
    ids=lambda flags: flags[0],
)
def test_other_ways_to_decode(tiny, ork, flags):
    outcome = transcribe(ork, tiny["f16"], *flags)
    assert (outcome.messages, outcome.report["declined"]) == ([], {})


def test_a_server_keeps_no_copy_of_the_weights_and_outlasts_the_daemon(tiny, daemon):
    model = tiny["f16"]
    program = [BUILD / "whisper-server", "-m", model]
    with serving([CLIENT, "run", *daemon.options, "--", *program]) as server:
        for _ in range(2):
            assert words(server.transcribe(RECORDING)) == SPEECH
            assert 0.9 < daemon.status()["memory"]["used_bytes"] / model.stat().st_size < 1.05
            assert proportional_size(server.process.pid) < model.stat().st_size
            daemon.restart()
        messages = plugin_messages(server.log.read_text(errors="replace"))

    assert ["has gone" in messages[0], "is back" in messages[1]] == [True] * len(messages)


def test_weights_that_the_daemon_has_no_room_for_stay_with_ggml(tiny, tmp_path):
    """The one that does not fit is the table of tokens, which the decoder also multiplies by."""
    with Daemon(tmp_path, 'limits.memory = "24 MiB"') as daemon:
        outcome = transcribe(daemon.options, tiny["q8_0"], "--beam-size", 1)

    [message] = outcome.messages
    assert "limits.memory" in message
    assert outcome.products > ENCODER_PRODUCTS and "MUL_MAT" in outcome.report["declined"]
