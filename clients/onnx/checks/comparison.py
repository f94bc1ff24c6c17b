"""Runs a model in this process with and without Ork, and tells who computed what."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import support
from builder import Array
from harness import Daemon

Feeds = dict[str, Array]


@dataclass(frozen=True)
class Work:
    """One run's results, the daemon's calls and products, and the nodes left to ONNX Runtime."""

    results: list[Array]
    calls: int
    products: int
    declined: dict[str, int]


def options() -> Any:
    result = onnxruntime.SessionOptions()
    result.intra_op_num_threads = 2
    result.add_session_config_entry("session.force_spinning_stop", "1")
    # In 1.23 it fails on two Reshapes in a row, with or without Ork.
    result.add_session_config_entry("optimization.disable_specified_optimizers", "ReshapeFusion")
    return result


def plain_session(model: bytes | Path) -> Any:
    return onnxruntime.InferenceSession(model, options(), ["CPUExecutionProvider"])


def assert_close(got: Array, wanted: Array, share: float) -> None:
    """Floats must be within a share of the size of the wanted ones, and integers must be equal."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind == "f":
        assert np.linalg.norm(got - wanted) <= share * np.linalg.norm(wanted)
    else:
        np.testing.assert_array_equal(got, wanted)


class Bench:
    """`tally` is the file in which the plug-in counts."""

    def __init__(self, daemon: Daemon, tally: Path) -> None:
        self.daemon, self.tally = daemon, tally

    def session(self, model: bytes | Path, **given: str) -> Any:
        settings = {"precision": "high", "claim": "all", **given}
        return support.ork_session(model, options(), **settings)

    def run(self, session: Any, feeds: Feeds) -> Work:
        before = self._counts()
        results = session.run(None, feeds)
        counts = self._counts() - before
        declined = {key: count for (field, key), count in counts.items() if field == "declined"}
        return Work(results, counts["calls", ""], counts["ops", "cpu"], declined)

    def compare(
        self, model: bytes | Path, *runs: Feeds, share: float = 1e-5, **given: str
    ) -> list[Work]:
        """Checks each run of one session against ONNX Runtime's CPU provider."""
        session, plain = self.session(model, **given), plain_session(model)
        works = [self.run(session, feeds) for feeds in runs]
        for work, feeds in zip(works, runs, strict=True):
            for got, wanted in zip(work.results, plain.run(None, feeds), strict=True):
                assert_close(got, wanted, share)
        return works

    def operators(self) -> Counter[str]:
        """How many nodes of each of its own operators the daemon has run."""
        return Counter({it["operator"]: it["calls"] for it in self.daemon.status()["operators"]})

    def _counts(self) -> Counter[tuple[str, str]]:
        counts: Counter[tuple[str, str]] = Counter()
        for line in self.tally.read_text().splitlines():
            count, field, key = line.split(" ", 2)
            counts[field, key] += int(count)
        return counts
