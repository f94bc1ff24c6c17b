"""Compares the rows that a model gives under Ork with those that llama.cpp gives alone.

llama.cpp rounds activations to 8 bits for quantised weights, and sums attention in F16, which
would hide small mistakes. So the reference is its result for the same weights as F32, with EXACT.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from driver import Driver, Rows
from families import Family

EXACT = {"flash_attention": False, "cache": GGMLQuantizationType.F32}
# The worst row's error at `--precision high`. An F16 cache alone causes about half of it.
TOLERANCE = 2e-3
# How much more than llama.cpp's own error Ork's may be, where both round to 8 bits or fewer.
ROUNDING_RATIO = 1.25
PROMPT_TOKENS, SINGLE_TOKENS = 40, 4


def over(*chosen: Family) -> pytest.MarkDecorator:
    """Runs a test once for each `family`."""
    return pytest.mark.parametrize("family", chosen, ids=lambda family: family.__name__)


def tokens(count: int, seed: int = 0) -> list[int]:
    """Tokens that every generated model has."""
    return [int(token) for token in np.random.default_rng(seed).integers(3, 259, count)]


def errors(rows: Rows, reference: Rows) -> NDArray[np.float32]:
    """The relative RMS error of each row."""
    assert rows.shape == reference.shape and rows.size > 0
    ratios = np.linalg.norm(rows - reference, axis=1) / np.linalg.norm(reference, axis=1)
    return np.asarray(ratios, np.float32)


def worst_error(rows: Rows, reference: Rows) -> float:
    return float(errors(rows, reference).max())


def median_error(rows: Rows, reference: Rows) -> float:
    """Rounding can make a router choose another expert for a few tokens, which this ignores."""
    return float(np.median(errors(rows, reference)))


def decode_singly(driver: Driver, sequences: int = 1) -> Rows:
    steps = [tokens(sequences, seed=1000 + step) for step in range(SINGLE_TOKENS)]
    return np.concatenate([driver.decode(*([token] for token in step)) for step in steps])


def decode_both_ways(driver: Driver, sequences: int = 1, prompt: int = PROMPT_TOKENS) -> Rows:
    """The logits of a prompt, and then of some tokens that are decoded one at a time."""
    prompts = [tokens(prompt, seed) for seed in range(sequences)]
    return np.concatenate([driver.decode(*prompts), decode_singly(driver, sequences)])


def exact_logits(load: Callable[..., Driver], model: Path) -> Rows:
    """What `decode_both_ways` should give for an F32 model."""
    with load(model, **EXACT) as driver:
        return decode_both_ways(driver)


def assert_ran_whole(driver: Driver) -> None:
    """Each graph of a driver that has ended was one call, and left nothing to ggml."""
    report = driver.outcome.report
    assert driver.outcome.messages == []
    assert (report["calls"], report["declined"]) == (driver.graphs, {}), report
