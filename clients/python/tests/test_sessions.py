import copy
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ork
from ork import _native


def test_no_daemon(tmp_path):
    with pytest.raises(ork.DisconnectedError, match="absent"):
        ork.connect(tmp_path / "absent")


def test_the_socket_comes_from_the_environment(socket, monkeypatch):
    monkeypatch.setenv("ORK_SOCKET", str(socket))
    assert os.getpid() in [client["pid"] for client in ork.connect().status()["clients"]]


def test_limits_and_declines_have_their_own_exceptions(client):
    with pytest.raises(ork.LimitError):
        client.load_blocks(b"", "f32", (1 << 24, 1 << 20))
    if client.status()["backends"][0]["state"] == "ready":
        pytest.skip("this machine has an NPU")
    with pytest.raises(ork.DeclinedError, match=r"(?i)npu"):
        client.load([[1.0]]).matmul([1.0], backend="npu")


def test_closing_a_weight_releases_it(own_daemon):
    client = ork.connect(own_daemon[1])
    with client.load(np.ones((64, 64))) as w:
        assert client.status()["clients"][0]["weight_bytes"] > 0
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.deepcopy(w)
    assert client.status()["clients"][0]["weight_bytes"] == 0
    with pytest.raises(ork.InvalidError, match="weight is closed"):
        w.matmul(np.ones(64))


def test_a_daemon_that_dies_is_an_exception(own_daemon):
    process, socket = own_daemon
    w = ork.connect(socket).load([[1.0]])
    process.kill()
    process.wait()
    with pytest.raises(ork.DisconnectedError):
        w.matmul([1.0])


def test_threads_share_a_weight(client):
    w = client.load([[1, 2]])
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda value: w.matmul([value, 1]).item(), range(100))
    assert list(results) == list(range(2, 102))


def test_other_threads_run_and_may_close_the_weight_during_a_call(own_daemon, monkeypatch):
    process, socket = own_daemon
    w, calling, matmul = ork.connect(socket).load([[2.0]]), threading.Event(), _native.matmul
    monkeypatch.setattr(_native, "matmul", lambda *args: (calling.set(), matmul(*args)))
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(w.matmul, [3.0])
        calling.wait()
        time.sleep(0.1)
        # A call that held the GIL would wait for the daemon for ever, and we would not get here.
        w.close()
        assert not y.done()
        process.send_signal(signal.SIGCONT)
    assert y.result().tolist() == [6]


def test_the_constants_match_the_header():
    header = (Path(__file__).parents[2] / "c/include/ork.h").read_text()
    ours = {f"BACKEND_{name}": flag for name, flag in _native.BACKEND_FLAGS.items() if flag}
    ours["PRECISION_HIGH"] = _native.PRECISION_FLAGS["high"]
    ours |= {f"ERROR_{kind.__name__[:-5]}": code for code, kind in _native._ERRORS.items()}
    theirs = {name: int(value, 0) for name, value in re.findall(r"define ORK_(\w+) (\w+)", header)}
    assert {name.upper(): value for name, value in ours.items()}.items() <= theirs.items()
