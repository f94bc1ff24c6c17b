import os

import pytest

pytest.register_assert_rewrite("comparison")

import support  # noqa: E402, F401
from comparison import Bench  # noqa: E402
from harness import Daemon  # noqa: E402


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    """The plug-in reads its environment once, so the tests in this process share a daemon."""
    folder = tmp_path_factory.mktemp("bench")
    with Daemon(folder, "vulkan.enabled = false") as daemon:
        tally = folder / "tally"
        tally.touch()
        os.environ.update(ORK_SOCKET=str(daemon.socket), ORK_TALLY=str(tally))
        yield Bench(daemon, tally)


@pytest.fixture
def daemon(tmp_path):
    """A daemon for one test, which may restart it."""
    with Daemon(tmp_path, "vulkan.enabled = false") as running:
        yield running


def pytest_report_header():
    import onnxruntime

    return f"ONNX Runtime {onnxruntime.__version__}"
