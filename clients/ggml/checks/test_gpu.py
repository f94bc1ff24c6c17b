"""Whole models in a Vulkan device's own memory, on whatever device the machine has."""

import pytest

import families
from comparison import EXACT, TOLERANCE, median_error, over, worst_error
from families import FAMILIES
from harness import Daemon
from test_families import run, run_and_report, usual_file

# Prompts round both operands of every product to f16.
F16_TOLERANCE = 4e-3
# No shader has their recurrences, so each of those splits the graph.
SPLIT = [families.qwen35, families.lfm2, families.mamba2]


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """The options of `ork-client run`. llama.cpp's own Vulkan backend is kept off the device."""
    # Under validation, lavapipe can take minutes to compile a graph's shaders in its first job.
    daemon = Daemon(tmp_path_factory.mktemp("gpu"), "vulkan.timeout_ms = 60000", quiet=False)
    with daemon, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VK_DRIVER_FILES", "/dev/null")
        yield [*daemon.options, "--backend", "vulkan"]


def compare(load, files, family, options, **settings):
    model = usual_file(files, family)
    exact = run(load, family, files.dequantised(model), **settings | EXACT)
    rows, report = run_and_report(load, family, model, options, **settings)

    assert report["ops"]["cpu"] == 0
    assert (report["offloaded_steps"] < report["steps"]) == (family in SPLIT), report
    return rows, exact, report


@over(*FAMILIES)
def test_a_family_stays_on_the_device(load, files, gpu, family):
    rows, exact, report = compare(load, files, family, gpu)

    assert median_error(rows, exact) < F16_TOLERANCE
    assert ("vulkan-attention" in report["tactics"]) == (family is not families.mamba2)


@over(families.qwen3, families.qwen3moe)
def test_high_precision(load, files, gpu, family):
    rows, exact, report = compare(load, files, family, [*gpu, "--precision", "high"])

    assert worst_error(rows, exact) < TOLERANCE
    assert "coopmat" not in report["tactics"]


@pytest.mark.parametrize(
    "settings",
    [{"flash_attention": False}, {"sequences": 3, "context": 768}, {"prompt": 300, "batch": 128}],
    ids=lambda settings: next(iter(settings)),
)
def test_other_ways_to_use_the_cache(load, files, gpu, settings):
    rows, exact, _ = compare(load, files, families.qwen3, gpu, **settings)

    assert worst_error(rows, exact) < F16_TOLERANCE
