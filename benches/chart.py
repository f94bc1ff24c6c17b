#!/usr/bin/env python3
"""Prints docs/speed.svg, from the benchmarks' output in benches/results. See docs/performance.md."""

import re
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
RATIO = r"([\d.]+)"
# Each bar's label, its benchmark's file, and where that gives the ratio.
BARS = [
    ("llama.cpp Q8_0: prompts", "llama-cpp", rf"Q8_0 -t 4, pp512 after 0: {RATIO}x"),
    ("llama.cpp Q4_K_M: prompts", "llama-cpp", rf"Q4_K_M -t 4, pp512 after 0: {RATIO}x"),
    ("llama.cpp Q8_0: generating", "llama-cpp", rf"Q8_0 -t 4, tg32 after 0: {RATIO}x"),
    ("llama.cpp Q4_K_M: generating", "llama-cpp", rf"Q4_K_M -t 4, tg32 after 0: {RATIO}x"),
    ("whisper.cpp: a transcription", "whisper-q8_0", rf"total: {RATIO}x"),
    ("ONNX Runtime: text embeddings", "onnx-runtime", rf"minilm-128 \| \S+ \| \S+ \| {RATIO}"),
    ("ONNX Runtime: image embeddings", "onnx-runtime", rf"clip \| \S+ \| \S+ \| {RATIO}"),
]
TITLE = "Speed with Ork, on x86-64 with AVX-512 VNNI. Not measured on a board."
WIDTH, LABEL_WIDTH, LONGEST_BAR, ROW_HEIGHT, TOP = 640, 250, 330, 24, 36


def ratio(name: str, pattern: str) -> float:
    [found] = re.findall(pattern, (RESULTS / f"{name}.txt").read_text())
    return float(found)


def chart(ratios: dict[str, float]) -> str:
    scale = LONGEST_BAR / max(ratios.values())
    bottom, alone = TOP + ROW_HEIGHT * len(ratios), round(LABEL_WIDTH + scale)
    size = f'width="{WIDTH}" height="{bottom + ROW_HEIGHT}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-weight="bold">{TITLE}</text>',
    ]
    for row, (label, value) in enumerate(ratios.items()):
        y, length = TOP + ROW_HEIGHT * row, round(scale * value)
        parts += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{length}" height="18" fill="#4c9a6a"/>',
            f'<text x="{LABEL_WIDTH + length + 6}" y="{y + 14}">{value:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{alone} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{alone}" y="{bottom + 15}" text-anchor="middle">without Ork</text>',
        "</svg>",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    print(chart({label: ratio(name, pattern) for label, name, pattern in BARS}))
