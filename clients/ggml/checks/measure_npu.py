"""Runs a model on a simulated NPU, for its modelled time on an RK3588 and the host's real time."""

import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison import worst_error
from driver import Driver, Rows
from harness import Daemon, Words, execute
from measure_speed import TOLERANCE

BATCH, DECODED_TOKENS = 512, 4


@dataclass(frozen=True)
class Simulation:
    """`program` is `driver.c`, and `board` what the daemon's `--simulate` gets."""

    program: Path
    model: Path
    board: str
    scratch: Path

    def timeline(self, prompts: list[int]) -> None:
        """Each prompt and then decoding, with Ork's own choice of backends and on its CPU alone."""
        with Daemon(self.scratch, flags=["--simulate", self.board]) as daemon:
            # Copies are made in the background, unless the NPU is named.
            self._run([*daemon.options, "--backend", "npu"], 1)
            for prompt in prompts:
                expected, on_cpu = self._run([*daemon.options, "--backend", "cpu"], prompt)
                rows, report = self._run(daemon.options, prompt)
                assert worst_error(rows, expected) < TOLERANCE
                print(f"{report['tactics']}, {report['redone_rows']} rows redone")
                batch = str(min(prompt, BATCH))
                for title, key, tokens in [
                    (f"pp{prompt}", batch, prompt),
                    ("tg", "1", DECODED_TOKENS),
                ]:
                    print(f"{title}, modelled: {describe(report['modelled'][key], tokens)}")
                    print(f"  on the CPU alone: {describe(on_cpu['modelled'][key], tokens)}")

    def host_time(self, prompts: list[int]) -> None:
        """The CPU time of llama.cpp and the daemon, each on one thread so that none spins."""
        with Daemon(self.scratch, "cpu.threads = 1", ["--simulate", self.board]) as daemon:
            ork = [*daemon.options, "--backend", "npu"]
            with Driver(self.program, self.model, ork, context=max(prompts), threads=1) as driver:
                driver.advance(1, BATCH)
                launcher = driver.process.pid
                children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
                for prompt in prompts:
                    driver.clear()
                    with self._profile([daemon.process.pid, *map(int, children)]) as samples:
                        advance(driver, prompt)
                    print(f"pp{prompt}: {samples.total()} ms of CPU time, without the simulator")
                    for function, own in samples.most_common(12):
                        print(f"  {own / samples.total():4.0%} {function}")

    @contextmanager
    def _profile(self, processes: list[int]) -> Iterator[Counter[str]]:
        """Milliseconds in each function. The thread that submits jobs runs the simulator."""
        data, samples = self.scratch / "perf.data", Counter[str]()
        command = ["perf", "record", "-q", "-e", "cpu-clock", "-c", "1000000", "-o", str(data)]
        with subprocess.Popen([*command, "-p", ",".join(map(str, processes))]) as perf:
            time.sleep(1)
            try:
                yield samples
            finally:
                perf.send_signal(signal.SIGINT)
        for line in execute(
            ["perf", "script", "-i", data, "-F", "comm,ip,sym"]
        ).stdout.splitlines():
            thread, _, function = line.split(maxsplit=2)
            if thread != "ork-npu" and "ork_npu_sim" not in function:
                samples[function] += 1

    def _run(self, ork: Words, prompt: int) -> tuple[Rows, dict[str, Any]]:
        with Driver(self.program, self.model, ork, context=prompt + BATCH // 2) as driver:
            rows = advance(driver, prompt)
            driver.advance(DECODED_TOKENS, 1)
        return rows, driver.outcome.report


def advance(driver: Driver, prompt: int) -> Rows:
    """The logits after a prompt that is one batch, or a whole number of them."""
    return driver.advance(max(1, prompt // BATCH), min(prompt, BATCH)).rows


def describe(times: dict[str, float], tokens: int) -> str:
    def share(name: str) -> str:
        return f"{name} {times[f'{name}_seconds'] / times['seconds']:.0%}"

    shares = ", ".join(share(name) for name in ["npu", "host", "overlap"])
    return f"{tokens / times['seconds']:.1f} tokens a second in {times['seconds']:.3f} s; {shares}"
