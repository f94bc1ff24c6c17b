"""The commands `ork-client` and `ork-daemon`, which hand over to the programs in the package.

`ork-client` finds its plug-ins beside itself, so it stays in the package. This module is outside
it, so that a command does not wait for numpy to be imported.
"""

import os
import signal
import sys
from typing import NoReturn


def client() -> NoReturn:
    _execute("ork-client")


def daemon() -> NoReturn:
    _execute("ork-daemon")


def _execute(name: str) -> NoReturn:
    # Python ignores these, which a program and all that it starts would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(os.path.join(os.path.dirname(__file__), "ork", name), [name, *sys.argv[1:]])
