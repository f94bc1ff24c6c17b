"""Runs ggml's test-backend-ops on the plug-in. It also says OK when nothing ran, so this counts."""

import json
import re
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import CLIENT, Words, execute

COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A case that fails is printed after its error, on the same line.
CASE = re.compile(r"  ([A-Z][A-Z\d_]*)\(.*?\): .*?(OK|FAIL|not supported)")


def measure(program: Path, operators: str | None) -> None:
    chosen = ["-o", operators] if operators else []
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        run: Words = [CLIENT, "run", "--standalone", "--report", report, "--"]
        done = execute(
            [*run, program, "test", "-b", "ORK", *chosen], False, ORK_GGML_ALL_OPERANDS="1"
        )
        counts = json.loads(report.read_text())
    output = COLOUR.sub("", done.stdout)
    results = Counter(CASE.findall(output))
    print("| Operator | Cases | Claimed | Passed |\n|---|---|---|---|")
    totals = [0, 0, 0]
    for name in sorted({name for name, _ in results}):
        passed, failed, declined = (results[name, each] for each in ["OK", "FAIL", "not supported"])
        row = [passed + failed + declined, passed + failed, passed]
        totals = [total + count for total, count in zip(totals, row, strict=True)]
        if passed + failed:
            print(f"| `{name}` | {row[0]} | {row[1]} | {row[2]} |")
    print(f"| all, unclaimed operators included | {totals[0]} | {totals[1]} | {totals[2]} |")
    print(*(line for line in output.splitlines() if "FAIL" in line), sep="\n")

    assert done.returncode == 0, done.stderr[-4000:]
    assert f" {totals[2]}/{totals[1]} tests passed" in output
    # A case that the plug-in handed back to ggml would pass without testing Ork.
    assert counts["calls"] > 0 and counts["declined"] == {}, (counts, done.stderr[-4000:])
