"""The tests start the daemon that ORK_DAEMON names, by default the installed package's own."""

import tempfile
from pathlib import Path

import pytest

import ork
from processes import running_daemon


@pytest.fixture(scope="session")
def socket():
    with tempfile.TemporaryDirectory() as folder, running_daemon(Path(folder, "ork.sock")):
        yield Path(folder, "ork.sock")


@pytest.fixture
def folder():
    """pytest's own temporary paths can be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def own_daemon(folder):
    with running_daemon(folder / "ork.sock") as process:
        yield process, folder / "ork.sock"


@pytest.fixture
def client(socket):
    with ork.connect(socket) as client:
        yield client
