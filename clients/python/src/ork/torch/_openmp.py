"""Taking PyTorch's idle threads off the cores while the daemon needs them.

After each operation OpenMP's workers spin, for milliseconds in the GNU runtime of PyPI's builds.
The variables that shorten this are read before Ork is imported, but OpenMP 5 can pause the workers.
"""

import ctypes
import os

import torch

_SOFT = 1
# A library's handle also finds the functions of those that it needs.
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
_PROCESS = os.getpid()


def pause_workers() -> None:
    """The next parallel operation starts them again."""
    # In a forked child, GNU's runtime would wait for ever for the parent's workers.
    if _pause and torch.get_num_threads() > 1 and os.getpid() == _PROCESS:
        _pause(_SOFT)
