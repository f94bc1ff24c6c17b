"""LLAMA_CPP_BUILDS lists the `bin` folders of the builds to test, oldest first, as PATH does."""

import os
from pathlib import Path

import pytest

import models
from harness import Daemon, execute

BUILDS = [Path(folder) for folder in os.environ["LLAMA_CPP_BUILDS"].split(os.pathsep)]


@pytest.fixture(params=BUILDS, ids=lambda folder: folder.parent.name)
def each_build(request):
    return request.param


@pytest.fixture(scope="session")
def build():
    return BUILDS[-1]


@pytest.fixture(scope="session")
def make_model(build, tmp_path_factory):
    def make(write, quantisation=None):
        f16 = tmp_path_factory.mktemp("model") / "F16.gguf"
        write(f16)
        if quantisation is None:
            return f16
        quantised = f16.with_stem(quantisation)
        execute([build / "llama-quantize", f16, quantised, quantisation, 1])
        f16.unlink()
        return quantised

    return make


@pytest.fixture(scope="session")
def smollm2(make_model):
    return make_model(models.smollm2, "Q8_0")


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path) as running:
        yield running
