import ml_dtypes
import numpy as np
import pytest

import ork


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def error(y, expected):
    assert y.shape == expected.shape
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("w_type", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("x_type", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_floats(client, w_type, x_type):
    array, x = normal(33, 70).astype(w_type), normal(2, 5, 70).astype(x_type)
    w = client.load(array)
    expected = x.astype(float) @ array.astype(float).T
    assert error(w.matmul(x), expected) < 2e-2
    y = w.matmul(x, backend="cpu", precision="high")
    assert (y.dtype, w.last_route.backend) == (np.float32, "cpu")
    assert error(y, expected) < 2e-3


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_integers_are_exact(client, dtype):
    array, x = np.split(np.random.default_rng(0).integers(-128, 128, (40, 300)), [31])
    y = client.load(array.astype(dtype)).matmul(x.astype(dtype))
    assert y.dtype == np.int32
    assert np.array_equal(y, x @ array.T)


@pytest.mark.parametrize(
    "arrange",
    [np.asfortranarray, lambda a: a.astype(">f4"), lambda a: a.repeat(2, 1)[:, ::2], list],
)
def test_layout_does_not_matter(client, arrange):
    array, x = normal(9, 20).astype(np.float32), normal(4, 20).astype(np.float32)
    y = client.load(arrange(array)).matmul(arrange(x), backend="cpu")
    assert np.array_equal(y, client.load(array).matmul(x, backend="cpu"))


def test_vectors_empty_batches_and_large_batches(client):
    w = client.load([[1.0, 0, 0], [1, 1, 1]])
    assert w.matmul([2, 3, 4]).tolist() == [2, 9]
    assert w.matmul(np.empty((0, 3))).shape == (0, 2)
    assert np.array_equal(w.matmul(np.ones((100_000, 3))), [[1, 3]] * 100_000)


def test_out_is_filled_and_returned(client):
    w, x = client.load([[1.0, 1], [1, -1]]), np.array([[3, 2], [5, 1]], np.float32)
    wide = np.zeros((2, 4), np.float32)
    for out in [np.empty_like(x), wide[:, ::2], x]:
        assert w.matmul(x, out=out) is out
        assert out.tolist() == [[5, 1], [6, 4]]
    assert not wide[:, 1::2].any()
    assert client.load([[2]]).matmul([3], out=np.empty(1, np.int32)).tolist() == [6]


def test_experts(client):
    array, ids = normal(4, 6, 32), np.array([[3, 0], [1, -1], [1, 1]])
    w, chosen = client.load(array), array[ids] * (ids >= 0)[..., None, None]
    for x, formula in [(normal(3, 32), "tk,tunk->tun"), (normal(3, 2, 32), "tuk,tunk->tun")]:
        assert error(w.matmul_id(x, ids), np.einsum(formula, x, chosen)) < 2e-3


def test_gguf_blocks(client):
    blocks = np.zeros((5, 2), [("scale", "<f2"), ("codes", "i1", 32)])
    blocks["scale"], blocks["codes"] = normal(5, 2), normal(5, 2, 32) * 30
    array = (blocks["scale"][..., None].astype(np.float32) * blocks["codes"]).reshape(5, 64)
    for data in [blocks, blocks.tobytes()]:
        w = client.load_blocks(data, "Q8_0", (5, 64))
        assert (w.type, w.shape) == ("q8_0", (5, 64))
        assert np.array_equal(w.get_rows([[4, 0], [4, 2]]), array[[[4, 0], [4, 2]]])
        assert error(w.matmul(normal(64), precision="high"), array @ normal(64)) < 2e-3


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c, w: w.matmul(np.ones((3, 2))), "last dimensions must be equal"),
        (lambda c, w: w.matmul(1.0), "last dimensions must be equal"),
        (lambda c, w: w.matmul([1j, 0, 0]), "complex128"),
        (lambda c, w: w.matmul([1e300, 0, 0]), "does not fit in float32"),
        (lambda c, w: w.matmul([1, 2, 3], backend="gpu"), "'gpu' is not known"),
        (lambda c, w: w.matmul([1, 2, 3], out=[0, 0]), "must be an array"),
        (lambda c, w: w.matmul([1, 2, 3], out=np.empty(1, "f4")), r"the result's is \(2,\)"),
        (lambda c, w: w.matmul([1, 2, 3], out=np.empty(2)), "float64, and must be float32"),
        (lambda c, w: w.matmul([1, 2, 3], out=np.empty(2, ">f4")), "must be float32"),
        (lambda c, w: w.matmul([1, 2, 3], out=np.frombuffer(bytes(8), "f4")), "read-only"),
        (lambda c, w: w.matmul_id(np.ones((2, 3)), [0, 0]), r"must be \(T, U\)"),
        (lambda c, w: w.matmul_id(np.ones((2, 3)), [[0, 0]]), "these ids need"),
        (lambda c, w: w.get_rows([0.5]), "must be integers"),
        (lambda c, w: w.get_rows([1 << 32]), "outside"),
        (lambda c, w: w.get_rows([77]), "77"),
        (lambda c, w: c.load([1.0]), r"not \(N, K\)"),
        (lambda c, w: c.load([[200]]), "outside -128 to 127"),
        (lambda c, w: c.load(np.ones((0, 3))), "empty"),
        (lambda c, w: c.load_blocks(b"", "q9", (1, 32)), "q9"),
        (lambda c, w: c.load_blocks(b"short", "q8_0", (1, 32)), "34 bytes"),
    ],
)
def test_wrong_arguments_name_the_cause_and_lose_nothing(client, call, cause):
    w = client.load(np.ones((2, 3)))
    with pytest.raises(ork.InvalidError, match=cause):
        call(client, w)
    assert w.matmul([1, 2, 3]).tolist() == [6, 6]
