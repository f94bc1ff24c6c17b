"""Times models on ONNX Runtime's CPU provider and on Ork's, in turns and with the same threads.

With --simulate it gives the time that the daemon models for an RK3588 instead.

Targets: 1.5 times for MiniLM and CLIP, with a cosine over 0.999, and no model under 0.95 times.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import networks
import support  # It puts the harness on the path.
from builder import Array
from harness import Daemon, through_ork

Feeds = dict[str, Array]
Case = tuple[bytes, Feeds]

# Each side's threads spin for a while after a run, and would slow the other side.
SETTLING_SECONDS = 0.1
TURN_SECONDS = 0.15


def text(name: str, *lengths: int) -> Case:
    return support.minilm(name).read_bytes(), support.sentences(*lengths)


def picture(model: bytes, size: int) -> Case:
    return model, {"image": np.random.default_rng(1).standard_normal((1, 3, size, size), "f")}


def next_token(past: int) -> Case:
    random = np.random.default_rng(1)
    caches = {f"past{it}": random.standard_normal((1, 12, past, 64), "f") for it in range(24)}
    return networks.decoder(), {"x": random.standard_normal((1, 1, 768), "f"), **caches}


def speech() -> Case:
    """Without noise, so that both sides say the same."""
    phonemes = np.zeros((1, 100), np.int64)
    phonemes[0, ::2] = np.random.default_rng(1).integers(14, 38, 50)
    scales = np.array([0, 1, 0], np.float32)
    feeds = {"input": phonemes, "input_lengths": np.array([100]), "scales": scales}
    return support.piper().read_bytes(), feeds


CASES: dict[str, Callable[[], Case]] = {
    "minilm-12": lambda: text("model", 12),
    "minilm-128": lambda: text("model", 128),
    "minilm-16x64": lambda: text("model", *[64] * 16),
    "minilm-int8-128": lambda: text("model_quantized", 128),
    "clip": lambda: picture(networks.clip(), 224),
    "decoder-500": lambda: next_token(500),
    "resnet50": lambda: picture(networks.resnet50(), 224),
    "yolov8n": lambda: picture(networks.yolov8n(), 640),
    "piper": speech,
}


def turn(session: Any, feeds: Feeds) -> float:
    """The median time of the runs in one turn."""
    time.sleep(SETTLING_SECONDS)
    times: list[float] = []
    while len(times) < 3 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(name: str, daemon: Daemon, arguments: argparse.Namespace) -> str:
    import onnxruntime

    model, feeds = CASES[name]()
    plain_options, ork_options = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    plain_options.intra_op_num_threads = ork_options.intra_op_num_threads = arguments.threads
    plain = onnxruntime.InferenceSession(model, plain_options, ["CPUExecutionProvider"])
    ork = support.ork_session(
        model, ork_options, precision=arguments.precision, claim=arguments.claim
    )
    before = daemon.products()
    got, wanted = ork.run(None, feeds)[0], plain.run(None, feeds)[0]
    products = daemon.products() - before
    cosine = support.least_cosine(got, wanted) if got.shape == wanted.shape else float("nan")
    turns = [(turn(plain, feeds), turn(ork, feeds)) for _ in range(arguments.rounds)]
    theirs, ours = (1e3 * min(times) for times in zip(*turns, strict=True))
    return f"{theirs:.2f} | {ours:.2f} | {theirs / ours:.2f} | {cosine:.5f} | {products}"


def modelled(name: str, arguments: argparse.Namespace) -> str:
    """Naming the backend makes the first run wait for the NPU's copies of the weights."""
    options = ["--simulate", arguments.simulate, "--backend", "npu"]
    options += ["--precision", arguments.precision]
    program = [sys.executable, __file__, "--once", name]
    report = through_ork(options, program, ORK_ONNX_CLAIM=arguments.claim).report
    seconds = sum(graphs["seconds"] for graphs in report.get("modelled", {}).values())
    return f"{1e3 * seconds:.1f} | {report['ops']['npu']} | {report['declined'] or 'none'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--precision", default="auto", choices=["auto", "high"])
    parser.add_argument("--claim", default="auto", choices=["auto", "all"])
    parser.add_argument("--simulate", choices=["rk3588", "rk3588-rocket"])
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.cases or list(CASES)

    if arguments.once:
        import onnxruntime

        model, feeds = CASES[names[0]]()
        onnxruntime.InferenceSession(model).run(None, feeds)
    elif arguments.simulate:
        print("| Model | Modelled ms, not measured | Products on the NPU | Nodes not counted |")
        for name in names:
            print(f"| {name} | {modelled(name, arguments)} |", flush=True)
    else:
        print("| Model | CPU provider, ms | Ork, ms | Ratio | Cosine | Products on Ork |")
        configuration = f"cpu.threads = {arguments.threads}\nvulkan.enabled = false\n"
        with TemporaryDirectory() as folder, Daemon(Path(folder), configuration) as daemon:
            os.environ["ORK_SOCKET"] = str(daemon.socket)
            for name in names:
                print(f"| {name} | {compare(name, daemon, arguments)} |", flush=True)


if __name__ == "__main__":
    main()
