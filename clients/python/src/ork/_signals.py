"""Running Python's signal handlers while libork waits for the daemon.

Python runs a handler only between bytecodes of the main thread, so Ctrl-C would do nothing during
a call. libork therefore calls back while it waits. The callback cannot be a plain function: a
pending handler would raise on entry, before any `try`, and ctypes would discard the exception. A
generator that is suspended inside its `try` has no such gap.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Check = ctypes.CFUNCTYPE(ctypes.c_int)


class SignalCheck:
    """The main thread's interrupt check."""

    def __init__(self, install: Callable[[object], None]) -> None:
        self._install = install
        self._thread: int | None = None
        self._raised: BaseException | None = None
        self._callback: object = None
        self._is_closing = False

    def before_call(self) -> None:
        # In a forked child, another thread may have become the main one.
        thread = threading.get_ident()
        if thread != self._thread and thread == threading.main_thread().ident:
            answers = self._answers()
            next(answers)
            self._callback = Check(answers.__next__)
            self._install(self._callback)
            self._thread = thread

    def after_call(self) -> None:
        """Raises what a handler raised during the call."""
        if self._raised is not None and threading.get_ident() == self._thread:
            raised, self._raised, self._thread = self._raised, None, None
            raise raised

    def after_finaliser(self) -> None:
        if not self._is_closing:
            self.after_call()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Python discards what a finaliser raises, so this raises it after the block instead."""
        self._is_closing = True
        try:
            yield
        finally:
            self._is_closing = False
        self.after_call()

    def _answers(self) -> Iterator[int]:
        try:
            while True:
                yield 0
                ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            raise
        except BaseException as raised:
            self._raised = raised
        while True:
            yield 1
