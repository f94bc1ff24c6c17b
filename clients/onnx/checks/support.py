"""Finds Ork's programs and the published models, and compares results.

Ork's programs are started by the ggml checks' harness, so ORK_BINARIES names their folder here too.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

CLIENTS = Path(__file__).resolve().parents[2]
sys.path.append(str(CLIENTS / "ggml/checks"))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from builder import Array  # noqa: E402
from harness import RELEASE  # noqa: E402


def first_present(*paths: Path) -> Path:
    return next(path for path in paths if path.exists())


# A build has the library beside the programs, and the wheel has the module there too.
LIBRARY = "libonnxruntime_ork.so"
PLUGIN = first_present(RELEASE / LIBRARY, RELEASE.parent / "lib/ork" / LIBRARY)
MODULE = first_present(RELEASE / "onnxruntime.py", CLIENTS / "python/src/ork/onnxruntime.py")

MINILM = "Xenova/all-MiniLM-L6-v2"
PROSE = (
    "the small board sat on a shelf beside the window and sorted the family pictures through the "
    "night while the rain fell on the garden and the old dog slept by the door in the morning a "
    "child asked for every photo of the sea and it found them all before the water had boiled"
)


def ork_session(model: str | bytes | Path, options: Any = None, **settings: str) -> Any:
    """`ork.onnxruntime.session`, without the rest of that package."""
    os.environ["ORK_ONNX_PLUGIN"] = str(PLUGIN)
    return runpy.run_path(str(MODULE))["session"](model, options, **settings)


def minilm(name: str = "model") -> Path:
    return Path(hf_hub_download(MINILM, f"onnx/{name}.onnx"))


def piper() -> Path:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Path(hf_hub_download("rhasspy/piper-voices", name))


def sentences(*lengths: int) -> dict[str, Array]:
    """MiniLM's inputs for parts of a text with these numbers of tokens, padded to the longest."""
    tokenizer = json.loads(Path(hf_hub_download(MINILM, "tokenizer.json")).read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    words = [vocabulary[word] for word in PROSE.split()] * 20
    ids = np.zeros((len(lengths), max(lengths)), np.int64)
    for row, length in enumerate(lengths):
        ids[row, :length] = [vocabulary["[CLS]"], *words[row:][: length - 2], vocabulary["[SEP]"]]
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def least_cosine(got: Array, wanted: Array) -> float:
    """The least over the first axis."""
    a, b = (array.reshape(len(array), -1).astype(np.float64) for array in (got, wanted))
    return float(np.min((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))))
