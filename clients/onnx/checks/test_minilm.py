"""An unmodified script embeds with MiniLM through `ork-client run`, whatever the daemon does."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import support
from comparison import plain_session
from harness import CLIENT, Daemon, plugin_messages

PRODUCTS = 36
LENGTHS = (40, 9, 23)


def embeddings(states, feeds):
    return (states * feeds["attention_mask"][..., None]).sum(axis=1)


class Script:
    """`embed.py`, running. Once it has ended, `report` and `messages` tell what Ork did."""

    def __init__(self, folder, options, name="model"):
        self.folder, self.feeds = folder, support.sentences(*LENGTHS)
        np.savez(folder / "inputs.npz", **self.feeds)
        self.command = [CLIENT, "run", *options, "--report", folder / "report.json", "--"]
        self.command += [sys.executable, Path(__file__).with_name("embed.py"), support.minilm(name)]
        self.command += [folder / "inputs.npz", folder / "states.npy"]

    def __enter__(self):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(self.command, text=True, bufsize=1, **pipes)
        return self

    def __exit__(self, *_):
        _, self.stderr = self.process.communicate(timeout=60)
        assert self.process.returncode == 0, self.stderr
        self.messages = plugin_messages(self.stderr)
        self.report = json.loads((self.folder / "report.json").read_text())

    def embed(self, how="here"):
        self.process.stdin.write(f"{how}\n")
        assert self.process.stdout.readline() == "done\n"
        return embeddings(np.load(self.folder / "states.npy"), self.feeds)


def on_the_cpu_provider(name):
    feeds = support.sentences(*LENGTHS)
    return embeddings(plain_session(support.minilm(name)).run(None, feeds)[0], feeds)


@pytest.fixture(scope="module")
def wanted():
    return on_the_cpu_provider("model")


def test_on_the_cpu(tmp_path, daemon, wanted):
    with Script(tmp_path, daemon.options) as script:
        assert support.least_cosine(script.embed(), wanted) > 0.999

    assert script.report["calls"] == 1
    assert script.report["ops"]["cpu"] == daemon.products() == PRODUCTS
    assert script.report["arithmetic"]["cpu"] >= 3 * 40 * 6 * 12 * 384**2
    before_the_first_norm = {"Add", "Cast", "Gather", "Mul", "Shape", "Slice", "Sub", "Unsqueeze"}
    assert script.report["declined"].keys() <= before_the_first_norm
    taken, summary = script.stderr.splitlines()
    # The rest is the embedding, which ONNX Runtime looks up.
    assert taken.startswith('ork: took 47% of "model.onnx" (40.6 MiB): prompts will run on cpu')
    assert "ONNX Runtime computed 2 Add" in summary


def test_on_the_simulated_npu(tmp_path, wanted):
    with Script(tmp_path, ["--simulate", "rk3588", "--backend", "npu"]) as script:
        assert support.least_cosine(script.embed(), wanted) > 0.999

    assert script.report["ops"] == {"cpu": 0, "npu": PRODUCTS, "vulkan": 0}
    assert script.report["modelled"]["120"]["calls"] == script.report["calls"] == 1


def test_at_high_precision(tmp_path, daemon, wanted):
    with Script(tmp_path, [*daemon.options, "--precision", "high"]) as script:
        np.testing.assert_allclose(script.embed(), wanted, atol=1e-4 * np.abs(wanted).max())

    assert script.report["tactics"] == {"f32-gemm": PRODUCTS}


def test_the_quantised_model_is_no_further_from_the_original(tmp_path, daemon, wanted):
    with Script(tmp_path, [*daemon.options, "--backend", "cpu"], "model_quantized") as script:
        cosine = support.least_cosine(script.embed(), wanted)

    assert cosine >= support.least_cosine(on_the_cpu_provider("model_quantized"), wanted) > 0.97
    assert (script.report["calls"], script.report["ops"]["cpu"]) == (1, PRODUCTS)
    assert "MatMulInteger" not in script.report["declined"]


def test_without_a_daemon(tmp_path, wanted):
    with Script(tmp_path, ["--socket", tmp_path / "absent.sock"]) as script:
        np.testing.assert_allclose(script.embed(), wanted, atol=1e-4)

    [message] = script.messages
    assert message.startswith("ork: not in use: cannot connect")
    assert (script.report["calls"], script.report["declined"]["MatMul"]) == (0, 48)


def test_with_a_daemon_that_has_no_room(tmp_path, wanted):
    small = Daemon(tmp_path, 'limits.memory = "4 MiB"\nvulkan.enabled = false')
    with small, Script(tmp_path, small.options) as script:
        for _ in range(2):
            np.testing.assert_allclose(script.embed(), wanted, atol=1e-4)

    [message] = script.messages
    assert "stay with ONNX Runtime" in message
    assert (script.report["calls"], script.report["declined"]["MatMul"]) == (0, 2 * 48)


def test_a_restart_is_a_pause(tmp_path, daemon):
    with Script(tmp_path, daemon.options) as script:
        first = script.embed()
        daemon.kill()
        starter = threading.Timer(0.5, daemon.start)
        starter.start()
        np.testing.assert_array_equal(script.embed(), first)
        starter.join()

    assert (script.report["calls"], daemon.products()) == (2, PRODUCTS)
    assert [message.split(";")[0] for message in script.messages] == [
        "ork: the daemon has gone",
        "ork: the daemon is back",
    ]


def test_a_forked_child_connects_for_itself(tmp_path, daemon):
    with Script(tmp_path, daemon.options) as script:
        first = script.embed()
        for how in ["fork", "here"]:
            (tmp_path / "states.npy").unlink()
            np.testing.assert_array_equal(script.embed(how), first)

    assert (script.report["calls"], script.messages) == (3, [])


@pytest.mark.slow
def test_a_daemon_that_stays_away_and_then_returns(tmp_path, daemon, wanted):
    with Script(tmp_path, daemon.options) as script:
        first = script.embed()
        daemon.kill()
        np.testing.assert_allclose(script.embed(), wanted, atol=1e-4)
        daemon.start()
        assert any(np.array_equal(script.embed(), first) for _ in range(1000))

    assert "graphs stay with ONNX Runtime until the daemon is back" in script.messages[1]
    assert daemon.products() == PRODUCTS
