#!/usr/bin/env python3
"""Models whole products on Arm cores. See docs/performance/cpu.md.

qemu lists every instruction that a product executes, and llvm-mca times each function's.

Usage: model_neon.py PROGRAM QEMU LLVM-MCA CORE ROWS TYPE...
"""

import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

from a76 import cycles, disassemble, trace

K = N = 2048
# A product of all N columns would take hours to trace. Its time is found from these two widths.
WIDTHS = (32, 96)
# The bytes a cycle that an RK3588's memory gives each of its four big cores.
MEMORY = 2.6


class Core(NamedTuple):
    kernels: str
    model: str
    # The products of two bytes that it can start in a cycle: two `sdot`, one, or one `smull`.
    peak: int


CORES = {
    "a76": Core("neon-dotprod", "neoverse-n1", 32),
    "a55": Core("neon-dotprod", "cortex-a55", 16),
    "a72": Core("neon", "cortex-a72", 8),
    "a53": Core("neon", "cortex-a53", 8),
}


class Model:
    def __init__(self, program: str, qemu: str, mca: str, core: Core) -> None:
        self.program, self.qemu, self.mca, self.core = program, qemu, mca, core
        self.listing = disassemble(program)

    def traced_cycles(self, ty: str, rows: int, columns: int) -> float:
        command = [self.program, self.core.kernels, ty, *map(str, (rows, K, columns))]
        executed = defaultdict(list)
        for address in trace(self.qemu, command):
            function, instruction = self.listing[address]
            executed[function].append(instruction)
        return sum(cycles(lines, self.mca, self.core.model) for lines in executed.values())

    def cycles(self, ty: str, rows: int) -> float:
        narrow, wide = (self.traced_cycles(ty, rows, columns) for columns in WIDTHS)
        return narrow + (wide - narrow) * (N - WIDTHS[0]) / (WIDTHS[1] - WIDTHS[0])

    def weight_bytes(self, ty: str) -> int:
        command = [self.qemu, self.program, "neon", ty, "1", str(K), "1"]
        return N * int(subprocess.check_output(command))


def main(program: str, qemu: str, mca: str, core: str, rows: str, *types: str) -> None:
    model = Model(program, qemu, mca, CORES[core])
    for ty in types:
        time, size = model.cycles(ty, int(rows)), model.weight_bytes(ty)
        share = int(rows) * K * N / model.core.peak / time
        figures = f"{share:.1%} of the peak, {size / time:.2f} bytes a cycle"
        if 1 < int(rows) <= 16:
            ratio = max(time, size / MEMORY) / max(model.cycles(ty, 1), size / MEMORY)
            figures += f", {ratio:.2f} times one row's time"
        print(f"{ty}, M = {rows}: {figures}, modelled", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
