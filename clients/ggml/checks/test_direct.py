"""A program that calls the backend with no scheduler and no model file, as the RPC server does."""

import json
import math
import subprocess
from contextlib import contextmanager

import pytest

from harness import CLIENT, Daemon, compile_against, plugin_messages, proportional_size

WEIGHT_BYTES = 16 << 20
TOLERANCE = 1e-4
LITTLE_MEMORY = f"limits.memory = {2 * WEIGHT_BYTES}"


@pytest.fixture(scope="module")
def program(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("direct")
    return compile_against(build.parent, "direct", folder, libraries=["m"])


class Direct:
    def __init__(self, process):
        self.process = process

    def step(self, name):
        print(name, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def size(self):
        return proportional_size(self.process.pid)


@contextmanager
def running(program, daemon, folder):
    report, pipe = folder / "report.json", subprocess.PIPE
    command = [CLIENT, "run", *daemon.options, "--report", report, "--", program, folder / "file"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        yield (direct := Direct(process))
        direct.messages = plugin_messages(process.communicate(timeout=60)[1])
    direct.report = json.loads(report.read_text())


def test_a_weight_is_packed_until_it_changes_and_ggml_does_what_ork_lacks(
    program, daemon, tmp_path
):
    with running(program, daemon, tmp_path) as direct:
        assert direct.step("multiply") < TOLERANCE
        daemon.restart()
        assert direct.step("multiply") < TOLERANCE
        direct.step("change")
        assert direct.step("multiply") < TOLERANCE

    report = direct.report
    assert (report["calls"], report["ops"]["cpu"], report["declined"]) == (3, 4, {"SIN": 3})


def test_large_weights_are_held_once_and_can_be_read_back(program, tmp_path):
    with Daemon(tmp_path, LITTLE_MEMORY) as daemon, running(program, daemon, tmp_path) as direct:
        assert direct.step("read") == 0
        with_copy = direct.size()
        assert direct.step("multiply") < TOLERANCE
        assert with_copy - direct.size() > 0.75 * WEIGHT_BYTES
        assert direct.step("read") == 0


def test_a_forked_child_gets_the_weights_that_only_the_daemon_had(program, tmp_path):
    with Daemon(tmp_path, LITTLE_MEMORY) as daemon, running(program, daemon, tmp_path) as direct:
        for step in ["multiply", "fork", "multiply"]:
            assert direct.step(step) < TOLERANCE

    assert direct.report["calls"] == 3


def test_losing_the_only_copy_is_an_error(program, tmp_path):
    with Daemon(tmp_path, LITTLE_MEMORY) as daemon, running(program, daemon, tmp_path) as direct:
        assert direct.step("multiply") < TOLERANCE
        daemon.restart()
        assert math.isnan(direct.step("multiply"))

    assert "the daemon had the only copy" in direct.messages[-1]


def test_a_weight_that_has_lost_all_but_one_row_stays_an_error(program, tmp_path):
    with Daemon(tmp_path, LITTLE_MEMORY) as daemon, running(program, daemon, tmp_path) as direct:
        assert direct.step("multiply") < TOLERANCE
        daemon.restart()
        direct.step("patch")
        assert all(math.isnan(direct.step("multiply")) for _ in range(2))
        direct.step("change")
        assert direct.step("multiply") < TOLERANCE


def test_a_weight_is_loaded_again_from_a_file_that_has_changed(program, daemon, tmp_path):
    with running(program, daemon, tmp_path) as direct:
        for step in ["load", "load", "patch"]:
            direct.step(step)
            assert direct.step("multiply") < TOLERANCE


def test_a_files_small_matrices_outlast_the_daemon_too(program, tmp_path):
    with Daemon(tmp_path, LITTLE_MEMORY) as daemon, running(program, daemon, tmp_path) as direct:
        direct.step("load")
        assert direct.step("multiply") < TOLERANCE
        daemon.restart()
        assert direct.step("multiply") < TOLERANCE


def test_an_input_from_a_file_is_not_taken_for_a_weight(program, daemon, tmp_path):
    with running(program, daemon, tmp_path) as direct:
        direct.step("input")
        assert direct.step("multiply") < TOLERANCE
        direct.step("load")
        assert direct.step("multiply") < TOLERANCE
