"""CI's PyTorch has GNU's OpenMP, whose paused workers end. LLVM's only sleep."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import ork
from checks import assert_close, routes
from ork.torch import _openmp
from processes import fork, wait_until


@pytest.fixture
def large_layer(client):
    """Its product is large, and its result is too small for PyTorch to start a thread."""
    layer, x = nn.Linear(4096, 1024), torch.randn(4096)
    expected = layer(x)
    ork.torch.accelerate(layer, client)
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()

    def check():
        assert_close(layer(x), expected)
        assert routes(layer) == {"cpu"}

    yield check
    _openmp.pause_workers()


def test_idle_workers_leave_the_cores_to_a_large_product(large_layer):
    if "libgomp" not in Path("/proc/self/maps").read_text():
        pytest.skip("this PyTorch does not use GNU's OpenMP")
    before = set(os.listdir("/proc/self/task"))
    large_layer()
    wait_until(lambda: before - set(os.listdir("/proc/self/task")))


def test_a_forked_child_does_not_wait_for_its_parents_workers(large_layer):
    assert fork(large_layer)()
