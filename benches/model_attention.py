#!/usr/bin/env python3
"""Models whole calls of attention on a Cortex-A76. See docs/performance/cpu-operators.md.

qemu lists every instruction that a call executes, and llvm-mca times each function's.

Usage: model_attention.py PROGRAM QEMU LLVM-MCA [WORDS IN THE NAMES OF CASES]
"""

import sys
from collections import defaultdict
from typing import NamedTuple

from a76 import cycles, disassemble, trace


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


def main(program: str, qemu: str, mca: str, *words: str) -> None:
    listing = disassemble(program)
    for case in CASES:
        if not set(words) <= set(case.name.split()):
            continue
        executed = defaultdict(list)
        for address in trace(qemu, [program, *map(str, case[1:])]):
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
