"""The KL divergence of a quantised model from its F16 original, with and without Ork.

As in llama-perplexity, a text is cut into chunks and only the second half of each is scored. The
last eighth of a chunk is decoded a token at a time and scored apart, as that takes other kernels.
"""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from comparison import EXACT, assert_ran_whole
from driver import Driver, Rows
from harness import Words

BATCH_TOKENS = 128


def log_probabilities(logits: Rows) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def divergences(reference: NDArray[np.float64], logits: Rows) -> list[float]:
    return list((np.exp(reference) * (reference - log_probabilities(logits))).sum(axis=1))


def scored_batches(chunk: list[int]) -> list[list[int]]:
    first_single = len(chunk) * 7 // 8
    batched, singles = chunk[len(chunk) // 2 : first_single], chunk[first_single:]
    starts = range(0, len(batched), BATCH_TOKENS)
    return [batched[start : start + BATCH_TOKENS] for start in starts] + [[t] for t in singles]


def measure(
    program: Path, original: Path, model: Path, text: str, context: int, chunks: int, ork: Words
) -> None:
    with ExitStack() as stack:
        cores = len(os.sched_getaffinity(0))
        on_cpu = Driver(
            program, original, None, context=context, gpus=False, threads=cores, **EXACT
        )
        exact = stack.enter_context(on_cpu)
        sides = [
            stack.enter_context(Driver(program, model, options, context=context))
            for options in [None, ork]
        ]
        tokens = exact.tokenize(text)
        assert len(tokens) >= chunks * context, f"the text has only {len(tokens)} tokens"
        scores: dict[str, list[list[float]]] = {"in batches": [[], []], "one at a time": [[], []]}
        for start in range(0, chunks * context, context):
            chunk = tokens[start : start + context]
            for driver in [exact, *sides]:
                driver.clear()
                driver.decode(chunk[: context // 2], outputs=False)
            for batch in scored_batches(chunk):
                reference = log_probabilities(exact.decode(batch))
                lists = scores["in batches" if len(batch) > 1 else "one at a time"]
                for driver, values in zip(sides, lists, strict=True):
                    values += divergences(reference, driver.decode(batch))
    assert_ran_whole(sides[1])
    if offloaded := sides[1].outcome.report["offloaded_steps"]:
        print(f"the GPU ran {offloaded} of {sides[1].outcome.report['steps']} steps in its memory")
    for name, (alone, through) in scores.items():
        error = np.std(np.subtract(through, alone)) / len(alone) ** 0.5 / np.mean(alone)
        print(
            f"context {context}, {len(alone)} tokens {name}: {np.mean(through):.5f} with Ork,"
            f" {np.mean(alone):.5f} alone; {np.mean(through) / np.mean(alone):.2f}x ± {error:.2f}"
        )
