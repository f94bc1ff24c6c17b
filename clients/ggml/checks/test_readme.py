"""The commands in the README and the example units work as they are written.

ORK_BINARIES is an unpacked package's `bin`. ONNX_PYTHON is a Python that has ONNX Runtime.
"""

import os
import re
import shlex
from pathlib import Path

import pytest

import families
import whisper_model
from harness import RELEASE, execute, serving
from measure_whisper import words
from test_families import usual_file
from test_whisper import BUILD, RECORDING, SPEECH

ROOT = Path(__file__).parents[3]
BLOCKS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
COMMANDS = [line.partition(" #")[0].strip() for block in BLOCKS for line in block.splitlines()]
EMBED = f"""
import sys; sys.path[:0] = ["{ROOT}/clients/onnx/checks"]
import onnxruntime, support
onnxruntime.InferenceSession(support.minilm("model")).run(None, support.sentences(64))
"""


def command(start):
    [found] = (it for it in COMMANDS if it.startswith(start))
    return found


def shell(line):
    done = execute(["bash", "-c", line])
    return done.stdout + done.stderr


def unit_command(name):
    [line] = re.findall("^ExecStart=(.*)", (ROOT / "docs/examples" / name).read_text(), re.M)
    return re.sub("/usr/local/bin/|/srv/models/| --host .*", "", line)


@pytest.fixture(scope="module")
def speech_model(tmp_path_factory):
    model = tmp_path_factory.mktemp("whisper") / "tiny.bin"
    whisper_model.write("tiny", model)
    return model


@pytest.fixture
def home(build, daemon, speech_model, tmp_path, monkeypatch):
    """A reader's folder and environment, with smaller models under the README's names."""
    programs = [RELEASE, Path(os.environ["ONNX_PYTHON"]).parent, build, BUILD]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, programs)), prepend=os.pathsep)
    monkeypatch.setenv("ORK_SOCKET", str(daemon.socket))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ggml-base.bin").symlink_to(speech_model)
    (tmp_path / "speech.wav").symlink_to(RECORDING)
    (tmp_path / "embed.py").write_text(EMBED)
    return tmp_path


# The start of each command that ends by itself, and part of what it prints.
ON_ORK = {
    "ork-client doctor llama-bench": "can use Ork",
    "ork-client selftest": "passed",
    "ork-client compare": "pp512",
    "ork-client run -- whisper-cli": "operations ran on Ork",
    "ork-client run -- python": "operations ran on Ork",
}
BENCH, INSTALL = "cargo run", "sudo apt install"
SERVER, QUESTION = "ork-client run -- llama-server", "curl http://127.0.0.1:8080"
RUN_BY_CI = ["cargo test", "cargo build", "packaging/build"]
# One would change this machine's accounts, and the other download 640 MB.
NOT_RUN = ["sudo usermod", "curl --fail"]


def test_every_command_is_accounted_for():
    starts = [*ON_ORK, BENCH, INSTALL, SERVER, QUESTION, *RUN_BY_CI, *NOT_RUN]
    assert sorted(map(command, starts)) == sorted(COMMANDS)
    scripts = (ROOT / ".ci/run").read_text() + (ROOT / ".ci/steps/package").read_text()
    assert [start for start in RUN_BY_CI if command(start) not in scripts] == []


def test_the_main_job(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "512x2048x2048" in shell(command(BENCH))


def test_apt_would_install_the_package(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "Inst ork " in shell(command(INSTALL).removeprefix("sudo ") + " --simulate --reinstall")


@pytest.mark.parametrize("start", ON_ORK)
def test_a_command_on_ork(home, files, start):
    (home / "model.gguf").symlink_to(usual_file(files, families.qwen3))
    assert ON_ORK[start] in shell(command(start))


@pytest.mark.parametrize("line", [command(SERVER), unit_command("llama-server.service")])
def test_a_chat_server(home, smollm2, daemon, line):
    (home / "model.gguf").symlink_to(smollm2)
    with serving([*shlex.split(line), "--temp", 0]) as server:
        assert "Paris" in shell(command(QUESTION).replace("8080", str(server.port)))
    assert daemon.products() > 1000


def test_the_speech_servers_unit(home, daemon):
    with serving(shlex.split(unit_command("whisper-server.service"))) as server:
        assert words(server.transcribe(RECORDING)) == SPEECH
    assert daemon.products() > 100
