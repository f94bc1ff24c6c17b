"""Times whisper.cpp alone and under Ork, in turn, and checks that both heard the same words.

Targets, for whisper base: 2 times in the encoder, and 1.5 in the total.
"""

import re
from pathlib import Path
from statistics import median

from harness import Daemon, Words, execute, through_ork

STAGES = ["load", "encode", "total"]
ENCODER_TOKENS = ["3000", "1500"]


def words(text: str) -> str:
    """A transcript without its times, capitals and punctuation, which near ties decide."""
    return " ".join(re.findall(r"[a-z]+", text.lower()))


def milliseconds(log: str) -> dict[str, float]:
    return {stage: float(time) for stage, time in re.findall(r"(\w+) time = +([\d.]+) ms", log)}


def speed(command: Words, threads: int, rounds: int, scratch: Path) -> None:
    """Each round has a new daemon, so that loading the model is part of the total."""
    command = [*command, "--threads", threads]
    alone, ork = [], []
    for _ in range(rounds):
        done = execute(command)
        with Daemon(scratch, f"cpu.threads = {threads}") as daemon:
            outcome = through_ork(daemon.options, command)
        assert words(outcome.stdout) == words(done.stdout) != ""
        assert outcome.report["calls"] > 0 and outcome.report["declined"] == {}
        alone.append(milliseconds(done.stderr))
        ork.append(milliseconds(outcome.stderr))
    for stage in STAGES:
        theirs, ours = ([times[stage] for times in side] for side in [alone, ork])
        print(
            f"{stage}: {median(theirs) / median(ours):.2f}x; {median(ours):.0f} ms"
            f" ({min(ours):.0f}-{max(ours):.0f}) with Ork, {median(theirs):.0f} alone"
        )


def timeline(command: Words, board: str, scratch: Path) -> None:
    """With Ork's own choice of backends, and on its CPU alone."""
    with Daemon(scratch, flags=["--simulate", board]) as daemon:
        # Copies are made in the background, unless the NPU is named.
        through_ork([*daemon.options, "--backend", "npu"], command)
        for backend in ["auto", "cpu"]:
            outcome = through_ork([*daemon.options, "--backend", backend], command)
            times = {size: 1e3 * it["seconds"] for size, it in outcome.report["modelled"].items()}
            encoder = sum(times[size] for size in ENCODER_TOKENS)
            print(
                f"{backend}, modelled: encoder {encoder:.0f} ms,"
                f" decoder {sum(times.values()) - encoder:.0f} ms: {words(outcome.stdout)}"
            )
