#!/usr/bin/env python3
"""Models the NEON dotprod inner loops with llvm-mca. See docs/performance/cpu.md.

Usage: model-neon ASSEMBLY [LLVM-MCA]
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# A loop's name, what its function's symbol matches, and the bytes of weights behind one sdot.
LOOPS = [
    ("i8 gemm", r"6direct.*8Integers", None),
    ("q8 gemm (q8_0, q4_0, q5_0, f16)", r"6staged8MultiplyKb0_K(b0_|B)", None),
    ("q8 gemm with offsets (q4_k, q5_k)", r"6staged8MultiplyKb0_Kb1_", None),
    ("q8 gemm with 16 to a scale (q6_k)", r"6staged8MultiplyKb1_Kb0_", None),
    ("q8_0 gemv", r"5fused.*4Q8_0Kb1_", 17.0),
    ("q4_0 gemv", r"5fused.*4Q4_0Kb1_", 9.0),
    ("q5_0 gemv", r"5fused.*4Q5_0Kb1_", 11.0),
    ("q4_k gemv", r"5fused.*4Q4_KKb1_", 9.0),
    ("q5_k gemv", r"5fused.*4Q5_KKb1_", 11.0),
    ("q6_k gemv", r"5fused.*4Q6_KKb1_", 13.125),
    ("ptq1_0 gemv", r"5fused.*6PTQ1_0Kb1_", 1.75),
]
ITERATIONS = 100


def inner_loops(function: str) -> Iterator[list[str]]:
    """The instructions of each basic block that branches back to its own label."""
    for label, body in re.findall(r"(?ms)^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", function):
        lines = re.findall(r"(?m)^\t[a-z].*", body)
        for index, line in enumerate(lines):
            if line.endswith(label):
                yield lines[: index + 1]


def dots(loop: list[str]) -> int:
    return sum("sdot" in line for line in loop)


def cycles(loop: list[str], mca: str) -> float:
    command = [mca, "-mtriple=aarch64", "-mcpu=neoverse-n1", f"-iterations={ITERATIONS}"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def main(assembly: str, mca: str = "llvm-mca") -> None:
    functions = re.findall(
        r"(?ms)^(_R\w*enter_with_dotprod\w*):(.*?)^\.Lfunc_end", Path(assembly).read_text()
    )
    for name, symbol, weight_bytes in LOOPS:
        bodies = [body for found, body in functions if re.search(symbol, found)]
        loop = max((loop for body in bodies for loop in inner_loops(body)), key=dots)
        rate = dots(loop) / cycles(loop, mca)
        figure = f"{rate * weight_bytes:.2f} bytes" if weight_bytes else f"{rate / 2:.0%} of 2 sdot"
        print(f"{name}: {figure} per cycle, modelled ({len(loop)} instructions, {dots(loop)} sdot)")


if __name__ == "__main__":
    main(*sys.argv[1:])
