"""A private daemon: an `ork-daemon --private` that this process owns.

The daemon stops when its standard input ends, so it cannot outlive a process that is killed.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import weakref
from pathlib import Path

from ._errors import DisconnectedError

_daemons: weakref.WeakSet[PrivateDaemon] = weakref.WeakSet()


class PrivateDaemon:
    """It stops when its last reference goes, or with this process."""

    def __init__(self, simulate: str | None, config: str | os.PathLike[str] | None) -> None:
        bundled = Path(__file__).with_name("ork-daemon")
        command = [str(bundled) if bundled.exists() else "ork-daemon", "--private"]
        command += [] if simulate is None else [f"--simulate={simulate}"]
        command += [] if config is None else [f"--config={os.fspath(config)}"]
        # A file, since nobody would empty a pipe once the daemon has started.
        with tempfile.TemporaryFile() as complaints:
            self._process = _start(command, complaints.fileno())
            self._stop = weakref.finalize(self, _stop, self._process)
            _daemons.add(self)
            assert self._process.stdout
            with self._process.stdout as announcement:
                line = announcement.readline()
            if not line:
                status = self._process.wait()
                complaints.seek(0)
                cause = complaints.read().decode(errors="replace").strip() or f"status {status}"
                raise DisconnectedError(f"cannot start a private daemon: {cause}")
        self.socket = Path(os.fsdecode(line[:-1]))
        self._stop.detach()
        self._stop = weakref.finalize(self, _stop, self._process, self.socket)

    def disown(self) -> None:
        """Leaves the daemon to the parent process. A forked child must not stop it, or hold it."""
        self._stop.detach()
        assert self._process.stdin
        self._process.stdin.close()
        # This finds that it is no child of ours, so that nothing waits for it or warns of it.
        self._process.poll()


def _start(command: list[str], stderr: int) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={name: value for name, value in os.environ.items() if name != "ORK_SOCKET"},
        )
    except OSError as error:
        raise DisconnectedError(f"cannot start a private daemon: {error}") from None


def _stop(process: subprocess.Popen[bytes], socket: Path | None = None) -> None:
    with process:
        process.terminate()
    if socket and process.returncode != 0:
        # It was killed, and could not do this itself.
        with contextlib.suppress(OSError):
            socket.unlink()
            socket.parent.rmdir()


def _disown_all() -> None:
    for daemon in list(_daemons):
        daemon.disown()


os.register_at_fork(after_in_child=_disown_all)
