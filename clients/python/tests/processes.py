"""Starting the processes that tests need."""

import contextlib
import os
import signal
import subprocess
import time
import warnings
from pathlib import Path

import ork

DAEMON = os.environ.get("ORK_DAEMON", Path(ork.__file__).with_name("ork-daemon"))


@contextlib.contextmanager
def running_daemon(socket):
    socket.unlink(missing_ok=True)
    with subprocess.Popen([DAEMON, "--config", os.devnull, "--socket", socket]) as process:
        try:
            wait_until(lambda: process.poll() is not None or socket.exists())
            assert process.poll() is None, "the daemon did not start"
            yield process
        finally:
            process.kill()


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def fork(work):
    """Runs `work` in a child, and returns a function that checks how it ended."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        signal.alarm(30)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return lambda: os.waitpid(pid, 0)[1] == 0
