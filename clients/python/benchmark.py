"""Times a transformers model with and without `ork.torch.accelerate`, in turns.

It needs the packages ork-npu, torch and transformers, and starts a private daemon.
"""

from __future__ import annotations

import argparse
import copy
import time
from statistics import median
from typing import Any

import torch
from transformers import AutoModel

import ork.torch

# Enough for the layers to have timed the daemon against PyTorch.
WARM_UP_PASSES = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--batch", nargs="+", default=["1x16", "8x128"], help="texts x tokens")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    client = ork.connect(standalone=True)
    print(f"{options.model}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print("type      batch  variant        ms  speed-up  error  layers on the daemon")
    for dtype in options.dtype:
        plain = AutoModel.from_pretrained(options.model).to(getattr(torch, dtype)).eval()
        models = {"torch": plain}
        for name in ["ork", "ork, rounded"] if dtype == "float32" else ["ork"]:
            models[name] = ork.torch.accelerate(
                copy.deepcopy(plain), client, backend=options.backend, round_weights=name != "ork"
            )
        for batch in options.batch:
            shape, seed = [int(size) for size in batch.split("x")], torch.manual_seed(0)
            tokens = torch.randint(1000, plain.config.vocab_size, shape, generator=seed)
            for line in compare(models, tokens, options.rounds):
                print(f"{dtype:9} {batch:6} {line}", flush=True)


@torch.inference_mode()
def compare(models: dict[str, Any], tokens: torch.Tensor, rounds: int) -> list[str]:
    """The error is that of the last hidden state, against the same model in float32."""
    exact = copy.deepcopy(models["torch"]).float()(tokens)[0]
    for name, model in models.items():
        for _ in range(1 if name == "torch" else WARM_UP_PASSES):
            model(tokens)
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            # A turn's first pass pays for the caches and threads that the other model left.
            times[name] += [seconds(model, tokens) for _ in range(4)][1:]
    lines = []
    for name, model in models.items():
        error = ((model(tokens)[0] - exact).norm() / exact.norm()).item()
        routes = ork.torch.routes(model).values()
        moved = sum(not route.startswith("torch") for route in routes)
        own, base = median(times[name]), median(times["torch"])
        lines.append(f"{name:12} {own * 1e3:6.1f} {base / own:7.2f} {error:7.2%}  {moved}")
    return lines


def seconds(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    start = time.perf_counter()
    model(tokens)
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
