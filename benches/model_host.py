#!/usr/bin/env python3
"""Prints the constants of crates/timeline/src/cycles.rs. See docs/performance/npu.md.

Usage: model_host.py PROGRAM QEMU LLVM-MCA [NAMES]
"""

import subprocess
import sys

from a76 import cycles, disassemble, trace


def main(program: str, qemu: str, mca: str, *names: str) -> None:
    def output(*arguments: str) -> list[str]:
        return subprocess.check_output([qemu, program, *arguments], text=True).split()

    listing = disassemble(program)
    for name in names or output():
        instructions = [listing[address][1] for address in trace(qemu, [program, name])]
        print(f"{name} = {cycles(instructions, mca) / int(output(name)[-1]):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
