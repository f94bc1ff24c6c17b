"""Times llama-bench on a GPU: through Ork, and on llama.cpp's own Vulkan backend, in turn."""

import json
from pathlib import Path
from statistics import median

from harness import Daemon, Words, execute, through_ork

ROWS: Words = [
    "-fa",
    1,
    "-p",
    "511,512,513",
    "-b",
    1024,
    "-ub",
    1024,
    "-n",
    64,
    "-r",
    5,
    "-o",
    "json",
]
# By default llama.cpp uses NVIDIA's own cooperative matrices, where Ork has the standard ones.
PEERS = {"standard matrices": {"GGML_VK_DISABLE_COOPMAT2": "1"}, "its default": {}}


def rates(output: str) -> dict[str, float]:
    """The tokens a second in each of llama-bench's rows."""

    def name(row: dict[str, int]) -> str:
        kind = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
        return f"{kind} after {row['n_depth']}"

    return {name(row): median(row["samples_ts"]) for row in json.loads(output)}


def device_seconds(daemon: Daemon) -> float:
    backend = next(each for each in daemon.status()["backends"] if each["name"] == "vulkan")
    return float(sum(tactic["device_seconds"] for tactic in backend["tactics"]))


def measure(program: Path, model: Path, depths: list[int], rounds: int, scratch: Path) -> None:
    """The first round compiles each side's shaders, and is not counted. Ork chooses its backend."""
    command: Words = [program, "-m", model, *ROWS, "-d", ",".join(map(str, depths))]
    with Daemon(scratch) as daemon:

        def one_round() -> list[dict[str, float]]:
            outcome = through_ork(daemon.options, command)
            peers = [rates(execute(command, True, **each).stdout) for each in PEERS.values()]
            share = outcome.report["offloaded_steps"] / outcome.report["steps"]
            print(f"the GPU ran {share:.1%} of the steps in its own memory", flush=True)
            return [rates(outcome.stdout), *peers]

        results = [one_round() for _ in range(1 + rounds)][1:]
        for row in results[0][0]:
            ork, *peers = (
                median(each[row] for each in side) for side in zip(*results, strict=True)
            )
            ratios = (f"{ork / r:.2f}x {r:.0f} on {n}" for n, r in zip(PEERS, peers, strict=True))
            print(f"{model.stem}, {row}: {ork:.0f} tokens/s; {'; '.join(ratios)}")

        tokens, before = 256, device_seconds(daemon)
        decoding: Words = [
            program,
            "-m",
            model,
            "-fa",
            1,
            "-p",
            0,
            "-n",
            tokens,
            "-r",
            4,
            "-o",
            "json",
        ]
        (rate,) = rates(through_ork(daemon.options, decoding).stdout).values()
        busy = (device_seconds(daemon) - before) / (4 * tokens + 1) * rate
        print(f"{model.stem}: the GPU is busy for {busy:.0%} of a token", flush=True)
