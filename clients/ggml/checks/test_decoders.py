"""Ork decodes random blocks bit for bit as the `gguf` package does."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType

from harness import CLIENT, execute

ROWS, COLUMNS = 512, 1024


@pytest.mark.parametrize(
    "name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "NVFP4"]
)
def test_random_blocks(ork, tmp_path, name):
    kind = GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(1).integers(0, 256, (ROWS, COLUMNS // weights * size), np.uint8)
    model, ids, rows = (tmp_path / file for file in ["w.gguf", "ids.npy", "rows.npy"])
    writer = gguf.GGUFWriter(model, "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    np.save(ids, np.arange(ROWS, dtype=np.int32))
    execute([CLIENT, *ork, "rows", "--weights", model, "--ids", ids, "--output", rows])

    # Some of the random scales are infinite or NaN.
    with np.errstate(invalid="ignore"):
        found, expected = np.load(rows), gguf.dequantize(blocks, kind)
    numbers = ~np.isnan(expected)
    assert np.array_equal(np.isnan(found), ~numbers)
    assert np.array_equal(found[numbers].view(np.uint32), expected[numbers].view(np.uint32))
