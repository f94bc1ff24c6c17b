"""Keeps the GGUF files that tests ask for, so that each is made once."""

from pathlib import Path

from families import Family
from harness import Words, execute


class ModelFiles:
    """`build` is a folder of llama.cpp's programs, whose quantiser chooses each tensor's type."""

    def __init__(self, folder: Path, build: Path) -> None:
        self.folder, self.build = folder, build

    def get(self, family: Family, quantisation: str | None = None) -> Path:
        original = self.folder / f"{family.__name__}.gguf"
        if not original.exists():
            family().write(original)
        return self.convert(original, quantisation) if quantisation else original

    def convert(self, source: Path, quantisation: str) -> Path:
        output = self.folder / f"{source.stem}-{quantisation}.gguf"
        if not output.exists():
            quantise: Words = [self.build / "llama-quantize", "--allow-requantize"]
            execute([*quantise, source, output, quantisation, 1])
        return output

    def dequantised(self, source: Path) -> Path:
        return self.convert(source, "F32")
