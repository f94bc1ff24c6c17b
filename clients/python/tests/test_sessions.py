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
from processes import fork


def test_no_daemon(tmp_path):
    with pytest.raises(ork.DisconnectedError, match="absent"):
        ork.connect(tmp_path / "absent")


def test_the_socket_comes_from_the_environment(socket, monkeypatch):
    monkeypatch.setenv("ORK_SOCKET", str(socket))
    assert os.getpid() in [client["pid"] for client in ork.connect().status()["clients"]]


def test_a_name_and_a_priority_reach_the_daemon_and_the_next_session(own_daemon):
    client = ork.connect(own_daemon[1], name="indexer", priority="batch")
    sessions = client.reconnect().status()["clients"]
    assert [(it["name"], it["priority"]) for it in sessions] == [("indexer", "batch")] * 2
    with pytest.raises(ork.InvalidError, match="urgent"):
        ork.connect(own_daemon[1], priority="urgent")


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
    stop(process)
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(w.matmul, [3.0])
        calling.wait()
        time.sleep(0.1)
        # A call that held the GIL would wait for the daemon for ever, and we would not get here.
        w.close()
        assert not y.done()
        process.send_signal(signal.SIGCONT)
    assert y.result().tolist() == [6]


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def test_a_forked_child_cannot_spoil_its_parents_products(client, socket):
    w = client.load(np.ones((256, 256), np.int8))
    x = np.ones((64, 256), np.int8)
    w.matmul(x)

    def child():
        for _ in range(20_000):
            with pytest.raises(ork.DisconnectedError, match="parent process"):
                w.matmul(2 * x)
        assert ork.connect(socket).load([[2]]).matmul([3]).tolist() == [6]

    child_passed = fork(child)
    assert all((w.matmul(x) == 256).all() for _ in range(2000))
    assert child_passed()


def test_a_child_forked_during_a_call_can_drop_its_weights(own_daemon):
    process, socket = own_daemon
    client = ork.connect(socket)
    w, other = client.load([[2]]), client.load([[3]])
    stop(process)
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(w.matmul, [5])
        time.sleep(0.2)
        child_passed = fork(other.close)()
        process.send_signal(signal.SIGCONT)
    assert child_passed
    assert (y.result().item(), other.matmul([5]).item()) == (10, 15)


@pytest.mark.parametrize("call", ["matmul", "connect"])
def test_ctrl_c_ends_the_wait_for_a_stopped_daemon(own_daemon, call):
    process, socket = own_daemon
    w = ork.connect(socket).load([[2]])
    wait = (lambda: w.matmul([1])) if call == "matmul" else (lambda: ork.connect(socket))
    stop(process)
    # A call that ignored the signal would otherwise wait for ever.
    rescue = threading.Timer(8, process.send_signal, [signal.SIGCONT])
    rescue.start()
    for _ in range(2):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            wait()
    assert rescue.is_alive()
    rescue.cancel()
    process.send_signal(signal.SIGCONT)
    assert w.matmul([4]).tolist() == [8]


def test_ctrl_c_ends_the_wait_of_close(own_daemon):
    process, socket = own_daemon
    w = ork.connect(socket).load([[2]])
    stop(process)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        w.close()


def test_a_handler_that_raises_nothing_runs_during_a_call_and_may_close_a_weight(own_daemon):
    process, socket = own_daemon
    client = ork.connect(socket)
    w, other = client.load([[2]]), client.load([[3]])

    def handler(*_):
        other.close()
        process.send_signal(signal.SIGCONT)

    previous = signal.signal(signal.SIGUSR1, handler)
    stop(process)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    assert w.matmul([4]).tolist() == [8]
    signal.signal(signal.SIGUSR1, previous)
    assert client.status()["clients"][0]["weight_bytes"] == 1


def test_the_constants_match_the_header():
    header = (Path(__file__).parents[2] / "c/include/ork.h").read_text()
    ours = {f"BACKEND_{name}": flag for name, flag in _native.BACKEND_FLAGS.items() if flag}
    ours["PRECISION_HIGH"] = _native.PRECISION_FLAGS["high"]
    ours |= {f"ERROR_{kind.__name__[:-5]}": code for code, kind in _native._ERRORS.items()}
    theirs = {name: int(value, 0) for name, value in re.findall(r"define ORK_(\w+) (\w+)", header)}
    assert {name.upper(): value for name, value in ours.items()}.items() <= theirs.items()
