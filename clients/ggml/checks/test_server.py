"""llama-server, while daemons come and go."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.error import HTTPError

import pytest

from harness import CLIENT, PLUGIN, Daemon, plugin_messages, serving

QUESTION = "What is the capital of France?"


def server(daemon, build, model, *options):
    program = [build / "llama-server", "-m", model, "-t", 1, "-c", 512, "-np", 1, *options]
    return serving([CLIENT, *daemon.options, "run", "--backend", "cpu", "--", *program])


def test_two_servers_share_a_daemon_and_one_copy_of_the_weights(build, smollm2, daemon):
    with server(daemon, build, smollm2) as first, server(daemon, build, smollm2) as second:
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda each: each.chat(QUESTION), [first, second]))
        status = daemon.status()

    assert "Paris" in answers[0]
    assert answers[0] == answers[1]
    servers = [client for client in status["clients"] if client["name"] == smollm2.name]
    assert [client["ops"] > 1000 for client in servers] == [True, True]
    assert status["memory"]["used_bytes"] < 1.1 * smollm2.stat().st_size


def test_a_restart_between_or_during_requests_changes_no_answer(each_build, smollm2, daemon):
    def story():
        body = {"prompt": "Once", "n_predict": 60, "temperature": 0, "ignore_eos": True}
        return llama.ask("/completion", body | {"cache_prompt": False})["content"]

    with server(daemon, each_build, smollm2) as llama, ThreadPoolExecutor() as pool:
        expected = story()
        daemon.restart()
        answer = pool.submit(story)
        while daemon.products() == 0 and not answer.done():
            time.sleep(0.005)
        daemon.restart()

        assert answer.result() == expected
        assert story() == expected
        assert llama.log.read_text().count("ork: the daemon is back") == 2


def test_a_restart_after_the_file_was_replaced_changes_no_answer(build, smollm2, daemon, tmp_path):
    model = shutil.copy(smollm2, tmp_path / "model.gguf")
    with server(daemon, build, model) as llama:
        expected = llama.chat(QUESTION)
        model.unlink()
        model.write_text("another model")
        daemon.restart()

        assert llama.chat(QUESTION) == expected
        assert "ork: the daemon is back" in llama.log.read_text()


def test_a_client_that_hangs_up_frees_the_server(build, smollm2, daemon):
    body = json.dumps({"prompt": "Once", "n_predict": 100_000, "ignore_eos": True, "stream": True})
    with server(daemon, build, smollm2, "--context-shift") as llama:
        expected = llama.chat(QUESTION)
        with closing(HTTPConnection("127.0.0.1", llama.port, timeout=120)) as connection:
            connection.request("POST", "/completion", body)
            with connection.getresponse() as stream:
                assert stream.readline().startswith(b"data:")

        assert llama.chat(QUESTION) == expected
        assert plugin_messages(llama.log.read_text()) == []


def test_it_answers_when_another_took_the_budget_during_a_restart(build, smollm2, files, tmp_path):
    other = files.convert(smollm2, "Q5_0")
    budget = int(1.25 * smollm2.stat().st_size)
    with (
        Daemon(tmp_path, f"limits.memory = {budget}") as daemon,
        server(daemon, build, smollm2) as idle,
    ):
        assert "Paris" in idle.chat(QUESTION)
        daemon.restart()
        with server(daemon, build, other) as second:
            assert "Paris" in second.chat(QUESTION)
            assert "Paris" in idle.chat(QUESTION)
            assert "Paris" in second.chat(QUESTION)
        assert "Paris" in idle.chat(QUESTION)


def test_the_compose_files_environment_is_enough(each_build, smollm2, daemon):
    compose = (Path(__file__).parents[3] / "docs/examples/compose.yaml").read_text()
    variables = dict(
        re.findall(r'^ {6}([A-Z_]+): "?([^"\s]+)', compose.replace("$$", "$"), re.MULTILINE)
    )
    assert "GGML_BACKEND_PATH" in variables
    variables |= {"GGML_BACKEND_PATH": PLUGIN, "ORK_SOCKET": daemon.socket}
    environment = [f"{name}={value}" for name, value in variables.items()]
    program = [each_build / "llama-server", "-m", smollm2, "-t", 1, "-c", 512, "-np", 1]
    with serving(["env", *environment, *program]) as llama:
        assert "Paris" in llama.chat(QUESTION)

    assert daemon.products() > 1000


@pytest.mark.parametrize("options", [[], ["--no-mmap"]], ids=str)
def test_weights_that_cannot_be_read_again_fail_the_request(
    build, smollm2, daemon, tmp_path, options
):
    model = shutil.copy(smollm2, tmp_path / "my model.gguf")
    with server(daemon, build, model, *options) as llama:
        assert "Paris" in llama.chat(QUESTION)
        with model.open("r+b") as file:
            file.seek(model.stat().st_size // 2)
            file.write(bytes(4096))
        daemon.restart()

        with pytest.raises(HTTPError):
            llama.chat(QUESTION)
        assert "has changed since it was loaded" in llama.log.read_text()
    model.unlink()
