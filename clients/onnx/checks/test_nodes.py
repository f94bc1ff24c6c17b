"""ONNX's own tests of each operator that the plug-in claims, for the types that it claims."""

import importlib
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as node_cases

from comparison import plain_session

OPERATORS = """
    Add Attention Clip Concat Conv Div Exp Expand Flatten Gather Gelu Gemm GlobalAveragePool
    HardSigmoid Identity LayerNormalization LeakyRelu Log MatMul MatMulInteger Mul Neg Pow
    ReduceMean ReduceSum Relu Reshape RMSNormalization Shape Sigmoid Slice Softmax Softplus Split
    Sqrt Squeeze Sub Tanh Transpose Unsqueeze
""".split()  # noqa: SIM905
WITH_WEIGHTS = {"Conv", "Gemm", "MatMul", "MatMulInteger"}
# Their other inputs are parameters, which a model holds as constants.
WITH_PARAMETERS = {
    "Clip",
    "Gather",
    "Pow",
    "ReduceMean",
    "ReduceSum",
    "Slice",
    "Squeeze",
    "Unsqueeze",
}
# These take only a weight that is a constant.
NEED_CONSTANTS = WITH_PARAMETERS | {"Conv", "MatMulInteger"}
# ONNX Runtime 1.23 knows no later set of operators.
NEWEST_OPSET = 23
# Cases that need a later one, or a type that ONNX Runtime itself lacks.
BEYOND_THE_HOST = "gemm_linear|gemm_high_rank|attention.*(nonpad|padded_kv|window)|float32_uint"
# Cases that must stay with ONNX Runtime.
LEFT = "|".join(
    [
        "empty_set|zero_size|allowzero|start_out_of_bounds",
        "slice_neg_steps",
        "test_pow(?!_bcast_scalar)",
        "attention.*(causal|bool|past|softcap|qk_matmul)",
    ]
)


def cases():
    """Importing a module of them builds its cases. Building all of ONNX's would be slow."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator in OPERATORS:
            importlib.import_module(f"{node_cases.__name__}.{operator.lower()}")
    for case in node_cases._NodeTestCases:
        graph = case.model.graph
        operator, ty = graph.node[0].op_type, graph.input[0].type.tensor_type.elem_type
        is_handled = ty == TensorProto.FLOAT or operator == "MatMulInteger"
        if (
            operator in OPERATORS
            and is_handled
            and not re.search(f"_expanded|{BEYOND_THE_HOST}", case.name)
        ):
            yield case


def variants(are_left):
    """Each case with its operands as inputs, as constants, or both ways."""
    for case in CASES:
        operator = case.model.graph.node[0].op_type
        if bool(re.search(LEFT, case.name)) == are_left:
            if operator not in NEED_CONSTANTS:
                yield pytest.param(case, False, id=case.name)
            if operator in WITH_PARAMETERS | WITH_WEIGHTS:
                yield pytest.param(case, True, id=f"{case.name}-constants")


def model_and_feeds(case, has_constants):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = min(model.ir_version, 10)
    model.opset_import[0].version = min(model.opset_import[0].version, NEWEST_OPSET)
    [(inputs, _)] = case.data_sets
    feeds = {it.name: np.asarray(data) for it, data in zip(model.graph.input, inputs, strict=True)}
    if has_constants:
        for name in list(feeds)[1:]:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
        del model.graph.input[1:]
    return model.SerializeToString(), feeds


CASES = list(cases())


@pytest.mark.parametrize(("case", "has_constants"), list(variants(are_left=False)))
def test_claimed(bench, case, has_constants):
    model, feeds = model_and_feeds(case, has_constants)

    work = bench.run(bench.session(model), feeds)

    assert work.declined == {}
    for got, wanted in zip(work.results, case.data_sets[0][1], strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol)


@pytest.mark.parametrize(("case", "has_constants"), list(variants(are_left=True)))
def test_left_to_the_host(bench, case, has_constants):
    model, feeds = model_and_feeds(case, has_constants)

    work = bench.run(bench.session(model), feeds)

    assert (work.calls, work.declined) == (0, {case.model.graph.node[0].op_type: 1})
    for got, wanted in zip(work.results, plain_session(model).run(None, feeds), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_every_operator_has_a_claimed_case():
    claimed = {it.values[0].model.graph.node[0].op_type for it in variants(are_left=False)}
    assert claimed == set(OPERATORS)
