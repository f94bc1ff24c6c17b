"""Runs a chat, a transcription and an embedder at once, with Ork and without.

Each sends its next request as soon as the last is answered, and every answer is checked.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime

import support  # It puts the harness on the path.
from driver import Driver
from harness import CLIENT, Daemon, Words, compile_against, serving
from measure_whisper import words

QUESTION = "user\nWhat is the capital of France?\nassistant\nThe capital of France is"
ANSWER, CHAT_TOKENS = " Paris", 32
TEXTS, TEXT_TOKENS = 8, 64


@dataclass(frozen=True)
class Program:
    name: str
    pid: int
    request: Callable[[], None]

    def latencies(self, seconds: float) -> list[float]:
        """In milliseconds, of the requests that start within this time."""
        times = [time.perf_counter()]
        while times[-1] < times[0] + seconds:
            self.request()
            times.append(time.perf_counter())
        return [1e3 * float(gap) for gap in np.diff(times)]

    def busy_seconds(self, daemon: Daemon) -> float:
        """Its time on the daemon's devices. The program is the child of `ork-client run`."""
        child = int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text())
        clients = daemon.status()["clients"]
        return float(sum(each["busy_seconds"] for each in clients if each["pid"] == child))


def launcher(ork: Words | None) -> Words:
    return [] if ork is None else [CLIENT, "run", *ork, "--"]


@contextmanager
def chat(arguments: argparse.Namespace, ork: Words | None, scratch: Path) -> Iterator[Program]:
    program = compile_against(arguments.prefix.resolve(), "driver", scratch, strict=False)
    with Driver(program, arguments.model, ork, threads=arguments.threads) as driver:
        prompt, expected = driver.tokenize(QUESTION), driver.tokenize(QUESTION + ANSWER)[-1]

        def request() -> None:
            driver.clear()
            driver.decode(prompt[:-1], outputs=False)
            tokens = prompt[-1:]
            for _ in range(CHAT_TOKENS):
                tokens.append(int(driver.decode(tokens[-1:]).argmax()))
            assert tokens[1] == expected

        yield Program("chat", driver.process.pid, request)


@contextmanager
def transcription(arguments: argparse.Namespace, ork: Words | None, _: Path) -> Iterator[Program]:
    command = [arguments.whisper_server, "-m", arguments.whisper_model, "-t", arguments.threads]
    with serving([*launcher(ork), *command]) as server:
        expected = words(server.transcribe(arguments.recording))

        def request() -> None:
            assert words(server.transcribe(arguments.recording)) == expected != ""

        yield Program("transcription", server.process.pid, request)


@contextmanager
def embedder(_: argparse.Namespace, ork: Words | None, scratch: Path) -> Iterator[Program]:
    feeds, inputs, output = support.sentences(*[TEXT_TOKENS] * TEXTS), "in.npz", "out.npy"
    np.savez(scratch / inputs, allow_pickle=False, **feeds)
    expected = onnxruntime.InferenceSession(support.minilm()).run(None, feeds)[0]
    script = [sys.executable, Path(__file__).with_name("embed.py"), support.minilm()]
    command = [str(word) for word in [*launcher(ork), *script, inputs, output]]
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(
        command, cwd=scratch, stdin=pipe, stdout=pipe, stderr=quiet, text=True
    ) as process:

        def request() -> None:
            print(file=process.stdin, flush=True)
            assert process.stdout and process.stdout.readline() == "done\n"
            assert support.least_cosine(np.load(scratch / output), expected) > 0.999

        yield Program("embedder", process.pid, request)


def measure(arguments: argparse.Namespace, daemon: Daemon | None, scratch: Path) -> None:
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        ork = daemon.options if daemon else None
        starters = [chat, transcription, embedder]
        programs = [stack.enter_context(start(arguments, ork, scratch)) for start in starters]

        def busy() -> list[float]:
            return [program.busy_seconds(daemon) if daemon else 0 for program in programs]

        by_itself = [program.latencies(arguments.seconds / 4)[1:] for program in programs]
        before = busy()
        together = list(threads.map(lambda each: each.latencies(arguments.seconds), programs))
        spent = np.subtract(busy(), before)
    for program, one, mixed, own in zip(programs, by_itself, together, spent, strict=True):
        share = f"{own / spent.sum():.0%}" if daemon else ""
        print(
            f"| {program.name} | {'yes' if daemon else 'no'} | {median(one):.0f}"
            f" | {median(mixed):.0f} | {max(mixed):.0f} | {share} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="has the include and lib of a llama.cpp")
    for name in ["model", "whisper_server", "whisper_model", "recording"]:
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=float, default=20)
    parser.set_defaults(threads=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    print("| Program | With Ork | By itself, ms | Beside the others: median | Worst | Share |")
    with TemporaryDirectory() as folder:
        measure(arguments, None, Path(folder))
        with Daemon(Path(folder), f"cpu.threads = {arguments.threads}") as daemon:
            measure(arguments, daemon, Path(folder))


if __name__ == "__main__":
    main()
