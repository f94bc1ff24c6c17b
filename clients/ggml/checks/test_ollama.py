"""Ollama before 0.30 runs alone, with one line that says why. OLLAMA names its program."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from harness import CLIENT, Server, execute, plugin_messages, wait_until

OLLAMA = os.environ.get("OLLAMA", "")
pytestmark = pytest.mark.skipif(not OLLAMA, reason="OLLAMA is not set")


@contextmanager
def ollama(prefix, home, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables |= {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    with (home / "log").open("wb") as log:
        command = [*prefix, OLLAMA, "serve"]
        process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
    try:
        server = Server(process, port, Path(log.name))
        wait_until(lambda: answers(server), process)
        execute([OLLAMA, "create", "model", "--file", home / "Modelfile"], **variables)
        yield server
    finally:
        process.terminate()
        process.wait()


def answers(server):
    with suppress(OSError):
        return "version" in server.ask("/api/version")
    return False


def complete(server):
    options = {"temperature": 0, "num_predict": 8, "num_thread": 1}
    request = {"model": "model", "prompt": "The capital of France is", "raw": True, "stream": False}
    return server.ask("/api/generate", request | {"options": options})["response"]


@pytest.mark.parametrize("own_engine", [False, True], ids=["llama.cpp", "its own engine"])
def test_each_runner_gives_its_usual_text_and_one_line(ork, smollm2, tmp_path, own_engine):
    (tmp_path / "Modelfile").write_text(f"FROM {smollm2}\n")
    engine = {"OLLAMA_NEW_ENGINE": str(int(own_engine))}
    with ollama([], tmp_path, **engine) as server:
        alone = complete(server)
    with ollama([CLIENT, "run", *ork, "--"], tmp_path, **engine) as server:
        assert [complete(server), complete(server)] == [alone, alone]
    log = server.log.read_text()

    assert alone.strip()
    assert server.process.returncode == 0
    assert ("runner --ollama-engine --model" in log) == own_engine
    (line,) = plugin_messages(log)
    assert line.startswith("ork: not in use: Ollama before 0.30 has its own ggml")
