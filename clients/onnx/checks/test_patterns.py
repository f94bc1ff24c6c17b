"""Spelled-out operators become the daemon's single ones, and shapes are settled in the client."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import networks
from builder import Builder


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def operators_of(bench, model, *runs, **settings):
    """Checks the results, and that the daemon had every node. Returns all it ran but copies."""
    before = bench.operators()
    for work in bench.compare(model, *runs, **settings):
        assert (work.calls, work.declined) == (1, {})
    return {name: count for name, count in (bench.operators() - before).items() if name != "copy"}


def cubic(b, x):
    return b("Add", x, b("Mul", 0.044715, b("Pow", x, 3.0)))


def root_mean_square(b, x):
    return b("Sqrt", b("Add", b("ReduceMean", b("Mul", x, x), axes=[-1]), 1e-5))


def layer_norm(b, x):
    centred = b("Sub", x, b("ReduceMean", x, axes=[-1]))
    return b("Div", centred, root_mean_square(b, centred))


def shifted(b, function, argument):
    return b("Add", b(function, argument), 1.0)


SPELLINGS = {
    "silu": lambda b, x: b("Mul", b("Sigmoid", x), x),
    "quick gelu": lambda b, x: b("Mul", x, b("Sigmoid", b("Mul", x, 1.702))),
    "gelu": lambda b, x: b("Mul", b("Mul", x, shifted(b, "Erf", b("Div", x, 2**0.5))), 0.5),
    "gelu halved first": lambda b, x: b(
        "Mul", b("Mul", x, 0.5), shifted(b, "Erf", b("Mul", x, 0.5**0.5))
    ),
    "gelu by tanh": lambda b, x: b(
        "Mul", x, b("Mul", 0.5, shifted(b, "Tanh", b("Mul", cubic(b, x), (2 / math.pi) ** 0.5)))
    ),
    "layer norm": layer_norm,
    "rms norm": lambda b, x: b("Mul", x, b("Div", 1.0, root_mean_square(b, x))),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelled_out_operator_is_one_node(bench, name):
    b = Builder(opset=13)
    model = b.model(SPELLINGS[name](b, b.input("x", ["batch", "length", 40])))

    ran = operators_of(bench, model, {"x": 3 * normal(2, 5, 40)})

    assert ran == {"norm" if "norm" in name else "apply": 1}


def test_a_near_miss_is_not_taken_for_the_pattern(bench):
    b = Builder()
    x = b.input("x", [3, 40])
    model = b.model(b("Mul", x, b("Sigmoid", b("Mul", x, 1.7))))

    ran = operators_of(bench, model, {"x": normal(3, 40)})

    assert ran == {"scale": 1, "apply": 1, "arithmetic": 1}


def test_a_pattern_whose_inner_value_is_needed_stays_apart(bench):
    b = Builder()
    x = b.input("x", [3, 40])
    gate = b("Sigmoid", x)

    ran = operators_of(bench, b.model(b("Mul", x, gate), gate), {"x": normal(3, 40)})

    assert ran == {"apply": 1, "arithmetic": 1}


def masked_encoder():
    b = Builder()
    x, mask = b.input("x", ["batch", "length", 64]), b.input("mask", ["a", "b", "c", "d"])
    return b.model(
        networks.encoder_layer(b, networks.encoder_layer(b, x, 64, 4, mask), 64, 4, mask)
    )


def padding(lengths, hidden):
    is_padding = np.arange(max(lengths)) >= np.array(lengths)[:, None, None, None]
    return np.where(is_padding, hidden, 0).astype(np.float32)


def test_an_encoder_is_one_call_for_any_batch_and_length(bench):
    batches = [[1], [7, 3, 5], [70], *([length] for length in range(2, 12)), [7, 7, 2]]
    runs = [{"x": normal(len(it), max(it), 64), "mask": padding(it, -3e38)} for it in batches]

    ran = operators_of(bench, masked_encoder(), *runs)

    each_layer = {"norm": 2, "matmul": 6, "attention": 1, "apply": 1, "arithmetic": 12}
    assert ran == {name: 2 * len(runs) * count for name, count in each_layer.items()}


@pytest.mark.parametrize(
    ("mask", "is_fused"),
    [
        (padding([6, 2], -10000), True),
        (np.triu(np.full((1, 1, 6, 6), -np.inf, np.float32), 1), True),
        (padding([6, 0], -3e38), False),
        (5 * normal(1, 4, 6, 6), False),
    ],
    ids=["small", "causal", "all hidden", "biases"],
)
def test_attention_is_fused_only_if_its_mask_survives_f16(bench, mask, is_fused):
    usual = {"x": normal(2, 6, 64), "mask": np.zeros_like(mask)}

    ran = operators_of(bench, masked_encoder(), usual, usual | {"mask": mask}, usual)

    assert (ran["attention"], ran.get("softmax", 0)) == ((6, 0) if is_fused else (4, 2))


def test_a_scale_that_comes_from_a_shape_needs_no_node(bench):
    b = Builder()
    x = b.input("x", ["rows", "width"])
    width = b("Cast", b("Slice", b("Shape", x), [-1], [2**63 - 1]), to=TensorProto.FLOAT)
    model = b.model(b("Mul", x, b("Div", [2.0], b("Sqrt", width))), width)

    assert operators_of(bench, model, {"x": normal(3, 5)}, {"x": normal(3, 9)}) == {"scale": 2}


def test_a_whole_quotient_is_whole(bench):
    b = Builder()
    x = b.input("x", ["rows", "width"])
    width = b("Cast", b("Gather", b("Shape", x), 1), to=TensorProto.FLOAT)
    quotients = b("Div", x, width), b("ReduceMean", x, axes=[1])
    model = b.model(*(b("Floor", quotient) for quotient in quotients))
    rows = np.repeat(np.float32([[1], [2], [41], [82]]), 41, axis=1)

    [work] = bench.compare(model, {"x": rows}, share=0)

    assert work.declined == {"Floor": 2}


def test_a_shape_that_is_an_input_is_read_in_each_run(bench):
    b = Builder()
    x, shape = b.input("x", [4, 6]), b.input("shape", [2], TensorProto.INT64)
    runs = [{"x": normal(4, 6), "shape": np.array(sizes)} for sizes in ([2, 12], [8, -1])]

    ran = operators_of(bench, b.model(b("Softmax", b("Reshape", x, shape))), *runs)

    assert ran == {"softmax": 2}


def test_views_of_six_axes(bench):
    b = Builder()
    windows = b("Reshape", b.input("x", [2, 6, 8, 5]), [2, 3, 2, 2, 4, 5])
    moved = b("Transpose", b("Relu", windows), perm=[4, 1, 3, 0, 5, 2])
    model = b.model(b("Add", b("Reshape", moved, [-1, 10]), b.normal(10)))

    assert operators_of(bench, model, {"x": normal(2, 6, 8, 5)}).keys() == {"apply", "arithmetic"}


@pytest.mark.parametrize("sizes", [(9,), (9, 11)], ids=["line", "image"])
@pytest.mark.parametrize(
    ("window", "attributes"),
    [
        (1, {}),
        (1, {"strides": 2}),
        (1, {"pads": 1}),
        (3, {"dilations": 2, "pads": 2}),
        (4, {"strides": 3, "auto_pad": "SAME_LOWER"}),
        (4, {"strides": 2, "auto_pad": "SAME_UPPER"}),
    ],
    ids=str,
)
def test_convolutions(bench, sizes, window, attributes):
    b, rank = Builder(), len(sizes)
    counts = {"strides": rank, "dilations": rank, "pads": 2 * rank}
    lists = {key: [it] * counts[key] if key in counts else it for key, it in attributes.items()}
    x = b.input("x", ["batch", 5, *sizes])
    for inputs, outputs in [(5, 20), (20, 7)]:
        filters = b.normal(outputs, inputs, *[window] * rank)
        x = b("LeakyRelu", b("Conv", x, filters, b.normal(outputs), **lists))

    ran = operators_of(bench, b.model(x), {"x": normal(2, 5, *sizes)})

    assert (ran["matmul"], ran.get("windows", 0)) == (2, 2 if attributes else 0)


@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
def test_a_product_of_integers_is_exact(bench, w_type):
    b = Builder()
    x, zero = b.input("x", ["a", "b", 700], TensorProto.UINT8), np.uint8(200)
    w, w_zeros = (b.random.integers(0, 256, shape).astype(w_type) for shape in [(700, 33), 33])
    rows = b.random.integers(0, 256, (2, 9, 700), np.uint8)

    work = bench.run(bench.session(b.model(b("MatMulInteger", x, w, zero, w_zeros))), {"x": rows})

    wanted = (rows.astype(int) - zero) @ (w.astype(int) - w_zeros)
    np.testing.assert_array_equal(work.results[0], wanted)
    assert (work.products, work.declined) == (1, {})


@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
def test_a_dynamically_quantised_product_takes_its_input_unrounded(bench, w_type):
    b, x = Builder(), normal(5, 96)
    w, w_zeros = (b.random.integers(0, 256, shape).astype(w_type) for shape in [(96, 33), 33])
    scales = b.normal(33) ** 2
    rounded, scale, zero = b.several(3, "DynamicQuantizeLinear", b.input("x", ["rows", 96]))
    sums = b("Cast", b("MatMulInteger", rounded, w, zero, w_zeros), to=TensorProto.FLOAT)

    work = bench.run(bench.session(b.model(b("Mul", sums, b("Mul", scale, scales)))), {"x": x})

    wanted = x @ (w.astype(float) - w_zeros) * scales
    assert np.linalg.norm(work.results[0] - wanted) < 1e-5 * np.linalg.norm(wanted)
    assert (work.products, work.declined) == (1, {})
