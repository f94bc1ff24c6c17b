"""The slow checks: each prints its figures, and exits with 1 if one misses its target.

BIN is a folder of llama.cpp's programs. For `speed` it must be a build for this CPU.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import CLIENT, Daemon, Words, execute, serving, through_ork

SIMULATED_NPU = ["--standalone", "--simulate", "rk3588", "--backend", "npu"]
MIB = 1 << 20


def judge(figures: str, met: bool) -> bool:
    print(figures if met else f"{figures}: MISSED", flush=True)
    return met


def speed(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Tokens per second with and without Ork, in alternating runs of llama-bench."""
    results = []
    with Daemon(scratch, f"[cpu]\nthreads = {arguments.threads}\n") as daemon:
        for test, sizes, target in [("pp512", ["-n", "0"], 1.2), ("tg128", ["-p", "0"], 0.95)]:
            bench = [arguments.bin / "llama-bench", "-m", arguments.model, *sizes]
            bench += ["-t", arguments.threads, "-d", arguments.depth, "-r", 1, "-o", "json"]
            alone, ork = [], []
            for _ in range(arguments.rounds):
                alone.append(json.loads(execute(bench).stdout)[0]["avg_ts"])
                outcome = through_ork(daemon.options, bench)
                assert sum(outcome.ops.values()) > 0, outcome.stderr
                ork.append(json.loads(outcome.stdout)[0]["avg_ts"])
            ratio = median(ork) / median(alone)
            figures = (
                f"{test}: median {median(ork):.0f} tokens/s with Ork and {median(alone):.0f} alone,"
                f" {ratio:.2f}x (best {max(ork):.0f} and {max(alone):.0f}); target {target}x"
            )
            results.append(judge(figures, ratio >= target))
    return all(results)


def divergence(arguments: argparse.Namespace, scratch: Path) -> bool:
    """A quantised model's KL divergence from its F16 original on ggml's CPU backend."""
    perplexity = [arguments.bin / "llama-perplexity", "-t", 1, "-c", 512, "-b", 512]
    perplexity += ["--chunks", arguments.chunks, "--kl-divergence-base", scratch / "logits"]
    execute([*perplexity, "-m", arguments.f16, "-f", arguments.text])
    compare = [*perplexity, "-m", arguments.model, "--kl-divergence"]

    def mean(output: str) -> float:
        return float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", output)[0])

    alone = mean(execute(compare).stdout)
    print(f"ggml's CPU backend: {alone:.5f}")
    results = []
    for name, options, target in [
        ("Ork's CPU backend", ["--standalone", "--backend", "cpu"], 1.5),
        ("Ork's simulated NPU", SIMULATED_NPU, 2.5),
    ]:
        outcome = through_ork(options, compare)
        assert sum(outcome.ops.values()) > 0, outcome.stderr
        ork = mean(outcome.stdout)
        figures = f"{name}: {ork:.5f}, {ork / alone:.2f}x; target {target}x"
        results.append(judge(figures, ork <= target * alone))
    return all(results)


def proportional_size(pid: int) -> int:
    """The PSS of a process and its children, in bytes."""
    process = Path(f"/proc/{pid}")
    own = int(re.findall(r"^Pss:\s+(\d+)", (process / "smaps_rollup").read_text(), re.M)[0]) << 10
    children = (process / f"task/{pid}/children").read_text().split()
    return own + sum(proportional_size(int(child)) for child in children)


def memory(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Memory that llama-server holds after a long prompt, with and without Ork."""
    program: Words = [arguments.bin / "llama-server", "-m", arguments.model, "-c", 2048, "-t", 1]
    question = "Count the sheep. " + "One more sheep jumps. " * 100
    with serving(program) as server:
        server.chat(question, 32)
        alone = proportional_size(server.process.pid)
    with (
        Daemon(scratch) as daemon,
        serving([CLIENT, *daemon.options, "run", "--backend", "cpu", "--", *program]) as server,
    ):
        server.chat(question, 32)
        client, served = (proportional_size(each.process.pid) for each in (server, daemon))
    figures = (
        f"PSS: {client / MIB:.0f} MiB in the client and {served / MIB:.0f} in the daemon, against"
        f" {alone / MIB:.0f} alone: {(client + served) / alone:.2f}x; target 1.3x"
    )
    return judge(figures, client + served <= 1.3 * alone)


def npu_memory(arguments: argparse.Namespace, scratch: Path) -> bool:
    """The size of the simulated NPU's copies, for each weight in them."""
    program: Words = [arguments.bin / "llama-server", "-m", arguments.model, "-c", 256, "-t", 1]
    with (
        Daemon(scratch, flags=["--simulate", "rk3588"]) as daemon,
        serving([CLIENT, *daemon.options, "run", "--backend", "npu", "--", *program]) as server,
    ):
        server.chat("Hello", 1)
        copies = daemon.status()["backends"][0]["copy_bytes"]
        weights = server.ask("/v1/models")["data"][0]["meta"]["n_params"]
    figures = f"{copies} bytes for {weights} weights: {copies / weights:.3f} each; target 1.05"
    return judge(figures, 0 < copies <= 1.05 * weights)


def backend_ops(arguments: argparse.Namespace, _scratch: Path) -> bool:
    """ggml's own conformance program. It also says OK when nothing ran, so cases are counted."""
    results = []
    for op in ["MUL_MAT", "MUL_MAT_ID"]:
        program = [arguments.bin / "test-backend-ops", "test", "-b", "ORK", "-o", op]
        outcome = through_ork(["--standalone"], program, ORK_GGML_ALL_OPERANDS="1")
        passed, run = map(int, re.findall(r"(\d+)/(\d+) tests passed", outcome.stdout)[0])
        declined = outcome.stdout.count("not supported")
        figures = f"{op}: {passed} of {run} cases passed, {declined} declined"
        results.append(judge(figures, sum(outcome.ops.values()) >= passed == run > 0))
    return all(results)


def python_host(arguments: argparse.Namespace, _scratch: Path) -> bool:
    """llama-cpp-python, which must be installed, as the host."""
    script = (
        "import sys, llama_cpp\n"
        "llama_cpp.llama_cpp._lib.ggml_backend_load_all()\n"
        "model = llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=False)\n"
        "completion = model('The capital of France is', max_tokens=8, temperature=0)\n"
        "print(completion['choices'][0]['text'])"
    )
    program = [sys.executable, "-c", script, arguments.model]
    alone, outcome = execute(program).stdout, through_ork(["--standalone"], program)
    ops = sum(outcome.ops.values())
    figures = f"{outcome.stdout!r} in {ops} operations; alone, {alone!r}"
    return judge(figures, ops > 0 and outcome.stdout == alone)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add(check: Callable[[argparse.Namespace, Path], bool], paths: str, **counts: int) -> None:
        command = commands.add_parser(check.__name__.replace("_", "-"), help=check.__doc__)
        command.set_defaults(check=check)
        for name in paths.split():
            command.add_argument(name, type=Path, metavar=name.upper())
        for name, default in counts.items():
            command.add_argument(f"--{name}", type=int, default=default)

    add(speed, "bin model", threads=2, rounds=5, depth=0)
    add(divergence, "bin f16 model text", chunks=4)
    add(memory, "bin model")
    add(npu_memory, "bin model")
    add(backend_ops, "bin")
    add(python_host, "model")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        return 0 if arguments.check(arguments, Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
