import pytest
import torch

from ork.torch import _notices

pytest.register_assert_rewrite("checks")


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    # GNU's OpenMP hangs in a forked child once the parent has used its threads.
    torch.set_num_threads(1)
    _notices._said.clear()
