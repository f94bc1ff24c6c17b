#!/usr/bin/env python3
"""Models whole calls of attention on a Cortex-A76. See docs/attention.md.

qemu lists every instruction that a call executes, and llvm-mca times each function's.

Usage: model_attention.py PROGRAM QEMU LLVM-MCA [WORDS IN THE NAMES OF CASES]
"""

import re
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple


class Case(NamedTuple):
    """After the name, the arguments of `one_attention`."""

    name: str
    kernels: str
    size: int
    heads: int
    cache_heads: int
    tokens: int
    cells: int


# Each is about one job of the model that it is named after.
CASES = [
    Case("prompt qwen3", "neon-dotprod", 128, 2, 1, 64, 256),
    Case("prompt smollm2", "neon-dotprod", 64, 3, 1, 42, 256),
    Case("prompt qwen3 f32", "neon", 128, 2, 1, 32, 256),
    Case("token qwen3", "neon-dotprod", 128, 16, 8, 1, 256),
    Case("token llama3", "neon-dotprod", 128, 32, 8, 1, 256),
    Case("token smollm2", "neon-dotprod", 64, 9, 3, 1, 256),
]
# The most instructions of one function that are timed. The others are taken to be like them.
SAMPLE = 20_000


def disassemble(program: str) -> dict[int, tuple[str, str]]:
    """Each address's function and instruction. Calls become jumps, as their callees are timed too."""
    command = ["aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", program]
    instructions, function = {}, ""
    for line in subprocess.check_output(command, text=True).splitlines():
        if header := re.fullmatch(r"\w+ <(.*)>:", line):
            function = header[1]
        elif found := re.match(r" +(\w+):\t([^/]*)", line):
            text = re.sub(r"\w+ <.*", "somewhere", found[2])
            instructions[int(found[1], 16)] = (function, re.sub(r"^bl(r?)\t", r"b\1\t", text))
    return instructions


def trace(program: str, qemu: str, case: Case) -> list[int]:
    """The addresses that the traced call executes, in order."""
    log = ["-d", "in_asm,exec,nochain", "-D", "/dev/stdout"]
    command = [qemu, "-cpu", "cortex-a76", *log, program, *map(str, case[1:])]
    # qemu lists a block's instructions when it translates them, and its address whenever it runs.
    blocks: dict[int, list[int]] = {}
    translated: list[int] = []
    addresses: list[int] = []
    marks: list[int] = []
    for line in subprocess.check_output(command, text=True).splitlines():
        if line.startswith("0x"):
            translated.append(int(line.split(":")[0], 16))
        elif line.startswith("Trace"):
            if translated:
                blocks[translated[0]], translated = translated, []
            if "traced" in line:
                marks.append(len(addresses))
            if marks:
                addresses += blocks[int(line.split("/")[1], 16)]
    return addresses[: marks[-1]]


def cycles(instructions: list[str], mca: str) -> float:
    sample = instructions[max(0, len(instructions) - SAMPLE) // 2 :][:SAMPLE]
    options = ["-mtriple=aarch64", "-mcpu=neoverse-n1", "-iterations=1", "-all-views=false"]
    # The model has no times for atomic instructions, of which a call has a few.
    command = [mca, *options, "-summary-view", "-skip-unsupported-instructions=lack-sched"]
    report = subprocess.run(
        command, input="\n".join(["nop", *sample]), text=True, capture_output=True, check=True
    )
    total = int(re.findall(r"Total Cycles: +(\d+)", report.stdout)[0])
    return total * len(instructions) / len(sample)


def main(program: str, qemu: str, mca: str, *words: str) -> None:
    listing = disassemble(program)
    for case in CASES:
        if not set(words) <= set(case.name.split()):
            continue
        executed = defaultdict(list)
        for address in trace(program, qemu, case):
            function, instruction = listing[address]
            executed[function].append(instruction)
        times = {function: cycles(lines, mca) for function, lines in executed.items()}
        total = sum(times.values())
        # Two pipes each multiply and add four f32 in a cycle.
        share = 2 * case.size * case.heads * case.tokens * case.cells / 8 / total
        rate = 4 * case.size * case.cache_heads * case.cells / total
        print(f"{case.name}: {share:.0%} of the f32 peak, {rate:.2f} bytes per cycle, modelled")
        for function in sorted(times, key=times.__getitem__, reverse=True):
            if times[function] > total / 100:
                busy = sum(line.startswith("fmla") for line in executed[function]) / times[function]
                name = "::".join(function.removesuffix("::compiled").split("::")[-2:])
                print(f"  {times[function] / total:4.0%} in {name}, at {busy / 2:.0%} of 2 fmla")


if __name__ == "__main__":
    main(*sys.argv[1:])
