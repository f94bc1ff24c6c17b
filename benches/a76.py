"""Models a call on a Cortex-A76: qemu lists its instructions, and llvm-mca times them."""

import re
import subprocess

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


def trace(qemu: str, command: list[str]) -> list[int]:
    """The addresses that a program executes, in order, within its function `traced`."""
    log = ["-d", "in_asm,exec,nochain", "-D", "/dev/stdout"]
    command = [qemu, "-cpu", "cortex-a76", *log, *command]
    # qemu lists a block's instructions when it translates them, and its address whenever it runs.
    blocks: dict[int, list[int]] = {}
    translated: list[int] = []
    addresses: list[int] = []
    marks: list[int] = []
    for line in subprocess.check_output(command, text=True).splitlines():
        if line.startswith("IN:"):
            # A block that proves too long is listed again, shorter.
            translated = []
        elif line.startswith("0x"):
            translated.append(int(line.split(":")[0], 16))
        elif line.startswith("Trace"):
            if translated:
                blocks[translated[0]], translated = translated, []
            if "traced" in line:
                marks.append(len(addresses))
            if marks:
                addresses += blocks[int(line.split("/")[1], 16)]
    return addresses[: marks[-1]]


def cycles(instructions: list[str], mca: str, model: str = "neoverse-n1") -> float:
    """llvm-mca has no model of the A76 itself. The Neoverse N1 derives from it."""
    sample = instructions[max(0, len(instructions) - SAMPLE) // 2 :][:SAMPLE]
    options = ["-mtriple=aarch64", f"-mcpu={model}", "-iterations=1", "-all-views=false"]
    # The model has no times for atomic instructions, of which a call has a few.
    command = [mca, *options, "-summary-view", "-skip-unsupported-instructions=lack-sched"]
    command += ["-mattr=+lse"]
    report = subprocess.run(
        command, input="\n".join(["nop", *sample]), text=True, capture_output=True, check=True
    )
    total = int(re.findall(r"Total Cycles: +(\d+)", report.stdout)[0])
    return total * len(instructions) / len(sample)
