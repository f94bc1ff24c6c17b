"""The slow checks. Each prints its figures, and fails if a result is wrong.

PREFIX has a llama.cpp's `include` and `lib`. To be a fair baseline, it must be built for this CPU.
MODEL is a GGUF file. Where it is timed it may instead be SHAPE:TYPE, such as qwen3-1.7b:Q4_0.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import measure_conformance
import measure_divergence
import measure_gpu
import measure_rpc
import measure_whisper
from comparison import TOLERANCE, worst_error
from harness import CLIENT, Daemon, Words, compile_against, execute, serving, through_ork
from measure_npu import Simulation
from measure_speed import Benchmark
from shaped_model import QUANTISATIONS, SHAPES, shaped_model

Arguments = argparse.Namespace
Check = Callable[[Arguments, Path], None]


def driver_program(arguments: Arguments, scratch: Path) -> Path:
    return compile_against(arguments.prefix.resolve(), "driver", scratch, strict=False)


def model_file(arguments: Arguments, scratch: Path) -> Path:
    model: Path = arguments.model
    shape, _, quantisation = str(model).partition(":")
    if shape in SHAPES and quantisation in QUANTISATIONS:
        model = (arguments.keep or scratch) / f"{shape}-{quantisation}.gguf"
        if not model.exists():
            shaped_model(SHAPES[shape], quantisation).write(model)
            # Writing the file back to disk would compete with what is timed.
            os.sync()
    return model


def benchmark(arguments: Arguments, scratch: Path) -> Benchmark:
    program, model = driver_program(arguments, scratch), model_file(arguments, scratch)
    return Benchmark(program, model, arguments.threads, arguments.rounds, scratch)


def simulation(arguments: Arguments, scratch: Path) -> Simulation:
    program, model = driver_program(arguments, scratch), model_file(arguments, scratch)
    return Simulation(program, model, arguments.simulate, scratch)


def speed(arguments: Arguments, scratch: Path) -> None:
    """Tokens a second in a prompt and in decoding, at several depths of context."""
    name = arguments.model.name.partition(":")[0]
    state = (arguments.keep or scratch) / f"{name}-{max(arguments.depths)}.state"
    benchmark(arguments, scratch).speed(arguments.depths, state)


def sequences(arguments: Arguments, scratch: Path) -> None:
    """Tokens a second in decoding eight sequences at once."""
    benchmark(arguments, scratch).sequences()


def loading(arguments: Arguments, scratch: Path) -> None:
    """The time to load a model."""
    benchmark(arguments, scratch).loading()


def memory(arguments: Arguments, scratch: Path) -> None:
    """The memory that the program and the daemon hold."""
    benchmark(arguments, scratch).memory()


def gpu(arguments: Arguments, scratch: Path) -> None:
    """Tokens a second on a GPU. PREFIX must have llama-bench, with ggml's Vulkan backend."""
    program, model = arguments.prefix / "bin/llama-bench", model_file(arguments, scratch)
    measure_gpu.measure(program, model, arguments.depth, arguments.rounds, scratch)


def divergence(arguments: Arguments, scratch: Path) -> None:
    """A quantised model's KL divergence from its F16 original."""
    ork: Words = ["--standalone", "--precision", arguments.precision]
    if arguments.npu:
        ork = [*ork, "--simulate", "rk3588", "--backend", "npu"]
    elif arguments.gpu:
        ork = [*ork, "--backend", "vulkan"]
    models, text = (arguments.f16, arguments.model), arguments.text.read_text()
    program = driver_program(arguments, scratch)
    measure_divergence.measure(program, *models, text, arguments.context, arguments.chunks, ork)


def timeline(arguments: Arguments, scratch: Path) -> None:
    """Tokens a second on an RK3588, as modelled, with the NPU and without."""
    simulation(arguments, scratch).timeline(arguments.prompts)


def host_time(arguments: Arguments, scratch: Path) -> None:
    """This machine's CPU time for a prompt on the simulated NPU. It needs `perf`."""
    simulation(arguments, scratch).host_time(arguments.prompts)


def npu_memory(arguments: Arguments, scratch: Path) -> None:
    """The size of the simulated NPU's copies, for each weight in them."""
    program: Words = [arguments.prefix / "bin/llama-server", "-m", arguments.model, "-c", 256]
    with (
        Daemon(scratch, flags=["--simulate", "rk3588"]) as daemon,
        serving([CLIENT, *daemon.options, "run", "--backend", "npu", "--", *program]) as server,
    ):
        server.chat("Hello", 1)
        copies = daemon.status()["backends"][0]["copy_bytes"]
        weights = server.ask("/v1/models")["data"][0]["meta"]["n_params"]
    print(f"{copies} bytes for {weights} weights: {copies / weights:.3f} each")
    assert copies > 0


def whisper_command(arguments: Arguments) -> Words:
    return [arguments.program, "--model", arguments.model, arguments.recording]


def whisper(arguments: Arguments, scratch: Path) -> None:
    """The times of PROGRAM, a whisper-cli that was built for this CPU."""
    measure_whisper.speed(whisper_command(arguments), arguments.threads, arguments.rounds, scratch)


def whisper_timeline(arguments: Arguments, scratch: Path) -> None:
    """The times of its encoder and decoder on an RK3588, as modelled."""
    measure_whisper.timeline(whisper_command(arguments), arguments.simulate, scratch)


def rpc(arguments: Arguments, scratch: Path) -> None:
    """A chat model on two RPC servers. PREFIX must have ggml's RPC backend."""
    measure_rpc.measure(arguments.prefix.resolve(), arguments.model, arguments.threads, scratch)


def backend_ops(arguments: Arguments, _scratch: Path) -> None:
    """The cases of ggml's test-backend-ops that the plug-in claims and passes."""
    measure_conformance.measure(arguments.program, arguments.operators)


def python_host(arguments: Arguments, scratch: Path) -> None:
    """llama-cpp-python, installed for the interpreter PYTHON, as the host of an F32 model."""
    script = (
        "import sys, llama_cpp, numpy\n"
        "llama_cpp.llama_cpp._lib.ggml_backend_load_all()\n"
        "model = llama_cpp.Llama(sys.argv[1], n_gpu_layers=-1, logits_all=True, verbose=False)\n"
        "tokens = model.tokenize(b'The capital of France is Paris. Paris is a city')\n"
        "for batch in [tokens[:5], *([token] for token in tokens[5:])]: model.eval(batch)\n"
        "numpy.save(sys.argv[2], model.scores[: len(tokens)])"
    )
    program = [arguments.python, "-c", script, arguments.model]
    execute([*program, scratch / "alone.npy"])
    outcome = through_ork(["--standalone"], [*program, scratch / "ork.npy"])
    error = worst_error(np.load(scratch / "ork.npy"), np.load(scratch / "alone.npy"))
    print(f"logits differ by {error:.4f}; {outcome.report}")
    assert error < TOLERANCE
    assert outcome.report["calls"] > 0 and outcome.report["declined"] == {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add(check: Check, paths: str) -> argparse.ArgumentParser:
        command = commands.add_parser(check.__name__.replace("_", "-"), help=check.__doc__)
        command.set_defaults(check=check)
        for name in paths.split():
            command.add_argument(name, type=Path, metavar=name.upper())
        return command

    def add_timed(check: Check, paths: str) -> argparse.ArgumentParser:
        command = add(check, paths)
        command.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
        if check is not rpc:
            command.add_argument("--rounds", type=int, default=3)
        return command

    def add_modelled(check: Check, paths: str) -> argparse.ArgumentParser:
        command = add(check, paths)
        command.add_argument("--simulate", default="rk3588", help="or rk3588-rocket, for mainline")
        return command

    for check in [speed, sequences, loading, memory]:
        command = add_timed(check, "prefix model")
        command.add_argument("--keep", type=Path, help="a folder to keep generated files in")
        if check is speed:
            command.add_argument("--depths", type=int, nargs="+", default=[0, 2048, 8192])
    command = add(gpu, "prefix model")
    command.add_argument("--keep", type=Path, help="a folder to keep generated files in")
    command.add_argument("--depth", type=int, default=2048)
    command.add_argument("--rounds", type=int, default=3)
    command = add(divergence, "prefix f16 model text")
    command.add_argument("--context", type=int, default=512)
    command.add_argument("--chunks", type=int, default=4)
    command.add_argument("--precision", choices=["auto", "high"], default="auto")
    command.add_argument("--npu", action="store_true", help="run on the simulated NPU")
    command.add_argument("--gpu", action="store_true", help="run on Vulkan")
    for check in [timeline, host_time]:
        command = add_modelled(check, "prefix model")
        command.add_argument("--prompts", type=int, nargs="+", default=[512, 4096])
        command.add_argument("--keep", type=Path, help="a folder to keep generated files in")
    add_timed(whisper, "program model recording")
    add_modelled(whisper_timeline, "program model recording")
    add_timed(rpc, "prefix model")
    add(npu_memory, "prefix model")
    add(backend_ops, "program").add_argument("--operators", help="names, with commas between")
    add(python_host, "python model")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        arguments.check(arguments, Path(scratch))


if __name__ == "__main__":
    main()
