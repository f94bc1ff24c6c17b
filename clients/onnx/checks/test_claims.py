"""What the plug-in takes and leaves, and what happens when a run does not suit the daemon."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import networks
from builder import Builder
from comparison import assert_close, plain_session

WIDTH = 1024
ROWS = np.random.default_rng(3).standard_normal((256, WIDTH), np.float32)
# What `auto` promises on random data.
AUTO = {"precision": "auto", "claim": "auto", "share": 0.02}
# With a backend named, matrix products are claimed whatever this machine's estimates are.
NAMED = AUTO | {"backend": "cpu"}


def test_a_node_that_the_daemon_lacks_splits_the_graph(bench):
    b = Builder()
    first = b.linear(b.input("x", [256, WIDTH]), WIDTH, WIDTH)
    model = b.model(b("Add", b.linear(b("Sin", first), WIDTH, WIDTH), first))

    [work] = bench.compare(model, {"x": ROWS}, **NAMED)

    assert (work.calls, work.products, work.declined) == (2, 2, {"Sin": 1})


def test_a_mask_that_the_host_makes_from_a_shape_does_not_cut_the_first_layer(bench):
    b = Builder()
    x = b.norm(b.input("x", ["batch", "length", 512]), 512)
    mask = b("ConstantOfShape", b("Slice", b("Shape", x), [1], [2]))
    model = b.model(networks.encoder_layer(b, b.linear(x, 512, 512), 512, 8, mask))

    [work] = bench.compare(model, {"x": ROWS.reshape(8, 64, 512)}, **NAMED)

    assert (work.calls, work.products) == (1, 7)
    assert "Softmax" not in work.declined


def test_quantised_products_that_share_their_input_stay_together(bench):
    b = Builder()
    rounded, scale, zero = b.several(3, "DynamicQuantizeLinear", b.input("x", [8, 64]))

    def product(unit):
        sums = b("MatMulInteger", rounded, b.random.integers(-60, 60, (64, 64), np.int8), zero)
        return b("Mul", b("Cast", sums, to=TensorProto.FLOAT), b("Mul", scale, unit))

    model = b.model(b("Add", b("Sin", product(0.001)), product(0.002)))

    [work] = bench.compare(model, {"x": ROWS[:8, :64].copy()}, **NAMED)

    assert (work.calls, work.products, work.declined) == (1, 2, {"Add": 1, "Sin": 1})


def test_a_decoders_cache_stays_with_the_host(bench):
    caches = {f"past{it}": ROWS[it * 9 :][:9].reshape(1, 8, 9, 128) for it in range(4)}
    feeds = {"x": ROWS[:1][None], **caches}

    [work] = bench.compare(networks.decoder(2, WIDTH, 8), feeds, **NAMED)

    assert (work.calls, work.products, work.declined["Concat"]) == (3, 8, 4)


def test_a_small_model_stays_with_the_host(bench):
    b = Builder()
    model = b.model(b("Relu", b("MatMul", b.input("x", ["rows", 30]), b.normal(30, 20))))

    [work] = bench.compare(model, {"x": ROWS[:, :30].copy()}, **AUTO)

    assert (work.calls, work.declined) == (0, {"MatMul": 1, "Relu": 1})


def test_narrow_convolutions_stay_with_the_host_and_leave_the_rest(bench):
    b = Builder()
    x = b("Relu", b.conv(b.conv(b.input("x", [1, 3, 256, 256]), 3, 16, 3), 16, 4, 3))
    model = b.model(b("MatMul", b("Reshape", x, [256, WIDTH]), b.normal(WIDTH, WIDTH)))

    [work] = bench.compare(model, {"x": ROWS[:192].reshape(1, 3, 256, 256)}, **NAMED)

    assert (work.products, work.declined) == (1, {"Conv": 2, "Relu": 1, "Reshape": 1})


def test_a_wide_convolution_is_taken(bench):
    b = Builder()
    model = b.model(b.conv(b.input("x", [1, 1024, 16, 16]), 1024, 1024, 3))

    [work] = bench.compare(model, {"x": ROWS.reshape(1, 1024, 16, 16)}, **AUTO)

    assert (work.products, work.declined) == (1, {})


def test_an_empty_batch_is_computed_by_the_host(bench):
    b = Builder()
    model = b.model(b("Tanh", b("MatMul", b.input("x", ["rows", WIDTH]), b.normal(WIDTH, 9))))

    works = bench.compare(model, {"x": ROWS}, {"x": ROWS[:0]}, {"x": ROWS})

    assert [work.calls for work in works] == [1, 0, 1]
    assert works[1].declined == {"MatMul": 1, "Tanh": 1}


def test_a_cache_may_start_empty(bench):
    b = Builder()
    model = b.model(b("Concat", b.input("past", ["n", WIDTH]), b.input("x", [1, WIDTH]), axis=0))

    works = bench.compare(model, *({"past": ROWS[:n], "x": ROWS[9:10]} for n in (0, 1, 5)))

    assert [work.calls for work in works] == [1, 1, 1]


def test_wrong_shapes_get_the_hosts_own_error(bench):
    b = Builder()
    session = bench.session(b.model(b("Add", b.input("x", ["a"]), b.input("y", ["b"]))))

    with pytest.raises(Exception, match="broadcast"):
        session.run(None, {"x": ROWS[0, :3], "y": ROWS[0, :4]})
    assert bench.run(session, {"x": ROWS[0, :3], "y": ROWS[0, :3]}).calls == 1


def test_operands_may_outgrow_the_shared_memory(bench):
    b = Builder()
    model = b.model(b("Neg", b.input("x", ["rows", WIDTH])))

    works = bench.compare(model, {"x": ROWS}, {"x": np.tile(ROWS, (20, 1))}, {"x": ROWS})

    assert [work.calls for work in works] == [1, 1, 1]


def test_branches_use_the_outer_graphs_values(bench):
    b = Builder()
    x, weight = b("Relu", b.input("x", [256, WIDTH])), b.constant(b.normal(WIDTH, 40))
    branches = {}
    for name, function in [("then_branch", "Tanh"), ("else_branch", "Neg")]:
        nodes = [
            helper.make_node("MatMul", [x, weight], [f"{name}.product"]),
            helper.make_node(function, [f"{name}.product"], [name]),
        ]
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, [256, 40])
        branches[name] = helper.make_graph(nodes, name, [], [result])
    model = b.model(b("Add", b("If", b.input("which", [], TensorProto.BOOL), **branches), 1.0))

    runs = [{"x": ROWS, "which": np.array(which)} for which in (True, False)]
    works = bench.compare(model, *runs)

    takes_every_graph = int(onnxruntime.__version__.split(".")[1]) >= 26
    wanted = [(3, 1), (3, 1)] if takes_every_graph else [(0, 0), (1, 1)]
    assert sorted((work.calls, work.products) for work in works) == wanted


def test_a_named_backend_never_falls_back(bench):
    b = Builder()
    model = b.model(b("MatMul", b.input("x", [256, WIDTH]), b.normal(WIDTH, 9)))

    with pytest.raises(Exception, match=r"ork: .*vulkan"):
        bench.session(model, backend="vulkan").run(None, {"x": ROWS})


def test_weights_in_a_file_of_their_own(bench, tmp_path):
    b, path = Builder(), tmp_path / "model.onnx"
    model = b.model(b.linear(b.norm(b.input("x", ["rows", WIDTH]), WIDTH), WIDTH, 99))
    onnx.save(onnx.load_from_string(model), path, save_as_external_data=True)

    works = bench.compare(path, {"x": ROWS}, {"x": ROWS[:0]})

    assert [work.products for work in works] == [1, 0]


def cancelling(weight):
    return weight - weight.mean(axis=0), ROWS + 1000


def mixed_units(weight):
    units = np.where(np.arange(WIDTH) % 2, 1e9, 1e-6).astype(np.float32)
    return weight / units[:, None], ROWS * units


@pytest.mark.parametrize("operands", [cancelling, mixed_units])
def test_weights_that_f16_would_spoil_keep_the_promise(bench, operands):
    b = Builder()
    weight, x = operands(b.normal(WIDTH, 64))
    session = bench.session(
        b.model(b("MatMul", b.input("x", [256, WIDTH]), weight)), precision="auto"
    )

    work = bench.run(session, {"x": x})

    wanted = x.astype(float) @ weight
    errors = np.linalg.norm(work.results[0] - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert errors.max() < 0.05
    assert work.products == 1


def test_threads_share_sessions(bench):
    b = Builder()
    model = b.model(networks.encoder_layer(b, b.input("x", ["batch", "length", 64]), 64, 4))
    sessions, plain = [bench.session(model), bench.session(model)], plain_session(model)
    runs = [{"x": ROWS[index : index + 1 + index % 13, :64][None]} for index in range(120)]
    before = bench.daemon.products()

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda it, feeds: it.run(None, feeds), sessions * 60, runs))

    for [got], feeds in zip(results, runs, strict=True):
        assert_close(got, plain.run(None, feeds)[0], 1e-5)
    assert bench.daemon.products() - before == 6 * len(runs)
