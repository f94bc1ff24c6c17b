"""Times llama-bench on a GPU: through Ork, and on llama.cpp's own Vulkan backend, in turn.

Targets, on Qwen3-1.7B's shapes and against standard matrices: 1.1 times in prompts and 1.2 in
decoding, at each depth. A token of a ragged prompt costs at most 10% more. The GPU is busy for 80%.
"""

import json
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import Daemon, Words, execute, through_ork

Rates = dict[str, float]

PROMPT_TOKENS, DECODED_TOKENS, REPETITIONS = 512, 64, 5
# By default llama.cpp uses NVIDIA's own cooperative matrices, where Ork has the standard ones.
PEERS = {"standard matrices": {"GGML_VK_DISABLE_COOPMAT2": "1"}, "its default": {}}


def rates(output: str) -> Rates:
    """The tokens a second in each of llama-bench's rows."""

    def name(row: dict[str, int]) -> str:
        kind = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
        return f"{kind} after {row['n_depth']}"

    return {name(row): median(row["samples_ts"]) for row in json.loads(output)}


def all_rates(run: Callable[[Words], str], depth: int) -> Rates:
    """`run` gives llama-bench some more options, and returns its output."""
    ragged = ",".join(str(PROMPT_TOKENS + extra) for extra in [-1, 0, 1])
    found = rates(run(["-p", ragged, "-ub", 1024, "-n", DECODED_TOKENS, "-d", f"0,{depth}"]))
    # llama-bench reaches a depth by restoring a saved cache, which Ork sends to the GPU only in the
    # timed part. The end of a longer prompt is the same work without that.
    lengths = [depth, depth + PROMPT_TOKENS]
    whole = rates(run(["-p", ",".join(map(str, lengths)), "-n", 0])).values()
    shorter, longer = (length / rate for length, rate in zip(lengths, whole, strict=True))
    return found | {f"the last {PROMPT_TOKENS} of {lengths[1]}": PROMPT_TOKENS / (longer - shorter)}


def device_seconds(daemon: Daemon) -> float:
    backend = next(each for each in daemon.status()["backends"] if each["name"] == "vulkan")
    return float(sum(tactic["device_seconds"] for tactic in backend["tactics"]))


def measure(program: Path, model: Path, depth: int, rounds: int, scratch: Path) -> None:
    """The first round compiles each side's shaders, and is not counted. Ork chooses its backend."""
    command: Words = [program, "-m", model, "-fa", 1, "-r", REPETITIONS, "-o", "json"]
    offloaded: list[float] = []

    def ork(options: Words) -> str:
        outcome = through_ork(daemon.options, [*command, *options])
        offloaded.append(outcome.report["offloaded_steps"] / outcome.report["steps"])
        return outcome.stdout

    def peer(variables: dict[str, str]) -> Callable[[Words], str]:
        return lambda options: execute([*command, *options], True, **variables).stdout

    with Daemon(scratch) as daemon:
        sides = [ork, *map(peer, PEERS.values())]
        for side in sides:
            all_rates(side, depth)
        offloaded.clear()
        results = [[all_rates(side, depth) for side in sides] for _ in range(rounds)]
        for row in results[0][0]:
            own, *peers = (median(it[row] for it in side) for side in zip(*results, strict=True))
            ratios = (f"{own / r:.2f}x {r:.0f} on {n}" for n, r in zip(PEERS, peers, strict=True))
            print(f"{model.stem}, {row}: {own:.0f} tokens/s; {'; '.join(ratios)}")

        tokens, before = 4 * DECODED_TOKENS, device_seconds(daemon)
        (rate,) = rates(ork(["-p", 0, "-n", tokens])).values()
        # llama-bench warms up with one token.
        busy = (device_seconds(daemon) - before) / (REPETITIONS * tokens + 1) * rate
    print(f"{model.stem}: the GPU is busy for {busy:.0%} of a token", flush=True)
    assert min(offloaded) == 1, f"the GPU ran only {min(offloaded):.0%} of a run's steps"
