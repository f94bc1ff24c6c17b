"""Calls libllama one step at a time, in a process of `driver.c`, alone or through Ork."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer

import numpy as np
from numpy.typing import NDArray

from harness import CLIENT, TIMEOUT_SECONDS, Outcome, Words

Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Reply:
    status: int
    seconds: float
    rows: Rows


class DecodeError(Exception):
    """`llama_decode` returned the status that is the first argument."""


class Driver:
    """A loaded model and its context. `load` in `driver.c` has the settings.

    With `ork`, the options of `ork-client run`, it runs under that command, and has an `outcome`
    once it has ended. `graphs` counts the graphs that its calls have made llama.cpp run.
    """

    def __init__(
        self, program: Path, model: Path, ork: Words | None = None, **settings: int | str | Path
    ) -> None:
        self._folder = TemporaryDirectory()
        self._log, self._report = (Path(self._folder.name, name) for name in ["log", "report"])
        self._through_ork = ork is not None
        launcher = [] if ork is None else [CLIENT, "run", *ork, "--report", self._report, "--"]
        command = [*launcher, program, model]
        command += [f"{k}={int(v) if isinstance(v, int) else v}" for k, v in settings.items()]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.position = 0
        self.graphs = 0
        self._graph_tokens = int(str(settings.get("batch", 512)))

    def __enter__(self) -> "Driver":
        self.load_seconds = self._reply().seconds
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self.process.terminate()
        self.process.communicate(timeout=TIMEOUT_SECONDS)
        with self._folder:
            if not failure:
                assert self.process.returncode == 0, self.log()[-4000:]
                if self._through_ork:
                    self.outcome = Outcome("", self.log(), json.loads(self._report.read_text()))

    def log(self) -> str:
        return self._log.read_text(errors="backslashreplace")

    def decode(self, *sequences: Sequence[int], outputs: bool = True) -> Rows:
        """Appends as many tokens to each sequence, in one batch. Gives the logits of them all."""
        reply = self._ask("decode", *self._batch(sequences, self.position, outputs))
        if reply.status != 0:
            raise DecodeError(reply.status, self.log()[-2000:])
        self.position += len(sequences[0])
        return reply.rows

    def encode(self, *sequences: Sequence[int]) -> Rows:
        return self._require("encode", *self._batch(sequences, 0, True)).rows

    def advance(self, steps: int, tokens: int, sequences: int = 1) -> Reply:
        """Decodes batches of fixed tokens with no pause between them, to be timed."""
        self.position += steps * tokens
        self.graphs += steps * ceil(tokens * sequences / self._graph_tokens)
        return self._require("advance", steps, tokens, sequences)

    def shift(self, first: int, end: int) -> None:
        """Drops some positions and moves the later ones down, as a context shift does."""
        self._require("discard", first, end)
        self.position -= end - first
        self.graphs += 1

    def rewind(self, position: int) -> None:
        self._require("discard", position, -1)
        self.position = position

    def clear(self) -> None:
        self._require("clear")
        self.position = 0

    def save(self, state: Path) -> None:
        self._require("save", state)

    def restore(self, state: Path, position: int) -> None:
        self._require("restore", state)
        self.position = position

    def resume_loading(self) -> None:
        """With the setting `pause`, entering stops halfway through the weights until this call."""
        self._require(0)

    def cancel(self, after_polls: int | None) -> None:
        self._require("cancel", -1 if after_polls is None else after_polls)

    def tokenize(self, text: str) -> list[int]:
        reply = self._require("tokenize", f"{len(text.encode())}\n{text}")
        return [int(token) for token in reply.rows.flat]

    def openmp_settings(self) -> list[int]:
        return [int(value) for value in self._require("openmp").rows.flat]

    def _batch(self, sequences: Sequence[Sequence[int]], start: int, outputs: bool) -> list[int]:
        words = [sum(map(len, sequences))]
        self.graphs += ceil(words[0] / self._graph_tokens)
        for sequence, tokens in enumerate(sequences):
            for position, token in enumerate(tokens, start):
                words += [token, position, sequence, int(outputs)]
        return words

    def _require(self, *words: object) -> Reply:
        reply = self._ask(*words)
        assert reply.status == 0, f"{words[0]} failed:\n{self.log()[-4000:]}"
        return reply

    def _ask(self, *words: object) -> Reply:
        assert self.process.stdin
        self.process.stdin.write(f"{' '.join(map(str, words))}\n".encode())
        self.process.stdin.flush()
        return self._reply()

    def _reply(self) -> Reply:
        assert self.process.stdout
        # Reading a pipe has no timeout, so a program that hangs is ended instead.
        timeout = Timer(TIMEOUT_SECONDS, self.process.terminate)
        timeout.start()
        try:
            header = self.process.stdout.readline()
        finally:
            timeout.cancel()
        assert header, f"the driver ended with {self.process.wait()}:\n{self.log()[-4000:]}"
        status, seconds, rows, columns = header.split()
        shape = int(rows), int(columns)
        values = np.frombuffer(self.process.stdout.read(4 * shape[0] * shape[1]), np.float32)
        return Reply(int(status), float(seconds), values.reshape(shape))
