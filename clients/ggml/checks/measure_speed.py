"""Times llama.cpp alone and under Ork, in turn, and checks that both computed the same logits.

Targets, on Qwen3-1.7B's shapes at each depth: with VNNI, 2.2 times in prompts and 1.4 in decoding;
without it, 1.4 and 1.25. Memory is at most 1.1 times llama.cpp's own, and loading 1.2 times.
"""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from comparison import assert_ran_whole, worst_error
from driver import Driver, Reply
from harness import Daemon, proportional_size

PROMPT_TOKENS, DECODED_TOKENS, SEQUENCES = 512, 32, 8
# Both sides round activations to 8 bits in every layer. A wrong operator gives 0.3 or more.
TOLERANCE = 0.1
MIB = 1 << 20


@dataclass(frozen=True)
class Pair:
    """llama.cpp alone and under Ork, and the daemon that serves the second."""

    drivers: list[Driver]
    daemon: Daemon


def read_bandwidth(threads: int) -> float:
    """The bytes a second that this many threads read from 2 GiB of memory, at best."""
    words = np.ones(1 << 28, np.uint64)
    with ThreadPoolExecutor(threads) as pool:

        def seconds() -> float:
            start = time.perf_counter()
            assert all(pool.map(np.max, np.array_split(words, 4 * threads)))
            return time.perf_counter() - start

        return words.nbytes / min(seconds() for _ in range(5))


def operator_seconds(daemon: Daemon) -> Counter[str]:
    return Counter({each["operator"]: each["seconds"] for each in daemon.status()["operators"]})


@dataclass(frozen=True)
class Benchmark:
    """`program` is `driver.c`, built with a llama.cpp that was compiled for this CPU."""

    program: Path
    model: Path
    threads: int
    rounds: int
    scratch: Path

    def speed(self, depths: list[int], state: Path) -> None:
        """Prompts and decoding after each number of tokens. `state` keeps the filled context."""
        deepest = max(depths)
        context = deepest + 2 * PROMPT_TOKENS
        if deepest and not state.exists():
            # Filling is not timed, so it may use every core.
            with Driver(self.program, self.model, ["--standalone"], context=context) as filler:
                filler.advance(1, deepest)
                filler.save(state)
        with self._pair(context=context) as pair:
            print(f"a plain read: {read_bandwidth(self.threads) / 1e9:.1f} GB/s")
            for driver in pair.drivers:
                if deepest:
                    driver.restore(state, deepest)
            for depth in sorted(depths, reverse=True):
                for name, steps, tokens in [("pp", 1, PROMPT_TOKENS), ("tg", DECODED_TOKENS, 1)]:
                    title = f"{name}{steps * tokens} after {depth}"
                    self._compare(title, pair, depth, steps, tokens, 1)

    def sequences(self) -> None:
        """Decoding several sequences at once, each after a short prompt."""
        depth = 64
        for name, unified in [("separate caches", False), ("one cache", True)]:
            with self._pair(context=SEQUENCES * 256, sequences=SEQUENCES, unified=unified) as pair:
                for driver in pair.drivers:
                    driver.advance(1, depth, SEQUENCES)
                title = f"{SEQUENCES} sequences, {name}"
                self._compare(title, pair, depth, DECODED_TOKENS, 1, SEQUENCES)

    def loading(self) -> None:
        """Seconds to the end of the first token, from a cached file and with a new daemon."""

        def seconds(daemon: Daemon | None) -> float:
            with self._driver(daemon, context=4096) as driver:
                return driver.load_seconds + driver.advance(1, 1).seconds

        seconds(None)
        alone, ork = [], []
        for _ in range(self.rounds):
            alone.append(seconds(None))
            with self._daemon() as daemon:
                ork.append(seconds(daemon))
        self._print("loading", "s", alone, ork, "the first token included")

    def memory(self) -> None:
        """PSS with a context of 4,096, after a prompt and some tokens."""

        def size(daemon: Daemon | None) -> tuple[float, float]:
            with self._driver(daemon, context=4096) as driver:
                driver.advance(1, PROMPT_TOKENS)
                driver.advance(4, 1)
                served = proportional_size(daemon.process.pid) if daemon else 0
                return proportional_size(driver.process.pid) / MIB, served / MIB

        alone, _ = size(None)
        with self._daemon() as daemon:
            client, served = size(daemon)
        self._print("memory", "MiB", [alone], [client + served], f"{served:.0f} in the daemon")

    def _compare(
        self, title: str, pair: Pair, depth: int, steps: int, tokens: int, sequences: int
    ) -> None:
        def run(driver: Driver) -> Reply:
            driver.rewind(depth)
            # The other side's threads spin for a while after its last batch.
            time.sleep(0.1)
            return driver.advance(steps, tokens, sequences)

        before = operator_seconds(pair.daemon)
        rounds = [[run(driver) for driver in pair.drivers] for _ in range(self.rounds)]
        spent, total = operator_seconds(pair.daemon) - before, sum(ork.seconds for _, ork in rounds)
        products, attention = spent["matmul"] / total, spent["attention"] / total
        error = max(worst_error(ork.rows, alone.rows) for alone, ork in rounds)
        count = steps * tokens * sequences
        alone, ork = ([count / each.seconds for each in side] for side in zip(*rounds, strict=True))
        shares = f"products {products:.1%}, attention {attention:.1%}"
        note = f"{shares}, the rest {1 - products - attention:.1%}; logits differ by {error:.3f}"
        self._print(title, "tokens/s", alone, ork, note)
        assert error < TOLERANCE

    def _print(
        self, title: str, unit: str, alone: list[float], ork: list[float], note: str
    ) -> None:
        def summary(values: list[float]) -> str:
            spread = f" ({min(values):.5g}-{max(values):.5g})" if len(values) > 1 else ""
            return f"{median(values):.5g}{spread}"

        print(
            f"{self.model.stem} -t {self.threads}, {title}: {median(ork) / median(alone):.2f}x;"
            f" {summary(ork)} {unit} with Ork, {summary(alone)} alone; {note}",
            flush=True,
        )

    def _daemon(self) -> Daemon:
        return Daemon(self.scratch, f"cpu.threads = {self.threads}")

    @contextmanager
    def _driver(self, daemon: Daemon | None, **settings: int) -> Iterator[Driver]:
        options = daemon.options if daemon else None
        with Driver(self.program, self.model, options, threads=self.threads, **settings) as driver:
            yield driver
        if daemon:
            assert_ran_whole(driver)

    @contextmanager
    def _pair(self, **settings: int) -> Iterator[Pair]:
        """Each side has run a token, and so touched every weight."""
        with (
            self._daemon() as daemon,
            self._driver(None, **settings) as alone,
            self._driver(daemon, **settings) as ork,
        ):
            for driver in [alone, ork]:
                driver.advance(1, 1)
                driver.clear()
            yield Pair([alone, ork], daemon)
