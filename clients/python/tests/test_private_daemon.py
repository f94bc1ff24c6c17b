import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ork
from processes import fork, wait_until


def daemon_pid(client):
    return client._handle.daemon._process.pid


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


def test_it_lasts_until_the_client_and_its_weights_are_closed(monkeypatch):
    monkeypatch.setenv("ORK_SOCKET", "/nowhere")
    with ork.connect(standalone=True) as client:
        w, pid = client.load([[2]]), daemon_pid(client)
    assert w.matmul([3]).tolist() == [6]
    w.close()
    assert not is_running(pid)
    assert not client.socket.parent.exists()


def test_it_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(ork.connect, standalone=True).result()
    assert ork.connect(client.socket).load([[2]]).matmul([3]).tolist() == [6]


def test_a_forked_child_can_use_it_and_cannot_stop_it():
    client = ork.connect(standalone=True)

    def child():
        assert client.reconnect().load([[2]]).matmul([3]).tolist() == [6]
        client.close()

    assert fork(child)()
    assert client.reconnect().load([[2]]).matmul([4]).tolist() == [8]


def test_it_takes_a_simulated_board_and_a_configuration(tmp_path):
    (tmp_path / "ork.toml").write_text("[cpu]\nthreads = 1\n")
    client = ork.connect(simulate="rk3588", config=tmp_path / "ork.toml")
    w = client.load(np.ones((32, 64), np.int8))
    assert (w.matmul(np.ones((4, 64), np.int8), backend="npu") == 64).all()
    status = client.status()
    assert (status["threads"], status["backends"][0]["simulated"]) == (1, True)


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"simulate": "rk9"}, ork.DisconnectedError, "rk3588-rocket"),
        ({"config": "absent.toml"}, ork.DisconnectedError, "absent.toml"),
        ({"socket": "ork.sock", "standalone": True}, ork.InvalidError, "names a running daemon"),
    ],
)
def test_a_failure_to_start_names_the_cause(options, kind, cause):
    with pytest.raises(kind, match=cause):
        ork.connect(**options)


def test_one_that_was_killed_leaves_no_socket():
    with ork.connect(standalone=True) as client:
        os.kill(daemon_pid(client), signal.SIGKILL)
    assert not client.socket.parent.exists()


# The forked child lives until standard input ends, and so longer than the owner.
OWNER = """
import os, sys, time, ork
w = ork.connect(standalone=True).load([[2]])
if (child := os.fork()) == 0:
    sys.stdin.read()
    sys.exit()
os.setpgid(child, child)
try:
    print(w._handle.daemon._process.pid, flush=True)
    time.sleep(30)
except KeyboardInterrupt:
    # Time for the daemon to stop, if it had the signal too.
    time.sleep(0.2)
    print(w.matmul([3]).item(), flush=True)
"""


@pytest.mark.parametrize(
    ("number", "printed"), [(signal.SIGKILL, b""), (signal.SIGINT, b"6\n")], ids=["kill", "ctrl-c"]
)
def test_it_ends_with_its_owner_and_not_before(folder, number, printed):
    with subprocess.Popen(
        [sys.executable, "-c", OWNER],
        env=os.environ | {"TMPDIR": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as owner:
        pid = int(owner.stdout.readline())
        assert list(folder.glob("*/ork.sock"))
        os.killpg(owner.pid, number)
        owner.wait()
        wait_until(lambda: not is_running(pid))
        assert list(folder.iterdir()) == []
        assert owner.communicate()[0] == printed
