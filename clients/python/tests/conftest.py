"""The tests start the daemon that ORK_DAEMON names, by default the release build."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import ork

DAEMON = os.environ.get("ORK_DAEMON", Path(__file__).parents[3] / "target/release/ork-daemon")


@contextlib.contextmanager
def running_daemon():
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "ork.sock")
        with subprocess.Popen([DAEMON, "--config", os.devnull, "--socket", socket]) as process:
            try:
                while not socket.exists():
                    assert process.poll() is None, "the daemon did not start"
                    time.sleep(0.01)
                yield process, socket
            finally:
                process.kill()


@pytest.fixture(scope="session")
def socket():
    with running_daemon() as (_, socket):
        yield socket


@pytest.fixture
def own_daemon():
    with running_daemon() as daemon:
        yield daemon


@pytest.fixture
def client(socket):
    with ork.connect(socket) as client:
        yield client
