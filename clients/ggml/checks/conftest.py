"""LLAMA_CPP_BUILDS lists the `bin` folders of the builds to test, oldest first, as PATH does."""

import os
from functools import cache, partial
from pathlib import Path

import pytest

pytest.register_assert_rewrite("comparison")

import models  # noqa: E402
from driver import Driver  # noqa: E402
from harness import Daemon, compile_against  # noqa: E402
from model_files import ModelFiles  # noqa: E402

BUILDS = [Path(folder) for folder in os.environ["LLAMA_CPP_BUILDS"].split(os.pathsep)]


@pytest.fixture(params=BUILDS, ids=lambda folder: folder.parent.name)
def each_build(request):
    return request.param


@pytest.fixture(scope="session")
def build():
    return BUILDS[-1]


@pytest.fixture(scope="session")
def driver_for(tmp_path_factory):
    @cache
    def compile_for(build):
        program = compile_against(build.parent, "driver", tmp_path_factory.mktemp("driver"))
        return partial(Driver, program)

    return compile_for


@pytest.fixture
def load(driver_for, build):
    """Makes a `Driver` of the newest build."""
    return driver_for(build)


@pytest.fixture
def each_load(driver_for, each_build):
    return driver_for(each_build)


@pytest.fixture(scope="session")
def files(build, tmp_path_factory):
    return ModelFiles(tmp_path_factory.mktemp("models"), build)


@pytest.fixture(scope="session")
def smollm2(files):
    original = files.folder / "smollm2.gguf"
    models.smollm2(original)
    quantised = files.convert(original, "Q8_0")
    original.unlink()
    return quantised


@pytest.fixture
def daemon(tmp_path):
    """A daemon for one test, which may restart it or read its counts."""
    with Daemon(tmp_path) as running:
        yield running


@pytest.fixture(scope="session")
def ork(tmp_path_factory):
    """The options of `ork-client run` for a daemon that many tests share."""
    with Daemon(tmp_path_factory.mktemp("daemon")) as running:
        yield running.options


@pytest.fixture(scope="session")
def precise(ork):
    return [*ork, "--precision", "high"]


@pytest.fixture(scope="session")
def on_npu(tmp_path_factory):
    """The options for a shared daemon's simulated NPU."""
    with Daemon(tmp_path_factory.mktemp("npu"), flags=["--simulate", "rk3588"]) as running:
        yield [*running.options, "--backend", "npu"]
